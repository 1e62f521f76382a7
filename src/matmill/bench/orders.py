"""How an operand lies in the contiguous array that stores it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from matmill.problem import SECTOR_BYTES, Shape

#: For batches only, where "C" (row-major) and "F" (column-major) suit any matrix.
STRIDED = ("unaligned", "padded", "alternate", "stepped", "batch-last")

_SAMPLED_MATRICES = 64


def stored_shape(shape: Shape, order: str) -> Shape:
    if order not in STRIDED:
        return (*shape[:-2], shape[-1], shape[-2]) if order == "F" else shape
    count, rows, cols = shape
    return {
        "unaligned": (count + 1, rows, cols),
        "padded": (count, rows + 1, cols + 1),
        "alternate": (2 * count, rows, cols),
        "stepped": (count, rows, 2 * cols),
        "batch-last": (rows, cols, count),
    }[order]


def in_order(stored: Any, order: str) -> Any:
    """The operand, as a view."""
    match order:
        case "F":
            return stored.swapaxes(-1, -2)
        case "unaligned":
            shape = stored[1:].shape
            return stored.reshape(-1)[1 : 1 + math.prod(shape)].reshape(shape)
        case "padded":
            return stored[:, :-1, :-1]
        case "alternate":
            return stored[::2]
        case "stepped":
            return stored[..., ::2]
        case "batch-last":
            return stored.swapaxes(0, 2).swapaxes(1, 2)
    return stored


def touched_bytes(shape: Shape, order: str, itemsize: int) -> int:
    """Those of every sector that holds an element."""
    if order not in ("padded", "alternate", "stepped"):
        return math.prod(shape) * itemsize
    sample = stored_shape((_SAMPLED_MATRICES, *shape[1:]), order)
    places = in_order(np.arange(math.prod(sample)).reshape(sample), order)
    sectors = len(np.unique(places * itemsize // SECTOR_BYTES))
    return sectors * SECTOR_BYTES * shape[0] // _SAMPLED_MATRICES
