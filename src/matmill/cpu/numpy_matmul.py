"""NumPy's own matmul: BLAS for floats, and a plain loop for everything else."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from matmill.cpu import rates
from matmill.cpu.gemm import BLAS_DTYPES, blas_matmul, suits_blas, sum_products
from matmill.cpu.layouts import Array, problem_of, views
from matmill.cpu.panels import cut, in_panels
from matmill.dtypes import FLOAT32, HALVES, DType, is_device_dtype
from matmill.problem import Problem
from matmill.runtime.cpu import Cpu
from matmill.strategy import CpuStrategy, Shortcut, UnsuitableError

_SHORT_SUM = 16  # Even NumPy's plain loop adds this many floats accurately.
_LONG_SIDE, _FEW_LINES = 256, 16
_FEW_ELEMENTS = 1 << 10  # No layout makes this many slow.
_CAST_BYTES = 2 << 20  # NumPy casts whole arrays, and copies of this size stay in the cache.
_MOST_PYTHON_MULTIPLICATIONS = 1 << 17  # Beyond this, their objects would take too much memory.


class NumPy(CpuStrategy):
    """`numpy.matmul` itself, with a batch that shares an operand folded into one product.

    Large operands of another type, and floats in a layout that BLAS cannot read, are copied a
    panel at a time. Small products of halves are taken in float32, and those with a modulus in
    Python's integers.
    """

    name = "numpy"
    summary = "NumPy's own matmul"

    def _estimate(self, problem: Problem, cpu: Cpu) -> float:
        if problem.modulus:
            return _python_seconds(problem)
        dtype, in_place = _working_dtype(problem.dtype), _in_place(problem)
        if in_place is None and problem.dtype in HALVES:
            raise UnsuitableError("it takes halves only in small products that BLAS can read")
        whole = in_place or _folded_if_repaid(problem)
        if dtype in BLAS_DTYPES:
            seconds = rates.blas_seconds(whole, dtype, cpu)
        else:
            seconds = rates.loop_seconds(whole)
        if in_place is None:
            copying = cut(problem, _scratch_per_element(dtype))
            seconds, copied = seconds + copying.count * rates.PANEL / 2, copying.copied
        elif problem.a.dtype == problem.b.dtype == problem.out.dtype == dtype:
            return seconds
        else:
            cast = (x for x in (problem.a, problem.b, problem.out) if x.dtype != dtype)
            copied = sum(x.distinct * x.rows * x.cols for x in cast)
        return seconds + copied * rates.cast_seconds(problem)

    def _shortcut(self, problem: Problem) -> Shortcut | None:
        whole, dtype = _in_place(problem), _working_dtype(problem.dtype)
        if whole is None or whole.count < problem.count:
            return None
        if problem.a.dtype == problem.b.dtype == dtype:
            return _matmul_for(dtype)
        return functools.partial(_matmul_for(dtype), dtype=dtype, casting="unsafe")

    def _multiply(self, a: Array, b: Array, dtype: DType, modulus: int, out: Array) -> None:
        if modulus:
            out[...] = a.astype(object) @ b.astype(object) % modulus
            return
        problem = problem_of(a, b, dtype, out)
        whole = _in_place(problem)
        if whole is None:
            in_panels(sum_products, _scratch_per_element(dtype), a, b, dtype, out)
            return
        if whole.count < problem.count:
            a, b, out = views(whole, a, b, out)
        dtype = _working_dtype(dtype)
        _matmul_for(dtype)(a, b, out=out, dtype=dtype, casting="unsafe")


def _python_seconds(problem: Problem) -> float:
    if problem.multiplications > _MOST_PYTHON_MULTIPLICATIONS:
        raise UnsuitableError("it takes a modulus only for small products")
    steps = problem.count * problem.m * problem.n * (problem.k + 2)
    return 4 * rates.NUMPY_CALL + steps * rates.PYTHON_MULTIPLY


def _matmul_for(dtype: DType) -> Callable[..., Array]:
    return blas_matmul if dtype in BLAS_DTYPES else np.matmul


def _working_dtype(dtype: DType) -> DType:
    return FLOAT32 if dtype in HALVES else dtype


def _scratch_per_element(dtype: DType) -> int:
    return 2 * _working_dtype(dtype).itemsize  # The result may need a total and a term.


def _folded_if_repaid(problem: Problem) -> Problem:
    is_small = problem.count == 1 or (problem.count <= 500 and problem.multiplications <= 2_000_000)
    if is_small or _working_dtype(problem.dtype) not in BLAS_DTYPES:
        return problem
    # BLAS gains nothing from lengthening a side that is long, and may lose its unpacked kernels.
    shares_a = problem.a.distinct < problem.b.distinct
    side, other = (problem.n, problem.m) if shares_a else (problem.m, problem.n)
    packs_long_vectors = side == 1 and other <= _FEW_LINES and problem.k > _LONG_SIDE
    return problem if side >= _LONG_SIDE or packs_long_vectors else problem.folded()


def _in_place(problem: Problem) -> Problem | None:
    """The problem, perhaps folded, if one call of NumPy's runs it well."""
    dtype, a, b = _working_dtype(problem.dtype), problem.a, problem.b
    if dtype.char in "OgG" and not is_device_dtype(dtype):  # Objects and long doubles.
        return problem
    if dtype is not problem.dtype and not a.dtype == b.dtype == problem.dtype:
        return None  # They must be rounded to halves first.
    elements = problem.count * (problem.k * (problem.m + problem.n) + problem.m * problem.n)
    if problem.k <= _SHORT_SUM and elements <= _FEW_ELEMENTS:
        return problem
    whole, is_blas = _folded_if_repaid(problem), dtype in BLAS_DTYPES
    for x in (whole.a, whole.b, whole.out):
        if elements * dtype.itemsize > _CAST_BYTES and x.dtype != dtype:
            return None
        if is_blas and not suits_blas(x.rows, x.cols, x.row_stride, x.col_stride):
            return None
    return whole
