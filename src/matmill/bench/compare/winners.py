"""The map of the fastest strategy, over the number of matrices and their side."""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from matmill.bench.compare.arenas import Arena
from matmill.bench.compare.cases import Case, random_values
from matmill.bench.compare.contest import Contest
from matmill.dtypes import DType
from matmill.runtime.program import Kernel
from matmill.strategies import Strategy

BATCHES = tuple(10**power for power in range(7))
SIDES = tuple(2**power for power in range(1, 12))
MOST_BYTES = 1 << 30  # Of both operands and the result.
CLOSE_ENOUGH = 1.1


def contests(
    dtypes: Sequence[DType], strategies: Sequence[Strategy], arena: Arena, limit: float
) -> Iterator[Contest]:
    """Each cell, once it has been held. All are planned first, so that kernels compile together."""
    waiting: deque[Contest] = deque()

    def plan_all() -> Iterator[Kernel]:
        for case in itertools.chain.from_iterable(map(_cases, dtypes)):
            waiting.append(contest := Contest(case, strategies, arena, limit))
            contest.enter(contest.automatic)
            yield from contest.kernels()

    kernels = plan_all()
    arena.compile_ahead(kernels)
    deque(kernels, 0)  # An arena with nothing to compile has not asked for any.
    slow: defaultdict[tuple[DType, Strategy], list[_Measured]] = defaultdict(list)
    while waiting:
        contest = waiting.popleft()
        dtype, (batch, side, _) = contest.case.dtype, contest.case.shape
        for run in contest.runs:
            for smaller in slow[dtype, run.strategy]:
                if run.estimate and smaller.batch <= batch and smaller.side <= side:
                    growth = max(1, run.estimate / smaller.estimate)
                    contest.skip_if_slow(run, smaller.seconds * growth)
        contest.hold(in_full=False)
        for run in contest.runs:
            if run.seconds and run.estimate and run.seconds > limit / 20:
                slow[dtype, run.strategy].append(_Measured(batch, side, run.seconds, run.estimate))
        yield contest


class _Measured(NamedTuple):
    """A time that is long enough to correct the estimates for larger cells by."""

    batch: int
    side: int
    seconds: float
    estimate: float


def _cases(dtype: DType) -> Iterator[Case]:
    most = MOST_BYTES // 3 // dtype.itemsize
    cells = [(batch, side, side) for batch in BATCHES for side in SIDES if batch * side**2 <= most]
    largest = max(batch * side**2 for batch, side, _ in cells)
    pools = [random_values(largest, dtype, seed) for seed in range(2)]
    for batch, side, _ in cells:
        a, b = (pool[: batch * side**2].reshape(batch, side, side) for pool in pools)
        yield Case(a, b, dtype, is_full_range=True)


class Cell(NamedTuple):
    dtype: str
    batch: int
    side: int
    winner: str
    winner_us: float
    auto: str
    auto_over_best: float | None  # None where the automatic choice gave no right result.


def cells_of(records: Sequence[Mapping[str, str]]) -> list[Cell]:
    """From rows of CSV. Only a right result can win."""
    cells = []
    for (dtype, shape), group in itertools.groupby(records, lambda r: (r["dtype"], r["a_shape"])):
        runs = list(group)
        times = {r["strategy"]: float(r["kernel_us"]) for r in runs if r["check"] == "ok"}
        if times:
            winner = min(times, key=times.__getitem__)
            auto = next((r["strategy"] for r in runs if r["auto"] == "yes"), "")
            ratio = times[auto] / times[winner] if auto in times else None
            batch, side, _ = map(int, shape.split("x"))
            cells.append(Cell(dtype, batch, side, winner, times[winner], auto, ratio))
    return cells
