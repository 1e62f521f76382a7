"""The small moduli by which wide integers and floats are multiplied: see residues.cuh."""

from __future__ import annotations

import functools
import itertools
import math
import struct
from typing import NamedTuple

import numpy as np

from matmill.dtypes import DType

_REAL_MODULI = (
    256, 255, 253, 251, 247, 241, 239, 233, 229, 227,
    223, 217, 211, 199, 197, 193, 191, 181, 179, 173,
)  # fmt: skip
# Each has a square root of -1.
_COMPLEX_MODULI = (
    241, 233, 229, 221, 205, 197, 193, 181, 173, 157,
    149, 137, 113, 109, 101, 97, 89, 73, 61, 53,
)  # fmt: skip
_MARGIN = 2.2  # Beyond the factor of 2 for the sign, a tenth allows for rounding in the quotient.
_FRACTION_BITS = 18
# On normal values, the bound is this many times an integer's rounding, over their root mean square.
_NORMAL_BOUND = {"f": 1.4, "c": 1.8}
_SPARE = 1.5  # For values with longer tails.

LONGEST_K = 2**32 // 255**2  # A sum of products of residues must not wrap.
MOST_LIMB_PRODUCTS = 24  # Past this, residues are the cheaper way.
ALLOWED_EPS = 7  # Of |A| @ |B|, for rounding the operands. Rounding the result adds one.
NOISE_BITS = 15  # Of a rebuilt sum, where its weights have been cut short.


class Moduli(NamedTuple):
    values: tuple[int, ...] = ()
    parts: int = 1  # Products for each.
    integer_bytes: int = 8  # Of what an element, or a part of one, becomes.
    is_exact: bool = True

    @property
    def planes(self) -> int:
        return len(self.values) * self.parts


def for_integers(k: int) -> Moduli:
    return Moduli(_REAL_MODULI[: 18 if math.prod(_REAL_MODULI[:18]) > _MARGIN * k * 2**126 else 20])


def for_floats(dtype: DType, k: int, more: int) -> Moduli:
    """The fewest with which the guard passes normal values, and `more`."""
    moduli, real = _COMPLEX_MODULI if dtype.kind == "c" else _REAL_MODULI, np.finfo(dtype)
    root_mean_square = _SPARE * _NORMAL_BOUND[dtype.kind] / (ALLOWED_EPS * float(real.eps))
    norm = 2 * root_mean_square * math.sqrt(k)  # Scaling by a power of two may lose half.
    count = next(n for n in itertools.count() if math.prod(moduli[:n]) > _MARGIN * norm**2)
    return Moduli(moduli[: count + more], 1 + (dtype.kind == "c"), real.dtype.itemsize, False)


@functools.cache
def moduli_struct(moduli: Moduli) -> bytes:
    """The end of `Packing` in planes.cuh. An unused table still has one entry."""
    values, size = moduli.values or (2,), moduli.integer_bytes
    product = math.prod(values)
    dropped = 0 if moduli.is_exact else max(0, product.bit_length() - 8 * size - 32)

    def limbs(number: int) -> list[int]:
        return [(number + (1 << dropped >> 1)) >> dropped + 32 * i & 0xFFFFFFFF for i in range(3)]

    table = struct.pack("3Iif", *limbs(-product), dropped, math.sqrt(product / _MARGIN))
    for p in values:
        is_complex = moduli.parts == 2
        root = next(s for s in range(p) if s * s % p == p - 1) if is_complex else 0
        for imaginary, divisor in ((root, 2), (p - root, 2 * root)) if is_complex else ((0, 1),):
            byte_weights = bytes(f * 256**i % p for f in (1, imaginary) for i in range(8))
            offset = -(1 + imaginary) * 2 ** (8 * size - 1) % p  # Top bits are flipped.
            share = pow(product // p * divisor, -1, p)
            fraction = round((share << _FRACTION_BITS) / p)
            fields = p, (2**32 - 1) // p, offset, fraction, *limbs(product // p * share)
            table += byte_weights + struct.pack("7I", *fields)
    return table + bytes(-len(table) % 8)
