"""Cuts a product into panels, so that copies of its operands stay small."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeAlias

from matmill.dtypes import DType
from matmill.problem import Problem, Shape, ceil_div
from matmill.strategies.cpu.layouts import Array, folded, problem_of, views
from matmill.strategies.cpu.scratch import Scratch

#: Panels of a and of b, along K: the sum of their products is one panel of the result.
Pairs: TypeAlias = Iterable[tuple[Array, Array]]

_SMALL_ELEMENTS = 1 << 13  # Too few to repay folding or cutting.
_CACHED_BYTES = 4 << 20  # Copies this small are read again before they leave the cache.
_CACHING_TOLL = 1.1  # How much more may be copied for the sake of that.


@dataclass(frozen=True)
class Panels:
    """`steps` is one panel's size along each batch axis, M, N and K."""

    problem: Problem
    steps: Shape

    @functools.cached_property
    def sizes(self) -> Shape:
        return (*self.problem.batch, self.problem.m, self.problem.n, self.problem.k)

    @functools.cached_property
    def count(self) -> int:
        return math.prod(self._cuts)

    @functools.cached_property
    def elements(self) -> tuple[int, ...]:
        """In one panel of a, of b and of out."""
        return tuple(math.prod(itertools.compress(self.steps, axes)) for axes in self._axes)

    @functools.cached_property
    def copied(self) -> tuple[int, ...]:
        """In all panels of a, of b and of out. A cut along an axis that one lacks repeats it."""
        return tuple(
            math.prod(
                size if has else cuts
                for has, size, cuts in zip(axes, self.sizes, self._cuts, strict=True)
            )
            for axes in self._axes
        )

    @functools.cached_property
    def _cuts(self) -> Shape:
        return tuple(
            ceil_div(size, step) for size, step in zip(self.sizes, self.steps, strict=True)
        )

    @functools.cached_property
    def _axes(self) -> tuple[Shape, ...]:
        """Nonzero for the axes that a, b and out vary along."""
        a, b, out = self.problem.a, self.problem.b, self.problem.out
        return (
            (*a.batch_strides, 1, 0, 1),
            (*b.batch_strides, 0, 1, 1),
            (*out.batch_strides, 1, 1, 0),
        )

    def halved(self) -> Panels:
        """Cut along the axis where that repeats the least copying."""
        options = (
            Panels(self.problem, (*self.steps[:axis], ceil_div(step, 2), *self.steps[axis + 1 :]))
            for axis, step in enumerate(self.steps)
            if step > 1
        )
        return min(options, key=lambda panels: sum(panels.copied))


@functools.lru_cache(maxsize=1024)
def cut(problem: Problem, element_bytes: int) -> Panels:
    """Panels for work that needs `element_bytes` of scratch for each of their elements."""
    problem = folded(problem)
    panels = Panels(problem, (*problem.batch, problem.m, problem.n, problem.k))
    allowed = _CACHING_TOLL * sum(panels.copied)
    while sum(panels.elements) * element_bytes > problem.scratch_limit:
        panels = panels.halved()
    while sum(panels.elements) * element_bytes > _CACHED_BYTES:
        smaller = panels.halved()
        if sum(smaller.copied) > allowed:
            break
        panels = smaller
    return panels


def in_panels(
    multiply: Callable[[Pairs, DType, Array, Scratch], None],
    element_bytes: int,
    a: Array,
    b: Array,
    dtype: DType,
    out: Array,
) -> None:
    """Calls `multiply(pairs, dtype, panel, scratch)` for each panel of `out`."""
    size = a.size + b.size + out.size
    if size <= _SMALL_ELEMENTS:
        multiply([(a, b)], dtype, out, Scratch(0))
        return
    problem = problem_of(a, b, dtype, out)
    panels = cut(problem, element_bytes)
    scratch = Scratch(sum(panels.elements) * element_bytes)
    if size == sum(panels.elements) and panels.problem.count == problem.count:
        multiply([(a, b)], dtype, out, scratch)  # Nothing to cut, fold or leave unexpanded.
        return
    a, b, out = views(panels.problem, a, b, out)
    *spans, depths = (
        [slice(start, start + step) for start in range(0, size, step)]
        for size, step in zip(panels.sizes, panels.steps, strict=True)
    )
    for *batch, rows, cols in itertools.product(*spans):
        left, right = _share(a, batch)[..., rows, :], _share(b, batch)[..., cols]
        pairs = [(left[..., depth], right[..., depth, :]) for depth in depths]
        multiply(pairs, dtype, out[(*batch, rows, cols)], scratch)
        scratch.clear()


def _share(x: Array, batch: list[slice]) -> Array:
    spans = zip(batch, x.shape, strict=False)
    return x[tuple(span if size > 1 else slice(None) for span, size in spans)]
