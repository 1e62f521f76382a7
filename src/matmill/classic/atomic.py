"""Matrix·vector by a flat loop with atomic adds."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from matmill.classic.grids import Dim, Grid, GridStrategy, Work
from matmill.dtypes import accumulator, is_integer
from matmill.problem import Problem
from matmill.runtime.program import Gpu
from matmill.strategy import Program

_CLEAR, _ADD, _STORE = range(3)  # As in atomic.cu.
_BLOCKS_PER_SM = 8
_CLOCKS_PER_ADD = 3  # Adds to one total take turns.


@dataclass(frozen=True)
class Atomic(GridStrategy):
    """Threads share out the multiplications, and add each to its total atomically.

    Floats are added in whatever order they arrive, so their last bits can differ between runs.

    Args:
        block: Threads in a block: 256.
        grid: Blocks; by default, at most eight for each multiprocessor.
    """

    name = "atomic"
    summary = "matrix·vector by a flat grid-stride loop with atomic adds"

    block: Dim = None
    grid: Dim = None

    def _grid(self, problem: Problem, gpu: Gpu) -> Grid:
        grid = Grid.over(Work(problem, terms=problem.k), gpu, self.block, self.grid)
        if self.grid is not None:
            return grid
        return replace(grid, blocks=(min(grid.blocks[0], _BLOCKS_PER_SM * gpu.multiprocessors), 1))

    def _program(self, problem: Problem, gpu: Gpu, listed: bool = False) -> Program:
        total = accumulator(problem.dtype)
        if not is_integer(total):
            total = np.promote_types(total, np.float64)
        adding, ends = self._grid(problem, gpu), Grid.over(Work(problem), gpu)
        launches = tuple(
            grid.launch(__file__, listed, (step,), Total=total)
            for grid, step in ((ends, _CLEAR), (adding, _ADD), (ends, _STORE))
        )
        queueing = problem.k * _CLOCKS_PER_ADD / gpu.clock
        seconds = max(adding.seconds(1, 0.25, 900), queueing) + 2 * ends.seconds(1, 1, 600)
        scratch = problem.count * problem.m * problem.n * total.itemsize
        return Program(problem, launches, seconds, scratch)
