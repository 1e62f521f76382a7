"""Finds the rectangle of numbers among a text file's titles, labels and empty rows."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple

# Values, or marks of missing ones. Neither may be passed over as if it were a heading.
_NOT_A_LABEL = re.compile(
    r"""[\W_]*\d.* | [-+(]*(inf|infinity|nan)([-+].*|[ij])? | \#.* | =.*
    | n/?a | <na> | nat | null | none | nil | missing | true | false | err:\d+""",
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)


class Row(NamedTuple):
    line: int
    cells: list[str]
    is_named: bool = False  # Its first cell alone is in quotes, as R writes a row's name.


class Margins(NamedTuple):
    """The lines above the numbers and the columns left of them, where the user has said."""

    rows: int | None = None
    columns: int | None = None


@dataclass(frozen=True)
class Grid:
    """Cells that should all be numbers, row after row."""

    cells: list[str]
    lines: list[int]  # Of each row, in the file.
    columns: range  # In the file, from 0.
    delimiter: str
    notes: list[str]
    first_label: str | None = None  # The cell left of the first number; None if none can be.
    is_headed: bool = False  # A header reaches the last column.

    def error(self, index: int, problem: str) -> ValueError:
        row, column = divmod(index, len(self.columns))
        cell = self.cells[index]
        what = repr(cell if len(cell) <= 40 else cell[:37] + "...") if cell else "an empty cell"
        return _error(self.lines[row], self.columns[column], f"{what} {problem}")

    def advice(self, index: int) -> str:
        """The flags that would skip this cell, if it is at an edge."""
        row, column = divmod(index, len(self.columns))
        ways = []
        if row == 0 and len(self.lines) > 1:
            ways.append(f"--skip-rows {self.lines[0]} if this line is a header")
        if column == 0 and len(self.columns) > 1:
            ways.append(f"--skip-columns {self.columns[1]} if this column is labels")
        return f": pass {', or '.join(ways)}" if ways and self.first_label is not None else ""


def find_grid(rows: list[Row], delimiter: str, margins: Margins) -> Grid:
    filled = [row for row in rows if any(row.cells)]
    is_above = (row.line <= (margins.rows or 0) or _is_heading(row) for row in filled)
    start = next((index for index, above in enumerate(is_above) if not above), None)
    if start is None:
        raise ValueError("there are no numbers in it")
    is_labelled = bool(margins.columns) and margins.rows is None and start == 0
    start += _has_empty_corner(filled[start:], is_labelled)
    headings, body = filled[:start], filled[start:]
    notes = [f"skipped line {row.line}, a title or header" for row in headings[:5]]
    if len(headings) > 5:
        notes.append(f"skipped {len(headings) - 5} more such lines, to line {headings[-1].line}")
    header = headings[-1].cells if headings else []
    columns = _find_columns(body, header, margins.columns, notes)

    empty = [row for row in rows if not any(row.cells) and row.line > (margins.rows or 0)]
    if len(columns) == 1:  # Here "" is a missing value, as pandas writes it.
        for row in (row for row in empty if row.cells == [""]):
            advice = f": pass --skip-rows {row.line} to skip it" * (row.line < body[0].line)
            raise _error(row.line, columns[0], "an empty cell is not a number" + advice)
    if skipped := [row for row in empty if row.line < body[-1].line or len(row.cells) > 1]:
        notes.append(f"skipped the empty rows (first: line {skipped[0].line})")
    cells = [cell for row in body for cell in row.cells[columns.start : columns.stop]]
    label = body[0].cells[columns.start - 1] if columns.start else ""
    is_headed = _width(header) >= columns.stop
    grid = Grid(cells, [row.line for row in body], columns, delimiter, notes, label, is_headed)
    if margins.rows is None and _width(header) < len(columns):
        _doubt_first_row(grid)
    return grid


def _doubt_first_row(grid: Grid) -> None:
    """Columns may be headed by years, or by 0, 1, 2... as pandas heads those without names."""
    width, line = len(grid.columns), grid.lines[0]
    first, second = grid.cells[:width], grid.cells[width : 2 * width]
    is_years = re.fullmatch(r"(19|20)\d\d", first[0]) and _counts(first, int(first[0]))
    if not second or not (is_years or _counts(first, 0)):
        return
    # A matrix may well start like that, but seldom above floats alone, or beside a label.
    is_over_floats = not any(cell.lstrip("-").isdecimal() for cell in second)
    if width == 1 and not is_over_floats:
        return
    if (is_over_floats and width > 2) or (is_years and grid.first_label and width > 1):
        problem = f"may start a header: pass --skip-rows {line} if so, or --skip-rows 0 if not"
        raise grid.error(0, problem)
    grid.notes.append(f"read line {line} as numbers: pass --skip-rows {line} if it is a header")


def _find_columns(body: list[Row], header: list[str], skip: int | None, notes: list[str]) -> range:
    width = _common_width(body, header)

    def column(index: int) -> list[str]:
        return [row.cells[index] for row in body]

    def has_name(index: int) -> bool:
        return any(header[index : index + 1])

    if skip is not None:
        if skip >= width:
            raise ValueError(f"it has {width} columns, so --skip-columns {skip} leaves none")
        if skip:
            notes.append("skipped column 1" if skip == 1 else f"skipped columns 1 to {skip}")
        return range(skip, width)
    first = next(index for index in range(width) if any(column(index)) or has_name(index))
    if first or all(len(row.cells) > width for row in body):
        notes.append("skipped the empty columns at its sides")
    if first + 1 == width:
        return range(first, width)
    leading = column(first)
    is_index = _counts(leading, 0) or _counts(leading, 1)
    named = next((index for index in range(first, width) if has_name(index)), first)
    unnamed = named - first if all(map(has_name, range(named, width))) else 0
    lacks_a_name = _width(header) == width - 1  # R leaves out that of the row names.
    # One word beside one bare row is as likely to be a mistyped number.
    is_labels = all(map(is_label, leading)) and (len(body) > 1 or bool(header))
    is_labels |= lacks_a_name and all(row.is_named for row in body)
    if unnamed < 2 and (is_labels or (unnamed and is_index)):
        notes.append(f"skipped column {first + 1}, the row labels")
        return range(first + 1, width)
    if unnamed or (is_index and len(body) > 1 and lacks_a_name and width > 2):
        last = named - 1 if unnamed else first
        problem = (
            "this column has no heading, so it may be row labels: "
            f"pass --skip-columns {last + 1} if so, or --skip-columns {last} if not"
        )
        raise _error(body[0].line, last, problem)
    if lacks_a_name and (width > 2 or leading[:2] in (["0", "1"], ["1", "2"])):
        advice = f"pass --skip-columns {first + 1} if it is labels"
        notes.append(f"read column {first + 1} as numbers: {advice}")
    return range(first, width)


def _common_width(body: list[Row], header: list[str]) -> int:
    top = body[0]
    width = _width(top.cells)
    if width < len(top.cells) and any(header[width : len(top.cells)]):
        width += 1  # A column with a name is there, even if it is empty.
    for row in body:
        if len(row.cells) < width or _width(row.cells) > width:
            found = _width(row.cells)
            problem = f"this row ends at column {found}, and line {top.line} at column {width}"
            if row is body[1]:
                problem += f": pass --skip-rows {top.line} if that is a title"
            raise _error(row.line, min(found, width), problem)
    return width


def _width(cells: list[str]) -> int:
    """Up to the last cell that is not empty."""
    return next((end for end in range(len(cells), 0, -1) if cells[end - 1]), 0)


def is_label(cell: str) -> bool:
    return any(map(str.isalpha, cell)) and not _NOT_A_LABEL.fullmatch(cell)


def _is_heading(row: Row) -> bool:
    return all(is_label(cell) for cell in row.cells if cell)


def _has_empty_corner(rows: list[Row], is_labelled: bool) -> bool:
    """With labels down from it, or 0, 1, 2... both along and down: so the first row is a header."""
    corner, *names = rows[0].cells
    if corner or len(rows) < 2:
        return False
    below = [row.cells[0] for row in rows[1:]]
    if is_labelled and below[0]:
        return True
    return all(map(is_label, below)) or (_counts(names, 0) and _counts(below, 0))


def _counts(cells: list[str], start: int) -> bool:
    return bool(cells) and all(cell == str(number) for number, cell in enumerate(cells, start))


def _error(line: int, column: int, problem: str) -> ValueError:
    return ValueError(f"line {line}, column {column + 1}: {problem}")
