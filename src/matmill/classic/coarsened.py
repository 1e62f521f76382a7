"""Each thread makes a square patch of the result."""

from __future__ import annotations

from dataclasses import dataclass

from matmill.classic.grids import Dim, Grid, GridStrategy, Work
from matmill.kernels.launches import check_setting
from matmill.problem import Problem, ceil_div
from matmill.runtime.program import Gpu
from matmill.strategy import Program

_MOST_IN_REGISTERS = 4  # A side: in a block of 1,024, a thread has only 64 registers.


@dataclass(frozen=True)
class Coarsened(GridStrategy):
    """Each thread makes a tw×tw patch, in one block (`grid=1`) or many.

    Args:
        tw: The side of a patch: 4. It need not divide the result's sides.
        block: Threads in a block: 256, or 16×16 in a 2-D grid.
        grid: Blocks; by default, enough for one patch a thread. Where this or `block` is a pair,
            x counts patches across and y counts them down, on through the batch.
    """

    name = "coarsened"
    summary = "each thread computes a TW×TW patch"

    tw: int | None = None
    block: Dim = None
    grid: Dim = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_setting("tw", self.tw, range(1, 65537))

    def _grid(self, problem: Problem, gpu: Gpu) -> Grid:
        tw = self.tw or _MOST_IN_REGISTERS
        return Grid.over(Work(problem, tw, tw, has_two_axes=True), gpu, self.block, self.grid)

    def _program(self, problem: Problem, gpu: Gpu, listed: bool = False) -> Program:
        grid = self._grid(problem, gpu)
        tw = grid.work.rows
        side = min(tw, _MOST_IN_REGISTERS)
        squares = ceil_div(min(tw, problem.m), side) * ceil_div(min(tw, problem.n), side)
        seconds = grid.seconds(squares * (problem.k + 8), rate=7 / side, latency=250)
        launch = grid.launch(__file__, listed, grid.extent, (tw,), SIDE=side)
        return Program(problem, (launch,), seconds)
