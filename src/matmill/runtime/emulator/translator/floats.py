"""PTX's instructions on floats. Halves, and directed rounding, go through doubles."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable

from matmill.runtime.emulator.abi import ROUNDINGS, TYPES
from matmill.runtime.emulator.translator.ir import Value
from matmill.runtime.emulator.translator.ptx import Instruction, UnsupportedError, bits_of
from matmill.runtime.emulator.translator.writer import RUNTIME_PREFIX, Writer, kind_of, rule

_FLOAT = re.compile(r"(?:b|t)?f\d+(?:x2)?|u?e\dm\d.*")
_TO_WHOLE = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_INTRINSICS = {"abs": "fabs", "fma": "fma", "mad": "fma", "ex2": "exp2", "lg2": "log2"}
_OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "min": Value.least,
    "max": Value.most,
    "rcp": lambda a: a.like(1) / a,
    "rsqrt": lambda a: a.like(1) / a.intrinsic("sqrt"),
    "copysign": lambda sign, a: a.intrinsic("copysign", sign),
}


def is_float(type_name: str) -> bool:
    return bool(_FLOAT.fullmatch(type_name))


def _code_of(type_name: str) -> int:
    if (name := type_name.removesuffix("x2")) not in TYPES:
        raise UnsupportedError
    return TYPES[name]


def lanes_of(w: Writer, value: Value, type_name: str) -> list[Value]:
    """The one or two numbers in a register."""
    if value.kind == "f":
        return [value]
    code, bits = w.thread.like(_code_of(type_name)), value.to(64)
    parts = [bits, bits >> 16] if type_name.endswith("x2") else [bits]
    return [w.code.call(f"{RUNTIME_PREFIX}widen", [x, code], 64).view("f") for x in parts]


def from_lanes(w: Writer, lanes: list[Value], type_name: str, rounding: str) -> Value:
    if type_name == "f64" or (type_name == "f32" and rounding == "rn"):
        return lanes[0].to(bits_of(type_name))
    settings = [w.thread.like(x) for x in (_code_of(type_name), ROUNDINGS.index(rounding))]
    doubles = (x.to(64).view("u") for x in lanes)  # Every parameter is passed as an integer.
    low, *high = (w.code.call(f"{RUNTIME_PREFIX}narrow", [x, *settings], 64) for x in doubles)
    bits = low << 13 if type_name == "tf32" else low | high[0] << 16 if high else low
    return bits.to(bits_of(type_name)).view(kind_of(type_name))


def _clamped(x: Instruction, value: Value) -> Value:
    if "sat" in x.modifiers:
        return value.most(0).least(1)
    return value.compare("lt", 0).choose(0, value) if "relu" in x.modifiers else value


def computed(w: Writer, x: Instruction, opcode: str, type_name: str, *sources: Value) -> Value:
    rounding = x.among(*ROUNDINGS) or "rn"
    if (type_name == "f64" and rounding != "rn") or "xorsign" in x.modifiers:
        raise UnsupportedError

    def operate(*lane: Value) -> Value:
        a, *rest = lane if rounding == "rn" else (y.to(64) for y in lane)
        if "NaN" in x.modifiers:
            return a.intrinsic(f"{opcode}imum", *rest)
        if opcode in _OPERATIONS:
            return _OPERATIONS[opcode](a, *rest)
        return a.intrinsic(_INTRINSICS.get(opcode, opcode), *rest)

    lanes = zip(*(lanes_of(w, y, type_name) for y in sources), strict=True)
    return from_lanes(w, [_clamped(x, operate(*lane)) for lane in lanes], type_name, rounding)


@rule("fma", "rcp", "sqrt", "rsqrt", "sin", "cos", "lg2", "ex2", "tanh", "copysign")
def arithmetic(w: Writer, x: Instruction) -> None:
    name = next(y for y in x.modifiers if is_float(y))
    w.write(x.operands[0], computed(w, x, x.opcode, name, *w.sources(x, name)))


@rule("testp")
def _classify(w: Writer, x: Instruction) -> None:
    (a,) = w.sources(x)
    is_finite, is_number = (a - a).compare("num", 0), a.compare("num", 0)
    tests = {"finite": is_finite, "infinite": is_number & ~is_finite, "number": is_number}
    w.write(x.operands[0], (tests | {"notanumber": ~is_number})[x.modifiers[0]])


def convert(w: Writer, x: Instruction) -> None:
    """To a float or from one."""
    target, source = (y for y in x.modifiers if is_float(y) or re.fullmatch(r"[su]\d+", y))
    rounding, whole = x.among(*ROUNDINGS) or "rn", x.among(*_TO_WHOLE)
    if "satfinite" in x.modifiers or (target == "f64" and rounding != "rn" and "64" in source):
        raise UnsupportedError
    values = w.sources(x, source)[::-1]  # The first of two goes in the upper half.
    if is_float(source):
        lanes = functools.reduce(operator.add, (lanes_of(w, y, source) for y in values))
    else:
        bits = 32 if target == "f32" and rounding == "rn" else 64
        lanes = [values[0].cast(f"{values[0].kind}itofp", bits, "f")]
    lanes = [y.intrinsic(_TO_WHOLE[whole]) if whole else y for y in lanes]
    if is_float(target):
        result = from_lanes(w, [_clamped(x, y) for y in lanes], target, rounding)
    else:
        bits, kind = bits_of(target), kind_of(target)
        name = f"llvm.fpto{kind}i.sat.i{bits}.f{lanes[0].bits}"
        result = w.code.call(name, lanes, bits, kind)
    w.write(x.operands[0], result)
