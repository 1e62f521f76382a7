"""Where to cut a product of host arrays, from shapes alone. Every panel is a view."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from numpy.typing import NDArray

from matmill.dtypes import DType
from matmill.execute.job import Request
from matmill.execute.sums import operand_dtype, sum_dtype
from matmill.problem import ArraySpec, Shape, alignment_of, ceil_div, round_up

Index: TypeAlias = tuple[slice, ...]

A, B, OUT = SIDES = range(3)

_ROUND = 64  # Lines of a multiple of this length stay aligned, and fill whole tiles.
_NARROWEST_SLICE = 512  # Of rows or columns, where memory does not force the cut.


@dataclass(frozen=True)
class Tiling:
    """`steps` is one panel's size along each batch axis of the result, M, N and K."""

    request: Request
    sizes: Shape
    steps: Shape
    specs: tuple[ArraySpec, ...]  # Of a, b and out, with all the batch axes and two more.
    axes: tuple[tuple[int | None, ...], ...]  # What each of their axes follows; None if broadcast.

    @classmethod
    def whole(cls, request: Request) -> Tiling:
        has_rows, has_cols = len(request.a.shape) > 1, len(request.b.shape) > 1
        m = len(request.out.shape) - has_rows - has_cols
        specs = a, _, out = (
            _as_matrices(request.a, has_rows, True, m),
            _as_matrices(request.b, True, has_cols, m),
            _as_matrices(request.out, has_rows, has_cols, m),
        )

        def batch(x: ArraySpec) -> list[int | None]:
            return [i if x.shape[i] > 1 and x.strides[i] else None for i in range(m)]

        axes = (*batch(a), m, m + 2), (*batch(specs[B]), m + 2, m + 1), tuple(range(m + 2))
        sizes = (*out.shape, a.shape[-1])
        return cls(request, sizes, tuple(max(1, size) for size in sizes), specs, axes)

    @functools.cached_property
    def cuts(self) -> Shape:
        pairs = zip(self.sizes, self.steps, strict=True)
        return tuple(max(1, ceil_div(size, step)) for size, step in pairs)

    @property
    def count(self) -> int:
        return math.prod(self.cuts)

    @property
    def cuts_k(self) -> bool:
        return self.cuts[-1] > 1

    def is_cut(self, side: int) -> bool:
        return any(self.cuts[axis] > 1 for axis in self.axes[side] if axis is not None)

    def elements(self, side: int) -> int:
        """In the largest panel."""
        return math.prod(self.steps[axis] for axis in self.axes[side] if axis is not None)

    def dtype(self, side: int) -> DType:
        """As a job sees it. Where K is cut, the result is a sum that is still to be finished."""
        given = self.specs[side].dtype
        if not self.cuts_k:
            return given
        return sum_dtype(self.request) if side == OUT else operand_dtype(self.request, given)

    def panel_bytes(self, side: int) -> int:
        return self.elements(side) * self.dtype(side).itemsize

    def visited_bytes(self, side: int) -> int:
        """Of an array that is gone through again for each cut along an axis that it lacks."""
        spans = enumerate(zip(self.sizes, self.cuts, strict=True))
        visited = math.prod(size if i in self.axes[side] else cuts for i, (size, cuts) in spans)
        return visited * self.specs[side].dtype.itemsize

    def within(
        self, budget: int | None, footprint: Callable[[Tiling], int], summing_cost: float | None
    ) -> Tiling:
        """Halved until it fits, each time where that moves the fewest bytes.

        `summing_cost` weighs a pass over the result against one over an operand. With None, K
        stays whole.
        """
        tiling = self
        while budget is not None and footprint(tiling) > budget:
            steps = tiling.steps if summing_cost else tiling.steps[:-1]
            halves = [tiling._divided(axis, 2) for axis, step in enumerate(steps) if step > 1]
            tiling = min(halves, key=lambda half: half._cost(summing_cost or 0))
        return tiling

    def sliced(self, count: int) -> Tiling:
        """In about `count` panels, by cutting one more axis of the result if any is long enough."""
        parts, rows = ceil_div(count, self.count), len(self.steps) - 3
        options = [
            self._divided(axis, min(parts, most))
            for axis, step in enumerate(self.steps[:-1])
            if (most := step if axis < rows else step // _NARROWEST_SLICE) > 1 and parts > 1
        ]
        return min(options, key=lambda tiling: tiling._cost(0) / tiling.count, default=self)

    def _divided(self, axis: int, parts: int) -> Tiling:
        step = ceil_div(self.steps[axis], parts)
        step = round_up(step, _ROUND) if step > 4 * _ROUND else step
        return replace(self, steps=(*self.steps[:axis], step, *self.steps[axis + 1 :]))

    def _cost(self, summing_cost: float) -> float:
        a, b, out = map(self.visited_bytes, SIDES)
        return a + b + summing_cost * out

    def views(self, *arrays: NDArray[Any]) -> list[NDArray[Any]]:
        """a, b and out as `specs` describes them. Only axes of one change, so none is copied."""
        return [x.reshape(spec.shape) for x, spec in zip(arrays, self.specs, strict=False)]

    def panels(self) -> Iterator[tuple[Shape, Shape]]:
        """Where each starts, and its size, along the axes of `steps`. K changes fastest."""
        spans = (
            [(start, min(step, size - start)) for start in range(0, max(size, 1), step)]
            for size, step in zip(self.sizes, self.steps, strict=True)
        )
        for panel in itertools.product(*spans):
            starts, sizes = zip(*panel, strict=True)
            yield starts, sizes

    def panel_sizes(self) -> Iterator[Shape]:
        """Every size that a panel has, the largest first."""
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

    def panel_request(self, sizes: Shape) -> Request:
        a, b, out = (self._panel_spec(side, sizes) for side in SIDES)
        return replace(self.request, a=a, b=b, out=out)

    def _panel_spec(self, side: int, sizes: Shape) -> ArraySpec:
        spec, axes = self.specs[side], self.axes[side]
        shape = tuple(1 if axis is None else sizes[axis] for axis in axes)
        hops = (
            self.steps[axis] * stride
            for axis, stride in zip(axes, spec.strides, strict=True)
            if axis is not None and self.cuts[axis] > 1
        )
        return replace(spec, shape=shape, alignment=alignment_of(spec.alignment, *hops))


def _as_matrices(spec: ArraySpec, has_rows: bool, has_cols: bool, batch_axes: int) -> ArraySpec:
    axes, single = list(zip(spec.shape, spec.strides, strict=True)), (1, spec.dtype.itemsize)
    cols = axes.pop() if has_cols else single
    rows = axes.pop() if has_rows else single
    batch = ([single] * batch_axes + axes)[len(axes) :]
    shape, strides = zip(*batch, rows, cols, strict=True)
    return replace(spec, shape=shape, strides=strides)
