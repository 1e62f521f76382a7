"""Products with a short side, which are one pass over the large operand."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from matmill.cpu import rates
from matmill.cpu.compiled import CompiledStrategy, KernelWork, kernel_for
from matmill.cpu.kernel import TILE_ROWS, tile_columns
from matmill.cpu.layouts import Array, views
from matmill.dtypes import FLOAT32, HALVES, is_integer
from matmill.problem import Matrices, Problem, ceil_div, dense_strides
from matmill.runtime.cpu import Cpu
from matmill.strategy import UnsuitableError

_SHORT_SIDE = 64
_ENOUGH_TILES = 64  # With fewer, K is sliced. Not the number of cores, on which bits would depend.
_SLICE_MULTIPLICATIONS = 1 << 19  # The least that repays a slice.


class CpuSkinny(CompiledStrategy):
    """Integers, bool and halves where M, N or K is at most 64, on all cores and with no copies."""

    name = "cpu-skinny"
    summary = "one compiled pass over the large operand"

    def _estimate(self, problem: Problem, cpu: Cpu) -> float:
        if problem.modulus:
            raise UnsuitableError("it takes no modulus")
        if not (is_integer(problem.dtype) or problem.is_of_halves):
            raise UnsuitableError(f"it is for integers, bool and halves, not {problem.dtype}")
        return super()._estimate(problem, cpu)

    def _arrange(self, problem: Problem) -> KernelWork:
        if min(problem.m, problem.n, problem.k) > _SHORT_SIDE:
            raise UnsuitableError(f"one of M, N and K must be at most {_SHORT_SIDE}")
        problem = problem.folded()
        ways = [(p, by_dots) for p in (problem, problem.transposed()) for by_dots in (True, False)]
        problem, by_dots = min(ways, key=lambda way: _seconds(*way))
        whole = _work(problem, by_dots)
        slices = min(
            _ENOUGH_TILES // whole.items,
            problem.multiplications // whole.items // _SLICE_MULTIPLICATIONS,
            problem.k // 64,
        )
        if slices < 2:
            return whole
        depth = problem.k // slices // 64 * 64
        slices, left_over = divmod(problem.k, depth)
        even = _work(_sliced(problem, slices, depth), by_dots)
        rest = _work(_sliced(problem, 1, left_over), by_dots)
        return _SlicedWork(problem, even.kernel, even.items, whole.seconds, even, rest)


@dataclass(frozen=True)
class _SlicedWork(KernelWork):
    """Equal slices of K as one more batch axis, then the rest of K, added up in a fixed order."""

    even: KernelWork
    rest: KernelWork

    def run(self, a: Array, b: Array, out: Array) -> None:
        sliced = self.even.problem
        slices, *batch = sliced.batch
        parts = np.empty((slices + 1, *batch, sliced.m, sliced.n), sliced.out.dtype)
        done = slices * sliced.k
        self.even.run(a, b, parts)
        self.rest.run(a[..., done:], b[..., done:, :], parts[-1])
        views(self.problem, a, b, out)[2][...] = parts.sum(axis=0, dtype=parts.dtype)


def _work(problem: Problem, by_dots: bool) -> KernelWork:
    kernel = kernel_for("skinny.dots" if by_dots else "skinny.rows", problem)
    down, across = _tiles(problem, by_dots)
    return KernelWork(problem, kernel, problem.count * down * across, _seconds(problem, by_dots))


def _tiles(problem: Problem, by_dots: bool) -> tuple[int, int]:
    return ceil_div(problem.m, TILE_ROWS), ceil_div(problem.n, tile_columns(problem.m, by_dots))


def _sliced(problem: Problem, slices: int, depth: int) -> Problem:
    batch = (slices, *problem.batch)

    def along_k(x: Matrices) -> Matrices:
        strides = (depth * x.col_stride, *x.batch_strides)
        return replace(x, cols=depth, batch=batch, batch_strides=strides)

    *strides, row_stride, col_stride = dense_strides((*batch, problem.m, problem.n))
    parts = replace(
        problem.out,
        dtype=FLOAT32 if problem.dtype in HALVES else problem.dtype,
        row_stride=row_stride,
        col_stride=col_stride,
        batch=batch,
        batch_strides=tuple(strides),
    )
    return replace(problem, a=along_k(problem.a), b=along_k(problem.b.T).T, out=parts)


def _seconds(problem: Problem, by_dots: bool) -> float:
    m, n, k, a, b = problem.m, problem.n, problem.k, problem.a, problem.b
    down, across = _tiles(problem, by_dots)
    multiply = rates.vector_seconds(problem.dtype)

    def line(x: Matrices, length: float, stride: int) -> float:
        return 3e-9 + rates.line_seconds(x, length, stride)

    if by_dots:
        reading = across * m * line(a, k, a.col_stride) + down * n * line(b, k, b.row_stride)
        work = m * n * (5e-9 + k * multiply)
    else:
        reading = down * across * k * line(b, n / across, b.col_stride)
        work = m * k * across * (4e-9 + n / across * multiply * (6 if problem.is_of_halves else 2))
    writing = m * across * line(problem.out, n / across, problem.out.col_stride)
    each = down * across * 1.5e-8 + reading + work + writing
    return problem.count * each + rates.memory_seconds(problem.stored_bytes, 1)
