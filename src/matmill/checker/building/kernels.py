"""The kernels of one compiled file."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from matmill.checker.building.compilers import DeviceCode, is_users
from matmill.checker.building.debug_info import DebugInfo
from matmill.errors import format_bytes
from matmill.runtime.emulator.executables import executable
from matmill.runtime.emulator.machine import Buffer, Executable
from matmill.runtime.emulator.translator import Translation
from matmill.runtime.emulator.translator.layout import module_variables
from matmill.runtime.emulator.translator.ptx import parse


class Build:
    """`optimised` compiles the same file for a real card."""

    def __init__(
        self, code: DeviceCode, optimised: Callable[[str], DeviceCode], memory_limit: int
    ) -> None:
        self.ptx, self.optimised = code.ptx, optimised
        self.module = parse(code.ptx)
        variables = module_variables(self.module)
        if (size := sum(x.size for x in variables.values())) > memory_limit:
            taken = format_bytes(size)
            raise MemoryError(f"its __device__ variables take {taken}: see --memory-limit")
        self.variables = {name: Buffer.of(x) for name, x in variables.items()}
        symbols = [name for name, x in self.module.functions.items() if x.is_kernel]
        self.debug_info = DebugInfo(code.cubin) if symbols else None
        self.kernels = {symbol: UserKernel(self, symbol) for symbol in symbols}


class UserKernel:
    def __init__(self, build: Build, symbol: str) -> None:
        assert build.debug_info
        self.build, self.symbol, self.debug_info = build, symbol, build.debug_info
        self.signature = build.debug_info.signature(symbol)
        self.name = self.signature.name
        self.line = build.module.functions[symbol].line
        self.most_dynamic_bytes: int | None = None  # If the program has asked for more than usual.
        self.is_launched = False  # By the host's code.

    @functools.cached_property
    def executable(self) -> Executable:
        build, frames = self.build, self.debug_info.frames()
        return executable(
            [build.ptx], lambda: build.module, self.symbol, functools.cache(is_users), frames
        )

    @property
    def translation(self) -> Translation:
        return self.executable.translation

    @property
    def most_threads(self) -> int:
        """By its __launch_bounds__, or 0 if it has none."""
        directives = self.translation.directives
        return math.prod(directives.get("maxntid") or directives.get("reqntid") or (0,))
