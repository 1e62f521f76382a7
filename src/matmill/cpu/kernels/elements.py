"""Reading, adding up and writing single elements, for every type."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from matmill.cpu.kernels.intrinsics import from_float16, inlined, to_float16, vector_adder
from matmill.dtypes import FLOAT16, FLOAT32, HALVES, DType, is_bfloat16

Function: TypeAlias = Callable[..., Any]


def stored_type(dtype: DType) -> DType:
    """Numba has no halves, and takes a bool byte to be 0 or 1: both travel as bits."""
    return np.dtype(f"u{dtype.itemsize}") if dtype.kind == "b" or dtype in HALVES else dtype


def working_type(dtype: DType) -> DType:
    """Integers are unsigned, so that they wrap; and no vector unit multiplies bytes."""
    if dtype.kind in "iu":
        return np.dtype(f"u{max(dtype.itemsize, 2)}")
    return FLOAT32 if dtype in HALVES else stored_type(dtype)


def reader(source: DType, dtype: DType) -> Function:
    """From a stored element to the working type of `dtype`."""
    cast = working_type(dtype).type
    if source.kind == "b":
        return inlined(lambda byte: cast(byte != 0))
    if source in HALVES:
        widen = from_float16 if source == FLOAT16 else _from_bfloat16
        return inlined(lambda bits: cast(widen(bits)))
    return inlined(lambda value: cast(value))


def writer(target: DType) -> Function:
    """From a sum to what is stored."""
    if target in HALVES:
        return _to_bfloat16 if is_bfloat16(target) else inlined(lambda total: to_float16(total))
    cast = stored_type(target).type
    return inlined(lambda total: cast(total))


def adder(dtype: DType, total_type: DType, *, in_any_order: bool = False) -> Function:
    """`total + x * y`. Floats may fuse the two, and Inf, NaN and subnormals keep their meaning."""
    cast = total_type.type
    if dtype.kind == "b":
        return inlined(lambda total, x, y: cast(total | (x & y)))
    freedoms = {"contract", "reassoc"} if in_any_order else {"contract"}
    return inlined(lambda total, x, y: cast(total + x * y), fastmath=freedoms)


def row_adder(dtype: DType, width: int) -> Any:
    """`sums[:width] += x * rows[at:at + width]`."""
    if dtype.kind != "c":
        return vector_adder(FLOAT32 if dtype in HALVES else dtype, width)
    add = adder(dtype, dtype)

    def add_row(sums: Any, x: Any, rows: Any, at: int) -> None:
        for j in range(width):
            sums[j] = add(sums[j], x, rows[at + j])

    return inlined(add_row)


@inlined
def _from_bfloat16(bits: Any) -> Any:
    return np.uint32(bits << 16).view(np.float32)


@inlined
def _to_bfloat16(total: Any) -> Any:
    bits = np.float32(total).view(np.uint32)
    nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return np.uint16(0x7FC0 if np.isnan(total) else nearest_even)
