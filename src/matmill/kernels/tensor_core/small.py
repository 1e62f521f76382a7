"""Dense batches of small 16-bit matrices on tensor cores, by kernels that serve many sizes."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass
from pathlib import Path

from matmill.dtypes import HALVES
from matmill.kernels.costs import Traffic, bank_passes, overlapped
from matmill.kernels.launches import make_kernel, problem_struct
from matmill.kernels.spec import Layout, Sizes, Spec
from matmill.kernels.tuned import Family, TunedStrategy, Variant, call_seconds, host_seconds
from matmill.problem import VECTOR_BYTES, Problem, ceil_div, round_up
from matmill.runtime.program import Constant, Kernel, Launch, int64s
from matmill.strategy import Program, UnsuitableError

Tile = tuple[int, int]

_VECTOR, _STEP = 8, 16  # In elements.
_LINE_VECTORS = 8  # Of a cache line.
_GAPS = 8, 16, 24
_LONGEST_SIDE = 1024
_BUSY_WARPS = 16  # That an SM needs, and that its registers hold with the largest tile.
_MOST_WARPS = 24  # With tiles up to 32×32.
_FEWEST_WARPS = 4
_TOO_LARGE = "a product does not fit a block's shared memory"


@dataclass(frozen=True)
class Small(TunedStrategy):
    """Dense batches of float16 or bfloat16 matrices, where a product fits shared memory whole."""

    name = "small"
    summary = "tensor cores on whole matrices, which are aligned in shared memory"

    def _family(self, spec: Spec) -> Family:
        if spec.gpu.capability < (8, 0):
            raise UnsuitableError("it needs sm_80 or later")
        if spec.dtype not in HALVES or any(x.dtype != spec.dtype for x in spec[:3]):
            raise UnsuitableError("it takes only float16 or bfloat16, with a result of that type")
        if not (spec.is_dense_batch and spec.out_is_dense) or spec.has_beta:
            raise UnsuitableError("it takes only batches with no gaps or repeats, and no beta")
        return _Family(spec)


class _Family(Family):
    def __init__(self, spec: Spec) -> None:
        self.handicap = spec.gpu.rates.special_kernel_handicap
        self._spec, self._variant = spec, functools.cache(functools.partial(_Variant, spec))

    def variants(self, sizes: Sizes) -> list[Variant]:
        (m, n, k), spec = sizes[:3], self._spec
        if n < _VECTOR or max(m, n, k) > _LONGEST_SIDE:
            raise UnsuitableError(f"it takes sides up to {_LONGEST_SIDE}, and N from {_VECTOR}")
        blocks = []
        for tile in itertools.product(_tile_sides(m), _tile_sides(n)):
            if fitting := spec.gpu.blocks_fitting(_buffers(spec, tile, m, n, k, 1)[-1]):
                count = _tile_count(tile, m, n)
                is_light = fitting > 2 or (fitting == 2 and count <= _FEWEST_WARPS)
                warps = _FEWEST_WARPS if is_light else _BUSY_WARPS // fitting
                # The fewest reads of shared memory, with those of warps that a matrix leaves idle.
                count = round_up(count, warps) if 2 * count > warps else count
                blocks.append((count * sum(tile), tile, warps))
        if not blocks:
            raise UnsuitableError(_TOO_LARGE)
        return [self._variant(*min(blocks)[1:])]


class _Variant(Variant):
    def __init__(self, spec: Spec, tile: Tile, warps: int) -> None:
        self.name = "{}x{} on {}".format(*tile, warps)
        self._spec, self._tile, self._warps = spec, tile, warps
        self._most_blocks = (_MOST_WARPS if math.prod(tile) <= 32 * 32 else _BUSY_WARPS) // warps
        self.cost = _Cost(spec, tile)

    def bind(self, p: Problem, splits: int, seconds: float) -> Program:
        gpu, warps = self._spec.gpu, self._warps
        buffers = functools.partial(_buffers, self._spec, self._tile, p.m, p.n, p.k)
        # A tile for each warp, as many times over as leaves room for enough blocks.
        group, wanted = max(1, warps // _tile_count(self._tile, p.m, p.n)), _BUSY_WARPS // warps
        group *= max(1, gpu.blocks_fitting(buffers(group)[-1]) // wanted)
        group = min(group, ceil_div(p.count, wanted * gpu.multiprocessors))
        while group > 1 and gpu.blocks_fitting(buffers(group)[-1]) < min(2, wanted):
            group //= 2
        *starts, shared_bytes = buffers(group)
        if not (per_sm := min(gpu.blocks_fitting(shared_bytes), self._most_blocks)):
            raise UnsuitableError(_TOO_LARGE)  # Its gaps are wider than those of its size class.
        blocks = min(ceil_div(p.count, group), per_sm * gpu.multiprocessors)
        structs = problem_struct(p), int64s(group, _gap(p.n), *starts)
        launch = Launch(self.kernel(False), blocks, 32 * warps, structs, shared_bytes)
        return Program(p, (launch,), seconds)

    def _make_kernel(self, _: bool) -> Kernel:
        spec, source = self._spec, Path(__file__).with_suffix(".cu")
        constants: dict[str, Constant] = {
            "TILE_M": self._tile[0],
            "TILE_N": self._tile[1],
            "A_ALONG_K": spec.a.by_rows,
            "B_ALONG_K": spec.b.by_rows,
            "BLOCKS_PER_SM": self._most_blocks,
        }
        return make_kernel(source, spec, 32 * self._warps, constants, out_width=2)


class _Cost:
    multiply_seconds = 0.0

    def __init__(self, spec: Spec, tile: Tile) -> None:
        self._spec, self._tile = spec, tile
        self._traffic = Traffic.of(spec, 1)

    def estimates(self, sizes: Sizes) -> list[tuple[float, float, int]]:
        (m, n, k, count, _, _), spec, (rows, cols) = sizes, self._spec, self._tile
        gpu, rates = spec.gpu, spec.gpu.rates
        vectors = math.prod(_lines(spec.a, m, k)) + math.prod(_lines(spec.b, n, k))
        step = max((rows + cols) * rates.small_fragment_clocks, rows * cols / rates.half_mma_lanes)
        tiles, depth = _tile_count(self._tile, m, n), round_up(k, _STEP)
        clocks = vectors * rates.small_vector_clocks + m * n * rates.small_result_clocks
        clocks += tiles * (depth * step + rates.small_tile_clocks)
        # Where few products fit an SM, it waits for each one's chain of steps.
        abreast = max(1, gpu.shared_bytes // (2 * VECTOR_BYTES * vectors + 2 * m * n))
        clocks += depth * rates.small_chain_clocks / abreast
        busy = ceil_div(count, gpu.multiprocessors) * clocks / gpu.clock
        device = rates.small_seconds + overlapped(busy, self._traffic.seconds(sizes))
        return [(call_seconds(host_seconds(rates, 1), device), device, 1)]


def _tile_sides(size: int) -> list[int]:
    return [16] if size <= 16 else [32, 48]


def _tile_count(tile: Tile, m: int, n: int) -> int:
    return ceil_div(m, tile[0]) * ceil_div(n, tile[1])


def _lines(x: Layout, side: int, k: int) -> tuple[int, int]:
    """How many a matrix has in memory, and the vectors in each."""
    lines, length = (side, k) if x.by_rows else (k, side)
    return lines, ceil_div(length, _VECTOR)


def _buffers(spec: Spec, tile: Tile, m: int, n: int, k: int, group: int) -> list[int]:
    """The byte at which each of `Buffers` in small.cu begins, and then their end."""
    spare = _LINE_VECTORS + 3  # A run begins anywhere in a cache line, and reads pass its end.
    vectors = []
    for x, side, tile_side in zip(spec[:2], (m, n), tile, strict=True):
        lines, length = _lines(x, side, k)
        pitch, read = length | 1, tile_side if x.by_rows else _STEP
        vectors.append(group * side * k // _VECTOR + spare)
        # The last tile's reads pass the last line, and the end of that.
        vectors.append((group * lines + -lines % read) * pitch + tile_side // _VECTOR)
    vectors.append(group * m * (n + _gap(n)) // _VECTOR + spare)
    return [0, *itertools.accumulate(round_up(x, _LINE_VECTORS) * VECTOR_BYTES for x in vectors)]


@functools.cache
def _gap(n: int) -> int:
    """Between rows of results: the least with which a warp's stores meet least often in a bank."""

    def passes(gap: int) -> int:
        words = (row * (n + gap) // 2 + pair for row in range(8) for pair in range(4))
        return bank_passes(tuple(words), 4)

    return min(_GAPS, key=passes)
