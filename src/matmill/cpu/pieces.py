"""Exact integer products as sums of float products.

Floats add integers exactly while every partial sum fits their significand. So the operands are
cut into signed digits, and K into chunks, just small enough for that. A value "has b bits" here
if its magnitude is at most 2**(b-1): then K products of a-bit and b-bit values are exact where
`a + b - 2 + log2(K)` is at most the significand's length.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from matmill.cpu import rates
from matmill.cpu.gemm import blas_matmul
from matmill.cpu.layouts import Array
from matmill.cpu.panels import Terms
from matmill.cpu.scratch import Scratch
from matmill.dtypes import DType
from matmill.problem import Shape, ceil_div

_SIGNIFICANDS: dict[DType, int] = {np.dtype(np.float32): 24, np.dtype(np.float64): 53}
_SHORTEST_CHUNK = 64
WHOLE_REACH = 128  # No bit of any product is dropped, as a modulus needs.


@dataclass(frozen=True)
class Split:
    """How to cut two operands. The larger is cut once; the smaller afresh for each of its digits,
    as widely as that digit leaves room for, and only as far as still reaches the result."""

    dtype: DType  # The float type.
    chunk: int
    room: int  # The bits that two digits may have between them.
    width: int  # Of the larger operand's digits.
    products: int
    overhead: float  # Seconds outside BLAS, for each multiplication.


def ceiling_power(size: int) -> int:
    """Sizes are rounded up before `best_split`, so that its answers are mostly remembered."""
    return 1 << (size - 1).bit_length()


@functools.lru_cache(maxsize=4096)
def best_split(
    large_bits: int, small_bits: int, reach: int, long: int, short: int, k: int
) -> Split:
    """The cheapest exact split of (long × k) @ (k × short), for a result of `reach` bits."""

    def options(dtype: DType, chunk: int) -> Iterator[Split]:
        room = _SIGNIFICANDS[dtype] + 2 - (chunk - 1).bit_length()
        copy = max(dtype.itemsize, min(reach, 64) // 8) * rates.COPY_BYTE
        widest = min(large_bits, room - 1)
        for width in range(widest, widest // 3, -1):
            shifts = range(0, large_bits, width)
            products = sum(
                ceil_div(min(small_bits, reach - shift), room - min(width, large_bits - shift))
                for shift in shifts
            )
            # Cutting a digit takes about five passes, and adding up a product three.
            passes = (5 * len(shifts) - 3) / short + (5 * products - 3) / long
            passes += 3 * products / chunk
            if reach == WHOLE_REACH:  # Each is then reduced.
                passes += 12 * products / k
            yield Split(dtype, chunk, room, width, products, passes * copy)

    def cost(split: Split) -> float:
        in_blas = rates.multiply_seconds(split.dtype) / 2
        in_blas += rates.memory_seconds(split.dtype.itemsize * (1 / short + 1 / long), 1)
        calls = 5 * rates.NUMPY_CALL / (long * short * split.chunk)
        return split.products * (in_blas + calls) + split.overhead

    chunks = [k, *(k >> n for n in range(1, (k // _SHORTEST_CHUNK).bit_length()))]
    return min((s for t in _SIGNIFICANDS for chunk in chunks for s in options(t, chunk)), key=cost)


def sum_integer_products(pairs: Terms, dtype: DType, out: Array, scratch: Scratch) -> None:
    # Values that agree modulo 2**bits give the same bits, and the signed ones are smaller.
    total = out.view(f"i{dtype.itemsize}")

    def operand(name: str, x: Array) -> Array:
        if x.dtype.kind in "biu" and x.itemsize < dtype.itemsize:
            return x
        return scratch.cast(name, x, dtype).view(total.dtype)

    form = total.shape, total.dtype, 8 * total.itemsize, scratch
    terms = (t for a, b in pairs for t in float_terms(operand("a", a), operand("b", b), *form))
    for index, (shift, term) in enumerate(terms):
        whole = np.dtype(f"i{max(term.itemsize, total.itemsize)}")
        if index == 0 and whole == total.dtype:
            np.copyto(total, term, casting="unsafe")
            continue
        # By way of an integer that holds it, since only casts between integers wrap.
        target = scratch.empty("shifted", total.shape, total.dtype) if index else total
        np.left_shift(term, shift, out=target, dtype=whole, casting="unsafe")
        if index:
            total += target


def bits_of(x: Array) -> int:
    if x.dtype.kind == "b":
        return 1
    return (max(int(x.max()), -int(x.min()), 1) - 1).bit_length() + 1


def float_terms(
    a: Array, b: Array, shape: Shape, dtype: DType, reach: int, scratch: Scratch
) -> Iterator[tuple[int, Array]]:
    """Shifts, from 0, and exact float products, that add up to `a @ b` modulo 2**reach.

    Digits are cut in `dtype`. Each product has this `shape`, and overwrites the last.
    """
    k = a.shape[-1]
    order = 1 if a.size >= b.size else -1
    large, small = (a, b)[::order]
    large_bits, small_bits = bits_of(large), bits_of(small)
    long, short = map(ceiling_power, shape[-2:][::order])
    split = best_split(large_bits, small_bits, reach, long, short, ceiling_power(k))
    term = scratch.empty("term", shape, split.dtype)

    def digits(
        name: str, x: Array, bits: int, width: int, reach: int
    ) -> Iterator[tuple[int, Array]]:
        if bits <= min(width, reach):
            yield 0, scratch.copy(name, x, split.dtype)
            return
        rest = scratch.copy(f"{name} rest", x, dtype)
        spare = scratch.like(f"{name} digit", x, dtype)
        for shift, digit in _digits(rest, spare, bits, width, reach):
            yield shift, scratch.copy(name, digit, split.dtype)

    for shift, first in digits("large", large, large_bits, split.width, reach):
        width = split.room - min(split.width, large_bits - shift)
        for further, second in digits("small", small, small_bits, width, reach - shift):
            left, right = (first, second)[::order]
            for start in range(0, k, split.chunk):
                depth = slice(start, start + split.chunk)
                yield shift + further, blas_matmul(left[..., depth], right[..., depth, :], out=term)


def _digits(
    rest: Array, digit: Array, bits: int, width: int, reach: int
) -> Iterator[tuple[int, Array]]:
    """Shifts and digits of `width` bits or fewer, that add up to `rest` modulo 2**reach.

    Both arrays are overwritten.
    """
    *lower, top = range(0, min(bits, reach), width)
    for shift in lower:
        yield shift, _low_bits(rest, width, digit)
        rest >>= width
        rest += digit < 0  # Subtracting the digit first could overflow.
    yield top, _low_bits(rest, reach - top, digit) if bits > reach else rest


def _low_bits(x: Array, count: int, out: Array) -> Array:
    """The lowest `count` bits, as a signed number."""
    spare = 8 * x.itemsize - count
    np.left_shift(x, spare, out=out)
    out >>= spare
    return out
