"""Where each operand's planes lie, and the launches that make them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from matmill.kernels.costs import Traffic
from matmill.kernels.launches import SplitK, make_kernel
from matmill.kernels.spec import Layout, Sizes, Spec
from matmill.kernels.tensor_core.residues import MOST_LIMB_PRODUCTS, moduli_struct
from matmill.kernels.tensor_core.schemes import STEP_BYTES, Scheme
from matmill.problem import (
    SECTOR_BYTES,
    VECTOR_BYTES,
    Matrices,
    Problem,
    ceil_div,
    dense_strides,
    round_up,
)
from matmill.runtime.program import Constant, Kernel, Launch, int64s
from matmill.strategy import Program, UnsuitableError

_THREADS = 256
_BLOCKS_PER_SM = 4
_WHOLE, _FIRST_PLANE, _REST = map(int64s, range(3))  # `Pass` in pack.cu.
_LONGEST_AXIS = 2**30 - 1024  # The main loops count in 32 bits, and a complex axis counts twice.


@dataclass(slots=True)
class Planes:
    """`Planes` in planes.cuh, in bytes. In place, an array is its own only plane."""

    pitch: int
    matrix_stride: int
    matrices: int
    index: tuple[int, ...]
    count: int = 1
    offset: int = 0
    scratch_bytes: int = 0

    def fields(self) -> tuple[int, ...]:
        stride, matrices = self.matrix_stride, self.matrices
        return (self.offset, self.pitch, stride, stride * matrices, matrices, *self.index)


def planes_in_place(x: Matrices, by_rows: bool) -> Planes:
    """For a layout that `is_pitched`."""
    lines, pitch, length = (
        (x.rows, x.row_stride, x.cols) if by_rows else (x.cols, x.col_stride, x.rows)
    )
    size = x.dtype.itemsize
    pitch = pitch * size or round_up(length * size, VECTOR_BYTES)
    if not (unit := math.gcd(*x.batch_strides)):
        return Planes(pitch, pitch * lines, 1, x.batch_strides)
    index = tuple([stride // unit for stride in x.batch_strides])
    matrices = 1 + sum([(n - 1) * step for n, step in zip(x.batch, index, strict=True)])
    if matrices > _LONGEST_AXIS:
        raise UnsuitableError("it counts matrices in 32 bits")
    return Planes(pitch, unit * size, matrices, index)


def check_sizes(sizes: Sizes) -> None:
    m, n, k, count, _, _ = sizes
    if max(m, n, k, count * -(-m // 64) * -(-n // 32)) > _LONGEST_AXIS:
        raise UnsuitableError("it counts rows, columns and tiles in 32 bits")


class Packer:
    """How a spec's operands reach a main loop: in place, or packed by pack.cu.

    The scratch holds partial sums, then A's planes, B's, the surveys, spill and stashes.
    """

    def __init__(
        self, spec: Spec, scheme: Scheme, reads_across: bool, alignment: int = VECTOR_BYTES
    ) -> None:
        self.spec, self.scheme = spec, scheme
        self.in_place = [
            ready and x.is_pitched and x.alignment >= alignment and (x.by_rows or reads_across)
            for x, ready in zip(spec[:2], scheme.ready, strict=True)
        ]
        #: Whether memory runs across K, not along it.
        self.across = [
            here and not x.by_rows for x, here in zip(spec[:2], self.in_place, strict=True)
        ]
        self.launches = int(not all(self.in_place))
        is_cut_alike = scheme.parts == 1 and not (scheme.moduli or spec.structure.is_hermitian)
        #: Whether B is not packed, because its planes would be A's.
        self.shares_planes = spec.structure.is_gram and is_cut_alike and not any(self.in_place)

    def traffic(self, factor: float) -> Traffic:
        """Of the main loop."""
        spec = self.spec
        a, b = (
            x.dtype.itemsize if self.in_place[side] else self._packed_bytes(side)
            for side, x in enumerate(spec[:2])
        )
        is_stored_singly = spec.out.vector_width(4) == 1 and spec.out.dtype.itemsize < 16
        out: float = spec.out.dtype.itemsize
        out += is_stored_singly * (out + spec.gpu.rates.unaligned_store_traffic)
        return Traffic.of(spec, factor, (a, b, out))

    def _packed_bytes(self, side: int) -> float:
        """For each element, of typical values."""
        scheme = self.scheme
        planes = scheme.planes[side] ** (0.8 if scheme.products[0] < scheme.products[1] else 1)
        return float(planes * scheme.packed_bytes * scheme.parts ** (1 + side))

    @functools.cached_property
    def seconds(self) -> tuple[float, float, float]:
        """Once, and for each element of A and of B."""
        gpu, rates = self.spec.gpu, self.spec.gpu.rates

        def each(side: int, x: Layout) -> float:
            read = SECTOR_BYTES if x.is_scattered else x.dtype.itemsize
            moving = rates.pack_traffic * (read + self._packed_bytes(side)) / gpu.bandwidth
            return 0.0 if self.in_place[side] or (side and self.shares_planes) else moving

        return self.launches * rates.pack_seconds, each(0, self.spec.a), each(1, self.spec.b)

    @functools.cached_property
    def constants(self) -> dict[str, Constant]:
        scheme = self.scheme
        return {
            **({"Accumulator": "int64"} if self.spec.is_modular else {}),
            "Packed": scheme.packed,
            "PARTS": scheme.parts,
            "PIECES": scheme.planes[0],
            "PROMOTED": scheme.promoted,
            "MODULI": scheme.moduli,
            "MOST_LIMB_PRODUCTS": MOST_LIMB_PRODUCTS,
            "TF32": scheme.tf32,
            "SURVEYED": scheme.surveyed,
            "A_IN_PLACE": self.in_place[0],
            "B_IN_PLACE": self.in_place[1],
            "B_SHARES_PLANES": self.shares_planes,
        }

    @functools.cached_property
    def kernel(self) -> Kernel:
        spec = self.spec
        constants = {**self.constants, "BLOCKS_PER_SM": _BLOCKS_PER_SM}
        for name, x in (("A", spec.a), ("B", spec.b)):
            constants |= {f"{name}_{key}": value for key, value in self._register_tile(x).items()}
        # It stores no result, so one serves every kind of those.
        out = spec.out._replace(dtype=spec.dtype)
        plain = spec._replace(out=out, has_alpha=False, has_beta=False)
        return make_kernel(Path(__file__).with_name("pack.cu"), plain, _THREADS, constants)

    def _register_tile(self, x: Layout) -> dict[str, int]:
        """A thread's share of an operand: at most 32 registers, in loads that are coalesced."""
        size, packed_size = x.dtype.itemsize, self.scheme.packed_bytes * self.scheme.parts
        if x.by_rows:
            width = x.vector_width(VECTOR_BYTES // packed_size)
            depth = max(width, 4 // packed_size)
            lines = max(1, 16 // (depth // width * ceil_div(width * size, 4)))
        else:
            depth = VECTOR_BYTES // packed_size
            lines = width = x.vector_width(min(8, max(1, 128 // depth // size)))
        return {"ALONG_K": x.by_rows, "WIDTH": width, "LINES": lines, "DEPTH": depth}

    def planes(self, p: Problem, side: int, offset: int) -> Planes:
        x, scheme = p.b if side else p.a, self.scheme
        if self.in_place[side]:
            return planes_in_place(x, self.across[side] == bool(side))
        line_bytes = p.k * scheme.parts * scheme.packed_bytes
        # Long lines start on a cache line, so that no step of them straddles two.
        pitch = round_up(line_bytes, STEP_BYTES if line_bytes > 4 * STEP_BYTES else VECTOR_BYTES)
        stride, matrices, index = pitch * (p.n * scheme.parts if side else p.m), 1, x.batch_strides
        if any(index):
            stored = [n if step else 1 for n, step in zip(x.batch, index, strict=True)]
            dense = zip(dense_strides(stored), index, strict=True)
            matrices, index = math.prod(stored), tuple([step if old else 0 for step, old in dense])
        count = scheme.planes[side]
        size = round_up(count * matrices * stride, 256)
        return Planes(pitch, stride, matrices, index, count, offset, size)


class Packing:
    """A packer's planes for one problem, after `start` bytes of the scratch."""

    __slots__ = ("_blocks", "_packer", "_surveys", "a", "b", "end")

    def __init__(self, packer: Packer, p: Problem, start: int) -> None:
        self._packer = packer
        self.a = a = packer.planes(p, 0, start)
        is_shared = packer.shares_planes
        b = (
            replace(a, scratch_bytes=0)
            if is_shared
            else packer.planes(p, 1, start + a.scratch_bytes)
        )
        self.b = b
        self._surveys = start + a.scratch_bytes + b.scratch_bytes
        # Of pack.cu: enough for the planes, but no more than the card holds at once.
        each = 16 * _THREADS
        work = -(-a.scratch_bytes // (a.count * each)) - -b.scratch_bytes // (b.count * each)
        self._blocks = min(work, _BLOCKS_PER_SM * packer.spec.gpu.multiprocessors)
        self.end = self._surveys + round_up(16 * self._blocks, 256)

    def struct(self, stashes: int = 0, round_number: int = 0) -> bytes:
        """`Packing` in planes.cuh."""
        places = self._blocks, self._surveys, self.end, stashes, round_number
        fields = int64s(*self.a.fields(), *self.b.fields(), *places)
        return fields + moduli_struct(self._packer.scheme.moduli)

    def launches(self, structs: tuple[bytes, bytes], round_number: int = 0) -> list[Launch]:
        packer, scheme = self._packer, self._packer.scheme
        if not packer.launches:
            return []
        # While the planes fit in the cache, writing them all costs less than a second launch.
        is_large = self.a.scratch_bytes + self.b.scratch_bytes > packer.spec.gpu.l2_bytes // 2
        passes = [_WHOLE]
        if scheme.moduli or (is_large and scheme.products[0] < scheme.products[1]):
            passes = [_FIRST_PLANE, _REST][round_number:]
        return [Launch(packer.kernel, self._blocks, _THREADS, (*structs, x)) for x in passes]

    def program(
        self,
        p: Problem,
        split: SplitK,
        sums: tuple[int, int],
        multiply: Callable[[tuple[bytes, bytes]], list[Launch]],
        seconds: float,
    ) -> Program:
        """Packing and `multiply`, for each round. `sums` counts those in flight, then all."""
        scheme = self._packer.scheme
        stashes = self.end + 8 * sums[0] * scheme.spills
        launches = []
        for number in range(2 if scheme.moduli else 1):
            structs = split.problem_struct, self.struct(stashes, number)
            launches += self.launches(structs, number) + multiply(structs)
        scratch = stashes + scheme.moduli // 2 * sum(sums)
        return Program(p, (*launches, *split.combine), seconds, scratch)
