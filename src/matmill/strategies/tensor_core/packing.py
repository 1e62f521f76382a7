"""Where each operand's planes lie, and the launches that make them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from matmill.devices.program import Constant, Gpu, Launch
from matmill.problem import (
    VECTOR_BYTES,
    Matrices,
    Problem,
    alignment_of,
    ceil_div,
    dense_strides,
    round_up,
)
from matmill.strategies.base import Program, UnsuitableError
from matmill.strategies.cuda.launches import (
    LAUNCH_SECONDS,
    Split,
    make_kernel,
    power_of_two_from,
    splits_to_try,
)
from matmill.strategies.cuda.rates import overlapped
from matmill.strategies.tensor_core.residues import MOST_LIMB_PRODUCTS, moduli_fields
from matmill.strategies.tensor_core.schemes import STEP_BYTES, Scheme

_THREADS = 256
_BLOCKS_PER_SM = 4
_WHOLE, _FIRST_PLANE, _REST = range(3)  # As in pack.cu.
_LONGEST_AXIS = 2**30 - 1024  # The main loops count in 32 bits, and a complex axis counts twice.


@dataclass(frozen=True)
class Planes:
    """`Planes` in planes.cuh. In place, the operand is its own only plane."""

    pitch: int
    matrix_stride: int
    matrices: int
    index: tuple[int, ...]
    count: int = 1
    in_place: bool = True
    across: bool = False  # Memory runs across K, not along it.
    offset: int = 0

    @property
    def plane_stride(self) -> int:
        return self.matrix_stride * self.matrices

    @property
    def scratch_bytes(self) -> int:
        return 0 if self.in_place else round_up(self.count * self.plane_stride, 256)

    def fields(self) -> tuple[int, ...]:
        strides = (self.pitch, self.matrix_stride, self.plane_stride)
        return (self.offset, *strides, self.matrices, *self.index)


def as_stored(x: Matrices, alignment: int = VECTOR_BYTES) -> Planes | None:
    """The matrices where they lie, if their rows are whole, in order, and this well aligned."""
    size = x.dtype.itemsize
    steps = (stride * size for stride in (x.row_stride, *x.batch_strides))
    if alignment_of(x.alignment, *steps) < alignment or min(x.batch_strides) < 0:
        return None
    if x.cols > 1 and x.col_stride != 1:
        return None
    if x.rows > 1 and x.row_stride < x.cols:
        return None
    pitch = x.row_stride * size or round_up(x.cols * size, VECTOR_BYTES)
    unit = math.gcd(*x.batch_strides)
    index = tuple(stride // (unit or 1) for stride in x.batch_strides)
    matrices = 1 + sum((n - 1) * step for n, step in zip(x.batch, index, strict=True))
    if matrices > _LONGEST_AXIS:
        return None
    return Planes(pitch, unit * size or pitch * x.rows, matrices, index)


def _planes(
    lines: Matrices, scheme: Scheme, side: int, reads_across: bool, alignment: int
) -> Planes:
    if scheme.ready[side]:
        if stored := as_stored(lines, alignment):
            return stored
        if reads_across and (stored := as_stored(lines.T, alignment)):
            return replace(stored, across=True)
    line_bytes = lines.cols * scheme.parts * scheme.packed.itemsize
    # Long lines start on a cache line, so that no step of them straddles two.
    pitch = round_up(line_bytes, STEP_BYTES if line_bytes > 4 * STEP_BYTES else VECTOR_BYTES)
    stored_batch = [
        n if step else 1 for n, step in zip(lines.batch, lines.batch_strides, strict=True)
    ]
    dense = zip(dense_strides(stored_batch), lines.batch_strides, strict=True)
    index = tuple(step if moves else 0 for step, moves in dense)
    rows = lines.rows * scheme.parts**side
    return Planes(pitch, rows * pitch, lines.distinct, index, scheme.planes[side], in_place=False)


@dataclass(frozen=True)
class Packing:
    """The scratch holds partial sums, then A's planes, B's, the surveys, spill and stashes."""

    problem: Problem
    scheme: Scheme
    gpu: Gpu
    a: Planes
    b: Planes
    round: int = 0
    stashes_offset: int = 0

    @classmethod
    def of(
        cls,
        problem: Problem,
        scheme: Scheme,
        gpu: Gpu,
        reads_across: bool,
        alignment: int = VECTOR_BYTES,
    ) -> Packing:
        tiles = problem.count * ceil_div(problem.m, 64) * ceil_div(problem.n, 32)
        if max(problem.m, problem.n, problem.k, tiles) > _LONGEST_AXIS:
            raise UnsuitableError("it counts rows, columns and tiles in 32 bits")
        a = _planes(problem.a, scheme, 0, reads_across, alignment)
        b = _planes(problem.b.T, scheme, 1, reads_across, alignment)
        return cls(problem, scheme, gpu, a, replace(b, offset=a.scratch_bytes))

    def splits(self, asked: int | None, tiles: int, resident: int) -> list[Split]:
        """Residues are not split, since combine.cu adds only exact sums."""
        asked = 1 if self.problem.modulus else asked
        return splits_to_try(self.problem, asked, self.scheme.step, tiles, resident)

    def program(
        self,
        split: Split,
        sums: tuple[int, int],
        multiply: Callable[[Packing], tuple[Launch, ...]],
        seconds: float,
    ) -> Program:
        """Packing and `multiply`, for each round. `sums` counts those in flight, then all."""
        a = replace(self.a, offset=split.scratch_bytes)
        placed = replace(self, a=a, b=replace(self.b, offset=a.offset + a.scratch_bytes))
        stashes = placed.spill_offset + 8 * sums[0] * self.scheme.spills
        launches: tuple[Launch, ...] = ()
        for number in range(2 if self.scheme.moduli else 1):
            placed = replace(placed, round=number, stashes_offset=stashes)
            launches += (*placed.launches(split), *multiply(placed))
        scratch = stashes + self.scheme.moduli // 2 * sum(sums)
        return Program(self.problem, (*launches, *split.combine()), seconds, scratch)

    @property
    def blocks(self) -> int:
        """Of pack.cu: enough for the planes, but no more than the card holds at once."""
        work = sum(
            ceil_div(x.plane_stride, 16 * _THREADS) for x in (self.a, self.b) if not x.in_place
        )
        return min(work, _BLOCKS_PER_SM * self.gpu.multiprocessors)

    @property
    def surveys_offset(self) -> int:
        return self.b.offset + self.b.scratch_bytes

    @property
    def spill_offset(self) -> int:
        return self.surveys_offset + round_up(16 * self.blocks, 256)

    def fields(self) -> tuple[int, ...]:
        places = (
            self.blocks,
            self.surveys_offset,
            self.spill_offset,
            self.stashes_offset,
            self.round,
        )
        return (*self.a.fields(), *self.b.fields(), *places, *moduli_fields(self.scheme.moduli))

    def constants(self) -> dict[str, Constant]:
        return {
            **({"Sum": np.dtype(np.int64)} if self.problem.modulus else {}),
            "Packed": self.scheme.packed,
            "PARTS": self.scheme.parts,
            "PIECES": self.scheme.planes[0],
            "PROMOTED": self.scheme.promoted,
            "MODULI": self.scheme.moduli,
            "MOST_LIMB_PRODUCTS": MOST_LIMB_PRODUCTS,
            "TF32": self.scheme.tf32,
            "SURVEYED": self.scheme.surveyed,
            "A_IN_PLACE": self.a.in_place,
            "B_IN_PLACE": self.b.in_place,
        }

    @property
    def _passes(self) -> tuple[int, ...]:
        if self.a.in_place and self.b.in_place:
            return ()
        if self.scheme.moduli:
            return (_REST,) if self.round else (_FIRST_PLANE, _REST)
        fewest, most = self.scheme.products
        # While the planes fit in the cache, writing them all costs less than a second launch.
        large = self.a.scratch_bytes + self.b.scratch_bytes > self.gpu.l2_bytes // 2
        return (_FIRST_PLANE, _REST) if large and fewest < most else (_WHOLE,)

    def seconds(self, hardest: bool) -> float:
        moved = loads = 0.0
        for x, planes in ((self.problem.a, self.a), (self.problem.b.T, self.b)):
            if not planes.in_place:
                every_plane = hardest or len(self._passes) == 1
                moved += x.stored_bytes + (
                    planes.scratch_bytes if every_plane else planes.plane_stride
                )
                at_once = 6 if x.is_scattered else 32 * self._patch(x)["WIDTH"]
                loads += x.stored_bytes / x.dtype.itemsize / at_once
        issuing = 6.1 * loads / self.gpu.multiprocessors / self.gpu.clock
        return 0.8 * len(self._passes) * LAUNCH_SECONDS + overlapped(
            1.25 * moved / self.gpu.bandwidth, issuing
        )

    def launches(self, split: Split) -> tuple[Launch, ...]:
        p = self.problem
        constants = {
            **self.constants(),
            "SPLIT": False,
            "OUT_WIDTH": 1,
            "THREADS": _THREADS,
        }
        for name, lines in (("A", p.a), ("B", p.b.T)):
            constants |= {f"{name}_{key}": value for key, value in self._patch(lines).items()}
        constants["BLOCKS_PER_SM"] = _BLOCKS_PER_SM
        plain = replace(p, out=replace(p.out, dtype=p.dtype), has_alpha=False, has_beta=False)
        kernel = make_kernel(Path(__file__).with_name("pack.cu"), plain, constants)
        structs = split.fields(), self.fields()
        return tuple(Launch(kernel, self.blocks, _THREADS, (*structs, (n,))) for n in self._passes)

    def _patch(self, x: Matrices) -> dict[str, int]:
        """A thread's share of an operand: at most 32 registers, in loads that are coalesced."""
        size, packed_size = x.dtype.itemsize, self.scheme.packed.itemsize * self.scheme.parts
        if x.is_row_major:
            width = x.vector_width(VECTOR_BYTES // packed_size)
            depth = max(width, 4 // packed_size)
            registers = depth // width * ceil_div(width * size, 4)
            lines = min(max(1, 16 // registers), power_of_two_from(x.rows))
        else:
            depth = VECTOR_BYTES // packed_size
            lines = width = x.T.vector_width(min(8, max(1, 128 // depth // size)))
        return {"ALONG_K": x.is_row_major, "WIDTH": width, "LINES": lines, "DEPTH": depth}
