"""Tensor cores with no packing: for batches of middle sizes, short K, and unaligned arrays."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass
from pathlib import Path

from matmill.dtypes import is_integer
from matmill.kernels.costs import TiledCost, Traffic
from matmill.kernels.launches import (
    check_setting,
    check_stageable,
    make_kernel,
    persistent_blocks,
    staged_bytes,
)
from matmill.kernels.spec import Schedule, Sizes, Spec
from matmill.kernels.split_k import SPLITS, SplitK, cluster_splits
from matmill.kernels.tensor_core.fused_feeds import MMA_WORDS, Feed, Words
from matmill.kernels.tensor_core.schemes import LONGEST_RAW_BOOL
from matmill.kernels.tuned import Family, TunedStrategy, Variant
from matmill.problem import SECTOR_BYTES, Problem, ceil_div, round_up
from matmill.runtime.program import Constant, Kernel, Launch
from matmill.strategy import Program, UnsuitableError

Pair = tuple[int, int]

# A block's rows and columns, and its warps down and across.
_TILES = {
    (144, 144): (3, 3),
    (128, 128): (2, 4),
    (128, 64): (2, 2),
    (64, 128): (2, 2),
    (96, 96): (2, 2),
    (96, 80): (2, 2),
    (80, 72): (1, 3),
    (64, 64): (2, 2),
    (48, 48): (1, 3),
    (64, 32): (2, 2),
    (32, 32): (2, 1),
    (16, 32): (1, 2),
    (128, 16): (4, 1),
    (16, 128): (1, 4),
    (32, 256): (1, 4),
}
_DEPTHS = (8, 16, 32)  # In words.
_LONGEST_CHAIN = 16  # Additions to one float sum, for an error under 4 eps.
_MOST_WASTE = 1.7  # A tile that covers this much more than another does is not worth an estimate.
_MOST_TILES = 2**30
_LONGEST_BYTES = 2**29  # A few such strides, or a size and a tile, still fit 31 bits.
_MOST_REGISTERS = 255


@dataclass(frozen=True)
class Fused(TunedStrategy):
    """Any type on `mma.sync`, in one launch. Each operand has contiguous rows or columns.

    Args:
        tile: A block's rows and columns, such as (64, 64) or (128, 16).
        splits: How many parts K is summed in. Floats take more where they would drift.
    """

    name = "fused"
    summary = "mma.sync tensor cores, with the operands cut as they are loaded"
    _ragged_axes = "mk"

    tile: tuple[int, int] | None = None
    splits: int | None = None

    def __post_init__(self) -> None:
        check_setting("tile", self.tile, tuple(_TILES))
        check_setting("splits", self.splits, SPLITS)

    def _family(self, spec: Spec) -> Family:
        if spec.gpu.capability < (8, 0):
            raise UnsuitableError("it needs a card from sm_80")
        return _Family(self, spec)


class _Family(Family):
    def __init__(self, settings: Fused, spec: Spec) -> None:
        self._settings, self._spec, self._words = settings, spec, Words.of(spec)
        if self._words.drifts and spec.schedule == Schedule.K_GROUPS:
            raise UnsuitableError("a long group's sums would drift")
        self._feeds = Feed.of(spec.a, self._words), Feed.of(spec.b, self._words)
        self.handicap = spec.gpu.rates.special_kernel_handicap
        self._variants = functools.cache(self._make_variants)
        largest = (x for tile in list(_TILES)[:5] for x in self._variants(tile, 3, True, False))
        self.multiply_seconds = min((x.cost.multiply_seconds for x in largest), default=0.0)

    def variants(self, sizes: Sizes) -> list[Variant]:
        m, n, k, count, _, _ = sizes
        if k > LONGEST_RAW_BOOL and self._spec.dtype.kind == "b":
            raise UnsuitableError(f"it takes bool with K up to {LONGEST_RAW_BOOL:,}")
        # cuBLAS, whose error is our bound, then adds all of K in one chain.
        is_one_chain = min(m, n) > 16 and (count > 1 or (k <= 256 and m * n >= 1 << 19))
        # Or in so few that ours, with one addition for each 16 of K, are shorter.
        is_one_chain |= min(m, n) > 16 and self._words.are_pieces and m * n >= 1 << 21
        words = min(-(-k // self._words.per_word), 2 * _DEPTHS[-2])
        depths = 1 + (words > _DEPTHS[0]) + (words > _DEPTHS[1])
        tiles = [self._settings.tile] if self._settings.tile else _snug(min(m, 1024), min(n, 1024))
        variants: list[Variant] = [
            x for tile in tiles for x in self._variants(tile, depths, is_one_chain, n > tile[1])
        ]
        if not variants:
            raise UnsuitableError("its tile would not fit a block")
        return variants

    def _make_variants(
        self, tile: Pair, depths: int, is_one_chain: bool, is_cut_across: bool
    ) -> list[FusedVariant]:
        """At the two greatest depths that fit."""
        words = self._words
        # Doubles round properly, so a short sum of them needs no fresh start.
        is_plain = words.word_bytes == 8 and (is_one_chain or depths < len(_DEPTHS))
        longest = _LONGEST_CHAIN * MMA_WORDS * words.per_word * (8 if is_one_chain else 1)
        longest = longest if words.drifts and not is_plain else 0
        blocks = [FusedVariant(self._spec, self._feeds, tile, x, longest) for x in _DEPTHS[:depths]]
        fitting = [block for block in blocks if block.per_sm][-2:]
        for block in fitting:
            block.cost = block.make_cost(self._settings.splits, is_cut_across)
        return fitting


def for_refused_cells(spec: Spec) -> Launch:
    """For doubles, with the largest tile that fits, and K in one chain. Raises UnsuitableError."""
    if spec.gpu.capability < (8, 0):
        raise UnsuitableError("it needs a card from sm_80")
    words = Words.of(spec)
    feeds = Feed.of(spec.a, words), Feed.of(spec.b, words)
    for tile, depth in itertools.product(
        ((128, 128), (128, 64), (64, 64), (64, 32), (32, 32)), _DEPTHS[1::-1]
    ):
        variant = FusedVariant(spec, feeds, tile, depth, 0, only_refused=True)
        if variant.per_sm and variant.schedule == spec.schedule:
            return variant.launch((), variant.per_sm * spec.gpu.multiprocessors)
    raise UnsuitableError("its tile would not fit a block")


@functools.lru_cache(4096)
def _snug(m: int, n: int) -> list[Pair]:
    areas = {(rows, cols): (m + -m % rows) * (n + -n % cols) for rows, cols in _TILES}
    most = _MOST_WASTE * min(areas.values())
    return [tile for tile, area in areas.items() if area <= most]


def _instruction_clocks(spec: Spec, words: Words, is_promoted: bool) -> float:
    """A warp's, which has a quarter of an SM."""
    rates = spec.gpu.rates
    if words.word_bytes == 4:
        lanes = rates.int8_mma_lanes if is_integer(spec.dtype) else 2 * rates.half_mma_lanes
        return 16 * 8 * 32 / (lanes / 4)
    issue = rates.fused_promotion_issue if is_promoted else rates.fused_float64_issue
    issue *= rates.fused_complex_issue if spec.dtype.kind == "c" else 1
    return issue * 16 * 8 * 8 / (rates.float64_tensor_lanes / 4)


class FusedVariant(Variant):
    """`per_sm` is 0 if it needs too many registers or shared bytes.

    With a `longest_split`, each product is summed from zero, and K is split at that length.
    """

    cost: TiledCost

    def __init__(
        self,
        spec: Spec,
        feeds: tuple[Feed, Feed],
        tile: Pair,
        depth: int,
        longest_split: int,
        *,
        only_refused: bool = False,
    ) -> None:
        self._only_refused = only_refused
        self.name = "{}x{}x{}".format(*tile, depth)
        self._spec, self._feeds, self._tile, self._depth = spec, feeds, tile, depth
        (rows, cols), (warps_m, warps_n) = tile, _TILES[tile]
        self._words, self._warps, self._longest = feeds[0].words, warps_m * warps_n, longest_split
        is_oblong_triangle = spec.schedule == Schedule.TRIANGLE and rows != cols
        self.schedule = Schedule.RECTANGLE if is_oblong_triangle else spec.schedule
        self.is_symmetric = is_integer(spec.dtype) or self._words.planes == 1
        if self._words.drifts and not longest_split:
            self.fresh_sum = 1
        self._down, self._across = rows // warps_m // 16, cols // warps_n // 8
        sides = list(zip(feeds, tile, strict=True))
        runs = [(x, x.runs(lines, depth, 32 * self._warps)) for x, lines in sides]
        self._loads = sum(x.loads_each * count for x, count in runs)
        self._held = sum(x.registers_each * count for x, count in runs)
        # Four lanes' pairs of results, stored as they are, may leave a sector part full.
        size, alignment = spec.out.dtype.itemsize, spec.out.alignment
        self._by_sectors = alignment > 0 and (size < 4 or alignment < SECTOR_BYTES)
        stages = 2 * sum(x.shared_bytes(lines, depth) for x, lines in sides)
        self._shared_bytes = max(stages, self._by_sectors * staged_bytes(spec.out, rows, cols))
        has_room = rows * cols * spec.sum_dtype.itemsize <= self._shared_bytes  # For its sums.
        self._cluster_splits = cluster_splits(spec) if has_room and not only_refused else 1
        self.per_sm = self._per_sm() if all(count for _, count in runs) else 0

    def _per_sm(self) -> int:
        spec, words = self._spec, self._words
        sums = self._down * self._across * spec.sum_dtype.itemsize
        fragments = words.planes * words.word_bytes // 4 * (4 + 2 * self._across)
        if words.are_pieces:  # Their outliers need a second set of accumulators.
            fragments = max(fragments, sums + 2 * (self._down + self._across))
        other = 44 if spec.a.dtype.itemsize == 1 else 52  # For addresses, counts and cutting.
        if words.planes == 1 and words.word_bytes == 4 and sums >= 64:
            other = 28  # Working addresses out again costs less than a block that does not fit.
        registers = sums + fragments + self._held + other
        warps = 4 * (512 // round_up(registers, 8)) if registers <= _MOST_REGISTERS else 0
        return min(warps // self._warps, spec.gpu.blocks_fitting(self._shared_bytes))

    def make_cost(self, splits: int | None, is_cut_across: bool) -> TiledCost:
        spec, words, gpu, rates = self._spec, self._words, self._spec.gpu, self._spec.gpu.rates
        accumulators, k = self._down * self._across, self._depth * words.per_word
        instructions = self._depth // MMA_WORDS * accumulators * words.products
        is_cut = words.word_bytes == 4 and words.planes > 1
        step = (
            rates.fused_step_clocks
            + rates.fused_load_clocks * self._loads
            + rates.fused_cut_clocks * is_cut * self._held
            + instructions * _instruction_clocks(spec, words, self._longest > 0)
        )
        is_ragged = self._by_sectors and is_cut_across and spec.out.alignment < SECTOR_BYTES
        tile = (
            rates.fused_tile_clocks
            + rates.fused_staging_clocks * self._by_sectors * accumulators
            + rates.fused_ragged_clocks * is_ragged / spec.out.dtype.itemsize / self._warps
        )
        # An SM has four quarters, each with its share of the warps.
        share = self._warps / 4 if self.per_sm > 1 else ceil_div(self._warps, 4)
        has_rival = (
            gpu.has_cublas and not is_integer(spec.dtype) and spec.schedule <= Schedule.TRIANGLE
        )
        return TiledCost(
            spec,
            (*self._tile, k),
            resident=self.per_sm * gpu.multiprocessors,
            traffic=Traffic.of(spec, rates.fused_traffic),
            step_clocks=share * step,
            tile_clocks=share * tile,
            step_latency=rates.fused_warp_latency * step,
            tile_latency=rates.fused_warp_latency * tile + rates.fused_tile_latency,
            line_bytes=(k * spec.a.dtype.itemsize,) * 2,
            splits=splits,
            longest_split=self._longest or 1 << 62,
            cluster_splits=self._cluster_splits,
            slowdown=rates.fused_caution if has_rival else 1,
            schedule=self.schedule,
        )

    def bind(self, p: Problem, splits: int, seconds: float) -> Program:
        cost, a, b = self.cost, p.a, p.b
        split = SplitK(p, cost, splits)
        tiles = cost.most_tiles(p, split.count)
        strides = a.row_stride, a.col_stride, b.row_stride, b.col_stride
        reach = max(p.m, p.n, p.k, max(map(abs, strides)) * a.dtype.itemsize)
        if self._by_sectors:
            check_stageable(p)
        if reach >= _LONGEST_BYTES or tiles >= _MOST_TILES:
            raise UnsuitableError("it counts sizes, strides and tiles in 32 bits")
        blocks = (
            tiles if split.cluster > 1 else persistent_blocks(p, *self._tile, tiles, cost.resident)
        )
        launch = self.launch((split.problem_struct,), blocks, bool(split.combine), split.cluster)
        return Program(p, (launch, *split.combine), seconds, split.scratch_bytes)

    def launch(
        self, structs: tuple[bytes, ...], blocks: int, is_split: bool = False, cluster: int = 1
    ) -> Launch:
        kernel, threads = self.kernel(is_split), 32 * self._warps
        return Launch(kernel, blocks, threads, structs, self._shared_bytes, cluster=cluster)

    def _make_kernel(self, is_split: bool) -> Kernel:
        constants: dict[str, Constant] = {
            "TILE_M": self._tile[0],
            "TILE_N": self._tile[1],
            "DEPTH": self._depth,
            "MMAS_M": self._down,
            "MMAS_N": self._across,
            "STAGED_OUTPUT": self._by_sectors and not is_split,
            "PROMOTED": self._longest > 0,
            "BLOCKS_PER_SM": self.per_sm,
            "ONLY_REFUSED": self._only_refused,
            **self._feeds[0].constants("A"),
            **self._feeds[1].constants("B"),
        }
        source, spec = Path(__file__).with_suffix(".cu"), self._spec
        width = min(2, spec.out.length_divisor)
        return make_kernel(
            source,
            spec,
            32 * self._warps,
            constants,
            out_width=width,
            is_split=is_split,
            cluster_splits=self._cluster_splits,
            schedule=self.schedule,
        )
