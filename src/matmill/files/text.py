"""Matrices as text: reading it as people and spreadsheets save it, and writing plain CSV."""

from __future__ import annotations

import codecs
import contextlib
import csv
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from matmill.dtypes import DType
from matmill.errors import format_bytes
from matmill.files import bulk, cells, limits
from matmill.files.cells import DecimalMark
from matmill.files.grid import Grid, Margins, Row, find_grid, is_label
from matmill.files.source import Content

_NEWLINE = re.compile(r"\r{0,2}\n|\r")
_BYTES_NEWLINE = re.compile(_NEWLINE.pattern.encode())
# A spreadsheet's errors, in any language, are cells: #REF!, #¡DIV/0!, #N/A, #NV, ###.
_ERROR = r"[¡¿]?(?:[^\W\da-z]|[/0.])+[!?]|[^\W\da-z]/[^\W\da-z]\b|#+\s*(?:[,;\t]|$)"
_NOT_AVAILABLE = r"(?:NV|SAKNAS|PUUTTUU|YOK|HIÁNYZIK|NENÍ_K_DISPOZICI)\b"
_COMMENT = re.compile(rf"\s*#(?!{_ERROR}|{_NOT_AVAILABLE})")
_DECLARED = re.compile(r'"?sep=(.)"?[,;\t]*', re.IGNORECASE)
_WORD = re.compile(r"[^\W\deEij]")
_QUOTED = re.compile(r'"[^"]*"')
_FIRST_ALONE_QUOTED = re.compile(r'"[^",]*"[^"]+')
_DECIMAL_COMMAS = re.compile(r"\d,\d[^\s,]* +[-+]?\d+,\d")  # As in 1,5 2,5.
_ONE_DECIMAL_COMMA = re.compile(r"[^,. ]+|[-+]?\d+([.\u00a0\u202f]\d{3})*(,\d[^,. ]*)?")
_SIMPLE_CELL = re.compile(r' *(?:"([^"]*)"|([^"]*))')
_HEAD = 1 << 12
_CELLS_A_WRITE = 1 << 16


def as_utf8(content: Content) -> Content:
    """Without a byte-order mark. Refuses what is not text, or is past the limits for it."""
    encoding = json.detect_encoding(content[:4])
    if "\0" in content[:_HEAD].decode(encoding, errors="replace"):
        raise ValueError("this is neither text nor an array in a format that matmill reads")
    limits.check_fits(len(content), "reading it as text")
    start = 0
    while (stop := start + limits.LONGEST_LINE + 1) <= len(content):
        last = content.rfind(b"\n", start, stop)
        if not (start := (last if last >= 0 else content.rfind(b"\r", start, stop)) + 1):
            raise ValueError(f"it has a line of over {format_bytes(limits.LONGEST_LINE)}")
    if encoding == "utf-8":
        return content
    return codecs.decode(content, encoding, "replace").encode()


def read(
    content: Content, dtype: DType | None, decimal: DecimalMark | None, margins: Margins
) -> tuple[NDArray[Any], list[str]]:
    """A 2-D array from UTF-8, and notes on what was skipped."""
    if len(content) >= bulk.SMALLEST:
        # A fault in the first rows may be no fault, once the rest are seen.
        with contextlib.suppress(bulk.IrregularError, ValueError):
            return _read_like_its_head(content, dtype, decimal, margins)
    grid = _find_grid(content, decimal, margins)
    return cells.to_array(grid, dtype, decimal), grid.notes


def _read_like_its_head(
    content: Content, dtype: DType | None, decimal: DecimalMark | None, margins: Margins
) -> tuple[NDArray[Any], list[str]]:
    """Works out the first rows cell by cell, and expects all the others to be like them."""
    starts = [0]
    for found in _BYTES_NEWLINE.finditer(content):
        starts.append(found.end())
        if len(starts) > 3 + (margins.rows or 0) and starts[-3] > _HEAD:
            break
    grid = _find_grid(content[: starts[-1]], decimal, margins)
    if len(grid.lines) < 2 or grid.delimiter not in ",;| \t":
        raise bulk.IrregularError
    mark = {DecimalMark.POINT: b".", DecimalMark.COMMA: b",", None: b""}[cells.mark(grid, decimal)]
    start, delimiter = starts[grid.lines[0] - 1], grid.delimiter.encode()
    first = content[start : starts[grid.lines[0]]].rstrip(b"\r\n")
    ending = delimiter if first.endswith(delimiter) and delimiter != b" " else b""

    def trim(lines: list[bytes], before: int) -> list[bytes]:
        if not all(line.endswith(ending) for line in lines):
            raise bulk.IrregularError
        rows = [line.removesuffix(ending).split(delimiter, grid.columns.start) for line in lines]
        for number, (*labels, _) in enumerate(rows, before):
            _check_labels(labels, number, grid, margins)
        return [row[-1] for row in rows]

    is_trimmed = ending or grid.columns.start
    table = bulk.Table(
        start,
        len(grid.columns),
        delimiter,
        mark,
        trim if is_trimmed else None,
        cells.may_split_numbers(grid, decimal),
    )
    return bulk.read(content, table, dtype), grid.notes


def _check_labels(labels: list[bytes], row: int, grid: Grid, margins: Margins) -> None:
    """That the cells left of a row's numbers are of the kind found in the first rows."""
    found = [_SIMPLE_CELL.fullmatch(_decoded(label)) for label in labels]
    words = [(cell[1] or cell[2] or "").strip() for cell in found if cell]
    if len(words) != grid.columns.start or (words and _COMMENT.match(words[0])):
        raise bulk.IrregularError
    if words and grid.delimiter == " " and not all(words):
        raise bulk.IrregularError
    if words and margins.columns is None:
        first = grid.first_label or ""
        expected = str(int(first) + row) if first.isdecimal() else ""
        if any(words[:-1]) or not (
            is_label(words[-1]) if is_label(first) else words[-1] == expected
        ):
            raise bulk.IrregularError


def _decoded(content: Content) -> str:
    """What is not UTF-8 is taken for Latin-1. A wrong guess can only garble a heading."""
    try:
        return codecs.decode(content, "utf-8")
    except UnicodeDecodeError:
        escapes = {0xDC00 + byte: byte for byte in range(0x80, 0x100)}
        return codecs.decode(content, "utf-8", "surrogateescape").translate(escapes)


def _find_grid(content: Content, decimal: DecimalMark | None, margins: Margins) -> Grid:
    decoded = _decoded(content)
    cells.check_count(sum(map(decoded.count, ",;\t|\n")) + len(decoded) // 50)
    source = _NEWLINE.split(decoded)
    declared = _DECLARED.fullmatch(source[0])
    above = margins.rows or 0
    comments = {i for i, line in enumerate(source) if i >= above and _COMMENT.match(line)}
    kept = [line for i, line in enumerate(source) if i >= above and i not in comments]
    delimiter = declared[1] if declared else _find_delimiter(kept, decimal)
    ignored = comments | {0} if declared else comments
    grid = find_grid(list(_rows(source, above, ignored, delimiter)), delimiter, margins)
    if comments:
        note = f"skipped the lines that start with # (first: line {min(comments) + 1})"
        grid.notes.insert(0, note)
    if delimiter == " " and len(grid.columns) == 1 and "," in grid.cells[0]:
        grid.notes.append("read it as one column: pass --decimal point if its commas divide cells")
    return grid


def _find_delimiter(source: list[str], decimal: DecimalMark | None) -> str:
    """From the lines of numbers, since a title may hold any punctuation."""
    with_digits = (line for line in reversed(source) if re.search(r"(?i)\d|inf|nan", line))
    last = list(itertools.islice(with_digits, 100))
    sample = [line for line in last if not _WORD.search(line)] or last[:1]
    sample = [_QUOTED.sub("cell", line).strip().rstrip(";") for line in sample]
    joined = "\n".join(sample)
    for delimiter in ";|":
        if delimiter in joined:
            return delimiter
    has_empty_label = any(re.fullmatch(r"\t[^\s,]+", line) for line in last)
    if re.search(r"(?<!,)\t", joined) or (has_empty_label and "\t" in last[-1].strip()):
        return "\t"
    if decimal == DecimalMark.COMMA and all(map(_ONE_DECIMAL_COMMA.fullmatch, sample)):
        return " "
    return "," if "," in joined and not _DECIMAL_COMMAS.search(joined) else " "


def _rows(source: list[str], above: int, ignored: set[int], delimiter: str) -> Iterator[Row]:
    """The lines `above` the numbers may hold anything, stray quotes included."""
    kept = (
        "" if index in ignored else line.replace('"', "") if index < above else line
        for index, line in enumerate(source)
    )
    # The line breaks stay, so that two lines inside quotes are never joined into one number.
    ended = (line.strip(None if delimiter == " " else " ") + "\n" for line in kept)
    reader = csv.reader(ended, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = 1
    try:
        for row in reader:
            if number - 1 not in ignored:
                is_named = _FIRST_ALONE_QUOTED.fullmatch(source[number - 1])
                yield Row(number, [cell.strip() for cell in row], bool(is_named))
            number = reader.line_num + 1
    except csv.Error as error:
        problem = f"line {number}: its quotes or the length of a cell are wrong ({error})"
        raise ValueError(f"{problem}: pass --skip-rows {number} if it is a title") from None


def check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) > 2 or 0 in shape:
        raise ValueError(f"text cannot hold an array of shape {shape}: make the output a .npy file")


def lines(array: NDArray[Any], delimiter: str = ",") -> Iterator[str]:
    """Runs of whole lines that read back to the same values. A vector is a column."""
    check_shape(array.shape)
    # Narrow floats are written as the float64 that they equal, which is what text is read as.
    written = {"b": "uint8", "i": "int64", "u": "uint64", "c": "complex128"}
    dtype = np.dtype(written.get(array.dtype.kind, "float64"))
    if array.dtype.itemsize > dtype.itemsize:
        raise ValueError(f"text would round {array.dtype}: make the output a .npy file")
    matrix = array if array.ndim == 2 else array.reshape(-1, 1)
    step = max(1, _CELLS_A_WRITE // matrix.shape[1])
    spell = _complex if dtype.kind == "c" else repr
    for start in range(0, len(matrix), step):
        with np.errstate(invalid="ignore"):  # A signalling NaN is just a NaN here.
            rows = matrix[start : start + step].astype(dtype).tolist()
        yield "".join(delimiter.join(map(spell, row)) + "\n" for row in rows)


def _complex(value: complex) -> str:
    return f"{value.real}{value.imag:+}j"  # Both parts always, so that a zero keeps its sign.
