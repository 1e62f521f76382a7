"""Products with a very short K, whose time is that of storing the result."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from pathlib import Path

from matmill.kernels.costs import (
    StreamingCost,
    Traffic,
    least_multiply_seconds,
    multiplies_per_clock,
)
from matmill.kernels.launches import MOST_BLOCKS, make_kernel, problem_struct
from matmill.kernels.spec import Sizes, Spec
from matmill.kernels.tuned import Family, TunedStrategy, Variant
from matmill.problem import SECTOR_BYTES, Problem, ceil_div
from matmill.runtime.program import Kernel, Launch, int64s
from matmill.strategy import Program, UnsuitableError

_LONGEST_K = 8
_THREADS = 128
_HELD_BYTES = 128  # Of B, by one thread.
_MOST_LAPS = 32
_LONGEST_SIDE = 2**30


@dataclass(frozen=True)
class Outer(TunedStrategy):
    """K up to 8, of any type and strides. Rows of any length are stored as whole sectors."""

    name = "outer"
    summary = "a few outer products, stored at the speed of memory"

    def _family(self, spec: Spec) -> Family:
        return _Family(spec)


class _Family(Family):
    def __init__(self, spec: Spec) -> None:
        self.handicap = spec.gpu.rates.special_kernel_handicap
        self.multiply_seconds = least_multiply_seconds(spec)
        self._variant = functools.cache(functools.partial(_Variant, spec))

    def variants(self, sizes: Sizes) -> list[Variant]:
        if sizes.k > _LONGEST_K:
            raise UnsuitableError(f"it takes K up to {_LONGEST_K}")
        return [self._variant(sizes.k, min(sizes.m, _MOST_LAPS))]


class _Variant(Variant):
    name = "bands"

    def __init__(self, spec: Spec, k: int, rows: int) -> None:
        out, gpu, rates = spec.out, spec.gpu, spec.gpu.rates
        widths = (w for w in (8, 4, 2) if out.length_divisor % w == 0 and out.vector_width(w) == w)
        width = next((w for w in widths if w * k * spec.sum_dtype.itemsize <= _HELD_BYTES), 1)
        self._spec, self._k, self._width = spec, k, width
        # A thread loads its own columns of B, which only many rows repay.
        loads = 1 / width + (8 if spec.b.by_rows else 1) / rows
        multiply = loads * rates.outer_term_clocks + 1 / multiplies_per_clock(spec.sum_dtype, gpu)
        traffic = Traffic.of(spec, rates.outer_traffic)
        self.cost = StreamingCost(
            gpu, traffic, rates.outer_result_clocks / width, multiply, rates.outer_matrix_clocks
        )

    def bind(self, p: Problem, splits: int, seconds: float) -> Program:
        rows = _band_rows(p, self._width)
        across, bands = ceil_div(rows * p.n, self._width * _THREADS), ceil_div(p.m, rows)
        # Enough blocks to fill the card twice, if there is the work for them.
        down = ceil_div(32 * self._spec.gpu.multiprocessors, p.count * across)
        laps = ceil_div(bands, max(min(down, ceil_div(bands, 4)), ceil_div(bands, _MOST_LAPS)))
        down = ceil_div(bands, laps)
        blocks = p.count * across * down
        if max(p.m, rows * p.n) > _LONGEST_SIDE or blocks > MOST_BLOCKS:
            raise UnsuitableError("it counts rows, columns and blocks in 32 bits")
        structs = problem_struct(p), int64s(rows, laps, across, down)
        return Program(p, (Launch(self.kernel(laps > 1), blocks, _THREADS, structs),), seconds)

    def _make_kernel(self, has_laps: bool) -> Kernel:
        spec, k, width = self._spec, self._k, self._width
        in_flight = 1 if not has_laps else 4 if k * spec.a.dtype.itemsize <= 16 else 2
        constants = {"K": k, "WIDTH": width, "IN_FLIGHT": in_flight}
        source = Path(__file__).with_suffix(".cu")
        return make_kernel(source, spec, _THREADS, constants, out_width=width)


def _band_rows(p: Problem, width: int) -> int:
    """A whole number of sectors, and enough for a few blocks."""
    sector = max(1, SECTOR_BYTES // p.out.dtype.itemsize)
    period = sector // math.gcd(sector, p.n)
    return min(p.m, period * ceil_div(4 * _THREADS * width, period * p.n))
