"""The textbook shared-memory tiles."""

from __future__ import annotations

from dataclasses import dataclass

from matmill.classic.grids import Dim, Grid, GridStrategy, Work
from matmill.dtypes import accumulator
from matmill.problem import Problem, ceil_div
from matmill.runtime.program import Gpu
from matmill.strategy import Program

TILE = 16


@dataclass(frozen=True)
class Tiled(GridStrategy):
    """A block of tile×tile threads makes each tile of the result, through shared memory.

    Args:
        tile: The side of a tile, and so of a block: 16.
        grid: Blocks; by default, one for each tile. In a pair, x counts tiles across and y counts
            them down, on through the batch.
    """

    name = "tiled"
    summary = "the textbook shared-memory tiles"

    tile: int | None = None
    grid: Dim = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tile is not None and type(self.tile) is not int:
            raise ValueError(f"tile={self.tile!r} is not possible: use an integer, or None")

    def _grid(self, problem: Problem, gpu: Gpu) -> Grid:
        tile = TILE if self.tile is None else self.tile
        shared = 2 * accumulator(problem.dtype).itemsize
        work = Work(problem, tile, tile, by_block=True, has_two_axes=True, shared_per_thread=shared)
        return Grid.over(work, gpu, (tile, tile), self.grid)

    def _program(self, problem: Problem, gpu: Gpu, listed: bool = False) -> Program:
        grid = self._grid(problem, gpu)
        tile = grid.work.rows
        # Fetching a pair of tiles costs about six multiplications.
        seconds = grid.seconds(ceil_div(problem.k, tile) * (tile + 6) + 10, rate=16, latency=40)
        return Program(problem, (grid.launch(__file__, listed, grid.extent),), seconds)
