"""Hundreds of separately allocated matrices in each launch, for `matmul_each`.

Small ones go to `general`, whatever their strides. Larger ones go to `fused`, with those that
have the same layouts.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from matmill.kernels.general import block_tiles
from matmill.kernels.launches import make_kernel
from matmill.kernels.spec import Schedule, Sizes, Spec, size_class, spec_of
from matmill.kernels.tensor_core.fused import Fused, FusedVariant
from matmill.kernels.tuned import Candidate, family_of
from matmill.problem import Problem
from matmill.runtime.program import Gpu, Launch
from matmill.strategy import UnsuitableError

SMALLEST_TILE = 16
FEWEST_LARGE = 4  # Fewer gain nothing from sharing a launch.

_FIELDS = struct.Struct("9i")
_CAPACITY = 508  # Entries that fit, beside the Call, in CUDA's 32,764 bytes of parameters.
_ENTRY = np.dtype([("pointers", np.int64, 3), ("first_tile", np.int32), ("fields", np.int32, 9)])
_MOST_SMALL_MULTIPLICATIONS = 1 << 26
_MOST_SMALL_ELEMENTS = 1 << 20
_LONGEST_SMALL_K = 2048
_MOST_ELEMENTS = 1 << 24  # So that strides and tiles can be counted in 32 bits.
_TYPICAL_COUNT = 64
_UNSPLIT = Fused(splits=1)


class Member(NamedTuple):
    fields: bytes  # Sizes and strides, as `List::Entry` in scheduler.cuh has them.
    launch: str | Spec  # Members with the same can share one. It is a spec where they are large.
    is_one_chain: bool = False  # Whether that launch adds all of K in one.


def member_of(p: Problem, gpu: Gpu | None, alone: Callable[[Gpu], float]) -> Member | None:
    """None for a product that is better run alone, which would take so many seconds."""
    strides = [stride for x in (p.a, p.b, p.out) for stride in (x.row_stride, x.col_stride)]
    if p.count != 1 or p.structure.is_invariant or not p.m * p.n:
        return None
    if max(p.m * p.n, p.k, *map(abs, strides)) > _MOST_ELEMENTS:
        return None
    fields = _FIELDS.pack(p.m, p.n, p.k, *strides)
    is_small = p.multiplications <= _MOST_SMALL_MULTIPLICATIONS and p.k <= _LONGEST_SMALL_K
    if is_small and p.m * p.n <= _MOST_SMALL_ELEMENTS:
        return Member(fields, f"{p.a.dtype} {p.b.dtype} {p.out.dtype} {p.dtype} {p.structure}")
    if gpu is None or min(strides) < 0 or not (p.k and p.out.is_row_major):
        return None
    spec = spec_of(p, gpu)._replace(schedule=Schedule.LIST)
    shared = _quickest(spec, _sizes(p.m, p.n, p.k, _TYPICAL_COUNT))
    if shared and shared.splits == 1 and shared.device_seconds < _TYPICAL_COUNT * alone(gpu):
        return Member(fields, spec, shared.variant.fresh_sum == 1)
    return None


def _sizes(m: int, n: int, k: int, count: int) -> Sizes:
    return Sizes._make(map(size_class, (m, n, k, count, count, count)))


@functools.lru_cache(1024)
def _quickest(spec: Spec, sizes: Sizes) -> Candidate | None:
    try:
        variants = family_of(_UNSPLIT, spec).variants(sizes)
    except UnsuitableError:
        return None
    return min(
        (Candidate(*x.estimates(spec, sizes)[0], x, _UNSPLIT, 0, spec) for x in variants),
        key=lambda x: x.call_seconds,
    )


def listed_launches(
    example: Problem, launch: str | Spec, gpu: Gpu, pointers: NDArray[np.int64], entries: bytes
) -> Iterator[Launch]:
    """`example` has the types of them all. Each has pointers to a, b and out, and its fields."""
    fields = np.frombuffer(entries, np.int32).reshape(len(pointers), -1)
    sizes = fields[:, :3]
    tile, make = _large(launch, sizes) if isinstance(launch, Spec) else _small(example, gpu, sizes)
    tiles = (-(-sizes[:, :2] // tile)).prod(axis=1)
    for first in range(0, len(tiles), _CAPACITY):
        part = slice(first, first + _CAPACITY)
        ends = tiles[part].cumsum()
        table = np.zeros(_CAPACITY, _ENTRY)
        used = table[: len(ends)]
        used["pointers"], used["fields"] = pointers[part], fields[part]
        used["first_tile"] = ends - tiles[part]
        yield make(table.tobytes() + struct.pack("2i", len(ends), ends[-1]), int(ends[-1]))


_Way = tuple[tuple[int, int], Callable[[bytes, int], Launch]]  # A tile, and what makes a launch.


def _small(example: Problem, gpu: Gpu, sizes: NDArray[np.int32]) -> _Way:
    """With the smallest tile that holds every result, up to 64."""
    spec, tiles = spec_of(example, gpu), block_tiles(example.sum_dtype)
    tile = [tiles[0], *(x for x in tiles if min(sizes[:, :2].max(), 64) <= x.side)][-1]
    constants = tile.constants(spec, tile.is_long(spec, int(sizes[:, 2].max())))
    constants |= {"A_WIDTH": 1, "B_WIDTH": 1}
    source = Path(__file__).with_name("general.cu")
    kernel = make_kernel(source, spec, tile.threads, constants, schedule=Schedule.LIST)
    return (tile.side,) * 2, lambda table, count: Launch(kernel, count, tile.threads, (table,))


def _large(spec: Spec, sizes: NDArray[np.int32]) -> _Way:
    m, n, k = map(int, sizes.mean(axis=0))
    best = _quickest(spec, _sizes(m, n, k, len(sizes)))
    m, n, k = sizes[0].tolist()  # This one has a tile, or it would be no member.
    best = best or _quickest(spec, _sizes(m, n, k, _TYPICAL_COUNT))
    assert best and isinstance(best.variant, FusedVariant)  # noqa: PT018
    launch, cost = best.variant.launch, best.variant.cost
    return cost.tile[:2], lambda table, count: launch((table,), min(count, cost.resident))
