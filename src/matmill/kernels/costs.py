"""How long kernels take. A variant works out its terms once, and sizes then go through them.

Terms are in seconds. Things that happen together are joined by `overlapped`.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from matmill.dtypes import DType, accumulator
from matmill.kernels.spec import Schedule, Sizes, Spec
from matmill.kernels.tuned import call_seconds, host_seconds
from matmill.problem import Problem
from matmill.runtime.program import Gpu
from matmill.strategy import UnsuitableError

_MOST_SCHEDULED = 2**30  # Sizes and tiles, which scheduler.cuh counts in 32 bits.
_L2_SHARE = 0.8  # That operands can keep. A result takes twice its size, since each call's is new.
# A cluster lies within one GPC. On an H100 most have 16 SMs, and a few SMs take only pairs.
_GPC_SMS, _GPC_SHARE = 16, 0.91
_MULTIPLIES_IN_A_PRODUCT = {"uint64": 3, "void256": 16}  # Of 32-bit words.


def overlapped(first: float, second: float, third: float = 0.0, fourth: float = 0.0) -> float:
    """The longest, and more where another comes close to it."""
    return math.sqrt(math.hypot(first * first, second * second, third * third, fourth * fourth))


def multiplies_per_clock(dtype: DType, gpu: Gpu, *, on_tensor_cores: bool = False) -> float:
    """An SM's peak. Only float64 can use tensor cores with no cutting into limbs or pieces."""
    rates, sums = gpu.rates, accumulator(dtype)
    if sums.kind not in "fc":
        return rates.int32_lanes / _MULTIPLIES_IN_A_PRODUCT.get(sums.name, 1)
    double = rates.float64_tensor_lanes if on_tensor_cores else rates.float64_lanes
    lanes = double if sums.char in "dD" else rates.float32_lanes
    return lanes / 4 if sums.kind == "c" else lanes


def least_multiply_seconds(spec: Spec) -> float:
    """On ordinary cores."""
    gpu = spec.gpu
    return 1 / (multiplies_per_clock(spec.sum_dtype, gpu) * gpu.multiprocessors * gpu.clock)


@functools.lru_cache(4096)
def bank_passes(slots: tuple[int, ...], size: int) -> int:
    """Of shared memory, for a warp's access to these slots of `size` bytes.

    A pass serves 128 bytes' worth of lanes, and one distinct slot from each bank.
    """
    banks = 128 // size
    return sum(
        max(Counter(slot % banks for slot in set(slots[first : first + banks])).values())
        for first in range(0, 32, banks)
    )


@dataclass(slots=True)
class Traffic:
    """The time that memory takes, for each stored element of a, b and out."""

    a: float
    b: float
    out: float
    cached: float  # Up to this time, the arrays stay in the L2 cache from call to call.
    l2_speedup: float
    reread: float  # A broadcast matrix that takes longer is read again for each product.

    @classmethod
    def of(
        cls, spec: Spec, factor: float, sizes: tuple[float, float, float] | None = None
    ) -> Traffic:
        """`sizes` are the bytes for each element, where those are not its own."""
        gpu = spec.gpu
        each, (a, b, out) = factor / gpu.bandwidth, sizes or [x.dtype.itemsize for x in spec[:3]]
        l2 = gpu.l2_bytes * each
        return cls(a * each, b * each, out * each, l2 * _L2_SHARE, gpu.rates.l2_speedup, l2)

    def seconds(self, sizes: Sizes) -> float:
        m, n, k, count, a_count, b_count = sizes
        a, b = m * k * self.a, n * k * self.b
        total = out = count * m * n * self.out
        total += a * (count if a > self.reread else a_count)
        total += b * (count if b > self.reread else b_count)
        return total if total + out > self.cached else total / self.l2_speedup


class PackingCost(NamedTuple):
    """The launches before a main loop."""

    once: float
    a: float  # For each element.
    b: float
    shortest_line: float

    def seconds(self, sizes: Sizes) -> float:
        m, n, k, _, a_count, b_count = sizes
        lines = a_count * m * self.a + b_count * n * self.b
        return self.once + lines * max(k, self.shortest_line)


@dataclass(slots=True)
class TiledCost:
    """Blocks each sum a tile of the result, a step of K at a time, and K may be split among them.

    An SM is bound by the instructions that it issues, by the latency of one block, or by its
    loads from the L2 cache; and the card by its memory.
    """

    spec: Spec
    tile: tuple[int, int, int]  # Along M, N and K.
    resident: int  # Blocks that the card holds at once.
    traffic: Traffic
    step_clocks: float  # Issuing.
    tile_clocks: float
    step_latency: float
    tile_latency: float
    line_bytes: tuple[float, float]  # Loaded in a step, for each line of A and of B in the tile.
    splits: int | None = None  # If they were asked for.
    longest_split: int = 1 << 62  # Of K. Past it, K is split whatever was asked.
    cluster_splits: int = 1  # The most parts of K that a cluster of its blocks can add.
    in_step_traffic: float = 1.0  # Of `line_bytes`, while all the blocks walk K together.
    matrices: int = 1  # That share a block.
    cluster: tuple[int, int] = (1, 1)
    launches: int = 1
    packing: PackingCost | None = None
    slowdown: float = 1.0
    schedule: Schedule = Schedule.RECTANGLE
    multiply_seconds: float = field(init=False)
    _terms: tuple[float, ...] = field(init=False)

    def __post_init__(self) -> None:
        gpu, rates = self.spec.gpu, self.spec.gpu.rates
        clocks = self.step_clocks, self.tile_clocks, self.step_latency, self.tile_latency
        volume = math.prod(self.tile) * self.matrices * gpu.multiprocessors
        self.multiply_seconds = self.slowdown * self.step_clocks / (volume * gpu.clock)
        loads = (x / rates.l2_bytes_per_clock for x in self.line_bytes)
        sum_bytes = self.tile[0] * self.tile[1] * self.spec.sum_dtype.itemsize
        self._terms = (
            *(x / gpu.clock for x in (*clocks, *loads)),
            rates.launch_seconds,
            rates.split_k_traffic * self.spec.sum_dtype.itemsize / gpu.bandwidth,
            rates.split_k_cluster_clocks * sum_bytes / gpu.clock,
            host_seconds(rates, self.launches),
        )

    def tiles(self, m: int, n: int, count: int) -> int:
        """With clusters made whole."""
        (rows, cols, _), (down, across) = self.tile, self.cluster
        if self.schedule == Schedule.TRIANGLE:
            square = max(rows * down, cols * across)
            side = -(-m // square)
            return count * side * (side + 1) // 2 * (square // rows) * (square // cols)
        clusters = -(-count // self.matrices) * -(-m // (rows * down)) * -(-n // (cols * across))
        return clusters * down * across

    def most_tiles(self, p: Problem, splits: int) -> int:
        """In a launch, whatever the groups' sizes."""
        if self.schedule == Schedule.ROW_GROUPS:
            ragged_ends = min(p.count, p.m) * (self.tile[0] * self.cluster[0] - 1)
            tiles = splits * self.tiles(p.m + ragged_ends, p.n, 1)
        else:
            tiles = splits * self.tiles(p.m, p.n, p.count)
        if self.schedule and max(tiles, p.m, p.n, p.k, p.count) >= _MOST_SCHEDULED:
            raise UnsuitableError("it counts sizes and tiles in 32 bits")
        return tiles

    def split_counts(self, tiles: int, k: int) -> list[int]:
        """What was asked for; or no split, and those that fill the card or a share of it."""
        fewest = -(-k // self.longest_split)
        if self.splits:
            return [max(fewest, self.splits)]
        filling = min(self.resident // tiles, k // self.tile[2])
        if filling <= fewest:
            return [fewest]
        # A wide result's partial sums can cost more than half the card standing idle.
        fewer = {filling // 2, *self.clustered(tiles, fewest, filling)}
        return [fewest, filling, *(x for x in fewer if fewest < x < filling)]

    def fits_clusters(self, tiles: int, splits: int) -> bool:
        """Clusters leave some SMs idle, so they are used where that gives no SM another block."""
        if splits > self.cluster_splits:
            return False
        sms = self.spec.gpu.multiprocessors
        in_each_gpc = -(-tiles * splits // sms) * _GPC_SMS // splits
        return splits == 2 or tiles <= in_each_gpc * _GPC_SHARE * sms / _GPC_SMS

    def clustered(self, tiles: int, fewest: int, most: int) -> list[int]:
        """The most splits between these that need no second launch, if any do."""
        for splits in range(min(most, self.cluster_splits), max(1, fewest - 1), -1):
            if self.fits_clusters(tiles, splits):
                return [splits]
        return []

    def estimates(self, sizes: Sizes) -> list[tuple[float, float, int]]:
        m, n, k, count, _, _ = sizes
        step, tile, step_wait, tile_wait, a_line, b_line, serial, partial, remote, host = (
            self._terms
        )
        (rows, cols, depth), gpu = self.tile, self.spec.gpu
        tiles, moving = self.tiles(m, n, count), self.traffic.seconds(sizes)
        if self.schedule == Schedule.ROW_GROUPS:  # A group's last tile is half empty on average.
            tiles = self.tiles(count * (m + rows * self.cluster[0] // 2), n, 1)
        loading = (m if m < rows else rows) * a_line + (n if n < cols else cols) * b_line
        serial += self.packing.seconds(sizes) if self.packing else 0
        estimates = []
        for splits in self.split_counts(tiles, k):
            steps = -(-k // (splits * depth))
            blocks = tiles * -(-k // (steps * depth))
            rounds = -(-blocks // gpu.multiprocessors)
            issuing = rounds * (steps * step + tile)
            waiting = -(-blocks // self.resident) * (steps * step_wait + tile_wait)
            # While other SMs are idle, one can take more than its share of the L2 cache.
            shares = max(blocks / gpu.multiprocessors, rounds / gpu.rates.l2_lone_speedup)
            if blocks == tiles <= self.resident:
                shares *= self.in_step_traffic
            busy = overlapped(issuing, waiting, shares * steps * loading, moving)
            device = serial + self.slowdown * busy
            if is_combined := blocks > tiles and not self.fits_clusters(tiles, blocks // tiles):
                device += gpu.rates.split_k_seconds + blocks // tiles * count * m * n * partial
            elif blocks > tiles:
                device += gpu.rates.split_k_cluster_seconds + rounds * remote
            call = call_seconds(host + gpu.rates.host_launch if is_combined else host, device)
            estimates.append((call, device, splits))
        return estimates


@dataclass(slots=True)
class StreamingCost:
    """One launch, whose work is spread evenly over the card whatever the shape."""

    gpu: Gpu
    traffic: Traffic
    result_clocks: float
    multiply_clocks: float
    matrix_clocks: float = 0.0
    multiply_seconds: float = field(init=False)

    def __post_init__(self) -> None:
        self.multiply_seconds = self.multiply_clocks / (self.gpu.multiprocessors * self.gpu.clock)

    def estimates(self, sizes: Sizes) -> list[tuple[float, float, int]]:
        gpu, results = self.gpu, sizes.matrices * sizes.m * sizes.n
        clocks = results * (self.result_clocks + sizes.k * self.multiply_clocks)
        clocks += sizes.matrices * self.matrix_clocks
        issuing = clocks / (gpu.multiprocessors * gpu.clock)
        device = gpu.rates.launch_seconds + overlapped(issuing, self.traffic.seconds(sizes))
        return [(call_seconds(host_seconds(gpu.rates, 1), device), device, 1)]
