"""Where each operand's planes lie, and the launches that make them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from matmill.dtypes import HALVES, is_integer
from matmill.kernels.costs import Traffic
from matmill.kernels.launches import SplitK, make_kernel
from matmill.kernels.spec import Layout, Sizes, Spec
from matmill.kernels.tensor_core import residues
from matmill.kernels.tensor_core.fallback import CELL, fallback_launch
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
_SCAN_LINES, _SCALE_BYTES = 16, 16  # A block's in scan.cu, and the size of a `LineScale`.
_GUARD = -1  # As a round.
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

    The scratch holds partial sums, then A's planes, B's, the surveys, the refusals, the lines'
    scales, spill and stashes.
    """

    def __init__(
        self,
        spec: Spec,
        scheme: Scheme,
        reads_across: bool,
        alignment: int = VECTOR_BYTES,
        n_multiple: int = 1,
    ) -> None:
        self.spec, self.scheme, self.n_multiple = spec, scheme, n_multiple
        self.in_place = [
            ready and x.is_pitched and x.alignment >= alignment and (x.by_rows or reads_across)
            for x, ready in zip(spec[:2], scheme.ready, strict=True)
        ]
        #: Whether memory runs across K, not along it.
        self.across = [
            here and not x.by_rows for x, here in zip(spec[:2], self.in_place, strict=True)
        ]
        self.launches = int(not all(self.in_place))
        is_cut_alike = scheme.parts == n_multiple == 1 and not spec.structure.is_hermitian
        #: Whether B is not packed, because its planes would be A's.
        self.shares_planes = spec.structure.is_gram and is_cut_alike and not any(self.in_place)

        self.all_launches = (
            scheme.rounds * (1 + self.launches) + scheme.may_refuse + 2 * scheme.is_guarded
        )
        # combine.cu adds only exact sums, and a guard must see whole ones.
        self.can_split = not (spec.is_modular or scheme.is_guarded)
        self.is_symmetric = is_integer(spec.dtype) or scheme.products[1] * scheme.parts == 1
        rates, is_double = spec.gpu.rates, spec.dtype.char in "dD"
        self.caution = (
            (rates.double_refusal_risk if is_double else rates.single_refusal_risk)
            if scheme.is_guarded
            else 1
        )
        #: For each result, beside storing it.
        self.finishing_clocks = rates.spill_clocks * (scheme.spills and scheme.typical_products > 1)
        self.finishing_clocks += rates.residue_clocks * scheme.moduli.planes * scheme.is_guarded
        is_bulky = scheme.per_packed > 1 or (scheme.is_guarded and spec.dtype.itemsize > 4)
        self.blocks_per_sm = (
            2 if is_bulky else 3 if scheme.moduli.values else 4
        )  # Its register tiles may need the room.

    @staticmethod
    def least_products(spec: Spec) -> float:
        """Of int8, for a multiplication: a bound for any scheme."""
        size = spec.dtype.itemsize
        if spec.is_modular or "b" in (spec.a.dtype.kind, spec.dtype.kind):
            return 1 / 8
        if is_integer(spec.dtype):
            return min(size, max(spec.a.dtype.itemsize, spec.b.dtype.itemsize))
        return 2 if spec.a.dtype in HALVES or size == 2 else size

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
        planes = scheme.products[1] if scheme.is_guarded else planes / scheme.per_packed
        return float(planes * scheme.packed_bytes * scheme.parts ** (1 + side))

    @functools.cached_property
    def seconds(self) -> tuple[float, float, float]:
        """Once, and for each element of A and of B."""
        gpu, rates = self.spec.gpu, self.spec.gpu.rates

        def each(side: int, x: Layout) -> float:
            read = SECTOR_BYTES if x.is_scattered else x.dtype.itemsize
            read *= 1 + self.scheme.rounds * self.scheme.is_guarded
            moving = rates.pack_traffic * (read + self._packed_bytes(side)) / gpu.bandwidth
            return 0.0 if self.in_place[side] or (side and self.shares_planes) else moving

        more = self.scheme.may_refuse + self.scheme.is_guarded * 4 * self.scheme.rounds
        return (
            self.launches * rates.pack_seconds + more * rates.launch_seconds,
            each(0, self.spec.a),
            each(1, self.spec.b),
        )

    @functools.cached_property
    def constants(self) -> dict[str, Constant]:
        scheme = self.scheme
        return {
            **({"Accumulator": "int64"} if self.spec.is_modular else {}),
            "Packed": scheme.packed,
            "PARTS": scheme.parts,
            "PIECES": scheme.planes[0],
            "PROMOTED": scheme.promoted,
            "PER_PACKED": scheme.per_packed,
            "K_MULTIPLE": scheme.k_multiple,
            "MODULI": scheme.moduli.planes,
            "EACH_ROUND": scheme.each_round or 1,
            "GUARDED": scheme.is_guarded,
            "MOST_LIMB_PRODUCTS": residues.MOST_LIMB_PRODUCTS,
            "ALLOWED_EPS": residues.ALLOWED_EPS,
            "NOISE_BITS": residues.NOISE_BITS,
            "TF32": scheme.tf32,
            "SURVEYED": scheme.surveyed,
            "A_IN_PLACE": self.in_place[0],
            "B_IN_PLACE": self.in_place[1],
            "B_SHARES_PLANES": self.shares_planes,
        }

    @functools.cached_property
    def kernel(self) -> Kernel:
        return self._reader("pack.cu")

    @functools.cached_property
    def scan_kernel(self) -> Kernel:
        return self._reader("scan.cu")

    def _reader(self, source: str) -> Kernel:
        spec = self.spec
        constants = {**self.constants, "BLOCKS_PER_SM": self.blocks_per_sm}
        for name, x in (("A", spec.a), ("B", spec.b)):
            constants |= {f"{name}_{key}": value for key, value in self._register_tile(x).items()}
        # It stores no result, so one serves every kind of those.
        out = spec.out._replace(dtype=spec.dtype)
        plain = spec._replace(out=out, has_alpha=False, has_beta=False)
        return make_kernel(Path(__file__).with_name(source), plain, _THREADS, constants)

    def _register_tile(self, x: Layout) -> dict[str, int]:
        """A thread's share of an operand: at most 32 registers, in loads that are coalesced."""
        size, packed_size = x.dtype.itemsize, self.scheme.packed_bytes * self.scheme.parts
        is_unaligned = False
        if self.scheme.per_packed > 1:  # A word of bits for each line.
            wanted, depth = (VECTOR_BYTES if x.by_rows else 8) // size, 32
            width = x.vector_width(wanted)
            if is_unaligned := width < wanted and size < 4 and x.alignment > 0:
                width = 8 // size if x.by_rows else 4 // size
            lines = (2 if size == 1 else 1) if x.by_rows else width
        elif x.by_rows:
            width = x.vector_width(VECTOR_BYTES // packed_size)
            depth = max(width, 4 // packed_size)
            lines = max(1, 16 // (depth // width * ceil_div(width * size, 4)))
        else:
            depth = VECTOR_BYTES // packed_size
            lines = width = x.vector_width(min(8, max(1, 128 // depth // size)))
        return {
            "ALONG_K": x.by_rows,
            "WIDTH": width,
            "LINES": lines,
            "DEPTH": depth,
            "UNALIGNED": is_unaligned,
        }

    def planes(self, p: Problem, side: int, offset: int) -> Planes:
        x, scheme = p.b if side else p.a, self.scheme
        if self.in_place[side]:
            return planes_in_place(x, self.across[side] == bool(side))
        line_bytes = scheme.line_values(p.k) * scheme.packed_bytes
        # Long lines start on a cache line, so that no step of them straddles two.
        pitch = round_up(line_bytes, STEP_BYTES if line_bytes > 4 * STEP_BYTES else VECTOR_BYTES)
        lines = round_up(p.n * scheme.parts, self.n_multiple) if side else p.m
        stride, matrices, index = pitch * lines, 1, x.batch_strides
        if any(index):
            stored = [n if step else 1 for n, step in zip(x.batch, index, strict=True)]
            dense = zip(dense_strides(stored), index, strict=True)
            matrices, index = math.prod(stored), tuple([step if old else 0 for step, old in dense])
        count = scheme.planes[side]
        size = round_up(count * matrices * stride, 256)
        return Planes(pitch, stride, matrices, index, count, offset, size)


class Packing:
    """A packer's planes for one problem, after `start` bytes of the scratch."""

    __slots__ = (
        "_blocks",
        "_is_large",
        "_packer",
        "_refusals",
        "_scales",
        "_surveys",
        "a",
        "b",
        "end",
    )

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
        scheme, gpu = packer.scheme, packer.spec.gpu
        self._blocks = min(
            work * scheme.per_packed // (1 + scheme.per_packed // 8),
            packer.blocks_per_sm * gpu.multiprocessors,
        )
        self.end = self._surveys + round_up(16 * self._blocks, 256)
        # While the planes fit in the cache, writing them all costs less than a second launch.
        self._is_large = a.scratch_bytes + b.scratch_bytes > gpu.l2_bytes // 2
        self._refusals, self._scales = (0,) * 5, (0, 0)
        if scheme.may_refuse:
            self._place_refusals(p)

    def _place_refusals(self, p: Problem) -> None:
        down, across, is_guarded = (
            ceil_div(p.m, CELL),
            ceil_div(p.n, CELL),
            self._packer.scheme.is_guarded,
        )
        self._is_large &= not p.structure.ragged  # A group's tiles do not keep to cells.
        # Split floats refuse a line's cells in every matrix, since it may be broadcast.
        strides = (
            (down * across * is_guarded, across, 1) if is_guarded or self._is_large else (0, 0, 0)
        )
        size = 1 + down * across * (p.count if is_guarded else 1)
        self._refusals = self.end, size, *strides
        self.end += round_up(size, 256)
        if is_guarded:
            of_a, of_b = self.a.matrices * p.m * _SCALE_BYTES, self.b.matrices * p.n * _SCALE_BYTES
            self._scales = self.end, self.end + of_a * (not self._packer.shares_planes)
            self.end += round_up(of_a + of_b, 256)

    def struct(self, stashes: int = 0, round_number: int = 0) -> bytes:
        """`Packing` in planes.cuh."""
        places = self._blocks, self._surveys, self.end, *self._refusals, *self._scales
        fields = int64s(*self.a.fields(), *self.b.fields(), *places, stashes, round_number)
        return fields + residues.moduli_struct(self._packer.scheme.moduli)

    def launches(self, structs: tuple[bytes, bytes], round_number: int = 0) -> list[Launch]:
        packer, scheme = self._packer, self._packer.scheme
        if not packer.launches:
            return []
        passes = [_WHOLE]
        if scheme.products[0] < scheme.products[1] and (self._is_large or scheme.moduli.values):
            passes = [_FIRST_PLANE, _REST][round_number:]
        elif self._is_large and scheme.may_refuse and not scheme.is_guarded:
            passes = [_WHOLE, _REST]
        return [Launch(packer.kernel, self._blocks, _THREADS, (*structs, x)) for x in passes]

    def program(
        self,
        p: Problem,
        split: SplitK,
        sums: tuple[int, int],
        multiply: Callable[[tuple[bytes, bytes]], Launch],
        seconds: float,
    ) -> Program:
        """Packing and `multiply`, for each round. `sums` counts those in flight, then all."""
        packer, scheme = self._packer, self._packer.scheme
        stashes, launches = self.end + 8 * sums[0] * scheme.spills, list[Launch]()
        for number in range(scheme.rounds):
            structs = split.problem_struct, self.struct(stashes, number)
            packing = self.launches(structs, number)
            if scheme.is_guarded and not number:
                sides = (self.a.matrices, p.m), (self.b.matrices * (not packer.shares_planes), p.n)
                blocks = sum(count * ceil_div(lines, _SCAN_LINES) for count, lines in sides)
                guard = multiply((split.problem_struct, self.struct(stashes, _GUARD)))
                packing = [Launch(packer.scan_kernel, blocks, _THREADS, structs), *packing, guard]
            launches += *packing, multiply(structs)
        if scheme.may_refuse:
            fallback = fallback_launch(packer.spec, scheme.is_guarded, split.count > 1)
            launches.append(
                replace(fallback, structs=(split.problem_struct + int64s(*self._refusals),))
            )
        scratch = stashes + scheme.each_round * sum(sums[: scheme.rounds])
        return Program(p, (*launches, *split.combine), seconds, scratch)
