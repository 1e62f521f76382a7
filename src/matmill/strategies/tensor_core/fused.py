"""Tensor cores with no packing: for batches of middle sizes, short K, and unaligned arrays."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from matmill.devices.program import Constant, Gpu, Launch
from matmill.dtypes import is_integer
from matmill.problem import SECTOR_BYTES, VECTOR_BYTES, Problem, ceil_div, round_up
from matmill.strategies.base import KernelStrategy, Program, UnsuitableError
from matmill.strategies.cuda.launches import (
    LAUNCH_SECONDS,
    SPLITS,
    Split,
    check_setting,
    dealt_evenly,
    simplified,
    splits_to_try,
)
from matmill.strategies.cuda.rates import (
    bytes_in_turn,
    overlapped,
    tensor_bytes_per_clock,
    unsplit_peak_rate,
)
from matmill.strategies.tensor_core.fused_feeds import (
    MMA_WORDS,
    Feed,
    Words,
    is_summed_whole,
)

# A block's rows and columns, and its warps down and across.
_TILES = {
    (144, 144): (3, 3),
    (128, 128): (2, 4),
    (128, 64): (2, 2),
    (64, 128): (2, 2),
    (96, 96): (2, 2),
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
_MOST_REGISTERS = 255


@dataclass(frozen=True)
class Fused(KernelStrategy):
    """Any type on `mma.sync`, in one launch. Each operand has contiguous rows or columns.

    Args:
        tile: A block's rows and columns, such as (64, 64) or (128, 16).
        splits: How many parts K is summed in. Floats take more where they would drift.
    """

    name = "fused"
    summary = "mma.sync tensor cores, with the operands cut as they are loaded"

    tile: tuple[int, int] | None = None
    splits: int | None = None

    def __post_init__(self) -> None:
        check_setting("tile", self.tile, tuple(_TILES))
        check_setting("splits", self.splits, SPLITS)

    def _program(self, problem: Problem, gpu: Gpu) -> Program:
        if gpu.capability < (8, 0):
            raise UnsuitableError("it needs a card from sm_80")
        p = simplified(problem)
        timed = ((block.seconds(split), block, split) for block, split in self._candidates(p, gpu))
        if not (best := min(timed, key=lambda candidate: candidate[0], default=None)):
            raise UnsuitableError("its tile would not fit a block, or its tiles a grid")
        seconds, block, split = best
        return Program(p, (block.launch(split), *split.combine()), seconds, split.scratch_bytes)

    def _candidates(self, p: Problem, gpu: Gpu) -> Iterator[tuple[_Block, Split]]:
        words = Words.of(p)
        feeds = Feed.of(p.a, words), Feed.of(p.b.T, words)
        longest = _LONGEST_CHAIN * MMA_WORDS * words.per_word * (8 if is_summed_whole(p) else 1)
        fewest = ceil_div(p.k, longest) if words.from_zero else 1
        areas = {x: round_up(p.m, x[0]) * round_up(p.n, x[1]) for x in _TILES}
        snug = [x for x in _TILES if areas[x] <= _MOST_WASTE * min(areas.values())]
        depths = [x for x in _DEPTHS if x == MMA_WORDS or x // 2 * words.per_word < p.k]
        for tile in [self.tile] if self.tile else snug:
            for depth in depths:
                block, step = _Block(p, gpu, feeds, tile, depth), depth * words.per_word
                if not block.per_sm:
                    break
                splits = splits_to_try(p, self.splits, step, block.tiles, block.resident)
                for count in sorted({max(split.count, fewest) for split in splits}):
                    if count * block.tiles < _MOST_TILES:
                        yield block, Split.of(p, count, step)


class _Block:
    """One way to tile a product. `per_sm` is 0 if it needs too many registers or shared bytes."""

    def __init__(
        self, p: Problem, gpu: Gpu, feeds: tuple[Feed, Feed], tile: tuple[int, int], depth: int
    ) -> None:
        self.p, self.gpu, self.feeds, self.tile, self.depth = p, gpu, feeds, tile, depth
        (rows, cols), (warps_m, warps_n) = tile, _TILES[tile]
        self.words, self.warps = feeds[0].words, warps_m * warps_n
        self.down, self.across = rows // warps_m // 16, cols // warps_n // 8
        self.tiles = p.count * ceil_div(p.m, rows) * ceil_div(p.n, cols)
        sides = list(zip(feeds, tile, strict=True))
        runs = [(x, x.runs(lines, depth, 32 * self.warps)) for x, lines in sides]
        self.loads = sum(x.loads_each * count for x, count in runs)
        self.held = sum(x.registers_each * count for x, count in runs)
        self.by_sectors = _needs_sectors(p)
        stages = 2 * sum(x.shared_bytes(lines, depth) for x, lines in sides)
        row = round_up(cols * p.out.dtype.itemsize, SECTOR_BYTES) + SECTOR_BYTES
        self.shared_bytes = max(stages, self.by_sectors * rows * row)
        self.per_sm = self._per_sm() if all(count for _, count in runs) else 0
        self.resident = self.per_sm * gpu.multiprocessors

    def _per_sm(self) -> int:
        sums = self.down * self.across * self.p.sum_dtype.itemsize
        fragments = self.words.planes * self.words.word_bytes // 4 * (4 + 2 * self.across)
        if self.words.are_pieces:  # Their outliers need a second set of sums.
            fragments = max(fragments, sums + 2 * (self.down + self.across))
        other = 44 if self.p.a.dtype.itemsize == 1 else 52  # For addresses, counts and cutting.
        registers = sums + fragments + self.held + other
        warps = 4 * (512 // round_up(registers, 8)) if registers <= _MOST_REGISTERS else 0
        # CUDA keeps 1 KiB a block.
        return min(
            warps // self.warps, (self.gpu.shared_bytes + 1024) // (self.shared_bytes + 1024)
        )

    def seconds(self, split: Split) -> float:
        p, gpu, (rows, cols) = self.p, self.gpu, self.tile
        tiles, size = self.tiles * split.count, p.out.dtype.itemsize
        by_sectors = self.by_sectors and split.count == 1
        is_joined = p.out.row_stride == p.n <= cols
        is_ragged = by_sectors and not is_joined and p.out.row_stride * size % SECTOR_BYTES > 0
        storing = 59 * by_sectors * self.down * self.across + 3550 * is_ragged / size / self.warps
        warp = self._summing_clocks(min(split.length, p.k)) + 200 + storing
        # An SM has four quarters, each with its share of the warps.
        share = self.warps / 4 if self.per_sm > 1 else ceil_div(self.warps, 4)
        busy = ceil_div(tiles, gpu.multiprocessors) * share * warp
        waiting = ceil_div(tiles, self.resident) * (1.83 * warp + 1370 * by_sectors)
        lines = p.count * p.m * ceil_div(p.n, cols), p.count * p.n * ceil_div(p.m, rows)
        reread = sum(lines) * p.k * p.a.dtype.itemsize
        moving = max(1.08 * bytes_in_turn(p, gpu), 0.56 * reread) + 130 * is_ragged * lines[0]
        working = overlapped(busy / gpu.clock, waiting / gpu.clock, moving / gpu.bandwidth)
        # A near tie goes to cuBLAS, and more so on cards where this has not been measured.
        has_rival = gpu.has_cublas and not is_integer(p.dtype)
        doubt = (1.04 if gpu.capability == (9, 0) else 1.6) if has_rival else 1
        return LAUNCH_SECONDS + doubt * working + split.seconds(gpu)

    def _summing_clocks(self, k: int) -> float:
        """A warp's, for one tile."""
        words, gpu = self.words, self.gpu
        if words.word_bytes == 4:  # A warp has a quarter of an SM's rate.
            each = 2.1 * (16 * 8 * 32) / (tensor_bytes_per_clock(gpu) / 4)
        else:
            rate = unsplit_peak_rate(np.dtype(np.float64), gpu) / gpu.multiprocessors / gpu.clock
            each = (1.4 if words.from_zero else 0.9) * (16 * 8 * 8) / (rate / 4)
        is_cut = words.word_bytes == 4 and words.planes > 1
        feeding = 200 + 12.6 * self.loads + 5 * is_cut * self.held
        steps, instructions = (ceil_div(k, x * words.per_word) for x in (self.depth, MMA_WORDS))
        return steps * feeding + instructions * self.down * self.across * words.products * each

    def launch(self, split: Split) -> Launch:
        constants: dict[str, Constant] = {
            "TILE_M": self.tile[0],
            "TILE_N": self.tile[1],
            "DEPTH": self.depth,
            "DOWN": self.down,
            "ACROSS": self.across,
            "BY_SECTORS": self.by_sectors and split.count == 1,
            "FROM_ZERO": self.words.from_zero,
            "BLOCKS_PER_SM": self.per_sm,
            **self.feeds[0].constants("A"),
            **self.feeds[1].constants("B"),
        }
        return split.launch(
            Path(__file__).with_suffix(".cu"),
            dealt_evenly(self.p, self.tile, self.tiles * split.count, self.resident),
            32 * self.warps,
            constants,
            out_width=1 if self.p.n % 2 else 2,
            shared_bytes=self.shared_bytes,
        )


def _needs_sectors(p: Problem) -> bool:
    """Whether four lanes' pairs of results, stored as they are, would leave a sector part full."""
    out, size = p.out, p.out.dtype.itemsize
    if out.col_stride != 1 or abs(out.row_stride) * size >= 2**31:
        return False
    steps = (out.row_stride, *out.batch_strides)
    return size < 4 or out.alignment < VECTOR_BYTES or any(x * size % SECTOR_BYTES for x in steps)
