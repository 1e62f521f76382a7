"""The launch that makes a Gram product whole, from its lower triangle."""

from __future__ import annotations

from pathlib import Path

from matmill.kernels.launches import make_kernel, problem_struct
from matmill.kernels.spec import Sizes, Spec, spec_of
from matmill.problem import Problem, ceil_div
from matmill.runtime.program import Gpu, Launch

_THREADS = 256
_BLOCKS_PER_SM = 64


def mirror_seconds(spec: Spec, sizes: Sizes) -> float:
    moved = sizes.matrices * sizes.m * sizes.n * spec.out.dtype.itemsize
    return spec.gpu.rates.host_launch + moved / spec.gpu.bandwidth


def mirror_launch(p: Problem, gpu: Gpu) -> Launch:
    """For a folded problem."""
    side = 64 if p.out.dtype.itemsize <= 4 and p.m > 32 else 32 if p.m > 16 else 16
    source, across = Path(__file__).with_suffix(".cu"), ceil_div(p.m, side)
    kernel = make_kernel(source, spec_of(p, gpu), _THREADS, {"SIDE": side})
    blocks = min(across * (across // 2 + 1) * p.count, _BLOCKS_PER_SM * gpu.multiprocessors)
    return Launch(kernel, blocks, _THREADS, (problem_struct(p),))
