"""CUDA GPUs. Importing this loads no CUDA package; opening a GPU does."""

from __future__ import annotations

import os
import threading
from typing import TYPE_CHECKING

from matmill.errors import DeviceError
from matmill.runtime.cuda.installation import how_to_install

if TYPE_CHECKING:
    from matmill.runtime.cuda.device import CudaDevice

COMPILING_AHEAD = "matmill compiles ahead"  # The name of the threads that do.

_opened: dict[int, CudaDevice] = {}
_opening = threading.Lock()
_forked_after_start = False


def finish_compiling_ahead() -> None:
    """For timing: while NVRTC works, any library's calls may take twice as long."""
    while ahead := [x for x in threading.enumerate() if x.name == COMPILING_AHEAD and x.is_alive()]:
        ahead[0].join()


def open_gpu(index: int) -> CudaDevice:
    if _forked_after_start:
        raise DeviceError(
            "CUDA cannot be used in a process forked after it started: start workers with "
            "multiprocessing's 'spawn' method, or pass device='cpu'"
        )
    if device := _opened.get(index):
        return device
    with _opening:
        if index not in _opened:
            require_packages()
            from matmill.runtime.cuda.device import CudaDevice

            _opened[index] = CudaDevice(index)
        return _opened[index]


def current_gpu() -> int:
    """The calling thread's, as `torch.cuda.set_device` or `cupy.cuda.Device.use` has set it."""
    require_packages()
    from matmill.runtime.cuda.device import gpu_of_context

    return gpu_of_context()


def is_started() -> bool:
    return bool(_opened)


def require_packages() -> None:
    try:
        from cuda.bindings import driver  # noqa: F401
        from cuda.pathfinder import find_static_lib  # noqa: F401
    except ImportError as error:
        raise DeviceError(
            f"the CUDA packages are not installed ({error}): {how_to_install()}"
        ) from None


def _after_fork() -> None:
    global _forked_after_start, _opening
    _forked_after_start = is_started()
    _opening = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
