"""Finds a tensor's layout, quickly where one like it has been seen before.

Asking a tensor for its shape, strides, type, device and flags takes a microsecond, which is much
of a small product. torch.compile's guards compare them all in one call, and hold no tensor.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from matmill.arrays import torch_private
from matmill.arrays.torch_checks import has_names, span
from matmill.dtypes import DEVICE_DTYPES, DType
from matmill.problem import VECTOR_BYTES, ArraySpec, Shape

TORCH_DTYPES = {dtype: getattr(torch, name) for name, dtype in DEVICE_DTYPES.items()}
_FROM_TORCH = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
_MOST_ALIKE = 6

#: Guards, each with what is known of the tensors that it passes.
Seen: TypeAlias = list[tuple[Callable[..., bool], Any]]


@dataclass(eq=False, slots=True)
class TensorLayout:
    """All of a tensor but its address. It is hashed by its identity, which is quick."""

    spec: ArraySpec  # Where it is aligned.
    gpu: int | None
    span: int  # The bytes from the first element to the end of the last.
    itemsize: int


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
    shape = tuple(tensor.shape)
    return _layout(shape, tensor.stride(), tensor.dtype, tensor.device, tensor.is_conj())


@functools.lru_cache(16384)
def _layout(shape: Shape, steps: Shape, theirs: Any, device: Any, is_conj: bool) -> TensorLayout:
    dtype = numpy_dtype(theirs)
    size = dtype.itemsize
    spec = ArraySpec(shape, tuple([size * x for x in steps]), dtype, VECTOR_BYTES, is_conj)
    return TensorLayout(spec, gpu_of(device), span(shape, steps) * size, size)


@functools.lru_cache(16384)
def seen_with(*shapes: Shape) -> Seen:
    """For one tensor or two of these shapes, newest first."""
    return []


def remember(alike: Seen, known: Any, *tensors: Any) -> None:
    guard = torch_private.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    alike.insert(0, (guard.check, known))
    del alike[_MOST_ALIKE:]


def learn_layout(tensor: Any, alike: Seen) -> TensorLayout | None:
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
    remember(alike, layout := layout_of(tensor), tensor)
    return layout
