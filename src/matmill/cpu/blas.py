"""The types that BLAS lacks, through the ones that it has."""

from __future__ import annotations

import functools
from collections.abc import Callable

from matmill.cpu import rates
from matmill.cpu.gemm import blas_matmul, sum_products
from matmill.cpu.layouts import Array
from matmill.cpu.modular import digit_dtype, sum_modular_products
from matmill.cpu.panels import Copying, Terms, cut, in_panels
from matmill.cpu.pieces import WHOLE_REACH, best_split, ceiling_power, sum_integer_products
from matmill.cpu.scratch import Scratch
from matmill.dtypes import FLOAT32, DType, is_integer
from matmill.problem import Matrices, Problem
from matmill.runtime.cpu import Cpu
from matmill.strategy import CpuStrategy, UnsuitableError

_FIRST_LOOK = 128  # Of K, for bool: enough to make a dense product true everywhere.


class Blas(CpuStrategy):
    """Integers and bool exactly, in as few float products as their values allow; halves in float32.

    Its estimate assumes that integers fill their type's range: small values are faster.
    """

    name = "blas"
    summary = "float BLAS, exactly for integers"

    _least_seconds = rates.PANEL

    def _estimate(self, problem: Problem, cpu: Cpu) -> float:
        dtype = digit_dtype(problem.modulus) if problem.modulus else problem.dtype
        if not (is_integer(dtype) or problem.is_of_halves):
            raise UnsuitableError(f"it is for integers, bool and halves, not {dtype}")
        copying = cut(problem, _scratch_per_element(dtype))
        if dtype.kind not in "iu":
            casting = copying.count * rates.PANEL + copying.copied * rates.cast_seconds(problem)
            return casting + rates.blas_seconds(copying.problem, FLOAT32, cpu)
        reducing = copying.count * rates.COMBINE_CALL + copying.copied * rates.COMBINE
        return _integer_seconds(copying, cpu) + (3 * reducing if problem.modulus else 0)

    def _multiply(self, a: Array, b: Array, dtype: DType, modulus: int, out: Array) -> None:
        multiply = _BY_KIND.get(dtype.kind, sum_products)
        if modulus:
            multiply, dtype = functools.partial(sum_modular_products, modulus), digit_dtype(modulus)
        in_panels(multiply, _scratch_per_element(dtype), a, b, dtype, out)


def _scratch_per_element(dtype: DType) -> int:
    # An integer may need its cast, a remainder, a digit, and a float of either size.
    return 3 * dtype.itemsize + 12 if dtype.kind in "iu" else 8


def _integer_seconds(copying: Copying, cpu: Cpu) -> float:
    problem = copying.problem
    reach = WHOLE_REACH if problem.modulus else 8 * problem.dtype.itemsize

    def bits(x: Matrices) -> int:
        if x.dtype.kind == "b":
            return 1
        return min(
            problem.modulus.bit_length() or reach, 8 * x.dtype.itemsize + (x.dtype.kind == "u")
        )

    m, n, k = map(ceiling_power, copying.sides)
    large, small = (problem.a, problem.b) if m >= n else (problem.b, problem.a)
    split = best_split(bits(large), bits(small), reach, max(m, n), min(m, n), k)
    outside = split.overhead * problem.multiplications
    calls = copying.count * (rates.PANEL + split.products * 8 * rates.NUMPY_CALL)
    return calls + outside + split.products * rates.blas_seconds(problem, split.dtype, cpu)


def _any_products(pairs: Terms, dtype: DType, out: Array, scratch: Scratch) -> None:
    """Bool. However a sum of ones is rounded, it is zero only if it has no terms."""

    def operand(name: str, x: Array) -> Array:
        return scratch.copy(name, scratch.cast("truth", x, dtype), FLOAT32)

    out[...] = False
    counts = scratch.empty("counts", out.shape, FLOAT32)
    for a, b in pairs:
        is_long = a.shape[-1] > 4 * _FIRST_LOOK
        for depth in (slice(_FIRST_LOOK), slice(_FIRST_LOOK, None)) if is_long else (slice(None),):
            blas_matmul(operand("a", a[..., depth]), operand("b", b[..., depth, :]), out=counts)
            out |= scratch.copy("truth", counts, dtype)
            if out.all():
                return


_BY_KIND: dict[str, Callable[[Terms, DType, Array, Scratch], None]] = {
    "b": _any_products,
    "i": sum_integer_products,
    "u": sum_integer_products,
}
