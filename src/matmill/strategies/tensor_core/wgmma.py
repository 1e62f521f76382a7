"""Hopper's tensor cores, fed by its copy engine."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from matmill.devices.program import Constant, Gpu, Launch, TensorMap
from matmill.dtypes import accumulator, is_integer
from matmill.problem import Problem, ceil_div, round_up
from matmill.strategies.base import KernelStrategy, Program, UnsuitableError
from matmill.strategies.cuda.general import tilings
from matmill.strategies.cuda.launches import SPLITS, Split, check_setting, dealt_evenly, simplified
from matmill.strategies.cuda.rates import tensor_bytes_per_clock
from matmill.strategies.tensor_core.estimate import typical_seconds
from matmill.strategies.tensor_core.packing import Packing, Planes, as_stored
from matmill.strategies.tensor_core.schemes import STEP_BYTES, scheme_for

_TILES = ((128, 256), (128, 128), (128, 64), (64, 128), (64, 64))
_CLUSTERS = ((1, 1), (2, 1), (1, 2))
_BOX_ROWS = 16
_MOST_STAGES = 8


@dataclass(frozen=True)
class _Shape:
    """A block's tile, and how blocks are clustered."""

    rows: int
    cols: int
    cluster_m: int
    cluster_n: int

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n

    @property
    def blocks_per_sm(self) -> int:
        """With one consumer, a second block multiplies while the first stores."""
        return 2 if self.rows == 64 else 1

    @property
    def threads(self) -> int:
        return 384 if self.rows == 128 else 160

    def blocks(self, packing: Packing) -> int:
        """One for each tile, with clusters made whole."""
        p = packing.problem
        down = ceil_div(p.m, self.rows * self.cluster_m)
        across = ceil_div(p.n * packing.scheme.parts, self.cols * self.cluster_n)
        return p.count * down * across * self.cluster

    def resident(self, gpu: Gpu) -> int:
        return gpu.multiprocessors // self.cluster * self.cluster * self.blocks_per_sm

    def shared(self, gpu: Gpu) -> tuple[int, int]:
        """How many stages fit, and the bytes of `Shared` in wgmma.cu."""
        boxes = 2 * self.rows * STEP_BYTES
        stage = (self.rows + self.cols) * STEP_BYTES + 16
        room = (gpu.shared_bytes + 1024) // self.blocks_per_sm - 1024  # CUDA keeps 1 KiB a block.
        stages = min(_MOST_STAGES, (room - boxes) // stage)
        return stages, boxes + stages * stage

    def seconds(self, packing: Packing, split: Split) -> float:
        p, gpu, scheme = packing.problem, packing.gpu, packing.scheme
        area, steps = self.rows * self.cols, split.length // scheme.step
        loaded = whole = 0.0
        for planes, tile, lines, sharers in (
            (packing.a, self.rows, p.m, self.cluster_n),
            (packing.b, self.cols, p.n * scheme.parts, self.cluster_m),
        ):
            straddling = 1.2 if planes.pitch % 64 else 1  # Each line touches two cache lines.
            loaded += straddling * min(tile, lines) / sharers
            whole += tile / sharers
        rounds = ceil_div(self.blocks(packing) * split.count, gpu.multiprocessors)
        multiplying = area * STEP_BYTES / tensor_bytes_per_clock(gpu)
        multiplying *= 1 + scheme.promoted * 8 / self.rows
        # A warpgroup that has an SM to itself leaves the tensor cores idle while it waits.
        waiting = max(3 * loaded, 260 if self.rows == 128 else 130 if rounds > 1 else 330)
        clustered = self.cluster > 1  # Such blocks load less, but wait for each other.
        step = max(multiplying + 20 * clustered, waiting + 100 * clustered) + 0.25 * loaded
        if p.k % scheme.step:  # The copy engine is slow over a line that it must fill with zeros.
            step += 2 * whole / steps
        stored = self.rows * min(self.cols // scheme.parts, round_up(p.n, 32))
        by_engine = _engine_output(packing, self, split)
        stored *= (p.out.dtype if by_engine else accumulator(p.dtype)).itemsize
        tile_clocks = 280 + 130 * clustered + stored / 20
        return typical_seconds(packing, split, rounds, step, tile_clocks, 2.2 * area)


@dataclass(frozen=True)
class Wgmma(KernelStrategy):
    """Integers as 8-bit limbs, halves, and float32 and complex64 in pieces, on Hopper's `wgmma`.

    Args:
        tile: A block's rows and columns: (128, 256), (128, 128), (128, 64), (64, 128) or (64, 64).
        cluster: Blocks down and across that share their loads: (1, 1), (2, 1) or (1, 2).
        splits: How many parts K is summed in, at most.
    """

    name = "wgmma"
    summary = "Hopper's tensor cores, fed by its copy engine"

    tile: tuple[int, int] | None = None
    cluster: tuple[int, int] | None = None
    splits: int | None = None

    def __post_init__(self) -> None:
        check_setting("tile", self.tile, _TILES)
        check_setting("cluster", self.cluster, _CLUSTERS)
        check_setting("splits", self.splits, SPLITS)

    def _program(self, problem: Problem, gpu: Gpu) -> Program:
        if gpu.capability != (9, 0):
            raise UnsuitableError("it needs a Hopper card (sm_90)")
        problem = simplified(problem)
        scheme = scheme_for(problem)
        packing = Packing.of(problem, scheme, gpu, reads_across=scheme.packed.itemsize == 2)

        def cost(candidate: tuple[_Shape, Split]) -> float:
            shape, split = candidate
            needs_panels = packing.spill_offset + split.scratch_bytes > problem.scratch_limit
            return shape.seconds(packing, split) * (1.4 if needs_panels else 1)

        shape, split = min(self._candidates(packing), key=cost)
        tiles = shape.blocks(packing) * split.count
        blocks, area = min(tiles, shape.resident(gpu)), shape.rows * shape.cols
        if shape.cluster == 1:
            blocks = dealt_evenly(problem, (shape.rows, shape.cols // scheme.parts), tiles, blocks)
        return packing.program(
            split,
            (blocks * area, tiles * area),
            lambda placed: (_launch(placed, shape, split, blocks), *_fallback(placed, split)),
            shape.seconds(packing, split),
        )

    def _candidates(self, packing: Packing) -> Iterator[tuple[_Shape, Split]]:
        for tile in [self.tile] if self.tile else _TILES:
            clusters = _CLUSTERS if tile[0] == 128 else _CLUSTERS[:1]
            for cluster in [self.cluster] if self.cluster else clusters:
                shape = _Shape(*tile, *cluster)
                blocks, resident = shape.blocks(packing), shape.resident(packing.gpu)
                for split in packing.splits(self.splits, blocks, resident):
                    yield shape, split


def _launch(packing: Packing, shape: _Shape, split: Split, blocks: int) -> Launch:
    p, parts = packing.problem, packing.scheme.parts
    stages, shared_bytes = shape.shared(packing.gpu)
    rows = _lines_loaded(packing.a, p.m, shape.rows, shape.cluster_n)
    cols = _lines_loaded(packing.b, p.n * parts, shape.cols, shape.cluster_m)
    stage_bytes = (rows + cols) * STEP_BYTES
    a_map = _operand_map(packing, "a", p.m, rows, shape.cluster_n)
    b_map = _operand_map(packing, "b", p.n * parts, cols, shape.cluster_m)
    out = _engine_output(packing, shape, split)
    constants: dict[str, Constant] = {
        **packing.constants(),
        "TILE_M": shape.rows,
        "TILE_N": shape.cols,
        "CLUSTER_M": shape.cluster_m,
        "CLUSTER_N": shape.cluster_n,
        "STAGES": stages,
        "BLOCKS_PER_SM": shape.blocks_per_sm,
        "A_ACROSS": packing.a.across,
        "B_ACROSS": packing.b.across,
        "ENGINE_STORES": out is not None,
    }
    return split.launch(
        Path(__file__).with_suffix(".cu"),
        blocks,
        shape.threads,
        constants,
        out_width=4,
        structs=(packing.fields(), (stage_bytes, *(out.index if out else (0,) * len(p.batch)))),
        shared_bytes=shared_bytes,
        tensor_maps=(a_map, b_map, _output_map(p, out) if out else a_map),
    )


def _fallback(packing: Packing, split: Split) -> tuple[Launch, ...]:
    """Split floats need a plain kernel behind them, for the values that cannot be split."""
    p = packing.problem
    if is_integer(p.dtype) or not packing.scheme.surveyed:
        return ()
    tiling = tilings(p.dtype)[0]
    constants = {**packing.constants(), **tiling.constants(p)}
    blocks = packing.gpu.multiprocessors
    source = Path(__file__).with_name("fallback.cu")
    return (
        split.launch(source, blocks, tiling.threads, constants, 4, structs=(packing.fields(),)),
    )


def _lines_loaded(planes: Planes, lines: int, tile: int, sharers: int) -> int:
    """A box stops at a short operand's end. What the stage holds beyond reaches no stored sum."""
    return tile if planes.across or sharers > 1 else min(tile, lines)


def _operand_map(
    packing: Packing, side: Literal["a", "b"], lines: int, tile: int, sharers: int
) -> TensorMap:
    planes, size = packing.a if side == "a" else packing.b, packing.scheme.packed.itemsize
    depth, step = packing.problem.k * packing.scheme.parts, STEP_BYTES // size
    inner, outer, box = (lines, depth, step) if planes.across else (depth, lines, tile)
    return TensorMap(
        side if planes.in_place else "scratch",
        0 if planes.in_place else planes.offset,
        size,
        (inner, outer, planes.matrices, planes.count),
        (planes.pitch, planes.matrix_stride, planes.plane_stride),
        (step, box // sharers, 1, 1),
    )


def _engine_output(packing: Packing, shape: _Shape, split: Split) -> Planes | None:
    """`out`, if the copy engine can store it: written whole, in boxes that are 128 bytes wide."""
    p = packing.problem
    size = p.out.dtype.itemsize
    too_narrow = shape.cols // packing.scheme.parts * size < STEP_BYTES
    # The engine clips a box only to whole 16-byte pieces.
    if split.count > 1 or p.has_beta or size > 8 or too_narrow or p.n * size % 16:
        return None
    return as_stored(p.out)


def _output_map(problem: Problem, out: Planes) -> TensorMap:
    size = problem.out.dtype.itemsize
    shape, strides = (problem.n, problem.m, out.matrices), (out.pitch, out.matrix_stride)
    return TensorMap("out", 0, size, shape, strides, (STEP_BYTES // size, _BOX_ROWS, 1))
