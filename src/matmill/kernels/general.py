"""The tiled kernel for any type, stride and card: what runs when nothing better can."""

from __future__ import annotations

import functools
import math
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
from matmill.kernels.launches import MOST_BLOCKS, check_setting, make_kernel
from matmill.kernels.spec import Schedule, Sizes, Spec
from matmill.kernels.split_k import SPLITS, SplitK, cluster_splits
from matmill.kernels.tuned import Family, TunedStrategy, Variant
from matmill.problem import Problem, ceil_div, round_up
from matmill.runtime.program import Kernel, Launch
from matmill.strategy import Program, UnsuitableError

_SMALL_SIDE = 32  # Tiles up to this serve small products, so each has one kernel for them all.
_LARGEST_CLUSTERED_SIDE = 64  # Larger tiles would spill, and oblong ones are slower in clusters.
_FEW_ELEMENTS = 1 << 21  # With no more in an operand, an oblong tile would not repay its compile.
_INVARIANT_CHAIN, _INVARIANT_SPLIT = 128, 8192  # Whatever the tile and the other sizes.


class BlockTile(NamedTuple):
    rows: int
    cols: int
    depth: int
    thread_rows: int  # Of a thread's register tile.
    thread_cols: int

    @property
    def side(self) -> int:
        return max(self.rows, self.cols)

    @property
    def accumulators(self) -> int:
        return self.thread_rows * self.thread_cols

    @property
    def threads(self) -> int:
        return self.rows * self.cols // self.accumulators

    @property
    def longest_chain(self) -> int:
        """More accumulators halve a large tile's occupancy, so there they wait for a long K."""
        return 64 if self.accumulators <= 16 else 256

    def is_long(self, spec: Spec, k: int) -> bool:
        """Whether float sums start afresh after each chain."""
        is_known = spec.schedule != Schedule.K_GROUPS and not spec.structure.is_invariant
        is_short = is_known and k <= self.longest_chain and self.side > _SMALL_SIDE
        return not (is_integer(spec.dtype) or is_short)

    def constants(self, spec: Spec, is_long: bool) -> dict[str, int]:
        """Those of tile.cuh."""
        registers = self.accumulators * spec.sum_dtype.itemsize // 4 * (1 + is_long)
        chain = _INVARIANT_CHAIN if spec.structure.is_invariant else self.longest_chain
        return {
            "TILE_M": self.rows,
            "TILE_N": self.cols,
            "TILE_K": self.depth,
            "THREAD_M": self.thread_rows,
            "THREAD_N": self.thread_cols,
            "CHAIN": (chain - chain % self.depth) * is_long,
            "BLOCKS_PER_SM": (256 if registers > 64 else 512) // round_up(self.threads, 32),
            "A_ALONG_K": spec.a.by_rows,
            "B_ALONG_K": spec.b.by_rows,
            "A_WIDTH": spec.a.vector_width(math.gcd(self.vector, self.rows)),
            "B_WIDTH": spec.b.vector_width(math.gcd(self.vector, self.cols)),
        }

    @property
    def vector(self) -> int:
        return 4 if self.side > _SMALL_SIDE else 1


def _square(side: int, depth: int, each: int) -> BlockTile:
    return BlockTile(side, side, depth, each, each)


# By the size of an accumulator, which sets how many fit in registers.
_SQUARES = {
    4: [
        _square(128, 16, 8),
        _square(96, 8, 6),
        BlockTile(72, 72, 12, 12, 4),
        _square(66, 24, 6),  # The most that four warps cover with these register tiles.
        _square(64, 16, 4),
        _square(48, 8, 6),
        _square(32, 16, 4),
        _square(16, 16, 2),
    ],
    8: [
        _square(64, 16, 4),
        _square(48, 8, 4),
        _square(40, 8, 4),
        _square(32, 16, 4),
        _square(16, 16, 2),
    ],
    16: [_square(64, 8, 4), _square(32, 8, 2), _square(16, 8, 2)],
    32: [_square(32, 8, 2), _square(16, 8, 2)],
}
# For accumulators of 4 bytes, and results with few columns or few rows.
_TALL, _WIDE = BlockTile(128, 24, 16, 8, 4), BlockTile(24, 128, 16, 4, 8)
_OBLONGS = {tile[:2]: tile for tile in (_TALL, _WIDE)}


def block_tiles(dtype: DType) -> list[BlockTile]:
    """The square ones, largest first."""
    return _SQUARES[accumulator(dtype).itemsize]


@dataclass(frozen=True)
class General(TunedStrategy):
    """Shared-memory tiles and register tiles, on ordinary cores.

    Args:
        tile: The largest side of a block's square tile, from 16 to 128. Or else its rows and
            columns: (128, 24) or (24, 128).
        splits: How many parts K is summed in, at most.
    """

    name = "general"
    summary = "shared-memory tiles on ordinary cores, for any type and stride"
    _ragged_axes, _reads_nests = "mk", True

    tile: int | tuple[int, int] | None = None
    splits: int | None = None

    def __post_init__(self) -> None:
        tiles = tuple(_OBLONGS) if isinstance(self.tile, tuple) else range(16, 129)
        check_setting("tile", self.tile, tiles)
        check_setting("splits", self.splits, SPLITS)

    def _family(self, spec: Spec) -> Family:
        return _Family(self, spec)


class _Family(Family):
    def __init__(self, settings: General, spec: Spec) -> None:
        self.multiply_seconds = least_multiply_seconds(spec)
        tiles = block_tiles(spec.sum_dtype)
        if spec.structure.is_invariant:
            tiles = [tile for tile in tiles if _INVARIANT_CHAIN % tile.depth == 0]
        has_oblongs = spec.sum_dtype.itemsize == 4 and spec.schedule == Schedule.RECTANGLE
        if isinstance(settings.tile, tuple):
            if not has_oblongs:
                raise UnsuitableError("an oblong tile needs 4-byte sums, and no groups or triangle")
            tiles = [_OBLONGS[settings.tile]]
        elif settings.tile:
            tiles = [next(tile for tile in tiles if tile.side <= settings.tile)]
        self._spec, self._tiles, self._adds_oblong = spec, tiles, has_oblongs and not settings.tile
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
            if tiles * side * side < 0.9 * least_area or side == _SMALL_SIDE:
                chosen.append(self._variant(tile, tile.is_long(self._spec, k)))
                if tiles >= 2 * self._spec.gpu.multiprocessors:
                    least_area = tiles * side * side
        long, short = max(m, n), min(m, n)
        if (
            self._adds_oblong
            and 4 < short <= _TALL.cols < long
            and count * long * k > _FEW_ELEMENTS
        ):
            tile = _TALL if m > n else _WIDE
            chosen.append(self._variant(tile, tile.is_long(self._spec, k)))
        return chosen


class _Variant(Variant):
    def __init__(self, spec: Spec, splits: int | None, tile: BlockTile, is_long: bool) -> None:
        self.name = str(tile.side) if tile.rows == tile.cols else f"{tile.rows}x{tile.cols}"
        self._spec, self._tile = spec, tile
        self.handicap = spec.gpu.rates.large_tile_handicap * (tile.side > _SMALL_SIDE)
        self._constants, self.schedule = tile.constants(spec, is_long), spec.schedule
        self.cost: TiledCost = _cost(spec, splits, tile, self._constants)

    def bind(self, p: Problem, splits: int, seconds: float) -> Program:
        tile = self._tile
        step = _INVARIANT_CHAIN if self._spec.structure.is_invariant else tile.depth
        split = SplitK(p, self.cost, splits, step)
        # Each block must walk along all the groups, so there they take tile after tile.
        most = self.cost.resident if p.structure.ragged else MOST_BLOCKS
        blocks = min(self.cost.most_tiles(p, split.count), most - most % split.cluster)
        kernel, structs = self.kernel(bool(split.combine)), (split.problem_struct,)
        shared = (split.cluster > 1) * tile.rows * tile.cols * self._spec.sum_dtype.itemsize
        launch = Launch(kernel, blocks, tile.threads, structs, shared, cluster=split.cluster)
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
            cluster_splits=self.cost.cluster_splits,
            schedule=self.schedule,
        )


def _cost(spec: Spec, splits: int | None, tile: BlockTile, constants: dict[str, int]) -> TiledCost:
    gpu, rates, warps = spec.gpu, spec.gpu.rates, ceil_div(tile.threads, 32)
    # Integer units are half as many, so they leave room to issue everything else.
    issue = rates.general_integer_issue if is_integer(spec.dtype) else rates.general_float_issue
    multiplications = 32 * tile.depth * tile.accumulators
    arithmetic = issue * multiplications / multiplies_per_clock(spec.sum_dtype, gpu)
    loads = sum(
        lines * tile.depth / (1 if x.is_scattered else 32 * constants[f"{name}_WIDTH"])
        for name, x, lines in (("A", spec.a, tile.rows), ("B", spec.b, tile.cols))
    )
    stores = tile.rows * tile.cols / 32 / spec.out.vector_width(tile.vector)
    long = spec.a if tile.rows > tile.cols else spec.b
    is_streamed = tile.rows != tile.cols and not long.by_rows and long.dtype.itemsize == 4
    traffic = rates.general_streaming_traffic if is_streamed else rates.general_traffic
    return TiledCost(
        spec,
        tile[:3],
        resident=gpu.multiprocessors * constants["BLOCKS_PER_SM"],
        traffic=Traffic.of(spec, traffic),
        step_clocks=warps * (arithmetic + rates.general_step_clocks)
        + loads * rates.general_load_clocks,
        tile_clocks=2 * warps * rates.general_step_clocks + stores * rates.general_store_clocks,
        step_latency=rates.general_step_latency + arithmetic * rates.general_arithmetic_latency,
        tile_latency=rates.general_step_latency,
        line_bytes=(tile.depth * spec.a.dtype.itemsize, tile.depth * spec.b.dtype.itemsize),
        splits=splits,
        longest_split=_INVARIANT_SPLIT if spec.structure.is_invariant else 1 << 62,
        cluster_splits=cluster_splits(spec) if tile.side <= _LARGEST_CLUSTERED_SIDE else 1,
        schedule=spec.schedule,
    )
