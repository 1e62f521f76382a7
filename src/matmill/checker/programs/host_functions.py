"""A host function that launches kernels, as something to call."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from matmill.checker.building.debug_info import DebugInfo, Signature
from matmill.checker.building.source import Source, base_name
from matmill.checker.claims.attempts import Called, longest_block
from matmill.checker.faults import run_and_judge
from matmill.checker.launches import Launch, Runner, cloned, refusal
from matmill.checker.log import Log
from matmill.checker.programs.crashes import crash
from matmill.checker.programs.examiner import ProgramStopped
from matmill.checker.programs.memory import EVER_WRITTEN, note_writes
from matmill.checker.programs.process import Process
from matmill.checker.programs.runtime import INVALID_CONFIGURATION, Runtime
from matmill.checker.programs.whole import build_program, name_unlaunched
from matmill.checker.settings import Settings, Size
from matmill.runtime.emulator.abi import Flag
from matmill.runtime.emulator.machine import Buffer

_ARGUMENT_BYTES = 256  # In harness.cuh.


class HostFunction:
    """A call that ends its process is followed by a new one."""

    def __init__(
        self, signature: Signature, index: int, start: Callable[[], Runtime], log: Log
    ) -> None:
        self.signature, self.runner = signature, Runner(log)
        self._index, self._start = index, start
        self._runtime: Runtime | None = None
        self._room = 0  # Where the harness takes its arguments from.
        self._called = Called()
        self._operands: list[Buffer] = []
        self._planned: list[Launch] | None = None  # If there is a list, launches only go into it.

    def _started(self) -> Runtime:
        if not self._runtime:
            self._runtime = self._start()
            self._runtime.launcher = self._launch
            self._serve()
        return self._runtime

    def _serve(self) -> bool:
        """Until the harness asks for its next call. False if it has ended instead."""
        assert self._runtime
        with contextlib.suppress(ConnectionError):
            while request := self._runtime.process.next_request():
                if request.name == "next":
                    self._room = request.arguments[0]
                    return True
                self._runtime.serve(request)
        return False

    def buffer(self, name: str, size: int) -> Buffer:
        memory = self._started().memory
        for x in (x for x in memory.allocations if any(x is y for y in self._operands)):
            memory.forget(x)
        self._operands = []
        return memory.allocate(size, "operand", name)

    def call(self, arguments: Sequence[bytes], buffers: list[Buffer], size: Size) -> Called:
        runtime = self._started()
        called = self._called = Called()
        self._operands, self.runner.longest_block = buffers, longest_block(size)
        runtime.log = Log("", lambda name, value: called.findings.append(value))
        padded = b"".join(x.ljust(_ARGUMENT_BYTES, b"\0") for x in arguments)
        runtime.process.write(self._room, padded)
        runtime.process.answer(self._index)
        try:
            if not self._serve():
                if crashed := crash(runtime.process, runtime.memory, *runtime.process.end()):
                    called.findings.append(crashed)
                has_chosen = not called.runs and (not crashed or "aborts" in crashed.message)
                called.is_refused = has_chosen and len(called.findings) <= bool(crashed)
                self._runtime = None
        except ProgramStopped:
            called.is_refused = all(x.kind == "assertion" for x in called.findings)
            self.close()
        for x in buffers:
            x.flags |= (x.flags & EVER_WRITTEN) // EVER_WRITTEN * Flag.WRITTEN.value
        return called

    def launches(
        self, arguments: Sequence[bytes], buffers: list[Buffer], size: Size
    ) -> list[Launch]:
        planned = self._planned = list[Launch]()
        self.call(arguments, buffers, size)
        self._planned = None
        return planned

    def _launch(self, launch: Launch) -> int:
        assert self._runtime
        if refused := refusal(launch):
            self._called.findings.append(refused)
            return INVALID_CONFIGURATION
        if self._planned is not None:
            self._planned.append(launch)
            return 0
        buffers = self._runtime.memory.reachable(launch)
        run, findings = run_and_judge(self.runner, launch, buffers, cloned(buffers))
        for x in buffers:
            note_writes(x)
        self._called.runs.append(replace(run, buffers=cloned(buffers)))  # It may free them.
        self._called.findings += findings
        if not run.outcome.has_ended:
            raise ProgramStopped
        return 0

    def close(self) -> None:
        if self._runtime:
            self._runtime.process.kill()
        self._runtime = None


def host_functions(
    source: Source, names: list[str], settings: Settings, folder: Path, log: Log
) -> Iterator[HostFunction]:
    plain = (x for x in source.host_functions if "template" not in x.head)
    heads = {x.name: " ".join(x.head.split()) for x in plain}
    twins, cases = "", ""
    for index, name in enumerate(names):
        address = f"&{name}"
        if name in heads:  # A twin's type tells it from a kernel of the same name.
            twin = re.sub(rf"\b{name}(?= ?\()", f"matmill_twin{index}", heads[name], count=1)
            twins += f"{twin};\n"
            address = f"decltype(&matmill_twin{index})({address})"
        cases += f"case {index}: matmill_call({address}); break; "
    harness = Path(__file__).with_name("harness.cuh").read_text("utf-8")
    epilogue = f"{twins}#define CALLS {cases}\n{harness}"
    builds, program = build_program(source, settings, folder, epilogue)
    debug_info, quiet = DebugInfo(program.read_bytes()), Log("", lambda name, value: None)

    def start() -> Runtime:
        return Runtime(Process(program, settings, quiet), builds, settings.memory_limit, quiet)

    for index, name in enumerate(names):
        function = HostFunction(debug_info.signature(base_name(name)), index, start, log)
        with contextlib.closing(function):
            yield function
    if not settings.kernel:
        name_unlaunched(builds, log)
