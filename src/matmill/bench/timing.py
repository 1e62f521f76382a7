"""Times a call over warm bursts, with one synchronisation each: for `bench` and `compare`."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from time import perf_counter, sleep
from typing import Any, TypeAlias

from matmill.runtime.cuda import finish_compiling_ahead

_VERY_SLOW_SECONDS = 2.0  # A call this long is timed once.
_FINEST_TICK = 1e-6
FAR_BEHIND = 3  # A peer this many times slower than another is not worth timing well.


@dataclass(frozen=True)
class Pace:
    bursts: int
    burst_seconds: float
    patience: float  # After the fewest bursts, a contender that has used this many seconds stops.
    fewest_bursts: int = 2


THOROUGH = Pace(bursts=7, burst_seconds=0.015, patience=0.7)
QUICK = Pace(bursts=5, burst_seconds=0.003, patience=0.03)
BRIEF = Pace(bursts=5, burst_seconds=0.001, patience=0.01, fewest_bursts=1)

Stopwatch: TypeAlias = Callable[[Callable[[], object]], float]  # Does some work, and times it.


def by_the_wall(work: Callable[[], object]) -> float:
    start = perf_counter()
    work()
    return perf_counter() - start


class Contender:
    """`wait` returns once the result of `call` is ready. A failure ends only this contender."""

    def __init__(
        self,
        call: Callable[[], Any],
        wait: Callable[[Any], None] = lambda result: None,
        rest: float = 0,
        setting: Callable[[], AbstractContextManager[Any]] = nullcontext,
        stopwatch: Stopwatch = by_the_wall,
    ) -> None:
        self._call, self._wait, self._rest, self._stopwatch = call, wait, rest, stopwatch
        self._setting = setting
        self._samples: list[float] = []
        self._spent = 0.0
        self.quickest = math.inf
        self.failure: str | None = None

    @property
    def seconds(self) -> float:
        return statistics.median_low(self._samples)

    def take_turn(self, pace: Pace) -> None:
        try:
            with self._setting():
                if not self.failure and self.go_on(pace) and self._rest:
                    sleep(self._rest)
        except Exception as error:  # Each library has its own ways to refuse.
            self.failure = describe(error)

    def go_on(self, pace: Pace) -> bool:
        """A warm-up, or else one more burst. False if it needs no more."""
        done = len(self._samples)
        is_wanted = done < pace.fewest_bursts or (
            done < pace.bursts and self._spent < pace.patience
        )
        if self.quickest == math.inf:
            self._warm_up(pace)
        elif is_wanted and self.quickest <= _VERY_SLOW_SECONDS:
            self._samples.append(self._burst(math.ceil(pace.burst_seconds / self.quickest)))
        else:
            return False
        return True

    def _warm_up(self, pace: Pace) -> None:
        # Compiling and loading end before the call returns, so the wait is the device's own time.
        waited = by_the_wall(partial(self._wait, self._call()))
        finish_compiling_ahead()
        self.quickest = waited if waited > _VERY_SLOW_SECONDS else self._burst(1)
        if self.quickest >= pace.burst_seconds:
            self._samples.append(self.quickest)

    def _burst(self, calls: int) -> float:
        call = self._call

        def work() -> None:
            for _ in range(calls - 1):
                call()
            self._wait(call())

        elapsed = max(self._stopwatch(work), _FINEST_TICK)
        self._spent += elapsed
        self.quickest = min(self.quickest, elapsed / calls)
        return elapsed / calls


def quickest(call: Callable[[], Any], stopwatch: Stopwatch) -> float:
    """The best of a few brief bursts, and of fewer the slower the call is."""
    contender = Contender(call, stopwatch=stopwatch)
    while contender.go_on(BRIEF):
        pass
    return contender.quickest


def race(ours: Contender, peers: Sequence[Contender], pace: Pace) -> None:
    for turn in range(pace.bursts + 1):
        if turn >= 2:  # Every peer has been timed twice by now.
            best = min((peer.quickest for peer in peers if not peer.failure), default=0)
            peers = [peer for peer in peers if peer.quickest <= FAR_BEHIND * best]
        running = [ours, *peers]
        # A GPU's clock depends on what ran just before, so the order alternates.
        for contender in reversed(running) if turn % 2 else running:
            contender.take_turn(pace)


def describe(error: Exception) -> str:
    """One line of it. Keeping the exception would keep its frames' arrays."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300]}"
