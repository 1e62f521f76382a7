"""Reaching BLAS through `numpy.matmul`, which hands it only some layouts."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from matmill.cpu.fork_gate import between_forks
from matmill.cpu.layouts import Array
from matmill.cpu.panels import Terms
from matmill.cpu.scratch import Scratch
from matmill.dtypes import FLOAT32, HALVES, DType

BLAS_DTYPES = frozenset(np.dtype(code) for code in "fdFD")

blas_matmul: Callable[..., Array] = between_forks(np.matmul)


def suits_blas(rows: int, cols: int, row_stride: int, col_stride: int) -> bool:
    """Strides are in elements. Other layouts NumPy copies whole, or sums slowly and coarsely."""
    if rows == 1 or cols == 1:
        return (rows == 1 or row_stride > 0) and (cols == 1 or col_stride > 0)
    return (col_stride == 1 and row_stride >= cols) or (row_stride == 1 and col_stride >= rows)


def _is_ready(x: Array, dtype: DType) -> bool:
    if x.dtype != dtype:
        return False
    (rows, cols), (down, across), size = x.shape[-2:], x.strides[-2:], x.itemsize
    return down % size == across % size == 0 and suits_blas(
        rows, cols, down // size, across // size
    )


def sum_products(pairs: Terms, dtype: DType, out: Array, scratch: Scratch) -> None:
    """Multiplies in `dtype` itself, or in float32 where that is a half."""
    wide = FLOAT32 if dtype in HALVES else dtype

    def operand(name: str, x: Array) -> Array:
        if dtype != wide:
            x = scratch.cast(f"{name} rounded", x, dtype)
        return x if _is_ready(x, wide) else scratch.copy(name, x, wide)

    (a, b), *rest = pairs
    total = out if _is_ready(out, wide) else scratch.empty("total", out.shape, wide)
    blas_matmul(operand("a", a), operand("b", b), out=total)
    for a, b in rest:
        term = scratch.empty("term", out.shape, wide)
        total += blas_matmul(operand("a", a), operand("b", b), out=term)
    if total is not out:
        out[...] = total
