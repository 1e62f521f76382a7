"""NumPy arrays, and whatever `numpy.asarray` takes. On the emulator they are the device arrays."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from matmill.arrays.base import Library, Signature
from matmill.arrays.meaning import check_is_plain, leaf_types
from matmill.problem import VECTOR_BYTES, ArraySpec, alignment_of

_HEADER_BYTES = object.__basicsize__
_word_at = ctypes.c_size_t.from_address
_memory_at: Callable[[int], Any] = (ctypes.c_char * (sys.maxsize // 2)).from_address


def address_of(array: NDArray[Any]) -> int:
    """NumPy's PyArray_DATA, which its ABI fixes. `array.ctypes.data` takes five times as long."""
    return _word_at(id(array) + _HEADER_BYTES).value


def borrowed(pointer: int, spec: ArraySpec) -> NDArray[Any]:
    """A view of host memory with no negative strides. It does not keep the memory alive."""
    return np.ndarray(spec.shape, spec.dtype, _memory_at(pointer), 0, spec.strides)


def without_repeats(array: NDArray[Any]) -> NDArray[Any]:
    """A view with each broadcast axis cut to one position."""
    return array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]


class NumPyLibrary(Library):
    def signature(self, array: Any) -> Signature:
        found = self.signature_if_plain(array)
        assert found
        return found

    def signature_if_plain(self, array: Any) -> Signature | None:
        flags, dtype = array.flags, array.dtype
        if not (flags.aligned and dtype.isnative):
            return None
        misalignment = address_of(array) % VECTOR_BYTES
        # With its number, since `long` and `longlong` are equal types with different scalars.
        shape, strides = array.shape, array.strides
        return self, None, flags.writeable, shape, strides, dtype, misalignment, dtype.num

    def spec(self, signature: Signature) -> ArraySpec:
        shape, strides, dtype, misalignment = signature[3:7]
        return ArraySpec(shape, strides, dtype, alignment_of(misalignment))

    def plain(self, array: Any) -> NDArray[Any]:
        if type(array) is np.ndarray and array.flags.aligned and array.dtype.isnative:
            return array
        if (dask := sys.modules.get("dask.array")) and isinstance(array, dask.Array):
            array = array.compute()
        for kind in set(leaf_types(array)) - {np.ndarray}:
            check_is_plain(kind)
        dense = np.asarray(array)
        if dense.flags.aligned and dense.dtype.isnative:
            return dense
        stored = without_repeats(dense) if dense.size else dense
        copy = stored.astype(dense.dtype.newbyteorder("="))
        if copy.shape != dense.shape:
            copy = np.broadcast_to(copy, dense.shape)
            copy.flags.writeable = True  # So that as `out`, it is refused for what it is.
        return copy

    def written(self, out: Any, target: Any) -> None:
        if target is not out and not np.may_share_memory(out, target):
            out[...] = target

    def gpu(self, array: Any) -> None:
        return None

    pointer = staticmethod(address_of)

    def allocator(self, spec: ArraySpec, gpu: int) -> Callable[[], Any]:
        return lambda: np.empty(spec.shape, spec.dtype)

    def current_stream(self, gpu: int) -> int:
        return 0

    def on_stream(self, stream: int, gpu: int) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def to_numpy(self, array: Any) -> NDArray[Any]:
        return self.plain(array)

    def from_numpy(self, array: NDArray[Any]) -> Any:
        return array if array.ndim else array[()]


NUMPY = NumPyLibrary()
