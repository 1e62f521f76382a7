"""What identifies a compiled kernel, and what it is told of a problem."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from matmill.cpu.layouts import Array
from matmill.dtypes import DType
from matmill.problem import Problem

T = TypeVar("T")

LONGEST_SIDE = 32  # Of a tiny matrix.
BUFFER = 4096  # Elements in each local array of a skinny kernel, which should stay in the L1 cache.
TILE_ROWS, _DOTS_COLUMNS = 16, 32  # Of a skinny kernel's tile of the result.


def tile_columns(rows: int, by_dots: bool) -> int:
    return _DOTS_COLUMNS if by_dots else BUFFER // min(rows, TILE_ROWS) // 16 * 16


class RunSizes(NamedTuple, Generic[T]):
    """Strides are in elements. `run` and the steps are those of the last batch axis."""

    m: T
    n: T
    k: T
    a_row: T
    a_col: T
    a_step: T
    b_row: T
    b_col: T
    b_step: T
    out_row: T
    out_col: T
    out_step: T
    modulus: T
    run: T


NOTHING_PINNED: RunSizes[int | None] = RunSizes(*[None] * len(RunSizes._fields))


@dataclass(frozen=True)
class CpuKernel:
    """A kernel, its types, and those sizes that are compiled in."""

    name: str  # A module of `kernels`, and after a dot its variant.
    a: DType
    b: DType
    dtype: DType
    out: DType
    pinned: RunSizes[int | None] = NOTHING_PINNED
    instructions: str = ""  # Of a kernel that is written in vectors: see lanes.py.


def sizes_of(problem: Problem) -> RunSizes[int]:
    strides = (
        stride
        for x in (problem.a, problem.b, problem.out)
        for stride in (x.row_stride, x.col_stride, x.batch_strides[-1])
    )
    shape = problem.m, problem.n, problem.k
    return RunSizes._make((*shape, *strides, problem.modulus, problem.batch[-1]))


def layout_of(problem: Problem) -> Array:
    """The sizes; then the length and the three strides of each batch axis, from the last."""
    strides = (x.batch_strides for x in (problem.a, problem.b, problem.out))
    axes = reversed(list(zip(problem.batch, *strides, strict=True)))
    return np.array([*sizes_of(problem), *(n for axis in axes for n in axis)], np.int64)
