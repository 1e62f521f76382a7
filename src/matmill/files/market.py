"""Matrix Market files, read into dense arrays.

SciPy's reader is not used: it refuses `+1.5` and 2**64 - 1, and without a word reads `1.9` in an
integer file as 1, `1.5D+03` as 1.5, and a symmetric array that is cut short as ending in zeros.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from matmill.dtypes import DType, is_integer
from matmill.files import cells, limits, text
from matmill.files.cells import Batch, DecimalMark, Table
from matmill.files.rows import blocks_of, lines_of, split_evenly
from matmill.files.source import Source

_BANNER = re.compile(r"\s*%%? ?MatrixMarket\b(.*)", re.IGNORECASE)
_LAYOUTS = ("array", "coordinate")
_FIELDS = ("real", "double", "complex", "integer", "unsigned-integer", "pattern")
_SYMMETRIES = ("general", "symmetric", "skew-symmetric", "hermitian")


@dataclass(frozen=True)
class _Header:
    layout: str
    field: str
    symmetry: str
    shape: tuple[int, int]
    count: int  # Of the entries that follow.
    line: int  # The one with the sizes.

    @property
    def width(self) -> int:
        return 2 * (self.layout == "coordinate") + {"pattern": 0, "complex": 2}.get(self.field, 1)


def banner_of(source: Source) -> re.Match[str] | None:
    lines = lines_of(source) if b"%" in source.start else ()
    return _BANNER.match(next(filter(str.strip, lines), ""))


def read(
    source: Source, dtype: DType | None, decimal: DecimalMark | None
) -> tuple[NDArray[Any], list[str]]:
    header = _read_header(source)
    itemsize = dtype.itemsize if dtype else 16 if header.field == "complex" else 8
    rows, columns = header.shape
    limits.check_fits(rows * columns * itemsize, f"a dense {rows:,}×{columns:,} matrix")
    table = _read_table(source, header, dtype, decimal)
    if len(table) != header.count:
        raise ValueError(
            f"its header promises {header.count:,} entries, but {len(table):,} follow: "
            "the file is cut short or damaged"
        )
    try:
        if header.layout == "array":
            return _from_array(header, _fitted(header, _values(header, table), dtype)), []
        return _from_coordinates(header, table, dtype)
    except _EntryError as error:
        index, problem = error.args
        line, _ = next(itertools.islice(_lines(lines_of(source)), index + 1, None))
        raise ValueError(f"line {line}: {problem}") from None


def _lines(lines: Iterable[str], first: int = 1) -> Iterator[tuple[int, list[str]]]:
    """The number and the words of each line that is not empty or a comment."""
    for number, line in enumerate(lines, first):
        if words := line.partition("%")[0].split():
            yield number, words


def _read_header(source: Source) -> _Header:
    if not (banner := banner_of(source)):
        raise ValueError("a Matrix Market file starts with %%MatrixMarket, and this does not")
    words = banner[1].lower().split()
    choices = (("matrix",), _LAYOUTS, _FIELDS, _SYMMETRIES)
    for word, allowed in zip([*words, "", "", "", ""], choices, strict=False):
        if word not in allowed:
            raise ValueError(f"its first line has {word[:40]!r} for {' or '.join(allowed)}")
    _, layout, field, symmetry = words[:4]
    if (layout, field) == ("array", "pattern"):
        raise ValueError("its first line says array, but a pattern needs coordinates")

    line, sizes = next(_lines(lines_of(source)), (1, []))
    wanted = ["rows", "columns"] + ["entries"] * (layout == "coordinate")
    if len(sizes) != len(wanted) or not all(re.fullmatch(r"\+?[0-9]{1,18}", s) for s in sizes):
        raise ValueError(f"line {line}: the numbers of {', '.join(wanted)} should come next")
    rows, columns, *counts = map(int, sizes)
    if symmetry != "general" and rows != columns:
        raise ValueError(f"line {line}: a {symmetry} matrix is square, not {rows}×{columns}")
    side = rows - (symmetry == "skew-symmetric")
    stored = rows * columns if symmetry == "general" else side * (side + 1) // 2
    return _Header(layout, field, symmetry, (rows, columns), counts[0] if counts else stored, line)


def _read_table(
    source: Source, header: _Header, dtype: DType | None, decimal: DecimalMark | None
) -> NDArray[Any]:
    """A row for each entry, in float64 or a 64-bit integer."""
    is_whole = header.field in ("integer", "unsigned-integer", "pattern")
    table = Table(lambda: _batches(source, header), range(header.width))
    if is_whole if dtype is None else is_integer(dtype):
        return cells.to_array(table, None, decimal, whole=True)
    return cells.to_array(table, np.dtype(np.float64), decimal)


def _batches(source: Source, header: _Header) -> Iterator[Batch]:
    width = header.width
    for first, block in blocks_of(source):
        if first > header.line and "%" not in block and (rows := split_evenly(block, " ", width)):
            yield Batch(rows.columns(0, width), range(first, first + rows.count))
            continue
        entries = [entry for entry in _lines(block.split("\n"), first) if entry[0] > header.line]
        for line, words in entries:
            if len(words) != width:
                raise ValueError(
                    f"line {line}: an entry of a {header.layout} {header.field} file has "
                    f"{width} numbers, not {len(words)}"
                )
        if entries:
            yield Batch.of([x for _, words in entries for x in words], [x for x, _ in entries])


class _EntryError(Exception):
    """The index of an entry, and what is wrong with it."""


def _refuse(faults: NDArray[np.bool], problem: str) -> None:
    if faults.any():
        raise _EntryError(int(faults.argmax()), problem)


def _values(header: _Header, table: NDArray[Any]) -> NDArray[Any]:
    if header.field == "pattern":
        return np.ones(len(table), np.int64)
    if header.field != "complex":
        return table[:, -1]
    if not is_integer(table.dtype):
        return table[:, -2:].copy().view(np.complex128)[:, 0]
    _refuse(table[:, -1] != 0, "this value is not real: use another --dtype")
    return table[:, -2]


def _fitted(header: _Header, values: NDArray[Any], dtype: DType | None) -> NDArray[Any]:
    if dtype is not None:
        values, fits = cells.converted(values, dtype)
        _refuse(~fits, f"this value does not fit in {dtype}: use another --dtype")
    if header.symmetry == "skew-symmetric" and is_integer(values.dtype):
        problem = f"this value's negative does not fit in {values.dtype}: see --dtype"
        low, _ = cells.bounds(values.dtype)
        _refuse(np.equal(values, low) if low else np.not_equal(values, 0), problem)
    return values


def _mirrored(header: _Header, values: NDArray[Any]) -> NDArray[Any]:
    if header.symmetry == "skew-symmetric" and values.dtype.kind != "b":
        return -values
    return values.conj() if header.symmetry == "hermitian" and values.dtype.kind == "c" else values


def _from_array(header: _Header, values: NDArray[Any]) -> NDArray[Any]:
    if header.symmetry == "general":
        return values.reshape(header.shape, order="F")
    # The lower triangle by columns is the upper triangle of the transpose by rows.
    upper = np.triu(np.ones(header.shape, bool), header.symmetry == "skew-symmetric")
    matrix = np.zeros(header.shape, values.dtype)
    matrix[upper] = _mirrored(header, values)
    matrix.T[upper] = values
    return matrix


def _from_coordinates(
    header: _Header, table: NDArray[Any], dtype: DType | None
) -> tuple[NDArray[Any], list[str]]:
    places, (height, width) = table[:, :2], header.shape
    inside = (places >= 1) & (places <= header.shape) & (places == np.floor(places))
    _refuse(~inside.all(axis=1), f"this is no position from 1 1 to {height} {width}")
    rows, columns = places.astype(np.intp).T - 1
    values = _values(header, table)
    if header.symmetry == "skew-symmetric":
        _refuse((rows == columns) & (values != 0), "a skew-symmetric diagonal is all zero")
    notes = []
    positions = rows * width + columns
    if header.symmetry != "general" and header.field != "pattern" and (rows < columns).any():
        doubled = (rows < columns) & np.isin(columns * width + rows, positions)
        _refuse(doubled, f"its mirror image is given too, but a {header.symmetry} file holds one")
    if not np.diff(np.sort(positions)).all() and header.field != "pattern":
        values = _totals(positions, values, values.dtype if dtype is None else dtype)
        notes.append("added up the entries that share a position")
    values = _fitted(header, values, dtype)
    matrix = np.zeros(header.shape, values.dtype)
    if header.symmetry != "general":
        matrix[columns, rows] = _mirrored(header, values)
    matrix[rows, columns] = values
    return matrix, notes


def _totals(positions: NDArray[Any], values: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """For each entry, the sum of all those at its position. Floats are left wide."""
    unique, group = np.unique(positions, return_inverse=True)
    sums = np.zeros(len(unique), object if is_integer(dtype) else values.dtype)
    with np.errstate(all="ignore"):
        np.add.at(sums, group, values.astype(sums.dtype))
    sums, problem = sums[group], f"the entries at this position add up to more than {dtype} holds"
    if not is_integer(dtype):
        _refuse(~np.isfinite(sums) & ~np.isin(group, group[~np.isfinite(values)]), problem)
        return sums
    low, high = cells.bounds(dtype)
    _refuse((sums < low) | (sums > high), problem)
    return sums.astype(dtype)


def lines(array: NDArray[Any]) -> Iterator[str]:
    """A general array. A vector is a column."""
    matrix = array if array.ndim == 2 else array.reshape(-1, 1)
    field = (
        "integer" if is_integer(array.dtype) else "complex" if array.dtype.kind == "c" else "real"
    )
    if array.dtype.kind == "u" and array.max(initial=0) >= 2**63:
        field = "unsigned-integer"  # The only way that SciPy reads such values.
    yield f"%%MatrixMarket matrix array {field} general\n{len(matrix)} {matrix.shape[1]}\n"
    for column in matrix.T if matrix.size else ():
        parts = (column.real, column.imag) if field == "complex" else (column,)
        yield from text.lines(np.stack(parts, axis=1), " ")
