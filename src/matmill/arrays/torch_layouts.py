"""Finds a tensor's layout, quickly where one like it has been seen before.

Asking a tensor for its shape, strides, type, device and flags takes a microsecond, which is much
of a small product. torch.compile's guards compare them all in one call, and hold no tensor.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from matmill.arrays import torch_private
from matmill.arrays.torch_checks import has_names, span
from matmill.dtypes import DEVICE_DTYPES, DType
from matmill.problem import Shape

TORCH_DTYPES = {dtype: getattr(torch, name) for name, dtype in DEVICE_DTYPES.items()}
_FROM_TORCH = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
_MOST_ALIKE = 6


@dataclass(eq=False, slots=True)
class TensorLayout:
    """All of a tensor but its address. It is hashed by its identity, which is quick."""

    shape: Shape
    strides: Shape  # In bytes.
    dtype: DType
    gpu: int | None
    span: int  # The bytes from the first element to the end of the last.
    itemsize: int
    is_conjugated: bool


def numpy_dtype(dtype: Any) -> DType:
    if dtype not in _FROM_TORCH:
        raise TypeError(f"matmill cannot multiply {dtype}: use one of {', '.join(DEVICE_DTYPES)}")
    return _FROM_TORCH[dtype]


@functools.cache
def gpu_of(device: Any) -> int | None:
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"matmill cannot reach a tensor on {device}: move it with cpu()")
    return int(device.index) if device.type == "cuda" else None


def layout_of(tensor: Any) -> TensorLayout:
    return _layout(tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.is_conj())


@functools.lru_cache(16384)
def _layout(shape: Shape, steps: Shape, theirs: Any, device: Any, is_conj: bool) -> TensorLayout:
    dtype = numpy_dtype(theirs)
    size = dtype.itemsize
    strides = tuple(map(size.__mul__, steps))
    return TensorLayout(
        tuple(shape), strides, dtype, gpu_of(device), span(shape, steps) * size, size, is_conj
    )


@functools.lru_cache(8192)
def seen_with(shape: Shape) -> list[tuple[Callable[[Any], bool], TensorLayout]]:
    """Layouts of this shape, newest first, each after a guard that passes tensors like it."""
    return []


def learn_layout(
    tensor: Any, alike: list[tuple[Callable[[Any], bool], TensorLayout]]
) -> TensorLayout | None:
    """Adds it to those that were `seen_with` its shape. None unless the tensor is plain."""
    if not (tensor.is_cuda or tensor.is_cpu) or tensor.dtype not in _FROM_TORCH:
        return None
    if tensor.layout is not torch.strided or tensor.is_neg():
        return None
    # Zero tensors and wrappers have no memory. A guard tells them from a tensor that has.
    if (
        torch_private.is_in_torch_func()
        or has_names(tensor)
        or not tensor.untyped_storage().data_ptr()
    ):
        return None
    layout = layout_of(tensor)
    guard = torch_private.TensorGuards(tensor, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    alike.insert(0, (guard.check, layout))
    del alike[_MOST_ALIKE:]
    return layout
