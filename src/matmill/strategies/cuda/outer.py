"""Products with a very short K, whose time is that of storing the result."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path

from matmill.devices.program import Gpu
from matmill.problem import SECTOR_BYTES, Problem, ceil_div
from matmill.strategies.base import KernelStrategy, Program, UnsuitableError
from matmill.strategies.cuda.launches import LAUNCH_SECONDS, MOST_BLOCKS, Split, simplified
from matmill.strategies.cuda.rates import multiplies_per_clock, overlapped

_LONGEST_K = 8
_THREADS = 128
_HELD_BYTES = 128  # Of B, by one thread.
_MOST_LAPS = 32
_LONGEST_SIDE = 2**30


@dataclass(frozen=True)
class Outer(KernelStrategy):
    """K up to 8, of any type and strides. Rows of any length are stored as whole sectors."""

    name = "outer"
    summary = "a few outer products, stored at the speed of memory"

    def _program(self, problem: Problem, gpu: Gpu) -> Program:
        p = simplified(problem)
        if p.k > _LONGEST_K:
            raise UnsuitableError(f"it takes K up to {_LONGEST_K}")
        widths = (w for w in (8, 4, 2) if p.n % w == 0 and p.out.vector_width(w) == w)
        width = next((w for w in widths if w * p.k * p.sum_dtype.itemsize <= _HELD_BYTES), 1)
        rows = _band_rows(p, width)
        across, bands = ceil_div(rows * p.n, width * _THREADS), ceil_div(p.m, rows)
        # Enough blocks to fill the card twice, if there is the work for them.
        down = ceil_div(32 * gpu.multiprocessors, p.count * across)
        laps = ceil_div(bands, max(min(down, ceil_div(bands, 4)), ceil_div(bands, _MOST_LAPS)))
        down = ceil_div(bands, laps)
        blocks = p.count * across * down
        if max(p.m, rows * p.n) > _LONGEST_SIDE or blocks > MOST_BLOCKS:
            raise UnsuitableError("it counts rows, columns and blocks in 32 bits")
        in_flight = 1 if laps == 1 else 4 if p.k * p.a.dtype.itemsize <= 16 else 2
        launch = Split.of(p, 1, 1).launch(
            Path(__file__).with_suffix(".cu"),
            blocks,
            _THREADS,
            {"K": p.k, "WIDTH": width, "IN_FLIGHT": in_flight},
            out_width=width,
            structs=((rows, laps, across, down),),
        )
        return Program(p, (launch,), _seconds(p, gpu, width, laps, blocks))


def _band_rows(p: Problem, width: int) -> int:
    """A whole number of sectors, and enough for a few blocks."""
    sector = max(1, SECTOR_BYTES // p.out.dtype.itemsize)
    period = sector // math.gcd(sector, p.n)
    return min(p.m, period * ceil_div(4 * _THREADS * width, period * p.n))


def _seconds(p: Problem, gpu: Gpu, width: int, laps: int, blocks: int) -> float:
    arithmetic = 128 * p.k * width / multiplies_per_clock(p.sum_dtype, gpu)
    issuing = 150 + 6 * p.k * width + laps * (10 + 5 * p.k + 2 * width + arithmetic)
    cache_lines = min(32, max(1, abs(p.b.col_stride) * width * p.b.dtype.itemsize / 4))
    addressing = _THREADS // 32 * p.k * width * cache_lines
    busy = ceil_div(blocks, gpu.multiprocessors) * max(issuing, addressing) / gpu.clock
    return LAUNCH_SECONDS + overlapped(busy, 1.04 * p.stored_bytes / gpu.bandwidth)
