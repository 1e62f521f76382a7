"""The tiled kernel for any type, stride and card: what runs when nothing better can."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from matmill.dtypes import DType, accumulator, is_integer
from matmill.kernels.costs import (
    TiledCost,
    Traffic,
    least_multiply_seconds,
    multiplies_per_clock,
)
from matmill.kernels.launches import MOST_BLOCKS, SPLITS, SplitK, check_setting, make_kernel
from matmill.kernels.spec import Schedule, Sizes, Spec
from matmill.kernels.tuned import Family, TunedStrategy, Variant
from matmill.problem import Problem, ceil_div, round_up
from matmill.runtime.program import Kernel, Launch
from matmill.strategy import Program

_SMALL_SIDE = 32  # Tiles up to this serve small products, so each has one kernel for them all.
_INVARIANT_CHAIN, _INVARIANT_SPLIT = 128, 8192  # Whatever the tile and the other sizes.


class BlockTile(NamedTuple):
    side: int
    depth: int
    register_tile: int  # The side of a thread's square of accumulators.

    @property
    def threads(self) -> int:
        return (self.side // self.register_tile) ** 2

    @property
    def longest_chain(self) -> int:
        """More accumulators halve a large tile's occupancy, so there they wait for a long K."""
        return 64 if self.register_tile <= 4 else 256

    def is_long(self, spec: Spec, k: int) -> bool:
        """Whether float sums start afresh after each chain."""
        is_known = spec.schedule != Schedule.K_GROUPS and not spec.structure.is_invariant
        is_short = is_known and k <= self.longest_chain and self.side > _SMALL_SIDE
        return not (is_integer(spec.dtype) or is_short)

    def constants(self, spec: Spec, is_long: bool) -> dict[str, int]:
        """Those of tile.cuh."""
        registers = self.register_tile**2 * spec.sum_dtype.itemsize // 4 * (1 + is_long)
        chain = _INVARIANT_CHAIN if spec.structure.is_invariant else self.longest_chain
        return {
            "TILE_M": self.side,
            "TILE_N": self.side,
            "TILE_K": self.depth,
            "THREAD_M": self.register_tile,
            "THREAD_N": self.register_tile,
            "CHAIN": chain * is_long,
            "BLOCKS_PER_SM": 1 if registers > 64 else 512 // round_up(self.threads, 32),
            "A_ALONG_K": spec.a.by_rows,
            "B_ALONG_K": spec.b.by_rows,
            "A_WIDTH": spec.a.vector_width(self.vector),
            "B_WIDTH": spec.b.vector_width(self.vector),
        }

    @property
    def vector(self) -> int:
        return 4 if self.side > _SMALL_SIDE else 1


# By the size of an accumulator, which sets how many fit in registers.
_TILES = {
    size: [BlockTile(*tile) for tile in tiles]
    for size, tiles in {
        4: [
            (128, 16, 8),
            (96, 8, 6),
            (72, 8, 6),
            (64, 16, 4),
            (48, 8, 6),
            (32, 16, 4),
            (16, 16, 2),
        ],
        8: [(64, 16, 4), (48, 8, 4), (40, 8, 4), (32, 16, 4), (16, 16, 2)],
        16: [(64, 8, 4), (32, 8, 2), (16, 8, 2)],
        32: [(32, 8, 2), (16, 8, 2)],
    }.items()
}


def block_tiles(dtype: DType) -> list[BlockTile]:
    """The largest first."""
    return _TILES[accumulator(dtype).itemsize]


@dataclass(frozen=True)
class General(TunedStrategy):
    """Shared-memory tiles and register tiles, on ordinary cores.

    Args:
        tile: The largest side of a block's tile, from 16 to 128.
        splits: How many parts K is summed in, at most.
    """

    name = "general"
    summary = "shared-memory tiles on ordinary cores, for any type and stride"
    _ragged_axes, _reads_nests = "mk", True

    tile: int | None = None
    splits: int | None = None

    def __post_init__(self) -> None:
        check_setting("tile", self.tile, range(16, 129))
        check_setting("splits", self.splits, SPLITS)

    def _family(self, spec: Spec) -> Family:
        return _Family(self, spec)


class _Family(Family):
    def __init__(self, settings: General, spec: Spec) -> None:
        self.multiply_seconds = least_multiply_seconds(spec)
        tiles = block_tiles(spec.sum_dtype)
        if settings.tile:
            tiles = [next(tile for tile in tiles if tile.side <= settings.tile)]
        self._spec, self._tiles = spec, tiles
        self._variant = functools.cache(functools.partial(_Variant, spec, settings.splits))

    def variants(self, sizes: Sizes) -> list[Variant]:
        m, n, k, count, _, _ = sizes
        # Largest first, down to one that fills the card. A tile is no use if half is empty.
        chosen: list[Variant] = []
        least_area = 1 << 62
        for tile in self._tiles:
            side = tile.side
            tiles = count * -(-m // side) * -(-n // side)
            if (
                tiles * side * side > 2 * count * max(m, 16) * max(n, 16)
                and tile != self._tiles[-1]
            ):
                continue
            if tiles * side * side < 0.9 * least_area:
                chosen.append(self._variant(tile, tile.is_long(self._spec, k)))
                if tiles >= 2 * self._spec.gpu.multiprocessors:
                    least_area = tiles * side * side
        return chosen


class _Variant(Variant):
    def __init__(self, spec: Spec, splits: int | None, tile: BlockTile, is_long: bool) -> None:
        self.name, self._spec, self._tile = str(tile.side), spec, tile
        self._constants, self.schedule = tile.constants(spec, is_long), spec.schedule
        self.cost: TiledCost = _cost(spec, splits, tile, self._constants)

    def bind(self, p: Problem, splits: int, seconds: float) -> Program:
        tile = self._tile
        step = _INVARIANT_CHAIN if self._spec.structure.is_invariant else tile.depth
        split = SplitK(p, self._spec, splits, step, self.schedule)
        # Each block must walk along all the groups, so there they take tile after tile.
        most = self.cost.resident if p.structure.ragged else MOST_BLOCKS
        blocks = min(self.cost.most_tiles(p, split.count), most)
        launch = Launch(self.kernel(split.count > 1), blocks, tile.threads, (split.problem_struct,))
        return Program(p, (launch, *split.combine), seconds, split.scratch_bytes)

    def _make_kernel(self, is_split: bool) -> Kernel:
        source, tile = Path(__file__).with_suffix(".cu"), self._tile
        return make_kernel(
            source,
            self._spec,
            tile.threads,
            self._constants,
            out_width=tile.vector,
            is_split=is_split,
            schedule=self.schedule,
        )


def _cost(spec: Spec, splits: int | None, tile: BlockTile, constants: dict[str, int]) -> TiledCost:
    gpu, rates, warps = spec.gpu, spec.gpu.rates, ceil_div(tile.threads, 32)
    # Integer units are half as many, so they leave room to issue everything else.
    issue = rates.general_integer_issue if is_integer(spec.dtype) else rates.general_float_issue
    multiplications = 32 * tile.depth * tile.register_tile**2
    arithmetic = issue * multiplications / multiplies_per_clock(spec.sum_dtype, gpu)
    elements = tile.side * tile.depth
    loads = sum(
        elements / (1 if x.is_scattered else 32 * constants[f"{name}_WIDTH"])
        for name, x in (("A", spec.a), ("B", spec.b))
    )
    stores = tile.side**2 / 32 / spec.out.vector_width(tile.vector)
    return TiledCost(
        spec,
        (tile.side, tile.side, tile.depth),
        resident=gpu.multiprocessors * constants["BLOCKS_PER_SM"],
        traffic=Traffic.of(spec, rates.general_traffic),
        step_clocks=warps * (arithmetic + rates.general_step_clocks)
        + loads * rates.general_load_clocks,
        tile_clocks=2 * warps * rates.general_step_clocks + stores * rates.general_store_clocks,
        step_latency=rates.general_step_latency + arithmetic * rates.general_arithmetic_latency,
        tile_latency=rates.general_step_latency,
        line_bytes=(tile.depth * spec.a.dtype.itemsize, tile.depth * spec.b.dtype.itemsize),
        splits=splits,
        longest_split=_INVARIANT_SPLIT if spec.structure.is_invariant else 1 << 62,
        schedule=spec.schedule,
    )
