"""How long a tensor-core product takes, when the values are not known."""

from __future__ import annotations

from matmill.dtypes import is_integer
from matmill.strategies.cuda.launches import LAUNCH_SECONDS, Split
from matmill.strategies.cuda.rates import overlapped
from matmill.strategies.tensor_core.packing import Packing


def typical_seconds(
    packing: Packing,
    split: Split,
    rounds: int,
    step_clocks: float,
    tile_clocks: float,
    spill_clocks: float,
) -> float:
    """Between the easiest values and the hardest, nearer those, so that a plan suits both.

    Each SM takes `rounds` tiles. A tile has a run of steps for each pair of planes, and is stored.
    """
    gpu, problem, scheme = packing.gpu, packing.problem, packing.scheme
    steps = split.length // scheme.step

    stored_singly = split.count == 1 and problem.out.vector_width(4) == 1
    results = problem.count * problem.m * problem.n
    storing = stored_singly * results * (2.2 + problem.out.dtype.itemsize)
    launches = 1 + (scheme.surveyed and not is_integer(problem.dtype))

    def seconds(hardest: bool) -> float:
        products = scheme.products[hardest]
        clocks = products * steps * step_clocks + tile_clocks
        clocks += spill_clocks * (scheme.spills and products > 1)
        read = sum(
            x.stored_bytes if planes.in_place else planes.plane_stride * min(products, planes.count)
            for x, planes in ((problem.a, packing.a), (problem.b, packing.b))
        )
        moving = read + problem.out.stored_bytes + storing
        multiplying = overlapped(rounds * clocks / gpu.clock, moving / gpu.bandwidth)
        return packing.seconds(products > 1) + multiplying + split.seconds(gpu)

    return launches * LAUNCH_SECONDS + float(seconds(False) ** 0.2 * seconds(True) ** 0.8)
