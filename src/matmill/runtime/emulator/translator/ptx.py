"""Reads PTX into functions, instructions and variables."""

from __future__ import annotations

import math
import re
import struct
from dataclasses import dataclass, field
from typing import NamedTuple

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_FILE = re.compile(r'^\s*\.file\s+(\d+)\s+"(.*)"[^\n]*', re.MULTILINE)
_TOP = re.compile(
    r"\.(?P<kind>entry|func)\s*(?:\((?P<result>[^)]*)\))?\s*(?P<name>[\w$]+)\s*"
    r"(?:\((?P<parameters>[^)]*)\))?(?P<directives>[^;{]*)(?P<end>[;{])"
    r"|(?P<variable>(?:\.extern\s+)?\.(?:global|const|shared)\s[^;]*);"
)
_STATEMENT = re.compile(r"\s*(?:([{}])|\.loc\s+(\d+)\s+(\d+)[^\n]*|([\w$]+)\s*:(?!:)|([^;]*);)")
_INSTRUCTION = re.compile(r"(?:@\s*(!?[\w%$]+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|\([^)]*\)|[^,]+")
_DECLARATION = re.compile(r"([\w%$]+)\s*((?:\[\d*\])*)\s*(?:=\s*(.*))?$", re.DOTALL)
_TYPE = re.compile(r"\.(pred|[bsuf]\d+|b?f16(?:x2)?)\b")
NAME = re.compile(r"(?<![\w.$])[%A-Za-z_$][\w$]*")


class UnsupportedError(Exception):
    """The emulator cannot run this. The message says what."""


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


@dataclass(slots=True)
class Instruction:
    opcode: str
    modifiers: list[str]
    operands: list[str]
    guard: str | None  # A predicate, perhaps after a "!".
    line: Line | None

    @property
    def name(self) -> str:
        return ".".join([self.opcode, *self.modifiers])

    def among(self, *choices: str) -> str | None:
        """The first of its modifiers that is one of these."""
        return next((x for x in self.modifiers if x in choices), None)


class Variable(NamedTuple):
    name: str
    space: str
    type: str
    size: int
    alignment: int
    initial: str  # As it is written.
    is_extern: bool


@dataclass
class Function:
    name: str
    is_kernel: bool
    parameters: list[Variable]
    result: Variable | None
    directives: dict[str, tuple[int, ...]]
    registers: dict[str, str] = field(default_factory=dict)  # With their types.
    variables: dict[str, Variable] = field(default_factory=dict)  # Local, and calls' parameters.
    body: list[Instruction | str] = field(default_factory=list)  # A string is a label.


@dataclass
class Module:
    functions: dict[str, Function]  # Those that are defined.
    variables: dict[str, Variable]


def bits_of(type_name: str) -> int:
    if type_name == "pred":
        return 1
    return 32 if type_name.endswith("x2") else int(type_name.lstrip("bsuft"))


def literal_bits(text: str, type_name: str) -> int:
    """A number's bits in a type."""
    if text[:2] in ("0f", "0F", "0d", "0D"):
        bits, size = int(text[2:], 16), 4 * (len(text) - 2)
        if size == bits_of(type_name) or type_name[0] != "f":
            return bits
        (value,) = struct.unpack("f" if size == 32 else "d", bits.to_bytes(size // 8, "little"))
    elif type_name[0] == "f" and not text.startswith("0x"):
        value = float(text)
    else:
        return int(text.rstrip("uU"), 0) % (1 << bits_of(type_name))
    return int.from_bytes(struct.pack("d" if type_name == "f64" else "f", value), "little")


def items_of(operand: str) -> list[str]:
    """Those of a vector, a list or an address. Anything else is its own only item."""
    if operand[0] not in "{([":
        return [operand]
    return _OPERAND.findall(operand[1:-1])


def parse(text: str) -> Module:
    files = dict(_FILE.findall(text))
    text = _COMMENT.sub("", _FILE.sub("", re.split(r"\n\s*\.section\s", text, maxsplit=1)[0]))
    module, position = Module({}, {}), 0
    while found := _TOP.search(text, position):
        position = found.end()
        if found["variable"]:
            variable = _variable(found["variable"])
            module.variables[variable.name] = variable
        elif found["end"] == "{":
            directives = re.findall(r"\.(\w+)([\d,\s]*)", found["directives"])
            function = module.functions[found["name"]] = Function(
                found["name"],
                found["kind"] == "entry",
                [_variable(x) for x in (found["parameters"] or "").split(",") if x.strip()],
                _variable(found["result"]) if found["result"] else None,
                {name: tuple(map(int, re.findall(r"\d+", x))) for name, x in directives},
            )
            position = _parse_body(text, position, function, module, files)
    return module


def _variable(text: str) -> Variable:
    head = text.partition("=")[0]
    types, name = _TYPE.search(head), _DECLARATION.search(text.strip(), _last_word(head))
    space = re.search(r"\.(global|const|shared|local|param)\b", head)
    if not (types and name and space):
        raise UnsupportedError(f"the declaration {' '.join(head.split())}")
    vector = re.search(r"\.v(\d)", head)
    element = bits_of(types[1]) // 8 * (int(vector[1]) if vector else 1)
    count = math.prod(int(x or 0) for x in re.findall(r"\[(\d*)\]", name[2]))
    aligned = re.search(r"\.align\s+(\d+)", head.partition(".ptr")[0])
    alignment = int(aligned[1]) if aligned else element
    initial = (name[3] or "").strip("{} \n")
    return Variable(
        name[1], space[1], types[1], element * count, alignment, initial, ".extern" in head
    )


def _last_word(head: str) -> int:
    return len(head.strip()) - len(head.split()[-1])


def _parse_body(
    text: str, position: int, function: Function, module: Module, files: dict[str, str]
) -> int:
    """Returns where it ends. What is declared in inner braces gets a name of its own."""
    scopes: list[tuple[dict[str, str], int]] = [({}, 0)]  # New names, and where each scope starts.
    line, opened = None, 0

    def declare(name: str) -> str:
        return scopes[-1][0].setdefault(name, f"{name}${opened}") if len(scopes) > 1 else name

    while scopes:
        found = _STATEMENT.match(text, position)
        assert found
        position = found.end()
        brace, file, number, label, statement = found.groups()
        if brace == "{":
            scopes.append(({}, len(function.body)))
            opened += 1
        elif brace:
            names, start = scopes.pop()
            _rename(function.body[start:] if names else [], names)
        elif file:
            line = Line(files[file], int(number)) if int(number) else line
        elif label:
            function.body.append(declare(label))
        elif statement.startswith(".reg"):
            kind = _TYPE.search(statement)
            assert kind
            for name, count in re.findall(r"([\w%$]+)(?:<(\d+)>)?", statement[kind.end() :]):
                for each in [f"{name}{i}" for i in range(int(count))] if count else [name]:
                    function.registers[declare(each)] = kind[1]
        elif statement.startswith(".shared"):
            variable = _variable(statement)
            module.variables[variable.name] = variable
        elif statement.startswith((".local", ".param")):
            variable = _variable(statement)
            function.variables[declare(variable.name)] = variable
        elif statement and not statement.startswith((".pragma", ".callprototype")):
            parts = _INSTRUCTION.match(statement)
            assert parts
            opcode, *modifiers = parts[2].lstrip(".").split(".")
            operands = _OPERAND.findall("".join(parts[3].split()))
            function.body.append(Instruction(opcode, modifiers, operands, parts[1], line))
    return position


def _rename(body: list[Instruction | str], names: dict[str, str]) -> None:
    def renamed(text: str) -> str:
        return NAME.sub(lambda found: names.get(found[0], found[0]), text)

    for each in body:
        if isinstance(each, Instruction):
            each.operands = list(map(renamed, each.operands))
            each.guard = each.guard and renamed(each.guard)
