"""Shapes, strides and types, checked once. Knows no array library and no device.

These are values, and nothing changes them. They are not frozen because a first-seen shape makes
several, and a frozen dataclass takes five times as long to make.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import NamedTuple, TypeAlias

from matmill.dtypes import FLOAT32, HALVES, WIDE, DType, accumulator

Shape: TypeAlias = tuple[int, ...]
Nest: TypeAlias = tuple[tuple[int, int], ...]  # The sizes and strides of axes that count as one.

VECTOR_BYTES = 16  # The widest load that a GPU thread has; finer alignment changes no plan.
SECTOR_BYTES = 32  # The least that a GPU reads or writes.
CACHE_LINE_BYTES = 128
ALWAYS_ALLOWED_SCRATCH = 64 << 20
MOST_SCRATCH = 4 << 30
_SIGNATURE = "(n?,k),(k,m?)->(n?,m?)"


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def round_up(x: int, multiple: int) -> int:
    return x + -x % multiple


def alignment_of(*byte_counts: int) -> int:
    """The largest power of two, up to VECTOR_BYTES, that divides every count."""
    return math.gcd(VECTOR_BYTES, *byte_counts)


def dense_strides(shape: Sequence[int], unit: int = 1) -> Shape:
    """The strides of a row-major array with no gaps."""
    strides: Shape = ()
    for size in shape[::-1]:
        strides = (unit, *strides)
        unit *= size
    return strides


def joined_axes(shape: Sequence[int], strides: Sequence[int]) -> Nest:
    """The fewest axes that walk the same way. There is at least one."""
    axes: list[tuple[int, int]] = []
    for size, stride in zip(shape, strides, strict=True):
        if size != 1:
            is_joined = axes and axes[-1][1] == size * stride
            axes.append((size * axes.pop()[0] if is_joined else size, stride))
    return tuple(axes) or ((1, 0),)


def repeats_elements(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """As a broadcast view does."""
    axes = zip(shape, strides, strict=False)
    return 0 in strides and any(not step and size > 1 for size, step in axes) and 0 not in shape


def overlap(at: int, extent: tuple[int, int], other_at: int, other: tuple[int, int]) -> bool:
    """Whether two arrays' extents meet, when the arrays lie at these addresses."""
    return at + extent[0] < other_at + other[1] and other_at + other[0] < at + extent[1]


@dataclass(slots=True, unsafe_hash=True)
class ArraySpec:
    """An array without its values. Strides and alignment are in bytes."""

    shape: Shape
    strides: Shape
    dtype: DType
    alignment: int = VECTOR_BYTES
    is_conjugated: bool = False  # Its values are the conjugates of what its memory holds.

    @classmethod
    def dense(cls, shape: Shape, dtype: DType) -> ArraySpec:
        return cls(shape, dense_strides(shape, dtype.itemsize), dtype)

    def compacted(self) -> ArraySpec:
        """A dense copy, in which broadcast axes stay broadcast."""
        stored = [size if step else 1 for size, step in zip(self.shape, self.strides, strict=True)]
        dense = zip(dense_strides(stored, self.dtype.itemsize), self.strides, strict=True)
        return ArraySpec(self.shape, tuple(new if old else 0 for new, old in dense), self.dtype)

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
        size = self.dtype.itemsize
        return math.gcd(self.alignment, *self.strides) % size == 0 or (
            math.gcd(self.alignment, *(stride for _, stride in self.axes)) % size == 0
        )


@dataclass(slots=True, unsafe_hash=True)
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
        return math.prod(compress(self.batch, self.batch_strides))

    @property
    def stored_bytes(self) -> int:
        rows = self.rows if self.row_stride else min(self.rows, 1)
        cols = self.cols if self.col_stride else min(self.cols, 1)
        return self.distinct * rows * cols * self.dtype.itemsize

    @property
    def end(self) -> int:
        """The elements from its pointer to one past the last in memory."""
        down, across = (self.rows - 1) * self.row_stride, (self.cols - 1) * self.col_stride
        end = 1 + (down if down > 0 else 0) + (across if across > 0 else 0)
        for axis, stride in enumerate(self.batch_strides):
            if stride > 0:
                end += (self.batch[axis] - 1) * stride
        return end

    @property
    def has_dense_rows(self) -> bool:
        """Whether a matrix lies row after row, with no gap."""
        return (self.row_stride, self.col_stride) == (self.cols * (self.rows > 1), self.cols > 1)

    @property
    def is_row_major(self) -> bool:
        """Whether walking along a row is the shorter step through memory."""
        return not self.row_stride or 0 < abs(self.col_stride) <= abs(self.row_stride)


class Structure(NamedTuple):
    """What sets a product apart from an ordinary one. Each pair is for `a` and for `b`."""

    conjugates: tuple[bool, bool] = (False, False)
    is_gram: bool = False  # Their memories are each other's transposes.
    is_invariant: bool = False  # The order of summing may depend only on K and the types.
    #: "m" or "k". Each matrix of the batch then takes only its group's part of that axis.
    ragged: str = ""
    offset_type: str = "int32"  # Of the groups' ends.
    #: Of the lines and of K, for an operand whose own strides are then only those of a dense copy.
    nests: tuple[tuple[Nest, Nest] | None, tuple[Nest, Nest] | None] = (None, None)

    @property
    def is_hermitian(self) -> bool:
        return self.is_gram and self.conjugates[0] != self.conjugates[1]

    @property
    def is_indivisible(self) -> bool:
        """Whether strides alone do not say where a part of it lies."""
        return bool(self.ragged) or any(self.nests)

    def swapped(self) -> Structure:
        return self._replace(conjugates=self.conjugates[::-1], nests=self.nests[::-1])


ORDINARY = Structure()


@dataclass(slots=True, unsafe_hash=True)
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
    structure: Structure = ORDINARY
    m: int = field(init=False, compare=False)
    n: int = field(init=False, compare=False)
    k: int = field(init=False, compare=False)
    batch: Shape = field(init=False, compare=False)
    count: int = field(init=False, compare=False)  # Of matrices.

    def __post_init__(self) -> None:
        out = self.out
        self.m, self.n, self.k = out.rows, out.cols, self.a.cols
        self.batch, self.count = out.batch, math.prod(out.batch)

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
        return (1 if self.structure.ragged else self.count) * self.m * self.n * self.k

    @property
    def stored_bytes(self) -> int:
        """What any method must move: the operands and the result, once each."""
        return self.a.stored_bytes + self.b.stored_bytes + self.out.stored_bytes

    @property
    def scratch_limit(self) -> int:
        usual = min(max(ALWAYS_ALLOWED_SCRATCH, self.stored_bytes * 3 // 2), MOST_SCRATCH)
        return usual if self.memory_limit is None else min(usual, self.memory_limit)

    def over(self, a: Matrices, b: Matrices, out: Matrices, *, swaps: bool = False) -> Problem:
        """The same arithmetic on other matrices."""
        structure = self.structure
        if structure is not ORDINARY:
            structure = structure.swapped() if swaps else structure
            if (out.rows, out.cols) != (self.m, self.n):
                structure = structure._replace(is_gram=False)
        return Problem(
            a, b, out, self.dtype, self.has_alpha, self.has_beta, self.allows_tf32, self.modulus,
            self.swapped != swaps, self.memory_limit, structure,
        )  # fmt: skip

    def transposed(self) -> Problem:
        """The same work, as `out.T = b.T @ a.T`."""
        return self.over(self.b.T, self.a.T, self.out.T, swaps=True)

    def folded(self) -> Problem:
        """The same work in fewer, larger products, with a row-major result where it has rows.

        Matrices that share an operand and follow each other row on row are one tall matrix.
        """
        p, structure = self, self.structure
        if structure is not ORDINARY and structure.is_indivisible:
            return p
        if 0 in p.b.batch_strides and p.count > 1:
            p = _fold_rows(p)
        if structure.is_invariant:  # Swapping the operands can change how a sum is rounded.
            return p
        if 0 in p.a.batch_strides and p.count > 1:
            p = _fold_rows(p.transposed()).transposed()
        return p if p.n == 1 or p.out.is_row_major else p.transposed()

    def __str__(self) -> str:
        batch = f"{self.count:,} × " if self.count != 1 else ""
        a, b = f"{self.m}×{self.k} {self.a.dtype}", f"{self.k}×{self.n} {self.b.dtype}"
        modulo = f" modulo {self.modulus}" if self.modulus else ""
        return f"{batch}({a}) @ ({b}) -> {self.dtype}{modulo}"


def _fold_rows(problem: Problem) -> Problem:
    a, b, out = problem.a, problem.b, problem.out
    for axis in reversed(range(len(problem.batch))):
        size, steps = problem.batch[axis], (a.batch_strides[axis], out.batch_strides[axis])
        follows = a.rows == 1 or steps == (a.rows * a.row_stride, a.rows * out.row_stride)
        if size > 1 and not b.batch_strides[axis] and follows:
            rows, batch = a.rows * size, (*problem.batch[:axis], 1, *problem.batch[axis + 1 :])
            a_step, out_step = steps if a.rows == 1 else (a.row_stride, out.row_stride)
            a = Matrices(
                a.dtype, rows, a.cols, a_step, a.col_stride, batch, a.batch_strides, a.alignment
            )
            out = Matrices(
                out.dtype,
                rows,
                out.cols,
                out_step,
                out.col_stride,
                batch,
                out.batch_strides,
                out.alignment,
            )
            return _fold_rows(problem.over(*merge_batch_axes(a, b, out)))
    return problem


def result_shape(a: Shape, b: Shape, out: Shape | None = None) -> Shape:
    """The shape of `a @ b`, or of an `out` that it broadcasts to; else NumPy's error."""
    if not (a and b):
        raise ValueError(
            f"matmul: Input operand {int(bool(a))} does not have enough dimensions (has 0, gufunc "
            f"core with signature {_SIGNATURE} requires 1): shapes {a} and {b}; use * for a scalar"
        )
    inner = b[-2] if len(b) > 1 else b[0]
    if a[-1] != inner:
        fitting = (*b[:-2], a[-1], b[-1]) if len(b) > 1 else (a[-1],)
        raise ValueError(
            f"matmul: Input operand 1 has a mismatch in its core dimension 0, with gufunc "
            f"signature {_SIGNATURE} (size {inner} is different from {a[-1]}): shapes {a} and "
            f"{b}; a second operand of shape {fitting} would fit"
        )
    batch = broadcast(a[:-2], b[:-2])
    if batch is None:
        raise ValueError(
            f"matmul: operands could not be broadcast together with shapes {a} and {b}: before "
            "the last two axes, sizes must be equal or 1"
        )
    core = a[-2:-1] + (b[-1:] if len(b) > 1 else ())
    if out is None:
        return batch + core
    split = len(out) - len(core)
    if split < 0:
        fault = "Output operand 0 does not have enough dimensions"
    elif out[split:] != core:
        fault = "Output operand 0 has a mismatch in its core dimension"
    elif broadcast(batch, out[:split]) != (1,) * (len(batch) - split) + out[:split]:
        fault = "operands could not be broadcast together with a non-broadcastable output"
    else:
        return out
    raise ValueError(
        f"matmul: {fault}: out has shape {out}, and shapes {a} and {b} give {batch + core}"
    )


def broadcast(a: Shape, b: Shape) -> Shape | None:
    if a == b or not (a and b):
        return a or b
    rank = max(len(a), len(b))
    pairs = list(zip((1,) * (rank - len(a)) + a, (1,) * (rank - len(b)) + b, strict=True))
    if any(x != y and 1 not in (x, y) for x, y in pairs):
        return None
    return tuple(y if x == 1 else x for x, y in pairs)


def pose(a: ArraySpec, b: ArraySpec, out: ArraySpec) -> tuple[Matrices, Matrices, Matrices]:
    """Checked arrays as batches of matrices, with as few batch axes as their strides allow."""
    has_rows, has_cols = len(a.shape) > 1, len(b.shape) > 1
    batch = out.shape[: len(out.shape) - has_rows - has_cols] or (1,)
    matrices = (
        _as_matrices(a, has_rows, True, batch),
        _as_matrices(b, True, has_cols, batch),
        _as_matrices(out, has_rows, has_cols, batch),
    )
    return merge_batch_axes(*matrices) if len(batch) > 1 else matrices


def _as_matrices(spec: ArraySpec, has_rows: bool, has_cols: bool, batch: Shape) -> Matrices:
    shape, strides, dtype = spec.shape, spec.strides, spec.dtype
    if not has_cols:
        shape, strides = (*shape, 1), (*strides, 0)
    if not has_rows:
        shape, strides = (*shape[:-1], 1, shape[-1]), (*strides[:-1], 0, strides[-1])
    size, rows, cols = dtype.itemsize, shape[-2], shape[-1]
    down, across = strides[-2] // size if rows > 1 else 0, strides[-1] // size if cols > 1 else 0
    steps: Shape = ()
    for axis in range(-len(batch) - 2, -2):
        steps += (strides[axis] // size if -axis <= len(shape) and shape[axis] > 1 else 0,)
    return Matrices(dtype, rows, cols, down, across, batch, steps, spec.alignment)


def merge_batch_axes(
    a: Matrices, b: Matrices, out: Matrices
) -> tuple[Matrices, Matrices, Matrices]:
    """Drops axes of one from `out`'s batch, and joins neighbours that all walk through evenly."""
    axes: list[tuple[int, int, int, int]] = []
    for size, x, y, z in zip(
        out.batch, a.batch_strides, b.batch_strides, out.batch_strides, strict=True
    ):
        if size != 1:
            is_joined = axes and axes[-1][1:] == (size * x, size * y, size * z)
            axes.append((size * axes.pop()[0] if is_joined else size, x, y, z))
    batch, *strides = zip(*axes or [(1, 0, 0, 0)], strict=True)
    a, b, out = [
        Matrices(x.dtype, x.rows, x.cols, x.row_stride, x.col_stride, batch, steps, x.alignment)
        for x, steps in zip((a, b, out), strides, strict=True)
    ]
    return a, b, out
