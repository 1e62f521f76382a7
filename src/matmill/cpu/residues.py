"""Arithmetic modulo any m below 2**64, on whole arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from matmill.cpu.layouts import Array

_BLOCK = 8192  # Elements whose temporaries stay in the cache.


def combine(
    terms: Sequence[tuple[int, Array]], modulus: int, out: Array, *, centred: bool = False
) -> Array:
    """The sum of `weight * array` over `terms`, in [0, modulus) or else `centred` on zero.

    Elements are cut into halves of 32 bits. The quotient is then small enough for floats to find
    it, and the remainder is right although its terms wrap. `out` may be one of the arrays.
    """
    arrays, m = [array for _, array in terms], _wrapped(modulus)
    weights = [(weight % modulus, (weight << 32) % modulus) for weight, _ in terms]
    types = [np.uint64 if x.dtype == np.uint64 else np.int64 for x in arrays]
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    access: Any = [*[["readonly"]] * len(arrays), ["writeonly"]]
    with np.nditer(
        [*arrays, out], flags, access, [*types, np.int64], casting="unsafe", buffersize=_BLOCK
    ) as blocks:
        for *values, result in blocks:
            total, quotient = np.zeros(result.size, np.int64), np.zeros(result.size)
            for array, x, both in zip(arrays, values, weights, strict=True):
                halves = (x & 0xFFFF_FFFF, x >> 32) if array.itemsize == 8 else (x,)
                for half, weight in zip(halves, both, strict=False):
                    total += half.view(np.int64) * _wrapped(weight)
                    quotient += half.view(np.int64) * (weight / modulus)
            total -= (nearest := np.rint(quotient)).astype(np.int64) * m
            if modulus >= 2**63:  # Just past half of it, that may have wrapped.
                fraction = quotient - nearest
                total -= m * ((fraction > 0.25) & (total < 0))
                total += m * ((fraction < -0.25) & (total >= 0))
            result[...] = total if centred else total + (total >> 63 & m)
    return out


def _wrapped(number: int) -> int:
    return number - (number >> 63 << 64)
