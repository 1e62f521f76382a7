"""The launches that sum a Gram product's diagonal again, where one chain has drifted."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from matmill.kernels.combine import combine_launch
from matmill.kernels.launches import make_kernel, problem_struct
from matmill.kernels.spec import Schedule, Sizes, Spec, spec_of
from matmill.problem import Problem, ceil_div, round_up
from matmill.runtime.program import Constant, Gpu, Launch
from matmill.squares import parts_for_squares

_THREADS, _WARP = 256, 32
_BLOCKS_PER_SM, _RESIDENT_BLOCKS = 64, 4
_BYTES_ABREAST = 64  # Of a column-major A.
_FEWEST_STEPS = 4  # In a split. Fewer would not repay the launch that adds them.
_LOAD_CLOCKS = 1400  # That a thread waits for its loads, at each step.


def has_drifted(spec: Spec, k: int, parts: int = 1, fresh_sum: int = 1) -> bool:
    return not spec.allows_tf32 and parts < parts_for_squares(spec.dtype, k, fresh_sum)


class _Grid:
    def __init__(self, spec: Spec, matrices: int, m: int, k: int) -> None:
        size = spec.a.dtype.itemsize
        self.lines = _THREADS // _WARP if spec.a.by_rows else min(_WARP, _BYTES_ABREAST // size)
        self.in_flight = min(16, 128 // size)  # A thread's loads, in at most 32 registers.
        self.step = _THREADS // self.lines * self.in_flight
        self.bands, self.steps = matrices * ceil_div(m, self.lines), ceil_div(k, self.step)
        self.resident = _RESIDENT_BLOCKS * spec.gpu.multiprocessors
        self.splits = min(self.resident // self.bands, self.steps // _FEWEST_STEPS) or 1


def diagonal_seconds(spec: Spec, sizes: Sizes) -> float:
    gpu, grid = spec.gpu, _Grid(spec, sizes.matrices, sizes.m, sizes.k)
    steps = ceil_div(grid.bands, grid.resident) * ceil_div(grid.steps, grid.splits)
    moving = sizes.matrices * sizes.m * sizes.k * spec.a.dtype.itemsize / gpu.bandwidth
    return gpu.rates.host_launch + max(moving, steps * _LOAD_CLOCKS / gpu.clock)


def diagonal_launches(p: Problem, gpu: Gpu, scratch_bytes: int) -> list[Launch]:
    """K is split as far as the product's own scratch allows, which is free by then.

    They overwrite the diagonal. Only a part of a host product has beta, and its diagonal is zero.
    """
    spec = spec_of(p, gpu)._replace(has_beta=False)
    grid = _Grid(spec, p.count, p.m, p.k)
    wanted = min(grid.splits, scratch_bytes // (p.count * p.m * spec.sum_dtype.itemsize)) or 1
    length = round_up(ceil_div(p.k, wanted), grid.step)
    splits = ceil_div(p.k, length)
    column = replace(p.out, cols=1, row_stride=p.out.row_stride + p.out.col_stride)
    p = p.over(p.a, replace(p.b, cols=1), column)
    struct = problem_struct(p, splits, length)
    constants: dict[str, Constant] = {
        "BY_ROWS": spec.a.by_rows,
        "LINES": grid.lines,
        "IN_FLIGHT": grid.in_flight,
    }
    source = Path(__file__).with_suffix(".cu")
    kernel = make_kernel(source, spec, _THREADS, constants, is_split=splits > 1)
    blocks = min(grid.bands * splits, _BLOCKS_PER_SM * gpu.multiprocessors)
    launches = [Launch(kernel, blocks, _THREADS, (struct,))]
    if splits > 1:
        launches.append(combine_launch(spec, Schedule.RECTANGLE, p.count * p.m, splits, struct))
    return launches
