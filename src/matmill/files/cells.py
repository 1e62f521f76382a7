"""A table's cells as numbers. Integers stay exact, and what could be read two ways is refused."""

from __future__ import annotations

import contextlib
import decimal
import enum
import itertools
import math
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import fastnumbers
import numpy as np
from numpy.typing import NDArray

from matmill.dtypes import DType, is_integer
from matmill.files import limits
from matmill.files.rows import NO_BREAK_SPACES, PADDING, ascii_codes


class Batch(NamedTuple):
    """Whole rows."""

    text: str  # Each cell between NULs, perhaps with spaces round it.
    lines: Sequence[int]

    @classmethod
    def of(cls, cells: list[str], lines: Sequence[int]) -> Batch:
        return cls("\0".join(["", *cells, ""]), lines)

    @property
    def cells(self) -> list[str]:
        return _split(self.text)


def _split(text: str) -> list[str]:
    return text[1:-1].split("\0")


class DecimalMark(enum.StrEnum):
    POINT = "point"
    COMMA = "comma"


@dataclass(frozen=True)
class Table:
    """Cells that should all be numbers. Each call of `batches` reads them from the start."""

    batches: Callable[[], Iterator[Batch]]
    columns: range  # In the file, from 0.
    expects_commas: bool = False  # Whether 1.234 could be 1234, with no comma in any cell.
    first_line: int | None = None  # If flags could skip it.
    check: Callable[[Table, Batch], None] | None = None

    def error(self, batch: Batch, index: int, problem: str) -> ValueError:
        row, column = divmod(index, len(self.columns))
        cell, line = batch.cells[index].strip(), batch.lines[row]
        ways = []
        if problem == _NO_NUMBER and self.first_line is not None:
            if line == self.first_line:
                ways.append(f"--skip-rows {line} if this line is a header")
            if column == 0 and len(self.columns) > 1:
                ways.append(f"--skip-columns {self.columns[1]} if this column is labels")
        what = repr(cell if len(cell) <= 40 else cell[:37] + "...") if cell else "an empty cell"
        advice = f": pass {', or '.join(ways)}" if ways else ""
        return error_at(line, self.columns[column], f"{what} {problem}{advice}")


def error_at(line: int, column: int, problem: str) -> ValueError:
    return ValueError(f"line {line}, column {column + 1}: {problem}")


# Text with decimal commas has its commas and points swapped, so one grammar serves.
_SWAPPED = str.maketrans(",.", ".,")
_THOUSANDS = ",'" + NO_BREAK_SPACES
_WHOLE = "|".join([r"\d+", *(rf"[1-9]\d{{0,2}}(?:{mark}\d{{3}})+" for mark in _THOUSANDS)])
_SIGN = "[-+\N{MINUS SIGN}]"
# Fortran writes its exponents with a D.
_REAL = rf"(?:(?:(?:{_WHOLE})(?:\.\d*)?|\.\d+)(?:[ed]{_SIGN}?\d+)?|inf|infinity|nan(?:\(\w*\))?)"
_COMPLEX = rf"{_SIGN}?{_REAL}(?:[ij]|{_SIGN}{_REAL}[ij])?"
# Brackets only round a complex number: accountants write (5) for -5.
_NUMBER = re.compile(rf"{_COMPLEX}|\({_COMPLEX}(?<=j)\)", re.IGNORECASE | re.ASCII)
_RESPELLED = str.maketrans("d\N{MINUS SIGN}", "e-", _THOUSANDS + "()")
_NO_NUMBER = "is not a number"
_LONG_INTEGER = re.compile(r"\0\s*+[-+\N{MINUS SIGN}]?+[\d,'\u00a0\u202f\udca0]{16,}+\s*?(?=\0)")
_PAST_15_DIGITS = re.compile(r"\0 *+[^\0]{15}[^\x001-9eE]*+[1-9](?<![eE].)(?<![eE]..)(?<![eE]...)")
_LONG_EXPONENT = re.compile(r"-(?<=[eE]-)\d{3}")
_SHORT_CELL = 15  # Characters, on average.
_INT64, _UINT64, _FLOAT64, _COMPLEX128 = map(np.dtype, ("i8", "u8", "f8", "c16"))


class _CellError(Exception):
    """A cell, what is wrong with it, and the type that would take it, if any."""


class _MarkNeededError(Exception):
    """A cell holds what may be a decimal comma or a thousands separator."""


def to_array(
    table: Table, dtype: DType | None, given: DecimalMark | None, *, whole: bool = False
) -> NDArray[Any]:
    """With no `dtype`: int64, uint64, float64 or complex128, whichever first holds them all.

    If they must be `whole`, only the first two. Reading starts again when a cell changes the type.
    """
    mark, target, tried = None, _INT64 if dtype is None else dtype, []
    batches = table.batches()
    while True:
        blocks, size = [np.empty((0, len(table.columns)), target)], 0
        try:
            for batch in batches:
                text, count = batch.text, len(batch.lines) * len(table.columns)
                if table.check:
                    table.check(table, batch)
                if mark is None and ("," in text or (table.expects_commas and "." in text)):
                    raise _MarkNeededError
                if mark == DecimalMark.COMMA:
                    text = text.translate(_SWAPPED)
                for cell in (
                    () if text.isascii() else itertools.filterfalse(str.isascii, _split(text))
                ):
                    _respelled(cell)  # The parser would take ½ and ² for numbers.
                parse = _integers if is_integer(target) else _floats
                is_short = len(text) - count <= _SHORT_CELL * count
                values = parse(text, is_short, target, whole or dtype is not None)
                blocks.append(values.reshape(-1, len(table.columns)))
                size += values.nbytes
                limits.check_fits(2 * size, "gathering its numbers")
            return np.concatenate(blocks)
        except _MarkNeededError:
            mark = _find_mark(table, given)
        except _CellError as error:
            cell, problem, wider = error.args
            if problem == _NO_NUMBER and mark and _is_number(cell.translate(_SWAPPED)):
                problem = "has another decimal mark"
            refusal = table.error(batch, _split(text).index(cell), problem)
            if wider is None or dtype is not None:
                raise refusal from None
            tried.append(refusal)
            if wider == _INT64:  # Neither integer type holds them all, but a float may follow.
                if whole or not _has_fractions(table, mark):
                    raise tried["-" not in cell] from None
                wider = _FLOAT64
            target = wider
        batches = table.batches() if size else itertools.chain([batch], batches)


def _has_fractions(table: Table, mark: DecimalMark | None) -> bool:
    fraction = re.compile(f"[{',' if mark == DecimalMark.COMMA else '.'}edinj]", re.IGNORECASE)
    return any(fraction.search(batch.text) for batch in table.batches())


def _is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.strip(PADDING)))


def _find_mark(table: Table, given: DecimalMark | None) -> DecimalMark:
    """From the first cell that only one mark fits. A mark that was given needs no long search."""
    marked = (
        (batch, index, cell)
        for batch in table.batches()
        for index, cell in enumerate(batch.cells)
        if "." in cell or "," in cell or "'" in cell
    )
    doubt = None
    for batch, index, cell in itertools.islice(marked, 500 if given else None):
        fits_comma = "'" not in cell and _is_number(cell.translate(_SWAPPED))
        if not (fits_comma and _is_number(cell)):
            return DecimalMark.COMMA if fits_comma else DecimalMark.POINT
        doubt = doubt or (batch, index)
    if doubt and not given:
        problem = "may have decimals or thousands: pass --decimal point or --decimal comma"
        raise table.error(*doubt, problem)
    return given or DecimalMark.POINT


def _respelled(cell: str) -> str:
    """As Python writes it."""
    if not _is_number(cell):
        raise _CellError(cell, _NO_NUMBER, None)
    plain = cell.strip(PADDING).lower()
    plain = (re.sub(r"(?<=nan)\(\w*\)", "", plain) if "nan(" in plain else plain).translate(
        _RESPELLED
    )
    return plain[:-1] + "j" if plain.endswith("i") else plain


def _as_float64(text: str, is_short: bool, on_fail: Callable[[str], float] | float) -> NDArray[Any]:
    """Both calls round correctly. NumPy's is slow on many digits, but needs no string a cell."""
    if is_short:
        with contextlib.suppress(ValueError):
            # The zeros keep the line from ever being empty.
            return np.loadtxt([f"0{text}0"], delimiter="\0", comments=None)[1:-1]
    return fastnumbers.try_array(_split(text), dtype=np.float64, on_fail=on_fail)


def _integers(text: str, is_short: bool, dtype: DType, is_chosen: bool) -> NDArray[Any]:
    """A type that `is_chosen` also takes 1.0 and 1e3."""
    low, high = bounds(dtype)

    def exactly(cell: str) -> int:
        plain = _respelled(cell)
        if is_chosen or plain.lstrip("+-").isdecimal():
            with contextlib.suppress(decimal.InvalidOperation):
                number = decimal.Decimal(plain)
                if number.is_finite() and number == number.to_integral_value():
                    if low <= number <= high:
                        return int(number)
                    advice = "choose a --dtype that holds it, or float64 to round it"
                    wider = _UINT64 if dtype == _INT64 else _INT64
                    raise _CellError(cell, f"does not fit in {dtype}: {advice}", wider)
        problem = "is not an integer: use another --dtype"
        raise _CellError(cell, problem, None if is_chosen else _FLOAT64)

    has_exponents = "e" in text or "E" in text
    if has_exponents or "." in text:  # Perhaps whole floats, such as 1.0e+03.
        may_underflow = has_exponents and _LONG_EXPONENT.search(text)
        suits_float = is_chosen and not may_underflow and _has_few_digits(text)
    else:
        suits_float = is_short
    if suits_float:
        values = _as_float64(text, is_short, math.nan)
    else:
        wide = np.uint64 if dtype == _UINT64 else np.int64
        values = fastnumbers.try_array(
            _split(text), dtype=wide, on_fail=exactly, on_overflow=exactly
        )
    values, fits = converted(values, dtype)
    if not fits.all():
        values[~fits] = [exactly(cell) for cell in itertools.compress(_split(text), ~fits)]
    return values


def _has_few_digits(text: str) -> bool:
    """float64 tells apart all numbers of up to 15 digits."""
    longest = np.diff(np.flatnonzero(ascii_codes(text) == 0)).max() - 1
    return longest <= 15 or not _PAST_15_DIGITS.search(text)


def _floats(text: str, is_short: bool, dtype: DType, is_chosen: bool) -> NDArray[Any]:
    def real(cell: str) -> float:
        if (plain := _respelled(cell)).endswith("j"):
            raise _CellError(cell, f"does not fit in {dtype}", _COMPLEX128)
        return float(plain)

    values: NDArray[Any]
    if dtype.kind == "c" and any(unit in text for unit in "ijIJ"):
        values = np.array([complex(_respelled(cell)) for cell in _split(text)])
    else:
        values = _as_float64(text, is_short, real)
    is_large = np.fmax.reduce(np.abs(values.view(np.float64))) >= 2**53
    if values.dtype == dtype and not is_large:
        return values
    if is_large and not is_chosen:
        for found in _LONG_INTEGER.finditer(text):
            plain = _respelled(cell := found[0][1:])
            if float(plain) != decimal.Decimal(plain):
                raise _CellError(cell, "would be rounded: pass --dtype float64 to allow that", None)
    with np.errstate(over="ignore", invalid="ignore"):
        values = values.astype(dtype, copy=False)
    parts = values.view(values.real.dtype).reshape(len(values), -1)
    if (infinite := np.isinf(parts)).any() and infinite.sum() != text.lower().count("inf"):
        for cell, count in zip(_split(text), infinite.sum(axis=1), strict=True):
            if count > cell.lower().count("inf"):
                raise _CellError(cell, f"does not fit in {dtype}", None)
    return values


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
