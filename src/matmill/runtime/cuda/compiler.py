"""Kernels to machine code, by NVRTC. It needs no driver and no GPU."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cuda import bindings
from cuda.bindings import nvrtc
from cuda.pathfinder import load_nvidia_dynamic_lib

from matmill.errors import DeviceError
from matmill.runtime.cache import cached, is_cached
from matmill.runtime.cpu import in_parallel, this_cpu
from matmill.runtime.cuda import COMPILING_AHEAD
from matmill.runtime.cuda.installation import check_driver, check_nvrtc, how_to_install
from matmill.runtime.program import Kernel
from matmill.runtime.source import translation_unit

_INTRINSICS = Path(__file__).with_name("intrinsics.cuh")
_OPTIONS = (
    "--std=c++17",
    "--device-int128",
    "--device-as-default-execution-space",
    "--ptxas-options=-v",
)


@functools.cache
def version() -> str:
    """Of the NVRTC in this process. One that PyTorch has loaded comes before any other."""
    try:
        major, minor = _check(nvrtc.nvrtcVersion())
    except (RuntimeError, OSError) as error:
        raise DeviceError(
            f"NVRTC, the kernel compiler, did not load ({str(error).splitlines()[0]}): "
            f"{how_to_install()}"
        ) from None
    return f"{major}.{minor}"


def location() -> str:
    return str(load_nvidia_dynamic_lib("nvrtc").abs_path)


def knows(capability: tuple[int, int]) -> bool:
    (known,) = _check(nvrtc.nvrtcGetSupportedArchs())
    return 10 * capability[0] + capability[1] in known


def check_fits(driver: str, capability: tuple[int, int]) -> None:
    """Refuses, with the remedy, a compiler that cannot serve this driver and card."""
    check_driver(driver, version(), bindings.__version__)
    check_nvrtc(driver, version(), location(), knows(capability))


def cubins(kernels: Sequence[Kernel], architecture: str, likely: Iterable[Kernel]) -> list[bytes]:
    """Side by side. If any must be compiled, spare cores start on `likely` ones meanwhile.

    Python waits for those when it exits, so none is queued: each has a core, or is left out.
    """
    if not all(is_cached(recipe(x, architecture)) for x in kernels):
        wanted = (x for x in likely if x not in kernels)
        with contextlib.suppress(RuntimeError):  # Python is exiting, and starts no more threads.
            threading.Thread(None, _compile_ahead, COMPILING_AHEAD, (wanted, architecture)).start()
    return in_parallel(lambda kernel: cubin(kernel, architecture), kernels)


def _compile_ahead(kernels: Iterable[Kernel], architecture: str) -> None:
    def compile_one(kernel: Kernel) -> None:
        with contextlib.suppress(DeviceError):  # The call that needs it will report it.
            cubin(kernel, architecture)
        _spare_cores().release()

    seen = set()  # Looking for one holds the GIL, which the caller's next products need.
    for kernel in kernels:
        if kernel in seen:
            continue
        seen.add(kernel)
        if _turn(kernel).locked() or is_cached(recipe(kernel, architecture)):
            continue
        if not _spare_cores().acquire(blocking=False):
            return
        with contextlib.suppress(RuntimeError):
            threading.Thread(None, compile_one, COMPILING_AHEAD, (kernel,)).start()


@functools.cache
def _spare_cores() -> threading.Semaphore:
    return threading.Semaphore(max(0, this_cpu().threads // 2 - 1))


@functools.lru_cache(256)
def _turn(kernel: Kernel) -> threading.Lock:
    """Whoever wants a kernel that is being compiled waits, and then finds it in the cache."""
    return threading.Lock()


def cubin(kernel: Kernel, architecture: str) -> bytes:
    def build() -> bytes:
        binary = compile_kernel(kernel, architecture)[0]
        return _linker().link(binary, architecture) if kernel.is_parent else binary

    with _turn(kernel):
        return cached(recipe(kernel, architecture), build)


def recipe(kernel: Kernel, architecture: str) -> tuple[str, ...]:
    """All that its binary depends on."""
    linking = _linker().recipe() if kernel.is_parent else ()
    source = translation_unit(kernel, _INTRINSICS)
    return (source, "nvrtc", version(), architecture, *_OPTIONS, *linking)


def _linker() -> Any:
    return importlib.import_module("matmill.runtime.cuda.linker")


def compile_kernel(kernel: Kernel, architecture: str) -> tuple[bytes, str]:
    """The binary, and the compiler's report of registers and spills."""
    source = translation_unit(kernel, _INTRINSICS)
    built = _compile_ours(source, kernel.source.name, architecture, kernel.is_parent)
    return built.cubin, built.log


def compile_to_ptx(source: str, name: str, architecture: str, *, is_relocatable: bool) -> str:
    """Optimised as for a GPU, with each instruction's line."""
    virtual = architecture.replace("sm", "compute")
    return _compile_ours(source, name, virtual, is_relocatable, "--generate-line-info").ptx


def _compile_ours(
    source: str, name: str, architecture: str, is_relocatable: bool, *more: str
) -> Compiled:
    options = [*_OPTIONS, f"--gpu-architecture={architecture}", *more]
    built = compile_source(
        source, name, options + ["--relocatable-device-code=true"] * is_relocatable
    )
    if not built.ptx:
        raise DeviceError(
            f"NVRTC {version()} could not compile {name} for {architecture}; "
            f"please report it:\n{built.log}"
        )
    return built


class Compiled(NamedTuple):
    """If the source has errors, there is only the log."""

    log: str
    ptx: str = ""
    cubin: bytes = b""


def compile_source(
    source: str,
    name: str,
    options: Sequence[str],
    headers: Mapping[str, str] | None = None,
    instances: Sequence[str] = (),
) -> Compiled:
    """`headers` are found by name before any file. `instances` are of template kernels."""
    names, texts = (
        [os.fsencode(x) for x in part] for part in (headers or {}, (headers or {}).values())
    )
    made = nvrtc.nvrtcCreateProgram(
        os.fsencode(source), os.fsencode(name), len(names), texts, names
    )
    (program,) = _check(made)
    try:
        for instance in instances:
            _check(nvrtc.nvrtcAddNameExpression(program, instance.encode()))
        (status,) = nvrtc.nvrtcCompileProgram(
            program, len(options), list(map(os.fsencode, options))
        )
        log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        report = log.rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            return Compiled(report)
        ptx = os.fsdecode(_fetch(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX).rstrip(b"\0"))
        return Compiled(report, ptx, _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN))
    finally:
        _check(nvrtc.nvrtcDestroyProgram(program))


def _fetch(program: Any, size_of: Any, read: Any) -> bytes:
    content = bytearray(*_check(size_of(program)))
    if content:
        _check(read(program, content))
    return bytes(content)


def _check(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise DeviceError(f"NVRTC failed with {result[0].name}")
    return result[1:]
