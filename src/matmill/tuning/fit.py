"""How well rates predict recorded timings, and the rates that predict them best."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from matmill import planner
from matmill.kernels.spec import sizes_of, spec_of
from matmill.kernels.tuned import call_seconds, host_seconds
from matmill.runtime.rates import Rates
from matmill.tuning.cases import Timings, name_of

_NAMES = [field.name for field in dataclasses.fields(Rates)]
FITTED = _NAMES[_NAMES.index("host_call") :]
_ROUNDS = 6
_OUTLIER = 0.15  # Past this error, in logarithms, a timing pulls no harder.
_DAMPING = 0.05
_NUDGE = 1.1


def errors(timings: Timings, rates: Rates, strategy: str | None = None) -> NDArray[np.float64]:
    """The logarithm of each estimate over its timing, for one strategy, "host", or all."""
    gpu = dataclasses.replace(timings.gpu, fitted=rates)
    ratios = [
        host_seconds(rates, *x[:2]) / x[2] for x in timings.host if strategy in (None, "host")
    ]
    for case, times in timings.device.items() if strategy != "host" else ():
        is_timed = strategy is None or any(name.startswith(strategy) for name in times)
        found = case.candidates(gpu, strategy) if is_timed else {}
        ratios += [
            found[name].device_seconds / time for name, time in times.items() if name in found
        ]
    return np.log(ratios)


def regrets(timings: Timings, rates: Rates) -> Iterator[float | None]:
    """A call's time by the planner's choice, over that by the best; None if it was not timed."""
    gpu = dataclasses.replace(timings.gpu, fitted=rates)
    for case, times in timings.device.items():
        p = case.problem()
        choice = planner.pick(spec_of(p, gpu), sizes_of(p), None)
        assert choice
        calls = {}
        for name, candidate in case.candidates(gpu).items():
            if name in times:
                program = candidate.bind(p)
                host = host_seconds(rates, len(program.launches), bool(program.gemm))
                calls[name] = call_seconds(host, times[name])
        yield calls[name_of(choice)] / min(calls.values()) if name_of(choice) in calls else None


def strategies_of(timings: Timings) -> list[str]:
    return ["host", *sorted({x.split()[0] for times in timings.device.values() for x in times})]


def misfit(logarithms: NDArray[np.float64]) -> float:
    """Huber's loss, which `fit` makes least."""
    near = np.minimum(abs(logarithms), _OUTLIER)
    return float(np.sum(near * (abs(logarithms) - near / 2)))


def users_of(rate: str, timings: Timings) -> list[str]:
    """The strategy that a rate is named for, or else all of them."""
    owner, everyone = rate.partition("_")[0], strategies_of(timings)
    return [owner] if owner in everyone else everyone


def scaled(rates: Rates, factors: dict[str, float]) -> Rates:
    changed: Any = {name: float(f"{getattr(rates, name) * x:.3g}") for name, x in factors.items()}
    return dataclasses.replace(rates, **changed)


def fit(timings: Timings, rates: Rates) -> Rates:
    """Damped Gauss-Newton steps on the rates' logarithms, with Huber's weights."""

    def slopes(name: str) -> NDArray[np.float64]:
        nudged, users = scaled(rates, {name: _NUDGE}), users_of(name, timings)
        changes = [
            errors(timings, nudged, x) - old if x in users else 0 * old for x, old in now.items()
        ]
        return np.concatenate(changes) / math.log(_NUDGE)

    for _ in range(_ROUNDS):
        now = {group: errors(timings, rates, group) for group in strategies_of(timings)}
        jacobian, error = np.array(list(map(slopes, FITTED))).T, np.concatenate(list(now.values()))
        weighted = jacobian.T * np.minimum(1, _OUTLIER / np.maximum(abs(error), 1e-9))
        curvature = weighted @ jacobian + _DAMPING * np.eye(len(FITTED))
        step = np.clip(np.linalg.solve(curvature, -weighted @ error), -0.5, 0.5)
        rates = scaled(rates, dict(zip(FITTED, np.exp(step), strict=True)))
    return rates
