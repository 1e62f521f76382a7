"""Products modulo m, by float BLAS."""

from __future__ import annotations

import numpy as np

from matmill.cpu.layouts import Array
from matmill.cpu.panels import Terms
from matmill.cpu.pieces import WHOLE_REACH, bits_of, float_terms
from matmill.cpu.residues import combine
from matmill.cpu.scratch import Scratch
from matmill.dtypes import DType

_INT64: DType = np.dtype(np.int64)
_MOST_TERMS = 1000  # Each is at most 2**53, so this many add up in int64.


def digit_dtype(modulus: int) -> DType:
    """It holds a centred residue, with room to round it to a digit."""
    return np.dtype(np.int32) if modulus < 2**31 else _INT64


def sum_modular_products(
    modulus: int, pairs: Terms, dtype: DType, out: Array, scratch: Scratch
) -> None:
    """Exact float products are added up, and reduced only when their weight changes."""

    def operand(name: str, x: Array) -> Array:
        if x.itemsize == 1 or bits_of(x) <= min(modulus.bit_length(), 63):
            return x
        return combine([(1, x)], modulus, scratch.like(name, x, dtype), centred=True)

    run = scratch.empty("run", out.shape, _INT64)
    run_shift = run_length = 0
    earlier: list[tuple[int, Array]] = []
    for a, b in pairs:
        left, right = operand("a", a), operand("b", b)
        for shift, term in float_terms(left, right, out.shape, dtype, WHOLE_REACH, scratch):
            if run_length and (shift != run_shift or run_length == _MOST_TERMS):
                earlier = [(1, combine([*earlier, (1 << run_shift, run)], modulus, out))]
                run_length = 0
            if run_length:
                np.add(run, term, out=run, dtype=_INT64, casting="unsafe")
            else:
                np.copyto(run, term, casting="unsafe")
            run_shift, run_length = shift, run_length + 1
    combine([*earlier, (1 << run_shift, run)], modulus, out)
