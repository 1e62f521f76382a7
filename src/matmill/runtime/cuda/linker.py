"""Joins a kernel that launches others to CUDA's device runtime, by nvJitLink. It needs no GPU."""

from __future__ import annotations

import functools
import hashlib
from pathlib import Path

from cuda.bindings import nvjitlink
from cuda.pathfinder import StaticLibNotFoundError, find_static_lib

from matmill.errors import DeviceError
from matmill.runtime.cuda.installation import how_to_install


@functools.cache
def _version() -> str:
    try:
        major, minor = nvjitlink.version()
    except (RuntimeError, OSError, nvjitlink.nvJitLinkError) as error:
        raise DeviceError(
            f"launching from the device needs nvJitLink ({str(error).splitlines()[0]}): "
            f"{how_to_install()}"
        ) from None
    return f"{major}.{minor}"


@functools.cache
def _device_runtime() -> Path:
    try:
        return Path(find_static_lib("cudadevrt"))
    except StaticLibNotFoundError:
        raise DeviceError(
            "launching from the device needs libcudadevrt, which pip's packages have only from "
            f"CUDA 12.9: set CUDA_HOME to a CUDA {_version()} toolkit, or use another strategy"
        ) from None


def recipe() -> tuple[str, ...]:
    """What a linked kernel depends on, beyond its own code."""
    return _version(), hashlib.sha256(_device_runtime().read_bytes()).hexdigest()


def link(relocatable: bytes, architecture: str) -> bytes:
    handle = None
    try:
        handle = nvjitlink.create(1, [f"-arch={architecture}"])
        nvjitlink.add_data(handle, nvjitlink.InputType.CUBIN, relocatable, len(relocatable), "own")
        nvjitlink.add_file(handle, nvjitlink.InputType.LIBRARY, str(_device_runtime()))
        nvjitlink.complete(handle)
        binary = bytearray(nvjitlink.get_linked_cubin_size(handle))
        nvjitlink.get_linked_cubin(handle, binary)
        return bytes(binary)
    except nvjitlink.nvJitLinkError as error:
        raise DeviceError(
            f"nvJitLink {_version()} could not link for {architecture} ({error}): it must be at "
            f"least as new as NVRTC and as {_device_runtime()}. Use another strategy, or see "
            "'Launching from the device' in docs/installing.md"
        ) from None
    finally:
        if handle is not None:
            nvjitlink.destroy(handle)
