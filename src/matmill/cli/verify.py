"""`matmill verify`"""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import matmill
from matmill.cli.inputs import (
    Decimal,
    SkipColumns,
    SkipRows,
    as_integers,
    load,
    load_operands,
    named_dtype,
    readings_of,
)
from matmill.cli.output import WRONG_PRODUCT, printable
from matmill.dtypes import is_integer, result_dtype
from matmill.files import source
from matmill.problem import result_shape


def verify(
    a: Annotated[Path, Argument(metavar="A", help="A file that `multiply` reads.")],
    b: Annotated[Path, Argument(metavar="B", help="Likewise.")],
    c: Annotated[Path, Argument(metavar="C", help="The product to check.")],
    dtype: Annotated[
        str | None, Option(help="The type that C was worked out in, such as int32 or float32.")
    ] = None,
    modulus: Annotated[
        int | None, Option(metavar="M", help="C is the true integer product, reduced to [0, M).")
    ] = None,
    strict: Annotated[
        bool, Option(help="With --no-strict, float32 operands may have been rounded to TF32.")
    ] = True,
    decimal: Decimal = None,
    skip_rows: SkipRows = None,
    skip_columns: SkipColumns = None,
) -> None:
    """Check that C is A @ B, and say what is wrong if it is not."""
    if str(c) == source.PIPE and c in (a, b):
        raise ValueError("standard input cannot hold both an operand and C: save one to a file")
    requested = named_dtype(dtype)
    readings = readings_of(3, decimal, skip_rows, skip_columns)
    x, y = load_operands((a, b), requested, readings[:2], modulus)
    shape = result_shape(x.shape, y.shape)
    result = result_dtype(x.dtype, y.dtype, None, requested, "unsafe")
    read_once = functools.cache(source.read)  # C may be a pipe.
    is_whole = bool(modulus) or is_integer(result)
    # An integer that does not fit the type is a wrong element, not a bad file.
    claimed = load(c, None if is_whole else result, readings[2], read_once)
    z, fault = claimed.array, None
    if is_whole:
        try:
            z = as_integers(claimed, c, readings[2], read_once)
        except ValueError as error:  # The floats make a better report, unless they hide it.
            fault = str(error).rpartition(": ")[0]
    if claimed.is_text and len(shape) < 2 and 1 in z.shape:  # Text is always 2-D.
        z = z.reshape(-1 if shape or z.size > 1 else ())
    report = matmill.verify(x, y, z, dtype=requested, modulus=modulus, strict=strict)
    print(f"wrong: {printable(fault)}" if fault and report else report)
    if fault or not report:
        raise Exit(WRONG_PRODUCT)
