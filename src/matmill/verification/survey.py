"""Finds the wrong elements: by working out all of them, or for large integer ones by probes."""

from __future__ import annotations

from functools import partial

import numpy as np

from matmill.dtypes import accumulator
from matmill.verification.modular import residues
from matmill.verification.product import Product
from matmill.verification.reference import Array, equals_exactly, integer_dots, spread

# One probe finds an error of half the modulus, such as the top bit, only if its own element there
# is odd: half the time. No error is harder to find, whether or not the modulus is prime.
PROBES = 40
_MOST_LINES = 64  # Rows, and columns, that are worked out in full once they fail a probe.
_MOST_BY_LOOPS = 1 << 27  # Multiplications of integers that take a fraction of a second.


class Survey:
    """`c`, `wrong` and `checked` have the shape `product.sizes`."""

    def __init__(self, product: Product, c: Array) -> None:
        self.product, self.c = product, c
        self.wrong, self.checked = np.zeros(c.shape, bool), np.zeros(c.shape, bool)
        self.is_probed = False
        self._random = np.random.default_rng()  # Unseeded, or the chance of a miss is no chance.
        if not c.size:
            return
        self.is_probed = _is_worth_probing(product)
        if self.is_probed:
            for matrix in range(len(c)):
                self._probe(matrix)
        else:
            self.wrong, self.checked[...] = _wrong_elements(product, c), True

    def _work_out(self, matrix: int, rows: Array, columns: Array) -> None:
        (a, b), where = self.product.operands(matrix), np.ix_(np.array([matrix]), rows, columns)
        part = Product.of(a[rows], b[:, columns], self.product.dtype, self.product.modulus)
        self.wrong[where], self.checked[where] = _wrong_elements(part, self.c[where]), True

    def _probe(self, matrix: int) -> None:
        (a, b), c = self.product.operands(matrix), self.c[matrix]
        rows = _wrong_rows(a, b, c, self.product, self._random)
        self.checked[matrix] = ~rows[:, None]
        if not rows.any():
            return
        columns = _wrong_rows(b.T, a.T, c.T, self.product, self._random)
        self.checked[matrix] |= ~columns
        self._work_out(matrix, self._some_of(rows), np.arange(len(columns)))
        if columns.any():
            self._work_out(matrix, np.arange(len(rows)), self._some_of(columns))

    def _some_of(self, is_suspect: Array) -> Array:
        suspects = np.flatnonzero(is_suspect)
        return suspects[spread(len(suspects), _MOST_LINES, self._random)]


def _wrong_elements(product: Product, c: Array) -> Array:
    wrong = np.empty(c.shape, bool)
    for place, rows, columns in product.tiles():
        wrong[place] = ~product.judge(rows, columns, c[place])
    return wrong


def _is_worth_probing(product: Product) -> bool:
    (count, m, n), k = product.sizes, product.k
    if product.dtype.kind not in "iu":  # Probes need exact subtraction.
        return False
    return count * m * n * k > _MOST_BY_LOOPS and m * n * k > PROBES * (m * k + k * n + m * n)


@np.errstate(all="ignore")
def _wrong_rows(a: Array, b: Array, c: Array, like: Product, random: np.random.Generator) -> Array:
    """Freivalds' check: C·t against A·(B·t), in the arithmetic of `like`."""
    dtype, modulus, word = like.dtype, like.modulus, accumulator(like.dtype)
    dots = partial(integer_dots, dtype=dtype, modulus=modulus)
    probes = random.integers(0, modulus or np.iinfo(word).max + 1, (PROBES, c.shape[1]), word)
    if modulus:
        held = residues(c.real, modulus)
    else:
        a, b, held = (x.real.astype(dtype, copy=False) for x in (a, b, c))
    differs = (dots(held, probes) != dots(a, dots(probes, b))).any(axis=1)
    return np.asarray(differs | ~equals_exactly(c, held).all(axis=1))
