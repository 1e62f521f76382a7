"""Reads PTX into functions, instructions and variables."""

from __future__ import annotations

import math
import os
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

_NOT_CODE = re.compile(
    r'\.file\s+(\d+)\s+"((?:\\.|[^"\\])*)"|"[^"]*"|//[^\n]*|#[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL
)
_TOP = re.compile(
    r"\.(?P<kind>entry|func)\s*(?:\((?P<result>[^)]*)\))?\s*(?P<name>[\w$]+)\s*"
    r"(?:\((?P<parameters>[^)]*)\))?(?P<directives>[^;{]*)(?P<end>[;{])"
    r"|(?P<variable>(?:\.extern\s+)?\.(?:global|const|shared)\s[^;]*);"
)
_STATEMENT = re.compile(
    r"\s*+(?:([{}])"
    r"|\.loc\s+(\d+)\s+(\d+)\s+\w+(?:\s*,[^,]*,\s*inlined_at(?:\s+\w+){3})?"
    r"|([\w%$]+)\s*:(?!:)|([^;]*);)"
)
_INTEGER = re.compile(  # Unless it is in plain decimal.
    r"\b(?=0\w|\d+U)(?<![%$.])(?<![\d.][eE][-+])(0[xX][\da-fA-F]+|0[bB][01]+|\d+)U?(?![\w.])"
)
_INSTRUCTION = re.compile(r"(?:@ ?(!?) ?([\w%$]+) )?\.?(\w+(?: ?\.[\w:]+)*)(.*)")
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|\([^)]*\)|[^,]+")
_DECLARATION = re.compile(r"([\w%$]+)\s*((?:\[\d*\])*)\s*(?:=\s*(.*))?$", re.DOTALL)
_TYPE = re.compile(r"\.(pred|[bsuf]\d+|b?f16(?:x2)?)\b")
NAME = re.compile(r"(?<![\w.$])[%A-Za-z_$][\w$#]*")  # Only the names that we make have a #.
_MOST_REGISTERS = 1_000_000

# A scope's new names, and from where in the body each holds.
_Names: TypeAlias = dict[str, tuple[str, int]]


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

    @property
    def instructions(self) -> Iterator[Instruction]:
        return (x for x in self.body if isinstance(x, Instruction))

    @property
    def line(self) -> Line | None:
        return next((x.line for x in self.instructions if x.line), None)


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
    if type_name == "pred":
        return int(int(text) != 0)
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
    """`text` is what ptxas has taken, so its syntax and its types are not checked again."""
    files = {number: _unescaped(name) for number, name in _NOT_CODE.findall(text) if number}
    text = re.split(r"\s\.section\s", _NOT_CODE.sub(" ", text), maxsplit=1)[0]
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


def _unescaped(name: str) -> str:
    """Compilers write a file's name as a C string, with all but plain ASCII in octal."""
    return os.fsdecode(os.fsencode(name).decode("unicode_escape").encode("latin-1"))


def _variable(text: str) -> Variable:
    head = text.partition("=")[0]
    types, name = _TYPE.search(head), _DECLARATION.search(text.strip(), _last_word(head))
    space = re.search(r"\.(global|const|shared|local|param)\b", head)
    if "," in head or not (types and name and space):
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
    scopes: list[tuple[_Names, int]] = [({}, 0)]  # With where each starts in the body.
    body, line = function.body, None

    def declare(name: str, since: int, is_taken: bool = False) -> str:
        if len(scopes) == 1 and not is_taken:
            return name
        return scopes[-1][0].setdefault(name, (f"{name}#{position}", since))[0]

    while scopes:
        if not (found := _STATEMENT.match(text, position)):
            raise UnsupportedError(f"{function.name}, which has no end")
        position = found.end()
        brace, file, number, label, statement = found.groups()
        statement = statement and _INTEGER.sub(_in_decimal, " ".join(statement.split()))
        if brace == "{":
            scopes.append(({}, len(body)))
        elif brace:
            _rename(body, *scopes.pop())
        elif file:
            line = Line(files[file], int(number)) if int(number) and file in files else line
        elif label:
            body.append(declare(label, 0))
        # A vector register is left as an instruction, which stops only a thread that gets to it.
        elif statement.startswith(".reg") and ".v" not in statement:
            for name, kind in _registers(statement, _MOST_REGISTERS - len(function.registers)):
                function.registers[declare(name, len(body))] = kind
        elif statement.startswith((".shared", ".local", ".param")):
            variable = _variable(statement)
            home = module.variables if variable.space == "shared" else function.variables
            name = declare(variable.name, len(body), variable.name in home)
            home[name] = variable._replace(name=name)
        elif statement and not statement.startswith((".pragma", ".callprototype")):
            body.append(_instruction(statement, line))
    jumps = (x for x in function.instructions if x.opcode in ("bra", "branchtargets"))
    if unknown := {y for x in jumps for y in x.operands} - {x for x in body if isinstance(x, str)}:
        raise UnsupportedError(f"a jump to {min(unknown)}")
    return position


def _in_decimal(integer: re.Match[str]) -> str:
    """As in C, a leading zero makes it octal."""
    is_octal = re.fullmatch(r"0[0-7]+", integer[1])
    return str(int(integer[1], 8 if is_octal else 0))


def _registers(statement: str, room: int) -> Iterator[tuple[str, str]]:
    """Their names and their type."""
    if not (kind := _TYPE.search(statement)):
        raise UnsupportedError(f"the declaration {statement}")
    names = re.findall(r"([\w%$]+)(?:<(\d+)>)?", statement[kind.end() :].replace(" ", ""))
    if sum(int(count or 1) for _, count in names) > room:
        raise UnsupportedError(f"a function with over {_MOST_REGISTERS:,} registers")
    for name, count in names:
        for index in range(int(count)) if count else [""]:
            yield f"{name}{index}", kind[1]


def _instruction(statement: str, line: Line | None) -> Instruction:
    if not (parts := _INSTRUCTION.match(statement)):
        raise UnsupportedError(f"the statement {statement[:80]}", line)
    negation, guard, name, rest = parts.groups()
    opcode, *modifiers = name.replace(" ", "").split(".")
    operands = _OPERAND.findall(rest.replace(" ", ""))
    return Instruction(opcode, modifiers, operands, guard and negation + guard, line)


def _rename(body: list[Instruction | str], names: _Names, start: int) -> None:
    def renamed(text: str, index: int) -> str:
        def chosen(found: re.Match[str]) -> str:
            name, since = names.get(found[0], (found[0], 0))
            return name if index >= since else found[0]

        return NAME.sub(chosen, text)

    for index, each in enumerate(body[start:] if names else [], start):
        if isinstance(each, Instruction):
            each.operands = [renamed(x, index) for x in each.operands]
            each.guard = each.guard and renamed(each.guard, index)
