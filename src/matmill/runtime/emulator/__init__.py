"""The GPU's own kernel sources, run on the CPU: for checking and for learning, never for speed."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from matmill.errors import DeviceError
from matmill.runtime.cache import cached
from matmill.runtime.program import Gemm, Gpu, Kernel, Launch, Runner
from matmill.runtime.source import translation_unit

_INTRINSICS = Path(__file__).with_name("intrinsics.cuh")
_OPTIONS = ("-std=c++17", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing")
_ENTRY = """
extern "C" __attribute__((visibility("default")))
const char* emulate(unsigned blocks, unsigned blocks_y, unsigned threads, unsigned threads_y,
                    unsigned shared, void** values) {
  return emulator::launch<KERNEL>({blocks, blocks_y, 1}, {threads, threads_y, 1}, shared, values);
}
"""


def find_compiler() -> list[str]:
    """The command for the system's C++ compiler."""
    for command in [os.environ["CXX"]] if os.environ.get("CXX") else ["c++", "g++", "clang++"]:
        words = shlex.split(command)
        if words and shutil.which(words[0]):
            return words
    raise DeviceError(
        "the emulator needs a C++ compiler: install g++ or clang++, or set CXX to one"
    )


class Emulator:
    name = "emulator"
    # A small Ampere card, so that modest products already take several waves of blocks.
    gpu = Gpu("emulator", (8, 0), 4, 99 << 10, 1 << 20, 5e10, 1e9)

    def __init__(self) -> None:
        self._compiler = find_compiler()
        self._version = self._run_compiler("--version")
        self._functions: dict[Kernel, Any] = {}
        self._loading = threading.Lock()

    def read(self, pointer: int, size: int, stream: int) -> bytes:
        return ctypes.string_at(pointer, size)

    def is_capturing(self, stream: int) -> bool:
        return False

    def start_cublas(self) -> bool:
        return False

    def branch(self, stream: int) -> int:
        return stream

    def fork(self, stream: int, count: int) -> contextlib.AbstractContextManager[Sequence[int]]:
        return contextlib.nullcontext([stream] * count)  # Every launch has ended when it returns.

    def load(
        self, launches: Sequence[Launch], gemm: Gemm | None = None, likely: Iterable[Kernel] = ()
    ) -> Runner:
        steps = [(self._function(launch.kernel), launch) for launch in launches]

        def run(call: bytes, stream: int) -> None:
            for function, launch in steps:
                values = [call, *launch.structs]
                parameters = (ctypes.c_char_p * len(values))(*values)
                sizes = launch.blocks, launch.blocks_y, launch.threads, launch.threads_y
                if fault := function(*sizes, launch.shared_bytes, parameters):
                    raise DeviceError(f"in {launch.kernel.source.name}, {fault.decode()}")

        return run

    def _function(self, kernel: Kernel) -> Any:
        with self._loading:
            if kernel not in self._functions:
                source = translation_unit(kernel, _INTRINSICS) + _ENTRY
                recipe = (source, *self._compiler, self._version, platform.machine(), *_OPTIONS)
                binary = cached(recipe, lambda: self._compile(kernel, source))
                with tempfile.TemporaryDirectory() as folder:
                    path = Path(folder, f"{kernel.name}.so")
                    path.write_bytes(binary)
                    # PyDLL keeps the interpreter's lock, which guards the fibers' globals.
                    function = ctypes.PyDLL(str(path)).emulate
                function.restype = ctypes.c_char_p
                self._functions[kernel] = function
            return self._functions[kernel]

    def _compile(self, kernel: Kernel, source: str) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            text, binary = Path(folder, "kernel.cpp"), Path(folder, "kernel.so")
            text.write_text(source, encoding="utf-8")
            self._run_compiler(*_OPTIONS, f"-DKERNEL={kernel.name}", str(text), "-o", str(binary))
            return binary.read_bytes()

    def _run_compiler(self, *arguments: str) -> str:
        command = [*self._compiler, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise DeviceError(
                f"{self._compiler[0]} could not compile for the emulator; it needs GCC 11 or "
                f"Clang 9, or newer (set CXX):\n{done.stderr[:4000]}"
            )
        return done.stdout


@functools.cache
def open_emulator() -> Emulator:
    return Emulator()
