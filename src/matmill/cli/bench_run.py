"""The loop of `matmill bench`: measures each workload, and reports as it goes."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable
from pathlib import Path

from rich.console import Console
from rich.progress import track

from matmill.bench.machine import Machine
from matmill.bench.measure import measure
from matmill.bench.results import Result
from matmill.bench.timing import Pace
from matmill.bench.workloads import Workload
from matmill.cli.bench_report import Report
from matmill.cli.output import CsvRows, exit_for, note
from matmill.strategies import Strategy

_MOST_LISTED = 30
_MOST_REFUSALS = 8


def run_all(
    workloads: list[Workload],
    machine: Machine,
    pace: Pace,
    strategy: Strategy | None,
    path: Path | None,
    *,
    only_behind: bool,
) -> list[Result]:
    about = machine.record()
    note("{device}, copying {copy_gb_per_s} GB/s; {library} arrays; {versions}".format(**about))
    for name, reason in machine.absent.items():
        note(f"without {name} ({reason})")
    report = Report(workloads, list(machine.peers))
    results = []
    with path.open("w", encoding="utf-8", newline="") if path else contextlib.nullcontext() as file:
        saved = CsvRows(file) if file else None
        for workload in _with_progress(workloads) if only_behind else workloads:
            result = measure(workload, machine, pace, strategy)
            results.append(result)
            if saved:
                saved.write(result.record(machine.peers) | about)
            if not only_behind:
                report.show(result)
            if result.note and not (only_behind and result.check == "refuses"):
                note(f"{workload.name}: {result.note}")
    if only_behind:
        _list_behind(results, report)
    return results


def _with_progress(workloads: list[Workload]) -> Iterable[Workload]:
    if not sys.stderr.isatty():
        return workloads
    # A thread that redraws the bar would disturb the timing.
    console = Console(stderr=True)
    return track(workloads, "Measuring", auto_refresh=False, console=console, transient=True)


def _list_behind(results: list[Result], report: Report) -> None:
    faulty = [result for result in results if result.check in ("wrong", "failed")]
    raced = [result for result in results if result.check == "ok" and result.best_peer]
    behind = sorted((r for r in raced if r.is_behind), key=lambda result: result.speedup or 0)
    for result in [*faulty, *behind[:_MOST_LISTED]]:
        report.show(result)
    note(f"{len(behind)} of {len(raced)} cases are over 5% behind the best peer")


def conclude(results: list[Result]) -> None:
    """Sums up, and exits with the worst outcome's status. A missed target is no failure."""
    refusals = (refusal for result in results for refusal in result.refusals.items())
    for peer, reason in list(dict.fromkeys(refusals))[:_MOST_REFUSALS]:
        note(f"{peer} refuses: {reason}")
    checks = [result.check for result in results if result.check != "refuses"]
    summary = f"{checks.count('ok')} of {len(checks)} results are right"
    if verdicts := [result.met for result in results if result.met is not None]:
        summary += f"; {sum(verdicts)} of {len(verdicts)} targets are met"
    if refused := len(results) - len(checks):
        summary += f"; {refused} more cannot run"
    note(summary)
    exit_for(checks)
