"""Parts of the true product, worked out by NumPy in a wider type, with none of our strategies."""

from __future__ import annotations

import math
from collections.abc import Iterator
from importlib import import_module
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from matmill.dtypes import FLOAT32, HALVES, DType, accumulator, is_bfloat16, is_integer
from matmill.verification.modular import modular_dots

Array: TypeAlias = NDArray[Any]

PROMISED_EPS = 16  # What matmill promises on normal data, as a share of |A| @ |B|.
_SLICE = 2048


def finfo(dtype: DType) -> Any:
    """Unlike NumPy's, it knows bfloat16."""
    return (import_module("ml_dtypes") if is_bfloat16(dtype) else np).finfo(dtype)


class Part(NamedTuple):
    """The elements where these rows meet these columns, in each of these matrices."""

    matrices: Array
    rows: Array
    columns: Array

    @classmethod
    def sample(
        cls,
        sizes: tuple[int, int, int],
        k: int,
        seed: int = 0,
        most: int = 4096,
        work: int = 1 << 22,
    ) -> Part:
        """What about `work` multiplications can check, with at most `most` along an axis."""
        counts = [min(size, most) for size in sizes]
        while max(counts) > 2 and _cost(counts, k) > work:
            counts[counts.index(max(counts))] = math.ceil(max(counts) / 2)
        random = np.random.default_rng(seed)
        return cls(*(spread(*pair, random) for pair in zip(sizes, counts, strict=True)))


def _cost(counts: list[int], k: int) -> int:
    """Of the elements, or of fetching their operands, whichever is more."""
    return max(math.prod(counts) * (k + 32), 2 * counts[0] * (counts[1] + counts[2]) * k)


def spread(size: int, count: int, random: np.random.Generator) -> Array:
    """Some positions in order, the first and the last among them."""
    if count >= size:
        return np.arange(size)
    return np.unique([0, size - 1, *random.choice(size, count, replace=False)[2:]])


def wider(dtype: DType) -> DType:
    """A float type whose rounding is negligible beside that of `dtype`'s sums."""
    real = np.longdouble if finfo(dtype).bits == 64 else np.float64
    return np.promote_types(real, np.complex64 if dtype.kind == "c" else real)


def ulp(sizes: Array, dtype: DType) -> Array:
    """The gap between neighbouring values of `dtype`, at each of these sizes."""
    limits = finfo(dtype)
    exponents = np.frexp(np.maximum(sizes, float(limits.smallest_normal)))[1]
    return np.asarray(np.ldexp(float(limits.eps) / 2, exponents))


def slices_of_k(lines: Array, dtype: DType) -> Iterator[Array]:
    """Rows or columns in `dtype`, some of K at a time, so that wide copies stay small."""
    for start in range(0, max(lines.shape[-1], 1), _SLICE):
        yield lines[..., start : start + _SLICE].astype(dtype, copy=False)


def equals_exactly(found: Array, integers: Array) -> Array:
    """NumPy's `==` would round the integers to floats first."""
    if is_integer(found.dtype):
        return np.asarray(found == integers)
    found = found.astype(np.complex128 if found.dtype.kind == "c" else np.float64)
    fits = found.real < (2.0**64 if integers.dtype.kind == "u" else 2.0**63)
    return np.asarray(fits & (found == integers) & (found.real.astype(integers.dtype) == integers))


def integer_dots(rows: Array, columns: Array, dtype: DType, modulus: int | None) -> Array:
    """Each row times each column, modulo `modulus`, or else modulo 2**bits."""
    if modulus:
        return modular_dots(rows, columns, modulus)
    rows, columns = (x.astype(accumulator(dtype), order="C", copy=False) for x in (rows, columns))
    return np.asarray(np.einsum("...ik,...jk->...ij", rows, columns)).astype(dtype)


class Reference:
    """The products of `rows` with `columns`, both along their last axis, in `dtype`'s meaning.

    Floats are summed in `wide`, which is by default a wider type.
    """

    @np.errstate(all="ignore")
    def __init__(
        self,
        rows: Array,
        columns: Array,
        dtype: DType,
        modulus: int | None = None,
        wide: DType | None = None,
    ) -> None:
        self._dtype, self._k = dtype, rows.shape[-1]
        self.true: Array
        if modulus:
            self.true = integer_dots(rows, columns, dtype, modulus)
            return
        pairs = zip(slices_of_k(rows, dtype), slices_of_k(columns, dtype), strict=True)
        if dtype.kind == "b":  # A sum of ones may round, but never to zero.
            self.true = np.asarray(sum(x.astype("f") @ y.astype("f").mT for x, y in pairs)) > 0
        elif is_integer(dtype):
            self.true = np.asarray(sum(integer_dots(x, y, dtype, None) for x, y in pairs))
        else:
            self._limits = finfo(accumulator(dtype))
            self.true, self.scale = np.zeros(()), np.zeros(())  # A @ B and |A| @ |B|
            for pair in pairs:
                x, y = (lines.astype(wide or wider(dtype), copy=False) for lines in pair)
                self.true = self.true + x @ y.mT
                self.scale = self.scale + _finite_sizes(x) @ _finite_sizes(y).mT

    @np.errstate(all="ignore")
    def accepts(self, found: Array, allowed_eps: float) -> Array:
        """Which elements are right: integers exactly, and floats to a share of |A| @ |B|."""
        if is_integer(self._dtype):
            return equals_exactly(found, self.true)
        allowed = allowed_eps * float(self._limits.eps) * self.scale
        finite = np.isfinite(found)
        right = finite & np.isfinite(self.true) & (self.excess(found) <= allowed)
        if not finite.all():
            right |= ~finite & self._explains_non_finite(found, allowed)
        return np.asarray(right)

    def excess(self, found: Array) -> Array:
        """Each |error|, less what underflow and the roundings of the finished sum explain."""
        difference = found - self.true
        error, size = np.abs(difference), np.abs(found.astype(difference.dtype))
        underflow = 2 * self._k * float(self._limits.smallest_subnormal)
        for stored in self._stored_types(found):
            # A conversion may round twice, by way of float32.
            rounding = ulp(size, stored) * (0.71 if stored.kind == "c" else 0.5001)
            if stored in HALVES and found.dtype == FLOAT32:  # It may never have been a half.
                rounding *= found.astype(stored) == found
            error = error - rounding
        return np.asarray(error - underflow)

    def _stored_types(self, found: Array) -> list[DType]:
        return [dtype for dtype in {self._dtype, found.dtype} if not is_integer(dtype)]

    def _explains_non_finite(self, found: Array, allowed: Array) -> Array:
        true = self.true
        largest = min(float(finfo(stored).max) for stored in self._stored_types(found))
        sum_overflows = self.scale + allowed > float(self._limits.max)
        if true.dtype.kind == "c":  # Which part is Inf and which NaN depends on the formula.
            return np.asarray(sum_overflows | ~(np.abs(true) + allowed <= largest))
        result_overflows = np.sign(found.real) * true + allowed > largest
        return np.where(np.isnan(true), np.isnan(found), sum_overflows | result_overflows)

    @np.errstate(all="ignore")
    def errors(self, found: Array) -> Array:
        """Of floats: each |error| / (|A| @ |B|), in eps of the accumulator."""
        error = np.abs(found - self.true)
        return np.asarray(error / np.where(self.scale > 0, self.scale, 1) / float(self._limits.eps))

    def fault(self, found: Array, part: Part, right: Array) -> str | None:
        """What is wrong with a sample, in one line, if anything is."""
        if right.all():
            return None
        first = tuple(np.argwhere(~right)[0])
        matrix, row, column = (int(axis[i]) for axis, i in zip(part, first, strict=True))
        return (
            f"{np.count_nonzero(~right)} of {right.size} sampled elements are wrong; matrix "
            f"{matrix}, row {row}, column {column} is {found[first]}, not {self.true[first]}"
        )


def _finite_sizes(values: Array) -> Array:
    sizes = np.abs(values)
    sizes[~np.isfinite(sizes)] = 0
    return sizes
