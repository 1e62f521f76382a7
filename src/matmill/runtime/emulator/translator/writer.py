"""What the translation of any instruction needs: its operands, its site, and the runtime."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from matmill.runtime.emulator.abi import SPECIAL_REGISTERS, Space
from matmill.runtime.emulator.translator.flow import Flow
from matmill.runtime.emulator.translator.ir import Code, Operand, Value
from matmill.runtime.emulator.translator.layout import (
    PARAMETERS_ADDRESS,
    RESERVED,
    Layout,
    Static,
    parameter_offsets,
)
from matmill.runtime.emulator.translator.ptx import (
    Function,
    Instruction,
    Line,
    Module,
    UnsupportedError,
    bits_of,
    literal_bits,
)

Rule: TypeAlias = Callable[["Writer", Instruction], None]

#: How each opcode is translated.
RULES: dict[str, Rule] = {}
RUNTIME_PREFIX = "matmill."

_ADDRESS = re.compile(r"\[?([^+\]]+?)((?:\+-?|-)\w+)?\]?")
_ZEROS = ("smid", "gridid", "envreg", "clock", "globaltimer")  # No clock runs here.


def rule(*opcodes: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(opcodes, function))
        return function

    return register


class Site(NamedTuple):
    """An instruction that the runtime can report on."""

    instruction: str
    line: Line | None
    verb: str = "executes"


@dataclass
class Unit:
    """A kernel and what it calls. With no `layout`, it is the runtime, which nothing checks."""

    module: Module
    prefix: str
    layout: Layout | None = None
    variables: dict[str, Static] = field(default_factory=dict)
    is_users: Callable[[str], bool] = lambda file: True
    finds_unset: bool = False
    sites: list[Site] = field(default_factory=list)
    declarations: dict[str, str] = field(default_factory=dict)
    symbols: dict[tuple[str, Line | None], str] = field(default_factory=dict)
    children: list[str] = field(default_factory=list)  # Kernels whose addresses it takes.
    special: set[str] = field(default_factory=set)  # The registers that it reads.


def kind_of(type_name: str) -> str:
    """Halves are handled as their bits."""
    if type_name in ("f32", "f64"):
        return "f"
    return "s" if type_name[0] == "s" else "u"


class Writer:
    """Translates one function. `line` is the last that it has passed in the user's own source."""

    def __init__(self, unit: Unit, function: Function, line: Line | None) -> None:
        self.unit, self.function, self.line = unit, function, line
        self.code = Code(unit.declarations)
        self.thread = Value(self.code, "%.thread", 64, "u")
        self.flow = Flow(function)
        self.stored = self.flow.stored
        self.carry = "%.carry"
        self.own_parameters = parameter_offsets(function) if function.is_kernel else {}
        self.variables = {x.name: x for x in (*function.parameters, function.result) if x}
        self.variables |= function.variables
        self._values: dict[str, Value] = {}

    def read(self, operand: str, type_name: str) -> Value:
        bits, kind = bits_of(type_name), kind_of(type_name)
        if operand[0] == "!" and type_name == "pred":
            return ~self.read(operand[1:], type_name)
        if operand[0] in "-0123456789":
            return self.code.constant(literal_bits(operand, type_name), bits, kind)
        if operand in self._values:
            value = self._values[operand]
        elif declared := self.function.registers.get(operand):
            value = self.code.load(f'%"{operand}"', bits_of(declared), kind_of(declared))
        elif operand[0] == "%" or operand == "WARP_SZ":
            value = self.special(operand.lstrip("%"))
        else:
            value = self._address_of(*split_address(operand))
        return value.view(kind) if value.bits == bits else value.view("u").to(bits).view(kind)

    def write(self, operand: str, value: Value) -> None:
        """A signed value is extended to a wider register."""
        if operand == "_":
            return
        declared = self.function.registers[operand]
        if value.bits != bits_of(declared):
            value = value.view("u" if value.kind == "f" else value.kind).to(bits_of(declared))
        if operand in self.stored:
            self.code.store(f'%"{operand}"', value)
        else:
            self._values[operand] = value

    def sources(self, x: Instruction, *types: str) -> list[Value]:
        """All but the first operand. The last type, by default the instruction's, repeats."""
        types = types or (x.modifiers[-1],)
        return [self.read(y, types[min(i, len(types) - 1)]) for i, y in enumerate(x.operands[1:])]

    def special(self, name: str) -> Value:
        self.unit.special.add(name)
        if name in SPECIAL_REGISTERS:
            offset = 8 * SPECIAL_REGISTERS.index(name)
            return self.code.load(self.code.offset("%.registers", offset), 64)
        if name.startswith("lanemask_"):
            own = self.code.constant(1, 64) << self.special("laneid")
            below = own * 2 - 1 if name.endswith(("le", "gt")) else own - 1
            return own if name.endswith("eq") else ~below if "_g" in name else below
        if f"%{name}".startswith(RESERVED.name):
            return self._address_of(RESERVED.name, 0)
        if name == "WARP_SZ" or name.startswith(_ZEROS):
            return self.code.constant(32 * (name == "WARP_SZ"), 64)
        raise UnsupportedError(f"the register %{name}")

    def _address_of(self, name: str, offset: int) -> Value:
        unit, layout = self.unit, self.unit.layout
        if name in self.own_parameters:
            address = PARAMETERS_ADDRESS + self.own_parameters[name][0]
        elif name in self.variables and layout:
            address = layout.local_address(self.function.name, self.variables[name], offset)
            return self.code.constant(address, 64)
        elif not layout:
            sigil = "%" if name in self.variables else "@"
            return self.code.value(f'ptrtoint ptr {sigil}"{name}" to i64', 64, "u") + offset
        elif name in layout.shared_addresses:
            address = layout.shared_addresses[name]
        elif name in unit.variables:
            address = unit.variables[name].address
        elif name in unit.module.functions and unit.module.functions[name].is_kernel:
            unit.children += [name] * (name not in unit.children)
            address = unit.children.index(name)
        elif name in unit.module.functions:
            address = 1  # Only a call through it is refused.
        else:
            raise UnsupportedError(f"the address of {name}")
        return self.code.constant(address + offset, 64)

    def in_frame(self, base: str, offset: int) -> Value | None:
        """The address of the variable that lies so far from the stack pointer."""
        if base not in ("%SP", "%SPL") or not self.unit.layout:
            return None
        return self._address_of(next(x for x in self.variables if "depot" in x), offset)

    def address(self, operand: str, space: str | None) -> Value:
        """As a generic one. Only shared memory has addresses of its own."""
        base, offset = split_address(operand)
        if framed := self.in_frame(base, offset):
            return framed
        is_shared = space is not None and space.startswith("shared")
        value = self.read(base, "u32" if is_shared else "u64")
        value = value + offset if offset else value
        return value.to(64) + Space.SHARED.window if is_shared else value

    def site(self, instruction: str, verb: str = "executes") -> int:
        self.unit.sites.append(Site(instruction, self.line, verb))
        return len(self.unit.sites) - 1

    def runtime(self, name: str, site: int, *arguments: Operand, returns: bool = False) -> Value:
        values = [self.thread.like(x).to(64) for x in (self.thread, site, *arguments)]
        return self.code.call(RUNTIME_PREFIX + name, values, 64 * returns)

    def word(self, index: int) -> str:
        """A pointer to one of the thread's words."""
        return self.code.offset("%.registers", 8 * (len(SPECIAL_REGISTERS) + index))


def split_address(operand: str) -> tuple[str, int]:
    found = _ADDRESS.fullmatch(operand)
    if not found:
        raise UnsupportedError(f"the address {operand}")
    return found[1], int(found[2].lstrip("+")) if found[2] else 0


def space_of(x: Instruction) -> str | None:
    spaces = ("global", "shared", "local", "const", "param")
    return next((y for y in x.modifiers if y.partition(":")[0] in spaces), None)
