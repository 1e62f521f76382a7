"""PTX to LLVM IR. A kernel's accesses to memory, and its barriers, become calls of the runtime."""

from __future__ import annotations

import graphlib
from collections.abc import Callable
from dataclasses import dataclass

from matmill.runtime.emulator.abi import MOST_SITES
from matmill.runtime.emulator.translator import barriers, memory, tensor_cores
from matmill.runtime.emulator.translator.functions import symbol_of, translate_function
from matmill.runtime.emulator.translator.layout import (
    RESERVED,
    Frames,
    Layout,
    Static,
    module_variables,
    parameter_offsets,
)
from matmill.runtime.emulator.translator.ptx import NAME, Function, Module, UnsupportedError
from matmill.runtime.emulator.translator.writer import RUNTIME_PREFIX, Site, Unit

__all__ = ["Translation", "barriers", "memory", "tensor_cores", "translate", "translate_runtime"]

# A fiber's stack is no place for the system's probes, and its top has no red zone.
_ATTRIBUTES = 'attributes #0 = { nounwind noredzone "no-stack-arg-probe" }'
_RUNTIME_STACK_BYTES = 16 << 10
_MOST_LOCAL_KIB = 512  # As on a GPU.


@dataclass
class Translation:
    """All that a launch needs to know of a kernel."""

    symbol: str
    sites: list[Site]
    parameters: list[tuple[int, int]]  # Offsets and sizes.
    directives: dict[str, tuple[int, ...]]
    statics: list[Static]  # In shared and local memory.
    dynamic: Static
    variables: dict[str, Static]
    local_bytes: int
    stack_bytes: int
    children: list[str]
    special: set[str]
    opcodes: set[str]

    @property
    def static_shared_bytes(self) -> int:
        return self.dynamic.offset - sum(x.size for x in self.statics if x.name == RESERVED.name)


def translate(
    module: Module, name: str, prefix: str, is_users: Callable[[str], bool], frames: Frames | None
) -> tuple[str, Translation]:
    """`frames` come with a build for debugging, where a register may be read while unset."""
    functions = _reachable(module, name)
    if any(sum(y.size for y in x.variables.values()) > _MOST_LOCAL_KIB << 10 for x in functions):
        raise UnsupportedError(f"a function with over {_MOST_LOCAL_KIB} KiB of local memory")
    body = [y for x in functions for y in x.instructions]
    named = {word for x in body for y in x.operands for word in NAME.findall(y)}
    opcodes = {x.opcode for x in body}
    shared = [x for x in module.variables.values() if x.space == "shared" and x.name in named]
    if any(word.startswith(RESERVED.name) for word in named):
        shared.append(RESERVED)
    layout = Layout(shared, frames or {}, is_packed="wgmma" in opcodes)
    unit = Unit(module, prefix, layout, module_variables(module), is_users, frames is not None)
    symbol, kernel = symbol_of(unit, name, None), module.functions[name]
    text = _translate_all(unit)
    if len(unit.sites) >= MOST_SITES:
        raise UnsupportedError(f"a kernel with over {MOST_SITES:,} accesses in its code")
    # Unoptimised code may give every value a place on the stack.
    stack_bytes = _RUNTIME_STACK_BYTES + 16 * min(text.count("\n"), 12 * len(body))
    # A call's parameters lie there too: at the caller, on their way, and at the callee.
    passed = (y for x in functions for y in x.variables.values() if y.space == "param")
    stack_bytes += 3 * sum(x.size + x.alignment for x in passed)
    return text, Translation(
        symbol, unit.sites, list(parameter_offsets(kernel).values()), kernel.directives,
        layout.statics, layout.dynamic, unit.variables, layout.local_bytes, stack_bytes,
        unit.children, unit.special, opcodes,
    )  # fmt: skip


def translate_runtime(module: Module, provided: list[str]) -> str:
    """`provided` are the functions that it calls, and that are written in IR."""
    unit = Unit(module, RUNTIME_PREFIX)
    unit.declarations |= {RUNTIME_PREFIX + name: "" for name in provided}
    for name, x in module_variables(module).items():  # Tables that the compiler has made.
        content = "".join(f"\\{byte:02X}" for byte in x.initial.ljust(x.size, b"\0"))
        constant = f'private constant [{x.size} x i8] c"{content}", align 16'
        unit.declarations[name] = f'@"{name}" = {constant}'
    for name in module.functions:
        symbol_of(unit, name, None)
    return _translate_all(unit)


def _translate_all(unit: Unit) -> str:
    texts: list[str] = []
    while len(texts) < len(unit.symbols):  # Each may add those that it calls.
        name, caller = list(unit.symbols)[len(texts)]
        texts.append(translate_function(unit, unit.module.functions[name], caller))
    return "\n".join([*texts, *unit.declarations.values(), _ATTRIBUTES])


def _reachable(module: Module, kernel: str) -> list[Function]:
    calls: dict[str, set[str]] = {}
    waiting = {kernel}
    while waiting:
        name = waiting.pop()
        own = module.functions[name].instructions
        called = {y for x in own if x.opcode == "call" for y in x.operands}
        calls[name] = called & module.functions.keys()
        waiting |= calls[name] - calls.keys()
    try:
        graphlib.TopologicalSorter(calls).prepare()
    except graphlib.CycleError:
        raise UnsupportedError("a device function that calls itself") from None
    return [module.functions[name] for name in calls]
