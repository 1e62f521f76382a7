"""Products with a very short K, whose time is that of storing the result."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from matmill.kernels.costs import (
    StreamingCost,
    Traffic,
    least_multiply_seconds,
    multiplies_per_clock,
)
from matmill.kernels.launches import MOST_BLOCKS, make_kernel, problem_struct
from matmill.kernels.spec import Sizes, Spec
from matmill.kernels.tuned import Family, TunedStrategy, Variant
from matmill.problem import CACHE_LINE_BYTES, SECTOR_BYTES, VECTOR_BYTES, Problem, ceil_div
from matmill.runtime.program import Kernel, Launch, int64s
from matmill.strategy import Program, UnsuitableError

_LONGEST_K = 8
_THREADS = 128
_BLOCKS_PER_SM = 8  # More would each have too few laps to repay loading B.
_HELD_BYTES = 128  # Of B, by one thread.
_WIDTHS = 8, 4, 2, 1
_SHORTEST_RUN_BYTES = 8  # Shorter stores cannot keep up with memory.
_FEWEST_LAPS, _FEW_LAPS, _MOST_LAPS = 4, 8, 32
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
        self._spec, self._variant = spec, functools.cache(functools.partial(_Variant, spec))

    def variants(self, sizes: Sizes) -> list[Variant]:
        (m, n, k, count, _, _), spec, variants = sizes, self._spec, list[Variant]()
        if k > _LONGEST_K:
            raise UnsuitableError(f"it takes K up to {_LONGEST_K}")
        for width, straddles in _runs(spec, n, k):
            laps = _grid(spec, m, n, k, spec.out.length_divisor, count, width).laps
            variants.append(self._variant(k, width, straddles, laps, n <= 32 * width))
        return variants


def _runs(spec: Spec, n: int, k: int) -> Iterator[tuple[int, bool]]:
    """The widest that keeps within a row; and, if that is narrow, the widest that straddles."""
    out, size = spec.out, spec.out.dtype.itemsize
    most = min(_HELD_BYTES // (k * spec.sum_dtype.itemsize), VECTOR_BYTES // size) or 1
    widths = [w for w in _WIDTHS if w <= most]
    whole = next(w for w in widths if out.length_divisor % w == 0 and out.vector_width(w) == w)
    yield whole, False
    is_narrow = whole < widths[0] and whole * size < _SHORTEST_RUN_BYTES
    if is_narrow and spec.out_is_dense and n >= widths[0]:
        yield widths[0], True


class _Variant(Variant):
    """A thread's run of `width` results `straddles` rows, or lies within one."""

    def __init__(
        self, spec: Spec, k: int, width: int, straddles: bool, laps: int, has_short_rows: bool
    ) -> None:
        self.name = "straddling" if straddles else "bands"
        self._spec, self._k, self._width, self._straddles = spec, k, width, straddles
        gpu, rates = spec.gpu, spec.gpu.rates
        term = rates.outer_straddling_term_clocks if straddles else rates.outer_term_clocks
        # Few rows longer than a sector can be in flight, so a wider run does not repay their loads.
        is_long = k * spec.a.dtype.itemsize > SECTOR_BYTES and spec.dtype.kind != "c"
        multiply = term if is_long else term / width
        multiply += 1 / (multiplies_per_clock(spec.sum_dtype, gpu) * spec.terms_at_once)
        multiply *= 1 + (straddles and has_short_rows)  # Most warps then multiply two rows.
        multiply += rates.outer_bool_clocks * (spec.dtype.kind == "b")
        # A thread finds its place and loads its own columns of B, which only many laps repay.
        are_a_line_apart = spec.b.by_rows and width * k * spec.b.dtype.itemsize == CACHE_LINE_BYTES
        conflicts = are_a_line_apart and not has_short_rows
        multiply += (rates.outer_load_clocks + rates.outer_gather_clocks * conflicts) / laps
        result = (rates.outer_result_clocks + rates.outer_thread_clocks / laps) / width
        traffic = Traffic.of(spec, rates.outer_traffic)
        traffic.a *= rates.outer_read_traffic
        self.cost = StreamingCost(gpu, traffic, result, multiply, rates.outer_matrix_clocks)

    def bind(self, p: Problem, splits: int, seconds: float) -> Program:
        rows, laps, across, down = _grid(self._spec, p.m, p.n, p.k, p.n, p.count, self._width)
        blocks = p.count * across * down
        if max(p.m, rows * p.n) > _LONGEST_SIDE or blocks > MOST_BLOCKS:
            raise UnsuitableError("it counts rows, columns and blocks in 32 bits")
        structs = problem_struct(p), int64s(rows, laps, across, down)
        return Program(p, (Launch(self.kernel(laps > 1), blocks, _THREADS, structs),), seconds)

    def _make_kernel(self, has_laps: bool) -> Kernel:
        spec, k, width = self._spec, self._k, self._width
        in_flight = 1 if not has_laps else 4 if k * spec.a.dtype.itemsize <= 16 else 2
        constants = {"K": k, "WIDTH": width, "IN_FLIGHT": in_flight, "STRADDLES": self._straddles}
        source = Path(__file__).with_suffix(".cu")
        return make_kernel(source, spec, _THREADS, {**constants, "OUT_WIDTH": width})


class _Grid(NamedTuple):
    """A matrix's blocks. Each takes one band of `rows` in each of its `laps`."""

    rows: int
    laps: int
    across: int
    down: int


def _grid(spec: Spec, m: int, n: int, k: int, divisor: int, count: int, width: int) -> _Grid:
    """`divisor` divides the true length of a row, which `n` may be rounded up from."""
    # A band is whole sectors, and a few blocks; or, where that leaves few laps, whole runs and one.
    for unit, blocks in ((max(1, SECTOR_BYTES // spec.out.dtype.itemsize), 4), (width, 1)):
        period = unit // math.gcd(unit, divisor)
        rows = min(m, period * max(1, blocks * _THREADS * width // (period * n)))
        if rows * _FEW_LAPS <= m:
            break
    across, bands = ceil_div(rows * n, width * _THREADS), ceil_div(m, rows)
    # Short-lived blocks store in a better order, but each must repay loading B.
    repaying = max(_FEW_LAPS, VECTOR_BYTES * k // spec.out.dtype.itemsize)
    most = min(_MOST_LAPS, repaying) if bands > 2 * _MOST_LAPS else _MOST_LAPS
    down = ceil_div(_BLOCKS_PER_SM * spec.gpu.multiprocessors, count * across)
    down = min(down, ceil_div(bands, _FEWEST_LAPS))
    laps = ceil_div(bands, max(down, ceil_div(bands, most)))
    return _Grid(rows, laps, across, ceil_div(bands, laps))
