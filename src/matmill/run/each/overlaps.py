"""Lets `matmul_each` write over its inputs, as if all were read before any is written."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from matmill.arrays import LIBRARIES
from matmill.arrays.base import Library
from matmill.arrays.foreign import View
from matmill.kernels.listed import SMALLEST_TILE
from matmill.problem import alignment_of
from matmill.run.each.pairs import Kind, Pairs, indices_by
from matmill.runtime.cuda import open_gpu


def with_inputs_safe(
    pairs: Pairs, kinds: list[Kind], lead: Library, gpu: int | None
) -> Pairs | None:
    """With a copy of each input that an output could overwrite too soon; None if there is none."""
    extents = np.empty((len(pairs.a), 3, 2), np.int64)
    may_be_in_place, is_gapless = np.empty((2, len(pairs.a)), bool)
    for kind, members in indices_by(kinds).items():
        specs = kind.request.a, kind.request.b, kind.request.out
        extents[members] = [spec.extent if spec.nbytes else (0, 0) for spec in specs]
        is_gapless[members] = specs[2].extent[1] - specs[2].extent[0] == specs[2].nbytes
        # A job sees to its own overlap, and a single block reads everything before it stores.
        one_block = max(kind.problem.m, kind.problem.n) <= SMALLEST_TILE
        may_be_in_place[members] = not kind.is_listed and (not kind.member or one_block)
    a, b, out = (
        pairs.pointers(arrays)[:, None] + extents[:, side]
        for side, arrays in enumerate((pairs.a, pairs.b, pairs.out))
    )
    written = out[:, 0] < out[:, 1]
    starts, ends = np.sort(out[written], axis=0).T
    # Arrays with gaps may interleave, as the columns of one matrix do.
    solid = np.sort(out[written & is_gapless], axis=0)
    if (starts[1:] == starts[:-1]).any() or (solid[1:, 0] < solid[:-1, 1]).any():
        raise ValueError("two arrays in out share their memory: give each product its own")

    def at_risk(arrays: list[Any], spans: NDArray[np.int64]) -> Any:
        overlaps = np.searchsorted(starts, spans[:, 1]) - np.searchsorted(
            ends, spans[:, 0], "right"
        )
        own = written & (spans[:, 0] < out[:, 1]) & (out[:, 0] < spans[:, 1])
        risky = (overlaps > (own & may_be_in_place)) & (spans[:, 0] < spans[:, 1])
        return risky.reshape(len(arrays), -1).any(axis=1)

    risks = at_risk(pairs.a, a), at_risk(pairs.b, b)
    if not any(risk.any() for risk in risks):
        return None
    safe_a, safe_b = (
        [_copy(x, lead, gpu) if risky else x for x, risky in zip(arrays, risk, strict=True)]
        for arrays, risk in zip((pairs.a, pairs.b), risks, strict=True)
    )
    return Pairs(safe_a, safe_b, pairs.out)


def _copy(array: Any, lead: Library, gpu: int | None) -> Any:
    if gpu is None:
        return array.copy(order="K")
    library = LIBRARIES[type(array)]
    spec = library.describe(array)
    low, high = spec.extent
    memory = lead.scratch_allocator(high - low, gpu)()
    start = lead.pointer(memory)
    open_gpu(gpu).copy(start, library.pointer(array) + low, high - low, lead.current_stream(gpu))
    return View(start - low, replace(spec, alignment=alignment_of(start - low)), memory, gpu=gpu)
