"""How one array of a tiny batch passes through shared memory: `Group` in tiny.cu."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from matmill.dtypes import DType
from matmill.kernels.costs import bank_passes
from matmill.problem import (
    SECTOR_BYTES,
    VECTOR_BYTES,
    Matrices,
    alignment_of,
    dense_strides,
    round_up,
)
from matmill.runtime.program import Constant
from matmill.strategy import UnsuitableError

LONGEST_REGISTER_TILE = 8


class Order(IntEnum):
    """How the matrices of one group lie in memory."""

    DENSE = 0  # One run, with no gaps.
    BY_MATRIX = 1
    BY_ELEMENT = 2  # The batch is the innermost axis.
    SHARED = 3  # One matrix for them all.


class Storage(NamedTuple):
    """How a batch of tiny matrices lies in memory, whatever its length."""

    dtype: DType
    rows: int
    cols: int  # The contiguous axis, where there is one.
    crosses_axes: bool  # Whether a group may run on from the last batch axis into the others.
    order: Order  # Where it is not moved as one run.
    run_alignment: int  # In bytes, where it is DENSE; else 0.
    alignment: int  # In bytes, of its lines, or of four neighbours in the batch.
    has_whole_lines: bool
    has_whole_batch: bool  # Neighbours in the batch are neighbours in memory.


def storage_of(x: Matrices, crosses_axes: bool) -> Storage:
    size, steps = x.dtype.itemsize, x.batch_strides
    walked = slice(None if crosses_axes else -1, None)
    order = Order.BY_ELEMENT if 0 < abs(steps[-1]) < abs(x.col_stride) else Order.BY_MATRIX
    if abs(x.row_stride if order == Order.BY_ELEMENT else steps[-1]) * size >= 2**31:
        raise UnsuitableError("it counts some strides in 32 bits")  # See tiny.cu: `transfer`.

    def aligned(*strides: int) -> int:
        return math.gcd(x.alignment, size * math.gcd(*strides))

    is_dense = x.has_dense_rows and steps[walked] == dense_strides(x.batch[walked], x.rows * x.cols)
    if x.col_stride == 1:
        alignment = aligned(x.cols, x.row_stride, *steps)
    else:
        alignment = aligned(4, x.batch[-1], x.row_stride, x.col_stride, *steps[:-1])
    return Storage(
        x.dtype,
        x.rows,
        x.cols,
        crosses_axes,
        order if any(steps[walked]) else Order.SHARED,
        is_dense * aligned(*() if crosses_axes else steps[:-1]),
        alignment if x.col_stride == 1 or steps[-1] == 1 else size,
        x.col_stride == 1,
        steps[-1] == 1,
    )


@dataclass(frozen=True)
class Staging:
    x: Storage
    padded: bool = False
    is_operand: bool = False
    realigned: bool = False  # Each line is moved by itself, and begins a word.

    @property
    def order(self) -> Order:
        return Order.DENSE if self.x.run_alignment and not self.realigned else self.x.order

    @property
    def is_ragged(self) -> bool:
        """Whether realigning its lines would turn narrow loads, of either memory, into words."""
        x = self.x
        if not self._bytes(1) < 4 < self._bytes(x.cols):
            return False
        has_gaps = self.order != Order.DENSE and x.has_whole_lines
        is_read_singly = self._bytes(1) == 1 and x.cols % 4 > 0
        return is_read_singly or (has_gaps and self._bytes(self._aligned_width) < 4)

    @functools.cached_property
    def is_unaligned(self) -> bool:
        """Whether it is loaded as the words that hold it, since it is not aligned even to those."""
        by_lines = self.realigned and self.x.has_whole_lines
        has_runs = self.order == Order.DENSE or self.is_scattered or by_lines
        return self.is_operand and has_runs and self._bytes(self._aligned_width) < 4

    @functools.cached_property
    def copy_width(self) -> int:
        if not self.is_unaligned:
            return self._aligned_width
        run = 4 if self.is_scattered else 0 if self.order == Order.DENSE else self._length
        return alignment_of(self._bytes(run)) // self.x.dtype.itemsize

    @functools.cached_property
    def _length(self) -> int:
        """Of a line in shared memory."""
        return round_up(self.x.cols, 4 // self.x.dtype.itemsize if self.realigned else 1)

    @functools.cached_property
    def _aligned_width(self) -> int:
        x = self.x
        if self.order == Order.DENSE:
            return x.run_alignment // x.dtype.itemsize
        return x.alignment // x.dtype.itemsize if x.has_whole_lines or self.is_scattered else 1

    @property
    def is_scattered(self) -> bool:
        """Whether one load may take a narrow element for each of several matrices."""
        is_across = self.order == Order.BY_ELEMENT and self.x.has_whole_batch
        return is_across and self._bytes(1) < 4 and self.is_operand and not self.x.crosses_axes

    @functools.cached_property
    def line_pitch(self) -> int:
        return self._spread(self._length) if self._bytes(self._length) >= 64 else self._length

    @functools.cached_property
    def matrix_pitch(self) -> int:
        return self._spread(self.x.rows * self.line_pitch)

    @functools.cached_property
    def _skew(self) -> int:
        """Padding after the matrices of each load, or neighbouring threads would share banks."""
        apart = self._bytes(self.copy_width * self.matrix_pitch)
        is_needed = self.is_scattered and self.copy_width > 1 and apart % (2 * VECTOR_BYTES) == 0
        return is_needed * VECTOR_BYTES // self.x.dtype.itemsize

    def _start(self, matrix: int) -> int:
        if self.order == Order.SHARED:
            return 0
        return matrix * self.matrix_pitch + matrix // self.copy_width * self._skew

    def _spread(self, elements: int) -> int:
        """Threads an even number of vectors apart would meet in the same banks."""
        pad = self.padded and self._bytes(elements) % (2 * VECTOR_BYTES) == 0
        return elements + pad * VECTOR_BYTES // self.x.dtype.itemsize

    def _bytes(self, elements: int) -> int:
        return elements * self.x.dtype.itemsize

    @property
    def bytes_each(self) -> int:
        return 0 if self.order == Order.SHARED else self._bytes(self.matrix_pitch)

    @property
    def group_multiple(self) -> int:
        """Groups begin on whole vectors, and take whole sectors where the batch is innermost."""
        size = self.x.rows * self._length
        if self.order != Order.BY_ELEMENT:
            return self.copy_width // math.gcd(self.copy_width, size)
        # Of large matrices, half a sector leaves room for more blocks. Unaligned bytes would often
        # read two sectors for it, so they do that only where a whole one would hardly fit.
        largest_whole = 1024 if self.is_unaligned and self._bytes(1) == 1 else 384
        is_halved = self.is_operand and size > largest_whole
        return (SECTOR_BYTES >> is_halved) // self.x.dtype.itemsize

    def room(self, group: int) -> int:
        """Elements, with space for the last register tile to overhang."""
        overhang = LONGEST_REGISTER_TILE * (self.line_pitch + 1)
        return round_up(self._start(group - 1) + self.matrix_pitch + overhang, VECTOR_BYTES)

    def shared_bytes(self, group: int) -> int:
        tabulated = self.x.crosses_axes and self.order in (Order.BY_MATRIX, Order.BY_ELEMENT)
        return self._bytes(self.room(group)) + round_up(8 * (group if tabulated else 1), 16)

    def read_width(self, most: int) -> int:
        """For shared memory: what divides both a line and `most`."""
        return math.gcd(VECTOR_BYTES // self.x.dtype.itemsize, self._length, most)

    def passes(self, places: list[tuple[int, int, int]], width: int) -> int:
        """Of shared memory, for a warp's access at these (matrix, line, position along it)."""
        size = max(4, self._bytes(width))
        starts = [self._start(matrix) + line * self.line_pitch + at for matrix, line, at in places]
        return bank_passes(tuple(self._bytes(start) // size for start in starts), size)

    def copy_clocks(self, group: int) -> float:
        """Of the load and store unit, to move one matrix in or out."""
        if self.order == Order.SHARED:
            return 0.0
        step = self.copy_width if self.is_scattered else 1
        abreast = group // step if step > 1 else 32
        lanes = [(lane % abreast * step, 0, lane // abreast) for lane in range(32)]
        each = self.passes(lanes, 1) if self.order == Order.BY_ELEMENT else 1
        vectors = self.x.rows * self._length / self.copy_width
        return vectors / 32 * (each * step + max(1, self._bytes(self.copy_width) / 4))

    def constants(self, name: str, group: int) -> dict[str, Constant]:
        return {
            f"{name}_ORDER": int(self.order),
            f"{name}_COPY": self.copy_width,
            f"{name}_UNALIGNED": self.is_unaligned,
            f"{name}_LINE_PITCH": self.line_pitch,
            f"{name}_MATRIX_PITCH": self.matrix_pitch,
            f"{name}_SKEW": self._skew,
            f"{name}_CAPACITY": self.room(group),
        }
