"""The launches that make a Gram product whole, from its lower triangle."""

from __future__ import annotations

from pathlib import Path

from matmill.kernels.diagonal import diagonal_launches, diagonal_seconds
from matmill.kernels.launches import make_kernel, problem_struct
from matmill.kernels.spec import Sizes, Spec, spec_of
from matmill.problem import Problem, ceil_div
from matmill.runtime.program import Gpu, Launch
from matmill.strategy import Mirror

_THREADS = 256
_BLOCKS_PER_SM = 64


def mirror_seconds(spec: Spec, sizes: Sizes, mirror: Mirror) -> float:
    if not mirror:
        return 0.0
    moved = sizes.matrices * sizes.m * sizes.n * spec.out.dtype.itemsize
    before = diagonal_seconds(spec, sizes) if mirror == Mirror.WITH_DIAGONAL else 0.0
    return before + spec.gpu.rates.host_launch + moved / spec.gpu.bandwidth


def mirror_launches(p: Problem, gpu: Gpu, mirror: Mirror, scratch_bytes: int) -> tuple[Launch, ...]:
    """For a folded problem, whose own launches have that much scratch."""
    side = 64 if p.out.dtype.itemsize <= 4 and p.m > 32 else 32 if p.m > 16 else 16
    source, across = Path(__file__).with_suffix(".cu"), ceil_div(p.m, side)
    kernel = make_kernel(source, spec_of(p, gpu), _THREADS, {"SIDE": side})
    blocks = min(across * (across // 2 + 1) * p.count, _BLOCKS_PER_SM * gpu.multiprocessors)
    before = diagonal_launches(p, gpu, scratch_bytes) if mirror == Mirror.WITH_DIAGONAL else ()
    return *before, Launch(kernel, blocks, _THREADS, (problem_struct(p),))
