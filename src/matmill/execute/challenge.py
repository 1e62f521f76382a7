"""Where two devices are close by their estimates, which rest on fixed rates, a clock decides."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import Any

from matmill.execute.job import Job, Scalars

_JUDGED_RUNS = 5  # The latest of a trial, which has at least one more to warm up.
_LOW_ESTIMATE = 0.8  # The rival may well be this much quicker than its estimate.
_RIVAL_SECONDS = 0.2  # BLAS's threads spin for half this after a product, and slow other work.


def settle(call: Callable[[], object]) -> None:
    """Repeats a product until any trial of its devices is over."""
    for _ in range(2 * (_JUDGED_RUNS + 1)):
        call()
    end = perf_counter() + 2 * _RIVAL_SECONDS  # The trial counts only the time inside its runs.
    while perf_counter() < end:
        call()


class Challenged(Job):
    """The favourite runs first. If it is no quicker than the rival should be, that is tried too."""

    def __init__(self, favourite: Job, rival: Job, rival_seconds: float) -> None:
        self.request = favourite.request
        self._favourite, self._rival, self._to_beat = favourite, rival, rival_seconds
        self._is_settled = False
        self._turn_to(favourite)

    @property
    def current(self) -> Job:
        return self._trial[0]

    def run(self, a: Any, b: Any, out: Any, scalars: Scalars) -> Any:
        job, times = self._trial
        start = perf_counter()
        result = job.run(a, b, out, scalars)
        if not self._is_settled and times is self._trial[1]:  # Another thread may have turned.
            times.append(perf_counter() - start)
            if len(times) > _JUDGED_RUNS:
                self._judge(job, times)
        return result

    def _judge(self, job: Job, times: list[float]) -> None:
        seconds = sorted(times[-_JUDGED_RUNS:])[_JUDGED_RUNS // 2]  # The median.
        if job is self._rival:
            if sum(times[1:]) >= _RIVAL_SECONDS:
                self._is_settled = True
                self._turn_to(job if seconds < self._to_beat else self._favourite)
        elif seconds < _LOW_ESTIMATE * self._to_beat:
            self._is_settled = True
        else:
            self._to_beat = seconds
            self._turn_to(self._rival)

    def _turn_to(self, job: Job) -> None:
        self._trial: tuple[Job, list[float]] = job, []
        self.device_name, self.choice, self.parts = job.device_name, job.choice, job.parts
