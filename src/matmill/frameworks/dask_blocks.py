"""What a Dask worker does with blocks, so that the result is the same however K is chunked."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from matmill import run
from matmill.dtypes import DType
from matmill.options import Options, parse_scalars, with_scaling
from matmill.run import sums
from matmill.run.job import Request
from matmill.run.overflow import overflow_error, overflow_in_panel

_INT64: DType = np.dtype(np.int64)
_DIGIT_BITS = 16  # Products of two such digits can be added 2**31 times in int64.


@dataclass(frozen=True)
class BlockProduct:
    """Terms and their sums have one more axis than the result, of length one.

    Under `overflow="raise"` they are true values: int64, or Python's integers where that is too
    narrow. Only a whole sum is judged.
    """

    request: Request  # For the whole arrays.
    alpha: Any
    options: Options
    cuts_k: bool
    unknown_axes: tuple[int, ...]  # Of the batch, along which neither size was known.

    def term(self, a: Any, b: Any) -> Any:
        request = self.request
        if any(a.shape[axis] != b.shape[axis] for axis in self.unknown_axes):
            raise ValueError(  # A block of one matrix would be broadcast.
                f"blocks of shapes {a.shape} and {b.shape} do not match: "
                "call compute_chunk_sizes() on both Dask arrays"
            )
        if request.is_checked:
            return self._true_product(a, b)[..., None]
        dtype = request.dtype
        if self.cuts_k:
            a, b = (sums.cast(x, sums.operand_dtype(request, x.dtype)) for x in (a, b))
            # Two residues may not fit their own type.
            dtype = np.dtype(np.uint64) if request.modulus else sums.sum_dtype(request)
        return self._multiply(a, b, dtype, self.alpha)[..., None]

    @np.errstate(all="ignore")
    def add(self, terms: Any, **_: Any) -> Any:
        return functools.reduce(self._add, terms) if isinstance(terms, list) else terms

    def finish(self, total: Any, block_info: Any) -> Any:
        total, dtype = total[..., 0], self.request.dtype
        if self.request.is_checked:
            misfits = (total < np.iinfo(dtype).min) | (total > np.iinfo(dtype).max)
            if misfits.any():
                at = tuple(map(int, np.unravel_index(int(misfits.argmax()), total.shape)))
                starts = tuple(start for start, _ in block_info[0]["array-location"])
                if np.isnan(starts).any():  # Dask does not know where this block lies.
                    raise overflow_error(None, int(total[at]), dtype)
                starts = tuple(map(int, starts))
                raise overflow_in_panel(self.request, starts, at, int(total[at]))
        return sums.cast(total, dtype)

    def _add(self, x: Any, y: Any) -> Any:
        total = x + y
        if self.request.modulus:
            modulus = total.dtype.type(self.request.modulus)
            return total - modulus * ((total < x) | (total >= modulus))  # It may have wrapped.
        if self.request.is_checked and total.dtype == _INT64:
            has_wrapped = ((x ^ total) & (y ^ total)) < 0
            return x.astype(object) + y if has_wrapped.any() else total
        return total

    def _true_product(self, a: Any, b: Any) -> Any:
        try:
            return self._multiply(a, b, _INT64, self.alpha, checks=True)
        except OverflowError:
            return int(self.alpha) * sum(
                self._multiply(x, y, _INT64, 1, checks=True).astype(object) << (i + j)
                for i, x in _digits(a)
                for j, y in _digits(b)
            )

    def _multiply(self, a: Any, b: Any, dtype: DType, alpha: Any, checks: bool = False) -> Any:
        scalars = parse_scalars(alpha, 0, None)
        options = self.options.cast_to(dtype)._replace(checks_overflow=checks)
        return run.multiply(a, b, None, scalars, None, with_scaling(options, scalars))


def _digits(x: Any) -> list[tuple[int, Any]]:
    """Each with its shift. Only the highest has a sign."""
    *low, top = range(0, 8 * x.itemsize, _DIGIT_BITS)
    digits = [(shift, (x >> shift).astype(np.uint16)) for shift in low]
    return [*digits, (top, x >> top if top else x)]
