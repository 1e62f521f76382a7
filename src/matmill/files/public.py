"""`matmill.load` and `matmill.save`."""

from __future__ import annotations

import math
import operator
import os
import re
import warnings
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike, NDArray

from matmill import files
from matmill.arrays import as_dtype, library_of
from matmill.arrays.numpy_arrays import NUMPY
from matmill.dtypes import DEVICE_DTYPES, is_device_dtype
from matmill.files.cells import DecimalMark, converted
from matmill.files.grid import Margins

_FLAG = re.compile(r"(?<= )--(dtype|decimal|skip-rows|skip-columns)(?: (point|comma|float64|\d+))?")


def load(
    path: str | os.PathLike[str],
    mmap: bool = False,
    *,
    dtype: DTypeLike | None = None,
    decimal: Literal["point", "comma"] | None = None,
    skip_rows: int | None = None,
    skip_columns: int | None = None,
) -> NDArray[Any]:
    """The array in a .npy, .npz, .safetensors, Matrix Market or CSV-like file, gzipped or not.

    `"file.npz:name"` picks an array from an archive, and `"-"` is standard input. Text is 2-D, and
    its integers stay exact. Titles, headers and row labels are skipped with a warning.

    Args:
        mmap: Map a .npy file, of any size, instead of reading it. The array then follows the file,
            which only `save` may overwrite. Whatever cannot be mapped is read.
        dtype: The type of the result, which every value must fit.
        decimal: The decimal mark, where `1,234` could be read two ways.
        skip_rows: How many lines stand above the numbers, where that is not plain.
        skip_columns: How many columns of labels stand to their left, likewise.

    Raises:
        ValueError: The file is damaged or ambiguous. For text, the message names the place.
        MemoryError: The array cannot fit in memory.
    """
    wanted = as_dtype(dtype)
    if wanted is not None and not is_device_dtype(wanted):
        raise TypeError(f"cannot load as {wanted}: use one of {', '.join(DEVICE_DTYPES)}")
    if decimal not in (None, *DecimalMark):
        raise ValueError(f"decimal is 'point' or 'comma', not {decimal!r}")
    if any(count is not None and operator.index(count) < 0 for count in (skip_rows, skip_columns)):
        raise ValueError("skip_rows and skip_columns cannot be negative")
    mark = DecimalMark(decimal) if decimal else None
    try:
        margins = Margins(skip_rows, skip_columns)
        loaded = files.load(path, wanted, mark, margins, 0 if mmap else math.inf)
    except ValueError as error:
        raise ValueError(_FLAG.sub(_as_keyword, str(error))) from None
    for note in loaded.notes:
        warnings.warn(_FLAG.sub(_as_keyword, note), stacklevel=2)
    if wanted is None or loaded.array.dtype == wanted:
        return loaded.array if mmap else np.require(loaded.array, requirements=["O", "W"])
    array, fits = converted(loaded.array, wanted, exact_below=math.inf)
    if not fits.all():
        raise ValueError(f"{path}: its value {loaded.array[~fits][0]} does not fit in {wanted}")
    return array


def save(path: str | os.PathLike[str], a: Any) -> None:
    """Writes a host array in the format that the name's ending gives, whole or not at all.

    The endings are .npy, .npz, .safetensors, .mtx, .csv, .tsv and .txt; all but the two archives
    may be followed by .gz. `"file.npz:name"` keeps the archive's other arrays, and `"-"` writes CSV
    to standard output. Text reads back to the same values.
    """
    library = library_of(a) or NUMPY
    plain = library.plain(a)
    if library.gpu(plain) is not None:
        raise TypeError("this array is on a GPU: save a copy on the host, from cpu() or get()")
    array = library.to_numpy(plain)
    if array.dtype.kind not in "biufc" and not is_device_dtype(array.dtype):
        raise TypeError(f"cannot save {array.dtype}: use one of {', '.join(DEVICE_DTYPES)}")
    if isinstance(a, list | tuple) and array.dtype.kind in "fc":
        _check_unrounded(a, array)
    files.save(path, array)


def _check_unrounded(lists: Any, array: NDArray[Any]) -> None:
    """NumPy makes floats of integers that share no integer type, or that stand among floats."""
    if (is_large := np.abs(array.real) >= np.float64(2**53)).any():
        for given, held in zip(np.array(lists, object)[is_large], array[is_large], strict=True):
            if isinstance(given, int | np.integer) and int(given) != int(held.real):
                raise ValueError(f"{given} would be rounded to {array.dtype}: pass an array")


def _as_keyword(flag: re.Match[str]) -> str:
    """Messages name the command's flags."""
    name, value = flag.groups("")
    return f"{name.replace('-', '_')}={repr(value) if value[:1].isalpha() else value}"
