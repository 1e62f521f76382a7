"""One thread for each element of each result."""

from __future__ import annotations

from dataclasses import dataclass

from matmill.classic.grids import Dim, Grid, GridStrategy, Work
from matmill.problem import Problem
from matmill.runtime.program import Gpu
from matmill.strategy import Program


@dataclass(frozen=True)
class PerElement(GridStrategy):
    """Each thread multiplies a row by a column, straight from memory.

    Args:
        block: Threads in a block: 256, or 16×16 in a 2-D grid.
        grid: Blocks; by default, enough for one element a thread. Where this or `block` is a
            pair, x counts columns and y counts rows, on through the batch.
    """

    name = "per-element"
    summary = "one thread for each element of each result"

    block: Dim = None
    grid: Dim = None

    def _grid(self, problem: Problem, gpu: Gpu) -> Grid:
        return Grid.over(Work(problem, has_two_axes=True), gpu, self.block, self.grid)

    def _program(self, problem: Problem, gpu: Gpu, listed: bool = False) -> Program:
        grid = self._grid(problem, gpu)
        launch = grid.launch(__file__, listed, grid.extent)
        return Program(problem, (launch,), dot_seconds(grid))


def dot_seconds(grid: Grid) -> float:
    # Two loads for each multiplication bound it. Finding the element costs about eight more.
    return grid.seconds(grid.work.problem.k + 8, rate=9, latency=80)
