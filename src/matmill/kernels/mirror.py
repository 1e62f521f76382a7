"""The launch that makes a Gram product whole, from its lower triangle."""

from __future__ import annotations

from pathlib import Path

from matmill.kernels.launches import make_kernel, problem_struct
from matmill.kernels.spec import Sizes, Spec, spec_of
from matmill.problem import SECTOR_BYTES, Problem, ceil_div
from matmill.runtime.program import Constant, Gpu, Launch
from matmill.squares import parts_for_squares
from matmill.strategy import Mirror

_THREADS = 256
_BLOCKS_PER_SM, _RESIDENT_BLOCKS = 64, 4
_LOAD_CLOCKS = 1400  # That a thread waits for its loads, as it sums the diagonal.


def has_drifted(spec: Spec, k: int, parts: int = 1, fresh_sum: int = 1) -> bool:
    """Whether a diagonal is summed again. With beta it is one part of a K that is cut already."""
    is_exempt = spec.allows_tf32 or spec.has_beta
    return not is_exempt and parts < parts_for_squares(spec.dtype, k, fresh_sum)


def _lines(spec: Spec) -> int:
    """Of A, that a block sums abreast."""
    return 1 if spec.a.by_rows else SECTOR_BYTES // spec.a.dtype.itemsize


def _in_flight(spec: Spec) -> int:
    """A thread's loads, in at most 32 registers."""
    return min(16, 128 // spec.a.dtype.itemsize)


def mirror_seconds(spec: Spec, sizes: Sizes, mirror: Mirror) -> float:
    if not mirror:
        return 0.0
    gpu, rows = spec.gpu, sizes.matrices * sizes.m
    moving = rows * sizes.n * spec.out.dtype.itemsize / gpu.bandwidth
    if mirror == Mirror.WITH_DIAGONAL:
        lines = _lines(spec)
        waves = ceil_div(rows, lines * _RESIDENT_BLOCKS * gpu.multiprocessors)
        steps = ceil_div(sizes.k * lines, _THREADS * _in_flight(spec))
        waiting = waves * steps * _LOAD_CLOCKS / gpu.clock
        moving += max(waiting, rows * sizes.k * spec.a.dtype.itemsize / gpu.bandwidth)
    return gpu.rates.host_launch + moving


def mirror_launch(p: Problem, gpu: Gpu, mirror: Mirror) -> Launch:
    """For a folded problem."""
    side = 64 if p.out.dtype.itemsize <= 4 and p.m > 32 else 32 if p.m > 16 else 16
    spec, across = spec_of(p, gpu), ceil_div(p.m, side)
    sums_diagonal = mirror == Mirror.WITH_DIAGONAL
    constants: dict[str, Constant] = {
        "SIDE": side,
        "SUMS_DIAGONAL": sums_diagonal,
        "LINES": _lines(spec) if sums_diagonal else 1,
        "IN_FLIGHT": _in_flight(spec),
    }
    kernel = make_kernel(Path(__file__).with_suffix(".cu"), spec, _THREADS, constants)
    each_matrix = max(across * (across // 2 + 1), sums_diagonal * ceil_div(p.m, _lines(spec)))
    blocks = min(each_matrix * p.count, _BLOCKS_PER_SM * gpu.multiprocessors)
    return Launch(kernel, blocks, _THREADS, (problem_struct(p),))
