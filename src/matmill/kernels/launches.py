"""The Python side of problem.cuh and epilogue.cuh, which every kernel strategy shares."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from matmill.dtypes import accumulator, scaling_dtype
from matmill.kernels.spec import Layout, Schedule, Spec
from matmill.problem import ORDINARY, SECTOR_BYTES, Problem, ceil_div, round_up
from matmill.runtime.program import Constant, Kernel, int64s
from matmill.strategy import UnsuitableError

MOST_BLOCKS = 2**31 - 1


def power_of_two_from(x: int) -> int:
    """The least that is at least x."""
    return 1 << max(0, x - 1).bit_length()


def check_setting(name: str, value: Any, allowed: Any) -> None:
    if value is not None and (value not in allowed or not isinstance(value, int | tuple)):
        choices = f"{allowed[0]} to {allowed[-1]}" if isinstance(allowed, range) else list(allowed)
        raise ValueError(f"{name}={value!r} is not possible: use {choices}, or None")


def make_kernel(
    source: Path,
    spec: Spec,
    threads: int,
    constants: Mapping[str, Constant],
    *,
    out_width: int = 1,
    is_split: bool = False,
    cluster_splits: int = 1,
    schedule: Schedule = Schedule.RECTANGLE,
) -> Kernel:
    """One that takes a Problem, and stores by epilogue.cuh in runs of up to `out_width`."""
    common = scaling_dtype(spec.dtype, spec.out.dtype)
    shared: dict[str, Constant] = {
        "A": spec.a.dtype,
        "B": spec.b.dtype,
        "Out": spec.out.dtype,
        "Result": "int64" if spec.is_modular else spec.dtype,
        "Accumulator": spec.sum_dtype,
        "Common": common,
        "Scale": accumulator(common),
        "MODULAR": spec.is_modular,
        "MODULUS_BYTES": spec.modulus_bytes,
        "USE_DP4A": spec.uses_dp4a,
        "ONLY_REFUSED": False,
        "CLUSTER_SPLITS": 1 if is_split else cluster_splits,
        # Partial sums are not scaled, so one kernel serves with and without.
        "HAS_ALPHA": spec.has_alpha and not is_split,
        "HAS_BETA": spec.has_beta and not is_split,
        "BATCH_RANK": spec.batch_rank,
        "SPLIT_K": is_split,
        "OUT_WIDTH": 1 if is_split else spec.out.vector_width(out_width),
        "THREADS": threads,
        "SCHEDULE": int(schedule),
        "Offset": spec.structure.offset_type,
        "GRAM": spec.structure.is_gram and spec.dtype.kind == "c",
        "A_CONJUGATED": spec.structure.conjugates[0],
        "B_CONJUGATED": spec.structure.conjugates[1],
        "A_NESTED": spec.a.nest_rank > 0,
        "B_NESTED": spec.b.nest_rank > 0,
        "NEST_RANK": max(spec.a.nest_rank, spec.b.nest_rank),
    }
    return Kernel(source, tuple({**shared, **constants}.items()))


def staged_bytes(out: Layout, rows: int, cols: int) -> int:
    """Of a `StagedOutput` in sectors.cuh."""
    return rows * (round_up(cols * out.dtype.itemsize, SECTOR_BYTES) + SECTOR_BYTES)


def check_stageable(p: Problem) -> None:
    if abs(p.out.row_stride) * p.out.dtype.itemsize >= 2**31:
        raise UnsuitableError("it counts the result's strides in 32 bits")


def problem_struct(p: Problem, splits: int = 1, split_length: int = 0) -> bytes:
    """`Problem` in problem.cuh."""
    a, b, out = p.a, p.b, p.out
    return int64s(
        *(() if p.structure is ORDINARY else _nest_fields(p)),
        p.m, p.n, p.k, p.count, splits, split_length or p.k, *p.batch,
        a.row_stride, a.col_stride, *a.batch_strides, a.end,
        b.row_stride, b.col_stride, *b.batch_strides, b.end,
        out.row_stride, out.col_stride, *out.batch_strides, out.end,
    )  # fmt: skip


def _nest_fields(p: Problem) -> Iterator[int]:
    nests = [nest for pair in p.structure.nests for nest in pair or ((), ())]
    rank = max(map(len, nests))
    for nest in nests:
        for column in zip(*[(1, 0)] * (rank - len(nest)), *nest, strict=True):
            yield from column


def persistent_blocks(p: Problem, rows: int, cols: int, tiles: int, resident: int) -> int:
    """How many blocks should take tiles in turn, so that none gets only a batch's edge tiles."""
    if tiles < 8 * resident:
        return min(tiles, resident)
    each_matrix = ceil_div(p.m, rows) * ceil_div(p.n, cols)
    if each_matrix > resident or p.structure.ragged or not (p.m % rows or p.n % cols):
        return resident
    return next(n for n in range(resident, 0, -1) if math.gcd(n, each_matrix) == 1)
