"""The operands, types and devices that commands are given."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from typer import Option

from matmill import files
from matmill.cli.output import note
from matmill.dtypes import DEVICE_DTYPES, DType
from matmill.errors import DeviceError
from matmill.files import source
from matmill.files.cells import DecimalMark
from matmill.files.grid import Margins
from matmill.problem import Shape, result_shape
from matmill.runtime import check_name
from matmill.runtime.cuda import open_gpu
from matmill.strategy import CpuStrategy, Strategy

Reader = Callable[[str], source.Source]

Decimal = Annotated[
    str | None,
    Option(
        metavar="point|comma",
        help="The decimal mark, where 1,234 could be read two ways. One for all the files, or one "
        "for each: comma,point.",
    ),
]
_EACH = "One number for all the files, or one for each: 1,0."
SkipRows = Annotated[
    str | None, Option(metavar="N", help=f"The lines above the numbers in text. {_EACH}")
]
SkipColumns = Annotated[
    str | None, Option(metavar="N", help=f"The columns of labels to their left. {_EACH}")
]


def named_dtype(name: str | None) -> DType | None:
    if name is not None and name not in DEVICE_DTYPES:
        raise ValueError(f"unknown type {name!r}: use one of {', '.join(DEVICE_DTYPES)}")
    return DEVICE_DTYPES[name] if name else None


class Reading(NamedTuple):
    """How one file is to be read, if it is text."""

    decimal: DecimalMark | None
    margins: Margins


def readings_of(
    file_count: int, decimal: str | None, skip_rows: str | None, skip_columns: str | None
) -> list[Reading]:
    def for_each(given: str | None, pattern: str, takes: str) -> Sequence[str | None]:
        if given is None:
            return [None] * file_count
        words = [x.strip() for x in given.split(",")] * (1 if "," in given else file_count)
        if len(words) != file_count or not all(re.fullmatch(pattern, word) for word in words):
            raise ValueError(f"{takes}, or one for each of the {file_count} files")
        return words

    marks = for_each(decimal, "point|comma", "--decimal takes point or comma")
    rows = for_each(skip_rows, r"\d+", "--skip-rows takes a count")
    columns = for_each(skip_columns, r"\d+", "--skip-columns takes a count")
    return [
        Reading(DecimalMark(mark) if mark else None, Margins(*(int(n) if n else None for n in ns)))
        for mark, *ns in zip(marks, rows, columns, strict=True)
    ]


def load(path: Path, dtype: DType | None, reading: Reading, read: Reader) -> files.Loaded:
    loaded = files.load(path, dtype, *reading, files.LEAST_MAPPED_BYTES, read)
    for line in loaded.notes:
        note(line)
    return loaded


def as_integers(loaded: files.Loaded, path: Path, reading: Reading, read: Reader) -> NDArray[Any]:
    """Text may write whole numbers as 1.0. It is read again, since the floats may be rounded."""
    array = loaded.array
    if not (loaded.is_text and array.dtype.kind == "f"):
        return array
    is_unsigned = array.min(initial=0) == 0 and array.max(initial=0) >= 2**63
    dtype = DEVICE_DTYPES["uint64" if is_unsigned else "int64"]
    return files.load(path, dtype, *reading, read=read).array


def load_operands(
    paths: Sequence[Path],
    dtype: DType | None,
    readings: Sequence[Reading],
    modulus: int | None = None,
    wraps: bool = True,
) -> list[NDArray[Any]]:
    read, once = functools.cache(source.read), functools.cache(load)  # A pipe is read only once.
    given = list(zip(paths, readings, strict=True))
    # With a modulus, only the residues need fit the type.
    loaded = [once(path, None if modulus else dtype, how, read) for path, how in given]
    if modulus and dtype is not None:
        return [as_integers(x, *file, read) for x, file in zip(loaded, given, strict=True)]
    if modulus:
        return [x.array for x in loaded]
    if dtype is None and any(x.array.dtype.name == "uint64" for x in loaded):
        return [_beside_uint64(x, wraps) for x in loaded]
    is_unsigned = wraps and dtype is not None and dtype.kind == "u"
    return [_wrapped(x.array, dtype) if is_unsigned else x.array for x in loaded]


def _wrapped(array: NDArray[Any], unsigned: Any) -> NDArray[Any]:
    """NumPy's rules would refuse a signed operand, and the commands have no flag for casting."""
    if array.dtype.kind != "i":
        return array
    is_wide = array.itemsize >= unsigned.itemsize
    return array.view(array.dtype.str.replace("i", "u")) if is_wide else array.astype(unsigned)


def _beside_uint64(operand: files.Loaded, wraps: bool) -> NDArray[Any]:
    """NumPy multiplies uint64 by a signed type in float64, and text did not ask to be signed."""
    array = operand.array
    if array.dtype.kind != "i":
        return array
    if operand.is_text and array.min(initial=0) >= 0:
        return array.astype(np.uint64)
    if wraps:  # Else the product is exact, or an error.
        note("uint64 with a signed type is multiplied in float64, which rounds: see --dtype")
    return array


def as_shapes(a: str, b: str) -> tuple[Shape, Shape] | None:
    """Of arguments such as 10x4x4; None where they name files."""
    found = [re.fullmatch(r"[0-9]+([x×][0-9]+)*", x) and not Path(x).is_file() for x in (a, b)]
    if not any(found):
        return None
    if not all(found):
        raise ValueError(f"give two files, or two shapes such as 10x4x4, not {a!r} and {b!r}")
    left, right = (tuple(map(int, re.split("[x×]", x))) for x in (a, b))
    if any(math.prod(filter(None, x)) >= 2**59 for x in (left, right, result_shape(left, right))):
        raise ValueError(f"no memory holds the product of {a} and {b}")
    return left, right


def choose_device(device: str | None, strategies: Sequence[Strategy] = ()) -> str:
    """By default a GPU, if one is usable and the strategies are not the CPU's."""
    if device is not None:
        return check_name(device)
    if strategies and all(isinstance(strategy, CpuStrategy) for strategy in strategies):
        return "cpu"
    try:
        return open_gpu(0).name
    except DeviceError as error:
        note(f"No GPU is in use ({error})")
    return "emulator" if strategies else "cpu"
