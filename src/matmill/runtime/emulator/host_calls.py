"""What a kernel asks of the host: printf, assert, and launches from the device."""

from __future__ import annotations

import ctypes
import re
import struct
from typing import Any

from matmill.problem import round_up
from matmill.runtime.emulator import jit
from matmill.runtime.emulator.abi import SPECIAL_REGISTERS, Space
from matmill.runtime.emulator.translator import Translation
from matmill.runtime.emulator.translator.functions import UNSUPPORTED
from matmill.runtime.emulator.translator.layout import Static
from matmill.runtime.emulator.translator.ptx import UnsupportedError
from matmill.runtime.emulator.translator.writer import Site

_CONVERSION = re.compile(r"%([-+ #0]*\d{0,3}(?:\.\d{0,3})?)(hh?|ll?|z)?([diuoxXcspfFeEgG%])")
_MOST_PRINTED = 1 << 20  # As on a GPU.
_LONGEST_STRING = 4096
_MOST_CHILDREN, _PARAMETER_BYTES, _TOO_MANY_PENDING = 2048, 4096, 69  # As in CUDA.
_CHILD_PARAMETERS = Static(
    "a child's parameters", Space.GLOBAL, 1 << 60, _MOST_CHILDREN * _PARAMETER_BYTES
)


class KernelStopped(Exception):  # noqa: N818 (It may be no error of ours.)
    """The launch cannot go on. The message says why, after the name of a thread."""


class HostCalls:
    """For one launch."""

    def __init__(self, kernel: Translation) -> None:
        self.printed = ""
        self.children: list[tuple[str, Any, Any, int, bytes]] = []
        self.regions = [_CHILD_PARAMETERS] if kernel.children else []
        self._kernels, self._thread = kernel.children, 0
        self._errors: dict[int, int] = {}  # Each thread's last.
        self._prepared: dict[int, tuple[str, Any, Any, int]] = {}

    def serve(self, site: Site, thread: int) -> None:
        self._thread, words = thread, thread + 8 * len(SPECIAL_REGISTERS)
        arguments = [ctypes.string_at(words + 16 * index, 16) for index in range(4)]
        first, second, *_ = (int.from_bytes(x[:8], "little") for x in arguments)
        name, result = site.instruction, 0
        if name == "vprintf":
            if len(self.printed) < _MOST_PRINTED:
                self.printed += self._formatted(self._string(first), second)
        elif name == "__assertfail":
            raise KernelStopped(f"fails the assertion `{self._string(first)}`")
        elif name in ("trap", "brkpt"):
            raise KernelStopped("traps")
        elif name.endswith("GetParameterBufferV2"):
            blocks, threads, (shared, _, _) = (struct.unpack("3I4x", x) for x in arguments[1:])
            taken = len(self._prepared) + len(self.children)
            if taken < _MOST_CHILDREN:
                result = _CHILD_PARAMETERS.address + _PARAMETER_BYTES * taken
                self._prepared[result] = self._kernels[first], blocks, threads, shared
            else:
                self._errors[thread] = _TOO_MANY_PENDING
        elif name.endswith("LaunchDeviceV2"):
            self.children.append((*self._prepared.pop(first), self._read(first, _PARAMETER_BYTES)))
        elif name.endswith("GetLastError"):
            result = self._errors.pop(thread, 0)
        else:
            what = name if site.verb == UNSUPPORTED else f"the device function {name}"
            raise UnsupportedError(what, site.line)
        ctypes.c_uint64.from_address(words).value = result

    def _read(self, address: int, size: int) -> bytes:
        pointer = jit.call_runtime("peek", self._thread, address, size)
        return ctypes.string_at(pointer, size) if pointer else bytes(size)

    def _string(self, address: int) -> str:
        text = bytearray()
        while len(text) < _LONGEST_STRING and (byte := self._read(address + len(text), 1)[0]):
            text.append(byte)
        return text.decode(errors="replace")

    def _formatted(self, template: str, address: int) -> str:
        def converted(found: re.Match[str]) -> str:
            nonlocal address
            flags, length, letter = found.groups()
            if letter == "%":
                return letter
            code = "i" if letter in "dic" else "I"
            if letter in "sp" or length in ("l", "ll", "z"):
                code = "q" if code == "i" else "Q"
            layout = struct.Struct("d" if letter in "fFeEgG" else code)
            address = round_up(address, layout.size) + layout.size
            (value,) = layout.unpack(self._read(address - layout.size, layout.size))
            if letter == "p":
                return hex(value)
            if letter in "sc":
                value = self._string(value) if letter == "s" else value % 256
            return str(f"%{flags}{letter}" % value)

        return _CONVERSION.sub(converted, template)
