"""Loads, stores, atomics and asynchronous copies."""

from __future__ import annotations

import re

from matmill.runtime.emulator.abi import WINDOW_SHIFT, Flag, Space
from matmill.runtime.emulator.translator import floats
from matmill.runtime.emulator.translator.integers import LOGIC
from matmill.runtime.emulator.translator.ir import Value
from matmill.runtime.emulator.translator.ptx import Instruction, UnsupportedError, bits_of, items_of
from matmill.runtime.emulator.translator.writer import (
    Writer,
    kind_of,
    rule,
    space_of,
    split_address,
)

_TYPE = re.compile(r"[bsuf]\d+|b?f16(?:x2)?")
_STRONG = ("volatile", "relaxed", "acquire", "release")
_RELEASING = ("release", "acq_rel")


def _type_of(x: Instruction) -> str:
    return next(y for y in reversed(x.modifiers) if _TYPE.fullmatch(y))


def _unchecked(w: Writer, x: Instruction, operand: str, size: int) -> str | None:
    """A pointer to what needs no check: a parameter by its name, or the runtime's own memory."""
    base, offset = split_address(operand)
    if base not in w.variables or w.variables[base].space != "param":
        return None if w.unit.layout else w.address(operand, space_of(x)).pointer()
    if not 0 <= offset <= w.variables[base].size - size:
        raise UnsupportedError(f"{x.name} outside its parameter")
    if base in w.own_parameters:
        return w.code.offset(w.special("parameters").pointer(), w.own_parameters[base][0] + offset)
    return w.code.offset(f'%"{base}"', offset)


@rule("ld", "ldu")
def _load(w: Writer, x: Instruction) -> None:
    name, targets = _type_of(x), items_of(x.operands[0])
    bits = bits_of(name)
    size = len(targets) * bits // 8
    if not (pointer := _unchecked(w, x, x.operands[1], size)):
        access = w.site(x.name, "reads"), w.address(x.operands[1], space_of(x)), size
        if x.among(*_STRONG):
            pointer = w.runtime("strong_access", *access, True, False, True, returns=True).pointer()
        else:
            pointer = w.runtime("load", *access, returns=True).pointer()
    for index, target in enumerate(targets):
        w.write(target, w.code.load(w.code.offset(pointer, index * bits // 8), bits, kind_of(name)))


@rule("st")
def _store(w: Writer, x: Instruction) -> None:
    if x.among("async", "bulk"):
        raise UnsupportedError
    values = [w.read(y, _type_of(x)) for y in items_of(x.operands[1])]

    def put(pointer: str) -> None:
        for index, value in enumerate(values):
            w.code.store(w.code.offset(pointer, index * value.bits // 8), value)

    size = len(values) * values[0].bits // 8
    if pointer := _unchecked(w, x, x.operands[0], size):
        return put(pointer)
    site = w.site(x.name, "writes")
    access = site, w.address(x.operands[0], space_of(x)), size
    if x.among(*_RELEASING):
        w.runtime("fence", site)
    if x.among(*_STRONG):
        return put(w.runtime("strong_access", *access, False, True, True, returns=True).pointer())
    put(w.word(0))
    w.runtime("store", *access)
    return None


@rule("atom", "red")
def _atomic(w: Writer, x: Instruction) -> None:
    name, operation = _type_of(x), x.among(*LOGIC, "add", "min", "max", "exch", "cas", "inc", "dec")
    if not operation or "async" in x.modifiers:
        raise UnsupportedError
    where, given, *rest = x.operands[x.opcode == "atom" :]
    values, bits = [w.read(y, name) for y in items_of(given)], bits_of(name)
    site = w.site(x.name, "atomically updates")
    if x.among(*_RELEASING):
        w.runtime("fence", site)
    access = site, w.address(where, space_of(x)), len(values) * bits // 8, True, True
    may_be_a_lock = operation in ("cas", "exch")
    start = w.runtime("strong_access", *access, may_be_a_lock, returns=True).pointer()
    for index, value in enumerate(values):
        pointer = w.code.offset(start, index * bits // 8)
        old = w.code.load(pointer, bits, kind_of(name))
        if operation == "cas":
            new = old.compare("eq", value).choose(w.read(rest[0], name), old)
        elif floats.is_float(name):
            new = floats.computed(w, x, operation, name, old, value)
        else:
            new = _updated(operation, old, value)
        w.code.store(pointer, new)
        if x.opcode == "atom":
            w.write(items_of(x.operands[0])[index], old)


def _updated(operation: str, old: Value, value: Value) -> Value:
    if operation == "inc":
        return old.compare("ge", value).choose(0, old + 1)
    if operation == "dec":
        return (old.compare("eq", 0) | old.compare("gt", value)).choose(value, old - 1)
    others = {"add": Value.__add__, "min": Value.least, "max": Value.most}
    return value if operation == "exch" else (LOGIC | others)[operation](old, value)


@rule("cvta")
def _convert_address(w: Writer, x: Instruction) -> None:
    (address,) = w.sources(x)
    if (space_of(x) or "").startswith("shared"):
        address = address & 0xFFFFFFFF if "to" in x.modifiers else address + Space.SHARED.window
    w.write(x.operands[0], address)


@rule("isspacep")
def _is_in_space(w: Writer, x: Instruction) -> None:
    space = w.read(x.operands[1], "u64") >> WINDOW_SHIFT & 3
    name = x.modifiers[0].partition(":")[0].upper()
    w.write(x.operands[0], space.compare("eq", Space.__members__.get(name, Space.READ_ONLY)))


@rule("mapa")
def _map_to_block(w: Writer, x: Instruction) -> None:
    operands = w.sources(x, x.modifiers[-1], "u32")
    w.write(x.operands[0], w.runtime("in_block", 0, *operands, returns=True))


@rule("membar", "fence")
def _fence(w: Writer, x: Instruction) -> None:
    if not x.among("proxy", "mbarrier_init"):
        w.runtime("fence", w.site(x.name))


@rule("prefetch", "prefetchu", "griddepcontrol", "setmaxnreg", "nanosleep", "branchtargets")
def _ignore(w: Writer, x: Instruction) -> None:
    """These change only when things happen."""


@rule("createpolicy")
def _cache_policy(w: Writer, x: Instruction) -> None:
    w.write(x.operands[0], w.thread.like(0))


@rule("cp")
def _copy(w: Writer, x: Instruction) -> None:
    flag = Flag.LEAVING if "bulk" in x.modifiers else Flag.ARRIVING
    if "reduce" in x.modifiers or any("im2col" in y for y in x.modifiers):
        raise UnsupportedError
    if x.among("commit_group", "wait_all"):
        w.runtime("commit_copies", 0, flag)
    if x.among("wait_group", "wait_all"):
        w.runtime("wait_for_copies", 0, flag, int(x.operands[0]) if x.operands else 0)
    elif "mbarrier" in x.modifiers:
        address = w.address(x.operands[0], space_of(x))
        w.runtime("cp_async_arrive", w.site(x.name, "reads"), address, "noinc" in x.modifiers)
    elif not x.among("commit_group", "prefetch"):
        site = w.site(x.name, "copies to")
        w.site(x.name, "copies from")
        (_bulk_copy if "bulk" in x.modifiers else _short_copy)(w, x, site)


def _short_copy(w: Writer, x: Instruction, site: int) -> None:
    to, source, size, *rest = x.operands[: -1 if "L2::cache_hint" in x.modifiers else None]
    if rest and w.function.registers.get(rest[0]) == "pred":
        valid = w.read(rest[0], "pred").choose(0, w.read(size, "u32"))
    else:
        valid = w.read(rest[0] if rest else size, "u32")
    w.runtime("cp_async", site, w.address(to, "shared"), w.address(source, None), int(size), valid)


def _bulk_copy(w: Writer, x: Instruction, site: int) -> None:
    spaces = [y for y in x.modifiers if y.startswith(("shared", "global"))]
    if "global" not in spaces:
        raise UnsupportedError
    to, source, *rest = x.operands
    is_load = spaces[0] != "global"
    shared, tensor = (to, source) if is_load else (source, to)
    if "tensor" in x.modifiers:
        tensor, box = items_of(tensor)
        for axis, coordinate in enumerate([*items_of(box), *"0000"][:5]):
            w.code.store(w.word(axis), w.read(coordinate, "u32").to(64))
    size = 0 if "tensor" in x.modifiers else w.read(rest.pop(0), "u32")
    there, here = w.address(tensor, None), w.address(shared, "shared")
    if is_load:
        blocks = w.read(rest[1], "u16") if "multicast::cluster" in x.modifiers else 0
        w.runtime("tma_load", site, here, there, size, w.address(rest[0], "shared"), blocks)
    else:
        w.runtime("tma_store", site, there, here, size)
