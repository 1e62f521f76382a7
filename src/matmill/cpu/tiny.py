"""Batches of tiny matrices, for which a call into BLAS costs more than the product."""

from __future__ import annotations

from dataclasses import replace

from matmill.cpu import rates
from matmill.cpu.compiled import CompiledStrategy, KernelWork, kernel_for
from matmill.cpu.kernel import LONGEST_SIDE, NOTHING_PINNED, CpuKernel, RunSizes, sizes_of
from matmill.problem import Matrices, Problem, merge_batch_axes
from matmill.strategy import UnsuitableError

_LARGE_BATCH = 1000  # Fewer products than this share one kernel for all shapes.


class CpuTiny(CompiledStrategy):
    """Matrices with sides up to 32, on all cores. A large batch gets a kernel for its shape.

    A tall matrix times a tiny one counts as a batch of its rows.
    """

    name = "cpu-tiny"
    summary = "a compiled loop over tiny matrices"

    def _arrange(self, problem: Problem) -> KernelWork:
        if problem.k > LONGEST_SIDE or min(problem.m, problem.n) > LONGEST_SIDE:
            raise UnsuitableError(f"K, and one of M and N, must be at most {LONGEST_SIDE}")
        if problem.n > LONGEST_SIDE or (problem.m <= LONGEST_SIDE and _prefers_columns(problem)):
            problem = problem.transposed()
        if problem.m > LONGEST_SIDE:
            problem = _rows_as_batch(problem)
        if problem.modulus >= 2**63:
            raise UnsuitableError("it takes a modulus below 2**63")
        if problem.modulus:
            types = problem.a.dtype, problem.b.dtype, problem.dtype, problem.out.dtype
            kernel = CpuKernel("tiny_modular", *types)
            return KernelWork(problem, kernel, problem.count, _modular_seconds(problem))
        is_large = problem.count >= _LARGE_BATCH
        pinned = _pin(sizes_of(problem)) if is_large else NOTHING_PINNED
        kernel = kernel_for("tiny", problem, pinned)
        return KernelWork(problem, kernel, problem.count, _seconds(problem, is_large))


def _prefers_columns(problem: Problem) -> bool:
    """The kernel's vectors lie along the rows of b and out."""
    if 1 in (problem.m, problem.n):
        return problem.n == 1 and not problem.a.is_row_major
    return not (problem.a.is_row_major or problem.b.is_row_major)


def _rows_as_batch(problem: Problem) -> Problem:
    def extended(x: Matrices, stride: int) -> Matrices:
        return replace(x, batch=(*x.batch, problem.m), batch_strides=(*x.batch_strides, stride))

    def by_rows(x: Matrices) -> Matrices:
        return replace(extended(x, x.row_stride), rows=1, row_stride=0)

    a, b, out = merge_batch_axes(by_rows(problem.a), extended(problem.b, 0), by_rows(problem.out))
    return replace(problem, a=a, b=b, out=out)


def _pin(sizes: RunSizes[int]) -> RunSizes[int | None]:
    """The shape, and strides within a matrix's reach. Longer ones vary with the batch's length."""
    *fixed, _ = sizes
    return RunSizes._make([*(size if abs(size) < _LARGE_BATCH else None for size in fixed), None])


def _modular_seconds(problem: Problem) -> float:
    each = 1e-8 + problem.m * problem.n * (3e-9 + problem.k * 1e-9)
    return problem.count * each + rates.memory_seconds(problem.stored_bytes, 1)


def _seconds(problem: Problem, is_pinned: bool) -> float:
    m, n, k, a, b, out = problem.m, problem.n, problem.k, problem.a, problem.b, problem.out
    width = 1 << (n - 1).bit_length() if is_pinned else LONGEST_SIDE
    step = 2e-10 if k <= 8 else 5e-10  # The sums of long rows no longer overlap in time.
    each = m * k * max(step, width * rates.vector_seconds(problem.dtype))
    each += 1e-9 if is_pinned else 1e-8 + m * (k + n) * 4e-10
    if abs(a.col_stride) > LONGEST_SIDE:
        each += m * rates.line_seconds(a, k, a.col_stride) / 2
    if b.batch_strides[-1]:
        each += k * rates.line_seconds(b, n, b.col_stride)
    each += m * rates.line_seconds(out, n, out.col_stride)
    return problem.count * each + rates.memory_seconds(problem.stored_bytes, 1)
