"""The state of one process's CUDA runtime, and the table of the calls that it serves."""

from __future__ import annotations

import inspect
import re
import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from matmill.checker.building.kernels import Build, UserKernel
from matmill.checker.launches import Launch
from matmill.checker.log import Log, finding
from matmill.checker.programs.memory import CallError, Memory
from matmill.checker.programs.process import Process, Request
from matmill.checker.report import ObstacleError
from matmill.runtime.emulator.machine import Buffer
from matmill.runtime.emulator.translator.ptx import Line

INVALID_VALUE, INVALID_CONFIGURATION = 1, 9

#: Marks a call's parameter that has only the lower half of its register.
Int32: TypeAlias = int

_Call = TypeVar("_Call", bound=Callable[..., int | None])
_CALLS: dict[str, Callable[..., int | None]] = {}  # By the function's name.
_SUFFIX = re.compile(r"(_v\d|_pt[sd][zs])+$")


class Runtime:
    """One process's. `launcher` runs a launch, and `on_read` is told of copies to the host."""

    def __init__(
        self, process: Process, builds: Sequence[Build], memory_limit: int, log: Log
    ) -> None:
        self.process, self.builds, self.log = process, builds, log
        self.memory = Memory(process, memory_limit)
        self.launcher: Callable[[Launch], int] = lambda launch: 0
        self.on_read: Callable[[Buffer, slice], None] = lambda buffer, part: None
        self.kernels: dict[int, UserKernel] = {}
        self.symbols: dict[int, Buffer] = {}
        self.configurations: list[tuple[tuple[int, ...], Line | None]] = []
        self.launch_line: Line | None = None
        self.events: dict[int, float] = {}
        self.last_error = self.handles = 0
        self.has_timed = False
        self._request = Request("", (), 0, ())

    @property
    def line(self) -> Line | None:
        """Of the call that is being served."""
        return self.process.line_of(self._request.frames)

    @property
    def here(self) -> str:
        return f"on line {self.line.number}" if self.line else "earlier"

    def serve(self, request: Request) -> None:
        self._request, name = request, _SUFFIX.sub("", request.name)
        if not (call := _CALLS.get(name)):
            why = "which the emulator has no stand-in for"
            raise ObstacleError(f"{self.line}: cannot run {name}, {why}")
        _, *parameters = inspect.signature(call).parameters.values()
        given = zip(parameters, request.arguments, strict=False)
        try:
            result = call(self, *(x % 2**32 if y.annotation == "Int32" else x for y, x in given))
        except CallError as error:
            self.report(error)
            result = self.last_error = INVALID_VALUE
        self.process.answer(result or 0)

    def report(self, error: CallError) -> None:
        kind, why, *repair = error.args
        message = f"{_SUFFIX.sub('', self._request.name)} fails: {why}"
        self.log.add(finding(kind, self.line, message, *repair))

    def give(self, address: int, layout: str, *values: Any) -> None:
        """Through a pointer for results."""
        content, found = struct.pack(layout, *values), self.memory.nearest(address)
        if not found and self.process.measure(address, len(content)) < len(content):
            repair = "Pass the address of the variable that is to get the result, as in &pointer."
            raise CallError("bad-call", f"it cannot store its result at {address:#x}", repair)
        if found and found.kind == "device":
            repair = "Allocate into a variable of the host's, and copy that to the device."
            raise CallError("bad-call", "it would store its result in the device's memory", repair)
        self.process.write(address, content)


def call(*names: str) -> Callable[[_Call], _Call]:
    """Each text may hold several names."""

    def register(function: _Call) -> _Call:
        _CALLS.update(dict.fromkeys(" ".join(names).split(), function))
        return function

    return register
