"""Puts a table of addresses on the device, with no copy from the host that a graph would miss."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from matmill.problem import ceil_div
from matmill.runtime.program import Kernel, Launch, int64s

_CAPACITY = 3072  # Within CUDA's 32,764 bytes of parameters.
_THREADS = 256
_KERNEL = Kernel(Path(__file__).with_suffix(".cu"), (("CAPACITY", _CAPACITY),))


def table_launches(addresses: NDArray[np.int64]) -> Iterator[Launch]:
    """They write a flat array of addresses at the Call's scratch."""
    for first in range(0, len(addresses), _CAPACITY):
        part = addresses[first : first + _CAPACITY]
        structs = int64s(first, len(part)), part.tobytes().ljust(8 * _CAPACITY, b"\0")
        yield Launch(_KERNEL, ceil_div(len(part), _THREADS), _THREADS, structs)
