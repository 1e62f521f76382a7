"""The tiled kernel for any type, stride and card: what runs when nothing better can."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path

from matmill.devices.program import Gpu
from matmill.dtypes import DType, accumulator, is_integer
from matmill.problem import SECTOR_BYTES, VECTOR_BYTES, Problem, ceil_div, round_up
from matmill.strategies.base import KernelStrategy, Program
from matmill.strategies.cuda.launches import (
    LAUNCH_SECONDS,
    SPLITS,
    Split,
    check_setting,
    simplified,
    splits_to_try,
)
from matmill.strategies.cuda.rates import bytes_in_turn, multiplies_per_clock, overlapped


@dataclass(frozen=True)
class Tiling:
    side: int
    depth: int
    patch: int  # The side of a thread's square of sums.

    @property
    def threads(self) -> int:
        return (self.side // self.patch) ** 2

    def constants(self, problem: Problem) -> dict[str, int]:
        """Those of tile.cuh."""
        # A second set of sums halves a large patch's occupancy, so there it waits for a longer K.
        chain = 64 if self.patch <= 4 else 256
        long_sums = not is_integer(problem.dtype) and problem.k > chain
        words = self.patch**2 * problem.sum_dtype.itemsize // 4
        constants = {
            "TILE_M": self.side,
            "TILE_N": self.side,
            "TILE_K": self.depth,
            "THREAD_M": self.patch,
            "THREAD_N": self.patch,
            "CHAIN": chain * long_sums,
            "BLOCKS_PER_SM": 1
            if words * (1 + long_sums) > 64
            else 512 // round_up(self.threads, 32),
        }
        for name, lines in (("A", problem.a), ("B", problem.b.T)):
            along_k = lines.is_row_major
            constants[f"{name}_ALONG_K"] = along_k
            constants[f"{name}_WIDTH"] = (lines if along_k else lines.T).vector_width(4)
        return constants


# By the size of a sum, which sets how many fit in registers.
_TILINGS = {
    4: (
        Tiling(128, 16, 8),
        Tiling(96, 8, 6),
        Tiling(72, 8, 6),
        Tiling(64, 16, 4),
        Tiling(48, 8, 6),
        Tiling(32, 16, 4),
        Tiling(16, 16, 2),
    ),
    8: (
        Tiling(64, 16, 4),
        Tiling(48, 8, 4),
        Tiling(40, 8, 4),
        Tiling(32, 16, 4),
        Tiling(16, 16, 2),
    ),
    16: (Tiling(64, 8, 4), Tiling(32, 8, 2), Tiling(16, 8, 2)),
    32: (Tiling(32, 8, 2), Tiling(16, 8, 2)),
}


def tilings(dtype: DType) -> tuple[Tiling, ...]:
    return _TILINGS[accumulator(dtype).itemsize]


@dataclass(frozen=True)
class General(KernelStrategy):
    """Shared-memory tiles with register patches, on ordinary cores.

    Args:
        tile: The largest side of a block's tile, from 16 to 128.
        splits: How many parts K is summed in, at most.
    """

    name = "general"
    summary = "shared-memory tiles on ordinary cores, for any type and stride"

    tile: int | None = None
    splits: int | None = None

    def __post_init__(self) -> None:
        check_setting("tile", self.tile, range(16, 129))
        check_setting("splits", self.splits, SPLITS)

    def _program(self, problem: Problem, gpu: Gpu) -> Program:
        problem = simplified(problem)
        allowed = tilings(problem.sum_dtype)
        if self.tile:
            allowed = (next(tiling for tiling in allowed if tiling.side <= self.tile),)
        candidates = (
            (tiling, split)
            for tiling in allowed
            for split in splits_to_try(
                problem, self.splits, tiling.depth, _tiles(problem, tiling), _resident(tiling, gpu)
            )
        )
        tiling, split = min(candidates, key=lambda pair: _seconds(pair[0], pair[1], gpu))
        launch = split.launch(
            Path(__file__).with_suffix(".cu"),
            _tiles(problem, tiling) * split.count,
            tiling.threads,
            tiling.constants(problem),
            out_width=4,
        )
        launches = (launch, *split.combine())
        return Program(problem, launches, _seconds(tiling, split, gpu), split.scratch_bytes)


def _tiles(problem: Problem, tiling: Tiling) -> int:
    return problem.count * ceil_div(problem.m, tiling.side) * ceil_div(problem.n, tiling.side)


def _resident(tiling: Tiling, gpu: Gpu) -> int:
    """Blocks that the card holds at once."""
    return gpu.multiprocessors * (512 // round_up(tiling.threads, 32))


def _seconds(tiling: Tiling, split: Split, gpu: Gpu) -> float:
    p, side, warps = split.problem, tiling.side, ceil_div(tiling.threads, 32)
    constants = tiling.constants(p)
    blocks, steps = _tiles(p, tiling) * split.count, split.length // tiling.depth
    run = math.gcd(ceil_div(VECTOR_BYTES, p.sum_dtype.itemsize), tiling.patch)
    # Integer units are half as many, so they leave room to issue everything else.
    each = (32.5 if is_integer(p.dtype) else 45) / multiplies_per_clock(p.sum_dtype, gpu)
    arithmetic = tiling.depth * tiling.patch**2 * each
    loads = sum(side * tiling.depth / 32 / constants[f"{name}_WIDTH"] for name in "AB")
    loads += sum(side * tiling.depth * 1.1 for x in (p.a, p.b) if x.is_scattered)
    step = warps * (arithmetic + 47) + 1.5 * loads
    width = 1 if split.count > 1 else p.out.vector_width(run)
    size = p.out.dtype.itemsize
    splits_sectors = split.count == 1 and size < 4 and p.out.row_stride * size % SECTOR_BYTES
    stores = side**2 / 32 * (2.8 if splits_sectors else 1 / width)
    busy = ceil_div(blocks, gpu.multiprocessors) * (steps * step + 85 * warps + 7.1 * stores)
    # However few blocks there are, a step waits for its slices, and a warp has a quarter of an SM.
    waves = ceil_div(blocks, gpu.multiprocessors * constants["BLOCKS_PER_SM"])
    waiting = waves * steps * (380 + 5.2 * arithmetic)
    moving = 1.13 * bytes_in_turn(p, gpu) / gpu.bandwidth
    working = overlapped(busy / gpu.clock, waiting / gpu.clock, moving)
    return LAUNCH_SECONDS + working + split.seconds(gpu)
