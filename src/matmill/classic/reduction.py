"""Matrix·vector by a block's parallel reduction."""

from __future__ import annotations

import math
from dataclasses import dataclass

from matmill.classic.grids import Dim, Grid, GridStrategy, Work
from matmill.dtypes import accumulator
from matmill.problem import Problem, ceil_div, round_up
from matmill.runtime.program import Gpu
from matmill.strategy import Program


@dataclass(frozen=True)
class Reduction(GridStrategy):
    """A block's threads share each sum, and add their parts in a tree in shared memory.

    Args:
        block: Threads in a block, a power of two or not: 32 to 256, by the length of a row.
        grid: Blocks; by default, one for each element of the result.
    """

    name = "reduction"
    summary = "matrix·vector by a block's parallel reduction"

    block: Dim = None
    grid: Dim = None

    def _grid(self, problem: Problem, gpu: Gpu) -> Grid:
        work = Work(problem, by_block=True, shared_per_thread=accumulator(problem.dtype).itemsize)
        fitting = min(256, round_up(problem.k // 8 + 1, 32))
        return Grid.over(work, gpu, fitting if self.block is None else self.block, self.grid)

    def _program(self, problem: Problem, gpu: Gpu, listed: bool = False) -> Program:
        grid = self._grid(problem, gpu)
        threads = math.prod(grid.threads)
        steps = ceil_div(problem.k, threads) + math.log2(threads) + 8
        # Threads walk down a column of B together, which is slow where that has neighbours.
        rate = 1.5 if problem.n > 1 and problem.b.is_row_major else 9
        return Program(problem, (grid.launch(__file__, listed),), grid.seconds(steps, rate, 120))
