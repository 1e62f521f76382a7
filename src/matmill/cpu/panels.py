"""Runs a product in panels, so that copies of its operands stay small."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from matmill.cpu.layouts import Array, problem_of, views
from matmill.cpu.scratch import Scratch
from matmill.dtypes import DType
from matmill.panels import OUT, SIDES, A, B, Panels
from matmill.problem import Problem, Shape

#: Panels of a and of b, along K: the sum of their products is one panel of the result.
Terms: TypeAlias = list[tuple[Array, Array]]

_SMALL_ELEMENTS = 1 << 13  # Too few to repay folding or cutting.
_CACHED_BYTES = 4 << 20  # Copies this small are read again before they leave the cache.
_CACHING_TOLL = 1.1  # How much more may be copied for the sake of that.
_EQUALLY = 1, 1, 1


class Copying(NamedTuple):
    problem: Problem  # Folded.
    panels: Panels | None  # None where it is whole.
    sides: Shape  # A panel's M, N and K.
    held: int  # Elements in one panel of a, b and out.
    copied: int  # And in all of them.

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.panels.count if self.panels else 1


def cut(problem: Problem, element_bytes: int) -> Copying:
    """For work that needs `element_bytes` of scratch for each element of a panel."""
    p = problem.folded()
    held = p.k * (p.a.distinct * p.m + p.b.distinct * p.n) + p.count * p.m * p.n
    if held * element_bytes <= _CACHED_BYTES and p.memory_limit is None:
        return Copying(p, None, (p.m, p.n, p.k), held, held)
    return _cut(p, element_bytes, _CACHING_TOLL * held)


@functools.lru_cache(1024)
def _cut(p: Problem, element_bytes: int, allowed: float) -> Copying:
    def footprint(panels: Panels) -> int:
        return element_bytes * sum(map(panels.elements, SIDES))

    panels = Panels.of(p).within(p.scratch_limit, footprint, _EQUALLY)
    while footprint(panels) > _CACHED_BYTES and (half := panels.halved(_EQUALLY)):
        if half.cost(_EQUALLY) > allowed:
            break
        panels = half
    held, copied = footprint(panels) // element_bytes, int(panels.cost(_EQUALLY))
    return Copying(p, panels, panels.steps[-3:], held, copied)


def in_panels(
    multiply: Callable[[Terms, DType, Array, Scratch], None],
    element_bytes: int,
    a: Array,
    b: Array,
    dtype: DType,
    out: Array,
) -> None:
    """Calls `multiply(terms, dtype, panel, scratch)` for each panel of `out`."""
    size = a.size + b.size + out.size
    if size <= _SMALL_ELEMENTS:
        multiply([(a, b)], dtype, out, Scratch(0))
        return
    problem = problem_of(a, b, dtype, out)
    copying = cut(problem, element_bytes)
    scratch = Scratch(copying.held * element_bytes)
    if size == copying.held and copying.problem.count == problem.count:
        multiply([(a, b)], dtype, out, scratch)  # Nothing to cut, fold or leave unexpanded.
        return
    panels = copying.panels or Panels.of(copying.problem)
    for _, terms, target in result_panels(panels, *views(copying.problem, a, b, out)):
        multiply(terms, dtype, target, scratch)
        scratch.clear()


def result_panels(
    panels: Panels, a: Array, b: Array, out: Array
) -> Iterator[tuple[Shape, Terms, Array]]:
    """Each panel of `out`, after where it starts and the terms that it is the sum of."""
    for corner, along_k in itertools.groupby(panels, lambda panel: panel[0][:-1]):
        terms = [(a[panels.index(A, x)], b[panels.index(B, x)]) for x, _ in along_k]
        yield corner, terms, out[panels.index(OUT, corner)]
