"""What the CPU's work costs, in seconds. Measured on two cores of a Zen 5 EPYC."""

from __future__ import annotations

from matmill.cpu.lanes import InstructionSet, Lanes
from matmill.dtypes import FLOAT16, HALVES, DType
from matmill.problem import Matrices, Problem, ceil_div, round_up
from matmill.runtime.cpu import Cpu

NUMPY_CALL = 1e-6
PANEL = 25e-6  # Cutting one out, and setting up its calls.
COPY_BYTE = 4e-11  # For each byte written by one thread's cast, shift or sum.
COMBINE_CALL = 2e-5
COMBINE = 1e-9  # For each element of a term in `residues.combine`.
PYTHON_MULTIPLY = 4e-8

_THREAD_BANDWIDTH = 25e9
_MEMORY_BANDWIDTH = 150e9
_FLOAT32_MULTIPLY = 1.4e-11  # On one thread, in BLAS.
_FLOAT16_CAST = 2e-9  # NumPy converts these one at a time.
_BLAS_CALL = 7e-8  # For each matrix of a batch.
_BLAS_GRAIN = 1 << 18  # The multiplications for which BLAS starts another thread.
_LOOP_MULTIPLY = {"O": PYTHON_MULTIPLY, "f": 1e-9, "c": 2e-9}
_PACKED_CALL = 6e-5
_PACKED_TILE = 4e-8  # Starting a register tile, and storing it.
_PACKED_WORD = 3e-10
_CACHE_BYTES = 1 << 20
_STREAMS = 16  # Places in memory that the prefetcher follows at once.


def memory_seconds(size: float, threads: float) -> float:
    return size / min(_THREAD_BANDWIDTH * threads, _MEMORY_BANDWIDTH)


def multiply_seconds(dtype: DType) -> float:
    """One multiplication on one thread, in a large BLAS product."""
    return _FLOAT32_MULTIPLY * dtype.itemsize / (2 if dtype.kind == "c" else 4)


def cast_seconds(problem: Problem) -> float:
    """For each element that is copied to the type of the arithmetic, or back."""
    if FLOAT16 in (problem.dtype, problem.a.dtype):
        return _FLOAT16_CAST
    return (8 if problem.dtype in HALVES else 2 * problem.dtype.itemsize) * COPY_BYTE


def blas_seconds(problem: Problem, dtype: DType, cpu: Cpu) -> float:
    """`numpy.matmul` on operands of this shape that are ready for BLAS."""
    m, n, k = problem.m, problem.n, problem.k
    if k == 1:  # NumPy keeps outer products for its own loop.
        return loop_seconds(problem)
    threads = min(cpu.threads, max(1, m * n * k / _BLAS_GRAIN))
    work = m * n * k * multiply_seconds(dtype) / threads
    moving = memory_seconds((m * k + k * n + m * n) * dtype.itemsize, threads)
    if min(m, n) > 1:  # All but a matrix-vector product pack their operands first.
        moving *= 2
    return NUMPY_CALL + problem.count * (_BLAS_CALL + work + moving)


def loop_seconds(problem: Problem) -> float:
    """NumPy's own loop: one thread, and one dot product at a time."""
    each = _LOOP_MULTIPLY.get(problem.dtype.kind, 5e-10)
    for x in (problem.a, problem.b.T):
        step = abs(x.col_stride) * x.dtype.itemsize
        if step >= 64 and step * problem.k > _CACHE_BYTES:  # Every element misses the cache.
            each += 8e-10
    return NUMPY_CALL + problem.count * problem.m * problem.n * (1e-9 + problem.k * each)


def line_seconds(x: Matrices, length: float, stride: int) -> float:
    """Reading or writing a row or column: in vectors, singly, or a cache line for each element."""
    if stride in (0, 1):
        return length * x.dtype.itemsize * 1e-11
    is_scattered = abs(stride) * x.dtype.itemsize > 256 and length > _STREAMS
    return length * (1.2e-9 if is_scattered else 3e-10)


def vector_seconds(dtype: DType) -> float:
    """One multiplication on one thread, in a compiled kernel's vector loop."""
    if dtype.kind == "b":
        return 4e-12
    size = 5 if dtype in HALVES else max(dtype.itemsize, 2)
    return size * (2.5e-11 if dtype.kind == "c" else 9e-12)


def micro_kernel_seconds(
    count: int, m: int, n: int, words: int, lanes: Lanes, isa: InstructionSet
) -> float:
    """On one thread."""
    cols = isa.cols(lanes)
    products = isa.rows * cols * words * lanes.instructions
    each = _PACKED_TILE + products * _FLOAT32_MULTIPLY * lanes.word.itemsize / 4
    return count * ceil_div(m, isa.rows) * ceil_div(n, cols) * each


def packed_seconds(p: Problem, lanes: Lanes, isa: InstructionSet) -> float:
    """On one thread, with the packing."""
    parts = 2 if p.dtype.kind == "c" else 1
    n, words = p.n * parts, ceil_div(p.k * parts, lanes.per_word)
    seconds = _PACKED_CALL + micro_kernel_seconds(p.count, p.m, n, words, lanes, isa)
    for x, lines, width in ((p.a, p.m, isa.rows), (p.b.T, n, isa.cols(lanes))):
        is_in_vectors = x.col_stride == 1 or (x.row_stride == 1 and lines >= width)
        each = _PACKED_WORD * parts**2 * (1 if is_in_vectors else 3 * lanes.per_word)
        seconds += x.distinct * words * (lines * each + round_up(lines, width) * 4 * COPY_BYTE)
    return seconds + memory_seconds(p.stored_bytes, 1)
