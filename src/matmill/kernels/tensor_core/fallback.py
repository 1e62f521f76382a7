"""The plain kernel that follows a scheme for floats, and multiplies the cells that it refuses."""

from __future__ import annotations

import contextlib
import functools
from pathlib import Path

from matmill.kernels.general import block_tiles
from matmill.kernels.launches import make_kernel
from matmill.kernels.spec import Spec
from matmill.kernels.tensor_core.fused import for_refused_cells
from matmill.runtime.program import Launch
from matmill.strategy import UnsuitableError

CELL = 256  # `Refusals::CELL` in scheduler.cuh.


@functools.lru_cache(256)
def fallback_launch(spec: Spec, is_split: bool) -> Launch:
    """Without its parameters."""
    if (
        spec.dtype.char in "dD"
        and spec.gpu.rates.float64_tensor_lanes > spec.gpu.rates.float64_lanes
    ):
        with contextlib.suppress(UnsuitableError):
            return for_refused_cells(spec)
    tile = block_tiles(spec.dtype)[0]
    constants = {**tile.constants(spec, is_long=True), "ONLY_REFUSED": True}
    source = Path(__file__).parents[1] / "general.cu"
    kernel = make_kernel(
        source,
        spec,
        tile.threads,
        constants,
        out_width=4,
        is_split=is_split,
        schedule=spec.schedule,
    )
    return Launch(kernel, spec.gpu.multiprocessors, tile.threads, ())
