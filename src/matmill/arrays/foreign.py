"""Any other library's arrays, read through DLPack or the CUDA array interface."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from matmill.dtypes import DEVICE_DTYPES, DType
from matmill.problem import ArraySpec, alignment_of, dense_strides

_HOST_KINDS = (1, 3)  # kDLCPU, kDLCUDAHost
_CUDA_KINDS = (2, 13)  # kDLCUDA, kDLCUDAManaged
_TYPE_NAMES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_READ_ONLY_FLAG, _COPIED_FLAG = 1, 2
_MAJOR_VERSION = 1
_LEGACY_STREAM = 1  # Both protocols call the default stream 1.


@dataclass(frozen=True)
class View:
    """Memory that `owner` keeps alive."""

    pointer: int
    spec: ArraySpec
    owner: object
    writable: bool = True
    stream: int | None = None  # Where earlier work on it may still be queued.
    gpu: int | None = None  # Known once it is an operand there.

    def to_numpy(self) -> NDArray[Any]:
        """For host memory. Unlike `numpy.from_dlpack`, this knows bfloat16."""
        return np.asarray(self).view(self.spec.dtype)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "data": (self.pointer, not self.writable),
            "shape": self.spec.shape,
            "strides": self.spec.strides,
            "typestr": f"|V{self.spec.dtype.itemsize}",
        }


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def is_foreign(array: object) -> bool:
    """Whether it offers device memory, or host memory that NumPy should not simply take over."""
    if hasattr(array, "__dlpack__"):
        array_like = hasattr(array, "__array__") and not hasattr(array, "__array_namespace__")
        return is_on_gpu(array) or not array_like
    return hasattr(array, "__cuda_array_interface__")


def is_on_gpu(array: Any) -> bool:
    if not hasattr(array, "__dlpack__"):
        return True
    kind = array.__dlpack_device__()[0]
    if kind not in _HOST_KINDS + _CUDA_KINDS:
        raise ValueError(f"matmill cannot reach DLPack device type {kind}: copy it to the host")
    return kind in _CUDA_KINDS


def view(array: Any, stream: int | None = None, *, is_out: bool = False) -> View:
    """`stream` is where device memory will be used; None for host memory."""
    if hasattr(array, "__dlpack__"):
        return _from_dlpack(array, _LEGACY_STREAM if stream == 0 else stream, is_out)
    interface = array.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise TypeError("matmill would ignore this array's mask: fill the masked elements first")
    shape, dtype = tuple(interface["shape"]), np.dtype(interface["typestr"])
    strides = tuple(interface.get("strides") or dense_strides(shape, dtype.itemsize))
    pointer, read_only = interface["data"]
    spec = ArraySpec(shape, strides, dtype, alignment_of(pointer or 0))
    return View(pointer or 0, spec, array, not read_only, interface.get("stream"))


def _from_dlpack(array: Any, stream: int | None, is_out: bool) -> View:
    # The capsule is kept, not consumed: its own destructor then releases the memory.
    try:
        capsule = array.__dlpack__(stream=stream, max_version=(_MAJOR_VERSION, 0))
    except TypeError:  # A producer from before DLPack 1.0, which never exports a copy.
        capsule = array.__dlpack__(stream=stream)
    try:
        managed = _VersionedTensor.from_address(_capsule_pointer(capsule, b"dltensor_versioned"))
    except ValueError:
        tensor, writable = _Tensor.from_address(_capsule_pointer(capsule, b"dltensor")), True
    else:
        _check_export(managed, type(array).__name__, is_out)
        tensor, writable = managed.tensor, not managed.flags & _READ_ONLY_FLAG

    name = "bool" if tensor.code == 6 else f"{_TYPE_NAMES.get(tensor.code)}{tensor.bits}"
    if name not in DEVICE_DTYPES or tensor.lanes != 1:
        raise TypeError(
            f"matmill cannot multiply DLPack type {tensor.code} of {tensor.bits} bits: "
            f"use one of {', '.join(DEVICE_DTYPES)}"
        )
    dtype, shape = DEVICE_DTYPES[name], tuple(tensor.shape[: tensor.ndim])
    steps = tensor.strides[: tensor.ndim] if tensor.strides else dense_strides(shape)
    # CuPy divides negative byte strides as unsigned numbers; wrapping undoes that.
    strides = tuple(ctypes.c_int64(step * dtype.itemsize).value for step in steps)
    pointer = tensor.data + tensor.byte_offset
    spec = ArraySpec(shape, strides, dtype, alignment_of(pointer))
    return View(pointer, spec, (array, capsule), writable)


def _check_export(managed: _VersionedTensor, name: str, is_out: bool) -> None:
    if (major := managed.version[0]) != _MAJOR_VERSION:  # The rest may be laid out otherwise.
        raise TypeError(
            f"this {name} is exported as DLPack {major}, and matmill reads DLPack "
            f"{_MAJOR_VERSION}: convert it to a NumPy, CuPy or PyTorch array"
        )
    if is_out and managed.flags & _COPIED_FLAG:
        raise ValueError(
            f"this {name} is exported as a copy, so a result written to it would be lost: "
            "pass an out that DLPack can share"
        )


def home(*arrays: Any) -> tuple[Any, Any]:
    """The array API namespace and device that a result is made in: NumPy's as a last resort."""
    for array in sorted(arrays, key=lambda array: isinstance(array, np.ndarray)):
        if hasattr(array, "__array_namespace__"):
            return array.__array_namespace__(), getattr(array, "device", None)
    raise TypeError(
        f"matmill cannot make a new {type(arrays[0]).__name__}, which has no "
        "__array_namespace__: pass out="
    )


def check_not_narrowed(made: DType, wanted: DType) -> None:
    if made != wanted:
        raise TypeError(
            f"the result is {wanted}, and its library would narrow it to {made}: "
            "enable 64-bit types there (x64 in JAX), or pass a narrower dtype="
        )
