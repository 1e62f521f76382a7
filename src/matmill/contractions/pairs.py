"""The contraction of two arrays as one batched product, on views wherever strides allow."""

from __future__ import annotations

import math
from typing import NamedTuple

from matmill.arrays.operations import cached_if_known, is_known
from matmill.problem import Shape, joined_axes

_SHORTEST_SIDE = 96  # A side this long is not worth a copy to lengthen: its rest joins the batch.
# A sum is split only to spare a copy of so many elements, into parts that are so much smaller than
# that copy, and where each matrix still has contiguous lines of so many elements.
_FEWEST_SPARED, _LEAST_SHRINKING, _SHORTEST_LINE = 1 << 20, 16, 32


class Axes(NamedTuple):
    """An array without its values. Each label stands once, and no size is 1."""

    labels: str
    shape: Shape
    strides: Shape | None

    def sizes(self, labels: str) -> Shape:
        return tuple(self.shape[self.labels.index(x)] for x in labels)

    def size(self, labels: str) -> int:
        return math.prod(self.sizes(labels))

    def is_one_axis(self, labels: str) -> bool:
        if self.strides is None:
            return labels in self.labels
        steps = tuple(self.strides[self.labels.index(x)] for x in labels)
        return len(joined_axes(self.sizes(labels), steps)) == 1

    def outermost_first(self, labels: str) -> str:
        if self.strides is None:
            return "".join(x for x in self.labels if x in labels)
        steps = dict(zip(self.labels, self.strides, strict=True))
        return "".join(sorted(labels, key=lambda x: -abs(steps[x]) or -math.inf))


class Side(NamedTuple):
    """How an operand becomes a batch of matrices."""

    labels: str  # Batch, rows, columns.
    nested_shape: Shape  # With the whole batch, and with the rows and columns still apart.
    shape: Shape
    is_copied: bool
    #: For a copy: the labels with columns before rows, if that keeps the innermost in its place.
    turned_labels: str | None


class Pairing(NamedTuple):
    a: Side
    b: Side
    ranks: tuple[int, int, int]  # How many axes M, K and N are.
    labels: str  # Of the result.
    shape: Shape
    product_shape: Shape
    sides: tuple[str, str]  # The labels of M and of N.
    is_split: bool  # Some of the result's labels are still to be summed.


@cached_if_known
def pair(a: Axes, b: Axes, kept: str, is_invariant: bool, may_split: bool) -> Pairing:
    """Every label that only one of them has is among those `kept`.

    If it `is_invariant`, terms are summed in an order that no size or stride changes.
    """
    is_sized = is_known(a.shape + b.shape)
    larger, smaller = (b, a) if is_sized and a.size(a.labels) < b.size(b.labels) else (a, b)
    shared = "".join(x for x in a.labels if x in b.labels)
    summed = "".join(x for x in shared if x not in kept)
    k = "".join(sorted(summed)) if is_invariant else larger.outermost_first(summed)
    if may_split and is_sized:
        k = _part_in_place(larger, smaller, k)
    (a_outer, m), (b_outer, n) = _own_axes(a, b, k), _own_axes(b, a, k)
    batch = larger.outermost_first("".join(x for x in shared if x not in k)) + a_outer + b_outer
    sizes = dict(zip(a.labels + b.labels, a.shape + b.shape, strict=True))
    shape = tuple(sizes[x] for x in batch + m + n)
    return Pairing(
        _side(a, batch, m, k), _side(b, batch, k, n), (len(m), len(k), len(n)), batch + m + n,
        shape, (*shape[: len(batch)], a.size(m), b.size(n)), (m, n), len(k) < len(summed),
    )  # fmt: skip


def _part_in_place(x: Axes, other: Axes, k: str) -> str:
    """The longest part of `k` along which `x` needs no copy, if that pays, and else all of it.

    The rest joins the batch, and is summed afterwards, as in split-K. A product with a narrow
    operand is bound by memory, and a copy would triple its traffic.
    """
    if x.strides is None or x.is_one_axis(k) or x.size(x.labels) < _FEWEST_SPARED:
        return k
    width = other.size("".join(label for label in other.labels if label not in x.labels))
    innermost = x.outermost_first(x.labels)[-1]

    def pays(part: str) -> bool:
        side = _own_axes(x, other, part)[1]
        line = part if innermost in part else side if innermost in side else ""
        is_view = x.is_one_axis(part) and x.is_one_axis(side) and x.size(line) >= _SHORTEST_LINE
        return is_view and x.size(part) >= _LEAST_SHRINKING * width

    parts = (k[start:stop] for stop in range(len(k) + 1) for start in range(stop))
    return max(filter(pays, parts), key=x.size, default=k)


def _own_axes(x: Axes, other: Axes, k: str) -> tuple[str, str]:
    """Those that join the batch, and those that are a side of its matrices."""
    own = x.outermost_first("".join(label for label in x.labels if label not in other.labels))
    if x.strides is None or not is_known(other.shape):
        return "", own
    cut = next(i for i in range(len(own) + 1) if x.is_one_axis(own[i:]))
    # Each part reads the other operand again, which costs less than a copy if that is narrower.
    shortest = min(
        _SHORTEST_SIDE, other.size("".join(y for y in other.labels if y not in x.labels))
    )
    is_view = x.is_one_axis(k) and x.size(own[cut:]) >= shortest
    return (own[:cut], own[cut:]) if is_view else ("", own)


def _side(x: Axes, batch: str, rows: str, cols: str) -> Side:
    own = "".join(label for label in batch if label in x.labels)
    leading = tuple(x.size(label) if label in own else 1 for label in batch)
    is_copied = not (x.is_one_axis(rows) and x.is_one_axis(cols))
    is_turned = is_copied and x.strides and x.outermost_first(rows + cols)[-1] in rows
    return Side(
        own + rows + cols,
        leading + x.sizes(rows + cols),
        (*leading, x.size(rows), x.size(cols)),
        is_copied,
        own + cols + rows if is_turned else None,
    )
