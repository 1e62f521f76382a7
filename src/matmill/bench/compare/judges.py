"""Checks the results of one case: all of each, or a sample that is quick to fetch."""

from __future__ import annotations

from typing import Any

import numpy as np

from matmill.bench.compare.arenas import Arena
from matmill.bench.compare.cases import Case
from matmill.verification import verify
from matmill.verification.product import Product
from matmill.verification.reference import Array, Part, Reference, spread

_SAMPLED = (6, 6, 64)  # Matrices, rows and columns. Each row is a transfer of its own.
_SCHEME_EPS = 128  # Covers two levels of Strassen's scheme, and Winograd's inner products.


class WholeJudge:
    def __init__(self, case: Case, arena: Arena) -> None:
        self._case, self._arena = case, arena
        self._right: Array | None = None
        self.result: Array

    def fault(self, out: Any) -> str | None:
        case = self._case
        self.result = np.empty(case.shape, case.dtype)
        self._arena.read(out, 0, self.result)
        if self._right is not None and np.array_equal(self.result, self._right):
            return None
        report = verify(case.a, case.b, self.result, dtype=case.dtype)
        if report:
            self._right = self.result
            return None
        lines = str(report).removeprefix("wrong: ").splitlines()
        return "; ".join(filter(None, (lines[0], lines[1].strip(), report.pattern)))


class SampleJudge:
    def __init__(self, case: Case, arena: Arena) -> None:
        self._product, self._arena = Product.of(case.a, case.b, case.dtype), arena
        random = np.random.default_rng(0)
        counts = zip(self._product.sizes, _SAMPLED, strict=True)
        self._part = Part(*(spread(size, count, random) for size, count in counts))
        self._lines = self._product.lines(self._part)

    def fault(self, out: Any) -> str | None:
        (_, m, n), (matrices, rows, columns) = self._product.sizes, self._part
        found = np.empty((len(matrices), len(rows), n), self._product.dtype)
        for i, j in np.ndindex(found.shape[:2]):
            self._arena.read(out, int(matrices[i] * m + rows[j]) * n, found[i, j])
        found = found[..., columns]
        right = self._product.judge(*self._lines, found)
        if right.all():
            return None
        return self._product.reference(self._part).fault(found, self._part, right)


def is_within_a_schemes_bound(case: Case, arena: Arena, out: Any) -> bool:
    """Schemes that save multiplications spread the largest elements' rounding over all."""
    product = Product.of(case.a, case.b, case.dtype)
    c = np.empty(product.sizes, case.dtype)
    arena.read(out, 0, c)
    for place, rows, columns in product.tiles():
        reference = Reference(rows, columns, case.dtype)
        a, b = (abs(x.astype(complex)).max(axis=(1, 2), keepdims=True) for x in (rows, columns))
        reference.scale = (a + b) ** 2
        if not reference.accepts(c[place], _SCHEME_EPS).all():
            return False
    return True
