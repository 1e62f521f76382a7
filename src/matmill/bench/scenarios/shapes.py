"""What a program pays when its shapes change, or when PyTorch watches its products."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

import matmill
from matmill.bench.libraries import Holder, Peer
from matmill.bench.machine import Machine
from matmill.bench.operands import full_range
from matmill.bench.programs import fault_in
from matmill.bench.timing import QUICK, Contender, race
from matmill.bench.trial import Call, Trial
from matmill.bench.workloads import Workload
from matmill.dtypes import DEVICE_DTYPES, DType
from matmill.problem import Shape

Products = Iterator[tuple[Any, Any]]

_WEIGHTS = (1.5, 1), (1, 1), (3.5, 1), (1, 3.5)  # Llama 3's, as multiples of its width.
_KEYS_WEIGHT = 0.25, 1  # Where it is not joined to that of the queries.
_RANDOM_PRODUCTS = 100
_FIRST_KEYS = 128


def _normal(library: Holder, shape: Shape, dtype: DType) -> Any:
    return library.normal(math.prod(shape), dtype).reshape(shape)


def transformer(library: Holder, row: Workload) -> Products:
    """`x[:M] @ w.T` for four weights, and each M up to the row's."""
    return _layers(library, row, _WEIGHTS, range(1, row.a_shape[0] + 1))


def _layers(
    library: Holder, row: Workload, weights: Iterable[tuple[float, float]], counts: Iterable[int]
) -> Products:
    most, width = row.a_shape
    shapes = [(int(rows * width), int(cols * width)) for rows, cols in weights]
    layers = [[_normal(library, x, row.dtype) for x in ((most, k), (n, k))] for n, k in shapes]
    return ((x[:m], w.T) for m in counts for x, w in layers)


def attention(library: Holder, row: Workload) -> Products:
    """One query for each head, on keys and values that grow by one in each step."""
    heads, _, most = row.b_shape
    query = _normal(library, row.a_shape, row.dtype)
    keys, values = (_normal(library, (heads, most, query.shape[-1]), row.dtype) for _ in "kv")
    scores = library.normal(heads * most, row.dtype)
    for length in range(min(_FIRST_KEYS, most // 2), most):
        yield query, keys[:, :length].mT
        yield scores[: heads * length].reshape(heads, 1, length), values[:, :length]


def random_sides(library: Holder, row: Workload) -> Products:
    """Each order of magnitude is as likely as another."""
    random = np.random.default_rng(0)
    names = itertools.cycle(("float32", "float16", "bfloat16"))
    for name in itertools.islice(names, _RANDOM_PRODUCTS):
        m, k, n = np.rint(row.a_shape[0] ** random.random(3)).astype(int).tolist()
        dtype = DEVICE_DTYPES[name]
        yield _normal(library, (m, k), dtype), _normal(library, (k, n), dtype)


def one_product(library: Holder, row: Workload) -> Products:
    a, b = (full_range(library, math.prod(x), row.dtype) for x in (row.a_shape, row.b_shape))
    yield a.reshape(row.a_shape), b.reshape(row.b_shape)


@contextmanager
def round_and_round(row: Workload, machine: Machine) -> Iterator[Trial]:
    """A call is one round of all the shapes."""
    torch = machine.seeded_torch()
    pairs = list(transformer(torch, row))

    def one_round(multiply: Callable[..., Any]) -> None:
        for a, b in pairs:
            multiply(a, b)

    yield _trial(machine, one_round, *pairs[-1])


@contextmanager
def worst_layer(row: Workload, machine: Machine) -> Iterator[Trial]:
    """The `x[:M] @ w.T` that is furthest behind in a quick race, to be timed again."""
    torch = machine.seeded_torch()

    def speedup(pair: tuple[Any, Any]) -> float:
        ours, theirs = (
            Contender(partial(multiply, *pair), torch.wait)
            for multiply in (matmill.matmul, torch.module.matmul)
        )
        race(ours, [theirs], QUICK)
        return theirs.seconds / ours.seconds

    # Powers of two, and three times those.
    counts = [m for m in range(1, row.a_shape[0] + 1) if m // (m & -m) <= 3]
    a, b = min(_layers(torch, row, (*_WEIGHTS, _KEYS_WEIGHT), counts), key=speedup)
    trial = _trial(machine, lambda multiply: multiply(a, b), a, b)
    trial.note = f"the worst is {len(a)}×{len(b)}×{b.shape[1]}"
    yield trial


@contextmanager
def parameter(row: Workload, machine: Machine) -> Iterator[Trial]:
    x, w = _layer(row, machine)
    with machine.seeded_torch().module.no_grad():
        yield _trial(machine, lambda multiply: multiply(x, w), x, w)


@contextmanager
def backward(row: Workload, machine: Machine) -> Iterator[Trial]:
    x, w = _layer(row, machine)
    gradient = _normal(machine.seeded_torch(), row.out_shape, row.dtype)
    x.requires_grad_()

    def step(multiply: Callable[..., Any]) -> None:
        x.grad = w.grad = None
        multiply(x, w).backward(gradient)

    def fault() -> str | None:
        step(matmill.matmul)
        return fault_in(gradient, w.detach().T, x.grad) or fault_in(x.detach().T, gradient, w.grad)

    trial = _trial(machine, step, x.detach(), w.detach())
    trial.fault = fault
    yield trial


def _layer(row: Workload, machine: Machine) -> tuple[Any, Any]:
    torch = machine.seeded_torch()
    x, w = (_normal(torch, shape, row.dtype) for shape in (row.a_shape, row.b_shape))
    return x, torch.module.nn.Parameter(w)


def _trial(machine: Machine, step: Callable[[Any], Any], a: Any, b: Any) -> Trial:
    """`step` takes the function that multiplies. `a` and `b` are one of its products."""

    def theirs(peer: Peer) -> Call:
        return Call(partial(step, peer.module.matmul), peer.wait)

    trial = Trial(
        Call(partial(step, matmill.matmul), machine.peers["torch"].wait),
        lambda: matmill.plan(a, b).strategy,
        lambda: fault_in(a, b, matmill.matmul(a, b)),
    )
    trial.add_peer(machine, "torch", theirs)
    return trial
