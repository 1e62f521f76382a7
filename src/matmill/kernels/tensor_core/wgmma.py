"""Hopper's tensor cores, fed by TMA."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from matmill.dtypes import accumulator
from matmill.kernels.costs import TiledCost
from matmill.kernels.launches import (
    check_setting,
    check_stageable,
    make_kernel,
    persistent_blocks,
    staged_bytes,
)
from matmill.kernels.spec import Schedule, Sizes, Spec
from matmill.kernels.split_k import SPLITS
from matmill.kernels.tensor_core.packer import (
    Packer,
    Planes,
    check_sizes,
    planes_in_place,
)
from matmill.kernels.tensor_core.packing import PackedVariant, Packing, Structs
from matmill.kernels.tensor_core.schemes import STEP_BYTES, Scheme, schemes_for
from matmill.kernels.tuned import Family, TunedStrategy, Variant
from matmill.problem import VECTOR_BYTES, Problem
from matmill.runtime.program import Constant, Kernel, Launch, TensorMap, int64s
from matmill.strategy import UnsuitableError

Pair = tuple[int, int]

_TILES = ((128, 256), (128, 128), (128, 64), (64, 128), (64, 64))
_CLUSTERS = ((1, 1), (2, 1), (1, 2))
_STORE_ROWS = 16  # In one TMA store.
_MOST_STAGES = 8


@dataclass(frozen=True)
class Wgmma(TunedStrategy):
    """Integers as 8-bit limbs, bool as bits, and floats in pieces or by residues, on `wgmma`.

    Args:
        tile: A block's rows and columns: (128, 256), (128, 128), (128, 64), (64, 128) or (64, 64).
        cluster: Blocks down and across that share their loads: (1, 1), (2, 1) or (1, 2).
        splits: How many parts K is summed in, at most.
        residues: Whether floats are multiplied by residues.
    """

    name = "wgmma"
    summary = "Hopper's tensor cores, fed by TMA"
    _ragged_axes, _reads_nests = "m", True

    tile: tuple[int, int] | None = None
    cluster: tuple[int, int] | None = None
    splits: int | None = None
    residues: bool | None = None

    def __post_init__(self) -> None:
        check_setting("tile", self.tile, _TILES)
        check_setting("cluster", self.cluster, _CLUSTERS)
        check_setting("splits", self.splits, SPLITS)
        check_setting("residues", self.residues, (False, True))

    def _family(self, spec: Spec) -> Family:
        if spec.gpu.capability != (9, 0):
            raise UnsuitableError("it needs a Hopper card (sm_90)")
        return _Family(self, spec)


class _Family(Family):
    def __init__(self, settings: Wgmma, spec: Spec) -> None:
        self.handicap = spec.gpu.rates.shared_kernel_handicap
        self._settings, self._spec, gpu = settings, spec, spec.gpu
        self._packer = functools.cache(lambda x: Packer(spec, x, reads_across=x.packed_bytes == 2))
        self._variant = functools.cache(self._make_variant)
        peak = gpu.rates.int8_tensor_lanes * gpu.multiprocessors * gpu.clock
        self.multiply_seconds = Packer.least_products(spec) / peak

    def variants(self, sizes: Sizes) -> list[Variant]:
        check_sizes(sizes)
        spec, settings, variants = self._spec, self._settings, list[Variant]()
        clusters_for = (
            _clusters_for_groups if spec.schedule == Schedule.ROW_GROUPS else _clusters_for
        )
        for scheme in schemes_for(spec, sizes, settings.residues):
            m, n = sizes.m, sizes.n * scheme.parts
            for tile in (
                [settings.tile] if settings.tile else _tiles_for(m, n, sizes.matrices, spec)
            ):
                clusters = [settings.cluster] if settings.cluster else clusters_for(tile, m, n)
                variants += (self._variant(scheme, tile, cluster) for cluster in clusters)
        return variants

    def _make_variant(self, scheme: Scheme, tile: Pair, cluster: Pair) -> Variant:
        return _Variant(self._packer(scheme), tile, cluster, self._settings.splits)


def _tiles_for(m: int, n: int, count: int, spec: Spec) -> list[Pair]:
    """No tile that is half empty, and no small one where large ones fill the card."""
    if m <= 64:
        return [(64, 64), (64, 128)] if n > 64 else [(64, 64)]
    if n <= 64:
        return [(128, 64), (64, 64)]
    waves = count * m * n / (128 * 128 * spec.gpu.multiprocessors)
    tiles = [(128, 256)] if n > 128 and waves > 0.2 else []
    if waves > 2 and m > 256 and n > 256:
        return [*tiles, (128, 128)]
    return [
        *tiles,
        (128, 128),
        (128, 64),
        (64, 128) if 0 < m % 128 <= 64 and waves > 0.3 else (64, 64),
    ]


def _clusters_for(tile: Pair, m: int, n: int) -> list[Pair]:
    """One repays its waiting only with large tiles, and with few blocks left without work."""
    down, across = -(-m // tile[0]), -(-n // tile[1])
    idle_down, idle_across = down % 2 / down, across % 2 / across
    if tile[0] < 128 or min(idle_down, idle_across) > 0.12:
        return [(1, 1)]
    if tile[1] < 128:
        # A block whose whole share of the rows lies past the end holds up the other.
        is_shared_well = down > 2 or (down == 2 and m > 192)
        return [(1, 1), (1, 2)] if is_shared_well and not idle_across else [(1, 1)]
    return [(2, 1) if idle_down <= idle_across else (1, 2)]


def _clusters_for_groups(tile: Pair, m: int, n: int) -> list[Pair]:
    """Blocks above each other would seldom both have rows of one group."""
    return [(1, 1), (1, 2)] if tile[0] == 128 and -(-n // tile[1]) % 2 == 0 else [(1, 1)]


class _Variant(PackedVariant):
    def __init__(self, packer: Packer, tile: Pair, cluster: Pair, splits: int | None) -> None:
        self.name = "{}x{} by {}x{}".format(*tile, *cluster) + packer.scheme.name
        self.packer, self._tile, self._cluster = packer, tile, cluster
        spec, (rows, cols) = packer.spec, tile
        # With one consumer warpgroup, a second block multiplies while the first stores.
        self._blocks_per_sm, self._threads = (2, 160) if rows == 64 else (1, 384)
        self._strip_bytes = 4 * rows  # Of a row. Longer strips would take the room of a stage.
        strips = staged_bytes(spec.out, rows // 2, self._strip_bytes // spec.out.dtype.itemsize)
        staging = max(2 * rows * STEP_BYTES, strips)
        stage = (rows + cols) * STEP_BYTES + 16
        room = (spec.gpu.shared_bytes + 1024) // self._blocks_per_sm - 1024  # CUDA keeps 1 KiB.
        self._stages = min(_MOST_STAGES, (room - staging) // stage)
        self._shared_bytes = staging + self._stages * stage
        # TMA stores boxes that are 128 bytes wide, and clips them only to whole vectors.
        out, size = spec.out, spec.out.dtype.itemsize
        is_whole = min(out.alignment, out.length_divisor * size) >= VECTOR_BYTES and out.is_pitched
        is_wide = size <= 8 and cols // packer.scheme.parts * size >= STEP_BYTES
        is_plain = out.alignment > 0 and not (spec.has_beta or packer.scheme.is_guarded)
        self._stores_by_tma = is_plain and is_whole and is_wide
        self._by_sectors = is_plain and not self._stores_by_tma
        self.schedule, self.is_symmetric = spec.schedule, packer.is_symmetric
        self.cost: TiledCost = self._cost(splits)

    def _cost(self, splits: int | None) -> TiledCost:
        packer, (rows, cols), (down, across) = self.packer, self._tile, self._cluster
        spec, scheme, gpu = packer.spec, packer.scheme, packer.spec.gpu
        rates, products = gpu.rates, scheme.typical_products
        waiting = rates.wgmma_cluster_latency * (down * across - 1)
        lanes = scheme.lanes(rates.int8_tensor_lanes, rates.half_tensor_lanes)
        multiplying = rates.wgmma_issue * rows * cols * STEP_BYTES / lanes
        is_finished = self._stores_by_tma or self._by_sectors
        stored = (spec.out.dtype if is_finished else accumulator(spec.dtype)).itemsize
        storing = stored / scheme.parts / rates.wgmma_store_bytes_per_clock
        storing += packer.finishing_clocks
        strip = min(cols, scheme.parts * self._strip_bytes // stored)
        storing += self._by_sectors * rates.wgmma_ragged_clocks / strip
        line = products * STEP_BYTES * rates.wgmma_l2_traffic
        pairs = (products - 1) * rates.wgmma_pair_clocks
        return TiledCost(
            spec,
            (rows, cols // scheme.parts, scheme.step),
            resident=gpu.multiprocessors // (down * across) * down * across * self._blocks_per_sm,
            traffic=packer.traffic(rates.wgmma_traffic, self._by_sectors),
            step_clocks=products * multiplying,
            tile_clocks=rows * cols * storing + pairs,
            step_latency=products * (rates.wgmma_step_latency + waiting),
            tile_latency=pairs,
            line_bytes=(line / across, line * scheme.parts / down),
            splits=splits if packer.can_split else 1,
            cluster=self._cluster,
            launches=packer.all_launches,
            packing=packer.cost,
            slowdown=packer.caution,
            schedule=spec.schedule,
        )

    def _with_scheme(self, scheme: Scheme) -> PackedVariant:
        return _Variant(Packer(self.packer.spec, scheme, False), self._tile, self._cluster, 1)

    def _main_loop(
        self, p: Problem, packing: Packing, tiles: int, is_split: bool
    ) -> tuple[int, Callable[[Structs], Launch]]:
        packer, blocks = self.packer, min(tiles, self.cost.resident)
        if self._by_sectors:
            check_stageable(p)
        if self._cluster == (1, 1):
            blocks = persistent_blocks(p, *self.cost.tile[:2], tiles, blocks)
        a_map, a_lines = self._operand_map(0, packing.a, p.m, p.k)
        b_map, b_lines = self._operand_map(1, packing.b, p.n * packer.scheme.parts, p.k)
        maps, index = (a_map, b_map, a_map), (0,) * len(p.batch)
        if self._stores_by_tma and not is_split:
            out = planes_in_place(p.out, True)
            maps, index = (a_map, b_map, _output_map(p, out)), out.index
        boxes = int64s((a_lines + b_lines) * STEP_BYTES, *index)

        kernel, threads, shared = self.kernel(is_split), self._threads, self._shared_bytes
        cluster = self._cluster[0] * self._cluster[1]
        return blocks, lambda x: Launch(
            kernel, blocks, threads, (*x, boxes), shared, maps, cluster=cluster
        )

    def _operand_map(self, side: int, planes: Planes, lines: int, k: int) -> tuple[TensorMap, int]:
        """With the lines that a stage is loaded with."""
        packer, tile, sharers = self.packer, self._tile[side], self._cluster[1 - side]
        size, is_across = packer.scheme.packed_bytes, packer.across[side]
        depth, step = packer.scheme.line_values(k), STEP_BYTES // size
        # A box stops at a short operand's end. What the stage holds beyond reaches no stored sum.
        loaded = tile if is_across or sharers > 1 else min(tile, lines)
        inner, outer, box = (lines, depth, step) if is_across else (depth, lines, loaded)
        own: Literal["a", "b"] = "b" if side else "a"
        return TensorMap(
            own if packer.in_place[side] else "scratch",
            planes.offset,
            size,
            (inner, outer, planes.matrices, planes.count),
            (planes.pitch, planes.matrix_stride, planes.matrix_stride * planes.matrices),
            (step, box // sharers, 1, 1),
        ), loaded

    def _make_kernel(self, is_split: bool) -> Kernel:
        packer = self.packer
        constants: dict[str, Constant] = {
            **packer.constants,
            "TILE_M": self._tile[0],
            "TILE_N": self._tile[1],
            "CLUSTER_M": self._cluster[0],
            "CLUSTER_N": self._cluster[1],
            "STAGES": self._stages,
            "BLOCKS_PER_SM": self._blocks_per_sm,
            "A_MN_MAJOR": packer.across[0],
            "B_MN_MAJOR": packer.across[1],
            "TMA_STORE": self._stores_by_tma and not is_split,
            "STRIP_BYTES": self._strip_bytes,
            "STAGED_OUTPUT": self._by_sectors and not is_split,
        }
        source = Path(__file__).with_suffix(".cu")
        return make_kernel(
            source,
            packer.spec,
            self._threads,
            constants,
            out_width=4,
            is_split=is_split,
            schedule=self.schedule,
        )


def _output_map(p: Problem, out: Planes) -> TensorMap:
    size = p.out.dtype.itemsize
    shape, strides = (p.n, p.m, out.matrices), (out.pitch, out.matrix_stride)
    return TensorMap("out", 0, size, shape, strides, (STEP_BYTES // size, _STORE_ROWS, 1))
