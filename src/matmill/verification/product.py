"""Two host operands of any rank, as a batch of matrix products."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from matmill.dtypes import DType, is_integer
from matmill.verification.reference import Array, Part, Reference
from matmill.verification.tolerance import rounding_explains

_TILE_SIDE = 1024


@dataclass(frozen=True)
class Product:
    """Both operands have the same batch axes, one at least. Matrices are numbered through them."""

    a: Array
    b: Array
    dtype: DType
    modulus: int | None = None

    @classmethod
    def of(cls, a: Array, b: Array, dtype: DType, modulus: int | None = None) -> Product:
        a, b = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2], (1,))
        a, b = (np.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b))
        return cls(a, b, dtype, modulus)

    @property
    def batch(self) -> tuple[int, ...]:
        return self.a.shape[:-2]

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The result's matrices, rows and columns."""
        return math.prod(self.batch), self.a.shape[-2], self.b.shape[-1]

    @property
    def k(self) -> int:
        return int(self.a.shape[-1])

    def operands(self, matrix: int) -> tuple[Array, Array]:
        where = np.unravel_index(matrix, self.batch)
        return self.a[where], self.b[where]

    def lines(self, part: Part) -> tuple[Array, Array]:
        """The rows of A and the columns of B that a part is made from."""
        # Flat positions: NumPy 2.4's unravel_index is wrong for a column of over 8,192.
        where = [axis[:, None] for axis in np.unravel_index(part.matrices, self.batch)]
        return self.a[(*where, part.rows)], self.b.mT[(*where, part.columns)]

    def reference(self, part: Part) -> Reference:
        return Reference(*self.lines(part), self.dtype, self.modulus)

    def tiles(self) -> Iterator[tuple[tuple[slice, slice, slice], Array, Array]]:
        """All of the result, in places that take little memory, each with its rows and columns."""
        count, m, n = self.sizes
        height, width = min(m, _TILE_SIDE), min(n, _TILE_SIDE)
        each = max(1, _TILE_SIDE**2 // (height * width + (height + width) * self.k))
        for first, i, j in itertools.product(
            range(0, count, each), range(0, m, height), range(0, n, width)
        ):
            last, down, across = min(first + each, count), slice(i, i + height), slice(j, j + width)
            # A lone matrix may be large, and its lines are not copied.
            matrices = np.arange(first, last) if each > 1 else first
            where: tuple[Any, ...] = np.unravel_index(matrices, self.batch)
            rows, columns = self.a[(*where, down)], self.b.mT[(*where, across)]
            if each == 1:
                rows, columns = rows[None], columns[None]
            yield (slice(first, last), down, across), rows, columns

    def judge(self, rows: Array, columns: Array, found: Array) -> Array:
        """Which of the products of these rows with these columns are right in `found`."""
        if is_integer(self.dtype):
            return Reference(rows, columns, self.dtype, self.modulus).accepts(found, 0)
        return rounding_explains(rows, columns, found, self.dtype)

    def accepts(self, c: Array, part: Part) -> bool:
        """Whether all of a part is right, in a result of shape `sizes`."""
        # One element is enough to rule out most wrong guesses.
        middle = Part(*(axis[len(axis) // 2 :][:1] for axis in part))
        return all(self.judge(*self.lines(x), c[np.ix_(*x)]).all() for x in (middle, part))
