"""PTX's instructions on integers, bits and predicates."""

from __future__ import annotations

import functools
import operator
import re

from matmill.runtime.emulator.translator import floats
from matmill.runtime.emulator.translator.ir import Value
from matmill.runtime.emulator.translator.ptx import Instruction, UnsupportedError, bits_of, items_of
from matmill.runtime.emulator.translator.writer import Writer, kind_of, rule

LOGIC = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
_RELATION = re.compile(r"(eq|ne|[lg][te])u?|l[os]|h[is]|num|nan")


@rule("mov")
def _move(w: Writer, x: Instruction) -> None:
    name, (targets, sources) = x.modifiers[-1], map(items_of, x.operands)
    bits = bits_of(name)
    if len(targets) == len(sources):
        for target, value in zip(targets, [w.read(y, name) for y in sources], strict=True):
            w.write(target, value)
    elif len(sources) > 1:
        step = bits // len(sources)
        parts = (w.read(y, f"b{step}").to(bits) << i * step for i, y in enumerate(sources))
        w.write(targets[0], functools.reduce(operator.or_, parts))
    else:
        whole, step = w.read(sources[0], f"b{bits}"), bits // len(targets)
        for index, target in enumerate(targets):
            w.write(target, (whole >> index * step).to(step))


@rule("add", "sub", "addc", "subc", "mul", "mad", "madc", "mul24", "mad24")
def _sum(w: Writer, x: Instruction) -> None:
    name = x.modifiers[-1]
    if floats.is_float(name):
        return floats.arithmetic(w, x)
    offset = int(x.operands[2]) if x.operands[2].isdecimal() else None
    if offset is not None and (address := w.in_frame(x.operands[1], offset)):
        return w.write(x.operands[0], address)
    if "sat" in x.modifiers or name.endswith("x2"):
        raise UnsupportedError
    wide = f"{name[0]}{2 * bits_of(name)}" if "wide" in x.modifiers else name
    a, b, *rest = w.sources(x, name, name, wide)
    if x.opcode[0] == "m":
        a = _product(x, a, b)
        if not rest:
            return w.write(x.operands[0], a)
        b = rest[0]
    combine = operator.sub if x.opcode[0] == "s" else operator.add
    if not (x.opcode.endswith("c") or "cc" in x.modifiers):
        return w.write(x.operands[0], combine(a, b))
    bits = a.bits
    total = combine(a.view("u").to(2 * bits), b.view("u").to(2 * bits))
    if x.opcode.endswith("c"):
        total = combine(total, w.code.load(w.carry, 1).to(2 * bits))
    if "cc" in x.modifiers:
        w.code.store(w.carry, (total >> bits).to(1))
    return w.write(x.operands[0], total.to(bits))


def _product(x: Instruction, a: Value, b: Value) -> Value:
    bits, is_short = a.bits, x.opcode.endswith("24")
    if is_short:
        a, b = a << 8 >> 8, b << 8 >> 8
    if "lo" in x.modifiers:
        return a * b
    whole = a.to(2 * bits) * b.to(2 * bits)
    return whole if "wide" in x.modifiers else (whole >> (16 if is_short else bits)).to(bits)


@rule("div", "rem")
def _divide(w: Writer, x: Instruction) -> None:
    if floats.is_float(x.modifiers[-1]):
        return floats.arithmetic(w, x)
    a, b = w.sources(x)
    # The host would trap on these. A GPU gives all ones for a zero divisor.
    is_zero = b.compare("eq", 0)
    overflows = b.compare("eq", -1) & a.compare("eq", 1 << a.bits - 1) if a.kind == "s" else is_zero
    result = a.apply(a.kind + x.opcode, (is_zero | overflows).choose(1, b))
    return w.write(x.operands[0], is_zero.choose(-1, result))


@rule("min", "max", "abs", "neg")
def _order(w: Writer, x: Instruction) -> None:
    if floats.is_float(x.modifiers[-1]):
        return floats.arithmetic(w, x)
    if x.modifiers[-1].endswith("x2"):
        raise UnsupportedError
    a, *rest = w.sources(x)
    if rest:
        result = a.least(*rest) if x.opcode == "min" else a.most(*rest)
    else:
        result = -a if x.opcode == "neg" else a.most(-a)
    return w.write(x.operands[0], result.most(0) if "relu" in x.modifiers else result)


@rule(*LOGIC, "not", "cnot")
def _logic(w: Writer, x: Instruction) -> None:
    a, *rest = w.sources(x)
    inverse = ~a if x.opcode == "not" else a.compare("eq", 0) if x.opcode == "cnot" else None
    w.write(x.operands[0], inverse or LOGIC[x.opcode](a, *rest))


@rule("lop3")
def _truth_table(w: Writer, x: Instruction) -> None:
    *inputs, _ = w.sources(x)
    result = inputs[0].like(0)
    for row in range(8):
        if int(x.operands[4]) >> row & 1:
            a, b, c = (y if row >> 2 - i & 1 else ~y for i, y in enumerate(inputs))
            result |= a & b & c
    w.write(x.operands[0], result)


def _shifted(a: Value, count: Value, is_left: bool) -> Value:
    """Past the width, as if one bit at a time."""
    within = count.least(a.bits - 1).to(a.bits)
    result = a << within if is_left else a >> within
    return result if a.kind == "s" else count.compare("lt", a.bits).choose(result, 0)


@rule("shl", "shr")
def _shift(w: Writer, x: Instruction) -> None:
    a, count = w.sources(x, x.modifiers[-1], "u32")
    if count.text.isdecimal() and int(count.text) < a.bits:
        result = a << int(count.text) if x.opcode == "shl" else a >> int(count.text)
    else:
        result = _shifted(a, count, x.opcode == "shl")
    w.write(x.operands[0], result)


@rule("shf")
def _funnel_shift(w: Writer, x: Instruction) -> None:
    low, high, count = (y.to(64) for y in w.sources(x))
    both, count = high << 32 | low, count & 31 if "wrap" in x.modifiers else count.least(32)
    w.write(x.operands[0], (both << count >> 32 if "l" in x.modifiers else both >> count).to(32))


@rule("prmt")
def _permute(w: Writer, x: Instruction) -> None:
    if len(x.modifiers) > 1:
        raise UnsupportedError
    low, high, picks = (y.to(64) for y in w.sources(x))
    both, result = high << 32 | low, low.like(0)
    known = int(x.operands[3]) if x.operands[3].isdecimal() else None
    for place in range(4):
        if known is not None and not known >> 4 * place & 8:
            byte = both >> 8 * (known >> 4 * place & 7)
        else:
            pick = picks >> 4 * place
            byte = both >> (pick & 7) * 8
            byte = (pick >> 3).to(1).choose(-(byte >> 7 & 1), byte)
        result |= (byte & 255) << 8 * place
    w.write(x.operands[0], result.to(32))


def _low_bits(model: Value, count: Value) -> Value:
    return ~_shifted(model.view("u").like(-1), count, True)


@rule("bfe")
def _extract(w: Writer, x: Instruction) -> None:
    a, start, length = w.sources(x, x.modifiers[-1], "u32")
    mask = _low_bits(a, length & 255)
    field = _shifted(a, start & 255, False)
    if a.kind == "s":
        is_negative = (field & (mask ^ mask >> 1)).compare("ne", 0)
        w.write(x.operands[0], is_negative.choose(field | ~mask, field & mask))
    else:
        w.write(x.operands[0], field & mask)


@rule("bfi")
def _insert(w: Writer, x: Instruction) -> None:
    field, into, start, length = w.sources(x, x.modifiers[-1], x.modifiers[-1], "u32")
    mask = _shifted(_low_bits(into, length & 255), start & 255, True)
    w.write(x.operands[0], into & ~mask | _shifted(field, start & 255, True) & mask)


@rule("popc", "clz", "brev", "bfind")
def _count(w: Writer, x: Instruction) -> None:
    (a,) = w.sources(x)
    if x.opcode in ("popc", "brev"):
        return w.write(x.operands[0], a.intrinsic("ctpop" if x.opcode == "popc" else "bitreverse"))
    a = a ^ a >> a.bits - 1 if a.kind == "s" else a
    zeros = a.intrinsic("ctlz", w.code.constant(0, 1)).to(32)
    if x.opcode == "bfind":
        found = zeros if "shiftamt" in x.modifiers else zeros.like(a.bits - 1) - zeros
        zeros = a.compare("eq", 0).choose(-1, found)
    return w.write(x.operands[0], zeros)


@rule("dp4a")
def _dot(w: Writer, x: Instruction) -> None:
    a, b, total = w.sources(x, *x.modifiers)
    for shift in range(0, 32, 8):
        total += (a << shift >> 24) * (b << shift >> 24)
    w.write(x.operands[0], total)


@rule("dp2a")
def _dot_of_halves(w: Writer, x: Instruction) -> None:
    a, b, total = w.sources(x, *x.modifiers[-2:])
    b = b << 16 * ("lo" in x.modifiers)
    w.write(x.operands[0], total + (a >> 16) * (b >> 24) + (a << 16 >> 16) * (b << 8 >> 24))


@rule("setp", "set")
def _compare(w: Writer, x: Instruction) -> None:
    name, logic = x.modifiers[-1], x.among(*LOGIC)
    (relation,) = filter(_RELATION.fullmatch, x.modifiers)
    a, b, *rest = w.sources(x, name, name, "pred")
    lanes = (floats.lanes_of(w, y, name) if floats.is_float(name) else [y] for y in (a, b))
    tests = [y.compare(relation, z) for y, z in zip(*lanes, strict=True)]
    targets = x.operands[0].split("|")
    tests += [~tests[0]] * (len(targets) - len(tests))
    tests = [LOGIC[logic](test, *rest) if logic else test for test in tests]
    if x.opcode == "setp":
        for target, test in zip(targets, tests, strict=True):
            w.write(target, test)
    elif floats.is_float(result := x.modifiers[-2]):
        ones = [test.cast("uitofp", 64, "f") for test in tests]
        w.write(targets[0], floats.from_lanes(w, ones, result, "rn"))
    else:
        bits = bits_of(result)
        masks = [test.view("s").to(bits // len(tests)).view("u").to(bits) for test in tests]
        w.write(targets[0], masks[0] | masks[1] << 16 if masks[1:] else masks[0])


@rule("selp")
def _select(w: Writer, x: Instruction) -> None:
    a, b, condition = w.sources(x, x.modifiers[-1], x.modifiers[-1], "pred")
    w.write(x.operands[0], condition.choose(a, b))


@rule("cvt")
def _convert(w: Writer, x: Instruction) -> None:
    target, source = x.modifiers[-2:]
    if any(map(floats.is_float, x.modifiers)):
        return floats.convert(w, x)
    if "pack" in x.modifiers:
        raise UnsupportedError
    (a,), bits, kind = w.sources(x, source), bits_of(target), kind_of(target)
    if "sat" in x.modifiers:
        low = -(1 << bits - 1) if kind == "s" else 0
        a = a.to(128).view("s").most(low).least(low + (1 << bits) - 1)
    return w.write(x.operands[0], a.to(bits).view(kind))
