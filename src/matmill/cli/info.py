"""`matmill info`"""

from __future__ import annotations

import contextlib
import platform
from collections.abc import Iterator

import matmill
from matmill.cli.output import print_table
from matmill.errors import DeviceError, format_bytes
from matmill.runtime import cuda
from matmill.runtime.cache import cache_folder
from matmill.runtime.cpu import this_cpu

# By the start of a distribution's name: some end in their CUDA version, and two may be there.
_PACKAGES = (
    "numpy",
    "ml-dtypes",
    "numba",
    "cuda-bindings",
    "nvidia-cuda-nvrtc",
    "torch",
    "cupy",
    "jax",
)


def info() -> None:
    """Show devices, versions, the cache, and why a GPU is unusable."""
    rows = [
        ("matmill", matmill.__version__),
        ("python", platform.python_version()),
        ("cpu", f"{platform.machine()}, {this_cpu().threads} threads"),
        *_gpus(),
        ("emulator", _emulator()),
        ("strategies", " ".join(matmill.strategies.ALL)),
        ("cache", _cache()),
        *_versions(),
    ]
    print_table(("item", "value"), rows)


def _gpus() -> Iterator[tuple[str, str]]:
    try:
        cuda.require_packages()
        from matmill.runtime.cuda import compiler
        from matmill.runtime.cuda.device import gpu_count
        from matmill.runtime.cuda.status import driver_version

        yield "nvrtc", f"{compiler.version()} ({compiler.location()})"
        count = gpu_count()
        yield "driver", f"CUDA {driver_version()}"
    except DeviceError as error:
        yield "cuda", f"not usable: {error}"
        return
    for index in range(count):
        try:
            gpu = cuda.open_gpu(index).gpu
            about = f"{gpu.model}, {gpu.architecture}, {gpu.multiprocessors} multiprocessors"
        except (DeviceError, MemoryError) as error:
            about = f"not usable: {error}"
        yield f"cuda:{index}", about


def _emulator() -> str:
    from matmill.runtime.emulator import require_nvrtc

    try:
        return f"runs the PTX of NVRTC {require_nvrtc()}"
    except DeviceError as error:
        return f"not usable: {error}"


def _cache() -> str:
    sizes = []
    with contextlib.suppress(OSError):  # It is disposable, and others may be writing to it.
        sizes = [path.stat().st_size for path in cache_folder().rglob("*") if path.is_file()]
    return f"{cache_folder()} ({len(sizes)} files, {format_bytes(sum(sizes))})"


def _versions() -> Iterator[tuple[str, str]]:
    """Read from what is installed, since importing these takes seconds."""
    from importlib.metadata import distributions

    found = {(each.name or "").lower().replace("_", "-"): each.version for each in distributions()}
    for package in _PACKAGES:
        names = (n for n in sorted(found) if n == package or n.startswith(f"{package}-cu"))
        yield from [(name, found[name]) for name in names] or [(package, "not installed")]
