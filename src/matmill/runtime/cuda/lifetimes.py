"""Keeps arrays alive while a stream that their allocator does not know of still uses them."""

from __future__ import annotations

import functools
import queue
import threading
import warnings
from contextlib import AbstractContextManager
from typing import Any

from cuda.bindings import driver

from matmill.errors import DeviceError
from matmill.runtime.cuda.status import check

_held: queue.SimpleQueue[tuple[object, Any, AbstractContextManager[None]]] = queue.SimpleQueue()


def keep_until_done(arrays: object, event: Any, on_its_gpu: AbstractContextManager[None]) -> None:
    _start_releaser()
    _held.put((arrays, event, on_its_gpu))


@functools.cache
def _start_releaser() -> None:
    threading.Thread(target=_release_forever, name="matmill-lifetimes", daemon=True).start()


def _release_forever() -> None:
    # Otherwise a wait here would spoil a graph that another thread is capturing.
    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    check(driver.cuThreadExchangeStreamCaptureMode(relaxed), "starting a thread")
    while True:
        arrays, event, on_its_gpu = _held.get()
        try:
            with on_its_gpu:
                check(driver.cuEventSynchronize(event), "waiting for a product")
                check(driver.cuEventDestroy(event), "waiting for a product")
        except DeviceError as error:
            warnings.warn(str(error), RuntimeWarning, stacklevel=1)
        del arrays
