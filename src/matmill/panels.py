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
    A triangle has M and N cut alike, and no panels above the diagonal.
    """

    __slots__ = ("axes", "count", "cuts", "is_triangle", "sizes", "steps")

    def __init__(
        self,
        sizes: Shape,
        steps: Shape,
        axes: Sequence[Sequence[int | None]],
        is_triangle: bool = False,
    ) -> None:
        self.sizes, self.steps, self.axes, self.is_triangle = sizes, steps, axes, is_triangle
        self.cuts = [-(-size // step) or 1 for size, step in zip(sizes, steps, strict=True)]
        self.count = self._kept(math.prod(self.cuts))

    @classmethod
    def whole(
        cls,
        sizes: Shape,
        a_strides: Sequence[int],
        b_strides: Sequence[int],
        is_triangle: bool = False,
    ) -> Panels:
        """The strides are along the batch, and say only where an operand is broadcast."""
        m = len(sizes) - 3
        a, b = ([i if step else None for i, step in enumerate(x)] for x in (a_strides, b_strides))
        steps = tuple([size or 1 for size in sizes])
        return cls(sizes, steps, ((*a, m, m + 2), (*b, m + 2, m + 1), range(m + 2)), is_triangle)

    @classmethod
    def of(cls, p: Problem) -> Panels:
        return cls.whole((*p.batch, p.m, p.n, p.k), p.a.batch_strides, p.b.batch_strides)

    def _kept(self, amount: int) -> int:
        """Of what all the panels of a rectangle would have."""
        return amount * (self.cuts[-2] + 1) // (2 * self.cuts[-2]) if self.is_triangle else amount

    def is_diagonal(self, starts: Shape) -> bool:
        return self.is_triangle and starts[-3] == starts[-2]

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
        return self._kept(math.prod([size if i in own else cuts for i, (size, cuts) in spans]))

    def cost(self, weights: Sequence[float]) -> float:
        """The visits to a, b and out, each of whose elements has a weight."""
        return sum(weight * self.visited(side) for side, weight in enumerate(weights))

    def divided(self, axis: int, parts: int) -> Panels:
        steps, step = list(self.steps), ceil_div(self.steps[axis], parts)
        steps[axis] = round_up(step, _ROUND) if step > 4 * _ROUND else step
        if self.is_triangle:
            steps[-3] = steps[-2] = min(steps[-3:-1])
        return Panels(self.sizes, tuple(steps), self.axes, self.is_triangle)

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
            if not (self.is_triangle and starts[-2] > starts[-3]):
                yield starts, sizes

    def distinct_sizes(self) -> Iterator[Shape]:
        """The largest first."""
        lengths = (
            [step, size % step] if size > step and size % step else [min(size, step)]
            for size, step in zip(self.sizes, self.steps, strict=True)
        )
        return itertools.product(*lengths)

    def kinds(self) -> Iterator[tuple[Shape, bool]]:
        """The distinct sizes, with whether such a panel lies on a triangle's diagonal."""
        for sizes in self.distinct_sizes():
            if self.is_triangle and sizes[-3] == sizes[-2]:
                yield sizes, True
            if not self.is_triangle or (self.cuts[-2] > 1 and sizes[-2] == self.steps[-2]):
                yield sizes, False

    def index(self, side: int, starts: Shape) -> Index:
        return tuple(
            slice(1) if axis is None else slice(starts[axis], starts[axis] + self.steps[axis])
            for axis in self.axes[side]
        )

    def hops(self, side: int, strides: Sequence[int]) -> list[int]:
        """From one of an array's panels to the next, along each axis that is cut."""
        pairs = zip(self.axes[side], strides, strict=True)
        return [self.steps[i] * stride for i, stride in pairs if i is not None and self.cuts[i] > 1]
