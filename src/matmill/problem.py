"""Shapes, strides and types, checked once. Knows no array library and no device."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from matmill.dtypes import FLOAT32, HALVES, WIDE, Casting, DType, accumulator, result_dtype

Shape: TypeAlias = tuple[int, ...]

VECTOR_BYTES = 16  # The widest load that a GPU thread has; finer alignment changes no plan.
SECTOR_BYTES = 32  # The least that a GPU reads or writes.
_SIGNATURE = "(n?,k),(k,m?)->(n?,m?)"


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def round_up(x: int, multiple: int) -> int:
    return ceil_div(x, multiple) * multiple


def alignment_of(*byte_counts: int) -> int:
    """The largest power of two, up to VECTOR_BYTES, that divides every count."""
    return math.gcd(VECTOR_BYTES, *byte_counts)


def dense_strides(shape: Sequence[int], unit: int = 1) -> Shape:
    """The strides of a row-major array with no gaps."""
    return tuple(unit * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class ArraySpec:
    """An array without its values. Strides and alignment are in bytes."""

    shape: Shape
    strides: Shape
    dtype: DType
    alignment: int = VECTOR_BYTES

    @classmethod
    def dense(cls, shape: Shape, dtype: DType) -> ArraySpec:
        return cls(shape, dense_strides(shape, dtype.itemsize), dtype)

    def compacted(self) -> ArraySpec:
        """A dense copy, in which broadcast axes stay broadcast."""
        stored = [size if step else 1 for size, step in zip(self.shape, self.strides, strict=True)]
        dense = zip(dense_strides(stored, self.dtype.itemsize), self.strides, strict=True)
        return ArraySpec(self.shape, tuple(new if old else 0 for new, old in dense), self.dtype)

    @functools.cached_property
    def element_strides(self) -> Shape:
        return tuple(stride // self.dtype.itemsize for stride in self.strides)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def axes(self) -> list[tuple[int, int]]:
        """Size and stride of each axis that has more than one position."""
        return [axis for axis in zip(self.shape, self.strides, strict=True) if axis[0] > 1]

    @property
    def extent(self) -> tuple[int, int]:
        """The bytes that it spans, from its pointer: first, and one past the last."""
        reaches = [(size - 1) * stride for size, stride in self.axes]
        low = sum(reach for reach in reaches if reach < 0)
        return low, sum(reaches) - low + self.dtype.itemsize

    @property
    def is_aligned(self) -> bool:
        """Whether every element lies on a multiple of its own size."""
        strides = (stride for _, stride in self.axes)
        return math.gcd(self.alignment, *strides) % self.dtype.itemsize == 0


@dataclass(frozen=True)
class Matrices:
    """A batch of matrices. Strides are in elements, and 0 along an axis of one."""

    dtype: DType
    rows: int
    cols: int
    row_stride: int
    col_stride: int
    batch: Shape
    batch_strides: Shape
    alignment: int

    @property
    def T(self) -> Matrices:  # noqa: N802 (NumPy's name)
        return Matrices(
            self.dtype, self.cols, self.rows, self.col_stride, self.row_stride,
            self.batch, self.batch_strides, self.alignment,
        )  # fmt: skip

    @property
    def distinct(self) -> int:
        """How many matrices are stored: a broadcast one counts once."""
        return math.prod(n for n, step in zip(self.batch, self.batch_strides, strict=True) if step)

    @property
    def stored_bytes(self) -> int:
        rows = self.rows if self.row_stride else min(self.rows, 1)
        cols = self.cols if self.col_stride else min(self.cols, 1)
        return self.distinct * rows * cols * self.dtype.itemsize

    @property
    def end(self) -> int:
        """The elements from its pointer to one past the last in memory."""
        sizes = (self.rows, self.cols, *self.batch)
        strides = (self.row_stride, self.col_stride, *self.batch_strides)
        return 1 + sum((n - 1) * step for n, step in zip(sizes, strides, strict=True) if step > 0)

    @property
    def is_row_major(self) -> bool:
        """Whether walking along a row is the shorter step through memory."""
        return not self.row_stride or 0 < abs(self.col_stride) <= abs(self.row_stride)

    @property
    def is_scattered(self) -> bool:
        """Whether each element of a matrix lies in a sector of its own."""
        steps = [abs(step) for step in (self.row_stride, self.col_stride) if step]
        return min(steps, default=0) * self.dtype.itemsize >= SECTOR_BYTES

    def vector_width(self, most: int) -> int:
        """Elements in one aligned access along a row: `most`, if that fits a vector, or else 1."""
        size = self.dtype.itemsize
        width = min(most, VECTOR_BYTES // size)
        steps = (stride * size for stride in (self.row_stride, *self.batch_strides))
        fits = self.col_stride == 1 and alignment_of(self.alignment, *steps) >= width * size
        return width if fits else 1


@dataclass(frozen=True)
class Problem:
    """`out = alpha * (a @ b) + beta * out`, over a batch of at least one axis."""

    a: Matrices
    b: Matrices
    out: Matrices
    dtype: DType
    has_alpha: bool = False
    has_beta: bool = False
    allows_tf32: bool = False
    modulus: int = 0  # If not 0, the operands are not cast, and the true value is reduced by it.
    swapped: bool = False  # `a` lies at the caller's second operand, and `b` at the first.
    memory_limit: int | None = None

    @property
    def m(self) -> int:
        return self.out.rows

    @property
    def n(self) -> int:
        return self.out.cols

    @property
    def k(self) -> int:
        return self.a.cols

    @property
    def batch(self) -> Shape:
        return self.out.batch

    @property
    def count(self) -> int:
        return math.prod(self.batch)

    @property
    def sum_dtype(self) -> DType:
        return WIDE if self.modulus else accumulator(self.dtype)

    @property
    def is_of_halves(self) -> bool:
        """Also where their sums are kept in float32."""
        from_halves = self.a.dtype in HALVES and self.b.dtype in HALVES
        return self.dtype in HALVES or (from_halves and self.dtype == FLOAT32)

    @property
    def multiplications(self) -> int:
        return self.count * self.m * self.n * self.k

    @property
    def stored_bytes(self) -> int:
        """What any method must move: the operands and the result, once each."""
        return self.a.stored_bytes + self.b.stored_bytes + self.out.stored_bytes

    @property
    def scratch_limit(self) -> int:
        usual = min(max(64 << 20, self.stored_bytes * 3 // 2), 4 << 30)
        return usual if self.memory_limit is None else min(usual, self.memory_limit)

    def transposed(self) -> Problem:
        """The same work, as `out.T = b.T @ a.T`."""
        return replace(self, a=self.b.T, b=self.a.T, out=self.out.T, swapped=not self.swapped)

    def __str__(self) -> str:
        batch = f"{self.count:,} × " if self.count != 1 else ""
        a, b = f"{self.m}×{self.k} {self.a.dtype}", f"{self.k}×{self.n} {self.b.dtype}"
        return f"{batch}({a}) @ ({b}) -> {self.dtype}" + f" modulo {self.modulus}" * bool(
            self.modulus
        )


def result_shape(a: Shape, b: Shape, out: Shape | None = None) -> Shape:
    """The shape of `a @ b`, or of an `out` that it broadcasts to; else NumPy's error."""
    shapes = f"shapes {a} and {b}"
    for index, shape in enumerate((a, b)):
        if not shape:
            raise ValueError(
                f"matmul: Input operand {index} does not have enough dimensions (has 0, gufunc "
                f"core with signature {_SIGNATURE} requires 1): {shapes}; use * for a scalar"
            )
    inner = b[-2] if len(b) > 1 else b[0]
    if a[-1] != inner:
        fitting = (*b[:-2], a[-1], b[-1]) if len(b) > 1 else (a[-1],)
        raise ValueError(
            f"matmul: Input operand 1 has a mismatch in its core dimension 0, with gufunc "
            f"signature {_SIGNATURE} (size {inner} is different from {a[-1]}): {shapes}; "
            f"a second operand of shape {fitting} would fit"
        )
    batch = _broadcast(a[:-2], b[:-2])
    if batch is None:
        raise ValueError(
            f"matmul: operands could not be broadcast together with {shapes}: before the last "
            "two axes, sizes must be equal or 1"
        )
    core = a[-2:-1] + (b[-1:] if len(b) > 1 else ())
    if out is None:
        return batch + core
    split = len(out) - len(core)
    if split < 0:
        fault = "Output operand 0 does not have enough dimensions"
    elif out[split:] != core:
        fault = "Output operand 0 has a mismatch in its core dimension"
    elif _broadcast(batch, out[:split]) != (1,) * (len(batch) - split) + out[:split]:
        fault = "operands could not be broadcast together with a non-broadcastable output"
    else:
        return out
    raise ValueError(f"matmul: {fault}: out has shape {out}, and {shapes} give {batch + core}")


def _broadcast(a: Shape, b: Shape) -> Shape | None:
    rank = max(len(a), len(b))
    pairs = list(zip((1,) * (rank - len(a)) + a, (1,) * (rank - len(b)) + b, strict=True))
    if any(x != y and 1 not in (x, y) for x, y in pairs):
        return None
    return tuple(y if x == 1 else x for x, y in pairs)


def check(
    a: ArraySpec, b: ArraySpec, out: ArraySpec | None, dtype: DType | None, casting: Casting
) -> tuple[ArraySpec, DType]:
    """The result (`out`, or a new dense array) and the type of the arithmetic."""
    dtype = result_dtype(a.dtype, b.dtype, out.dtype if out else None, dtype, casting)
    shape = result_shape(a.shape, b.shape, out.shape if out else None)
    if out and out.nbytes and any(stride == 0 for _, stride in out.axes):
        raise ValueError("out is a broadcast view, whose elements share memory: pass a copy")
    return out or ArraySpec.dense(shape, dtype), dtype


def pose(
    a: ArraySpec, b: ArraySpec, out: ArraySpec, dtype: DType, has_alpha: bool, has_beta: bool
) -> Problem:
    """Checked arrays as a problem, with as few batch axes as their strides allow."""
    has_rows, has_cols = len(a.shape) > 1, len(b.shape) > 1
    batch = out.shape[: len(out.shape) - has_rows - has_cols]
    matrices = (
        _as_matrices(a, has_rows, True, batch),
        _as_matrices(b, True, has_cols, batch),
        _as_matrices(out, has_rows, has_cols, batch),
    )
    first, second, result = merge_batch_axes(matrices)
    return Problem(first, second, result, dtype, has_alpha, has_beta)


def _as_matrices(spec: ArraySpec, has_rows: bool, has_cols: bool, batch: Shape) -> Matrices:
    axes = [
        (size, stride // spec.dtype.itemsize if size > 1 else 0)
        for size, stride in zip(spec.shape, spec.strides, strict=True)
    ]
    cols, col_stride = axes.pop() if has_cols else (1, 0)
    rows, row_stride = axes.pop() if has_rows else (1, 0)
    padded = [0] * len(batch) + [stride for _, stride in axes]
    strides = tuple(padded[len(axes) :])
    return Matrices(spec.dtype, rows, cols, row_stride, col_stride, batch, strides, spec.alignment)


def merge_batch_axes(group: Sequence[Matrices]) -> list[Matrices]:
    """Drop batch axes of one, and join neighbours that all of `group` walk through evenly."""
    sizes: list[int] = []
    steps: list[Shape] = []
    for axis, size in enumerate(group[0].batch):
        step = tuple(matrices.batch_strides[axis] for matrices in group)
        if steps and steps[-1] == tuple(size * stride for stride in step) and size != 1:
            sizes[-1], steps[-1] = sizes[-1] * size, step
        elif size != 1:
            sizes.append(size)
            steps.append(step)
    if not sizes:
        sizes, steps = [1], [(0,) * len(group)]
    return [
        replace(matrices, batch=tuple(sizes), batch_strides=strides)
        for matrices, strides in zip(group, zip(*steps, strict=True), strict=True)
    ]
