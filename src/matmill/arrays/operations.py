"""The few operations beside the product that chains and einsum need, in each array's own library.

So its gradients, its tracing and its laziness carry through them.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from matmill.arrays import as_dtype, foreign, library_of, stream_handle
from matmill.arrays.meaning import check_integers_kept
from matmill.arrays.numpy_arrays import NUMPY, address_of
from matmill.dtypes import DType
from matmill.problem import Shape, repeats_elements

_PROTOCOLS = ("__dlpack__", "__array_namespace__", "__array_function__")
_INT = frozenset([int])

Result = TypeVar("Result")


def as_array(x: Any, *, is_checked: bool) -> Any:
    """Lists, and whatever else belongs to no other library, become NumPy's."""
    is_numpy = isinstance(x, (np.ndarray, np.generic))  # torch.compile cannot trace their union.
    if not is_numpy and (is_tensor(x) or any(hasattr(type(x), name) for name in _PROTOCOLS)):
        return x
    if is_checked:
        check_integers_kept(x)
    return NUMPY.plain(x)


def is_tensor(x: Any) -> bool:
    return "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor)


def is_dask(x: Any) -> bool:
    return hasattr(x, "__dask_graph__")


def dtype_of(array: Any) -> DType:
    if isinstance(dtype := array.dtype, np.dtype):
        return dtype
    try:
        return np.dtype(as_dtype(dtype))
    except TypeError:  # A library with type objects of its own.
        return foreign.view(array).spec.dtype


def shape_of(x: Any) -> Shape:
    """In plain numbers, except for those that a compiler holds as symbols."""
    if is_known(shape := tuple(x.shape)):
        return shape
    try:
        return tuple([int(n) if isinstance(n, int | float | np.number) else n for n in shape])
    except ValueError:
        raise ValueError(f"the shape {x.shape} is not known: call compute_chunk_sizes()") from None


def strides_of(x: Any) -> Shape | None:
    """In any unit. None where the library has no views, or does not show them."""
    strides = x.stride() if is_tensor(x) else getattr(x, "strides", None)
    return strides if isinstance(strides, tuple) and is_known(strides) else None


def is_broadcast(x: Any) -> bool:
    """Whether it is seen to hold an element in several places."""
    return repeats_elements(x.shape, strides_of(x) or ())


def is_known(sizes: Iterable[Any]) -> bool:
    """Whether none is a symbol. Those cannot be hashed, and comparing them would fix them."""
    return set(map(type, sizes)) <= _INT


def cached_if_known(function: Callable[..., Result]) -> Callable[..., Result]:
    """The result takes one more argument, first: all the sizes that the others hold."""
    cached = functools.lru_cache(1024)(function)
    return lambda sizes, *arguments: (cached if is_known(sizes) else function)(*arguments)


def transpose(a: Any, axes: Sequence[int] | None = None) -> Any:
    """`numpy.transpose`, for any library's array. opt_einsum needs it of a backend."""
    axes = tuple(reversed(range(a.ndim)) if axes is None else axes)
    if axes == tuple(range(a.ndim)):
        return a
    if method := getattr(a, "permute" if is_tensor(a) else "transpose", None):
        return method(axes)
    return foreign.home(a)[0].permute_dims(a, axes)


def reshape(x: Any, shape: Shape) -> Any:
    if x.shape == shape:
        return x
    if is_dask(x) and 0 in shape:  # It cannot work out an empty array's chunks.
        return np.zeros_like(x, shape=shape)
    return x.reshape(shape) if hasattr(x, "reshape") else foreign.home(x)[0].reshape(x, shape)


def diagonal(x: Any, first: int, second: int) -> Any:
    """It becomes the last axis."""
    if is_tensor(x):
        return x.diagonal(0, first, second)
    if hasattr(x, "__array_function__"):
        return np.diagonal(x, 0, first, second)
    others = [axis for axis in range(x.ndim) if axis not in (first, second)]
    return foreign.home(x)[0].linalg.diagonal(transpose(x, (*others, first, second)))


def ones(like: Any, shape: Shape) -> Any:
    """Of `like`'s library, type and device. They share their memory."""
    return _spread(like, 1, shape)


def identity(like: Any, shape: Shape) -> Any:
    """The same for identity matrices."""
    return _spread(like, shape[-1], shape)


def _spread(like: Any, side: int, shape: Shape) -> Any:
    corner: Any = (*(0,) * (2 - len(shape)), ...)
    if is_tensor(like):
        torch = sys.modules["torch"]  # It has no `eye` for wide unsigned types.
        eye = torch.eye(side, dtype=torch.bool, device=like.device).to(like.dtype)
        return eye[corner].expand(shape)
    if (cupy := sys.modules.get("cupy")) and isinstance(like, cupy.ndarray):
        with like.device:
            return cupy.broadcast_to(cupy.eye(side, dtype=bool).astype(like.dtype)[corner], shape)
    if hasattr(like, "__array_function__") or isinstance(like, np.generic):
        eye = np.eye(side, dtype=like.dtype)[corner]
        eye = eye if isinstance(like, np.generic) else np.asarray(eye, like=like)
        return np.broadcast_to(eye, shape)
    xp, device = foreign.home(like)
    if hasattr(device, "device_set"):  # A JAX sharding, which suits only `like`'s own shape.
        device = None
    return xp.broadcast_to(xp.eye(side, dtype=like.dtype, device=device)[corner], shape)


def takes_stream(array: Any) -> bool:
    """Whether `on_stream` orders all that its library does to it. NumPy's work is done at once."""
    return isinstance(array, np.ndarray | np.generic) or library_of(array) not in (None, NUMPY)


def on_stream(array: Any, stream: Any) -> contextlib.AbstractContextManager[Any]:
    library = None if stream is None else library_of(array)
    if library is None or (gpu := library.gpu(array)) is None:
        return contextlib.nullcontext()
    return library.on_stream(stream_handle(stream), gpu)


def are_transposes(a: Any, b: Any) -> bool:
    """Whether two of NumPy's or PyTorch's arrays are the same memory, one read transposed."""
    return (memory := _memory(a, True)) is not None and memory == _memory(b, False)


def _memory(x: Any, is_transposed: bool) -> tuple[Any, ...] | None:
    """Where a batch of matrices lies, and how it is read but for conjugation."""
    if isinstance(x, np.ndarray):
        start, strides, is_negated = address_of(x), x.strides, False
    elif is_tensor(x) and str(x.layout) == "torch.strided" and not x.is_nested:
        try:
            start, strides, is_negated = x.data_ptr(), x.stride(), x.is_neg()
        except RuntimeError:  # A transform's wrapper.
            return None
    else:
        return None
    axes = list(zip(x.shape, strides, strict=True))
    if is_transposed:
        axes[-2:] = reversed(axes[-2:])
    return (start, axes, is_tensor(x), x.dtype, is_negated) if start and x.ndim > 1 else None
