"""The whole check of one kernel, or of one host function."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from matmill.checker.claims.attempts import Callee, attempt
from matmill.checker.claims.conventions import PITCHES, STRIDES, conventions
from matmill.checker.claims.kernels import BareKernel
from matmill.checker.claims.probing import Guess, probe
from matmill.checker.claims.sweep import Sweep
from matmill.checker.log import Log, note
from matmill.checker.products.model import C
from matmill.checker.products.modes import Mode, scalings
from matmill.checker.settings import Settings


def check_claim(
    callee: Callee, constants: Mapping[str, int], settings: Settings, log: Log
) -> Guess | None:
    """Returns what it was taken for, if it is right."""
    errors = log.errors
    guess = probe(callee, conventions(callee.signature, constants, settings), settings, constants)
    callee, convention, first = guess
    result, product = first.result, first.result.product
    for size in settings.sizes:
        if convention.allowed(size) != size:
            why = str(convention) or "it has no batch"
            raise ValueError(f"{callee.signature.name} cannot take the size {size}, since {why}")
    described = f"{callee.signature.name}: taken for {product}"
    described += f", with {convention}" * bool(str(convention))
    is_guessed = isinstance(callee, BareKernel) and not (settings.block and settings.grid)
    if is_guessed:
        described += f"; launched as {callee}" + ", which is a guess" * (not first.passes)
    log.checked(described)

    sizes_agree = len(set(product.size[:3])) > 1 and convention.follows_names
    if first.passes and not settings.layout and (doubt := result.doubtful_layout(sizes_agree)):
        log.add(doubt)
    attempter = functools.partial(attempt, callee, convention, product)
    modes = [Mode.GAPS] * any(map(convention.gives, PITCHES + STRIDES))
    modes += scalings(convention.gives("alpha"), convention.gives("beta"))
    sweep = Sweep(log, attempter, convention.allowed, modes, is_guessed, {product.size: first})
    right = sweep.run(product.size, settings.sizes)
    if right and product.beta == 1:
        message = f"it adds to {product.names[C]}, which its caller must clear first"
        log.add(note("accumulates", result.line_of(C), message))
    for which in (x for x, is_shared in enumerate(product.shared) if is_shared and right):
        message = f"every product uses the first matrix of {product.names[which]}: "
        message += "if each has its own, an offset is missing"
        log.add(note("shared-operand", result.line_of(which), message))
    return guess if log.errors == errors else None
