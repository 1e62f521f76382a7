"""Exit statuses, tables on standard output, and messages on standard error."""

from __future__ import annotations

import csv
import itertools
import sys
from collections.abc import Collection, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TextIO

import typer

from matmill import files
from matmill.errors import DeviceError

WRONG_PRODUCT, BAD_INPUT, SYSTEM_FAILURE, INTERRUPTED = 1, 2, 3, 130


def exit_for(checks: Collection[str]) -> None:
    """With the status of the worst outcome, if any is bad."""
    if "wrong" in checks or "failed" in checks:
        raise typer.Exit(WRONG_PRODUCT if "wrong" in checks else SYSTEM_FAILURE)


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


class CsvRows:
    """Each row is flushed, so that a run that is cut short keeps what it measured."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._started = file, False

    def write(self, record: dict[str, str]) -> None:
        writer = csv.DictWriter(self._file, list(record), lineterminator="\n")
        if not self._started:
            writer.writeheader()
            self._started = True
        writer.writerow(record)
        self._file.flush()


def side_by_side(*parts: object) -> str:
    blocks = [str(part).splitlines() for part in parts]
    widths = [max(map(len, block)) for block in blocks]
    lines = itertools.zip_longest(*blocks, fillvalue="")
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def check_reports(
    inputs: Sequence[str | Path | None], table: Path | None, plot: Path | None
) -> None:
    """Refuses, before the measuring, a --csv or --plot that would fail or overwrite an input."""
    taken = [path for path in inputs if path]
    for flag, report in (("--csv", table), ("--plot", plot)):
        if report:
            for path in taken:
                if files.is_same_file(path, report):
                    raise ValueError(f"{flag} {report} would overwrite {path}: choose another name")
            report.parent.stat()
            taken.append(report)
    if plot and not find_spec("matplotlib"):
        raise DeviceError("--plot needs Matplotlib: run pip install matplotlib")
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"{plot}: a chart's name ends in .png, .svg or .pdf")
