"""The ways that a block of tiny.cu can take a group of matrices, and the best of them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from matmill.kernels.costs import multiplies_per_clock
from matmill.kernels.launches import make_kernel
from matmill.kernels.spec import Spec
from matmill.kernels.tiny_staging import LONGEST_REGISTER_TILE, Order, Staging, Storage
from matmill.problem import ceil_div, round_up
from matmill.runtime.program import Constant, Gpu, Kernel
from matmill.strategy import UnsuitableError

GROUP_BYTES = 16 << 10  # Small enough for many blocks on an SM, some loading while some multiply.
_MOST_THREADS = 256
_RESIDENT_THREADS = 640
BYTES_PER_THREAD = 320  # With more, an SM's shared memory would hold too few threads.
_SUM_REGISTERS = 32


@functools.lru_cache(1024)
def best_block(
    spec: Spec, stored: tuple[Storage, Storage, Storage], along_k: tuple[bool, bool], rank: int
) -> Block:
    """For these arrays, which may be the spec's transposed, or cut into a batch of more axes."""
    a, b, out = (x._replace(dtype=y.dtype) for x, y in zip(spec[:3], stored, strict=True))
    spec = spec._replace(a=a, b=b, out=out, batch_rank=rank)
    blocks = _blocks(spec, stored, along_k)
    fitting = (x for x in blocks if x.shared_bytes <= spec.gpu.shared_bytes // 2)
    if not (best := min(fitting, key=lambda x: (x.rank, x.clocks / x.group), default=None)):
        raise UnsuitableError("a group of these matrices does not fit a block")
    return best


@dataclass(frozen=True)
class Block:
    """One way to stage the arrays, and the register tile of a result that each thread computes."""

    spec: Spec
    stagings: tuple[Staging, Staging, Staging]
    along_k: tuple[bool, bool]
    rows: int
    cols: int

    @property
    def gpu(self) -> Gpu:
        return self.spec.gpu

    @functools.cached_property
    def sizes(self) -> tuple[int, int, int]:
        """M, N and K."""
        a, out = self.stagings[0].x, self.stagings[2].x
        return out.rows, out.cols, a.cols if self.along_k[0] else a.rows

    @functools.cached_property
    def by_fours(self) -> bool:
        """Whether bytes are read four at a time."""
        in_words = self.sizes[2] % 4 == 0 or any(x.realigned for x in self.stagings)
        return self.spec.uses_dp4a and in_words

    @property
    def k(self) -> int:
        return round_up(self.sizes[2], 4 if self.by_fours else 1)

    @property
    def depth(self) -> int:
        return math.gcd(self.k, 8)

    @functools.cached_property
    def widths(self) -> list[int]:
        sides = zip(self.stagings, self.along_k, (self.rows, self.cols), strict=False)
        return [x.read_width(self.depth if along else lines) for x, along, lines in sides]

    @property
    def run(self) -> int:
        """A thread's results that are neighbours in a row."""
        return 1 if self.along_k[1] else self.widths[1]

    @functools.cached_property
    def tiles(self) -> int:
        return ceil_div(self.sizes[0], self.rows) * ceil_div(self.sizes[1], self.cols)

    @functools.cached_property
    def bytes_each(self) -> int:
        return max(1, sum(x.bytes_each for x in self.stagings))

    @functools.cached_property
    def group(self) -> int:
        work = max(1, GROUP_BYTES // self.bytes_each, 64 // self.tiles) * self.tiles
        rounds = _MOST_THREADS if work > _MOST_THREADS else 32
        whole = max(1, work // rounds * rounds // self.tiles)
        return round_up(whole, max(x.group_multiple for x in self.stagings))

    @functools.cached_property
    def threads(self) -> int:
        return min(_MOST_THREADS, round_up(self.group * self.tiles, 32))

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

    @functools.cached_property
    def shared_bytes(self) -> int:
        return sum(x.shared_bytes(self.group) for x in self.stagings)

    @functools.cached_property
    def clocks(self) -> float:
        """An SM's, for each group: arithmetic, and passes of shared memory, conflicts counted."""
        p, across = self.spec, ceil_div(self.sizes[1], self.cols)
        lanes = [(t // self.tiles, t % self.tiles // across, t % across) for t in range(32)]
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
        warps = ceil_div(self.group * self.tiles, 32)
        copies = self.group * sum(x.copy_clocks(self.group) for x in self.stagings)
        sharing, issuing = warps * passes + copies, warps * (arithmetic + conversions + 10)
        return max(sharing, issuing) + 0.5 * min(sharing, issuing)

    @property
    def rank(self) -> float:
        """All blocks that keep up with memory are as good as each other."""
        arrays = (x.x for x in self.stagings if x.order != Order.SHARED)
        moving = sum(x.rows * x.cols * x.dtype.itemsize for x in arrays) / self.gpu.bandwidth
        busy = self.clocks / self.group / (self.gpu.multiprocessors * self.gpu.clock)
        # Padding keeps the copies from being asynchronous, so it must earn its place.
        is_padded = any(x.padded or x.realigned for x in self.stagings)
        return max(moving * (1.05 if is_padded else 1), busy) * max(1, self.crowding)

    @functools.cached_property
    def kernel(self) -> Kernel:
        constants: dict[str, Constant] = dict(zip("MNK", self.sizes, strict=True))
        constants["DEPTH"] = self.depth
        constants |= {"THREAD_M": self.rows, "THREAD_N": self.cols, "GROUP": self.group}
        constants["CROSSES_AXES"] = self.stagings[0].x.crosses_axes
        constants["OUT_RUN"] = self.stagings[2].read_width(self.run)
        constants["BLOCKS_PER_SM"] = self.blocks_per_sm
        for name, along, width in zip("AB", self.along_k, self.widths, strict=True):
            constants |= {f"{name}_ALONG_K": along, f"{name}_WIDTH": width}
        for name, staging in zip(("A", "B", "OUT"), self.stagings, strict=True):
            constants |= staging.constants(name, self.group)
        return make_kernel(Path(__file__).with_name("tiny.cu"), self.spec, self.threads, constants)


def _blocks(
    spec: Spec, stored: tuple[Storage, Storage, Storage], along_k: tuple[bool, bool]
) -> Iterator[Block]:
    most_sums = _SUM_REGISTERS * 4 // spec.sum_dtype.itemsize
    # A longer side that makes no fewer tiles only wastes accumulators, unless reads get wider.
    rows, cols = (
        [
            n
            for n in range(1, min(side, LONGEST_REGISTER_TILE) + 1)
            if n in (1, 4) or ceil_div(side, n) < ceil_div(side, n - 1)
        ]
        for side in (stored[2].rows, stored[2].cols)
    )
    ragged = tuple(Staging(x).is_ragged for x in stored[:2])
    for padded, realigned in itertools.product((False, True), sorted({(False, False), ragged})):
        a, b = (Staging(stored[i], padded, True, realigned[i]) for i in range(2))
        stagings = a, b, Staging(stored[2], padded)
        for tile in ((i, j) for i in rows for j in cols if i * j <= most_sums):
            block = Block(spec, stagings, along_k, *tile)
            if tile == (1, 1) or block.tiles * BYTES_PER_THREAD >= block.bytes_each:
                yield block
