"""Split-K: how K is cut among blocks, and what adds their sums."""

from __future__ import annotations

from matmill.kernels.combine import combine_launch
from matmill.kernels.costs import TiledCost
from matmill.kernels.launches import problem_struct
from matmill.kernels.spec import Schedule, Spec, sizes_of
from matmill.problem import Problem, round_up
from matmill.runtime.program import LARGEST_CLUSTER, Launch

SPLITS = range(1, 65537)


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
        self.scratch_bytes = round_up(self.count * results * cost.spec.sum_dtype.itemsize, 256)
        self.combine = (
            combine_launch(cost.spec, cost.schedule, results, self.count, self.problem_struct),
        )


def _takes_clusters(p: Problem, cost: TiledCost, splits: int) -> bool:
    """By the sizes that the estimate had, so that the two agree."""
    sizes = sizes_of(p)
    return cost.fits_clusters(cost.tiles(sizes.m, sizes.n, sizes.matrices), splits)
