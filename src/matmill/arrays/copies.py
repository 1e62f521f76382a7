"""Copies and sums that multiply nothing, in each array's own library.

A product with ones would do both, but it turns -0.0 into 0.0, and Inf + 0j into Inf + NaN·j.
"""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from matmill.arrays import foreign
from matmill.arrays.misaligned import is_misaligned
from matmill.arrays.operations import (
    dtype_of,
    is_broadcast,
    is_dask,
    is_tensor,
    strides_of,
    transpose,
)
from matmill.dtypes import DType, is_device_dtype


def sum_or_copy(x: Any, axes: Sequence[int], dtype: DType, is_invariant: bool = False) -> Any:
    """A new array of floats: `x` as `dtype`, summed over `axes` in that order.

    Only a complex one may be summed if it `is_invariant`, or without `has_accurate_sum`.
    """
    if not axes:
        return _converted(x, dtype)
    x = x if dtype_of(x) == dtype else _converted(x, dtype)
    if has_accurate_sum(x) and not is_invariant:
        return x.sum(tuple(axes), dtype=x.dtype)  # Without the type, autocast would choose one.
    if is_tensor(x) and x.is_complex():  # PyTorch's `x + y` is `x + 1·y`.
        parts = (_pairwise_sum(part, axes) for part in (x.real, x.imag))
        return sys.modules["torch"].complex(*parts)
    return _pairwise_sum(x, axes)


def has_accurate_sum(x: Any) -> bool:
    """NumPy adds along an outer axis term by term, and only PyTorch adds halves in float32."""
    if is_tensor(x):
        return True
    is_numpy = isinstance(x, np.ndarray) or is_dask(x)
    return not is_numpy and hasattr(x, "sum") and x.dtype.itemsize > 2


@np.errstate(all="ignore")
def _pairwise_sum(x: Any, axes: Sequence[int]) -> Any:
    """Its order depends on nothing but the lengths of those axes."""
    if 0 in x.shape:
        return x.sum(tuple(axes)) if hasattr(x, "sum") else foreign.home(x)[0].sum(x, axis=(*axes,))
    x = transpose(x, (*axes, *(axis for axis in range(x.ndim) if axis not in axes)))
    for _ in axes:
        left_over = []
        while (length := x.shape[0]) > 1:
            left_over += [x[-1, ...]] if length % 2 else []
            x = x[: length - 1 : 2, ...] + x[1::2, ...]
        x = functools.reduce(operator.add, left_over, x[0, ...])
    return x


def _converted(x: Any, dtype: DType) -> Any:
    if is_tensor(x):
        if not is_device_dtype(dtype):
            raise TypeError(f"a tensor cannot hold {dtype}: pass NumPy arrays, or another dtype=")
        return x.to(getattr(sys.modules["torch"], dtype.name), copy=True)
    if is_dask(x):  # Its `astype` may return the array itself.
        return x.astype(dtype).copy()
    if hasattr(x, "__array_function__") or isinstance(x, np.generic):
        with np.errstate(all="ignore"):
            return x.astype(dtype)
    xp = foreign.home(x)[0]
    made = xp.astype(x, getattr(xp, dtype.name, dtype), copy=True)
    foreign.check_not_narrowed(dtype_of(made), dtype)
    return made


def can_assign(out: Any, x: Any) -> bool:
    """Whether `out[...] = x` does what a product would. Any other `out` needs its checks."""
    if is_tensor(x):
        is_alike = type(out) is sys.modules["torch"].Tensor and not (
            (x.requires_grad or out.requires_grad) and sys.modules["torch"].is_grad_enabled()
        )
    else:
        is_alike = type(out) is type(x) and not is_misaligned(out)
    if not is_alike or strides_of(out) is None:
        return False
    return out.device == x.device and not is_broadcast(out)
