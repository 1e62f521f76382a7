"""Products that are one pass over memory, with no staging and no copy."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from pathlib import Path

from matmill.kernels.costs import (
    TiledCost,
    Traffic,
    least_multiply_seconds,
    multiplies_per_clock,
)
from matmill.kernels.launches import MOST_BLOCKS, check_setting, make_kernel
from matmill.kernels.skinny_threads import THREADS, ThreadLayout, shape_class
from matmill.kernels.spec import Layout, Sizes, Spec
from matmill.kernels.split_k import SPLITS, SplitK, cluster_splits
from matmill.kernels.tuned import Family, TunedStrategy, Variant
from matmill.problem import CACHE_LINE_BYTES, SECTOR_BYTES, Problem, ceil_div
from matmill.runtime.program import Constant, Kernel, Launch, int64s
from matmill.strategy import Program, UnsuitableError

_LONGEST_CHAIN = 1024  # Additions by one thread; a longer chain of floats would drift.
_PARTIAL_BYTES = 4 << 20
_WARP, _NARROW = 32, (8, 2)  # Lanes abreast, where memory runs across K.
_SHORTEST_NARROWED_K, _MOST_NARROWED_VECTORS = 1536, 8


@dataclass(frozen=True)
class Skinny(TunedStrategy):
    """Matrix-vector, dot, outer and other skinny products, straight from memory to registers.

    Args:
        splits: How many parts K is summed in, at most.
    """

    name = "skinny"
    summary = "one pass from memory to registers, for vectors and skinny shapes"

    splits: int | None = None

    def __post_init__(self) -> None:
        check_setting("splits", self.splits, SPLITS)

    def _family(self, spec: Spec) -> Family:
        return _Family(self, spec)


class _Family(Family):
    def __init__(self, settings: Skinny, spec: Spec) -> None:
        self.handicap = spec.gpu.rates.special_kernel_handicap
        self.multiply_seconds = spec.gpu.rates.skinny_multiply_issue * least_multiply_seconds(spec)
        self._spec = spec
        self._variant = functools.lru_cache(256)(functools.partial(_Variant, spec, settings.splits))

    def variants(self, sizes: Sizes) -> list[Variant]:
        m, n, k, _, a_count, b_count = sizes
        # Blocks that read the same part of a large shared operand run together.
        is_shared = (a_count == 1 < b_count and m > b_count * n) or (
            b_count == 1 < a_count and n >= a_count * m
        )
        shape = shape_class(m), shape_class(n), shape_class(k), m >= n, is_shared
        return [self._variant(*shape, x) for x in (_WARP, *_NARROW * self._may_narrow(sizes))]

    def _may_narrow(self, sizes: Sizes) -> bool:
        """Narrow tiles give clusters more of the card, which can save the second launch.

        Their short runs repay that only from the L2 cache.
        """
        m, n, k, count, _, _ = sizes
        spec, long = self._spec, self._spec.a if m >= n else self._spec.b
        if k < _SHORTEST_NARROWED_K or min(m, n) > _MOST_NARROWED_VECTORS or long.by_rows:
            return False
        is_cached = count * max(m, n) * k * long.dtype.itemsize <= spec.gpu.l2_bytes / 2
        return is_cached and cluster_splits(spec) > 1


class _Variant(Variant):
    fresh_sum = 1

    def __init__(
        self,
        spec: Spec,
        splits: int | None,
        m: int,
        n: int,
        k: int,
        is_tall: bool,
        is_shared: bool,
        abreast: int,
    ) -> None:
        self.name = "registers" if abreast == _WARP else f"{abreast} abreast"
        self._spec, self._batch_first = spec, is_shared
        self._threads = ThreadLayout(spec, m, n, k, is_tall, abreast)
        self.cost: TiledCost = _cost(spec, splits, self._threads, m, n, k, abreast < _WARP)

    def parts(self, sizes: Sizes, splits: int) -> int:
        return splits * self._threads.lanes["k"]

    @functools.cached_property
    def _axes(self) -> list[int]:
        return [x for axis in ("m", "n", "k", "batch") for x in self._threads.bits(axis)]

    def bind(self, p: Problem, splits: int, seconds: float) -> Program:
        rows, cols, _ = self.cost.tile
        split = SplitK(p, self.cost, splits)
        grid = ceil_div(p.n, cols), ceil_div(p.m, rows), ceil_div(p.count, self.cost.matrices)
        blocks = math.prod(grid) * split.count
        if blocks > MOST_BLOCKS:
            raise UnsuitableError("it would need more blocks than a launch can have")
        structs = split.problem_struct, int64s(*self._axes, *grid)
        if split.cluster > 1:
            kernel, shared = self._clustered_kernel, THREADS * 4 * self._threads.sum_registers
        else:
            kernel, shared = self.kernel(bool(split.combine)), 0
        launch = Launch(kernel, blocks, THREADS, structs, shared, cluster=split.cluster)
        return Program(p, (launch, *split.combine), seconds, split.scratch_bytes)

    @functools.cached_property
    def _clustered_kernel(self) -> Kernel:
        """It is one of its own, since its code would slow the short-lived blocks of the others."""
        return self._make_kernel(False, has_clusters=True)

    def _make_kernel(self, is_split: bool, has_clusters: bool = False) -> Kernel:
        t = self._threads
        constants: dict[str, Constant] = {
            "THREAD_M": t.a.lines,
            "THREAD_N": t.b.lines,
            "DEPTH": t.a.depth,
            "IN_FLIGHT": t.in_flight,
            "BLOCKS_PER_SM": t.blocks_per_sm,
            "BATCH_FIRST": self._batch_first,
        }
        for name, side in (("A", t.a), ("B", t.b)):
            constants[f"{name}_ALONG_K"] = side.along_k
            constants[f"{name}_WIDTH"] = side.width
            constants[f"{name}_UNALIGNED"] = side.is_unaligned
        source = Path(__file__).with_suffix(".cu")
        return make_kernel(
            source,
            self._spec,
            THREADS,
            constants,
            out_width=t.b.run,
            is_split=is_split,
            cluster_splits=self.cost.cluster_splits if has_clusters else 1,
        )


class _Cost(TiledCost):
    def split_counts(self, tiles: int, k: int) -> list[int]:
        """The fewest that fill whole waves of the card and keep each thread's chain short."""
        rows, cols, depth = self.tile
        rounds, resident = ceil_div(k, depth), self.resident
        if self.splits or rounds <= 8:  # A second launch would cost more than it saved.
            return [self.splits or 1]
        least = ceil_div(k, self.longest_split)
        for waves in range(ceil_div(least * tiles, resident), 5):
            if (splits := waves * resident // tiles) * tiles >= 0.9 * waves * resident:
                least = splits
                break
        partials = tiles * self.matrices * rows * cols * self.spec.sum_dtype.itemsize
        filling = max(1, min(least, rounds // 2, _PARTIAL_BYTES // partials))
        return [filling, *self.clustered(tiles, ceil_div(k, self.longest_split), filling - 1)]


def _cost(
    spec: Spec, splits: int | None, t: ThreadLayout, m: int, n: int, k: int, is_narrow: bool
) -> TiledCost:
    gpu, rates, a, b, lanes = spec.gpu, spec.gpu.rates, t.a, t.b, t.lanes
    apart = {"m": a.run, "n": b.run, "k": a.depth}
    sizes = {"m": m, "n": n, "k": k}

    def cache_lines(x: Layout, rows: str, cols: str) -> float:
        """That one access by a warp touches, were the array dense."""
        inner, outer = (cols, rows) if x.by_rows else (rows, cols)
        size = CACHE_LINE_BYTES if x.is_scattered else x.dtype.itemsize
        lines, stride = 1.0, size
        for axis, length in ((inner, sizes[inner]), (outer, sizes[outer]), ("batch", 1)):
            abreast, step = t.lanes_in_a_warp(axis), apart.get(axis, 1) * stride
            lines, stride = (
                min(lines * abreast, max(lines, abreast * step / CACHE_LINE_BYTES)),
                stride * length,
            )
        return lines

    multiplications = 32 * a.lines * b.lines * ceil_div(a.depth, spec.terms_at_once)
    elements = (a.lines + b.lines) * a.depth
    unpacking = elements * (30 if spec.a.dtype.kind == "b" else spec.a.dtype.itemsize < 4)
    issuing = (
        rates.skinny_multiply_issue * multiplications / multiplies_per_clock(spec.sum_dtype, gpu)
        + rates.skinny_unpack_clocks * unpacking
        + rates.skinny_load_clocks * (a.instructions + b.instructions)
    ) * t.in_flight
    lines = a.instructions * cache_lines(spec.a, "m", "k")
    lines += b.instructions * cache_lines(spec.b, "n", "k")
    addressing = rates.skinny_read_line_clocks * lines * t.in_flight
    stores = a.lines * b.lines / spec.out.vector_width(b.run)
    finishing = rates.skinny_store_clocks * (8 + stores)
    finishing += rates.skinny_shuffle_clocks * t.sum_registers * math.log2(lanes["k"])
    writing = rates.skinny_write_line_clocks * stores * cache_lines(spec.out, "m", "n")
    traffic, depth = Traffic.of(spec, rates.skinny_traffic), a.depth * t.in_flight * lanes["k"]
    traffic.reread = math.inf
    rows, cols = a.lines * lanes["m"], b.lines * lanes["n"]
    wasted = is_narrow * SECTOR_BYTES / (rows + cols)  # For each element, at the ends of its run.
    return _Cost(
        spec,
        (rows, cols, depth),
        resident=t.blocks_per_sm * gpu.multiprocessors,
        traffic=traffic,
        step_clocks=THREADS / 32 * max(issuing, addressing),
        tile_clocks=THREADS / 32 * max(finishing, writing),
        step_latency=rates.skinny_step_latency + rates.skinny_issue_latency * issuing,
        tile_latency=rates.skinny_step_latency / 2 + rates.skinny_issue_latency * finishing,
        line_bytes=(
            min(depth, k) * (spec.a.dtype.itemsize + wasted),
            min(depth, k) * (spec.b.dtype.itemsize + wasted),
        ),
        splits=splits,
        longest_split=lanes["k"] * _LONGEST_CHAIN,
        cluster_splits=cluster_splits(spec),
        matrices=lanes["batch"],
    )
