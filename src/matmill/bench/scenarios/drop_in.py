"""What programs already contain, beside PyTorch's own way to do it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

import matmill
from matmill.bench.machine import Machine
from matmill.bench.operands import full_range
from matmill.bench.programs import fault_in
from matmill.bench.trial import Call, Trial
from matmill.bench.workloads import Workload
from matmill.dtypes import is_integer
from matmill.problem import Shape

_QUADRATURE_POINTS = 4
_AGREEMENT = {8: 1e-12, 4: 1e-4, 2: 1e-2}  # Of the largest element, by a real number's bytes.


def _random(row: Workload, machine: Machine, *shapes: Shape) -> list[Any]:
    torch = machine.seeded_torch()
    return [full_range(torch, math.prod(x), row.dtype).reshape(x) for x in shapes]


def _trial(machine: Machine, way: str, ours: Callable[[], Any], theirs: Callable[[], Any]) -> Trial:
    """Our result must agree with theirs."""

    def fault() -> str | None:
        x, y = (z if hasattr(z, "shape") else torch.module.cat(z) for z in (ours(), theirs()))
        allowed = _AGREEMENT[y.real.itemsize] * y.abs().max()
        return None if (x - y).abs().max() <= allowed else "it differs from PyTorch's result"

    torch = machine.seeded_torch()
    return Trial(
        Call(ours, torch.wait), lambda: way, fault, {"torch": lambda: Call(theirs, torch.wait)}
    )


def _product(machine: Machine, a: Any, b: Any, **options: Any) -> Trial:
    way = matmill.plan(a, b, **options).strategy
    return _trial(machine, way, partial(matmill.matmul, a, b, **options), lambda: a @ b)


@contextmanager
def enabled(row: Workload, machine: Machine) -> Iterator[Trial]:
    """`a @ b`. For integers the rival is CuPy, since PyTorch alone refuses them."""
    a, b = _random(row, machine, row.a_shape, row.b_shape)
    trial = _trial(machine, "enable()", lambda: a @ b, lambda: a @ b)
    trial.ours = trial.ours._replace(setting=matmill.enable)

    def fault() -> str | None:
        with matmill.enable():
            return fault_in(a, b, a @ b)

    trial.fault = fault
    if is_integer(row.dtype):
        trial.rivals.clear()
        trial.add_peer(
            machine,
            "cupy",
            lambda x: Call(
                partial(x.module.matmul, *(x.adopt(y, machine.seeded_torch()) for y in (a, b))),
                x.wait,
            ),
        )
    yield trial


@contextmanager
def training(row: Workload, machine: Machine) -> Iterator[Trial]:
    """A transformer layer's forward and backward passes."""
    (tokens,), nn, width = (
        _random(row, machine, row.a_shape),
        machine.seeded_torch().module.nn,
        row.a_shape[-1],
    )
    layer = nn.TransformerEncoderLayer(
        width, 16, 4 * width, 0, "gelu", batch_first=True, device=tokens.device
    )

    def step() -> Any:
        layer.zero_grad()
        layer(tokens).sin().sum().backward()
        return layer.linear1.weight.grad

    def enabled_step() -> Any:
        with matmill.enable():
            return step()

    trial = _trial(machine, "enable()", enabled_step, step)
    trial.ours = trial.ours._replace(run=step, setting=matmill.enable)
    yield trial


@contextmanager
def elements(row: Workload, machine: Machine) -> Iterator[Trial]:
    """A finite element's matrix, from its functions' values and the weights at a few points."""
    count, _, side = row.a_shape
    shape = count, _QUADRATURE_POINTS, side
    arguments = "eqi,eqj,eq->eij", *_random(row, machine, shape, shape, shape[:2])
    theirs = partial(machine.seeded_torch().module.einsum, *arguments)
    yield _trial(machine, "einsum", partial(matmill.einsum, *arguments), theirs)


@contextmanager
def permuted(row: Workload, machine: Machine) -> Iterator[Trial]:
    shape = (math.isqrt(row.a_shape[0]),) * 4
    arguments = *_random(row, machine, shape, shape), ([1, 3], [2, 0])
    theirs = partial(machine.seeded_torch().module.tensordot, *arguments)
    yield _trial(machine, "tensordot", partial(matmill.tensordot, *arguments), theirs)


@contextmanager
def conjugate(row: Workload, machine: Machine) -> Iterator[Trial]:
    a, b = _random(row, machine, row.a_shape, row.b_shape)
    yield _product(machine, a.mH, b)


@contextmanager
def gram(row: Workload, machine: Machine) -> Iterator[Trial]:
    (a,) = _random(row, machine, row.a_shape)
    yield _product(machine, a.T, a)


@contextmanager
def invariant(row: Workload, machine: Machine) -> Iterator[Trial]:
    x, w = _random(row, machine, row.a_shape, row.b_shape)
    yield _product(machine, x, w.T, batch_invariant=True)


def _experts(row: Workload, machine: Machine) -> tuple[Any, Any, list[int]]:
    """Each row goes to any expert, by chance."""
    (a, b), count = _random(row, machine, row.a_shape, row.b_shape), row.b_shape[0]
    return a, b, np.random.default_rng(0).multinomial(len(a), [1 / count] * count).tolist()


@contextmanager
def grouped(row: Workload, machine: Machine) -> Iterator[Trial]:
    (a, b, sizes), torch = _experts(row, machine), machine.seeded_torch().module
    offsets = torch.tensor(np.cumsum(sizes), dtype=torch.int32, device=a.device)
    ours = partial(matmill.grouped_matmul, a, b, offsets)
    yield _trial(machine, "grouped_matmul", ours, lambda: torch._grouped_mm(a, b, offsets))


@contextmanager
def each(row: Workload, machine: Machine) -> Iterator[Trial]:
    (a, b, sizes), torch = _experts(row, machine), machine.seeded_torch().module
    left, right = ([x.clone() for x in parts] for parts in (a.split(sizes), b))
    ours = partial(matmill.matmul_each, left, right)
    yield _trial(machine, "matmul_each", ours, lambda: list(map(torch.matmul, left, right)))
