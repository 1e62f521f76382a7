"""Every CUDA status passes through here."""

from __future__ import annotations

from typing import Any

from cuda.bindings import driver

from matmill.errors import DeviceError

_STATUS = driver.CUresult
_REMEDIES = {
    _STATUS.CUDA_ERROR_NO_DEVICE: "check nvidia-smi and CUDA_VISIBLE_DEVICES, or use device='cpu'",
    _STATUS.CUDA_ERROR_NOT_INITIALIZED: "after a fork, start workers with 'spawn' instead",
    _STATUS.CUDA_ERROR_INVALID_IMAGE: "the driver is too old for this NVRTC, so update it",
    _STATUS.CUDA_ERROR_NOT_SUPPORTED: "on a virtual GPU, use device arrays or device='cpu'",
    _STATUS.CUDA_ERROR_ILLEGAL_ADDRESS: "a kernel faulted, and this process must be restarted",
}


def check(result: tuple[Any, ...], doing: str) -> Any:
    """The value that a driver call returned after its status."""
    status = _STATUS(result[0])
    if status == _STATUS.CUDA_SUCCESS:
        return result[1] if len(result) > 1 else None
    if status == _STATUS.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError(f"the GPU ran out of memory while {doing}: free some, and call again")
    text = (driver.cuGetErrorString(status)[1] or b"unknown error").decode()
    remedy = f": {_REMEDIES[status]}" if status in _REMEDIES else ""
    raise DeviceError(f"CUDA failed while {doing} ({status.name}, {text}){remedy}")


def driver_version() -> str:
    """The newest CUDA that the driver supports."""
    version = check(driver.cuDriverGetVersion(), "asking its version")
    return f"{version // 1000}.{version % 1000 // 10}"
