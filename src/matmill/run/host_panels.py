"""The panels of a product of host arrays, from shapes alone. Every panel is a view."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray

from matmill.dtypes import DType
from matmill.panels import OUT, SIDES, Panels
from matmill.problem import ArraySpec, Shape, alignment_of, ceil_div
from matmill.run.job import Request
from matmill.run.sums import operand_dtype, sum_dtype
from matmill.squares import CPU_FRESH_SUM, parts_for_squares

_NARROWEST_SLICE = 512  # Of rows or columns, where memory does not force the cut.


@dataclass(frozen=True)
class HostPanels:
    request: Request
    panels: Panels
    specs: tuple[ArraySpec, ...]  # Of a, b and out, with all the batch axes and two more.

    @classmethod
    def whole(cls, request: Request) -> HostPanels:
        has_rows, has_cols = len(request.a.shape) > 1, len(request.b.shape) > 1
        rank = len(request.out.shape) - has_rows - has_cols
        specs = a, b, out = (
            _as_matrices(request.a, has_rows, True, rank),
            _as_matrices(request.b, True, has_cols, rank),
            _as_matrices(request.out, has_rows, has_cols, rank),
        )
        of_a, of_b = ([x.strides[i] * (x.shape[i] > 1) for i in range(rank)] for x in (a, b))
        panels = Panels.whole((*out.shape, a.shape[-1]), of_a, of_b, request.structure.is_gram)
        return cls(request, panels, specs)

    @property
    def sums_diagonal(self) -> bool:
        """Whether the squares of each part of K are kept apart: see `gram.Diagonal`."""
        return self.panels.is_triangle and self.panels.cuts_k and self.dtype(OUT).kind in "fc"

    def dtype(self, side: int) -> DType:
        """As a job sees it. Where K is cut, the result is a sum that is still to be finished."""
        given = self.specs[side].dtype
        if not self.panels.cuts_k:
            return given
        return sum_dtype(self.request) if side == OUT else operand_dtype(self.request, given)

    def panel_bytes(self, side: int) -> int:
        return self.panels.elements(side) * self.dtype(side).itemsize

    def within(
        self, budget: int | None, footprint: Callable[[HostPanels], int], summing_cost: float | None
    ) -> HostPanels:
        """`summing_cost` weighs a pass over the result against one over an operand.

        With None, K stays whole.
        """
        if budget is None:
            return self
        if self.request.structure.is_invariant:
            summing_cost = None
        weights = self._weights(summing_cost or 0)
        shortest = 1, 1, 1 if summing_cost else math.inf
        return self._in(
            self.panels.within(budget, lambda x: footprint(self._in(x)), weights, shortest)
        )

    def in_short_sums(self) -> HostPanels:
        """With K so cut that the CPU's sums of squares do not drift."""
        panels = self.panels
        parts = parts_for_squares(self.request.dtype, panels.sizes[-1], CPU_FRESH_SUM)
        if parts > 1 and panels.is_triangle:
            panels = panels.divided(len(panels.steps) - 1, parts)
        return self._in(panels)

    def sliced(self, count: int) -> HostPanels:
        """In about `count` panels, by cutting one more axis of the result if any is long enough."""
        panels, weights = self.panels, self._weights(0)
        parts, rows = ceil_div(count, panels.count), len(panels.steps) - 3
        across = math.isqrt(2 * parts) if panels.is_triangle else parts
        options = [
            panels.divided(axis, min(parts if axis < rows else across, most))
            for axis, step in enumerate(panels.steps[:-1])
            if (most := step if axis < rows else step // _NARROWEST_SLICE) > 1 and parts > 1
        ]
        return self._in(min(options, key=lambda x: x.cost(weights) / x.count, default=panels))

    def _in(self, panels: Panels) -> HostPanels:
        return HostPanels(self.request, panels, self.specs)

    def _weights(self, summing_cost: float) -> tuple[float, float, float]:
        a, b, out = (spec.dtype.itemsize for spec in self.specs)
        return a, b, summing_cost * out

    def views(self, *arrays: NDArray[Any]) -> list[NDArray[Any]]:
        """a, b and out as `specs` describes them. Only axes of one change, so none is copied."""
        return [x.reshape(spec.shape) for x, spec in zip(arrays, self.specs, strict=False)]

    def panel_request(self, sizes: Shape, is_diagonal: bool = False) -> Request:
        """A panel on the diagonal of a Gram product is a Gram product too."""
        a, b, out = (self._panel_spec(side, sizes) for side in SIDES)
        structure = self.request.structure
        if structure.is_gram and not is_diagonal:
            structure = structure._replace(is_gram=False)
        return replace(self.request, a=a, b=b, out=out, structure=structure)

    def _panel_spec(self, side: int, sizes: Shape) -> ArraySpec:
        spec = self.specs[side]
        alignment = alignment_of(spec.alignment, *self.panels.hops(side, spec.strides))
        return replace(spec, shape=self.panels.shape(side, sizes), alignment=alignment)


def _as_matrices(spec: ArraySpec, has_rows: bool, has_cols: bool, batch_axes: int) -> ArraySpec:
    axes, single = list(zip(spec.shape, spec.strides, strict=True)), (1, spec.dtype.itemsize)
    cols = axes.pop() if has_cols else single
    rows = axes.pop() if has_rows else single
    batch = ([single] * batch_axes + axes)[len(axes) :]
    shape, strides = zip(*batch, rows, cols, strict=True)
    return replace(spec, shape=shape, strides=strides)
