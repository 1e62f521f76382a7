"""Cutting a product into panels, for whatever must stay within some amount of memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from matmill.problem import Problem, Shape, ceil_div, round_up

Index: TypeAlias = tuple[slice, ...]

A, B, OUT = SIDES = range(3)

_ROUND = 64  # Lines of a multiple of this length stay aligned, and fill whole tiles.


class Panels:
    """`steps` is one panel's size along each batch axis of the result, then M, N and K.

    `axes` says which of those each axis of a, b and out follows: None where it is broadcast.
    """

    __slots__ = ("axes", "count", "cuts", "sizes", "steps")

    def __init__(self, sizes: Shape, steps: Shape, axes: Sequence[Sequence[int | None]]) -> None:
        self.sizes, self.steps, self.axes = sizes, steps, axes
        self.cuts = [-(-size // step) or 1 for size, step in zip(sizes, steps, strict=True)]
        self.count = math.prod(self.cuts)

    @classmethod
    def whole(cls, sizes: Shape, a_strides: Sequence[int], b_strides: Sequence[int]) -> Panels:
        """The strides are along the batch, and say only where an operand is broadcast."""
        m = len(sizes) - 3
        a, b = ([i if step else None for i, step in enumerate(x)] for x in (a_strides, b_strides))
        steps = tuple([size or 1 for size in sizes])
        return cls(sizes, steps, ((*a, m, m + 2), (*b, m + 2, m + 1), range(m + 2)))

    @classmethod
    def of(cls, p: Problem) -> Panels:
        return cls.whole((*p.batch, p.m, p.n, p.k), p.a.batch_strides, p.b.batch_strides)

    @property
    def cuts_k(self) -> bool:
        return self.cuts[-1] > 1

    def is_cut(self, side: int) -> bool:
        return any(self.cuts[axis] > 1 for axis in self.axes[side] if axis is not None)

    def shape(self, side: int, sizes: Shape | None = None) -> Shape:
        """Of an array's share of a panel of these sizes: by default, the largest."""
        sizes = sizes or self.steps
        return tuple([1 if axis is None else sizes[axis] for axis in self.axes[side]])

    def elements(self, side: int) -> int:
        return math.prod(self.shape(side))

    def visited(self, side: int) -> int:
        """An array's elements, counted again for each cut of an axis that it lacks."""
        spans, own = enumerate(zip(self.sizes, self.cuts, strict=True)), self.axes[side]
        return math.prod([size if axis in own else cuts for axis, (size, cuts) in spans])

    def cost(self, weights: Sequence[float]) -> float:
        """The visits to a, b and out, each of whose elements has a weight."""
        return sum(weight * self.visited(side) for side, weight in enumerate(weights))

    def divided(self, axis: int, parts: int) -> Panels:
        step = ceil_div(self.steps[axis], parts)
        step = round_up(step, _ROUND) if step > 4 * _ROUND else step
        return Panels(self.sizes, (*self.steps[:axis], step, *self.steps[axis + 1 :]), self.axes)

    def halved(
        self, weights: Sequence[float], shortest: Sequence[float] = (1, 1, 1)
    ) -> Panels | None:
        """Where that costs least. M, N and K are cut only while they are over their `shortest`."""
        limits = (*[1] * (len(self.steps) - 3), *shortest)
        axes = [axis for axis, step in enumerate(self.steps) if step > limits[axis]]
        halves = (self.divided(axis, 2) for axis in axes)
        return min(halves, key=lambda half: half.cost(weights), default=None)

    def within(
        self,
        budget: float,
        footprint: Callable[[Panels], float],
        weights: Sequence[float],
        shortest: Sequence[float] = (1, 1, 1),
    ) -> Panels:
        """Halved until it fits, or can be halved no more."""
        panels = self
        while footprint(panels) > budget and (half := panels.halved(weights, shortest)):
            panels = half
        return panels

    def __iter__(self) -> Iterator[tuple[Shape, Shape]]:
        """Where each starts, and its sizes. K changes fastest."""
        spans = (
            [(start, min(step, size - start)) for start in range(0, max(size, 1), step)]
            for size, step in zip(self.sizes, self.steps, strict=True)
        )
        for panel in itertools.product(*spans):
            starts, sizes = zip(*panel, strict=True)
            yield starts, sizes

    def distinct_sizes(self) -> Iterator[Shape]:
        """The largest first."""
        lengths = (
            [step, size % step] if size > step and size % step else [min(size, step)]
            for size, step in zip(self.sizes, self.steps, strict=True)
        )
        return itertools.product(*lengths)

    def index(self, side: int, starts: Shape) -> Index:
        return tuple(
            slice(1) if axis is None else slice(starts[axis], starts[axis] + self.steps[axis])
            for axis in self.axes[side]
        )

    def hops(self, side: int, strides: Sequence[int]) -> list[int]:
        """From one of an array's panels to the next, along each axis that is cut."""
        pairs = zip(self.axes[side], strides, strict=True)
        return [self.steps[i] * stride for i, stride in pairs if i is not None and self.cuts[i] > 1]
