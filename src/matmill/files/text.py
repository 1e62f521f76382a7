"""Matrices as text: reading it as people and spreadsheets save it, and writing plain CSV."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from matmill.dtypes import DType
from matmill.files import cells, grid, octave, rows
from matmill.files.cells import Batch, DecimalMark, Table
from matmill.files.source import Source

# Where a delimiter may be inside a number, by the zero after it: 1,05 and 2 050.
_SPLIT_NUMBER = {
    ",": (re.compile(r"\0 *+0\d"), "1,000 or 1,05: take out that comma"),
    " ": (re.compile(r"\x000\d\d(?!\d)"), "1 000: take out that space"),
}
_GROUPED = re.compile(r"\s*[-+]?[1-9]\d{0,2}( \d{3})+([.,]\d*)?\s*")
_CELLS_A_WRITE = 1 << 16


def read(
    source: Source, dtype: DType | None, decimal: DecimalMark | None, margins: grid.Margins
) -> tuple[NDArray[Any], list[str]]:
    """A 2-D array, and notes on what was skipped."""
    promised = octave.promised_shape(source)
    above, is_comma = margins.rows or 0, decimal == DecimalMark.COMMA
    delimiter = rows.find_delimiter(source, above, is_comma)
    notes: rows.Notes = {}
    layout = grid.find_layout(source, delimiter, margins, notes)
    top, first_cells, first_line = layout.top
    if delimiter not in (*",;|\t ",):
        notes[f"took {delimiter!r} to divide its cells"] = ""
    if delimiter == " " and len(layout.columns) == 1 and "," in first_cells[layout.columns.start]:
        notes["read it as one column"] = ": pass --decimal point if its commas divide cells"

    batches = functools.partial(grid.batches, source, layout, notes)
    expects_commas = delimiter == ";" or (is_comma and delimiter != ",")
    is_vouched = decimal == DecimalMark.POINT or len(layout.columns) == 1
    is_vouched |= layout.is_headed and not _GROUPED.fullmatch(first_line)
    # No cell of such a row is part of a number, so it shows how many numbers a row has.
    is_vouched |= all("." in first_cells[column] for column in layout.columns)
    check = _unsplit(delimiter) if delimiter in _SPLIT_NUMBER and not is_vouched else None
    table = Table(batches, layout.columns, expects_commas, top, check)
    array = cells.to_array(table, dtype, decimal)
    if promised not in (None, array.shape) and not any(margins):
        raise ValueError(f"its header says {promised}, but {array.shape} follow: it is damaged")
    return array, [start + rest for start, rest in notes.items()]


def _unsplit(delimiter: str) -> Callable[[Table, Batch], None]:
    """Refuses a cell that seems to be the end of a number, unless first cells are padded too."""
    suspect, example = _SPLIT_NUMBER[delimiter]
    is_padded = False

    def check(table: Table, batch: Batch) -> None:
        nonlocal is_padded
        text = batch.text
        if is_padded or not _has_leading_zero(text) or not (found := suspect.search(text)):
            return
        width = len(table.columns)
        firsts = (cell for some in table.batches() for cell in some.cells[::width])
        if not (is_padded := any(re.match(r" *-?0\d", cell) for cell in firsts)):
            may_be_decimal = width == 2 and delimiter == ","
            problem = (
                f"seems to be the end of a number such as {example}, "
                + "pass --decimal comma if it is a decimal mark, " * may_be_decimal
                + "or pass --decimal point if it divides cells"
            )
            raise table.error(batch, text.count("\0", 1, found.end()), problem)

    return check


def _has_leading_zero(text: str) -> bool:
    """Several times as fast as a regular expression."""
    codes = rows.ascii_codes(text)
    return bool(
        ((codes[:-2] <= ord(" ")) & (codes[1:-1] == ord("0")) & (codes[2:] >= ord("0"))).any()
    )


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
