"""CuPy arrays whose elements do not lie on multiples of their size.

CuPy's own kernels fault on those, and the GPU is then lost to the process. So they go as bytes.
"""

from __future__ import annotations

import math
import sys
from typing import Any


def is_misaligned(x: Any) -> bool:
    if not ((cupy := sys.modules.get("cupy")) and isinstance(x, cupy.ndarray)):
        return False
    return bool(x.size and math.gcd(x.data.ptr, *x.strides) % x.itemsize)


def realigned(x: Any) -> Any:
    """Any array itself, or a copy of a misaligned one."""
    if not is_misaligned(x):
        return x
    with x.device:
        return copy_bytes(x, sys.modules["cupy"].empty(x.shape, x.dtype))


def copy_bytes(source: Any, target: Any) -> Any:
    with target.device:
        _bytes_of(target)[...] = _bytes_of(source)
    return target


def _bytes_of(x: Any) -> Any:
    return sys.modules["cupy"].ndarray((*x.shape, x.itemsize), "uint8", x.data, (*x.strides, 1))
