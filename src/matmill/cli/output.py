"""Exit statuses, tables on standard output, and messages on standard error."""

from __future__ import annotations

import csv
import itertools
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from matmill import files
from matmill.errors import DeviceError

WRONG_PRODUCT, BAD_INPUT, SYSTEM_FAILURE, INTERRUPTED = 1, 2, 3, 130


def printable(text: str) -> str:
    """With control characters spelled out, so that a terminal obeys none of them."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def print_table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Aligned on a terminal, and plain CSV anywhere else."""
    rows = [[printable(cell) for cell in row] for row in rows]
    if not sys.stdout.isatty():
        csv.writer(sys.stdout, lineterminator="\n").writerows([titles, *rows])
        return
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(*(Column(title, overflow="fold") for title in titles), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    Console(markup=False, emoji=False, highlight=False).print(table)


def side_by_side(*parts: object) -> str:
    blocks = [str(part).splitlines() for part in parts]
    widths = [max(map(len, block)) for block in blocks]
    lines = itertools.zip_longest(*blocks, fillvalue="")
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def check_reports(inputs: Sequence[str | Path | None], reports: dict[str, Path | None]) -> None:
    """Refuses a report, given with its flag, that would overwrite an input or another report."""
    taken = [path for path in inputs if path]
    for flag, report in reports.items():
        if report:
            for path in taken:
                if files.is_same_file(path, report):
                    raise ValueError(f"{flag} {report} would overwrite {path}: choose another name")
            taken.append(report)


def check_plot(path: Path) -> None:
    """Refuses now what would otherwise fail only after the measuring."""
    if not find_spec("matplotlib"):
        raise DeviceError("--plot needs Matplotlib: run pip install matplotlib")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"{path}: a chart's name ends in .png, .svg or .pdf")
    path.parent.stat()
