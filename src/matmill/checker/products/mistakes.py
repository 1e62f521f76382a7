"""Names what was computed in place of a product, from a result on small whole numbers."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from matmill.checker.products.model import A, Array, B, C, Product, Sample, Values, some_of

_NEARLY_ALL = 0.9
_SAMPLE_TERMS = 1 << 20
_FURTHEST_NEIGHBOUR = 64


class Mistake(NamedTuple):
    """`place` is "sum", "accumulator", or the operand whose index is at fault."""

    kind: str
    message: str
    repair: str
    place: str | int


def name_mistake(product: Product, values: Values, wrong: Array) -> Mistake | None:
    """`wrong` marks the positions in C's memory that were written, and hold a wrong value."""
    count = max(32, min(512, _SAMPLE_TERMS // product.size.k))
    sample = Sample(product, values, some_of(wrong, count))
    if len(sample.got) < 2:
        return None
    with np.errstate(all="ignore"):
        tries = itertools.chain(
            _other_terms(sample), _other_indices(sample), _other_scaling(sample)
        )
        named = (mistake for sums, mistake in tries if sample.share_of(sums) >= _NEARLY_ALL)
        return next(named, None) or _other_layout(product, values) or _carried(sample)


def _other_terms(x: Sample) -> Iterator[tuple[Array, Mistake]]:
    (m, k, n, _), (a, b, _), each = x.product.size, x.product.names, np.arange(len(x.got))
    yield (
        x.terms[:, -1],
        Mistake(
            "last-term",
            "each result is only the last term of its sum",
            "Add to the sum with +=, where = replaces it.",
            "sum",
        ),
    )
    if k == 1:
        return
    for index, name in ((x.i, a), (x.j, b)):
        yield (
            x.terms[each, index % k],
            Mistake(
                "diagonal",
                f"only the diagonal of {name} is visited, so each result is a single term",
                "The row and the column move together. Give a thread one row, and loop over "
                "all the columns.",
                "sum",
            ),
        )
    if m == k == n:
        yield (
            x.rows[each, x.j] * x.columns[each, x.i],
            Mistake(
                "elementwise",
                f"it multiplies {a} and {b} element by element",
                "A result is the sum along a row of one and a column of the other.",
                "sum",
            ),
        )
    firsts = x.terms.cumsum(1)
    scale = x.product.alpha
    sums = (x.got.astype(float) - x.product.beta * x.before.astype(float))[:, None] / scale
    count = 1 + int((firsts == sums).sum(0).argmax())
    yield (
        firsts[:, count - 1],
        Mistake(
            "missing-terms",
            f"the sum stops after {count:,} of its {k:,} terms",
            "Check the loop's bound: it runs over the inner size, and a count of tiles must "
            "be rounded up.",
            "sum",
        ),
    )
    lasts = x.terms[:, ::-1].cumsum(1)
    count = 1 + int((lasts == sums).sum(0).argmax())
    repair = (
        "Start the loop at 0."
        if count == k - 1
        else "Set the sum to zero once, before the loop over the tiles."
    )
    yield (
        lasts[:, count - 1],
        Mistake(
            "missing-terms",
            f"each result has only the last {count:,} of its {k:,} terms",
            repair,
            "sum",
        ),
    )
    for step in (y for y in (2, 4, 8, 16, 32) if y < k):
        yield (
            x.terms[:, ::step].sum(1),
            Mistake(
                "missing-terms",
                f"the sum has only one term in {step}",
                "Check the loop's step, and that every thread's part is added.",
                "sum",
            ),
        )
        yield (
            x.terms[:, :step].sum(1) * (k // step),
            Mistake(
                "wrong-index",
                f"the first {step} terms are added again and again",
                "Move along K with each tile.",
                "sum",
            ),
        )
    yield (
        (x.rows + x.columns).sum(1),
        Mistake("wrong-product", f"it adds the elements of {a} and {b}", "Multiply them.", "sum"),
    )


def _other_indices(x: Sample) -> Iterator[tuple[Array, Mistake]]:
    product, (m, k, n, batch) = x.product, x.product.size
    a, b = (product.view(which, x.values[which]) for which in (A, B))

    def summed(matrix_a: Array, i: Array, matrix_b: Array, j: Array) -> Array:
        return np.asarray(
            (a[matrix_a, i].astype(product.wide) * b[matrix_b, :, j].astype(product.wide)).sum(1)
        )

    def no_offset(which: int, what: str) -> Mistake:
        name = product.names[which]
        return Mistake(
            "missing-offset",
            f"every {what} of {name}",
            f"The matrix's or the block's offset is left out of the index of {name}.",
            which,
        )

    first = 0 * x.matrix
    if batch > 1:
        for which, matrices in (
            (A, (first, x.matrix)),
            (B, (x.matrix, first)),
            (A, (first, first)),
        ):
            yield (
                summed(matrices[0], x.i, matrices[1], x.j),
                no_offset(which, "product uses the first matrix"),
            )
    for period in (y for y in range(1, min(max(m, n), 257)) if y < 33 or y % 32 == 0):
        if period < m:
            what = (
                f"{period} rows of the result come from the first {period} rows"
                if period > 1
                else "row comes from the first row"
            )
            yield summed(x.matrix, x.i % period, x.matrix, x.j), no_offset(A, what)
        if period < n:
            what = (
                f"{period} columns of the result come from the first {period} columns"
                if period > 1
                else "column comes from the first column"
            )
            yield summed(x.matrix, x.i, x.matrix, x.j % period), no_offset(B, what)
    depth = np.arange(k)
    for which, lines, other in ((A, x.i, x.columns), (B, x.j, x.rows)):
        name, is_along_k = product.names[which], product.layout[which] == (which == B)
        line = "columns" if product.layout[which] else "rows"
        start = x.matrix[:, None] * product.matrix_stride(which) * (not product.shared[which])
        for title, pitch in {"M": m, "K": k, "N": n}.items():
            at = start + (
                lines[:, None] * pitch + depth if is_along_k else lines[:, None] + depth * pitch
            )
            taken = x.values[which].take(at, mode="clip").astype(product.wide)
            message = (
                f"it indexes {name} as if its {line} were {title} = {pitch} long, and they "
                f"are {product.pitch(which)}"
            )
            repair = (
                f"Multiply the {line[:-1]}'s index by the length of a {line[:-1]}, or by the "
                "leading dimension if there is one."
            )
            yield (taken * other).sum(1), Mistake("wrong-stride", message, repair, which)


def _other_scaling(x: Sample) -> Iterator[tuple[Array, Mistake]]:
    product, c = x.product, x.product.names[C]
    parts = np.stack([x.terms.sum(1), x.before.astype(float), np.ones(len(x.got))], 1).astype(float)
    got = x.got.astype(float)
    if len(got) < 6 or not np.isfinite(got).all():
        return
    alpha, beta, constant = np.linalg.lstsq(parts, got, rcond=None)[0].round(3)
    sums = (parts @ [alpha, beta - product.beta, constant]) / product.alpha
    if constant and alpha:
        yield (
            sums,
            Mistake(
                "wrong-product",
                f"each result is off by {constant:g}",
                "Start the sum from zero.",
                "accumulator",
            ),
        )
    elif alpha != product.alpha and alpha:
        yield (
            sums,
            Mistake(
                "wrong-scale",
                f"the product is scaled by {alpha:g}, and should be by {product.alpha:g}",
                "Apply alpha once, and add each term once.",
                C,
            ),
        )
    elif alpha:
        yield (
            sums,
            Mistake(
                "wrong-scale",
                f"what {c} held is added {beta:g} times, and should be {product.beta:g} times",
                "Apply beta once.",
                C,
            ),
        )


def layout_mistake(product: Product, meant: tuple[bool, bool, bool]) -> Mistake:
    """For a result that is right only in `product`'s layout."""
    (a, b, c), flipped = product.names, [x != y for x, y in zip(product.layout, meant, strict=True)]
    stated = ",".join("col" if x else "row" for x in product.layout)
    remedy = f"If that layout is meant, pass --layout {stated}."
    if all(flipped):
        return Mistake(
            "swapped-operands", f"it computes {b} @ {a}: the operands are swapped", remedy, "sum"
        )
    formula = f"{a}{'.T' * flipped[A]} @ {b}{'.T' * flipped[B]}"
    if flipped[C]:
        return Mistake(
            "transposed",
            f"it stores the transpose of {formula}",
            f"Swap the row and the column in the index of {c}. {remedy}",
            C,
        )
    which = A if flipped[A] else B
    return Mistake(
        "transposed",
        f"it computes {formula}, with the transpose",
        f"Swap the row and the column in the index of {product.names[which]}. {remedy}",
        which,
    )


def _other_layout(product: Product, values: Values) -> Mistake | None:
    positions, counts = some_of(values.written, 96), [len(x) for x in values[:3]]
    for other in product.relaid():
        if (
            other != product
            and other.fits(counts)
            and Sample(other, values, positions).share_of() == 1
        ):
            return layout_mistake(other, product.layout)
    for title, pitch in product.size.names.items():
        other = replace(product, pitches=(product.pitches[A], product.pitches[B], pitch))
        if pitch != product.pitch(C) and Sample(other, values, positions).share_of() >= _NEARLY_ALL:
            message = (
                f"it indexes {product.names[C]} as if its rows were {title} = {pitch} long, "
                f"and they are {product.pitch(C)}"
            )
            return Mistake(
                "wrong-stride", message, "Multiply the row's index by the length of a row.", C
            )
    return None


def _carried(x: Sample) -> Mistake | None:
    """Each error is then the result that the same thread made before."""
    product, results = x.product, x.product.view(C, x.values.after)
    error = x.got.astype(float) - product.finished(x.terms.sum(1), x.before).astype(float)
    steps = np.arange(-_FURTHEST_NEIGHBOUR, _FURTHEST_NEIGHBOUR + 1)[:, None]
    best = 0.0
    for i, j in (
        (x.i + steps, x.j),
        (x.i, x.j + steps),
        (x.i - 1, x.j + steps),
        (x.i + steps, x.j - 1),
    ):
        i, j = np.clip(i, 0, product.size.m - 1), np.clip(j, 0, product.size.n - 1)
        theirs = results[x.matrix, i, j].astype(float)
        theirs -= product.beta * product.view(C, x.values.before)[x.matrix, i, j].astype(float)
        best = max(best, ((theirs == error) & ((i != x.i) | (j != x.j))).mean(1).max())
    if best < 0.45:
        return None
    message = "each sum is carried over from the previous element"
    return Mistake(
        "carried-sum",
        message,
        "Set the sum to zero for each element, inside the loop over them.",
        "accumulator",
    )
