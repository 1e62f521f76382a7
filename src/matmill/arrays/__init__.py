"""One small adapter for each array library. A library is imported only once its arrays appear."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from matmill.arrays import foreign
from matmill.arrays.base import Library, Signature, SignaturePair
from matmill.arrays.meaning import check_is_plain
from matmill.arrays.numpy_arrays import NUMPY
from matmill.dtypes import DEVICE_DTYPES, DType

#: The adapter of every array type seen so far.
LIBRARIES: dict[type, Library] = {np.ndarray: NUMPY}


class _Signers(dict[type, Callable[[Any], Signature | None]]):
    def __missing__(self, kind: type) -> Callable[[Any], Signature | None]:
        if kind not in LIBRARIES:
            return lambda array: None
        return self.setdefault(kind, LIBRARIES[kind].signature_if_plain)


#: `SIGNATURES[type(x)](x)` is the signature of a plain array of a known type, and else None.
SIGNATURES = _Signers()


class _PairSigners(dict[tuple[type, type], Callable[[Any, Any], SignaturePair]]):
    def __missing__(self, kinds: tuple[type, type]) -> Callable[[Any, Any], SignaturePair]:
        first, second = map(LIBRARIES.get, kinds)
        if first and first is second:
            return self.setdefault(kinds, first.pair_if_plain)
        return lambda a, b: (SIGNATURES[type(a)](a), SIGNATURES[type(b)](b), 0, 0)


#: `PAIR_SIGNATURES[type(a), type(b)](a, b)` is the same for two arrays.
PAIR_SIGNATURES = _PairSigners()


def signature_of(array: Any) -> Signature:
    """For one that is plain already."""
    return LIBRARIES[type(array)].signature(array)


def library_of(array: Any) -> Library | None:
    """None for a foreign array. Lists and other array-likes are NumPy's."""
    if library := LIBRARIES.get(type(array)):
        return library
    if (torch := sys.modules.get("torch")) and isinstance(array, torch.Tensor):
        from matmill.arrays.torch_arrays import TORCH
        from matmill.arrays.torch_checks import check_class

        check_class(array)
        library = LIBRARIES.setdefault(torch.Tensor, TORCH)
    elif (cupy := sys.modules.get("cupy")) and isinstance(array, cupy.ndarray):
        from matmill.arrays.cupy_arrays import CuPyLibrary

        check_is_plain(type(array), cupy.ndarray)
        library = LIBRARIES.setdefault(cupy.ndarray, CuPyLibrary())
    elif isinstance(array, np.ndarray | np.generic) or not foreign.is_foreign(array):
        return NUMPY
    else:
        check_is_plain(type(array), is_foreign=True)
        return None
    return LIBRARIES.setdefault(type(array), library)


def as_dtype(given: Any) -> DType | None:
    """A `dtype=` argument of NumPy's or PyTorch's."""
    if (torch := sys.modules.get("torch")) and isinstance(given, torch.dtype):
        import matmill.arrays.torch_layouts as layouts  # A `from` is slow, and einsum asks often.

        return layouts.numpy_dtype(given)
    if isinstance(given, str) and given in DEVICE_DTYPES:  # NumPy may not know bfloat16 yet.
        return DEVICE_DTYPES[given]
    return None if given is None else np.dtype(given)


def stream_handle(stream: Any) -> int:
    """A `stream=` argument as a CUstream."""
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if type(handle) is not int or handle < 0:
        raise TypeError(f"stream must be a CUDA stream or its integer handle, not {stream!r}")
    return handle
