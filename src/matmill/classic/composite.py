"""A batch gathered into one large matrix."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from matmill.classic.grids import Grid, Work, check_word
from matmill.classic.per_element import dot_seconds
from matmill.errors import format_bytes
from matmill.problem import Matrices, Problem, ceil_div, round_up
from matmill.runtime.program import Gpu
from matmill.strategy import ClassicStrategy, Program, UnsuitableError

_GATHER, _MULTIPLY = range(2)  # As in composite.cu.
_THREADS = 256
_BLOCKS_PER_SM = 8


class _Large(NamedTuple):
    """`Large` in composite.cu."""

    offset: int
    rows: int
    cols: int
    down: int
    across: int

    @property
    def elements(self) -> int:
        return self.rows * self.cols * self.down * self.across


@dataclass(frozen=True)
class Composite(ClassicStrategy):
    """Copies each operand's matrices into one large matrix, and multiplies those in one launch.

    Args:
        layout: "stacked", one under another; or "block-diagonal", whose memory grows as the
            square of the batch. Only the diagonal blocks are multiplied.
    """

    name = "composite"
    summary = "a batch gathered into one large matrix, and multiplied in one launch"

    layout: str | None = None

    def __post_init__(self) -> None:
        check_word("layout", self.layout, ("stacked", "block-diagonal"))

    def _program(self, problem: Problem, gpu: Gpu, listed: bool = False) -> Program:
        is_diagonal, size = self.layout == "block-diagonal", problem.dtype.itemsize

        def large(x: Matrices, offset: int) -> _Large:
            down = problem.count if x.distinct > 1 else 1
            return _Large(offset, x.rows, x.cols, down, down if is_diagonal else 1)

        a = large(problem.a, 0)
        b = large(problem.b, round_up(a.elements * size, 256))
        scratch = b.offset + b.elements * size
        if is_diagonal and scratch > problem.scratch_limit:
            raise UnsuitableError(
                f"the block-diagonal matrices take {format_bytes(scratch)}, and "
                f"{format_bytes(problem.scratch_limit)} of scratch is allowed"
            )
        elements = a.elements + b.elements
        blocks = min(ceil_div(elements, _THREADS), _BLOCKS_PER_SM * gpu.multiprocessors)
        gathering = Grid.over(Work(problem), gpu, _THREADS, blocks)
        multiplying = Grid.over(Work(problem), gpu)
        launches = (
            gathering.launch(__file__, listed, a, b, (_GATHER,)),
            multiplying.launch(__file__, listed, a, b, (_MULTIPLY,)),
        )
        # Finding an element's place takes longer than moving it: an SM does one in two clocks.
        copying = gpu.rates.launch_seconds + 2 * elements / (gpu.multiprocessors * gpu.clock)
        return Program(problem, launches, copying + dot_seconds(multiplying), scratch)
