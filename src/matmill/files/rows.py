"""Text as lines, and lines as rows of cells."""

from __future__ import annotations

import csv
import functools
import io
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from matmill.errors import format_bytes
from matmill.files import limits
from matmill.files.source import Source

Row: TypeAlias = tuple[int, list[str], str]  # The line's number, its cells, and the line.
Notes: TypeAlias = dict[str, str]  # What was skipped, and the rest of that sentence.

# A byte of a legacy encoding stays undecoded, as U+DC80 to U+DCFF. A0 is their no-break space.
NO_BREAK_SPACES = "\u00a0\u202f\udca0"
PADDING = " \t\v\f\x1c\x1d\x1e\x1f\x85\u2002\u2003\u2007\u2009\u3000" + NO_BREAK_SPACES

# A spreadsheet's errors, in any language, are cells: #REF!, #¡DIV/0!, #N/A, #NV, ###.
_ERROR = r"[^\sa-z1-9#!?,;]+[!?]|[^\s\da-z]/[^\s\da-z]\b|#+\s*(?:[,;\t]|$)"
_NOT_AVAILABLE = r"(?:NV|SAKNAS|PUUTTUU|YOK|HI.NYZIK|NEN._K_DISPOZICI)\b"
# As in: % growth,1.5. It goes from the first letter to the last mark, and tries no other pair.
_LABELLED = r"(?>.*?[^\W\d_])(?>.*[,;|\t](?=.))[-+\d.,eE ]+$"
_COMMENT = re.compile(rf"\s*(#(?!{_ERROR}|{_NOT_AVAILABLE})|(?:%+|//)(?= |$)(?!{_LABELLED}))")
_DECLARED = re.compile(r'"?sep=(.)"?[,;\t]*', re.IGNORECASE)
_WORD = re.compile(r"[^\W\deEij]")
_DECIMAL_COMMAS = re.compile(r"\d,\d[^\s,]* +[-+]?\d+,\d")  # As in 1,5 2,5.
_ONE_DECIMAL_COMMA = re.compile(rf"[^,. ]+|[-+]?\d+([.{NO_BREAK_SPACES}]\d{{3}})*(,\d[^,. ]*)?")
_PLAIN = r"(?>[-+]?(?:\d+\.?\d*(?:[eEdD][-+]?\d+)?|nan|inf)|\([^()]*j\))"
_GAP = r"""[^\w\s.+\-("]+|[^\W\d]|\t+"""
_DIVIDED = re.compile(rf" *({_PLAIN}) *({_GAP}) *(?:{_PLAIN} *\2 *)*+{_PLAIN} *", re.ASCII)
_HAS_NUMBER = re.compile(r"\d|inf|nan", re.IGNORECASE)
_BRACKETED = re.compile(r"\([-+. \deEinfaINFA]+j\)")
_MAY_BE_COMMENT = re.compile(r"\n[^\S\n]*+[#%/]")
_LINE_END = re.compile(r"\r(?:\r?\n)?")
_MOST_LINES_A_CELL = 100
_FIRST_BLOCK, _LARGEST_BLOCK = 1 << 9, 1 << 18  # The layout needs little; the rest suits a cache.


def blocks_of(source: Source) -> Iterator[tuple[int, str]]:
    """Runs of whole lines, joined by \\n, each with the number of its first line."""
    encoding, longest = json.detect_encoding(source.start), limits.LONGEST_LINE
    number, size = 1, _FIRST_BLOCK
    with io.TextIOWrapper(source.open(), encoding, "surrogateescape", newline="") as file:
        while block := file.read(size) + file.readline(longest + 1):
            if block.endswith("\r"):  # Perhaps the start of \r\r\n.
                block += file.readline(longest + 1)
            for _ in range(_MOST_LINES_A_CELL if '"' in block else 0):
                if block.count('"') % 2 == 0 or not (line := file.readline(longest + 1)):
                    break
                block += line
            if "\0" in block:
                raise ValueError("this is neither text nor an array in a format that matmill reads")
            if "\r" in block:
                block = _LINE_END.sub("\n", block)
            if len(block) > longest and max(map(len, block.split("\n"))) > longest:
                raise ValueError(f"it has a line of over {format_bytes(longest)}")
            limits.check_fits(len(block) * limits.BYTES_A_CHARACTER, "splitting its lines")
            block = block.removesuffix("\n")
            yield number, _BRACKETED.sub(_closed_up, block) if "j" in block else block
            number, size = number + _count_lines(block), min(4 * size, _LARGEST_BLOCK)


def _count_lines(block: str) -> int:
    """Several times as fast as str.count."""
    return int(np.count_nonzero(ascii_codes(block) == ord("\n"))) + 1


def ascii_codes(text: str) -> NDArray[np.uint8]:
    return np.frombuffer(text.encode("ascii", "replace"), np.uint8)


def lines_of(source: Source) -> Iterator[str]:
    return itertools.chain.from_iterable(block.split("\n") for _, block in blocks_of(source))


def _closed_up(number: re.Match[str]) -> str:
    """numpy.savetxt pads and signs each part of a complex number: (  1.0+ -2.0j)."""
    closed = re.sub(r"(?<=[(+]) +|(?<! ) ++(?=[-+j])", "", number[0])
    return closed.replace("+-", "-").replace("++", "+")


def find_delimiter(source: Source, above: int, has_decimal_commas: bool) -> str:
    """From the first lines of numbers, since a title may hold any punctuation."""
    head = lines_of(source)
    first = next(head, "")
    if declared := _DECLARED.fullmatch(first):
        return declared[1]
    numeric: list[str] = []
    worded: list[str] = []
    for line in itertools.islice(itertools.chain([first], head), min(above, source.size), None):
        if _HAS_NUMBER.search(line) and not _COMMENT.match(line):
            (worded if _WORD.search(line, 0, 200) else numeric).append(line)
            # Lines with words may be a long preamble, so more of them are looked at.
            if len(numeric) > 10 + 100 // len(line) or len(worded) > 10 + 10_000 // len(line):
                break
    chosen = numeric or worded[100:][-5:] or worded[-1:]
    unusual = chosen and _unusual_delimiter(chosen[-1])
    if unusual and all(unusual in line for line in chosen):
        return unusual
    sample = [re.sub(r'"[^"]*"', "cell", line).strip().rstrip(";")[:500] for line in chosen]
    joined = "\n".join(sample)
    for delimiter in ";|":
        if delimiter in joined:
            return delimiter
    has_empty_label = any(re.fullmatch(r"\t[^\s,]+", line) for line in numeric)
    if re.search(r"(?<!,)\t", joined) or (
        has_empty_label and any("\t" in line.strip() for line in worded)
    ):
        return "\t"
    if has_decimal_commas and all(map(_ONE_DECIMAL_COMMA.fullmatch, sample)):
        return " "
    return "," if "," in joined and not _DECIMAL_COMMAS.search(joined) else " "


def _unusual_delimiter(line: str) -> str | None:
    """Whatever stands between plain numbers, unless it may mean something else."""
    if (found := _DIVIDED.match(line, 0, 200)) is None or found[2] in tuple(",;|\t"):
        return None
    first, gap = found.groups()
    if not (gap.isascii() and _DIVIDED.fullmatch(line)):
        return None
    if re.fullmatch(r"-?\d\.\d{18}e.\d+", first):  # Only numpy.savetxt writes this.
        return gap
    # Two commas may hold an empty cell, 5% is one value, and so may 12:30 and 1/2 be.
    is_short = first.lstrip("-").isdecimal() and line.count(gap) < 3
    is_doubtful = re.search(r"[\w,;\t%$')]", gap) or (is_short and gap in tuple(":/*^"))
    return None if is_doubtful else gap


@dataclass(frozen=True)
class EvenRows:
    """Lines of equally many cells. A string for each cell would take longer than parsing it."""

    codes: NDArray[np.uint8]  # Each cell between NULs.
    count: int
    width: int

    @functools.cached_property
    def _breaks(self) -> NDArray[np.intp]:
        return np.flatnonzero(self.codes == 0)

    def columns(self, start: int, stop: int) -> str:
        """Those cells of every row, each between NULs."""
        codes = self.codes
        if stop - start < self.width:
            edges = [self._breaks[x :: self.width][: self.count] for x in (start, stop)]
            runs = np.diff(np.stack(edges, 1).ravel(), prepend=0, append=len(codes))
            is_kept = np.repeat(np.arange(len(runs)) % 2 == 1, runs)
            is_kept[-1] = True
            codes = codes[is_kept]
        return str(codes.data, "utf-8", "surrogatepass")


def split_evenly(block: str, delimiter: str, width: int) -> EvenRows | None:
    """None unless each line is `width` cells, not all empty, and no comment. Quotes are text."""
    block = f"\n{block}\n"
    if any(mark in block for mark in "#%/") and _MAY_BE_COMMENT.search(block):
        return None
    if len(delimiter) > 1 or not delimiter.isascii():
        block, delimiter = block.replace(delimiter, "\0"), "\0"
    codes = np.frombuffer(bytearray(block, "utf-8", "surrogatepass"), np.uint8)
    body = codes[:-1]
    is_break = body == ord("\n")
    lines = np.flatnonzero(is_break)
    if delimiter != " ":
        firsts = codes[lines + 1]
        is_filled = (firsts > ord(" ")) & (firsts < 128) & (firsts != ord(delimiter))
        if not is_filled.all() and re.search(rf"\n[\s{re.escape(delimiter)}]*?\n", block):
            return None
        is_break |= body == ord(delimiter)
    elif block.isascii() and np.count_nonzero(body < ord(" ")) == len(lines):
        body[lines] = ord(" ")
        is_break = (body == ord(" ")) & (codes[1:] > ord(" "))  # The last space of each run.
    else:
        return None
    if (np.add.reduceat(is_break.view(np.uint8), lines, dtype=np.uint32) != width).any():
        return None
    body *= ~is_break
    codes[-1] = 0
    return EvenRows(codes[is_break.argmax() :], len(lines), width)


def rows_of(first: int, block: str, delimiter: str, above: int, notes: Notes) -> Iterator[Row]:
    """Without comments. The lines `above` the numbers may hold anything, stray quotes included."""
    numbered = enumerate(block.split("\n"), first)
    gap = None if delimiter == " " else delimiter
    for number, line in numbered:
        if number == 1 and _DECLARED.fullmatch(line):
            continue
        if number <= above:
            yield number, line.replace('"', "").split(gap), line
        elif ("#" in line or "%" in line or "/" in line) and (found := _COMMENT.match(line)):
            notes.setdefault(
                f"skipped the lines that start with {found[1]}", f" (first: line {number})"
            )
        elif '"' in line or not (gap or line.isascii()):  # split() would cut at a no-break space.
            yield number, _split_as_csv(number, line, numbered, delimiter), line
        else:
            yield number, line.split(gap), line


def _split_as_csv(
    number: int, line: str, following: Iterator[tuple[int, str]], delimiter: str
) -> list[str]:
    gap = None if delimiter == " " else delimiter
    line, plain = line.strip(None if gap is None else " "), []
    # Mostly just a label is quoted, and split() is twice as fast as csv on the rest.
    end = line.find(delimiter, line.rfind('"')) if '"' in line else -1
    if end > 0 and line.count('"') % 2 == 0 and line[end:].isascii():
        line, plain = line[:end], line[end + len(delimiter) :].split(gap)
    # The space keeps two lines inside quotes from being joined into one number.
    lines = itertools.chain([line], (" " + later for _, later in following))
    try:
        reader = csv.reader(lines, delimiter=delimiter[0], skipinitialspace=True, strict=True)
        return next(reader) + plain
    except csv.Error as error:
        problem = f"line {number}: its quotes or the length of a cell are wrong ({error})"
        raise ValueError(f"{problem}: pass --skip-rows {number} if it is a title") from None
