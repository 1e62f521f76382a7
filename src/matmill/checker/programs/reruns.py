"""Runs a program's launch again on other values, once it is right on plain random ones."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from matmill.checker.claims.attempts import Attempt
from matmill.checker.claims.branches import errors_in, errors_on_zeros, told
from matmill.checker.faults import run_and_judge
from matmill.checker.launches import Launch, Run, Runner, cloned
from matmill.checker.products.model import ALPHA, BETA, A, B, C, best_fit
from matmill.checker.products.modes import ZEROS, Mode, put_zeros, scalings
from matmill.checker.products.pointers import fill, values_in
from matmill.checker.products.verdicts import Result
from matmill.checker.programs.recognition import Recognised
from matmill.checker.report import Finding
from matmill.checker.settings import Size
from matmill.runtime.emulator.abi import Flag
from matmill.runtime.emulator.machine import Buffer

_BRIEF_SECONDS, _HARD_SECONDS = 0.2, 1


def has_partial_sums(run: Run) -> bool:
    """The blocks that a sample leaves out may have had terms to add."""
    return run.is_sampled and bool(run.launch.kernel.translation.opcodes & {"atom", "red"})


@dataclass
class Reruns:
    """`run` is the program's own, and `before` the memory that it started from."""

    runner: Runner
    found: Recognised
    run: Run
    before: list[Buffer]

    def findings(self) -> list[Finding]:
        # A fault in a branch would show on other values too, and be blamed on a narrow type.
        return self._in_branches() or self._on_hard_values() or self._on_its_own_values()

    def _in_branches(self) -> list[Finding]:
        result, scalars = self.found.result, self.found.scalars.values()
        (plain,), size = result.runs, result.product.size
        if plain.has_faults:
            return []
        modes = scalings(ALPHA in scalars, BETA in scalars)
        errors = [x for mode in modes for x in errors_in(self._attempt, size, mode)]
        errors += errors_on_zeros(self._attempt, size)
        is_whole = plain.is_sampled or result.done().all()  # Or another launch may do the rest.
        return [x for x in errors if is_whole or x.kind != "never-written"]

    def _attempt(self, size: Size, mode: Mode, is_brief: bool = False) -> Attempt:
        patience = _BRIEF_SECONDS if is_brief else self.runner.patience
        return self._launched(self._scaled(mode), mode, patience)

    def _scaled(self, mode: Mode) -> Launch:
        alpha, beta = mode.scalars
        scalars = self.found.scalars.items()
        return self.run.launch.given({x: alpha if y == ALPHA else beta for x, y in scalars})

    def _launched(self, launch: Launch, mode: Mode, patience: float) -> Attempt:
        product, pointers = self.found.product_in(launch), self.found.result.pointers
        filled = cloned(self.before)
        fill(pointers, filled, product.size.k, mode is Mode.HARD)
        put_zeros(product, pointers[A].elements(filled), pointers[B].elements(filled), mode)
        if mode in ZEROS and not product.beta and self._has_cleared_c():
            pointers[C].elements(filled)[:] = 0
        runner = replace(self.runner, patience=patience)
        run, faults = run_and_judge(runner, launch, cloned(filled), filled)
        values = values_in(pointers, filled, run.buffers)
        is_refused = has_partial_sums(run) or any(x.kind == "assertion" for x in faults)
        result, (_, share) = Result(product, values, [run], pointers), best_fit([product], values)
        return Attempt(result, share, faults, is_refused=is_refused)

    def _has_cleared_c(self) -> bool:
        """Its kernel may then leave out the results that are zero."""
        product, c = self.found.result.product, self.found.result.pointers[C]
        is_clear = c.has(Flag.INITIALISED, self.before) & (c.elements(self.before) == 0)
        return bool(product.view(C, is_clear).all())

    def _on_hard_values(self) -> list[Finding]:
        hard = self._launched(self._scaled(Mode.HARD), Mode.HARD, _HARD_SECONDS)
        lost = not hard.is_refused and hard.result.lost_precision()
        return [lost] if lost else []

    def _on_its_own_values(self) -> list[Finding]:
        found, run, before = self.found, self.run, self.before
        if len(found.fields) > 3 or run.outcome.faults or run.is_sampled:
            return []
        product, pointers = found.product_in(run.launch), found.pointers_in(run.launch)
        values, read = (
            values_in(pointers, before, run.buffers),
            pointers[: 3 if product.beta else 2],
        )
        is_set = all(x.has(Flag.INITIALISED, before).all() for x in read)
        is_usable = is_set and np.isfinite(values.a).all() and np.isfinite(values.b).all()
        lost = is_usable and Result(product, values, [run], pointers).lost_precision()
        if lost and found.scalars:
            # No type is too narrow for small whole numbers: if they fail, alpha or beta is why.
            small = self._launched(run.launch, Mode.PLAIN, self.runner.patience)
            if small.result.lost_precision():
                words = " and ".join(f"{x.name} = {run.launch.value(x):g}" for x in found.scalars)
                return told(small.errors(), product.size, f"with {words}")
        return [lost] if lost else []
