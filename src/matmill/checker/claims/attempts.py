"""One call at one size, on operands of our making, and what is wrong with it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from matmill.checker.building.debug_info import Field, Signature
from matmill.checker.claims.conventions import PITCHES, STRIDES, Convention
from matmill.checker.faults import STRAY
from matmill.checker.launches import Launch, Run, Runner, cloned, packed
from matmill.checker.log import finding
from matmill.checker.products.coverage import Footprint, footprint_of, never_written
from matmill.checker.products.model import (
    ROW_MAJOR,
    SHARINGS,
    A,
    Array,
    B,
    C,
    Product,
    best_fit,
    likely_betas,
)
from matmill.checker.products.modes import Mode, put_zeros
from matmill.checker.products.pointers import Pointer, fill, values_in
from matmill.checker.products.verdicts import Result
from matmill.checker.report import Finding
from matmill.checker.settings import Size, evaluate_one, within_limit
from matmill.runtime.emulator.abi import Flag
from matmill.runtime.emulator.machine import Buffer

_BRIEF_SECONDS = 0.04
_GAPS = 16, 32, 48  # Unequal, so that no operand's leading dimension serves for another's.


@dataclass
class Attempt:
    result: Result
    share: float  # Of the written results that are right.
    faults: list[Finding] = field(default_factory=list)  # Those that do not depend on values.
    footprint: Footprint | None = None
    is_refused: bool = False  # The code itself has said that it does not take this size.

    @functools.cached_property
    def wrong(self) -> Array:
        return self.result.wrong()

    @property
    def written(self) -> Array:
        return self.result.product.view(C, self.result.values.written)

    @functools.cached_property
    def done(self) -> Array:
        return self.result.done()

    @property
    def is_whole(self) -> bool:
        return bool(self.done.all()) or any(x.is_sampled for x in self.result.runs)

    @property
    def passes(self) -> bool:
        is_clean = not any(x.is_error for x in self.faults)
        return is_clean and self.share == 1 and self.is_whole and not self.wrong.any()

    @property
    def score(self) -> tuple[float, ...]:
        """Of a guess at the roles or the launch. Only clear differences count."""
        errors = {x.kind for x in self.faults if x.is_error}
        return self.passes, round(2 * self.share * self.written.mean()), -len(errors), self.is_whole

    @functools.cached_property
    def mistake(self) -> Finding | None:
        return self.result.named_mistake(self.wrong) if self.wrong.any() else None

    def errors(self) -> Iterator[Finding]:
        """The root cause first."""
        result, faults = self.result, [x for x in self.faults if x.is_error]
        has_ended = all(x.outcome.has_ended for x in result.runs)
        if self.mistake and self.mistake.kind in ("wrong-stride", "transposed"):
            yield self.mistake
            return
        has_strayed = any(x.kind in STRAY for x in faults)
        if not self.is_whole and has_ended and not has_strayed and (result.runs or not faults):
            launch = result.runs[0].launch if len(result.runs) == 1 else None
            store = result.line_of(C)
            yield never_written(result.product, self.written, launch, self.footprint, store)
        yield from faults
        if self.mistake and has_ended:
            yield self.mistake
        elif self.wrong.any() and not faults:
            yield result.wrong_product(self.wrong)


class Callee(Protocol):
    """A kernel, or a host function that launches some."""

    signature: Signature
    runner: Runner

    def buffer(self, name: str, size: int) -> Buffer: ...

    def call(self, arguments: Sequence[bytes], buffers: list[Buffer], size: Size) -> Called: ...

    def launches(
        self, arguments: Sequence[bytes], buffers: list[Buffer], size: Size
    ) -> list[Launch]:
        """Those that a call would make."""


@dataclass
class Called:
    runs: list[Run] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    is_refused: bool = False


def longest_block(size: Size) -> int:
    """The pauses after which one block, were it to do the whole product, must have hung."""
    return 20 + size.multiplications // 50_000


@dataclass
class Operands:
    """Random values in a callee's buffers, with the arguments that describe them."""

    product: Product
    buffers: list[Buffer]
    pointers: list[Pointer]
    arguments: tuple[bytes, ...]


def _spaced(product: Product, convention: Convention, gaps: tuple[int, int, int]) -> Product:
    """With those of its leading dimensions and strides that the parameters give."""
    a, b, c = ((product.pitch(x) + gaps[x]) * convention.gives(PITCHES[x]) for x in (A, B, C))
    rows = replace(product, pitches=(a, b, c))
    a, b, c = ((rows.matrix_stride(x) + gaps[x]) * convention.gives(STRIDES[x]) for x in (A, B, C))
    return replace(rows, strides=(a, b, c))


def make_operands(
    callee: Callee, convention: Convention, size: Size, mode: Mode = Mode.PLAIN
) -> Operands:
    within_limit(size)  # It may come from a macro.
    a, b, c = (x.dtype for x in convention.operands)
    assert a is not None and b is not None and c is not None  # noqa: PT018
    first, second, third = (x.name for x in convention.operands)
    product = Product(size, (first, second, third), (a, b, c), convention.layout or ROW_MAJOR)
    product = _spaced(product, convention, _GAPS if mode is Mode.GAPS else (0, 0, 0))
    alpha, beta = mode.scalars
    product = replace(product, alpha=alpha if convention.gives("alpha") else 1)
    product = replace(product, beta=beta if convention.gives("beta") else 0)
    names = size.names | {"alpha": alpha, "beta": beta}
    for which in (A, B, C):
        names[PITCHES[which]] = product.pitch(which)
        names[STRIDES[which]] = product.matrix_stride(which)
    values: dict[Field, float] = {x: evaluate_one(text, names) for x, text in convention.numbers}
    buffers, pointers = [], []
    others = [x for x in callee.signature.fields if x.is_pointer and x not in convention.operands]
    for which, each in enumerate([*convention.operands, *others]):
        if each.dtype is not None:
            count = product.span(which) if which <= C else max(product.span(C), size.m, size.n)
            buffers.append(callee.buffer(each.name, count * each.dtype.itemsize))
            pointers.append(Pointer(buffers[-1].address, each.dtype, count))
            values[each] = buffers[-1].address
    fill(pointers, buffers, size.k, mode is Mode.HARD)
    arguments = packed(map(bytes, callee.signature.parameter_sizes), values)
    return Operands(product, buffers, pointers, arguments)


def readings(
    product: Product, convention: Convention, has_others: bool, reads_c: bool = False
) -> Iterator[Product]:
    """What the results alone can tell apart."""
    betas = likely_betas(product.beta if convention.gives("beta") else None, has_others, reads_c)
    can_share = product.size.batch > 1 and not any(map(convention.gives, STRIDES))
    layouts = [product] if convention.layout else product.relaid()
    for laid, beta, shared in itertools.product(layouts, betas, SHARINGS[: 3 if can_share else 1]):
        yield replace(laid, beta=beta, shared=shared)


def attempt(
    callee: Callee,
    convention: Convention,
    known: Product | None,
    size: Size,
    mode: Mode = Mode.PLAIN,
    is_brief: bool = False,
) -> Attempt:
    """`known` is the reading that earlier attempts have settled on."""
    operands = make_operands(callee, convention, size, mode)
    product, buffers, pointers = operands.product, operands.buffers, operands.pointers
    if known:
        beta = min(known.beta, mode.scalars[1])  # Its beta may scale another input than C.
        product = replace(product, layout=known.layout, shared=known.shared, beta=beta)
        put_zeros(product, pointers[A].elements(buffers), pointers[B].elements(buffers), mode)
    before = cloned(buffers)
    callee.runner.patience = _BRIEF_SECONDS if is_brief else Runner.patience
    called = callee.call(operands.arguments, buffers, size)
    values = values_in(pointers, before, buffers)
    after = values.after.copy()
    # A host function's own stores leave no flags.
    values = values._replace(after=after, written=values.written | (after != values.before))
    reads_c = bool(pointers[C].has(Flag.READ, buffers).any())
    options = [product] if known else readings(product, convention, len(pointers) > 3, reads_c)
    best, share = best_fit(options, values)
    result, faults = Result(best or product, values, called.runs, pointers), called.findings
    for which in (A, B):
        if (pointers[which].elements(buffers) != values[which]).any():
            message = f"it changes its operand {product.names[which]}"
            faults.append(finding("changed-input", result.line_of(which), message))
    footprint, ours = None, {x.address for x in before}
    if len(called.runs) == 1:
        (run,) = called.runs
        if all(x.address in ours or not x.flags.any() for x in run.buffers):
            footprint = footprint_of(callee.runner, run, before, result.product, pointers[C])
    return Attempt(result, share, faults, footprint, called.is_refused)


#: Makes an attempt at a size, perhaps in a `Mode`, and perhaps `is_brief`.
Attempter = Callable[..., Attempt]
