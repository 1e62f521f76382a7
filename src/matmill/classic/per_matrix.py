"""One thread for each small matrix."""

from __future__ import annotations

import math
from dataclasses import dataclass

from matmill.classic.grids import Dim, Grid, GridStrategy, Work, check_word
from matmill.problem import Problem
from matmill.runtime.program import Gpu
from matmill.strategy import Program, UnsuitableError

_SCHEMES = ("plain", "strassen", "winograd", "rosowski")  # As in schemes.cuh.
_LONGEST_SIDE = 8
_ROOMY_BLOCK = 256  # In a block of up to this many, a thread may have every register it can name.


@dataclass(frozen=True)
class PerMatrix(GridStrategy):
    """Each thread multiplies whole matrices in its registers, with every loop unrolled.

    Args:
        scheme: "plain"; or for 4×4, "strassen" (49 multiplications), "winograd" (48) or
            "rosowski" (46). Those are exact for integers, and less accurate for floats.
        block: Threads in a block: 256.
        grid: Blocks; by default, enough for one matrix a thread.
    """

    name = "per-matrix"
    summary = "one thread for each small matrix, unrolled"

    scheme: str | None = None
    block: Dim = None
    grid: Dim = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_word("scheme", self.scheme, _SCHEMES)

    def _grid(self, problem: Problem, gpu: Gpu) -> Grid:
        sides = {problem.m, problem.k, problem.n}
        if self.scheme not in (None, "plain") and sides != {4}:
            raise UnsuitableError(f"the {self.scheme} scheme is for 4×4 matrices only")
        if max(sides) > _LONGEST_SIDE:
            raise UnsuitableError(f"a thread's registers hold sides of at most {_LONGEST_SIDE}")
        return Grid.over(Work(problem, problem.m, problem.n), gpu, self.block, self.grid)

    def _program(self, problem: Problem, gpu: Gpu, listed: bool = False) -> Program:
        grid, m, k, n = self._grid(problem, gpu), problem.m, problem.k, problem.n
        scheme = _SCHEMES.index(self.scheme or "plain")
        threads = _ROOMY_BLOCK if math.prod(grid.threads) <= _ROOMY_BLOCK else gpu.most_threads
        launch = grid.launch(__file__, listed, M=m, K=k, N=n, SCHEME=scheme, THREADS=threads)
        # Neighbouring threads are a matrix apart, so each access is a transaction of its own.
        return Program(problem, (launch,), grid.seconds(m * k + k * n + 2 * m * n, 1.5, 40))
