"""Matrix·vector with one thread for each row."""

from __future__ import annotations

from dataclasses import dataclass

from matmill.classic.grids import Dim, Grid, GridStrategy, Work
from matmill.problem import Problem
from matmill.runtime.program import Gpu
from matmill.strategy import Program


@dataclass(frozen=True)
class RowPerThread(GridStrategy):
    """Each thread makes a row of the result; for vector·matrix, a column.

    Args:
        block: Threads in a block: 256.
        grid: Blocks; by default, enough for one row a thread.
    """

    name = "row-per-thread"
    summary = "matrix·vector by one thread for each row"

    block: Dim = None
    grid: Dim = None

    def _grid(self, problem: Problem, gpu: Gpu) -> Grid:
        problem = problem.transposed() if problem.m == 1 else problem
        return Grid.over(Work(problem, cols=problem.n), gpu, self.block, self.grid)

    def _program(self, problem: Problem, gpu: Gpu, listed: bool = False) -> Program:
        grid = self._grid(problem, gpu)
        p = grid.work.problem
        seconds = grid.seconds(p.n * (p.k + 2) + 8, 1 if p.a.is_row_major else 9, latency=80)
        return Program(p, (grid.launch(__file__, listed),), seconds)
