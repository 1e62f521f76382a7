"""Benchmark results as they arrive: aligned on a terminal, and as CSV anywhere else."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from matmill import strategies
from matmill.bench.results import Result
from matmill.bench.trial import Scenario
from matmill.bench.workloads import Workload
from matmill.cli.output import CsvRows
from matmill.errors import format_seconds

_SCORES = ("best_peer", "speedup", "over_floor", "min_speedup", "max_over_floor", "met", "check")
_ABOUT_TARGETS = ("min_speedup", "max_over_floor", "target", "met")
_ABOUT_OTHERS = ("other_us", "other", "best_peer")


class Report:
    def __init__(self, workloads: Sequence[Workload], peers: Sequence[str]) -> None:
        self._peers = peers
        self._widths = {
            "name": max(len(workload.name) for workload in workloads),
            "strategy": max(map(len, strategies.ALL)),
            **dict.fromkeys(("matmill", *peers, "other"), 8),
            "floor": 10,
            "best_peer": 13,
            "target": 13,
        }
        has_targets = any(w.min_speedup or w.max_over_floor for w in workloads)
        has_others = any(isinstance(workload, Scenario) for workload in workloads)
        self._hidden = _ABOUT_TARGETS * (not has_targets) + _ABOUT_OTHERS * (not has_others)
        self._csv = None if sys.stdout.isatty() else CsvRows(sys.stdout)
        self._started = False

    def show(self, result: Result) -> None:
        if self._csv:
            record = result.record(self._peers)
            times = [column for column in record if column.endswith("_us")]
            columns = ["name", "strategy", *times, *_SCORES, "error_eps", "peer_error_eps"]
            self._csv.write({c: record[c] for c in columns if c not in self._hidden})
            return
        cells = {c: text for c, text in self._cells(result).items() if c not in self._hidden}
        if not self._started:
            self._print({title: title for title in cells})
            self._started = True
        self._print(cells)

    def _cells(self, result: Result) -> dict[str, str]:
        least, most = result.workload.min_speedup, result.workload.max_over_floor
        times = {"matmill": result.seconds, **result.peer_seconds, "floor": result.floor}
        times["other"] = result.other_seconds(self._peers)
        shown = {name: format_seconds(time) for name, time in times.items() if time}
        shown |= dict.fromkeys(result.refusals, "refuses")
        errors = [
            _figure(error) for error in (result.error, result.peer_error) if error is not None
        ]
        return {
            "name": result.workload.name,
            "strategy": result.strategy,
            **{name: shown.get(name, "") for name in ("matmill", *self._peers, "other", "floor")},
            "best_peer": result.best_peer or "",
            "speedup": _figure(result.speedup),
            "×floor": _figure(result.over_floor),
            "target": (f">={least:.3g}" if least else "") + (f" <={most:g}" if most else ""),
            "met": {True: "yes", False: "NO", None: ""}[result.met],
            "check": result.check,
            "eps (peer's)": "{} ({})".format(*errors) if len(errors) == 2 else "".join(errors),
        }

    def _print(self, cells: dict[str, str]) -> None:
        padded = [
            (text.ljust if title in ("name", "strategy") else text.rjust)(
                max(len(title), self._widths.get(title, 0))
            )
            for title, text in cells.items()
        ]
        print("  ".join(padded).rstrip(), flush=True)


def _figure(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.0f}" if value >= 100 else f"{value:.2f}"
