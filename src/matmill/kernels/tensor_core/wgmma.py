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
from matmill.kernels.split_k import SPLITS, SplitK, cluster_splits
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

_TILES = ((128, 256), (128, 128), (128, 96), (128, 64), (64, 128), (64, 64))
_CLUSTERS = ((1, 1), (2, 1), (1, 2))
_STORE_ROWS = 16  # In one TMA store.
_MOST_STAGES = 8
_FEW_TILES = 64  # With no more, a cluster may serve better to split K.


@dataclass(frozen=True)
class Wgmma(TunedStrategy):
    """Integers as 8-bit limbs, bool as bits, and floats in pieces or by residues, on `wgmma`.

    Args:
        tile: A block's rows and columns: (128, 256), (128, 128), (128, 96), (128, 64), (64, 128)
            or (64, 64). 96 columns are for real halves, bytes and TF32, where B lies along K.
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
        # Were the operands dense, would their lines start inside a cache line?
        straddles = tuple(
            (sizes.k if x.by_rows else lines) * x.dtype.itemsize % STEP_BYTES > 0
            for x, lines in ((spec.a, sizes.m), (spec.b, sizes.n))
        )
        for scheme in schemes_for(spec, sizes, settings.residues):
            m, n, packer = sizes.m, sizes.n * scheme.parts, self._packer(scheme)
            in_place = packer.in_place
            # A packed operand's lines never do, and equal variants should be made only once.
            straddling = straddles[0] and in_place[0], straddles[1] and in_place[1]
            wave = spec.gpu.multiprocessors // sizes.matrices if all(in_place) else 0
            tiles = [settings.tile] if settings.tile else _tiles_for(m, n, sizes.matrices, spec)
            for tile in tiles:
                if tile[1] == 96 and not _takes_96_columns(packer):
                    continue
                if settings.cluster:
                    clusters = [settings.cluster]
                elif spec.schedule == Schedule.ROW_GROUPS:
                    clusters = _clusters_for_groups(tile, n)
                else:
                    clusters = _clusters_for(tile, m, n, wave)
                variants += (self._variant(scheme, tile, x, straddling) for x in clusters)
        if not variants:
            raise UnsuitableError(
                "96 columns need real halves, bytes or TF32, B along K, and elements of up to 4 "
                "bytes in the result; and they take no groups, modulus or large Gram product"
            )
        return variants

    def _make_variant(self, scheme: Scheme, tile: Pair, cluster: Pair, straddles: Pair) -> Variant:
        return _Variant(self._packer(scheme), tile, cluster, self._settings.splits, straddles)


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
    # Tiles 128 wide would leave SMs idle, and 64 need two waves. One row of them waits for memory.
    if 0.5 < waves <= 0.75 and m > 128:
        tiles.append((128, 96))
    return [
        *tiles,
        (128, 128),
        (128, 64),
        (64, 128) if 0 < m % 128 <= 64 and waves > 0.3 else (64, 64),
    ]


def _takes_96_columns(packer: Packer) -> bool:
    """Loads across K, squares of a triangle, and wider schemes' stores go by 64 or 128."""
    spec, scheme = packer.spec, packer.scheme
    is_plain = scheme.is_one_product and spec.schedule == Schedule.RECTANGLE
    is_narrow = max(spec.sum_dtype.itemsize, spec.out.dtype.itemsize) <= 4
    return is_plain and is_narrow and not packer.across[1]


def _clusters_for(tile: Pair, m: int, n: int, wave: int) -> list[Pair]:
    """One repays its waiting only with large tiles, and with few blocks left without work.

    A `wave` of tiles in step may load faster with none: the cache does not merge multicast loads.
    """
    down, across = -(-m // tile[0]), -(-n // tile[1])
    idle_down, idle_across = down % 2 / down, across % 2 / across
    if tile[0] < 128 or tile[1] == 96 or min(idle_down, idle_across) > 0.12:
        return [(1, 1)]
    if tile[1] < 128:
        return [(1, 1), (1, 2)] if down > 1 and not idle_across else [(1, 1)]
    may_go_alone = tile[1] == 128 and down * across <= max(_FEW_TILES, wave)
    return [(2, 1) if idle_down <= idle_across else (1, 2), *[(1, 1)] * may_go_alone]


def _clusters_for_groups(tile: Pair, n: int) -> list[Pair]:
    """Blocks above each other would seldom both have rows of one group."""
    return [(1, 1), (1, 2)] if tile[0] == 128 and -(-n // tile[1]) % 2 == 0 else [(1, 1)]


class _Variant(PackedVariant):
    def __init__(
        self,
        packer: Packer,
        tile: Pair,
        cluster: Pair,
        splits: int | None,
        straddles: Pair = (0, 0),
    ) -> None:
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
        fills_boxes = size <= 8 and cols // packer.scheme.parts * size % STEP_BYTES == 0
        is_plain = out.alignment > 0 and not (spec.has_beta or packer.scheme.is_guarded)
        self._stores_by_tma = is_plain and is_whole and fills_boxes
        self._by_sectors = is_plain and not self._stores_by_tma
        self.schedule, self.is_symmetric = spec.schedule, packer.is_symmetric
        self.cost: TiledCost = self._cost(splits, straddles)

    def _cost(self, splits: int | None, straddles: Pair) -> TiledCost:
        packer, (rows, cols), (down, across) = self.packer, self._tile, self._cluster
        spec, scheme, gpu = packer.spec, packer.scheme, packer.spec.gpu
        rates, products = gpu.rates, scheme.typical_products
        waiting = rates.wgmma_cluster_latency * (down * across - 1)
        lanes = scheme.lanes(rates.int8_tensor_lanes, rates.half_tensor_lanes)
        multiplying = rates.wgmma_issue * rows * cols * STEP_BYTES / lanes
        is_finished = self._stores_by_tma or self._by_sectors
        stored = (spec.out.dtype if is_finished else accumulator(spec.dtype)).itemsize
        # A byte takes as many instructions as a half does.
        storing = max(stored, 2) / scheme.parts / rates.wgmma_store_bytes_per_clock
        storing += packer.finishing_clocks
        strip = min(cols, scheme.parts * self._strip_bytes // stored)
        storing += self._by_sectors * rates.wgmma_ragged_clocks / strip
        line = products * STEP_BYTES * rates.wgmma_l2_traffic
        a_line, b_line = (line * (rates.wgmma_straddling_traffic if x else 1) for x in straddles)
        keeps_step = down == across and not (packer.launches or any(straddles))
        pairs = (products - 1) * rates.wgmma_pair_clocks
        # Blocks that multicast are in a cluster already, and wider sums would spill.
        has_narrow_sums = cols <= 128 and spec.sum_dtype.itemsize == 4
        adds_in_clusters = down == across == 1 and has_narrow_sums and scheme.is_one_product
        return TiledCost(
            spec,
            (rows, cols // scheme.parts, scheme.step),
            resident=gpu.multiprocessors // (down * across) * down * across * self._blocks_per_sm,
            traffic=packer.traffic(rates.wgmma_traffic, self._by_sectors),
            step_clocks=products * multiplying,
            tile_clocks=rows * cols * storing + pairs,
            step_latency=products * (rates.wgmma_load_latency / self._stages + waiting),
            tile_latency=pairs,
            line_bytes=(a_line / across, b_line * scheme.parts / down),
            splits=splits if packer.can_split else 1,
            cluster_splits=cluster_splits(spec) if adds_in_clusters else 1,
            in_step_traffic=rates.wgmma_in_step_traffic if keeps_step else 1,
            cluster=self._cluster,
            launches=packer.all_launches,
            packing=packer.cost,
            slowdown=packer.caution,
            schedule=spec.schedule,
        )

    def _with_scheme(self, scheme: Scheme) -> PackedVariant:
        return _Variant(Packer(self.packer.spec, scheme, False), self._tile, self._cluster, 1)

    def _main_loop(
        self, p: Problem, packing: Packing, tiles: int, split: SplitK
    ) -> tuple[int, Callable[[Structs], Launch]]:
        packer, is_split = self.packer, bool(split.combine)
        blocks = tiles if split.cluster > 1 else min(tiles, self.cost.resident)
        if self._by_sectors:
            check_stageable(p)
        cluster = split.cluster * self._cluster[0] * self._cluster[1]
        if cluster == 1:
            blocks = persistent_blocks(p, *self.cost.tile[:2], tiles, blocks)
        maps = (
            *self._operand_maps(0, packing.a, p.m, p.k),
            *self._operand_maps(1, packing.b, p.n * packer.scheme.parts, p.k),
        )
        out_map, index = maps[0], (0,) * len(p.batch)
        if self._stores_by_tma and not is_split:
            out = planes_in_place(p.out, True)
            out_map, index = _output_map(p, out), out.index

        kernel, threads, shared = self.kernel(is_split), self._threads, self._shared_bytes
        return blocks, lambda x: Launch(
            kernel, blocks, threads, (*x, int64s(*index)), shared, (*maps, out_map), cluster=cluster
        )

    def _operand_maps(
        self, side: int, planes: Planes, lines: int, k: int
    ) -> tuple[TensorMap, TensorMap]:
        """Those of a `TmaLoader`."""
        packer, is_across = self.packer, self.packer.across[side]
        size, depth = packer.scheme.packed_bytes, packer.scheme.line_values(k)
        step = STEP_BYTES // size
        share = (step if is_across else self._tile[side]) // self._cluster[1 - side]
        own: Literal["a", "b"] = "b" if side else "a"
        edge = TensorMap(
            own if packer.in_place[side] else "scratch",
            planes.offset,
            size,
            (*((lines, depth) if is_across else (depth, lines)), planes.matrices, planes.count),
            (planes.pitch, planes.matrix_stride, planes.matrix_stride * planes.matrices),
            (step, share if is_across else lines % share or share, 1, 1),
        )
        is_same = lines < share or edge.box[1] == share
        return edge if is_same else edge._replace(box=(step, share, 1, 1)), edge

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
            cluster_splits=self.cost.cluster_splits,
            schedule=self.schedule,
        )


def _output_map(p: Problem, out: Planes) -> TensorMap:
    size = p.out.dtype.itemsize
    shape, strides = (p.n, p.m, out.matrices), (out.pitch, out.matrix_stride)
    return TensorMap("out", 0, size, shape, strides, (STEP_BYTES // size, _STORE_ROWS, 1))
