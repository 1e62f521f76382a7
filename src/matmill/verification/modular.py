"""Exact products modulo any number below 2**64."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray


def residues(values: NDArray[Any], modulus: int) -> NDArray[np.uint64]:
    wide, is_negative = values.astype(np.uint64), values < 0
    rest = np.where(is_negative, -wide, wide) % np.uint64(modulus)
    return np.where(is_negative & (rest > 0), np.uint64(modulus) - rest, rest)


def modular_dots(rows: NDArray[Any], columns: NDArray[Any], modulus: int) -> NDArray[Any]:
    """Each row times each column, as in long multiplication, with Python's integers to carry."""
    width = (53 - rows.shape[-1].bit_length()) // 2  # So that float64 sums digits exactly.
    shifts = range(0, (modulus - 1).bit_length(), width)

    def digits(values: NDArray[Any]) -> dict[int, NDArray[np.float64]]:
        reduced = residues(values, modulus)
        return {shift: (reduced >> shift & (1 << width) - 1).astype(float) for shift in shifts}

    left, right = digits(rows), digits(columns)
    total = sum(
        (x @ y.mT).astype(np.int64).astype(object) << i + j
        for i, x in left.items()
        for j, y in right.items()
    )
    return np.asarray(total % modulus, np.int64 if modulus <= 2**63 else np.uint64)
