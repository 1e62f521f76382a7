"""Long runs of plain numbers, through parsers written in C.

Nothing here guesses or explains. Whatever is unusual raises `IrregularError`, and the caller
reads the text again cell by cell.
"""

from __future__ import annotations

import contextlib
import re
import struct
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from matmill.dtypes import DType, is_integer
from matmill.files import limits
from matmill.files.cells import converted
from matmill.files.source import Content

SMALLEST = 1 << 14  # Shorter text is not worth loading a parser for.
_BLOCK = 1 << 17  # Stays in the processor's cache over the passes made through it.
_LONG_INTEGER = re.compile(rb"(?<![.\d])\d{16,}(?![.\deE])")
_ZERO_PADDED = re.compile(rb",[ ]*0\d")


class IrregularError(Exception):
    pass


@dataclass(frozen=True)
class Table:
    """The rest of a text from `start`: rows of `width` numbers."""

    start: int
    width: int
    delimiter: bytes  # A space stands for any number of them.
    mark: bytes = b"."  # The decimal mark; empty if any would be ambiguous.
    # Cuts labels from a block's lines, given the number of rows before them.
    trim: Callable[[list[bytes], int], list[bytes]] | None = None
    may_split_numbers: bool = False  # Whether a cell such as 05 is suspect.


def read(content: Content, table: Table, dtype: DType | None) -> NDArray[Any]:
    """With no `dtype`: int64 if every number is written as an integer, and otherwise float64."""
    if dtype is None or is_integer(dtype):
        with contextlib.suppress(IrregularError):
            return _gathered(
                (_integers(*block, table) for block in _blocks(content, table)), table, dtype
            )
    may_round = dtype is not None and not is_integer(dtype)
    blocks = (_floats(*block, table, may_round) for block in _blocks(content, table))
    return _gathered(blocks, table, dtype)


def _gathered(blocks: Iterator[NDArray[Any]], table: Table, dtype: DType | None) -> NDArray[Any]:
    kept, size = [], 0
    for block in blocks:
        values, fits = converted(block, dtype or block.dtype)
        if not fits.all() or values.shape[1] != table.width:
            raise IrregularError
        kept.append(values)
        size += values.nbytes
        limits.check_fits(2 * size, "gathering its numbers")
    return np.concatenate(kept)


def _blocks(content: Content, table: Table) -> Iterator[tuple[bytes, list[bytes], str]]:
    """Whole lines with decimal points: joined, apart, and what divides their numbers."""
    start, rows = table.start, 0
    stop = max(start, len(content) - _BLOCK)
    stop += len(content[stop:].rstrip(b"\r\n"))
    while start < stop:
        end = content.find(b"\n", start + _BLOCK, stop) + 1 or stop
        text = content[start:end]
        if b"\r" in text:
            text = text.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        text = text.removesuffix(b"\n")
        if table.trim:
            text = b"\n".join(table.trim(text.split(b"\n"), rows))
        text, delimiter = _respelled(text, table)
        lines = text.split(b"\n")
        if not all(map(bytes.strip, lines)):  # NumPy would skip an empty row without a word.
            raise IrregularError
        yield text, lines, delimiter
        start, rows = end, rows + len(lines)


def _respelled(text: bytes, table: Table) -> tuple[bytes, str]:
    if table.delimiter == b"," and table.mark == b".":
        return text, ","
    if any(mark in text for mark in {b".", b","} - {table.mark, table.delimiter}):
        raise IrregularError
    if table.mark == b",":
        text = text.replace(b",", b".")
    if table.delimiter == b" " and any(gap in text for gap in (b"  ", b" \n", b"\n ")):
        return text, " "
    return (text.strip(b" ") if table.delimiter == b" " else text).replace(
        table.delimiter, b","
    ), ","


def _integers(text: bytes, lines: list[bytes], delimiter: str, table: Table) -> NDArray[Any]:
    if text.translate(None, b"0123456789+-, \n"):
        raise IrregularError
    _check_padding(text, table)
    return _loadtxt(lines, np.int64, delimiter)


def _floats(
    text: bytes, lines: list[bytes], delimiter: str, table: Table, may_round: bool
) -> NDArray[Any]:
    if text.translate(None, b"0123456789+-, \n.eEinfatyINFATY"):
        raise IrregularError
    values = _as_json(text, lines, table.width) if delimiter == "," else None
    if values is None:
        _check_padding(text, table)  # JSON has none.
        values = _loadtxt(lines, np.float64, delimiter)
        if (infinite := np.isinf(values).sum()) and infinite != text.lower().count(b"inf"):
            raise IrregularError  # A number overflowed.
    if not may_round and (np.abs(values) >= 2**53).any() and _LONG_INTEGER.search(text):
        raise IrregularError
    return values


def _check_padding(text: bytes, table: Table) -> None:
    if table.may_split_numbers and _ZERO_PADDED.search(text):
        raise IrregularError


def _as_json(text: bytes, lines: list[bytes], width: int) -> NDArray[Any] | None:
    """Up to four times as fast as NumPy, and as exact. None for `+1`, `.5`, `inf` and the like."""
    import orjson

    try:
        numbers = orjson.loads(b"[" + b",null,".join(lines) + b"]")
    except orjson.JSONDecodeError:
        return None
    ends, breaks = slice(width, None, width + 1), len(lines) - 1  # Where the nulls belong.
    if len(numbers) != len(lines) * width + breaks or numbers[ends].count(None) != breaks:
        raise IrregularError
    del numbers[ends]
    values = np.frombuffer(struct.Struct(f"{len(numbers)}d").pack(*numbers)).reshape(-1, width)
    return values if values.all() or not _has_minus_zero(text) else None


def _has_minus_zero(text: bytes) -> bool:
    """JSON reads a bare -0 as the integer, which has no sign."""
    codes = np.frombuffer(text + b",", np.uint8)
    is_gap = codes[2:] <= ord(",")  # Or a space, or the end of a line.
    return bool((is_gap & (codes[:-2] == ord("-")) & (codes[1:-1] == ord("0"))).any())


def _loadtxt(lines: list[bytes], dtype: type[np.generic], delimiter: str) -> NDArray[Any]:
    try:
        # Before 2.3, NumPy only warns of an integer too large for its type.
        with warnings.catch_warnings(action="error", category=DeprecationWarning):
            return np.loadtxt(lines, dtype, None, delimiter.strip() or None, ndmin=2)
    except (ValueError, DeprecationWarning):
        raise IrregularError from None
