"""Kernels that are written in vectors, straight in LLVM's IR. They compile ten times as fast."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from llvmlite import ir

from matmill.dtypes import FLOAT16, DType

INT32, INT64 = ir.IntType(32), ir.IntType(64)
_POINTER = ir.PointerType()
_FLOATS = {4: ir.FloatType(), 8: ir.DoubleType()}


def type_of(dtype: DType) -> Any:
    """bfloat16 and bool are bits."""
    if dtype.kind == "f" and dtype.itemsize > 2:
        return _FLOATS[dtype.itemsize]
    return ir.HalfType() if dtype == FLOAT16 else ir.IntType(8 * dtype.itemsize)


def like(value: Any, element: Any) -> Any:
    """The type with as many elements as a value has."""
    is_vector = isinstance(value.type, ir.VectorType)
    return ir.VectorType(element, value.type.count) if is_vector else element


class Index:
    """A 64-bit integer of a kernel, with Python's operators."""

    def __init__(self, code: Builder, value: Any) -> None:
        self.code, self.value = code, value

    def _apply(self, name: str, other: Index | int) -> Index:
        return Index(self.code, getattr(self.code, name)(self.value, raw(other)))

    def __add__(self, other: Index | int) -> Index:
        return self._apply("add", other)

    def __sub__(self, other: Index | int) -> Index:
        return self._apply("sub", other)

    def __mul__(self, other: Index | int) -> Index:
        return self._apply("mul", other)

    def __floordiv__(self, other: Index | int) -> Index:
        return self._apply("udiv", other)

    def __mod__(self, other: Index | int) -> Index:
        return self._apply("urem", other)

    def is_(self, relation: str, other: Index | int) -> Any:
        return self.code.icmp_signed(relation, self.value, raw(other))

    def at_most(self, other: Index | int) -> Index:
        return self.code.choose(self.is_("<", other), self, other)


def raw(x: Index | int) -> Any:
    return x.value if isinstance(x, Index) else INT64(x)


class Builder(ir.IRBuilder):  # type: ignore[misc]
    """A module with one function, which has the parameters of `compiler.Entry`."""

    def __init__(self, symbol: str) -> None:
        signature = ir.FunctionType(ir.VoidType(), [_POINTER] * 4 + [INT64] * 2)
        function = ir.Function(ir.Module(), signature, symbol)
        super().__init__(function.append_basic_block())
        self.pointers = function.args[:4]
        self.start, self.stop = (Index(self, x) for x in function.args[4:])

    def numbers(self, pointer: Any, count: int) -> list[Index]:
        return [self.number(pointer, index) for index in range(count)]

    def number(self, pointer: Any, index: Index | int) -> Index:
        return Index(self, self.read(self.at(pointer, INT64, index), INT64))

    def choose(self, condition: Any, chosen: Index | int, other: Index | int) -> Index:
        return Index(self, self.select(condition, raw(chosen), raw(other)))

    def at(self, pointer: Any, element: Any, index: Index | int) -> Any:
        return self.gep(pointer, [raw(index)], source_etype=element)

    def read(self, pointer: Any, kind: Any) -> Any:
        return self.load(pointer, align=1, typ=kind)

    def write(self, pointer: Any, value: Any) -> None:
        self.store(value, pointer, align=1)

    def local(self, kind: Any, count: int = 1) -> Any:
        with self.goto_entry_block():
            self.position_at_start(self.block)
            pointer = self.alloca(kind, count if count > 1 else None)
        pointer.type, pointer.align = _POINTER, 64
        return pointer

    def splat(self, value: Any, count: int) -> Any:
        first = self.insert_element(ir.VectorType(value.type, count)(None), value, INT32(0))
        return self.pick(first, [0] * count)

    def pick(self, vector: Any, indices: Sequence[int]) -> Any:
        return self.shuffle_vector(
            vector, vector, ir.VectorType(INT32, len(indices))(list(indices))
        )

    def resize(self, value: Any, bits: int, *, is_signed: bool = False) -> Any:
        """Of integers."""
        width = getattr(value.type, "element", value.type).width
        convert = self.trunc if width > bits else self.sext if is_signed else self.zext
        return value if width == bits else convert(value, like(value, ir.IntType(bits)))

    def intrinsic(self, name: str, *arguments: Any, result: Any = None) -> Any:
        """By default it gives the type of its first argument."""
        signature = ir.FunctionType(result or arguments[0].type, [x.type for x in arguments])
        known = self.module.globals.get(name)
        return self.call(known or ir.Function(self.module, signature, name), arguments)

    @contextlib.contextmanager
    def loop(self, start: Index | int, stop: Index | int, step: Index | int = 1) -> Iterator[Index]:
        before, (test, body, after) = self.block, [self.append_basic_block() for _ in range(3)]
        self.branch(test)
        self.position_at_end(test)
        index = Index(self, self.phi(INT64))
        index.value.add_incoming(raw(start), before)
        self.cbranch(index.is_("<", stop), body, after)
        self.position_at_end(body)
        yield index
        index.value.add_incoming((index + step).value, self.block)
        self.branch(test)
        self.position_at_end(after)
