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
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from matmill.checker.building.source import Source
from matmill.checker.report import CompileError, ObstacleError
from matmill.checker.settings import Settings
from matmill.runtime.cuda import compiler

ARCHITECTURE = "sm_90a"
PRELUDE = Path(__file__).with_name("prelude.cuh")
HOST_OPTIONS = ("-O1", "-fno-inline", "-fno-omit-frame-pointer", "-fsanitize=address", "-fno-pie")

_INSTALL = "in matmill's source folder, run pip install -e '.[check]'"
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
    if found := next(
        (x for x in folders if (x / "bin").is_dir() and (x / "include" / "crt").is_dir()), None
    ):
        return found
    raise ObstacleError(f"checking needs CUDA's headers: {_INSTALL}")


def can_build_host_code() -> bool:
    return (
        os.name == "posix" and bool(shutil.which("g++")) and (toolkit() / "bin" / "nvcc").exists()
    )


def _options(source: Source, settings: Settings) -> list[str]:
    folders = map(os.path.abspath, [*settings.includes, os.path.dirname(source.path)])
    # The packages may be of different minor releases, where PyTorch pins some of them.
    defines = [*settings.defines, "CCCL_DISABLE_CTK_COMPATIBILITY_CHECK"]
    return [*(f"-D{x}" for x in defines), *(f"-I{x}" for x in folders)]


def with_nvrtc(source: Source, settings: Settings, architecture: str | None = None) -> DeviceCode:
    """With an `architecture`, it is optimised for that. The host's headers are taken as empty."""
    headers = dict.fromkeys(_HOST_HEADERS.split(), "") | {PRELUDE.name: PRELUDE.read_text("utf-8")}
    headers["cublas_v2.h"] = "#include <cuda_fp16.h>\n#include <cuda_bf16.h>\n" * (
        "half" in source.text
    )
    for name in _FROM_LIBCUDACXX:
        headers[name] = (
            f"#include <cuda/std/{name}>\nnamespace std {{ using namespace cuda::std; }}"
        )
    folders = toolkit() / "include", toolkit() / "include" / "cccl"
    options = [
        f"--gpu-architecture={architecture or ARCHITECTURE}",
        *["--device-debug"] * (not architecture),
        *("--std=c++20", "--device-as-default-execution-space", "--device-int128", "-w"),
        f"--pre-include={PRELUDE.name}",
        *_options(source, settings),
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
        remedy = _INSTALL if shutil.which("g++") else "install g++"
        raise ObstacleError(
            f"host code needs nvcc and g++, on Linux: {remedy}, or check a kernel alone with "
            "--kernel"
        )
    # nvcc hands its arguments to a shell, so the user's names and macros go by links and files.
    if re.search(r'[$`"\\]', str(folder)):
        raise ObstacleError(f"nvcc cannot work in {folder}: set TMPDIR to a plainer folder")
    folder.mkdir()
    unit, macros, links = folder / "unit.cu", folder / "macros.h", dict[str, str]()
    defines = (x[2:].partition("=") for x in _options(source, settings) if x[:2] == "-D")
    # The empty line ends a value that ends in a backslash.
    lines = (f"#define {name} {x if given else 1}\n\n" for name, given, x in defines)
    macros.write_bytes(os.fsencode("".join(lines)))
    for index, option in enumerate(x for x in _options(source, settings) if x[:2] == "-I"):
        (link := folder / f"include{index}").symlink_to(option[2:])
        links[str(link)] = option[2:]
    text = f'#line 1 "{_escaped(source.path)}"\n{source.text}\n'
    if epilogue:
        text = f'#define main users_main\n{text}#undef main\n#line 1 "{PRELUDE}"\n{epilogue}\n'
    unit.write_bytes(os.fsencode(text))
    target = architecture or ARCHITECTURE
    run_compiler(
        [
            str(toolkit() / "bin" / "nvcc"),
            "-c",
            str(unit),
            "-o",
            str(folder / "unit.o"),
            "-g",
            "-w",
        ],
        [
            "-gencode",
            f"arch={target.replace('sm', 'compute')},code={target}",
            *["-G"] * (not architecture),
        ],
        [
            "--keep",
            "--keep-dir",
            str(folder),
            "--pre-include",
            str(macros),
            *(f"-I{x}" for x in links),
        ],
        ["--expt-relaxed-constexpr", "--extended-lambda", "-allow-unsupported-compiler"],
        ["-std=c++20"]
        if re.search(r"\b(concept|requires|consteval)\b|<(span|bit)>", source.text)
        else [],
        ["-Xcompiler", ",".join(HOST_OPTIONS)],
        renamed={str(unit): source.path, **links},
    )
    (ptx,), (cubin,) = folder.glob("*.ptx"), folder.glob("*.cubin")
    text = os.fsdecode(ptx.read_bytes())
    for ours, theirs in links.items():
        text = text.replace(f'"{ours}/', f'"{_escaped(theirs)}/')
    return DeviceCode(text, cubin.read_bytes()), folder / "unit.o"


def _escaped(path: str) -> str:
    """For a string in C or PTX."""
    return re.sub(r'[\\"\n\r]', lambda found: f"\\{ord(found[0]):03o}", path)


def run_compiler(*arguments: Sequence[str], renamed: Mapping[str, str] | None = None) -> None:
    """`renamed` gives the user's names for paths of ours, for its message."""
    command = [word for part in arguments for word in part]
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
    ours = (str(toolkit()), str(Path(__file__).parents[1]), "/usr/include", "/usr/lib")
    return os.path.isfile(file) and not os.path.realpath(file).startswith(
        tuple(map(os.path.realpath, ours))
    )
