"""CuPy arrays whose elements do not lie on multiples of their size.

CuPy's own kernels fault on those, and the GPU is then lost to the process. So they go as bytes.
"""

from __future__ import annotations

import sys
from typing import Any

from matmill.arrays import library_of
from matmill.arrays.numpy_arrays import without_repeats


def is_misaligned(x: Any) -> bool:
    is_cupy = (cupy := sys.modules.get("cupy")) and isinstance(x, cupy.ndarray)
    library = library_of(x) if is_cupy and x.size else None
    return library is not None and not library.describe(x).is_aligned


def realigned(x: Any) -> Any:
    """Any array itself, or a copy of a misaligned one, in which broadcast axes stay broadcast."""
    if not is_misaligned(x):
        return x
    cupy, stored = sys.modules["cupy"], without_repeats(x)
    with x.device:
        return cupy.broadcast_to(copy_bytes(stored, cupy.empty(stored.shape, x.dtype)), x.shape)


def copy_bytes(source: Any, target: Any) -> Any:
    with target.device:
        _bytes_of(target)[...] = _bytes_of(source)
    return target


def _bytes_of(x: Any) -> Any:
    return sys.modules["cupy"].ndarray((*x.shape, x.itemsize), "uint8", x.data, (*x.strides, 1))
