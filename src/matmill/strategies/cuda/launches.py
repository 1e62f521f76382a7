"""The Python side of problem.cuh and epilogue.cuh, which every kernel strategy shares."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from matmill.devices.program import Constant, Gpu, Kernel, Launch
from matmill.dtypes import accumulator, scaling_dtype
from matmill.problem import Problem, ceil_div, merge_batch_axes, round_up

LAUNCH_SECONDS = 2e-6  # What the device takes over a kernel that does nothing.
MOST_BLOCKS = 2**31 - 1
SPLITS = range(1, 65537)

_COMBINE_THREADS = 256


def power_of_two_from(x: int) -> int:
    """The least that is at least x."""
    return 1 << max(0, x - 1).bit_length()


def check_setting(name: str, value: Any, allowed: Any) -> None:
    if value is not None and (value not in allowed or not isinstance(value, int | tuple)):
        choices = f"{allowed[0]} to {allowed[-1]}" if isinstance(allowed, range) else list(allowed)
        raise ValueError(f"{name}={value!r} is not possible: use {choices}, or None")


def simplified(problem: Problem) -> Problem:
    """With shared operands folded in; and since kernels store along rows, a row-major result."""
    problem = _fold_rows(_fold_rows(problem).transposed()).transposed()
    return problem if problem.out.is_row_major or problem.n == 1 else problem.transposed()


def _fold_rows(problem: Problem) -> Problem:
    """Where matrices that share a B follow each other row on row, they are one tall matrix."""
    a, b, out = problem.a, problem.b, problem.out
    for axis in reversed(range(len(problem.batch))):
        size, steps = problem.batch[axis], (a.batch_strides[axis], out.batch_strides[axis])
        follows = a.rows == 1 or steps == (a.rows * a.row_stride, a.rows * out.row_stride)
        if size > 1 and not b.batch_strides[axis] and follows:
            a_step, out_step = steps if a.rows == 1 else (a.row_stride, out.row_stride)
            batch = (*problem.batch[:axis], 1, *problem.batch[axis + 1 :])
            a = replace(a, rows=a.rows * size, row_stride=a_step, batch=batch)
            out = replace(out, rows=a.rows, row_stride=out_step, batch=batch)
            a, b, out = merge_batch_axes([a, replace(b, batch=batch), out])
            return _fold_rows(replace(problem, a=a, b=b, out=out))
    return problem


@dataclass(frozen=True)
class Split:
    """K in `count` parts of `length`, each summed by other blocks."""

    problem: Problem
    count: int
    length: int

    @classmethod
    def of(cls, problem: Problem, wanted: int, step: int) -> Split:
        """At most `wanted` parts, none empty, each a whole number of steps."""
        length = max(step, round_up(ceil_div(problem.k, wanted), step))
        return cls(problem, max(1, ceil_div(problem.k, length)), length)

    @property
    def scratch_bytes(self) -> int:
        """For the partial sums, which lie at the start of the scratch."""
        p = self.problem
        partials = self.count * p.count * p.m * p.n * p.sum_dtype.itemsize
        return round_up(partials, 256) if self.count > 1 else 0

    def seconds(self, gpu: Gpu) -> float:
        """What splitting adds."""
        return (
            1.5 * LAUNCH_SECONDS + 2 * self.scratch_bytes / gpu.bandwidth if self.count > 1 else 0.0
        )

    def launch(
        self,
        source: Path,
        blocks: int,
        threads: int,
        constants: Mapping[str, Constant],
        out_width: int = 1,
        **rest: Any,
    ) -> Launch:
        """A kernel that takes a Problem (then `rest`'s structs) and stores by epilogue.cuh."""
        p, is_split = self.problem, self.count > 1
        # Partial sums are neither scaled nor cast, so one kernel serves every such option.
        shown = replace(p, has_alpha=False, has_beta=False) if is_split else p
        stores = {"SPLIT": is_split, "OUT_WIDTH": 1 if is_split else p.out.vector_width(out_width)}
        kernel = make_kernel(source, shown, {**stores, "THREADS": threads, **constants})
        structs = (self.fields(), *rest.pop("structs", ()))
        return Launch(kernel, min(blocks, MOST_BLOCKS), threads, structs, **rest)

    def fields(self) -> tuple[int, ...]:
        p = self.problem
        strides = (
            s
            for x in (p.a, p.b, p.out)
            for s in (x.row_stride, x.col_stride, *x.batch_strides, x.end)
        )
        return (p.m, p.n, p.k, p.count, self.count, self.length, *p.batch, *strides)

    def combine(self) -> tuple[Launch, ...]:
        """The launch that adds the parts, if there are several."""
        if self.count == 1:
            return ()
        p = self.problem
        lanes = 32 if self.count > 32 else 1
        constants = {"SPLIT": False, "OUT_WIDTH": 1, "THREADS": _COMBINE_THREADS, "LANES": lanes}
        any_operands = replace(p, a=replace(p.a, dtype=p.dtype), b=replace(p.b, dtype=p.dtype))
        kernel = make_kernel(Path(__file__).with_name("combine.cu"), any_operands, {**constants})
        blocks = ceil_div(p.count * p.m * p.n * lanes, _COMBINE_THREADS)
        return (Launch(kernel, blocks, _COMBINE_THREADS, (self.fields(),)),)


def splits_to_try(
    problem: Problem, asked: int | None, step: int, tiles: int, resident: int
) -> list[Split]:
    """What was asked for; or no split, and those that fill the card or a share of it."""
    wanted = [asked] if asked else sorted({1, *(max(1, resident // d // tiles) for d in (1, 2, 4))})
    return [Split.of(problem, count, step) for count in wanted]


def dealt_evenly(problem: Problem, tile: tuple[int, int], tiles: int, resident: int) -> int:
    """How many blocks should take tiles in turn, so that none gets only a batch's edge tiles."""
    each_matrix = ceil_div(problem.m, tile[0]) * ceil_div(problem.n, tile[1])
    has_edges = problem.m % tile[0] or problem.n % tile[1]
    if tiles < 8 * resident or each_matrix > resident or not has_edges:
        return min(tiles, resident)
    return next(n for n in range(resident, 0, -1) if math.gcd(n, each_matrix) == 1)


def make_kernel(source: Path, problem: Problem, constants: Mapping[str, Constant]) -> Kernel:
    common = scaling_dtype(problem.dtype, problem.out.dtype)
    shared: dict[str, Constant] = {
        "A": problem.a.dtype,
        "B": problem.b.dtype,
        "Out": problem.out.dtype,
        "Result": np.dtype(np.int64) if problem.modulus else problem.dtype,
        "Sum": problem.sum_dtype,
        "Common": common,
        "Scale": accumulator(common),
        "MODULAR": bool(problem.modulus),
        "HAS_ALPHA": problem.has_alpha,
        "HAS_BETA": problem.has_beta,
        "BATCH_RANK": len(problem.batch),
    }
    return Kernel(source, tuple({**shared, **constants}.items()))
