"""Copies between host arrays and a GPU, through pinned buffers that are made once and reused.

The link is many times faster than one core can fill or drain a buffer, let alone fault in a fresh
result's pages. So an array goes in pieces, on several threads, each with a buffer and a stream.
"""

from __future__ import annotations

import ctypes
import functools
import math
import queue
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from matmill.problem import VECTOR_BYTES, ceil_div
from matmill.runtime.cpu import share_out, this_cpu

if TYPE_CHECKING:
    from matmill.runtime.cuda.device import CudaDevice

_LANES = 16
_BUFFER_BYTES = 4 << 20

# On an H100's PCIe 5 link. Rates are in bytes a second: for one thread, and for all.
_THREAD_SECONDS = 1.6e-4  # Waking one more, and its turns at the interpreter's lock.
_UPLOAD_RATES = 7e9, 45e9
_DOWNLOAD_RATES = 3.3e9, 28e9  # Into fresh pages, whose faults cost more than the copy.

#: A host array, and the address of its dense, row-major copy on the GPU.
Pair: TypeAlias = tuple[NDArray[Any], int]


def _threads(size: int) -> int:
    """As many as makes waking them take as long as the copy, where their sum is least."""
    best = round(math.sqrt(size / _UPLOAD_RATES[0] / _THREAD_SECONDS))
    return max(1, min(_LANES, this_cpu().threads, best))


def _seconds(size: int, rates: tuple[float, float]) -> float:
    threads = _threads(size)
    return (threads - 1) * _THREAD_SECONDS + size / min(threads * rates[0], rates[1])


def upload_seconds(size: int) -> float:
    return _seconds(size, _UPLOAD_RATES)


def download_seconds(size: int) -> float:
    return _seconds(size, _DOWNLOAD_RATES)


class _Lane:
    """A pinned buffer and a stream, which one thread has at a time."""

    def __init__(self, device: CudaDevice) -> None:
        self._device = device
        self._address, self._stream = device.pin(_BUFFER_BYTES), device.new_stream()
        self._buffer = memoryview((ctypes.c_ubyte * _BUFFER_BYTES).from_address(self._address))

    def upload(self, piece: NDArray[Any], pointer: int) -> None:
        np.copyto(np.ndarray(piece.shape, piece.dtype, self._buffer), piece)
        self._device.transfer(pointer, self._address, piece.nbytes, self._stream)

    def download(self, piece: NDArray[Any], pointer: int) -> None:
        self._device.transfer(self._address, pointer, piece.nbytes, self._stream)
        np.copyto(piece, np.ndarray(piece.shape, piece.dtype, self._buffer))


class Link:
    """A copy is over when its method returns.

    Copies do not wait for any stream, and so overlap kernels: the caller keeps them apart.
    """

    def __init__(self, device: CudaDevice) -> None:
        self._device = device
        self._idle: queue.LifoQueue[_Lane | None] = queue.LifoQueue()
        for _ in range(_LANES):
            self._idle.put(None)  # A lane is made only once all the others are busy.

    def upload(self, pairs: Sequence[Pair]) -> None:
        self._move(_Lane.upload, pairs)

    def download(self, pairs: Sequence[Pair]) -> None:
        self._move(_Lane.download, pairs)

    def _move(
        self, move: Callable[[_Lane, NDArray[Any], int], None], pairs: Sequence[Pair]
    ) -> None:
        if not (size := sum(array.nbytes for array, _ in pairs)):
            return
        threads = _threads(size)
        most = min(_BUFFER_BYTES, max(VECTOR_BYTES, ceil_div(size, threads)))
        pieces = [piece for pair in pairs if pair[0].size for piece in _pieces(*pair, most)]

        def work(start: int, stop: int) -> None:
            lane = self._idle.get()
            try:
                with self._device.current():
                    lane = lane or _Lane(self._device)
                    for piece, address in pieces[start:stop]:
                        move(lane, piece, address)
            finally:
                self._idle.put(lane)

        share_out(work, len(pieces), threads)


def _pieces(array: NDArray[Any], pointer: int, most: int) -> Iterator[Pair]:
    """Parts of at most `most` bytes, each with its place in a dense copy at `pointer`."""
    if array.nbytes <= most:
        # NumPy copies its own types fastest, and without the interpreter's lock.
        yield array.view(f"u{array.itemsize}") if array.itemsize < 16 else array, pointer
        return
    line = array.nbytes // len(array)
    step = most // line
    for start in range(0, len(array), step or 1):
        part = array[start : start + step] if step else array[start]
        yield from _pieces(part, pointer + start * line, most)


link_to = functools.cache(Link)
