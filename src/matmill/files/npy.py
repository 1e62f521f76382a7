"""NumPy's .npy format, with the header checked against the file before anything is allocated."""

from __future__ import annotations

import math
import os
import warnings
from io import BufferedIOBase
from typing import IO, Any, Literal, cast

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from matmill.dtypes import FLOAT32, DType, is_bfloat16
from matmill.files import limits

_STEP = 1 << 20


def read(stream: IO[bytes], size: int) -> NDArray[Any]:
    shape, order, dtype = _read_header(stream, size)
    limits.check_fits(size, f"{dtype} {shape}, unless mmap=True maps it from a .npy file,")
    array = np.empty(shape, dtype, order)
    buffer = array.ravel(order).view(np.uint8).data
    for start in range(0, len(buffer), _STEP):  # A zip archive copies whatever is read at once.
        part = buffer[start : start + _STEP]
        if cast(BufferedIOBase, stream).readinto(part) != len(part):
            raise ValueError("the file was cut short while it was read")
    return array


def map_file(path: str) -> NDArray[Any]:
    """Changes to the array stay out of the file."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        shape, order, dtype = _read_header(file, size)
        # The system grants a private, writable map only if it could hold a copy.
        mode: Literal["c", "r"] = "c" if size <= limits.memory() // 2 else "r"
        return np.memmap(file, dtype, mode, file.tell(), shape, order)


def _read_header(stream: IO[bytes], size: int) -> tuple[tuple[int, ...], Literal["C", "F"], DType]:
    try:
        with warnings.catch_warnings(action="ignore"):  # That Python 2 wrote it, for one.
            if npy_format.read_magic(stream) == (1, 0):
                shape, is_column_major, dtype = npy_format.read_array_header_1_0(stream)
            else:
                shape, is_column_major, dtype = npy_format.read_array_header_2_0(stream)
    except Exception as error:  # A damaged header fails in any of Python's parsers.
        raise ValueError(f"this is no .npy file, or is damaged ({str(error)[:200]})") from None
    if dtype.hasobject:
        raise ValueError(
            "it holds pickled objects, and loading those could run any code: "
            "save an array of numbers instead"
        )
    if dtype.kind not in "biufc":
        raise ValueError(f"it holds {dtype}, not numbers")
    promised, present = math.prod(shape) * dtype.itemsize, size - stream.tell()
    if promised != present or min(shape, default=0) < 0:
        raise ValueError(
            f"its header says {dtype} {shape}, which is {promised:,} bytes, but {present:,} "
            "follow: the file is cut short or damaged"
        )
    return shape, "F" if is_column_major else "C", dtype


def write(file: IO[bytes], array: NDArray[Any]) -> None:
    np.save(file, array.astype(_stored(array.dtype), copy=False), allow_pickle=False)


def map_draft(file: IO[bytes], shape: tuple[int, ...], dtype: DType) -> np.memmap[Any, Any]:
    """Makes an empty file hold an array, which is written by filling it."""
    dtype = _stored(dtype)
    header = {"descr": npy_format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    npy_format.write_array_header_1_0(file, header)
    array = np.memmap(file, dtype, "r+", file.tell(), shape)
    if hasattr(os, "posix_fallocate"):  # Or a full disk would show later, as a bus error.
        os.posix_fallocate(file.fileno(), 0, array.offset + array.nbytes)
    return array


def _stored(dtype: DType) -> DType:
    # The format has no name for bfloat16; float32 holds each of its values exactly.
    return FLOAT32 if is_bfloat16(dtype) else dtype
