"""The launch that adds the partial sums of a split K."""

from __future__ import annotations

import functools
from pathlib import Path

from matmill.kernels.launches import make_kernel, power_of_two_from
from matmill.kernels.spec import Schedule, Spec
from matmill.problem import ceil_div
from matmill.runtime.program import Constant, Kernel, Launch

_THREADS = 256
_PARTS_EACH, _MOST_LANES = 16, 32  # Of the threads that share a result. More would not coalesce.


def combine_launch(
    spec: Spec, schedule: Schedule, results: int, splits: int, struct: bytes
) -> Launch:
    # The order of adding follows from the count alone, as batch invariance needs.
    lanes = min(power_of_two_from(ceil_div(splits, _PARTS_EACH)), _MOST_LANES)
    kernel, abreast = _kernel(spec, schedule), _THREADS // lanes
    return Launch(kernel, ceil_div(results, abreast), abreast, (struct,), threads_y=lanes)


@functools.lru_cache(1024)
def _kernel(spec: Spec, schedule: Schedule) -> Kernel:
    """It reads no operand, so one serves every type of those."""
    constants: dict[str, Constant] = {"A": spec.dtype, "B": spec.dtype, "USE_DP4A": False}
    source = Path(__file__).with_suffix(".cu")
    return make_kernel(source, spec, _THREADS, constants, schedule=schedule)
