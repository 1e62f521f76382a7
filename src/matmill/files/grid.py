"""Finds the table of numbers among a text file's titles, labels and empty rows.

Its first rows give the layout, and every later row must keep to that.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from matmill.files.cells import Batch, error_at
from matmill.files.rows import Notes, Row, blocks_of, rows_of, split_evenly
from matmill.files.source import Source

# Values, or marks of missing ones. Neither may be passed over as if it were a heading.
_NOT_A_LABEL = re.compile(
    r"""(?:[^\w\udcc0-\udcff]|_)*\d.* | [-+(]*(inf|infinity|nan)([-+(].*|[ij])? | \#.* | =.*
    | n/?a | <na> | nat | null | none | nil | missing | true | false | err:\d+""",
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)
_LEGACY_LETTER = re.compile(r"[\udcb5\udcc0-\udcff]")
_FIRST_ALONE_QUOTED = re.compile(r'"[^",]*"[^"]+')  # As R writes a row's name.
_ALL_QUOTED = re.compile(r'(?:[^\w"]*+"[^",]*")+[^\w"]*')
_WHOLLY_QUOTED = re.compile(r'(?:\0(?:"[^"\0]*"|[^"\0]*))*+')  # Cells that are, or have no quote.
_HEAD_ROWS = 10
_NAMED_HEADINGS = 5


class Margins(NamedTuple):
    """The lines above the numbers and the columns left of them, where the user has said."""

    rows: int | None = None
    columns: int | None = None


class Layout(NamedTuple):
    delimiter: str
    above: int  # The lines that the user said to skip.
    top: Row  # The first row of numbers.
    columns: range  # In the file, from 0.
    is_headed: bool  # A header reaches the last column.
    empty_columns: int  # At the left.
    has_words: bool  # The labels were told by their being words.


class _Headings:
    """Only what is needed of the rows above the numbers, since a whole file may be words."""

    def __init__(self) -> None:
        self.count = self.width = 0
        self.first_lines: list[int] = []
        self.last: Row = 0, [], ""

    def add(self, row: Row) -> None:
        self.count, self.width, self.last = self.count + 1, max(self.width, _width(row[1])), row
        if self.count <= _NAMED_HEADINGS:
            self.first_lines.append(row[0])


def find_layout(source: Source, delimiter: str, margins: Margins, notes: Notes) -> Layout:
    above = margins.rows or 0
    rows = (row for block in blocks_of(source) for row in rows_of(*block, delimiter, above, notes))
    stripped = ((line, list(map(str.strip, cells)), text) for line, cells, text in rows)
    filled = (row for row in stripped if any(row[1]))
    headings = _Headings()
    for row in filled:
        if row[0] > above and not _is_words(row[1]):
            break
        headings.add(row)
    else:
        raise ValueError("there are no numbers in it")
    head = [row, *itertools.islice(filled, _HEAD_ROWS - 1)]
    is_labelled = bool(margins.columns) and margins.rows is None and not headings.count
    lacks_header = margins.rows is None and headings.width < _width(row[1])
    if _has_empty_corner(head, is_labelled) or (lacks_header and _has_quoted_top(head)):
        headings.add(head.pop(0))
    notes.update((f"skipped line {line}, a title or header", "") for line in headings.first_lines)
    if more := headings.count - len(headings.first_lines):
        notes[f"skipped {more} more such lines, to line {headings.last[0]}"] = ""

    header, top = headings.last[1], head[0][1]
    width = _width(top)
    width += any(header[width : len(top)])  # A column with a name is there, even if it is empty.
    head = [row for row in head if _width(row[1]) <= width <= len(row[1])]
    start, empty, has_words = margins.columns, 0, False
    if start is None:
        start, empty, has_words = _find_labels(head, header, width, notes)
    elif start >= width:
        raise ValueError(f"it has {width} columns, so --skip-columns {start} leaves none")
    elif start:
        notes["skipped column 1" if start == 1 else f"skipped columns 1 to {start}"] = ""
    if margins.rows is None and _width(header) < width - start and len(head) > 1:
        _doubt_first_row(head, start, width, notes)
    is_headed = _width(header) >= width
    return Layout(delimiter, above, head[0], range(start, width), is_headed, empty, has_words)


def batches(source: Source, layout: Layout, notes: Notes) -> Iterator[Batch]:
    top, start, stop = layout.top[0], layout.columns.start, layout.columns.stop
    empty, footer = 0, None  # The first empty line; a footer's error, in case numbers follow.

    def row_by_row(first: int, block: str) -> Batch:
        nonlocal empty, footer
        cells, lines = [], []
        for line, row, text in rows_of(first, block, layout.delimiter, layout.above, notes):
            found = _width(row)
            if not found and line > layout.above:
                if stop - start == 1 and text.strip() == '""':  # Missing, as pandas writes it.
                    advice = f": pass --skip-rows {line} to skip it" * (line < top)
                    raise error_at(line, start, "an empty cell is not a number" + advice)
                empty = empty or line
                if len(row) > 1:
                    notes["skipped the empty rows"] = f" (first: line {empty})"
            elif line >= top and found <= stop <= len(row):
                if footer:
                    raise footer
                _check_labels(line, row, layout)
                cells += row[start:stop]
                lines.append(line)
            elif line >= top:
                problem = f"this row ends at column {found}, and line {top} at column {stop}"
                advice = f": pass --skip-rows {top} if that is a title" * (lines == [top])
                footer = footer or error_at(line, min(found, stop), problem + advice)
                if start or not _is_words(row):
                    raise footer
                notes.setdefault("skipped the footer", f", from line {line}")
        return Batch.of(cells, lines)

    for first, block in blocks_of(source):
        batch = None if first < top or footer else _at_once(first, block, layout)
        batch = batch or row_by_row(first, block)
        if batch.lines:
            if 0 < empty < batch.lines[-1]:
                notes["skipped the empty rows"] = f" (first: line {empty})"
            yield batch


def _at_once(first: int, block: str, layout: Layout) -> Batch | None:
    """None unless every line is laid out as the first row of numbers is."""
    start, stop, empty = layout.columns.start, layout.columns.stop, layout.empty_columns
    width = len(layout.top[1])
    if not (rows := split_evenly(block, layout.delimiter, width)):
        return None
    text = rows.columns(start, stop)
    if '"' in text or ('"' in block and not _WHOLLY_QUOTED.fullmatch(rows.columns(0, start))):
        return None
    if any(
        x < y and rows.columns(x, y).replace("\0", "").strip()
        for x, y in ((0, empty), (stop, width))
    ):
        return None
    if layout.has_words:
        labels = rows.columns(empty, start)[1:-1].replace('"', "").split("\0")
        if not all(map(_is_label, map(str.strip, labels))):
            return None
    return Batch(text, range(first, first + rows.count))


def _check_labels(line: int, row: list[str], layout: Layout) -> None:
    for column in range(layout.empty_columns + layout.has_words):
        cell = row[column].strip()
        if cell if column < layout.empty_columns else not _is_label(cell):
            advice = f"pass --skip-columns {layout.columns.start} to skip it"
            raise error_at(line, column, f"this is unlike the cells above: {advice}")


def _find_labels(
    head: list[Row], header: list[str], width: int, notes: Notes
) -> tuple[int, int, bool]:
    """The first column of numbers, how many before it are empty, and whether one is words."""

    def has_name(index: int) -> bool:
        return any(header[index : index + 1])

    first = next(i for i in range(width) if has_name(i) or any(row[1][i] for row in head))
    if first or all(len(row[1]) > width for row in head):
        notes["skipped the empty columns at its sides"] = ""
    if first + 1 == width:
        return first, first, False
    leading = [row[1][first] for row in head]
    is_index = _counts(leading, 0) or _counts(leading, 1)
    named = next((index for index in range(first, min(width, len(header))) if header[index]), first)
    unnamed = named - first if all(map(has_name, range(named, width))) else 0
    lacks_a_name = _width(header) == width - 1  # R leaves out that of the row names.
    is_from_r = lacks_a_name and all(_FIRST_ALONE_QUOTED.fullmatch(row[2]) for row in head)
    # One word beside one bare row is as likely to be a mistyped number.
    is_words = all(map(_is_label, leading)) and (len(head) > 1 or bool(header))
    if unnamed < 2 and (is_words or is_from_r or (unnamed and is_index)):
        notes[f"skipped column {first + 1}, the row labels"] = ""
        return first + 1, first, is_words and not is_from_r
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
    return first, first, False


def _doubt_first_row(head: list[Row], start: int, width: int, notes: Notes) -> None:
    """Columns may be headed by years, or by 0, 1, 2... as pandas heads those without names."""
    line, first, second = head[0][0], head[0][1][start:width], head[1][1][start:width]
    is_years = re.fullmatch(r"(19|20)\d\d", first[0]) and _counts(first, int(first[0]))
    if not (is_years or _counts(first, 0)):
        return
    # A matrix may well start like that, but seldom above floats alone, or beside a label.
    is_over_floats = not any(cell.lstrip("-").isdecimal() for cell in second)
    if len(first) == 1 and not is_over_floats:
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
    later = (row[2].rstrip(",;| \t") for row in head[1:])
    is_bare = (text.count('"') <= 2 and not text.endswith('"') for text in later)
    return len(head) > 1 and bool(_ALL_QUOTED.fullmatch(head[0][2])) and all(is_bare)


def _width(cells: list[str]) -> int:
    """Up to the last cell that is not empty."""
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return end


def _is_label(cell: str) -> bool:
    has_letter = any(map(str.isalpha, cell)) or bool(_LEGACY_LETTER.search(cell))
    return has_letter and not _NOT_A_LABEL.fullmatch(cell)


def _is_words(cells: list[str]) -> bool:
    return all(map(_is_label, filter(None, map(str.strip, cells))))


def _counts(cells: list[str], start: int) -> bool:
    return bool(cells) and all(cell == str(number) for number, cell in enumerate(cells, start))
