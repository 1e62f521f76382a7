"""LLVM IR as text, written with Python's operators. llvmlite's own builder is ten times slower."""

from __future__ import annotations

from typing import TypeAlias

Operand: TypeAlias = "Value | int"

_FLOATS = {32: "float", 64: "double"}
_ORDERS = ("lt", "le", "gt", "ge")


def type_of(bits: int, kind: str) -> str:
    return _FLOATS[bits] if kind == "f" else f"i{bits}"


class Code:
    """One function's instructions."""

    def __init__(self, declarations: dict[str, str]) -> None:
        self.lines: list[str] = []
        self._declarations, self._count = declarations, 0

    def new_name(self) -> str:
        self._count += 1
        return f"t.{self._count}"  # Our own names have a point, which none in PTX has.

    def value(self, text: str, bits: int, kind: str) -> Value:
        name = "%" + self.new_name()
        self.lines.append(f"{name} = {text}")
        return Value(self, name, bits, kind)

    def constant(self, number: int, bits: int, kind: str = "u") -> Value:
        """A float is given by its bits."""
        text = str(number % (1 << bits))
        if kind == "f":
            text = f"bitcast (i{bits} {text} to {_FLOATS[bits]})"
        return Value(self, text, bits, kind)

    def call(self, name: str, arguments: list[Value], bits: int = 0, kind: str = "u") -> Value:
        """With no `bits`, it returns nothing."""
        result = type_of(bits, kind) if bits else "void"
        if name not in self._declarations:
            types = ", ".join(x.type for x in arguments)
            self._declarations[name] = f'declare {result} @"{name}"({types})'
        text = f'call {result} @"{name}"({", ".join(x.typed for x in arguments)})'
        if bits:
            return self.value(text, bits, kind)
        self.lines.append(text)
        return self.constant(0, 64)

    def load(self, pointer: str, bits: int, kind: str = "u") -> Value:
        return self.value(f"load {type_of(bits, kind)}, ptr {pointer}, align 1", bits, kind)

    def store(self, pointer: str, value: Value) -> None:
        self.lines.append(f"store {value.typed}, ptr {pointer}, align 1")

    def offset(self, pointer: str, size: int) -> str:
        if not size:
            return pointer
        return self.value(f"getelementptr i8, ptr {pointer}, i64 {size}", 64, "u").text

    def begin(self, label: str) -> None:
        """Starts a block, which the last one runs into."""
        self.lines.append(f'br label %"{label}"\n"{label}":')

    def branch(self, condition: Value, label: str) -> None:
        """Jumps, or else goes on."""
        after = self.new_name()
        self.lines.append(f'br {condition.typed}, label %"{label}", label %{after}\n{after}:')

    def end(self, terminator: str) -> None:
        self.lines.append(f"{terminator}\n{self.new_name()}:")


class Value:
    """Its `kind` is "f" for a float, and "s" or "u" for an integer."""

    __slots__ = ("bits", "code", "kind", "text")

    def __init__(self, code: Code, text: str, bits: int, kind: str) -> None:
        self.code, self.text, self.bits, self.kind = code, text, bits, kind

    @property
    def type(self) -> str:
        return type_of(self.bits, self.kind)

    @property
    def typed(self) -> str:
        return f"{self.type} {self.text}"

    def like(self, other: Operand) -> Value:
        if isinstance(other, Value):
            return other
        if self.kind == "f":
            return Value(self.code, f"{other}.0", self.bits, "f")
        return self.code.constant(other, self.bits, self.kind)

    def cast(self, instruction: str, bits: int, kind: str) -> Value:
        return self.code.value(f"{instruction} {self.typed} to {type_of(bits, kind)}", bits, kind)

    def view(self, kind: str) -> Value:
        """The same bits."""
        if (kind == "f") == (self.kind == "f"):
            return Value(self.code, self.text, self.bits, kind)
        return self.cast("bitcast", self.bits, kind)

    def to(self, bits: int) -> Value:
        """The same number, as far as it fits."""
        if bits == self.bits:
            return self
        if self.kind == "f":
            return self.cast("fpext" if bits > self.bits else "fptrunc", bits, "f")
        widening = "sext" if self.kind == "s" else "zext"
        return self.cast(widening if bits > self.bits else "trunc", bits, self.kind)

    def pointer(self) -> str:
        return self.code.value(f"inttoptr {self.typed} to ptr", 64, "u").text

    def apply(self, instruction: str, other: Operand) -> Value:
        text = f"{instruction} {self.typed}, {self.like(other).text}"
        return self.code.value(text, self.bits, self.kind)

    def intrinsic(self, name: str, *others: Operand) -> Value:
        suffix = f"{'f' if self.kind == 'f' else 'i'}{self.bits}"
        arguments = [self, *map(self.like, others)]
        return self.code.call(f"llvm.{name}.{suffix}", arguments, self.bits, self.kind)

    def compare(self, relation: str, other: Operand) -> Value:
        """By PTX's names: a float's is false with a NaN, unless it ends in "u"."""
        if self.kind == "f":
            special = {"num": "ord", "nan": "uno"}.get(relation)
            test = "fcmp " + (special or ("u" if relation[2:] else "o") + relation[:2])
        else:
            unsigned = {"lo": "ult", "ls": "ule", "hi": "ugt", "hs": "uge"}.get(relation)
            test = "icmp " + (unsigned or self.kind * (relation in _ORDERS) + relation)
        return self.code.value(f"{test} {self.typed}, {self.like(other).text}", 1, "u")

    def choose(self, chosen: Operand, other: Operand) -> Value:
        """Of a predicate."""
        model = chosen if isinstance(chosen, Value) else other
        assert isinstance(model, Value)
        text = f"select {self.typed}, {model.like(chosen).typed}, {model.like(other).typed}"
        return self.code.value(text, model.bits, model.kind)

    def least(self, other: Operand) -> Value:
        if self.kind == "f":
            return self.intrinsic("minnum", other)
        return self.compare("lt", other).choose(self, other)

    def most(self, other: Operand) -> Value:
        if self.kind == "f":
            return self.intrinsic("maxnum", other)
        return self.compare("gt", other).choose(self, other)

    def __add__(self, other: Operand) -> Value:
        return self.apply("fadd" if self.kind == "f" else "add", other)

    def __sub__(self, other: Operand) -> Value:
        return self.apply("fsub" if self.kind == "f" else "sub", other)

    def __mul__(self, other: Operand) -> Value:
        return self.apply("fmul" if self.kind == "f" else "mul", other)

    def __truediv__(self, other: Operand) -> Value:
        return self.apply(f"{self.kind}div", other)

    def __and__(self, other: Operand) -> Value:
        return self.apply("and", other)

    def __or__(self, other: Operand) -> Value:
        return self.apply("or", other)

    def __xor__(self, other: Operand) -> Value:
        return self.apply("xor", other)

    def __lshift__(self, other: Operand) -> Value:
        return self.apply("shl", other)

    def __rshift__(self, other: Operand) -> Value:
        return self.apply("ashr" if self.kind == "s" else "lshr", other)

    def __invert__(self) -> Value:
        return self ^ -1

    def __neg__(self) -> Value:
        if self.kind == "f":
            return self.code.value(f"fneg {self.typed}", self.bits, "f")
        return self.like(0) - self
