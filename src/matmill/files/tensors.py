"""The .safetensors format, through its own library."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from matmill.dtypes import DEVICE_DTYPES, DType
from matmill.files import limits, names

_TYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
}


def names_in(path: str) -> list[str]:
    with _opened(path) as archive:
        return list(archive.keys())


def read(path: str, name: str | None) -> NDArray[Any]:
    with _opened(path) as archive:
        return _array(archive, names.to_read(name, archive.keys()))


def check_savable(dtype: DType | None, name: str, old: str | None) -> None:
    if dtype is not None and dtype.name not in _TYPES.values():
        raise ValueError(f"safetensors cannot hold {dtype}: make the output a .npy file")
    if name == "__metadata__":
        raise ValueError(f"safetensors keeps the name {name!r} for itself: choose another")
    if old:
        with _opened(old) as archive:
            for other in set(archive.keys()) - {name}:
                _dtype(archive, other)


def write(file: IO[bytes], array: NDArray[Any], name: str, old: str | None) -> None:
    """With the metadata and every other array of the archive `old`."""
    # The library ignores strides, and would write a transposed array scrambled.
    arrays, metadata = {name: np.asarray(array, order="C")}, None
    if old:
        with _opened(old) as archive:
            arrays |= {other: _array(archive, other) for other in set(archive.keys()) - {name}}
            metadata = archive.metadata()
    file.write(safetensors.numpy.save(arrays, metadata))


def _dtype(archive: Any, name: str) -> DType:
    stored = archive.get_slice(name).get_dtype()
    if stored not in _TYPES:
        raise ValueError(f"{name!r} is {stored}, a type that matmill does not have")
    # Looking up bfloat16 also teaches it to NumPy, which the library needs.
    return DEVICE_DTYPES[_TYPES[stored]]


def _array(archive: Any, name: str) -> NDArray[Any]:
    dtype, shape = _dtype(archive, name), tuple(archive.get_slice(name).get_shape())
    limits.check_fits(math.prod(shape) * dtype.itemsize, f"{dtype} {shape}")
    return np.asarray(archive.get_tensor(name))


@contextmanager
def _opened(path: str) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, "numpy") as archive:
            yield archive
    except safetensors.SafetensorError as error:
        problem = str(error)[:200]
        raise ValueError(f"this is no .safetensors file, or is damaged ({problem})") from None
