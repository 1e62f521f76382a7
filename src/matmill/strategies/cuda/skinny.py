"""Products that are one pass over memory, with no staging and no copy."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path

from matmill.devices.program import Gpu, Launch
from matmill.problem import VECTOR_BYTES, Matrices, Problem, ceil_div, round_up
from matmill.strategies.base import KernelStrategy, Program, UnsuitableError
from matmill.strategies.cuda.launches import (
    LAUNCH_SECONDS,
    MOST_BLOCKS,
    SPLITS,
    Split,
    check_setting,
    power_of_two_from,
    simplified,
)
from matmill.strategies.cuda.rates import multiplies_per_clock, overlapped

_THREADS = 256
_SUM_REGISTERS = 64
_LOAD_REGISTERS = 64
_LONGEST_CHAIN = 1024  # Additions by one thread; a longer chain of floats would drift.
_PARTIAL_BYTES = 4 << 20


@dataclass(frozen=True)
class _Side:
    """A thread's share of one operand: `Runs` in patch.cuh."""

    x: Matrices  # As lines along K.
    patch: int
    depth: int

    @property
    def along_k(self) -> bool:
        return self.x.is_row_major

    @property
    def width(self) -> int:
        return _width(self.x, self.depth if self.along_k else self.patch)

    @property
    def is_loose(self) -> bool:
        """Whether its loads are wider than its alignment: see `load_loose` in vectors.cuh."""
        return self.width > (self.x if self.along_k else self.x.T).vector_width(self.width)

    @property
    def run(self) -> int:
        return 1 if self.along_k else self.width

    @property
    def loads(self) -> int:
        return self.patch * self.depth // self.width

    @property
    def registers(self) -> int:
        return self.loads * (ceil_div(self.width * self.x.dtype.itemsize, 4) + self.is_loose)

    @property
    def instructions(self) -> int:
        return self.registers if self.is_loose else self.loads

    @property
    def lanes_wanted(self) -> int:
        return power_of_two_from(ceil_div(self.x.rows, self.patch))

    @property
    def lanes_to_coalesce(self) -> int:
        """A warp, or less of one where that leaves clearly fewer lanes idle at the edge."""
        patches = ceil_div(self.x.rows, self.patch)
        best = min((32, 16, 8), key=lambda lanes: round_up(patches, lanes) * (1 + 1 / lanes))
        return min(best, self.lanes_wanted)


@dataclass(frozen=True)
class Skinny(KernelStrategy):
    """Matrix-vector, dot, outer and other skinny products, straight from memory to registers.

    Args:
        splits: How many parts K is summed in, at most.
    """

    name = "skinny"
    summary = "one pass from memory to registers, for vectors and skinny shapes"

    splits: int | None = None

    def __post_init__(self) -> None:
        check_setting("splits", self.splits, SPLITS)

    def _program(self, problem: Problem, gpu: Gpu) -> Program:
        p = simplified(problem)
        layout = _Layout.of(p)
        resident = layout.blocks_per_sm * gpu.multiprocessors
        split = Split.of(p, self.splits or _splits(layout, resident), layout.each_round)
        if layout.blocks * split.count > MOST_BLOCKS:
            raise UnsuitableError("it would need more blocks than a launch can have")
        launches = (layout.launch(split), *split.combine())
        return Program(p, launches, _seconds(layout, split, gpu), split.scratch_bytes)


@dataclass(frozen=True)
class _Layout:
    """What each thread holds, and how a block's threads lie along M, N, K and the batch."""

    p: Problem
    a: _Side
    b: _Side
    in_flight: int
    lanes: dict[str, int]  # From the axis that takes the lowest bits of a thread's index.

    @classmethod
    def of(cls, p: Problem) -> _Layout:
        # The layout follows the long side; the short one is held whole if it can be.
        long, short = ("m", "n") if (p.m >= p.n and p.k > min(p.n, 4)) or p.n == 1 else ("n", "m")
        lines = {"m": p.a, "n": p.b.T}
        sides = dict(zip((long, short), _sides(p, lines[long], lines[short]), strict=True))
        a, b = sides["m"], sides["n"]
        most = min(8, max(1, _LOAD_REGISTERS // (a.registers + b.registers)))
        in_flight = min(1 << most.bit_length() - 1, power_of_two_from(ceil_div(p.k, a.depth)))
        return cls(p, a, b, in_flight, _lanes(p, sides, long, short, in_flight))

    @property
    def grid(self) -> tuple[int, int, int]:
        """Blocks across, down, and along the batch."""
        across = ceil_div(self.p.n, self.b.patch * self.lanes["n"])
        down = ceil_div(self.p.m, self.a.patch * self.lanes["m"])
        return across, down, ceil_div(self.p.count, self.lanes["batch"])

    @property
    def blocks(self) -> int:
        return math.prod(self.grid)

    @property
    def each_round(self) -> int:
        """How far along K a block gets with one round of loads."""
        return self.a.depth * self.in_flight * self.lanes["k"]

    @property
    def sum_registers(self) -> int:
        return self.a.patch * self.b.patch * self.p.sum_dtype.itemsize // 4

    @property
    def blocks_per_sm(self) -> int:
        loads = self.in_flight * (self.a.registers + self.b.registers)
        return max(1, min(4, 65536 // _THREADS // (self.sum_registers + loads + 32)))

    def bits(self, axis: str) -> tuple[int, int]:
        """Of a thread's index, for one axis: the first, and how many."""
        before = math.prod(list(self.lanes.values())[: list(self.lanes).index(axis)])
        return before.bit_length() - 1, self.lanes[axis].bit_length() - 1

    def cache_lines(self, x: Matrices, rows: str, cols: str) -> int:
        """That one access by a warp touches, in an array that runs along these axes."""
        apart = {"m": self.a.run, "n": self.b.run, "k": self.a.depth, "batch": 1}
        strides = {rows: x.row_stride, cols: x.col_stride, "batch": x.batch_strides[-1]}
        steps = [
            (self.bits(axis)[0], self.lanes[axis], apart[axis] * step)
            for axis, step in strides.items()
        ]
        starts = (
            sum((t >> shift) % lanes * step for shift, lanes, step in steps) for t in range(32)
        )
        return len({start * x.dtype.itemsize // 128 for start in starts})

    def launch(self, split: Split) -> Launch:
        a, b = self.a, self.b
        constants = {"PATCH_M": a.patch, "PATCH_N": b.patch, "DEPTH": a.depth}
        constants |= {"IN_FLIGHT": self.in_flight, "BLOCKS_PER_SM": self.blocks_per_sm}
        small, large = sorted((self.p.a, self.p.b), key=lambda x: x.stored_bytes)
        constants["BATCH_FIRST"] = large.distinct == 1 < small.distinct
        for name, side in (("A", a), ("B", b)):
            constants |= {f"{name}_ALONG_K": side.along_k, f"{name}_WIDTH": side.width}
            constants[f"{name}_LOOSE"] = side.is_loose
        axes = (field for axis in ("m", "n", "k", "batch") for field in self.bits(axis))
        source, blocks = Path(__file__).with_suffix(".cu"), self.blocks * split.count
        return split.launch(
            source, blocks, _THREADS, constants, b.run, structs=((*axes, *self.grid),)
        )


def _width(lines: Matrices, most: int) -> int:
    """Elements in one load. One at a time, narrow ones could not keep up with memory."""
    x, size = lines if lines.is_row_major else lines.T, lines.dtype.itemsize
    loose = size < 4 <= most * size and x.col_stride == 1 and min(x.cols, lines.cols) >= 64
    loose &= lines.col_stride > 0  # The kernel takes care only at the end of K.
    return min(most, VECTOR_BYTES // size) if loose else x.vector_width(most)


def _sides(p: Problem, long: Matrices, short: Matrices) -> tuple[_Side, _Side]:
    most_sums = _SUM_REGISTERS * 4 // p.sum_dtype.itemsize
    if long.is_row_major:
        depth, run = _width(long, VECTOR_BYTES), 4
    else:
        run = max(4, _width(long, VECTOR_BYTES))
        depth = _width(short, 4) if short.is_row_major else 1
    long_patch = min(run, power_of_two_from(long.rows))
    # Where both are short, lanes share the result, which leaves registers for loads.
    most = 4 if long.rows <= 32 or p.k <= 4 else 16
    short_patch = min(most, power_of_two_from(short.rows), max(1, most_sums // long_patch))
    while True:
        sides = _Side(long, long_patch, depth), _Side(short, short_patch, depth)
        if depth == 1 or (depth <= p.k and sides[0].registers + sides[1].registers <= 80):
            return sides
        depth //= 2


def _lanes(
    p: Problem, sides: dict[str, _Side], long: str, short: str, in_flight: int
) -> dict[str, int]:
    """Shares out a block's threads, first where that makes their accesses coalesce."""
    along_k = sides[long].along_k
    steps = ceil_div(p.k, sides[long].depth)
    # A lane should load enough to repay adding it to the others, but short rows must be coalesced.
    k_wanted = power_of_two_from(steps // (4 * in_flight))
    k_least = min(8, power_of_two_from(steps)) if along_k else 1
    mostly_stores = p.k <= min(p.m, p.n)
    lanes = dict.fromkeys(
        (short, "k", long, "batch") if along_k else (short, long, "k", "batch"), 1
    )
    if mostly_stores:
        lanes = dict.fromkeys(("n", "m", "k", "batch"), 1)
    wishes = (
        ("n", sides["n"].lanes_to_coalesce if mostly_stores else 1),
        ("m", sides["m"].lanes_wanted if mostly_stores else 1),
        (short, min(4, sides[short].lanes_wanted)),
        ("k", 1 if mostly_stores else k_least),
        (long, 1 if along_k else sides[long].lanes_to_coalesce),
        ("k", k_wanted),
        (long, sides[long].lanes_wanted),
        (short, sides[short].lanes_wanted),
        ("batch", _THREADS),
    )
    for axis, wanted in wishes:
        free = _THREADS // math.prod(lanes.values())
        lanes[axis] = max(lanes[axis], min(wanted, lanes[axis] * free))
    return lanes


def _splits(layout: _Layout, resident: int) -> int:
    """The fewest that fill whole waves of the card and keep each thread's chain short."""
    p, blocks = layout.p, layout.blocks
    rounds = ceil_div(p.k, layout.each_round)
    if rounds <= 8:  # A second launch would cost more than it saved.
        return 1
    least = ceil_div(p.k, layout.lanes["k"] * _LONGEST_CHAIN)
    for waves in range(ceil_div(least * blocks, resident), 5):
        if (splits := waves * resident // blocks) * blocks >= 0.9 * waves * resident:
            least = splits
            break
    affordable = _PARTIAL_BYTES // (p.count * p.m * p.n * p.sum_dtype.itemsize)
    return max(1, min(least, rounds // 2, affordable))


def _seconds(layout: _Layout, split: Split, gpu: Gpu) -> float:
    p, a, b, k_lanes = layout.p, layout.a, layout.b, layout.lanes["k"]
    blocks, rounds = layout.blocks * split.count, split.length // layout.each_round
    stores = a.patch * b.patch / (1 if split.count > 1 else p.out.vector_width(b.run))
    arithmetic = 50 * a.patch * b.patch * a.depth / multiplies_per_clock(p.sum_dtype, gpu)
    unpacking = {"b": 11}.get(p.a.dtype.kind, 0.38 * (p.a.dtype.itemsize < 4))
    each_patch = (
        arithmetic
        + unpacking * (a.patch + b.patch) * a.depth
        + 3.1 * (a.instructions + b.instructions)
    )
    finishing = 85 + 10 * stores + 1.3 * layout.sum_registers * math.log2(k_lanes)
    issuing = rounds * layout.in_flight * each_patch + finishing
    lines = a.instructions * layout.cache_lines(
        p.a, "m", "k"
    ) + b.instructions * layout.cache_lines(p.b, "k", "n")
    patches = min(rounds * layout.in_flight, ceil_div(p.k, a.depth * k_lanes))
    addressing = 0.6 * patches * lines + 3.7 * stores * layout.cache_lines(p.out, "m", "n")
    busy = ceil_div(blocks, gpu.multiprocessors) * _THREADS / 32 * overlapped(issuing, addressing)
    waves = ceil_div(blocks, gpu.multiprocessors * layout.blocks_per_sm)
    waiting = waves * (965 * rounds + 480 + 5.9 * issuing)
    across, down, _ = layout.grid
    reread = p.count * p.k * (p.m * across * p.a.dtype.itemsize + p.n * down * p.b.dtype.itemsize)
    moving = max(0.94 * p.stored_bytes + 0.2 * p.out.stored_bytes, 0.23 * reread) / gpu.bandwidth
    working = overlapped(busy / gpu.clock, waiting / gpu.clock, moving)
    return LAUNCH_SECONDS / 2 + working + split.seconds(gpu)
