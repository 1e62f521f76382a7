"""Names what was computed in place of a product, from a result on small whole numbers."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from matmill.checker.products.model import A, Array, B, C, Layout, Product, Sample, Values, some_of

_NEARLY_ALL = 0.9
_SAMPLE_TERMS = 1 << 20
_FURTHEST_NEIGHBOUR = 64


class Mistake(NamedTuple):
    """`place` is "sum", "accumulator", or the operand whose index is at fault."""

    kind: str
    message: str
    repair: str
    place: str | int = "sum"


def name_mistake(product: Product, values: Values, wrong: Array) -> Mistake | None:
    """`wrong` marks the positions in C's memory that were written, and hold a wrong value."""
    count = max(32, min(512, _SAMPLE_TERMS // product.size.k))
    sample = Sample(product, values, some_of(wrong, count))
    if len(sample.got) < 2:
        return None
    with np.errstate(all="ignore"):
        tries = itertools.chain(*(x(sample) for x in (_one_term, _some_terms, _indices, _scaling)))
        named = (mistake for sums, mistake in tries if sample.share_of(sums) >= _NEARLY_ALL)
        return next(named, None) or _other_layout(product, values) or _carried(sample)


def _one_term(x: Sample) -> Iterator[tuple[Array, Mistake]]:
    (m, k, n, _), (a, b, _), each = x.product.size, x.product.names, np.arange(len(x.got))
    message = "each result is only the last term of its sum"
    repair = "Add to the sum with +=, where = replaces it."
    yield x.terms[:, -1], Mistake("last-term", message, repair)
    for index, name in ((x.i, a), (x.j, b)):
        message = f"only the diagonal of {name} is visited, so each result is a single term"
        repair = "The row and the column move together. "
        repair += "Give a thread one row, and loop over all the columns."
        yield x.terms[each, index % k], Mistake("diagonal", message, repair)
    if m == k == n:
        message = f"it multiplies {a} and {b} element by element"
        repair = "A result is the sum along a row of one and a column of the other."
        yield x.rows[each, x.j] * x.columns[each, x.i], Mistake("elementwise", message, repair)


def _some_terms(x: Sample) -> Iterator[tuple[Array, Mistake]]:
    product, k = x.product, x.product.size.k
    if k == 1:
        return
    sums = (x.got.astype(float) - product.beta * x.before.astype(float))[:, None] / product.alpha

    def likeliest_start(terms: Array) -> tuple[int, Array]:
        partial = terms.cumsum(1)
        last = int((partial == sums).sum(0).argmax())
        return last + 1, partial[:, last]

    count, firsts = likeliest_start(x.terms)
    message = f"the sum stops after {count:,} of its {k:,} terms"
    repair = "Check the loop's bound: "
    repair += "it runs over the inner size, and a count of tiles must be rounded up."
    yield firsts, Mistake("missing-terms", message, repair)
    count, lasts = likeliest_start(x.terms[:, ::-1])
    message = f"each result has only the last {count:,} of its {k:,} terms"
    reset = "Set the sum to zero once, before the loop over the tiles."
    repair = "Start the loop at 0." if count == k - 1 else reset
    yield lasts, Mistake("missing-terms", message, repair)
    for step in (y for y in (2, 4, 8, 16, 32) if y < k):
        message = f"the sum has only one term in {step}"
        repair = "Check the loop's step, and that every thread's part is added."
        yield x.terms[:, ::step].sum(1), Mistake("missing-terms", message, repair)
        message = f"the first {step} terms are added again and again"
        repair = "Move along K with each tile."
        yield x.terms[:, :step].sum(1) * (k // step), Mistake("wrong-index", message, repair)
    message = f"it adds the elements of {product.names[A]} and {product.names[B]}"
    yield (x.rows + x.columns).sum(1), Mistake("wrong-product", message, "Multiply them.")


def _indices(x: Sample) -> Iterator[tuple[Array, Mistake]]:
    product, (m, k, n, batch) = x.product, x.product.size
    a, b = (product.view(which, x.values[which]) for which in (A, B))

    def summed(rows: Array, columns: Array) -> Array:
        return np.asarray((rows.astype(product.wide) * columns.astype(product.wide)).sum(1))

    def no_offset(which: int, what: str) -> Mistake:
        name = product.names[which]
        repair = f"The matrix's or the block's offset is left out of the index of {name}."
        return Mistake("missing-offset", f"every {what} of {name}", repair, which)

    def repeated(line: str, period: int) -> str:
        many = f"{period} {line}s of the result come from the first {period} {line}s"
        return many if period > 1 else f"{line} comes from the first {line}"

    if batch > 1:
        rows, columns, what = a[0, x.i], b[0, :, x.j], "product uses the first matrix"
        yield summed(rows, x.columns), no_offset(A, what)
        yield summed(x.rows, columns), no_offset(B, what)
        yield summed(rows, columns), no_offset(A, what)
    for period in (y for y in range(1, min(max(m, n), 257)) if y < 33 or y % 32 == 0):
        rows, columns = a[x.matrix, x.i % period], b[x.matrix, :, x.j % period]
        if period < m:
            yield summed(rows, x.columns), no_offset(A, repeated("row", period))
        if period < n:
            yield summed(x.rows, columns), no_offset(B, repeated("column", period))
    for which, lines, other in ((A, x.i[:, None], x.columns), (B, x.j[:, None], x.rows)):
        is_along_k, depth = product.layout[which] == (which == B), np.arange(k)
        start = x.matrix[:, None] * product.matrix_stride(which) * (not product.shared[which])
        for title, pitch in {"M": m, "K": k, "N": n}.items():
            at = start + (lines * pitch + depth if is_along_k else lines + depth * pitch)
            taken = x.values[which].take(at, mode="clip")
            yield summed(taken, other), _wrong_stride(product, which, title, pitch)


def _wrong_stride(product: Product, which: int, title: str, pitch: int) -> Mistake:
    name, line = product.names[which], "column" if product.layout[which] else "row"
    message = f"it indexes {name} as if its {line}s were {title} = {pitch} long"
    repair = f"Multiply the {line}'s index by the length of a {line}, "
    repair += "or by the leading dimension if there is one."
    return Mistake("wrong-stride", f"{message}, and they are {product.pitch(which)}", repair, which)


def _scaling(x: Sample) -> Iterator[tuple[Array, Mistake]]:
    product, c = x.product, x.product.names[C]
    parts = np.stack([x.terms.sum(1), x.before.astype(float), np.ones(len(x.got))], 1).astype(float)
    got = x.got.astype(float)
    if len(got) < 6 or not np.isfinite(got).all():
        return
    alpha, beta, constant = np.linalg.lstsq(parts, got, rcond=None)[0].round(3)
    sums = (parts @ [alpha, beta - product.beta, constant]) / product.alpha
    if constant and alpha:
        message = f"each result is off by {constant:g}"
        yield sums, Mistake("wrong-product", message, "Start the sum from zero.", "accumulator")
    elif alpha != product.alpha and alpha:
        message = f"the product is scaled by {alpha:g}, and should be by {product.alpha:g}"
        yield sums, Mistake("wrong-scale", message, "Apply alpha once, and add each term once.", C)
    elif alpha:
        message = f"what {c} held is added {beta:g} times, and should be {product.beta:g} times"
        yield sums, Mistake("wrong-scale", message, "Apply beta once.", C)


def layout_mistake(product: Product, meant: Layout) -> Mistake:
    """For a result that is right only in `product`'s layout."""
    (a, b, _), flipped = product.names, [x != y for x, y in zip(product.layout, meant, strict=True)]
    stated = ",".join("col" if x else "row" for x in product.layout)
    remedy = f"If that layout is meant, pass --layout {stated}."
    if all(flipped):
        message = f"it computes {b} @ {a}: the operands are swapped"
        return Mistake("swapped-operands", message, remedy)
    formula = f"{a}{'.T' * flipped[A]} @ {b}{'.T' * flipped[B]}"
    if flipped[C]:
        which, message = C, f"it stores the transpose of {formula}"
    else:
        which, message = A if flipped[A] else B, f"it computes {formula}, with the transpose"
    repair = f"Swap the row and the column in the index of {product.names[which]}. {remedy}"
    return Mistake("transposed", message, repair, which)


def _other_layout(product: Product, values: Values) -> Mistake | None:
    positions, counts = some_of(values.written, 96), [len(x) for x in values[:3]]
    for other in (x for x in product.relaid() if x != product and x.fits(counts)):
        if Sample(other, values, positions).share_of() == 1:
            return layout_mistake(other, product.layout)
    for title, pitch in product.size.names.items():
        other = replace(product, pitches=(product.pitches[A], product.pitches[B], pitch))
        if pitch != product.pitch(C) and Sample(other, values, positions).share_of() >= _NEARLY_ALL:
            return _wrong_stride(product, C, title, pitch)
    return None


def _carried(x: Sample) -> Mistake | None:
    """Each error is then the result that the same thread made before."""
    product, results = x.product, x.product.view(C, x.values.after)
    error = x.got.astype(float) - product.finished(x.terms.sum(1), x.before).astype(float)
    steps = np.arange(-_FURTHEST_NEIGHBOUR, _FURTHEST_NEIGHBOUR + 1)[:, None]
    along = (x.i + steps, x.j), (x.i, x.j + steps)
    round_a_corner = (x.i - 1, x.j + steps), (x.i + steps, x.j - 1)
    best = 0.0
    for i, j in (*along, *round_a_corner):
        i, j = np.clip(i, 0, product.size.m - 1), np.clip(j, 0, product.size.n - 1)
        theirs = results[x.matrix, i, j].astype(float)
        theirs -= product.beta * product.view(C, x.values.before)[x.matrix, i, j].astype(float)
        best = max(best, ((theirs == error) & ((i != x.i) | (j != x.j))).mean(1).max())
    if best < 0.45:  # A thread's first sum is right, and it may turn a corner often.
        return None
    message = "each sum is carried over from the previous element"
    repair = "Set the sum to zero for each element, inside the loop over them."
    return Mistake("carried-sum", message, repair, "accumulator")
