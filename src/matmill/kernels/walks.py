"""Launches that walk whole arrays rather than multiply them: see axes.cuh."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from matmill.problem import VECTOR_BYTES, ArraySpec, ceil_div
from matmill.runtime.program import Constant, Gpu, Kernel, Launch, int64s

_THREADS = 256
_BLOCKS_PER_SM = 4


def copy_launch(source: ArraySpec, target: ArraySpec, gpu: Gpu) -> Launch:
    """Copies the Call's `a` to its `out`, of the same shape. Only aligned arrays change type."""
    every = zip(source.shape, source.strides, target.strides, strict=True)
    axes = [axis for axis in every if axis[0] > 1 and axis[2]]
    types = source.dtype, target.dtype
    if source.dtype == target.dtype:
        steps = (step for axis in axes for step in axis[1:])
        unit = math.gcd(8, source.dtype.itemsize, source.alignment, target.alignment, *steps)
        types = (np.dtype(f"u{unit}"),) * 2
        axes += [(source.dtype.itemsize // unit, unit, unit)] * (unit < source.dtype.itemsize)
    return _walk("copy.cu", axes, {"Source": types[0], "Target": types[1]}, gpu)


def extremes_launch(spec: ArraySpec, gpu: Gpu) -> Launch:
    """Scans the Call's `a`, which is aligned. `out` gets two rows, of a word for each block."""
    axes: list[tuple[int, int]] = []
    for size, stride in sorted((a for a in spec.axes if a[1]), key=lambda axis: -abs(axis[1])):
        if axes and axes[-1][1] == size * stride:
            size *= axes.pop()[0]
        axes.append((size, stride))
    width, each = 1, spec.dtype.itemsize
    if axes and axes[-1][1] == each:
        size = axes.pop()[0]
        steps = (stride for _, stride in axes)
        width = math.gcd(VECTOR_BYTES, spec.alignment, size * each, *steps) // each
        axes.append((size // width, width * each))
    source = np.dtype(np.uint8) if spec.dtype.kind == "b" else spec.dtype
    return _walk(
        "extremes.cu", [(*axis, 0) for axis in axes], {"Source": source, "WIDTH": width}, gpu
    )


def misfit_launch(spec: ArraySpec, least: int, most: int, modulus: int, gpu: Gpu) -> Launch:
    """Judges the dense `a` and `b`. Each block writes how far from the end its first misfit is."""
    rule = int64s(least, most - (most >> 63 << 64), modulus)
    return _walk("misfit.cu", [(math.prod(spec.shape), 0, 0)], {"Source": spec.dtype}, gpu, rule)


def _walk(
    name: str,
    axes: Sequence[tuple[int, int, int]],
    constants: Mapping[str, Constant],
    gpu: Gpu,
    *structs: bytes,
) -> Launch:
    sizes, source_strides, target_strides = zip(*axes or [(1, 0, 0)], strict=True)
    count = math.prod(sizes)
    return Launch(
        Kernel(Path(__file__).with_name(name), (*constants.items(), ("RANK", len(sizes)))),
        blocks=min(ceil_div(count, _THREADS), _BLOCKS_PER_SM * gpu.multiprocessors),
        threads=_THREADS,
        structs=(int64s(count, *sizes, *source_strides, *target_strides), *structs),
    )
