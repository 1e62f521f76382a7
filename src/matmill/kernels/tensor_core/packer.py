"""How a spec's operands reach a main loop, and what that costs."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from pathlib import Path

from matmill.dtypes import HALVES, is_integer
from matmill.kernels.costs import PackingCost, Traffic
from matmill.kernels.launches import make_kernel
from matmill.kernels.spec import Layout, Sizes, Spec
from matmill.kernels.tensor_core import residues
from matmill.kernels.tensor_core.schemes import STEP_BYTES, Scheme, scheme_after
from matmill.problem import (
    SECTOR_BYTES,
    VECTOR_BYTES,
    Matrices,
    Problem,
    ceil_div,
    dense_strides,
    round_up,
)
from matmill.runtime.program import Constant, Kernel
from matmill.strategy import UnsuitableError

THREADS = 256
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
    """They are read in place, or packed by pack.cu."""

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

        self.after = scheme_after(spec, scheme)
        more = scheme.may_refuse + 3 * scheme.is_guarded + 3 * bool(self.after)
        self.all_launches = scheme.rounds * (1 + self.launches) + more
        # combine.cu adds only exact sums, and a guard must see whole ones.
        self.can_split = not (spec.is_modular or scheme.is_guarded)
        self.is_symmetric = is_integer(spec.dtype) or scheme.is_one_product
        rates = spec.gpu.rates
        self.caution = rates.refusal_risk if scheme.is_guarded else 1
        #: For each result, beside storing it.
        self.finishing_clocks = rates.spill_clocks * (scheme.spills and scheme.typical_products > 1)
        self.finishing_clocks += rates.residue_clocks * scheme.moduli.planes * scheme.is_guarded
        is_bulky = scheme.per_packed > 1 or (scheme.is_guarded and spec.dtype.itemsize > 4)
        # Its register tiles may need the room.
        self.blocks_per_sm = 2 if is_bulky else 3 if scheme.moduli.values else 4

    @staticmethod
    def least_products(spec: Spec) -> float:
        """Of int8, for a multiplication: a bound for any scheme."""
        size = spec.dtype.itemsize
        if spec.is_modular or "b" in (spec.a.dtype.kind, spec.dtype.kind):
            return 1 / 8
        if is_integer(spec.dtype):
            return min(size, max(spec.a.dtype.itemsize, spec.b.dtype.itemsize))
        return 2 if spec.a.dtype in HALVES or size == 2 else size

    def traffic(self, factor: float, by_sectors: bool) -> Traffic:
        """Of the main loop."""
        spec = self.spec
        a, b = (
            x.dtype.itemsize if self.in_place[side] else self._packed_bytes(side)
            for side, x in enumerate(spec[:2])
        )
        is_stored_singly = spec.out.vector_width(4) == 1 and spec.out.dtype.itemsize < 16
        out: float = spec.out.dtype.itemsize
        if is_stored_singly and not by_sectors:
            out += out + spec.gpu.rates.unaligned_store_traffic
        return Traffic.of(spec, factor, (a, b, out))

    def _packed_bytes(self, side: int) -> float:
        """For each element, of typical values."""
        scheme = self.scheme
        planes = scheme.planes[side] ** (0.8 if scheme.products[0] < scheme.products[1] else 1)
        planes = scheme.products[1] if scheme.is_guarded else planes / scheme.per_packed
        return float(planes * scheme.packed_bytes * scheme.parts ** (1 + side))

    @functools.cached_property
    def cost(self) -> PackingCost:
        gpu, rates = self.spec.gpu, self.spec.gpu.rates

        def each(side: int, x: Layout) -> float:
            read = SECTOR_BYTES if x.is_scattered else x.dtype.itemsize
            read *= 1 + (1 + self.scheme.rounds) * self.scheme.is_guarded
            moving = rates.pack_traffic * (read + self._packed_bytes(side)) / gpu.bandwidth
            return 0.0 if self.in_place[side] or (side and self.shares_planes) else moving

        more = self.all_launches - 2 if self.scheme.may_refuse else 0
        return PackingCost(
            self.launches * rates.pack_seconds + more * rates.launch_seconds,
            each(0, self.spec.a),
            each(1, self.spec.b),
            rates.pack_shortest_line / self.spec.a.dtype.itemsize,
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
        return make_kernel(Path(__file__).with_name(source), plain, THREADS, constants)

    def _register_tile(self, x: Layout) -> dict[str, int]:
        """A thread's share of an operand: at most 32 registers, in loads that are coalesced."""
        size, packed_size = x.dtype.itemsize, self.scheme.packed_bytes * self.scheme.parts
        x = x._replace(by_rows=x.by_rows and (x.nest_rank > 0 or not x.is_scattered))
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
            "SCATTERED": x.is_scattered,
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
