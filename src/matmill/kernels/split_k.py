"""Split-K: the Python side of clusters.cuh and combine.cu."""

from __future__ import annotations

import functools
from pathlib import Path

from matmill.kernels.costs import TiledCost
from matmill.kernels.launches import make_kernel, power_of_two_from, problem_struct
from matmill.kernels.spec import Schedule, Spec, sizes_of
from matmill.problem import Problem, ceil_div, round_up
from matmill.runtime.program import LARGEST_CLUSTER, Constant, Kernel, Launch

SPLITS = range(1, 65537)

_COMBINE_THREADS = 256
_PARTS_EACH, _MOST_LANES = 16, 32  # Of the threads that share a result. More would not coalesce.


def cluster_splits(spec: Spec) -> int:
    """The most parts that a cluster can add. Its order of adding is not that of combine.cu."""
    is_ordinary = spec.schedule == Schedule.RECTANGLE and not spec.structure.is_invariant
    return LARGEST_CLUSTER if spec.gpu.capability == (9, 0) and is_ordinary else 1


class SplitK:
    """K in at most `wanted` parts, which other blocks sum. A cluster adds them, or a second launch.

    Each part is a whole number of steps, which are as deep as the tile by default.
    """

    __slots__ = ("cluster", "combine", "count", "problem_struct", "scratch_bytes")

    def __init__(self, p: Problem, cost: TiledCost, wanted: int, step: int = 0) -> None:
        step = step or cost.tile[2]
        length = step * -(-p.k // (wanted * step)) or step
        self.count = -(-p.k // length) or 1
        self.problem_struct = problem_struct(p, self.count, length)
        self.cluster = 1
        self.scratch_bytes = 0  # For the partial sums, which lie at the start of the scratch.
        self.combine: tuple[Launch, ...] = ()  # The launch that adds them.
        if self.count == 1 or _takes_clusters(p, cost, self.count):
            self.cluster = self.count
            return
        results = (1 if cost.schedule == Schedule.ROW_GROUPS else p.count) * p.m * p.n
        # The order of adding follows from the count alone, as batch invariance needs.
        lanes = min(power_of_two_from(ceil_div(self.count, _PARTS_EACH)), _MOST_LANES)
        kernel, size = _combine_kernel(cost.spec, cost.schedule)
        abreast = _COMBINE_THREADS // lanes
        blocks, structs = ceil_div(results, abreast), (self.problem_struct,)
        self.scratch_bytes = round_up(self.count * results * size, 256)
        self.combine = (Launch(kernel, blocks, abreast, structs, threads_y=lanes),)


def _takes_clusters(p: Problem, cost: TiledCost, splits: int) -> bool:
    """By the sizes that the estimate had, so that the two agree."""
    sizes = sizes_of(p)
    return cost.fits_clusters(cost.tiles(sizes.m, sizes.n, sizes.matrices), splits)


@functools.lru_cache(1024)
def _combine_kernel(spec: Spec, schedule: Schedule) -> tuple[Kernel, int]:
    """With the size of a partial sum. It reads no operand, so one serves every type of those."""
    constants: dict[str, Constant] = {"A": spec.dtype, "B": spec.dtype, "USE_DP4A": False}
    source = Path(__file__).with_name("combine.cu")
    kernel = make_kernel(source, spec, _COMBINE_THREADS, constants, schedule=schedule)
    return kernel, spec.sum_dtype.itemsize
