"""Dynamic parallelism: the device launches a kernel for each matrix."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from matmill.classic.grids import Dim, Grid, Work, check_dim
from matmill.classic.tiled import TILE, Tiled
from matmill.problem import Problem, ceil_div
from matmill.runtime.program import Gpu, int64s
from matmill.strategy import ClassicStrategy, Program, UnsuitableError

_MATRICES_PER_PARENT = 1024  # Half of the 2,048 launches that a device may have pending.
_PARENT_SECONDS = 20e-6
_CHILD_SECONDS = 2e-6


@dataclass(frozen=True)
class Dynamic(ClassicStrategy):
    """A parent grid has a thread for each matrix, which launches the tiled kernel on it.

    Args:
        block: Threads in a block of the parent: 32.
    """

    name = "dynamic"
    summary = "a parent grid launches a kernel for each matrix, from the device"

    block: Dim = None

    def __post_init__(self) -> None:
        check_dim("block", self.block)

    def _program(self, problem: Problem, gpu: Gpu, listed: bool = False) -> Program:
        if ceil_div(problem.m, TILE) * ceil_div(problem.n, TILE) > gpu.most_blocks[0]:
            raise UnsuitableError(f"a matrix has more tiles than {gpu.model}'s grid has blocks")
        block, count = 32 if self.block is None else self.block, problem.count
        grid = Grid.over(Work(problem, problem.m, problem.n), gpu, block)
        launch = grid.launch(__file__, listed, TILE=TILE)
        kernel = replace(launch.kernel, is_parent=True)
        # The last parent has no matrices. It is there for the next kernel, which may start early
        # and wait only for the grid before it: CUDA does not say that this covers children.
        firsts = [*range(0, count, _MATRICES_PER_PARENT), count]
        launches = tuple(
            replace(
                launch,
                kernel=kernel,
                blocks=max(1, ceil_div(end - first, math.prod(grid.threads))),
                structs=(*launch.structs, int64s(first, end)),
            )
            for first, end in zip(firsts, [*firsts[1:], count], strict=True)
        )
        children = max(count * _CHILD_SECONDS, Tiled()._program(problem, gpu).seconds)
        return Program(problem, launches, len(launches) * _PARENT_SECONDS + children)
