"""python -m matmill.tuning record FILE, on a GPU; then fit FILE, anywhere. `row` does both."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np
import typer

from matmill.runtime.rates import H100, Rates
from matmill.tuning import fit as fitting
from matmill.tuning.cases import Timings, draw_cases

app = typer.Typer(add_completion=False)


@app.command()
def record(file: Path, cases: int = 400, seed: int = 0) -> None:
    """Time the candidates for seeded products and for FILE's, and add them to FILE."""
    from matmill.tuning import record as recording

    earlier = Timings.load(file).device if file.exists() else {}
    recording.record([*draw_cases(cases, seed), *earlier], earlier).save(file)


@app.command()
def fit(file: Path) -> None:
    """Print the rates that fit FILE best, as rows for rates.py, and how well they do."""
    timings = Timings.load(file)
    rates = fitting.fit(timings, timings.gpu.rates)
    for name in fitting.FITTED:
        print(f"{name}: float = {getattr(rates, name):.3g}")
    _report(timings, rates)


@app.command()
def row(cases: int = 200, seed: int = 0) -> None:
    """Time this GPU for a few minutes, and print its row for rates.py. It sends nothing."""
    from matmill.tuning import record as recording

    timings = recording.record(draw_cases(cases, seed), {})
    gpu, rates = timings.gpu, fitting.fit(timings, timings.gpu.rates)
    changed = ", ".join(f"{name}={x!r}" for name, x in vars(rates).items() if x != vars(H100)[name])
    print(f"({gpu.capability}, {re.escape(gpu.model)!r}, replace(H100, {changed})),")
    _report(timings, rates)


def _report(timings: Timings, rates: Rates) -> None:
    for name in fitting.strategies_of(timings):
        errors = np.expm1(abs(fitting.errors(timings, rates, name)))
        print(f"# {name}: {len(errors)} timings, half of them within {np.median(errors):.0%}")
    regrets = [x for x in fitting.regrets(timings, rates) if x]
    print(f"# choices take {np.mean(regrets):.3f} times the best, and {max(regrets):.2f} at worst")


if __name__ == "__main__":
    app()
