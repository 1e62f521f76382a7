"""The host loop's calls, spread over streams."""

from __future__ import annotations

from dataclasses import dataclass

from matmill.classic.host_loop import find_inner, looped
from matmill.kernels.launches import check_setting
from matmill.problem import Problem
from matmill.runtime.program import Gpu
from matmill.strategy import ClassicStrategy, Program, Strategy


@dataclass(frozen=True)
class Streams(ClassicStrategy):
    """Products take turns on streams that fork from the caller's, and join it again.

    Args:
        streams: How many, at most: 4. Each has scratch of its own.
        inner: The strategy for each matrix, as for `HostLoop`.
    """

    name = "streams"
    summary = "one GEMM call for each matrix, spread over streams"

    streams: int | None = None
    inner: str | Strategy | None = None

    def __post_init__(self) -> None:
        check_setting("streams", self.streams, range(1, 129))
        find_inner(self.inner)

    def _program(self, problem: Problem, gpu: Gpu, listed: bool = False) -> Program:
        return looped(problem, gpu, listed, find_inner(self.inner), self.streams or 4)
