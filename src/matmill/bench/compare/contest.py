"""Plans, runs, checks and times some strategies on one case."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np

from matmill.api import plan
from matmill.bench.compare.arenas import Arena
from matmill.bench.compare.cases import Case
from matmill.bench.compare.judges import SampleJudge, WholeJudge, is_within_a_schemes_bound
from matmill.bench.timing import describe
from matmill.dtypes import is_integer
from matmill.errors import format_seconds
from matmill.floors import floors
from matmill.run.job import Job
from matmill.runtime.program import Kernel
from matmill.strategies import Strategy
from matmill.verification.reference import Array


@dataclass
class Run:
    strategy: Strategy
    is_automatic: bool  # The planner's own choice.
    check: Literal["ok", "wrong", "failed", "skipped", "refuses"] = "refuses"
    note: str = ""
    estimate: float | None = None
    seconds: float | None = None
    product: Array | None = None  # Where it is small enough to show.


MOST_SHOWN = 1024  # Elements.


class Contest:
    """Making one plans it. A strategy that would take over `limit` seconds does not run."""

    def __init__(
        self, case: Case, strategies: Sequence[Strategy], arena: Arena, limit: float
    ) -> None:
        self.case, self.arena, self._limit = case, arena, limit
        self._out = np.empty(case.shape, case.dtype)
        automatic = self._plan(arena, None).choice
        self.automatic: Strategy = automatic.strategy
        self.floor = max(floors(automatic.problem, arena.facts, full_range=case.is_full_range))
        self.upload: float | None = None
        self.download: float | None = None
        self.cpu: float | None = None
        self.runs: list[Run] = []
        self._jobs: dict[Strategy, Job] = {}
        for strategy in strategies:
            self.enter(strategy)

    def enter(self, strategy: Strategy) -> None:
        if any(run.strategy == strategy for run in self.runs):
            return
        self.runs.append(run := Run(strategy, strategy == self.automatic))
        try:
            self._jobs[strategy] = job = self._plan(self.arena, strategy)
        except ValueError as error:
            _, is_refusal, reason = str(error).partition(f"strategy {strategy.name!r} ")
            if not is_refusal:
                raise
            reason = reason.removeprefix("cannot run this: ")
            run.note = reason.removesuffix("; leave strategy= out")
            return
        if self.arena.is_timed:
            run.estimate = job.choice.seconds
            self.skip_if_slow(run, run.estimate)

    def skip_if_slow(self, run: Run, seconds: float) -> None:
        """The planner's choice always runs, since the others are measured against it."""
        if seconds > self._limit and not run.is_automatic and run.strategy in self._jobs:
            del self._jobs[run.strategy]
            run.check, run.note = "skipped", f"it would take about {format_seconds(seconds)}"

    def _plan(self, arena: Arena, strategy: Strategy | None) -> Job:
        a, b, out = map(arena.stand_in, (self.case.a, self.case.b, self._out))
        dtype = self.case.dtype
        return plan(a, b, out, dtype=dtype, device=arena.device, strategy=strategy)._job

    def kernels(self) -> Iterator[Kernel]:
        for job in self._jobs.values():
            for panel in job.choice.panels:
                yield from (launch.kernel for launch in panel.program.launches)

    def hold(self, *, in_full: bool) -> None:
        """`in_full` checks whole results, and times the transfers and the CPU too."""
        case, arena = self.case, self.arena
        a, b, out = map(arena.room_for, (case.a, case.b, self._out))

        def upload() -> None:
            arena.write(a, case.a)
            arena.write(b, case.b)

        upload()
        judge = (WholeJudge if in_full else SampleJudge)(case, arena)
        for run in self.runs:
            if job := self._jobs.get(run.strategy):
                try:
                    self._run(run, partial(job.run, a, b, out, None), out, judge)
                except Exception as error:  # The others still run.
                    run.check, run.note, run.seconds = "failed", describe(error), None
        self.runs.sort(key=_rank)
        if in_full and arena.has_transfers and all(run.check != "failed" for run in self.runs):
            self.upload = arena.seconds(upload)
            self._out[...] = 0  # Or the first copy would pay for its pages.
            self.download = arena.seconds(partial(arena.read, out, 0, self._out))
            self.cpu = self._seconds_on_cpu()

    def _run(
        self, run: Run, multiply: Callable[[], Any], out: Any, judge: WholeJudge | SampleJudge
    ) -> None:
        arena = self.arena
        arena.poison(out)
        if arena.is_timed:
            run.seconds = arena.seconds(multiply)
        else:
            multiply()
        fault = judge.fault(out)
        run.check, run.note = "wrong" if fault else "ok", fault or ""
        if isinstance(judge, WholeJudge) and judge.result.size <= MOST_SHOWN:
            run.product = judge.result
        has_scheme = getattr(run.strategy, "scheme", None) not in (None, "plain")
        may_differ = has_scheme and not is_integer(self.case.dtype)
        if fault and may_differ and is_within_a_schemes_bound(self.case, arena, out):
            run.check, run.note = "ok", "within its scheme's rounding bound, but not a plain sum's"

    def _seconds_on_cpu(self) -> float | None:
        cpu = Arena("cpu")
        job = self._plan(cpu, None)
        if job.choice.seconds > self._limit:
            return None
        multiply = partial(job.run, self.case.a, self.case.b, self._out, None)
        return cpu.seconds(multiply)


def _rank(run: Run) -> tuple[int, float]:
    order = ("ok", "wrong", "failed", "skipped", "refuses")
    return order.index(run.check), run.seconds or math.inf
