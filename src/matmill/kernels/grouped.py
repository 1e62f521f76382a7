"""Hundreds of separately allocated matrices in each launch, for `matmul_each`."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from matmill.kernels.general import BlockTile, block_tiles
from matmill.kernels.launches import make_kernel
from matmill.kernels.spec import spec_of
from matmill.problem import Problem
from matmill.runtime.program import Gpu, Launch

SMALLEST_TILE = 16

_FIELDS = struct.Struct("9i")
_CAPACITY = 508  # Entries that fit, beside the Call, in CUDA's 32,764 bytes of parameters.
_ENTRY = np.dtype([("pointers", np.int64, 3), ("first_tile", np.int32), ("fields", np.int32, 9)])
# Past these, a launch of its own, with a strategy chosen for it, is the faster way.
_MOST_MULTIPLICATIONS = 1 << 26
_MOST_ELEMENTS = 1 << 20
_LONGEST_K = 2048


def entry_fields(p: Problem) -> bytes:
    """Sizes and strides as `Entry` has them; empty for a product that is better run alone."""
    strides = [stride for x in (p.a, p.b, p.out) for stride in (x.row_stride, x.col_stride)]
    large = p.multiplications > _MOST_MULTIPLICATIONS or p.k > _LONGEST_K
    if large or p.count != 1 or not 0 < p.m * p.n <= _MOST_ELEMENTS:
        return b""
    return _FIELDS.pack(p.m, p.n, p.k, *strides) if max(map(abs, strides)) < 2**31 else b""


def _tile_for(example: Problem, fields: NDArray[np.int32]) -> BlockTile:
    """The smallest tile that holds every result, up to 64."""
    fitting = [t for t in block_tiles(example.sum_dtype) if min(fields[:, :2].max(), 64) <= t.side]
    return fitting[-1] if fitting else block_tiles(example.sum_dtype)[0]


def grouped_launches(
    example: Problem, gpu: Gpu, pointers: NDArray[np.int64], entries: bytes
) -> Iterator[Launch]:
    """`example` has the types of them all. Each has pointers to a, b and out, and its fields."""
    fields = np.frombuffer(entries, np.int32).reshape(len(pointers), -1)
    tile = _tile_for(example, fields)
    spec = spec_of(example, gpu)
    constants = tile.constants(spec, tile.is_long(spec, int(fields[:, 2].max())))
    constants |= {"A_WIDTH": 1, "B_WIDTH": 1, "CAPACITY": _CAPACITY}
    kernel = make_kernel(Path(__file__).with_suffix(".cu"), spec, tile.threads, constants)
    tiles = (-(-fields[:, :2] // tile.side)).prod(axis=1)
    for first in range(0, len(tiles), _CAPACITY):
        part = slice(first, first + _CAPACITY)
        ends = tiles[part].cumsum()
        table = np.zeros(_CAPACITY, _ENTRY)
        table["first_tile"] = ends[-1]
        used = table[: len(ends)]
        used["pointers"], used["fields"] = pointers[part], fields[part]
        used["first_tile"] = ends - tiles[part]
        yield Launch(kernel, int(ends[-1]), tile.threads, (table.tobytes(),))
