"""One reading of three arrays as a product, and how well a result fits it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from matmill.checker.settings import Size
from matmill.dtypes import FLOAT32, HALVES, DType, is_integer

Array: TypeAlias = NDArray[Any]
Layout: TypeAlias = tuple[bool, bool, bool]  # Whether A, B and C are column-major.

A, B, C = range(3)
ALPHA, BETA = 2, 3
ROW_MAJOR: Layout = False, False, False
#: Whether one A, or one B, serves a whole batch.
SHARINGS = (False, False), (False, True), (True, False)
#: The commonest first.
LAYOUTS: list[Layout] = sorted(
    itertools.product((False, True), (False, True), (False, True)),
    key=lambda x: (sum(x) % 3, x[C], x[A]),
)


class Values(NamedTuple):
    """Each array's memory, from its pointer on."""

    a: Array
    b: Array
    before: Array  # Of C.
    after: Array
    written: Array


def random_values(
    count: int, dtypes: tuple[DType, ...], which: int, k: int, is_hard: bool, seed: int
) -> Array:
    """Small whole numbers, which any order sums exactly; or hard ones, to test the sums' type."""
    random, dtype = np.random.default_rng([which, seed]), dtypes[which]
    if is_hard and not is_integer(dtype):
        return random.standard_normal(count).astype(dtype)
    most = 2 if any(x in HALVES for x in dtypes) else 30
    if is_hard:
        room = np.iinfo(dtypes[C]).max // 2 if dtypes[C].kind in "iu" else 1 << 22
        most = max(2, min(int((room / k) ** 0.5), 1 if dtype.kind == "b" else np.iinfo(dtype).max))
        return random.integers(most // 2, most + 1, count).astype(dtype)
    signs = random.integers(0, 2, count, np.int8) * 2 - 1 if dtype.kind not in "ub" else 1
    return np.asarray(random.integers(1, most + 1, count, np.int8) * signs).astype(dtype)


@dataclass(frozen=True)
class Product:
    size: Size
    names: tuple[str, str, str]
    dtypes: tuple[DType, DType, DType]
    layout: Layout = ROW_MAJOR
    pitches: tuple[int, int, int] = (0, 0, 0)  # In elements; 0 where lines have no gaps.
    shared: tuple[bool, bool] = SHARINGS[0]
    alpha: float = 1
    beta: float = 0
    strides: tuple[int, int, int] = (0, 0, 0)  # Between matrices; 0 where they have no gaps.

    def shape(self, which: int) -> tuple[int, int]:
        m, k, n, _ = self.size
        return ((m, k), (k, n), (m, n))[which]

    def _line_length(self, which: int) -> int:
        return self.shape(which)[not self.layout[which]]

    def pitch(self, which: int) -> int:
        return self.pitches[which] or self._line_length(which)

    def matrix_stride(self, which: int) -> int:
        return self.strides[which] or self.pitch(which) * self.shape(which)[self.layout[which]]

    def span(self, which: int) -> int:
        """Elements, from the first to the last."""
        matrices = 1 if which != C and self.shared[which] else self.size.batch
        lines = self.shape(which)[self.layout[which]]
        last = (matrices - 1) * self.matrix_stride(which) + (lines - 1) * self.pitch(which)
        return last + self._line_length(which)

    def span_bytes(self, which: int) -> int:
        return self.span(which) * self.dtypes[which].itemsize

    def view(self, which: int, memory: Array) -> Array:
        """As a batch of matrices."""
        assert len(memory) >= self.span(which)
        steps = (1, self.pitch(which)) if self.layout[which] else (self.pitch(which), 1)
        between = 0 if which != C and self.shared[which] else self.matrix_stride(which)
        strides = [step * memory.strides[0] for step in (between, *steps)]
        items = memory.view(f"V{memory.itemsize}")  # as_strided does not know bfloat16.
        shape = self.size.batch, *self.shape(which)
        return np.lib.stride_tricks.as_strided(items, shape, strides).view(memory.dtype)

    def fits(self, counts: Iterable[int]) -> bool:
        has_room = all(self.span(which) <= count for which, count in enumerate(counts))
        return has_room and all(self.pitch(x) >= self._line_length(x) for x in (A, B, C))

    @property
    def least_bytes(self) -> int:
        a, b, c = map(self.span_bytes, (A, B, C))
        return a + b + (2 * c if self.beta else c)

    @property
    def wide(self) -> DType:
        return np.dtype(np.int64 if all(map(is_integer, self.dtypes)) else np.float64)

    @np.errstate(all="ignore")
    def finished(self, sums: Array, before: Array) -> Array:
        total = sums * sums.dtype.type(self.alpha)
        if self.beta:
            total += before.astype(sums.dtype) * sums.dtype.type(self.beta)
        return np.asarray(total).astype(self.dtypes[C])

    def sums(self, a: Array, b: Array, *, exactly: bool = True) -> Array:
        """Of all of C. Unless they must be `exactly` so, narrow floats are summed in float32."""
        is_narrow = not (exactly or is_integer(self.dtypes[C]) or self.dtypes[C].itemsize > 4)
        dtype = FLOAT32 if is_narrow else self.wide
        a, b = self.view(A, a).astype(dtype), self.view(B, b).astype(dtype)
        # NumPy multiplies integers slowly.
        if dtype.kind == "i" and int(abs(a).max()) * int(abs(b).max()) * self.size.k < 2**53:
            return np.asarray(a.astype(float) @ b.astype(float)).astype(dtype)
        return np.asarray(a @ b)

    def expected(self, values: Values) -> Array:
        return self.finished(self.sums(values.a, values.b), self.view(C, values.before))

    def relaid(self) -> Iterator[Product]:
        return (replace(self, layout=layout) for layout in LAYOUTS)

    def __str__(self) -> str:
        a, b, c = self.names
        formula = f"{c} = {'alpha * ' * (self.alpha != 1)}{a} @ {b}"
        formula += f" + {'beta * ' * (self.beta != 1)}{c}" * (self.beta != 0)
        types = " and ".join(dict.fromkeys(x.name for x in self.dtypes))
        columns = [name for name, is_so in zip(self.names, self.layout, strict=True) if is_so]
        uniform = {0: "row-major", 3: "column-major"}
        order = uniform.get(len(columns), f"with {' and '.join(columns)} column-major")
        shared = (
            f", the same {self.names[x]} for the whole batch" * self.shared[x] for x in (A, B)
        )
        return f"{formula} in {types}, {order}{''.join(shared)}"


def some_of(chosen: Array, count: int) -> Array:
    """The positions of up to so many of the true ones."""
    positions = np.flatnonzero(chosen)
    if len(positions) <= count:
        return positions
    return np.sort(positions[np.random.default_rng(0).integers(len(positions), size=count)])


class Sample:
    """Some elements of C, by their positions in memory. Those outside the matrices are dropped."""

    def __init__(self, product: Product, values: Values, positions: Array) -> None:
        self.product, self.values, self.asked = product, values, len(positions)
        matrix, rest = np.divmod(positions, product.matrix_stride(C))
        i, j = np.divmod(rest, product.pitch(C))[:: -1 if product.layout[C] else 1]
        inside = (matrix < product.size.batch) & (i < product.size.m) & (j < product.size.n)
        self.matrix, self.i, self.j = matrix[inside], i[inside], j[inside]
        self.got, self.before = values.after[positions[inside]], values.before[positions[inside]]

    @functools.cached_property
    def rows(self) -> Array:
        return self.product.view(A, self.values.a)[self.matrix, self.i].astype(self.product.wide)

    @functools.cached_property
    def columns(self) -> Array:
        return self.product.view(B, self.values.b)[self.matrix, :, self.j].astype(self.product.wide)

    @functools.cached_property
    def terms(self) -> Array:
        return np.asarray(self.rows * self.columns)

    def matches(self, sums: Array) -> Array:
        return np.asarray(self.product.finished(sums, self.before) == self.got)

    def share_of(self, sums: Array | None = None) -> float:
        """That these sums, by default the true ones, would give."""
        matches = self.matches(self.terms.sum(1) if sums is None else sums)
        return float(matches.sum() / max(self.asked, 1))


def likely_betas(beta: float | None, has_others: bool, reads_c: bool) -> list[float]:
    """`beta` is what it was passed, if it takes one. That may scale another input than C."""
    return [int(reads_c), int(not reads_c)] if beta is None else [beta, *[0] * has_others]


def best_fit(products: Iterable[Product], values: Values) -> tuple[Product | None, float]:
    """The first that most of the written elements agree with, and their share."""
    positions, counts = some_of(values.written, 96), [len(x) for x in values[:3]]
    best, most = None, -1.0
    for product in (x for x in products if x.fits(counts)):
        share = Sample(product, values, positions).share_of()
        if share > most + 0.1 or share == 1:  # A few agree by chance.
            best, most = product, share
        if share == 1:
            break
    return best, most
