"""A grid's cells as numbers. Integers stay exact, and what could be read two ways is refused."""

from __future__ import annotations

import enum
import re
import warnings
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from matmill.dtypes import DType, is_integer
from matmill.files import limits
from matmill.files.grid import Grid


class DecimalMark(enum.StrEnum):
    POINT = "point"
    COMMA = "comma"


def _grammar(mark: str, separators: str) -> re.Pattern[str]:
    whole = rf"(?:\d{{1,400}}|[1-9]\d{{0,2}}(?:[{separators}]\d{{3}}){{1,100}})"
    sign = "[-+\N{MINUS SIGN}]"
    # Fortran writes its exponents with a D.
    real = rf"(?:(?:{whole}(?:{mark}\d*)?|{mark}\d+)(?:[ed]{sign}?\d+)?|inf|infinity|nan)"
    number = rf"{sign}?{real}(?:[ij]|{sign}{real}[ij])?"
    # Brackets only round a complex number: accountants write (5) for -5.
    return re.compile(rf"{number}|\({number}(?<=j)\)", re.IGNORECASE | re.ASCII)


_SEPARATORS = {DecimalMark.POINT: ",'", DecimalMark.COMMA: ".\u00a0\u202f"}
_GRAMMARS = {
    DecimalMark.POINT: _grammar(r"\.", _SEPARATORS[DecimalMark.POINT]),
    DecimalMark.COMMA: _grammar(",", _SEPARATORS[DecimalMark.COMMA]),
}
_INTEGER = re.compile(r"[-+]?\d+")
_ZERO_PADDED = re.compile(r"0\d")
_BYTES_A_CELL = 200  # As Python objects.


def to_array(grid: Grid, dtype: DType | None, decimal: DecimalMark | None) -> NDArray[Any]:
    """With no `dtype`: int64, uint64, float64 or complex128, whichever first holds them all."""
    cells = _in_python_spelling(grid, decimal)
    if dtype is not None and is_integer(dtype):
        values = _integers(grid, [_whole_number(grid, *pair) for pair in enumerate(cells)], dtype)
    elif dtype is None and all(map(_INTEGER.fullmatch, cells)):
        numbers = list(map(int, cells))
        is_unsigned = max(numbers) >= 2**63 and min(numbers) >= 0
        values = _integers(grid, numbers, np.dtype(np.uint64 if is_unsigned else np.int64))
    else:
        values = _floats(grid, cells, dtype)
    return values.reshape(len(grid.lines), -1)


def check_count(cells: int) -> None:
    limits.check_fits(cells * _BYTES_A_CELL, "reading it cell by cell")


def bounds(dtype: DType) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def converted(
    values: NDArray[Any], dtype: DType, exact_below: float = 2.0**53
) -> tuple[NDArray[Any], NDArray[np.bool]]:
    """The values as `dtype`, and whether each fits it. Only a float type may round them.

    A float that was parsed may be an integer that was rounded, unless it is `exact_below`.
    """
    if values.dtype == dtype:
        return values, np.array(True)
    with warnings.catch_warnings(action="ignore"):  # What NumPy warns of is looked for here.
        result = values.astype(dtype)
        if is_integer(dtype):
            fits = result == values
            if not is_integer(values.dtype):
                fits &= np.abs(values) < np.float64(exact_below)
                fits &= values.real < np.float64(bounds(dtype)[1] + 1)  # Some CPUs saturate.
        else:
            fits = np.isfinite(result) == np.isfinite(values)
            if values.dtype.kind == "c" and dtype.kind != "c":
                fits &= values.imag == 0
    return result, fits


def mark(grid: Grid, decimal: DecimalMark | None) -> DecimalMark | None:
    """The decimal mark that every cell fits; None where they are integers that fit both."""
    cells, marks = grid.cells, [DecimalMark.POINT]
    is_expected = decimal == DecimalMark.COMMA and grid.delimiter != ","
    if is_expected or grid.delimiter == ";" or any("," in cell for cell in cells):
        marks.append(DecimalMark.COMMA)
    misfits = {each: _first(map(_GRAMMARS[each].fullmatch, cells), False) for each in marks}
    fitting = [each for each in marks if misfits[each] is None]
    if not fitting:
        index = max(misfit or 0 for misfit in misfits.values())
        if any(_GRAMMARS[each].fullmatch(cells[index]) for each in marks):
            raise grid.error(index, "has another decimal mark")
        raise grid.error(index, "is not a number" + grid.advice(index))
    if len(fitting) == 1:
        return fitting[0]
    if decimal is None:
        problem = "may have decimals or thousands: pass --decimal point or --decimal comma"
        _refuse(grid, ("." in cell or "," in cell for cell in cells), problem)
    return decimal


def may_split_numbers(grid: Grid, decimal: DecimalMark | None) -> bool:
    """Whether a cell such as 05 would suggest that a comma is inside a number."""
    if grid.delimiter != "," or grid.is_headed or decimal == DecimalMark.POINT:
        return False
    return not any(map(_ZERO_PADDED.match, grid.cells[:: len(grid.columns)]))


def _in_python_spelling(grid: Grid, decimal: DecimalMark | None) -> list[str]:
    separators = _SEPARATORS[mark(grid, decimal) or DecimalMark.POINT]
    if may_split_numbers(grid, decimal):
        problem = (
            "seems to be the end of a number such as 1,000 or 1,05: take out that comma, "
            + "pass --decimal comma if it is a decimal mark, " * (len(grid.columns) == 2)
            + "or pass --decimal point if it divides cells"
        )
        _refuse(grid, map(_ZERO_PADDED.match, grid.cells), problem)
    respelled = {",": ".", "d": "e", "\N{MINUS SIGN}": "-"} | dict.fromkeys(separators + "()", "")
    text = "\n".join(grid.cells) + "\n"  # One pass over all of them is much the quickest.
    return text.lower().translate(str.maketrans(respelled)).replace("i\n", "j\n").splitlines()


def _whole_number(grid: Grid, index: int, cell: str) -> int:
    if _INTEGER.fullmatch(cell):
        return int(cell)
    # Such as 1.0 or 1e+03. The short exponent keeps the integer of a size to work with.
    if re.fullmatch(r"[-+.\d]{1,400}(e[-+]?\d{1,3})?", cell):
        whole, denominator = Decimal(cell).as_integer_ratio()
        if denominator == 1:
            return whole
    raise grid.error(index, "is not an integer: use another --dtype")


def _integers(grid: Grid, numbers: list[int], dtype: DType) -> NDArray[Any]:
    low, high = bounds(dtype)
    problem = f"does not fit in {dtype}: choose a --dtype that holds it, or float64 to round it"
    _refuse(grid, (not low <= number <= high for number in numbers), problem)
    return np.array(numbers, dtype)


def _floats(grid: Grid, cells: list[str], dtype: DType | None) -> NDArray[Any]:
    is_complex = any(cell.endswith("j") for cell in cells)
    parse: Callable[[str], Any] = complex if is_complex else float
    values = np.array(list(map(parse, cells)))
    if dtype is None:
        for index in np.flatnonzero(np.abs(values.real) >= 2**53).tolist():
            if _INTEGER.fullmatch(cells[index]) and int(cells[index]) != values[index].item():
                raise grid.error(index, "would be rounded: pass --dtype float64 to allow that")
    else:
        if is_complex and dtype.kind != "c":
            _refuse(grid, (cell.endswith("j") for cell in cells), f"does not fit in {dtype}")
        with warnings.catch_warnings(action="ignore"):  # Overflow is looked for below.
            values = values.astype(dtype)
    for index in np.flatnonzero(np.isinf(values)).tolist():
        if "inf" not in cells[index]:
            raise grid.error(index, f"does not fit in {values.dtype}")
    return values


def _first(tests: Iterable[object], outcome: bool) -> int | None:
    return next((index for index, test in enumerate(tests) if bool(test) is outcome), None)


def _refuse(grid: Grid, faults: Iterable[object], problem: str) -> None:
    """Raises for the first cell at fault, if any is."""
    if (index := _first(faults, True)) is not None:
        raise grid.error(index, problem)
