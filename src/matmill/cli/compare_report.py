"""A comparison's rows of CSV, and the tables that are made from them."""

from __future__ import annotations

import contextlib
import csv
import itertools
import math
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypeAlias

from matmill.bench.compare.contest import MOST_SHOWN, Contest
from matmill.bench.compare.winners import CLOSE_ENOUGH, Cell, cells_of
from matmill.bench.results import format_number
from matmill.bench.workloads import format_shape
from matmill.cli.output import CsvRows, exit_for, note, print_table, side_by_side
from matmill.cli.settings import format_strategy
from matmill.errors import format_seconds

Record: TypeAlias = dict[str, str]

_TIMES = ("kernel_us", "estimate_us", "floor_us", "upload_us", "download_us", "cpu_us")
_COLUMNS = (
    *("dtype", "a_shape", "b_shape", "swept", "value", "strategy", "auto", "check"),
    *(*_TIMES, "floor_share", "device", "note"),
)


def records_of(contest: Contest, swept: str, value: str) -> list[Record]:
    case, floor = contest.case, contest.floor if contest.arena.is_timed else None
    product = case.dtype.name, format_shape(case.a.shape), format_shape(case.b.shape)
    records = []
    for run in contest.runs:
        times = run.seconds, run.estimate, floor, contest.upload, contest.download, contest.cpu
        cells = (
            *(*product, swept, value, format_strategy(run.strategy)),
            *("yes" if run.is_automatic else "", run.check),
            *(format_number(seconds, 1e6) for seconds in times),
            format_number(floor / run.seconds if floor and run.seconds else None),
            *(contest.arena.model, run.note),
        )
        records.append(dict(zip(_COLUMNS, cells, strict=True)))
    return records


def collect(rounds: Iterable[list[Record]], path: Path | None) -> list[Record]:
    """Each round is saved as it ends, so that a run that is cut short keeps what it measured."""
    records: list[Record] = []
    with contextlib.ExitStack() as stack:
        saved = None
        for record in itertools.chain.from_iterable(rounds):
            if path:  # Opened only now, so that a bad option costs no earlier file.
                saved = saved or CsvRows(
                    stack.enter_context(path.open("w", encoding="utf-8", newline=""))
                )
                saved.write(record)
            if record["check"] in ("wrong", "failed"):
                note("{strategy}, {dtype} {a_shape} @ {b_shape}: {check}: {note}".format(**record))
            records.append(record)
    return records


def read(path: Path) -> list[Record]:
    with (
        contextlib.suppress(ValueError, csv.Error),
        path.open(encoding="utf-8-sig", newline="") as file,
    ):
        rows = csv.DictReader(file)
        records = [{column: row.get(column) or "" for column in _COLUMNS} for row in rows]
        numbers = [float(r[c]) for r in records for c in (*_TIMES, "floor_share") if r[c]]
        if (
            records
            and set(_COLUMNS) <= set(rows.fieldnames or ())
            and all(0 < x < math.inf for x in numbers)
        ):
            return records
    raise ValueError(f"{path}: this is not what `matmill compare --csv FILE` writes")


def conclude(records: list[Record], plot: Path | None) -> None:
    if all(record["check"] == "refuses" for record in records):
        raise ValueError("strategy '{strategy}' cannot run this: {note}".format(**records[0]))
    (_show_map if records[0]["swept"] == "map" else show_table)(records)
    if plot and any(record["check"] == "ok" for record in records):
        from matmill.bench.compare.charts import draw

        draw(records, plot)
    elif plot:
        note(f"{plot} was not drawn: no result is right")
    exit_for([record["check"] for record in records])


def show_table(records: Sequence[Record]) -> None:
    if not sys.stdout.isatty():
        print_table(_COLUMNS, [[record[column] for column in _COLUMNS] for record in records])
        return
    for _, group in itertools.groupby(records, lambda record: record["value"]):
        runs = list(group)
        note("\n{dtype} {a_shape} @ {b_shape} on {device}".format(**runs[0]))
        rows = [_readable(record) for record in runs]
        titles = [title for title in rows[0] if any(row[title] for row in rows)]
        print_table(titles, [[row[title] for title in titles] for row in rows])
        for record in runs:
            if record["note"]:
                note("{strategy}: {note}".format(**record))


def _readable(record: Record) -> Record:
    def time(*columns: str) -> str:
        if not (record["kernel_us"] and all(record[column] for column in columns)):
            return ""
        return format_seconds(sum(float(record[column]) for column in columns) / 1e6)

    share = record["floor_share"]
    return {
        "strategy": record["strategy"] + (" (automatic)" if record["auto"] else ""),
        "check": record["check"],
        "kernel": time("kernel_us"),
        "floor's share": f"{float(share):.1%}" if share else "",
        "transfers": time("upload_us", "download_us"),
        "cpu": time("cpu_us"),
    }


def _show_map(records: Sequence[Record]) -> None:
    cells = cells_of(records)
    if sys.stdout.isatty():
        for dtype, group in itertools.groupby(cells, lambda cell: cell.dtype):
            note(f"\n{dtype} on {records[0]['device']}: the winner, and automatic over best")
            _show_grid(list(group))
    else:
        rows = [[x if isinstance(x, str) else format_number(x) for x in cell] for cell in cells]
        print_table(Cell._fields, rows)
    close = sum((cell.auto_over_best or math.inf) <= CLOSE_ENOUGH for cell in cells)
    note(f"the automatic choice is within 10% of the best in {close} of {len(cells)} cells")


def _show_grid(cells: Sequence[Cell]) -> None:
    texts = {(c.side, c.batch): f"{c.winner}\n{c.auto_over_best or math.nan:.2f}" for c in cells}
    sides, batches = (sorted(set(axis)) for axis in zip(*texts, strict=True))
    rows = [[str(side), *(texts.get((side, batch), "") for batch in batches)] for side in sides]
    print_table(["side", *(f"×{batch:,}" for batch in batches)], rows)


def show_matrices(contest: Contest) -> None:
    """The first result beside its operands, and then any that differs from it."""
    a, b = contest.case.a, contest.case.b
    if max(a.size, b.size, math.prod(contest.case.shape)) > MOST_SHOWN:
        note(f"--show prints arrays of up to {MOST_SHOWN:,} elements")
        return
    shown: set[bytes] = set()
    for run in contest.runs:
        if run.product is not None and run.product.tobytes() not in shown:
            parts = (run.product,) if shown else (a, "@", b, "=", run.product)
            note(f"{format_strategy(run.strategy)}:\n{side_by_side(*parts)}\n")
            shown.add(run.product.tobytes())
