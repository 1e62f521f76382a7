"""One call of another strategy for each matrix."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace

from matmill import strategies
from matmill.classic.single import oriented_like, single
from matmill.problem import Problem, round_up
from matmill.runtime.program import Gpu
from matmill.strategy import (
    ClassicStrategy,
    KernelStrategy,
    Loop,
    Program,
    Strategy,
    UnsuitableError,
)

_LAUNCH_SECONDS, _GEMM_SECONDS = 7e-6, 14e-6  # The host's time, with new addresses in each call.
_EVENT_SECONDS = 8e-6
_LEAST_WORKSPACE = 1 << 20


@dataclass(frozen=True)
class HostLoop(ClassicStrategy):
    """The host queues one product after another, on the caller's stream.

    Args:
        inner: The strategy for each matrix, as a name or an object: "cublas" where that takes
            the product, and otherwise "general".
    """

    name = "host-loop"
    summary = "one GEMM call for each matrix"

    inner: str | Strategy | None = None

    def __post_init__(self) -> None:
        find_inner(self.inner)

    def _program(self, problem: Problem, gpu: Gpu, listed: bool = False) -> Program:
        return looped(problem, gpu, listed, find_inner(self.inner), 1)


def find_inner(given: str | Strategy | None) -> KernelStrategy | None:
    inner = strategies.ALL.get(given, given) if isinstance(given, str) else given
    if inner is None:
        return None
    if not isinstance(inner, KernelStrategy) or hasattr(inner, "inner"):
        raise ValueError(
            f"inner={given!r} is not possible: use a GPU strategy that is no loop itself, such "
            "as 'cublas', 'general' or 'tiled', or None"
        )
    return inner


def looped(
    problem: Problem, gpu: Gpu, listed: bool, inner: KernelStrategy | None, streams: int
) -> Program:
    """On fewer streams than were asked for, where the scratch limit has no room for all."""
    one = _one_product(single(problem, listed), gpu, inner)
    if one.gemm:  # Its workspace comes last, and cuBLAS makes do with a smaller one.
        offset, size = one.gemm.workspace
        room = (problem.scratch_limit // streams - offset) // 256 * 256
        size = min(size, max(room, _LEAST_WORKSPACE))
        gemm = replace(one.gemm, workspace=(offset, size))
        one = replace(one, gemm=gemm, scratch_bytes=offset + size)
    scratch = round_up(one.scratch_bytes, 256)
    if scratch:
        streams = max(1, min(streams, problem.scratch_limit // scratch))
    used = min(streams, problem.count)

    queueing = len(one.launches) * _LAUNCH_SECONDS + bool(one.gemm) * _GEMM_SECONDS
    # Streams overlap products only as far as each leaves multiprocessors idle.
    tiles = max(1, problem.m * problem.n // 64**2)
    overlap = max(1, min(used, gpu.multiprocessors / tiles))
    seconds = max(one.seconds, problem.count * max(queueing, one.seconds / overlap))
    return replace(
        one,
        problem=oriented_like(one.problem, problem),
        seconds=seconds + (2 * used * _EVENT_SECONDS if used > 1 else 0),
        scratch_bytes=used * scratch,
        loop=Loop(streams, scratch),
    )


def _one_product(problem: Problem, gpu: Gpu, inner: KernelStrategy | None) -> Program:
    if inner is None:
        with contextlib.suppress(UnsuitableError):
            return strategies.Cublas()._program(problem, gpu)
    return (inner or strategies.General())._program(problem, gpu)
