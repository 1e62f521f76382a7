"""Finds the product in a program's launch, by running it again on random values."""

from __future__ import annotations

import contextlib
import itertools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from matmill.checker.building.debug_info import Field
from matmill.checker.claims.conventions import PITCHES, conventions, operands_of
from matmill.checker.launches import Launch, Run, Runner, cloned, holding
from matmill.checker.products.model import (
    ALPHA,
    BETA,
    A,
    B,
    C,
    Product,
    Values,
    best_fit,
    random_values,
)
from matmill.checker.products.verdicts import Pointer, Result
from matmill.checker.report import Finding, ObstacleError
from matmill.checker.settings import Settings, Size
from matmill.runtime.emulator.abi import Flag
from matmill.runtime.emulator.machine import Buffer

_SAYS_PRODUCT = re.compile(r"mat(rix)?_?(mul|prod|vec)|gem[mv]|mul\w*mat|^mm", re.IGNORECASE)
_NOT_OF_PRODUCTS = {"ex2", "lg2", "tanh", "sqrt", "rsqrt", "sin", "cos", "rcp"}
_MOST_READINGS, _MOST_NUMBERS = 24, 8


@dataclass
class Recognised:
    fields: tuple[Field, ...]  # A, B, C, and any other inputs.
    scalars: dict[Field, float]  # What the launch was run again with.
    result: Result
    wrong: Finding | None

    def pointers_in(self, launch: Launch) -> list[Pointer]:
        """Of a launch like the one that it was found in."""
        return [
            Pointer(int(launch.value(x)), y.dtype, self.result.product.span(i))
            for i, (x, y) in enumerate(zip(self.fields[:3], self.result.pointers, strict=False))
        ]

    def product_in(self, launch: Launch) -> Product:
        product, own = (
            self.result.product,
            {value: launch.value(x) for x, value in self.scalars.items()},
        )
        return replace(
            product,
            alpha=own.get(product.alpha, product.alpha),
            beta=own.get(product.beta, product.beta),
        )


def _pointers(run: Run) -> dict[Field, Pointer]:
    """Each reaches to the end of its buffer, or to the next that points into it."""
    found, addresses = {}, run.launch.pointers
    for x, address in addresses.items():
        if x.dtype is not None and (buffer := holding(run.buffers, address)) and buffer.size:
            end = min(y for y in (*addresses.values(), buffer.address + buffer.size) if y > address)
            found[x] = Pointer(address, x.dtype, (end - address) // x.dtype.itemsize)
    return found


def run_again(
    runner: Runner,
    launch: Launch,
    before: list[Buffer],
    pointers: list[Pointer],
    k: int,
    is_hard: bool,
) -> tuple[Run, Values]:
    """Inputs past the first two, such as a bias, are zeros."""
    buffers, dtypes = cloned(before), tuple(x.dtype for x in pointers)
    for which, x in reversed(list(enumerate(pointers))):
        is_random = which < C or (which == C and not is_hard)
        x.elements(buffers)[:] = (
            random_values(x.length, dtypes, which, k, is_hard, 0) if is_random else 0
        )
        x.flags(buffers)[:] = Flag.INITIALISED
    a, b, old = (x.elements(buffers).copy() for x in pointers[:3])
    run = runner.run(launch, buffers)
    return run, Values(
        a, b, old, pointers[C].elements(buffers), pointers[C].has(Flag.WRITTEN, buffers)
    )


def _by_parameters(
    launch: Launch, plain: Product, fields: tuple[Field, ...], constants: Mapping[str, int]
) -> Iterator[Product]:
    stated = Settings(roles=tuple((x.name, role) for x, role in zip(fields, "ABC", strict=False)))
    with contextlib.suppress(ObstacleError):
        for convention in conventions(launch.kernel.signature, constants, stated)[:_MOST_READINGS]:
            values = {role: int(launch.value(x)) for x, role in convention.numbers}
            m, k, n = (values.get(x, 0) for x in "MKN")
            size = convention.allowed(Size(m, k, n, values.get("batch", 1)))
            for units in (
                (1, 1, 1),
                [x.itemsize for x in plain.dtypes],
            ):  # A pitch may be in bytes.
                a, b, c = (
                    values.get(name, 0) // unit for name, unit in zip(PITCHES, units, strict=True)
                )
                yield replace(
                    plain, size=size, pitches=(a, b, c), layout=convention.layout or plain.layout
                )


def _by_counts(plain: Product, numbers: set[int], counts: list[int]) -> Iterator[Product]:
    a, b, c = counts
    sides = numbers | {math.isqrt(a), math.isqrt(b), math.isqrt(a * b // max(c, 1))}
    sizes = [Size(a // k, k, b // k) for k in sides if k]
    for m, k, n in [*itertools.product([*numbers, 1], repeat=3), *((x, x, x) for x in sides if x)]:
        sizes += [Size(m, k, n), Size(m, k, n, c // (m * n))]
    for size in sizes:
        for shared in [(False, False), (False, True), (True, False)][: 3 if size.batch > 1 else 1]:
            yield replace(plain, size=size, shared=shared)


def _readings(
    run: Run, fields: tuple[Field, ...], pointers: list[Pointer], constants: Mapping[str, int]
) -> list[tuple[bool, Product]]:
    """The likeliest first, each after whether it accounts for all three arrays."""
    launch, counts = run.launch, [x.length for x in pointers[:3]]
    touched = [np.flatnonzero(x.has(Flag.READ | Flag.WRITTEN, run.buffers)) for x in pointers[:3]]
    extents = [int(x[-1]) + 1 if len(x) else 0 for x in touched]
    integers = (
        x
        for x in launch.kernel.signature.fields
        if not x.is_pointer and x.dtype is not None and x.dtype.kind in "iu"
    )
    given = [int(launch.value(x)) for x in integers]
    numbers = set(
        [x for x in dict.fromkeys([*given, *constants.values()]) if x > 1][:_MOST_NUMBERS]
    )
    a, b, c = fields[:3]
    plain = Product(
        Size(1, 1, 1),
        (a.name, b.name, c.name),
        (pointers[A].dtype, pointers[B].dtype, pointers[C].dtype),
    )
    named = list(_by_parameters(launch, plain, fields, constants))
    ranked = {}
    for product in (
        *named,
        *_by_counts(plain, numbers, counts),
        *_by_counts(plain, numbers, extents),
    ):
        if (
            min(product.size) > 0
            and product.size.k > 1
            and product not in ranked
            and product.fits(counts)
        ):
            spans = [product.span(which) for which in (A, B, C)]
            likeness = 2 * sum(map(int.__eq__, spans, counts)) + sum(
                map(int.__eq__, spans, extents)
            )
            likeness += (
                2 * (product in named[:1])
                + (product in named)
                + 2 * all(x in (*numbers, 1) for x in product.size)
            )
            ranked[product] = (
                likeness - (product.size.batch > 1) * len(set(product.size[:3])) / 4,
                spans == counts or (product in named[:1] and bool(given)),
            )
    return [(ranked[x][1], x) for x in sorted(ranked, key=lambda x: -ranked[x][0])[:_MOST_READINGS]]


def _is_plain(launch: Launch, product: Product, fields: tuple[Field, ...]) -> bool:
    """Whether nothing suggests that it is meant to be part of a product, or more than one."""
    m, k, n, batch = product.size
    explained = {*product.size, m * k, k * n, m * n, batch * m * n, *product.pitches} - {0}
    explained |= {x * product.dtypes[A].itemsize for x in product.pitches if x} | set(
        launch.threads
    )
    numbers = (
        launch.value(x)
        for x in launch.kernel.signature.fields
        if not x.is_pointer and x.dtype is not None and x.dtype.kind in "iub"
    )
    is_fused = launch.kernel.executable.translation.opcodes & _NOT_OF_PRODUCTS or len(fields) > 3
    return not is_fused and all(x in explained for x in numbers)


def recognise(
    runner: Runner, run: Run, before: list[Buffer], constants: Mapping[str, int]
) -> Recognised | None:
    launch, found = run.launch, _pointers(run)
    written = [x for x, pointer in found.items() if pointer.has(Flag.WRITTEN, run.buffers).any()]
    if len(written) != 1 or not (triples := operands_of(list(found), {written[0].name: "C"})):
        return None
    fields = (*triples[0], *(x for x in found if x not in triples[0]))
    pointers = [found[x] for x in fields]
    if not (readings := _readings(run, fields, pointers, constants)):
        return None
    floats = [
        x
        for x in launch.kernel.signature.fields
        if not x.is_pointer
        and x.dtype is not None
        and (x.dtype.kind not in "iub" or x.name in ("alpha", "beta"))
    ]
    floats.sort(key=lambda x: "beta" in x.name.lower())
    scalars: dict[Field, float] = dict(
        zip(
            floats, (BETA,) if [x.name for x in floats] == ["beta"] else (ALPHA, BETA), strict=False
        )
    )
    again, values = run_again(runner, launch.given(scalars), before, pointers, 1, is_hard=False)
    alphas = [ALPHA] if ALPHA in scalars.values() else [1]
    reads_c = pointers[C].has(Flag.READ, again.buffers).any()
    betas = (
        [BETA, *[0] * (len(fields) > 3)]
        if BETA in scalars.values()
        else [int(reads_c), int(not reads_c)]
    )
    options = (
        replace(laid, alpha=alpha, beta=beta)
        for _, product in readings
        for laid in dict.fromkeys([product, *product.relaid()])
        for alpha, beta in itertools.product(alphas, betas)
    )
    best, share = best_fit(options, values)
    if not best:
        return None
    result = Result(best, values, [again], pointers)
    if share == 1 and not result.wrong().any():
        return Recognised(fields, scalars, result, None)
    likely = [
        replace(x, alpha=alphas[0], beta=beta)
        for is_exact, x in readings[:4]
        if is_exact
        for beta in betas
    ]
    says_so = bool(_SAYS_PRODUCT.search(launch.kernel.name))
    for product in (x for x in [*[best] * (share > 0.25), *likely] if _is_plain(launch, x, fields)):
        result = Result(product, values, [again], pointers)
        mistake = result.named_mistake(result.wrong())
        if (
            mistake
            and (says_so or mistake.kind not in ("elementwise", "wrong-product"))
            and product.size.m * product.size.n > 1
        ):
            return Recognised(fields, scalars, result, mistake)
    product = best if share > 0.25 or not likely else likely[0]
    result = Result(product, values, [again], pointers)
    is_rectified = (values.after[values.written] >= 0).all() and product.dtypes[C].kind != "u"
    if (
        (share > 0.25 or (says_so and likely))
        and _is_plain(launch, product, fields)
        and not is_rectified
    ):
        return Recognised(fields, scalars, result, result.wrong_product(result.wrong()))
    return None
