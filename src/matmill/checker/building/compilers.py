"""Compiles the user's code for debugging, since optimisation erases some faults.

NVRTC takes a bare kernel. Host code needs nvcc, and the system's C++ compiler behind it.
"""

from __future__ import annotations

import functools
import importlib.util
import multiprocessing
import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from matmill.checker.building.source import Source
from matmill.checker.report import CompileError, ObstacleError
from matmill.checker.settings import Settings
from matmill.runtime.cuda import compiler
from matmill.runtime.emulator import INSTALL

ARCHITECTURE = "sm_90a"
PRELUDE = Path(__file__).with_name("prelude.cuh")
HOST_OPTIONS = ("-O1", "-fno-inline", "-fno-omit-frame-pointer", "-fsanitize=address", "-fno-pie")

_FROM_LIBCUDACXX = ("type_traits", "limits", "utility", "array", "tuple", "complex")
_HOST_HEADERS = (
    "algorithm assert.h cassert cfloat chrono climits cmath cstddef cstdint cstdio cstdlib cstring "
    "ctime cublas_v2.h cuda.h cuda_profiler_api.h cuda_runtime.h cuda_runtime_api.h "
    "device_launch_parameters.h float.h fstream iomanip iostream limits.h math.h memory random "
    "stdbool.h stddef.h stdexcept stdint.h stdio.h stdlib.h string string.h sys/time.h time.h "
    "unistd.h vector"
)
_LONGEST_MESSAGE = 6000


class DeviceCode(NamedTuple):
    ptx: str
    cubin: bytes


@functools.cache
def toolkit() -> Path:
    """The one folder that NVIDIA's packages install into, or else the toolkit on the PATH."""
    spec = importlib.util.find_spec("nvidia")
    folders = [Path(x, "cu13") for x in (spec and spec.submodule_search_locations) or ()]
    folders += [Path(nvcc).resolve().parents[1]] if (nvcc := shutil.which("nvcc")) else []
    for x in folders:
        if (x / "bin").is_dir() and (x / "include" / "crt").is_dir():
            return x
    raise ObstacleError(f"checking needs CUDA's headers: {INSTALL}")


def can_build_host_code() -> bool:
    is_ready = os.name == "posix" and shutil.which("g++") is not None
    return is_ready and (toolkit() / "bin" / "nvcc").exists()


def _folders(source: Source, settings: Settings) -> list[str]:
    return [os.path.abspath(x) for x in (*settings.includes, os.path.dirname(source.path))]


def _defines(settings: Settings) -> list[str]:
    # The packages may be of different minor releases, where PyTorch pins some of them.
    return [*settings.defines, "CCCL_DISABLE_CTK_COMPATIBILITY_CHECK"]


def with_nvrtc(source: Source, settings: Settings, architecture: str | None = None) -> DeviceCode:
    """With an `architecture`, it is optimised for that. The host's headers are taken as empty."""
    headers = dict.fromkeys(_HOST_HEADERS.split(), "") | {PRELUDE.name: PRELUDE.read_text("utf-8")}
    if "half" in source.text:  # The real header brings these, which are slow to compile.
        headers["cublas_v2.h"] = "#include <cuda_fp16.h>\n#include <cuda_bf16.h>\n"
    for x in _FROM_LIBCUDACXX:
        headers[x] = f"#include <cuda/std/{x}>\nnamespace std {{ using namespace cuda::std; }}"
    folders = *_folders(source, settings), toolkit() / "include", toolkit() / "include" / "cccl"
    options = [
        f"--gpu-architecture={architecture or ARCHITECTURE}",
        *["--device-debug"] * (not architecture),
        *("--std=c++20", "--device-as-default-execution-space", "--device-int128", "-w"),
        f"--pre-include={PRELUDE.name}",
        *(f"-D{x}" for x in _defines(settings)),
        *(f"-I{x}" for x in folders),
    ]
    instances = [settings.kernel] if settings.kernel and "<" in settings.kernel else []
    built = compiler.compile_source(source.for_device(), source.path, options, headers, instances)
    if not built.ptx:
        raise CompileError(built.log.strip()[:_LONGEST_MESSAGE])
    return DeviceCode(built.ptx, built.cubin)


def with_nvrtc_apart(source: Source, settings: Settings) -> DeviceCode:
    """In another process. Once NVRTC has compiled for debugging, all that it makes is slower."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(with_nvrtc, source, settings).result()


def with_nvcc(
    source: Source,
    settings: Settings,
    folder: Path,
    epilogue: str = "",
    architecture: str | None = None,
) -> tuple[DeviceCode, Path]:
    """With the host's object file. An `epilogue` follows the source, and has the only `main`."""
    if not can_build_host_code():
        remedy = INSTALL if shutil.which("g++") else "install g++"
        remedy += ", or check a kernel alone with --kernel"
        raise ObstacleError(f"host code needs nvcc and g++, on Linux: {remedy}")
    # nvcc hands its arguments to a shell, so the user's names and macros go by links and files.
    if re.search(r'[$`"\\]', str(folder)):
        raise ObstacleError(f"nvcc cannot work in {folder}: set TMPDIR to a plainer folder")
    folder.mkdir()
    unit, macros, host = folder / "unit.cu", folder / "macros.h", folder / "unit.o"
    defines = (x.partition("=") for x in _defines(settings))
    # The empty line ends a value that ends in a backslash.
    lines = (f"#define {name} {x if given else 1}\n\n" for name, given, x in defines)
    macros.write_bytes(os.fsencode("".join(lines)))
    links = {f"{folder}/include{i}": x for i, x in enumerate(_folders(source, settings))}
    for ours, theirs in links.items():
        os.symlink(theirs, ours)
    text = f'#line 1 "{_escaped(source.path)}"\n{source.text}\n'
    if epilogue:
        text = f'#define main users_main\n{text}#undef main\n#line 1 "{PRELUDE}"\n{epilogue}\n'
    unit.write_bytes(os.fsencode(text))
    target = architecture or ARCHITECTURE
    is_cpp20 = re.search(r"\b(concept|requires|consteval)\b|<(span|bit)>", source.text)
    run_compiler(
        *(toolkit() / "bin" / "nvcc", "-c", unit, "-o", host, "-g", "-w"),
        *("-gencode", f"arch={target.replace('sm', 'compute')},code={target}"),
        *["-G"] * (not architecture),
        *("--keep", "--keep-dir", folder, "--pre-include", macros, *(f"-I{x}" for x in links)),
        *("--expt-relaxed-constexpr", "--extended-lambda", "-allow-unsupported-compiler"),
        *["-std=c++20"] * bool(is_cpp20),
        *("-Xcompiler", ",".join(HOST_OPTIONS)),
        renamed={str(unit): source.path, **links},
    )
    (ptx,), (cubin,) = folder.glob("*.ptx"), folder.glob("*.cubin")
    text = os.fsdecode(ptx.read_bytes())
    for ours, theirs in links.items():
        text = text.replace(f'"{ours}/', f'"{_escaped(theirs)}/')
    return DeviceCode(text, cubin.read_bytes()), host


def _escaped(path: str) -> str:
    """For a string in C or PTX."""
    return re.sub(r'[\\"\n\r]', lambda found: f"\\{ord(found[0]):03o}", path)


def run_compiler(*words: object, renamed: Mapping[str, str] | None = None) -> None:
    """`renamed` gives the user's names for paths of ours, for its message."""
    command = list(map(str, words))
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        message = (done.stdout + done.stderr).strip()
        for ours, theirs in sorted((renamed or {}).items(), reverse=True):
            message = message.replace(ours, theirs)
        raise CompileError(message[:_LONGEST_MESSAGE])


def is_users(file: str) -> bool:
    """Whether a finding may point there."""
    ours = toolkit(), Path(__file__).parents[1], "/usr/include", "/usr/lib"
    is_ours = os.path.realpath(file).startswith(tuple(os.path.realpath(x) for x in ours))
    return os.path.isfile(file) and not is_ours
