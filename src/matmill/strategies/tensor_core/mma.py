"""Exact integers on the tensor cores of any card from sm_80."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from matmill.devices.program import Gpu, Launch
from matmill.dtypes import is_integer
from matmill.problem import Problem, ceil_div
from matmill.strategies.base import KernelStrategy, Program, UnsuitableError
from matmill.strategies.cuda.launches import SPLITS, Split, check_setting, simplified
from matmill.strategies.cuda.rates import tensor_bytes_per_clock
from matmill.strategies.tensor_core.estimate import typical_seconds
from matmill.strategies.tensor_core.packing import Packing
from matmill.strategies.tensor_core.schemes import STEP_BYTES, scheme_for

_THREADS = 128
_STAGES = 3
_EFFICIENCY = {128: 0.5, 64: 0.3}  # Of the tensor cores' rate, by tile.


@dataclass(frozen=True)
class Mma(KernelStrategy):
    """Integers and bool as 8-bit limbs, on `mma.sync`.

    Args:
        tile: The side of a block's tile: 64 or 128.
        splits: How many parts K is summed in, at most.
    """

    name = "mma"
    summary = "8-bit limbs on mma.sync tensor cores"

    tile: int | None = None
    splits: int | None = None

    def __post_init__(self) -> None:
        check_setting("tile", self.tile, tuple(_EFFICIENCY))
        check_setting("splits", self.splits, SPLITS)

    def _program(self, problem: Problem, gpu: Gpu) -> Program:
        if gpu.capability < (8, 0):
            raise UnsuitableError("it needs a card from sm_80")
        if not is_integer(problem.dtype):
            raise UnsuitableError("it multiplies only integers and bool")
        problem = simplified(problem)
        packing = Packing.of(problem, scheme_for(problem), gpu, reads_across=False)

        def seconds(tile: int, split: Split) -> float:
            rate = _EFFICIENCY[tile] * tensor_bytes_per_clock(gpu)
            rounds = ceil_div(_tiles(problem, tile) * split.count, gpu.multiprocessors)
            step = tile * tile * STEP_BYTES / rate + 3000 / (split.length / packing.scheme.step)
            return typical_seconds(
                packing, split, rounds, step, 1000 + 0.4 * tile**2, 2.2 * tile**2
            )

        candidates = (
            (tile, split)
            for tile in ([self.tile] if self.tile else _EFFICIENCY)
            for split in packing.splits(
                self.splits,
                _tiles(problem, tile),
                _resident(tile, gpu),
            )
        )
        tile, split = min(candidates, key=lambda pair: seconds(*pair))
        tiles = _tiles(problem, tile) * split.count
        blocks, source = min(tiles, _resident(tile, gpu)), Path(__file__).with_suffix(".cu")

        def multiply(placed: Packing) -> tuple[Launch, ...]:
            constants = {**placed.constants(), "TILE": tile}
            rest = {"structs": (placed.fields(),), "shared_bytes": _shared_bytes(tile)}
            return (split.launch(source, blocks, _THREADS, constants, 2, **rest),)

        sums = blocks * tile**2, tiles * tile**2
        return packing.program(split, sums, multiply, seconds(tile, split))


def _tiles(problem: Problem, tile: int) -> int:
    return problem.count * ceil_div(problem.m, tile) * ceil_div(problem.n, tile)


def _shared_bytes(tile: int) -> int:
    return _STAGES * 2 * tile * STEP_BYTES


def _resident(tile: int, gpu: Gpu) -> int:
    return gpu.multiprocessors * min(2, gpu.shared_bytes // _shared_bytes(tile))
