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
from matmill.checker.building.source import base_name
from matmill.checker.claims.conventions import PITCHES, conventions, operands_of, words_of
from matmill.checker.launches import Launch, Run, Runner, cloned, holding
from matmill.checker.log import finding
from matmill.checker.products.model import (
    ALPHA,
    BETA,
    SHARINGS,
    A,
    B,
    C,
    Product,
    best_fit,
    likely_betas,
)
from matmill.checker.products.pointers import Pointer, fill, values_in
from matmill.checker.products.verdicts import Result
from matmill.checker.report import Finding, ObstacleError
from matmill.checker.settings import Settings, Size
from matmill.runtime.emulator.abi import Flag
from matmill.runtime.emulator.machine import Buffer

_SAYS_PRODUCT = re.compile(r"mat(rix)?_?(mul|prod|vec)|gem[mv]|mul\w*mat|^mm", re.IGNORECASE)
_MULTIPLIES = {"mul", "mult", "multiply", "multiplication"}  # Perhaps only element by element.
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
        product = self.result.product
        own = {value: launch.value(x) for x, value in self.scalars.items()}
        alpha, beta = (own.get(x, x) for x in (product.alpha, product.beta))
        return replace(product, alpha=alpha, beta=beta)


def _pointers(run: Run) -> dict[Field, Pointer]:
    """Each reaches to the end of its buffer, or to the next that points into it."""
    found, addresses = {}, run.launch.pointers
    for x, address in addresses.items():
        if x.dtype is not None and (buffer := holding(run.buffers, address)) and buffer.size:
            end = min(y for y in (*addresses.values(), buffer.address + buffer.size) if y > address)
            found[x] = Pointer(address, x.dtype, (end - address) // x.dtype.itemsize)
    return found


def _by_parameters(
    launch: Launch, plain: Product, fields: tuple[Field, ...], constants: Mapping[str, int]
) -> Iterator[Product]:
    stated = Settings(roles=tuple((x.name, role) for x, role in zip(fields, "ABC", strict=False)))
    with contextlib.suppress(ObstacleError):
        for convention in conventions(launch.kernel.signature, constants, stated)[:_MOST_READINGS]:
            values = {role: int(launch.value(x)) for x, role in convention.numbers}
            m, k, n = (values.get(x, 0) for x in "MKN")
            size = convention.allowed(Size(m, k, n, values.get("batch", 1)))
            layout, pitches = convention.layout or plain.layout, [values.get(x, 0) for x in PITCHES]
            in_bytes = [x // y.itemsize for x, y in zip(pitches, plain.dtypes, strict=True)]
            for a, b, c in (pitches, in_bytes):
                yield replace(plain, size=size, pitches=(a, b, c), layout=layout)


def _by_counts(plain: Product, numbers: set[int], counts: list[int]) -> Iterator[Product]:
    a, b, c = counts
    sides = numbers | {math.isqrt(a), math.isqrt(b), math.isqrt(a * b // max(c, 1))}
    sizes = [Size(a // k, k, b // k) for k in sides if k]
    for m, k, n in [*itertools.product([*numbers, 1], repeat=3), *((x, x, x) for x in sides if x)]:
        sizes += [Size(m, k, n), Size(m, k, n, c // (m * n))]
    for size in sizes:
        for shared in SHARINGS[: 3 if size.batch > 1 else 1]:
            yield replace(plain, size=size, shared=shared)


def _readings(
    run: Run, fields: tuple[Field, ...], pointers: list[Pointer], constants: Mapping[str, int]
) -> list[tuple[bool, Product]]:
    """The likeliest first, each after whether it accounts for all three arrays."""
    launch, counts = run.launch, [x.length for x in pointers[:3]]
    touched = [np.flatnonzero(x.has(Flag.READ | Flag.WRITTEN, run.buffers)) for x in pointers[:3]]
    extents = [int(x[-1]) + 1 if len(x) else 0 for x in touched]
    given = _integers(launch)
    larger = [x for x in dict.fromkeys([*given, *constants.values()]) if x > 1]
    numbers, (a, b, c) = set(larger[:_MOST_NUMBERS]), fields[:3]
    dtypes = pointers[A].dtype, pointers[B].dtype, pointers[C].dtype
    plain = Product(Size(1, 1, 1), (a.name, b.name, c.name), dtypes)
    named = list(_by_parameters(launch, plain, fields, constants))
    guessed = *_by_counts(plain, numbers, counts), *_by_counts(plain, numbers, extents)
    ranked = []
    for x in dict.fromkeys([*named, *guessed]):
        if min(x.size) > 0 and x.size.k > 1 and x.fits(counts):
            spans, is_first = [x.span(which) for which in (A, B, C)], x in named[:1]
            likeness = 2 * sum(map(int.__eq__, spans, counts))
            likeness += sum(map(int.__eq__, spans, extents)) + 2 * is_first + (x in named)
            likeness += 2 * all(y in (*numbers, 1) for y in x.size)
            oddness = (x.size.batch > 1) * len(set(x.size[:3])) / 4
            ranked.append((oddness - likeness, spans == counts or (is_first and bool(given)), x))
    ranked.sort(key=lambda entry: entry[0])
    return [(is_exact, x) for _, is_exact, x in ranked[:_MOST_READINGS]]


def _integers(launch: Launch) -> list[int]:
    return [int(launch.value(x)) for x in launch.kernel.signature.numbers if x.is_whole]


def _is_plain(launch: Launch, product: Product, fields: tuple[Field, ...]) -> bool:
    """Whether nothing suggests that it is meant to be part of a product, or more than one."""
    m, k, n, batch = product.size
    explained = {*product.size, m * k, k * n, m * n, batch * m * n, *product.pitches} - {0}
    explained |= {x * product.dtypes[A].itemsize for x in product.pitches if x} | {*launch.threads}
    is_fused = launch.kernel.translation.opcodes & _NOT_OF_PRODUCTS or len(fields) > 3
    return not is_fused and explained.issuperset(_integers(launch))


def _scalars(launch: Launch) -> dict[Field, float]:
    """Values for what may be its alpha and its beta."""
    numbers = launch.kernel.signature.numbers
    fields = [x for x in numbers if not x.is_whole or x.name in ("alpha", "beta")]
    fields.sort(key=lambda x: "beta" in x.name.lower())
    values = (BETA,) if [x.name for x in fields] == ["beta"] else (ALPHA, BETA)
    return dict(zip(fields, values, strict=False))


def _says_it_multiplies(launch: Launch) -> bool:
    return not _MULTIPLIES.isdisjoint(words_of(base_name(launch.kernel.name)))


def _looks_like_one(result: Result) -> bool:
    """By its name, a line of its source, and traffic far below a convolution's."""
    (run,), (m, k, n, batch) = result.runs, result.product.size
    most = 4 * batch * m * (k + 1) * n * max(x.itemsize for x in result.product.dtypes)
    is_matrix = min(m, n) > 1 and run.outcome.global_bytes <= most
    return is_matrix and _says_it_multiplies(run.launch) and result.has_sum_of_products()


def idleness(run: Run) -> Finding | None:
    """For a launch that is named as a product and is given one, but has no effect."""
    launch = run.launch
    is_named = _SAYS_PRODUCT.search(launch.kernel.name) or _says_it_multiplies(launch)
    is_given = len(_pointers(run)) >= 3 and all(_integers(launch))
    has_written = any((x.flags & Flag.WRITTEN).any() for x in run.buffers)
    if not (is_named and is_given) or has_written or run.has_faults or run.is_sampled:
        return None
    repair = "Check the guard of the store, and the sizes that it is passed."
    return finding("never-written", launch.kernel.line, f"{launch} writes nothing", repair)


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
    scalars = _scalars(launch)
    filled = cloned(before)
    fill(pointers, filled, 1, is_hard=False)
    again = runner.run(launch.given(scalars), cloned(filled))
    values = values_in(pointers, filled, again.buffers)
    alpha = ALPHA if ALPHA in scalars.values() else 1
    beta = BETA if BETA in scalars.values() else None
    reads_c = bool(pointers[C].has(Flag.READ, again.buffers).any())
    betas = likely_betas(beta, len(fields) > 3, reads_c)
    laid = (y for _, x in readings for y in dict.fromkeys([x, *x.relaid()]))
    options = (replace(x, alpha=alpha, beta=beta) for x in laid for beta in betas)
    best, share = best_fit(options, values)
    if not best:
        return None
    result = Result(best, values, [again], pointers)
    if share == 1 and not result.wrong().any():
        return Recognised(fields, scalars, result, None)
    exact = [x for is_exact, x in readings[:4] if is_exact]
    likely = [replace(x, alpha=alpha, beta=beta) for x in exact for beta in betas]
    says_so = bool(_SAYS_PRODUCT.search(launch.kernel.name))
    for product in (x for x in [*[best] * (share > 0.25), *likely] if _is_plain(launch, x, fields)):
        result = Result(product, values, [again], pointers)
        mistake = result.named_mistake(result.wrong())
        if mistake and mistake.kind == "elementwise" and not says_so:
            return None
        may_be_meant = mistake and mistake.kind == "wrong-product" and not says_so
        if mistake and not may_be_meant and product.size.m * product.size.n > 1:
            return Recognised(fields, scalars, result, mistake)
    product = best if share > 0.25 or not likely else likely[0]
    result = Result(product, values, [again], pointers)
    is_rectified = (values.after[values.written] >= 0).all() and product.dtypes[C].kind != "u"
    is_meant = share > 0.25 or (likely and (says_so or _looks_like_one(result)))
    if is_meant and _is_plain(launch, product, fields) and not is_rectified:
        return Recognised(fields, scalars, result, result.wrong_product(result.wrong()))
    return None
