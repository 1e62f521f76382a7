"""`matmul_each` on separately allocated matrices, beside a loop of PyTorch's products."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

import matmill
from matmill.bench.libraries import Holder, Peer
from matmill.bench.machine import Machine
from matmill.bench.trial import Call, Trial
from matmill.bench.workloads import Workload
from matmill.dtypes import DType
from matmill.problem import Shape
from matmill.verification.reference import PROMISED_EPS, Reference, spread

_SHORTEST_SIDE = 8
_CHECKED_PRODUCTS = 200


@contextmanager
def shared(row: Workload, machine: Machine) -> Iterator[Trial]:
    yield _trial([row.a_shape[1:]] * row.a_shape[0], [row.b_shape], row.dtype, machine)


@contextmanager
def pairs(row: Workload, machine: Machine) -> Iterator[Trial]:
    """Each pair has its own M, N and K, of up to the row's."""
    count, *longest = row.sizes
    random = np.random.default_rng(0)
    sizes = random.integers(_SHORTEST_SIDE, longest, (count, 3), endpoint=True).tolist()
    yield _trial([(m, k) for m, _, k in sizes], [(k, n) for _, n, k in sizes], row.dtype, machine)


def _trial(a_shapes: list[Shape], b_shapes: list[Shape], dtype: DType, machine: Machine) -> Trial:
    holder = machine.holder
    holder.seed(0)
    a, b = ([_matrix(holder, shape, dtype) for shape in x] for x in (a_shapes, b_shapes))
    repeats = len(a) // len(b)
    ours = partial(matmill.matmul_each, a, b[0] if len(b) == 1 else b, **machine.options)

    def loop(peer: Peer) -> Call:
        left, right = ([peer.adopt(x, holder) for x in arrays] for arrays in (a, b))
        right *= repeats
        return Call(lambda: list(map(peer.module.matmul, left, right)), peer.wait)

    def fault() -> str | None:
        sample = spread(len(a), _CHECKED_PRODUCTS, np.random.default_rng(0)).tolist()
        for index in sample:  # So that an earlier result left in reused memory is wrong now.
            holder.copy(a[index], _matrix(holder, a_shapes[index], dtype))
        results = ours()
        if len(results) != len(a):
            return f"there are {len(results)} results"
        for index in sample:
            x, y, z = map(holder.to_host, (a[index], b[index // repeats], results[index]))
            reference = Reference(x, y.T, dtype)
            fits = (z.shape, z.dtype) == (reference.true.shape, dtype)
            if not (fits and reference.accepts(z, PROMISED_EPS).all()):
                return f"product {index} is wrong"
        return None

    trial = Trial(Call(ours, holder.wait), lambda: "one launch", fault)
    trial.add_peer(machine, "torch", loop)
    return trial


def _matrix(holder: Holder, shape: Shape, dtype: DType) -> Any:
    return holder.normal(math.prod(shape), dtype).reshape(shape)
