"""Large batches of tiny matrices, by a kernel compiled for their shape."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from matmill.devices.program import Constant, Gpu, Launch
from matmill.problem import Matrices, Problem, ceil_div, merge_batch_axes, round_up
from matmill.strategies.base import KernelStrategy, Program, UnsuitableError
from matmill.strategies.cuda.launches import LAUNCH_SECONDS, MOST_BLOCKS, Split, simplified
from matmill.strategies.cuda.rates import multiplies_per_clock, overlapped
from matmill.strategies.cuda.tiny_staging import LONGEST_PATCH, Order, Staging

_LONGEST_SIDE = 40
_GROUP_BYTES = 16 << 10  # Small enough for many blocks on an SM, some loading while some multiply.
_MOST_THREADS = 256
_RESIDENT_THREADS = 640
_BYTES_PER_THREAD = 320  # With more, an SM's shared memory would hold too few threads.
_SUM_REGISTERS = 32
_SHORTEST_WALKED_AXIS = 2048  # Along a shorter last axis, too many groups would be part empty.
_LARGE_BATCH_BYTES = 4 << 20
_OWN_KERNEL_SECONDS = 3e-6  # A handicap for any smaller batch, which would not repay a compile.


@dataclass(frozen=True)
class Tiny(KernelStrategy):
    """Sides up to 40, through shared memory. A tall matrix counts as a batch of its rows."""

    name = "tiny"
    summary = "a kernel compiled for one tiny shape, moving whole groups of matrices"

    def _program(self, problem: Problem, gpu: Gpu) -> Program:
        p = _as_tiny_batch(simplified(problem))
        fitting = (x for x in _layouts(p, gpu) if x.shared_bytes <= gpu.shared_bytes // 2)
        layout = min(fitting, key=lambda x: (x.rank, x.clocks / x.group), default=None)
        if layout is None or layout.blocks > MOST_BLOCKS:
            raise UnsuitableError("a group of these matrices does not fit a block")
        handicap = _OWN_KERNEL_SECONDS * (p.stored_bytes < _LARGE_BATCH_BYTES)
        return Program(p, (layout.launch(),), layout.seconds + handicap)


@dataclass(frozen=True)
class _Layout:
    """One way to stage the arrays, and the patch of a result that each thread computes."""

    p: Problem
    gpu: Gpu
    stagings: tuple[Staging, Staging, Staging]
    rows: int
    cols: int

    @functools.cached_property
    def by_fours(self) -> bool:
        """Whether bytes are multiplied four at a time."""
        p = self.p
        are_bytes = all(x.dtype.name in ("int8", "uint8") for x in (p.a, p.b))
        in_words = p.k % 4 == 0 or any(x.realigned for x in self.stagings)
        return are_bytes and p.dtype.kind in "iu" and p.sum_dtype.itemsize == 4 and in_words

    @property
    def k(self) -> int:
        return round_up(self.p.k, 4) if self.by_fours else self.p.k

    @property
    def depth(self) -> int:
        return math.gcd(self.k, 8)

    @functools.cached_property
    def along_k(self) -> tuple[bool, bool]:
        return _is_along_k(self.p.a), _is_along_k(self.p.b.T)

    @functools.cached_property
    def widths(self) -> list[int]:
        sides = zip(self.stagings, self.along_k, (self.rows, self.cols), strict=False)
        return [x.read_width(self.depth if along else lines) for x, along, lines in sides]

    @property
    def run(self) -> int:
        """A thread's results that are neighbours in a row."""
        return 1 if self.along_k[1] else self.widths[1]

    @functools.cached_property
    def patches(self) -> int:
        return ceil_div(self.p.m, self.rows) * ceil_div(self.p.n, self.cols)

    @functools.cached_property
    def bytes_each(self) -> int:
        return max(1, sum(x.bytes_each for x in self.stagings))

    @functools.cached_property
    def group(self) -> int:
        work = max(1, _GROUP_BYTES // self.bytes_each, 64 // self.patches) * self.patches
        rounds = _MOST_THREADS if work > _MOST_THREADS else 32
        whole = max(1, work // rounds * rounds // self.patches)
        return round_up(whole, max(x.group_multiple for x in self.stagings))

    @property
    def threads(self) -> int:
        return min(_MOST_THREADS, round_up(self.group * self.patches, 32))

    @property
    def crowding(self) -> float:
        """Scattered loads wait in the L1 cache. Over 1, shared memory leaves them too little."""
        if not any(x.is_scattered for x in self.stagings):
            return 0.0
        taken = ceil_div(_RESIDENT_THREADS, self.threads) * self.shared_bytes
        return taken / (0.72 * self.gpu.shared_bytes)

    @property
    def blocks_per_sm(self) -> int:
        """At least. Left more registers, the compiler would fill them with bytes read early."""
        if 0 < self.crowding <= 1:  # More blocks fill the wait for those loads.
            return min(16, ceil_div(_RESIDENT_THREADS, self.threads))
        is_light = self.by_fours and all(x.order != Order.BY_ELEMENT for x in self.stagings)
        fitting = self.gpu.shared_bytes // self.shared_bytes if is_light else 0
        return min(16, max(_RESIDENT_THREADS // self.threads, min(fitting, 960 // self.threads)))

    @property
    def shared_bytes(self) -> int:
        return sum(x.shared_bytes(self.group) for x in self.stagings)

    @property
    def blocks(self) -> int:
        walked = self.p.count if self.stagings[0].crosses_axes else self.p.batch[-1]
        return self.p.count // walked * ceil_div(walked, self.group)

    @functools.cached_property
    def clocks(self) -> float:
        """An SM's, for each group: arithmetic, and passes of shared memory, conflicts counted."""
        p, across = self.p, ceil_div(self.p.n, self.cols)
        lanes = [(t // self.patches, t % self.patches // across, t % across) for t in range(32)]
        passes = conversions = 0.0
        for side, lines in enumerate((self.rows, self.cols)):
            staging, width = self.stagings[side], self.widths[side]
            along = self.along_k[side]
            places = [
                (t[0], t[side + 1], 0) if along else (t[0], 0, t[side + 1] * width) for t in lanes
            ]
            passes += staging.passes(places, width) * lines * self.k / width
            is_ready = staging.x.dtype.itemsize >= 4 or (self.by_fours and along)
            conversions += 0 if is_ready else lines * self.k / 2
        stored = [(matrix, row, col * self.run) for matrix, row, col in lanes]
        width = self.stagings[2].read_width(self.run)
        passes += self.stagings[2].passes(stored, width) * self.rows * self.cols / width
        arithmetic = (
            32 * self.rows * self.cols * self.k / multiplies_per_clock(p.sum_dtype, self.gpu)
        )
        arithmetic /= 4 if self.by_fours else 1
        warps = ceil_div(self.group * self.patches, 32)
        copies = self.group * sum(x.copy_clocks(self.group) for x in self.stagings)
        sharing, issuing = warps * passes + copies, warps * (arithmetic + conversions + 10)
        return max(sharing, issuing) + 0.5 * min(sharing, issuing)

    @property
    def rank(self) -> float:
        """All layouts that keep up with memory are as good as each other."""
        moving = self.p.stored_bytes / self.gpu.bandwidth
        busy = ceil_div(self.blocks, self.gpu.multiprocessors) * self.clocks / self.gpu.clock
        # Padding keeps the copies from being asynchronous, so it must earn its place.
        is_padded = any(x.padded or x.realigned for x in self.stagings)
        return max(moving * (1.05 if is_padded else 1), busy) * max(1, self.crowding)

    @property
    def seconds(self) -> float:
        scattered = sum(
            x.x.rows * x.x.cols / x.copy_width * (1 if x.order == Order.SHARED else self.group)
            for x in self.stagings
            if x.order != Order.DENSE
        )
        clocks = ceil_div(self.blocks, self.gpu.multiprocessors) * (
            0.82 * self.clocks + 0.11 * scattered
        )
        moved = max(self.p.stored_bytes, self.p.count * self.bytes_each)
        return LAUNCH_SECONDS / 3 + overlapped(clocks / self.gpu.clock, moved / self.gpu.bandwidth)

    def launch(self) -> Launch:
        p = self.p
        constants: dict[str, Constant] = {"M": p.m, "N": p.n, "K": p.k, "DEPTH": self.depth}
        constants |= {"PATCH_M": self.rows, "PATCH_N": self.cols, "GROUP": self.group}
        constants |= {"CROSSES_AXES": self.stagings[0].crosses_axes, "BY_FOURS": self.by_fours}
        constants["OUT_RUN"] = self.stagings[2].read_width(self.run)
        constants["BLOCKS_PER_SM"] = self.blocks_per_sm
        for name, along, width in zip("AB", self.along_k, self.widths, strict=True):
            constants |= {f"{name}_ALONG_K": along, f"{name}_WIDTH": width}
        for name, staging in zip(("A", "B", "OUT"), self.stagings, strict=True):
            constants |= staging.constants(name, self.group)
        source = Path(__file__).with_suffix(".cu")
        return Split.of(p, 1, 1).launch(
            source, self.blocks, self.threads, constants, shared_bytes=self.shared_bytes
        )


def _layouts(p: Problem, gpu: Gpu) -> Iterator[_Layout]:
    crosses_axes = len(p.batch) > 1 and p.batch[-1] < _SHORTEST_WALKED_AXIS
    arrays = *(x if _is_along_k(x) else x.T for x in (p.a, p.b.T)), p.out
    if any(Staging(x, crosses_axes).lap_bytes >= 2**31 for x in arrays):
        raise UnsuitableError("it counts some strides in 32 bits")
    most_sums = _SUM_REGISTERS * 4 // p.sum_dtype.itemsize
    # A longer side that makes no fewer patches only wastes sums, unless it allows wider reads.
    rows, cols = (
        [
            n
            for n in range(1, min(side, LONGEST_PATCH) + 1)
            if n in (1, 4) or ceil_div(side, n) < ceil_div(side, n - 1)
        ]
        for side in (p.m, p.n)
    )
    for stagings in _stagings(arrays, crosses_axes):
        for patch in ((i, j) for i in rows for j in cols if i * j <= most_sums):
            layout = _Layout(p, gpu, stagings, *patch)
            if patch == (1, 1) or layout.patches * _BYTES_PER_THREAD >= layout.bytes_each:
                yield layout


def _stagings(
    arrays: tuple[Matrices, ...], crosses_axes: bool
) -> Iterator[tuple[Staging, Staging, Staging]]:
    ragged = tuple(Staging(x, crosses_axes).is_ragged for x in arrays[:2])
    for padded, realigned in itertools.product((False, True), sorted({(False, False), ragged})):
        a, b = (Staging(arrays[i], crosses_axes, padded, True, realigned[i]) for i in range(2))
        yield a, b, Staging(arrays[2], crosses_axes, padded)


def _is_along_k(x: Matrices) -> bool:
    """How an operand, with K as its columns, lies in shared memory.

    That is as in memory. But where the batch is innermost it is free, and bytes are best along K.
    """
    is_free = 0 < abs(x.batch_strides[-1]) < min(abs(x.row_stride), abs(x.col_stride))
    return x.is_row_major or (is_free and x.dtype.itemsize == 1)


def _as_tiny_batch(p: Problem) -> Problem:
    if p.n > _LONGEST_SIDE >= p.m:
        p = p.transposed()
    if max(p.n, p.k) > _LONGEST_SIDE:
        raise UnsuitableError(f"it takes sides up to {_LONGEST_SIDE}")
    if p.m <= _LONGEST_SIDE:
        return p
    # Several rows to a matrix let a thread use each value of a larger B more than once.
    rows = math.gcd(p.m, 4) if p.n * p.k > 64 and p.a.is_row_major and p.out.is_row_major else 1
    batch = (*p.batch, p.m // rows)

    def cut(x: Matrices) -> Matrices:
        strides = (*x.batch_strides, rows * x.row_stride)
        row_stride = x.row_stride if rows > 1 else 0
        return replace(x, rows=rows, row_stride=row_stride, batch=batch, batch_strides=strides)

    shared = replace(p.b, batch=batch, batch_strides=(*p.b.batch_strides, 0))
    a, b, out = merge_batch_axes([cut(p.a), shared, cut(p.out)])
    return replace(p, a=a, b=b, out=out)
