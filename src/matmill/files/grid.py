"""Finds the table of numbers among a text file's titles, labels and empty rows.

Its first rows give the layout, and every later row must keep to that.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from matmill.files.cells import BATCH_CELLS, Batch, error_at
from matmill.files.rows import Notes, Row

# Values, or marks of missing ones. Neither may be passed over as if it were a heading.
_NOT_A_LABEL = re.compile(
    r"""(?:[^\w\udcc0-\udcff]|_)*\d.* | [-+(]*(inf|infinity|nan)([-+(].*|[ij])? | \#.* | =.*
    | n/?a | <na> | nat | null | none | nil | missing | true | false | err:\d+""",
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)
_LETTER = re.compile(r"[^\W\d_]|[\udcb5\udcc0-\udcff]")  # Or one in a legacy encoding.
_FIRST_ALONE_QUOTED = re.compile(r'"[^",]*"[^"]+')  # As R writes a row's name.
_ALL_QUOTED = re.compile(r'(?:[^\w"]*+"[^",]*")+[^\w"]*')
_HEAD_ROWS = 30


class Margins(NamedTuple):
    """The lines above the numbers and the columns left of them, where the user has said."""

    rows: int | None = None
    columns: int | None = None


@dataclass(frozen=True)
class Layout:
    top: Row  # The first row of numbers.
    columns: range  # In the file, from 0.
    is_headed: bool  # A header reaches the last column.
    fits: Callable[[int, str], bool] | None  # Whether the label of a row, by index, is as expected.


def find_layout(rows: Iterator[Row], margins: Margins, notes: Notes) -> Layout:
    stripped = ((line, [cell.strip() for cell in cells], text) for line, cells, text in rows)
    filled = (row for row in stripped if any(row[1]))
    headings = []
    for row in filled:
        if row[0] > (margins.rows or 0) and not _is_words(row[1]):
            break
        headings.append(row)
    else:
        raise ValueError("there are no numbers in it")
    head = [row, *itertools.islice(filled, _HEAD_ROWS)]
    is_labelled = bool(margins.columns) and margins.rows is None and not headings
    if _has_empty_corner(head, is_labelled) or (margins.rows is None and _has_quoted_top(head)):
        headings.append(head.pop(0))
    notes.update((f"skipped line {row[0]}, a title or header", "") for row in headings[:5])
    if len(headings) > 5:
        notes[f"skipped {len(headings) - 5} more such lines, to line {headings[-1][0]}"] = ""

    header, top = headings[-1][1] if headings else [], head[0][1]
    width = _width(top)
    width += any(header[width : len(top)])  # A column with a name is there, even if it is empty.
    head = [row for row in head if _width(row[1]) <= width <= len(row[1])]
    start, fits = margins.columns, None
    if start is None:
        start, fits = _find_labels(head, header, width, notes)
    elif start >= width:
        raise ValueError(f"it has {width} columns, so --skip-columns {start} leaves none")
    elif start:
        notes["skipped column 1" if start == 1 else f"skipped columns 1 to {start}"] = ""
    if margins.rows is None and _width(header) < width - start and len(head) > 1:
        _doubt_first_row(head, start, width, notes)
    return Layout(head[0], range(start, width), _width(header) >= width, fits)


def batches(rows: Iterator[Row], layout: Layout, margins: Margins, notes: Notes) -> Iterator[Batch]:
    top, start, width = layout.top[0], layout.columns.start, layout.columns.stop
    cells: list[str] = []
    lines: list[int] = []
    count = empty = 0  # The rows so far, and the first empty line.
    for line, row, text in rows:
        if line < top or len(row) != width or not row[-1].strip():
            if not (found := _width(row)) and line > (margins.rows or 0):
                if len(layout.columns) == 1 and text.strip() == '""':  # Missing, as pandas has it.
                    advice = f": pass --skip-rows {line} to skip it" * (line < top)
                    raise error_at(line, start, "an empty cell is not a number" + advice)
                empty = empty or line
                if len(row) > 1:
                    notes["skipped the empty rows"] = f" (first: line {empty})"
            if not found or line < top:
                continue
            if found > width or len(row) < width:
                if not start and _is_words(row) and all(_is_words(later[1]) for later in rows):
                    notes["skipped the footer"] = f", from line {line}"
                    break
                problem = f"this row ends at column {found}, and line {top} at column {width}"
                advice = f": pass --skip-rows {top} if that is a title" * (count == 1)
                raise error_at(line, min(found, width), problem + advice)
            del row[width:]
        if start:
            if layout.fits and not (layout.fits(count, row[start - 1].strip())):
                problem = f"this is unlike the labels above: pass --skip-columns {start} to skip it"
                raise error_at(line, start - 1, problem)
            if layout.fits and start > 1 and _width(row[: start - 1]):
                raise error_at(line, 0, "the rows above start with more empty cells than this one")
            del row[:start]
        if empty:
            notes["skipped the empty rows"] = f" (first: line {empty})"
        cells += row
        lines.append(line)
        count += 1
        if len(cells) >= BATCH_CELLS and count > 1:
            yield cells, lines
            cells, lines = [], []
    if cells:
        yield cells, lines


def _find_labels(
    head: list[Row], header: list[str], width: int, notes: Notes
) -> tuple[int, Callable[[int, str], bool] | None]:
    """The first column of numbers, and a test for the cells just left of it."""

    def has_name(index: int) -> bool:
        return any(header[index : index + 1])

    first = next(i for i in range(width) if has_name(i) or any(row[1][i] for row in head))
    if first or all(len(row[1]) > width for row in head):
        notes["skipped the empty columns at its sides"] = ""
    leading = [row[1][first] for row in head]
    is_index = _counts(leading, 0) or _counts(leading, 1)
    named = next((index for index in range(first, width) if has_name(index)), first)
    unnamed = named - first if all(map(has_name, range(named, width))) else 0
    lacks_a_name = _width(header) == width - 1  # R leaves out that of the row names.
    fits: Callable[[int, str], bool] | None = None
    if lacks_a_name and all(_FIRST_ALONE_QUOTED.fullmatch(row[2]) for row in head):
        fits = lambda index, cell: True  # noqa: E731
    # One word beside one bare row is as likely to be a mistyped number.
    elif all(map(_is_label, leading)) and (len(head) > 1 or header):
        fits = lambda index, cell: _is_label(cell)  # noqa: E731
    elif unnamed and is_index:
        fits = lambda index, cell: cell == str(int(leading[0]) + index)  # noqa: E731
    if first + 1 < width:
        if fits and unnamed < 2:
            notes[f"skipped column {first + 1}, the row labels"] = ""
            return first + 1, fits
        if unnamed or (is_index and len(head) > 1 and lacks_a_name and width > 2):
            last = named - 1 if unnamed else first
            problem = (
                "this column has no heading, so it may be row labels: "
                f"pass --skip-columns {last + 1} if so, or --skip-columns {last} if not"
            )
            raise error_at(head[0][0], last, problem)
        if lacks_a_name and (width > 2 or leading[:2] in (["0", "1"], ["1", "2"])):
            advice = f": pass --skip-columns {first + 1} if it is labels"
            notes[f"read column {first + 1} as numbers"] = advice
    return first, lambda index, cell: not cell


def _doubt_first_row(head: list[Row], start: int, width: int, notes: Notes) -> None:
    """Columns may be headed by years, or by 0, 1, 2... as pandas heads those without names."""
    line, first, second = head[0][0], head[0][1][start:width], head[1][1][start:width]
    is_years = re.fullmatch(r"(19|20)\d\d", first[0]) and _counts(first, int(first[0]))
    # A matrix may well start like that, but seldom above floats alone, or beside a label.
    is_over_floats = not any(cell.lstrip("-").isdecimal() for cell in second)
    if not (is_years or _counts(first, 0)) or (len(first) == 1 and not is_over_floats):
        return
    is_beside_label = start and head[0][1][start - 1] and len(first) > 1
    if (is_over_floats and len(first) > 2) or (is_years and is_beside_label):
        problem = f"may start a header: pass --skip-rows {line} if so, or --skip-rows 0 if not"
        raise error_at(line, start, f"{first[0]!r} {problem}")
    notes[f"read line {line} as numbers"] = f": pass --skip-rows {line} if it is a header"


def _has_empty_corner(head: list[Row], is_labelled: bool) -> bool:
    """With labels down from it, or 0, 1, 2... both along and down: so the first row is a header."""
    corner, *names = head[0][1]
    below = [row[1][0] for row in head[1:]]
    if corner or not below:
        return False
    is_counted = _counts(names, 0) and _counts(below, 0)
    return (is_labelled and bool(below[0])) or is_counted or all(map(_is_label, below))


def _has_quoted_top(head: list[Row]) -> bool:
    """Names are quoted and numbers are not, even where the names are numbers."""
    is_bare = (not row[2].rstrip(",;| \t").endswith('"') for row in head[1:])
    return len(head) > 1 and bool(_ALL_QUOTED.fullmatch(head[0][2])) and all(is_bare)


def _width(cells: list[str]) -> int:
    """Up to the last cell that is not empty."""
    return next((end for end in range(len(cells), 0, -1) if cells[end - 1].strip()), 0)


def _is_label(cell: str) -> bool:
    return bool(_LETTER.search(cell)) and not _NOT_A_LABEL.fullmatch(cell)


def _is_words(cells: list[str]) -> bool:
    return all(map(_is_label, filter(None, map(str.strip, cells))))


def _counts(cells: list[str], start: int) -> bool:
    return bool(cells) and all(cell == str(number) for number, cell in enumerate(cells, start))
