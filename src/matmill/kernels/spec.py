"""A product without its sizes, which is planned once, and the sizes that are left."""

from __future__ import annotations

import enum
import functools
import math
from typing import NamedTuple

from matmill.dtypes import WIDE, DType, accumulator
from matmill.problem import ORDINARY, SECTOR_BYTES, VECTOR_BYTES, Matrices, Nest, Problem, Structure
from matmill.runtime.program import Gpu

LONGEST_EXACT_SIZE = 40
_TILE_ENDS = 66, 132  # Where a tile of `general` ends between two multiples of 8, so does a class.
_SHORTEST_TRIANGLE_SIDE, _SHORTEST_TRIANGLE_K = 129, 256  # Below, mirroring costs what is saved.


class Schedule(enum.IntEnum):
    """Which tiles a launch has: see scheduler.cuh."""

    RECTANGLE = 0
    TRIANGLE = 1
    ROW_GROUPS = 2
    K_GROUPS = 3
    LIST = 4


class Layout(NamedTuple):
    """How an array lies in memory. A line is a row, or a column where `by_rows` is false."""

    dtype: DType
    by_rows: bool
    alignment: int  # Bytes that divide the start of each line, up to 32; 0 if lines have gaps.
    length_divisor: int  # The largest power of two, up to a vector's, that divides a line.
    is_pitched: bool  # Whole lines at forward strides, with no overlap: TMA and cuBLAS read it.
    is_scattered: bool  # Each element lies in a sector of its own.
    nest_rank: int = 0  # The most axes that its lines or its K are made of, if it is nested.

    def vector_width(self, most: int) -> int:
        """Elements in one aligned access: `most`, if that fits a vector, or else 1."""
        size = self.dtype.itemsize
        width = min(most, VECTOR_BYTES // size)
        return width if self.alignment >= width * size else 1


_known = functools.cache(Layout)  # There are few, and finding one is quicker than making it.


def _layout(x: Matrices, by_rows: bool, is_transposed: bool = False) -> Layout:
    if by_rows:
        length, step, lines, pitch = x.cols, x.col_stride, x.rows, x.row_stride
    else:
        length, step, lines, pitch = x.rows, x.row_stride, x.cols, x.col_stride
    dtype, by_rows = x.dtype, by_rows != is_transposed
    size = dtype.itemsize
    divisor = math.gcd(length, 4 if size >= 4 else VECTOR_BYTES // size)
    if step != 1 and length > 1:
        return _known(dtype, by_rows, 0, divisor, False, abs(step) * size >= SECTOR_BYTES)
    # An address is known only up to a vector. One that is so aligned is taken to begin a sector.
    start = SECTOR_BYTES if x.alignment == VECTOR_BYTES else x.alignment
    alignment = math.gcd(start, size * math.gcd(pitch, *x.batch_strides))
    is_pitched = (pitch >= length or lines == 1) and min(x.batch_strides) >= 0
    return _known(dtype, by_rows, alignment, divisor, is_pitched, False)


def _lies_along_k(lines: int, line_stride: int, k: int, k_stride: int) -> bool:
    """A vector with gaps counts as lines of one element."""
    if k_stride == 1 or line_stride == 1:
        return k_stride == 1
    return k == 1 or (lines > 1 and (not line_stride or 0 < abs(k_stride) <= abs(line_stride)))


def _is_one_run(x: Matrices) -> bool:
    return x.batch_strides == (x.rows * x.cols,) and (x.has_dense_rows or x.T.has_dense_rows)


class Spec(NamedTuple):
    """All that a strategy's kernels depend on, but for a few thresholds on sizes."""

    a: Layout
    b: Layout  # Of B transposed, so that `by_rows` means along K for both operands.
    out: Layout  # Always by rows.
    dtype: DType
    has_alpha: bool
    has_beta: bool
    allows_tf32: bool
    is_modular: bool
    modulus_bytes: int  # That hold a residue; 0 where a bit does.
    batch_rank: int
    out_is_dense: bool  # Its rows follow each other with no gap.
    out_is_stacked: bool  # Its matrices follow each other row on row.
    is_dense_batch: bool  # Each array is one run, of several matrices.
    gpu: Gpu
    structure: Structure = ORDINARY  # Without its nests.
    schedule: Schedule = Schedule.RECTANGLE

    @property
    def sum_dtype(self) -> DType:
        return WIDE if self.is_modular else accumulator(self.dtype)

    @property
    def uses_dp4a(self) -> bool:
        """Whether `multiply_register_tiles` takes its elements four at a time."""
        are_bytes = all(x.dtype.char in "bB" for x in (self.a, self.b))
        return are_bytes and self.dtype.kind in "iu" and self.sum_dtype.itemsize == 4

    @property
    def terms_at_once(self) -> int:
        """Of a sum, in one instruction of `multiply_register_tiles`."""
        return 4 if self.uses_dp4a else 1


def spec_of(p: Problem, gpu: Gpu) -> Spec:
    a, b, out = p.a, p.b, p.out
    spec = Spec(
        _layout(a, _lies_along_k(p.m, a.row_stride, p.k, a.col_stride)),
        _layout(b, not _lies_along_k(p.n, b.col_stride, p.k, b.row_stride), True),
        _layout(out, True),
        p.dtype,
        p.has_alpha,
        p.has_beta,
        p.allows_tf32,
        p.modulus > 0,
        ((p.modulus - 1).bit_length() + 7) // 8 if p.modulus > 2 else 0,
        len(p.batch),
        out.row_stride in (0, p.n) and out.col_stride in (0, 1),
        p.count > 1 and out.batch_strides == (p.m * out.row_stride,),
        p.count > 1 and _is_one_run(a) and _is_one_run(b) and _is_one_run(out),
        gpu,
    )
    return spec if p.structure is ORDINARY else _with_structure(spec, p)


def _with_structure(spec: Spec, p: Problem) -> Spec:
    structure, schedule = p.structure, Schedule.RECTANGLE
    a, b = (_nested(x, y) if y else x for x, y in zip(spec[:2], structure.nests, strict=True))
    if structure.is_gram and p.m >= _SHORTEST_TRIANGLE_SIDE and p.k >= _SHORTEST_TRIANGLE_K:
        schedule = Schedule.TRIANGLE
    elif structure.ragged == "m":  # A group may start anywhere along it.
        schedule, a = Schedule.ROW_GROUPS, a if a.by_rows else _unaligned(a)
    elif structure.ragged == "k":
        schedule, (a, b) = Schedule.K_GROUPS, (_unaligned(x) if x.by_rows else x for x in (a, b))
    return spec._replace(
        a=a, b=b, structure=structure._replace(nests=(None, None)), schedule=schedule
    )


def _unaligned(x: Layout) -> Layout:
    return x._replace(alignment=min(x.alignment, x.dtype.itemsize), length_divisor=1)


def _nested(x: Layout, nests: tuple[Nest, Nest]) -> Layout:
    line_step, k_step = (abs(nest[-1][1]) or math.inf for nest in nests)
    is_scattered = min(line_step, k_step) * x.dtype.itemsize >= SECTOR_BYTES
    return Layout(x.dtype, k_step <= line_step, 0, 1, False, is_scattered, max(map(len, nests)))


class Sizes(NamedTuple):
    """Each is rounded up to its class, so that neighbouring shapes share one choice.

    Every limit on sizes is checked on these, and so holds for the true ones.
    """

    m: int
    n: int
    k: int
    matrices: int
    a_matrices: int  # Those that are stored: a broadcast one counts once.
    b_matrices: int


@functools.lru_cache(4096)
def size_class(size: int) -> int:
    """Six significant bits keep the count of 128-wide tiles exact, up to 8192."""
    grain = 1 if size <= LONGEST_EXACT_SIZE else 8 if size < 512 else 1 << size.bit_length() - 6
    rounded = size + -size % grain
    return min([rounded, *(end for end in _TILE_ENDS if end >= size)])


def sizes_of(p: Problem) -> Sizes:
    """Groups count as a batch of their mean size."""
    if ragged := p.structure.ragged:
        m, k = (-(-p.m // p.count), p.k) if ragged == "m" else (p.m, -(-p.k // p.count))
        return Sizes._make(map(size_class, (m, p.n, k or 1, p.count, p.count, p.count)))
    counts = (p.count, p.a.distinct, p.b.distinct) if p.count > 1 else (1, 1, 1)
    return Sizes._make(map(size_class, (p.m, p.n, p.k or 1, *counts)))
