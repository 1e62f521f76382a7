"""Multiplies packed panels. Each item of work is one block of the result, over all of K.

The micro-kernel keeps a tile of the result in registers for DEPTH words of K, and then adds it to
the block's totals. So every sum takes the same steps, whatever the other sizes are.
"""

from __future__ import annotations

import itertools
from typing import Any

from llvmlite import ir

from matmill.cpu.kernel import CpuKernel
from matmill.cpu.kernels.builder import INT32, Builder, Index, like, type_of
from matmill.cpu.lanes import (
    ANY_BITS,
    BLOCK_BYTES,
    BLOCK_ROWS,
    BYTES,
    DEPTH,
    INSTRUCTION_SETS,
    LANES,
    ODD_BITS,
    SHORTS,
    WIDENED_INTS,
)
from matmill.dtypes import FLOAT16, is_bfloat16

_PAIR_PRODUCTS = {64: "llvm.x86.avx512.pmaddw.d.512", 32: "llvm.x86.avx2.pmadd.wd"}


def write(code: Builder, kernel: CpuKernel) -> None:
    _Multiplier(code, kernel).write()


class _Multiplier:
    def __init__(self, code: Builder, kernel: CpuKernel) -> None:
        self.code, self.out = code, kernel.out
        self.lanes = LANES[kernel.name.partition(".")[2]]
        self.isa = INSTRUCTION_SETS[kernel.instructions]
        self.rows, self.cols = self.isa.rows, self.isa.cols(self.lanes)
        self.word = type_of(self.lanes.word)
        self.vector = ir.VectorType(self.word, self.cols // 2)
        self.total = type_of(kernel.dtype)
        self.total_vector = ir.VectorType(self.total, self.cols // 2)
        self.totals = code.local(self.total, BLOCK_ROWS * BLOCK_BYTES // kernel.dtype.itemsize)

    def write(self) -> None:
        code, rows, cols = self.code, self.rows, self.cols
        a, b, out, layout = code.pointers
        m, n, words, self.row_stride, self.col_stride, high, wide, flip, is_lower = code.numbers(
            layout, 9
        )
        down, across = (m + high - 1) // high, (n + wide - 1) // wide
        with code.loop(code.start, code.stop) as item:
            top, left = item % down * high, item // down % across * wide
            matrix = item // (down * across)
            at_a, at_b, at_out = (code.number(layout, matrix * 3 + (9 + i)) for i in range(3))
            with (
                code.loop(0, words, DEPTH) as first,
                code.loop(left, (left + wide).at_most(n), cols) as col,
            ):
                depth = (words - first).at_most(DEPTH)
                y = code.at(b, self.word, at_b + col * words + first * cols)
                start = self.unflipping(code.resize(flip.value, 32), y, depth)
                with (
                    code.loop(top, (top + high).at_most(m), rows) as row,
                    code.if_then(code.or_(is_lower.is_("==", 0), col.is_("<", row + rows))),
                ):
                    x = code.at(a, self.word, at_a + row * words + first * rows)
                    tile = code.at(
                        self.totals, self.total, (col - left) * high + (row - top) * cols
                    )
                    self.add_to(tile, self.micro_kernel(x, y, depth, start), first.is_("==", 0))
                    with code.if_then((first + depth).is_("==", words)):
                        corner = at_out + row * self.row_stride + col * self.col_stride
                        self.store(tile, code.at(out, type_of(self.out), corner), m - row, n - col)

    def micro_kernel(self, x: Any, y: Any, depth: Index, start: list[Any]) -> list[Any]:
        """Where `x` is a word, and not a panel's address, the tile is one row of that."""
        code, is_panel = self.code, x.type != self.word
        sums = [code.local(self.vector) for _ in range(2 * (self.rows if is_panel else 1))]
        for place, value in zip(sums, itertools.cycle(start)):
            code.write(place, value)
        with code.loop(0, depth) as k:
            halves = [code.read(code.at(y, self.vector, k * 2 + j), self.vector) for j in range(2)]
            for i in range(len(sums) // 2):
                word = (
                    code.read(code.at(x, self.word, k * self.rows + i), self.word)
                    if is_panel
                    else x
                )
                spread = code.splat(word, self.vector.count)
                for place, half in zip(sums[2 * i :], halves, strict=False):
                    code.write(
                        place, self.multiply_add(code.read(place, self.vector), spread, half)
                    )
        return [code.read(place, self.vector) for place in sums]

    def unflipping(self, flip: Any, y: Any, depth: Index) -> list[Any]:
        """What sums start from: it takes away what adding 128 to A's bytes adds."""
        zeros = [self.vector(None)] * 2
        if self.lanes is not BYTES:
            return zeros
        return [self.code.sub(zeros[0], x) for x in self.micro_kernel(flip, y, depth, zeros)]

    def multiply_add(self, total: Any, x: Any, y: Any) -> Any:
        code, lanes, size = self.code, self.lanes, self.isa.vector_bytes
        if lanes.word.kind == "f":
            name = f"llvm.fmuladd.v{self.vector.count}f{8 * lanes.word.itemsize}"
            return code.intrinsic(name, x, y, total)
        if lanes in (ANY_BITS, ODD_BITS):
            return self.add(total, code.and_(x, y))
        if lanes in (BYTES, SHORTS) and self.isa.has_vnni:
            name = "vpdpbusd" if lanes is BYTES else "vpdpwssd"
            return code.intrinsic(f"llvm.x86.avx512.{name}.{8 * size}", total, x, y)
        if lanes is SHORTS and size in _PAIR_PRODUCTS:
            pairs = (code.bitcast(z, ir.VectorType(ir.IntType(16), size // 2)) for z in (x, y))
            return code.add(total, code.intrinsic(_PAIR_PRODUCTS[size], *pairs, result=self.vector))
        if lanes is WIDENED_INTS:
            x, y = (code.resize(code.resize(z, 32), 64, is_signed=True) for z in (x, y))
        return code.add(total, code.mul(x, y))

    def add(self, x: Any, y: Any) -> Any:
        code = self.code
        plain = code.fadd if self.lanes.word.kind == "f" else code.add
        add: Any = {ANY_BITS: code.or_, ODD_BITS: code.xor}.get(self.lanes, plain)
        return add(x, y)

    def add_to(self, tile: Any, sums: list[Any], is_first: Any) -> None:
        code = self.code
        if self.total != self.word:
            sums = [code.resize(x, self.total.width, is_signed=True) for x in sums]
        places = [code.at(tile, self.total_vector, i) for i in range(len(sums))]
        with code.if_else(is_first) as (first, later):
            with first:
                for place, value in zip(places, sums, strict=True):
                    code.write(place, value)
            with later:
                for place, value in zip(places, sums, strict=True):
                    code.write(place, self.add(code.read(place, self.total_vector), value))

    def store(self, tile: Any, out: Any, rows: Index, cols: Index) -> None:
        code, element = self.code, type_of(self.out)
        is_whole = code.and_(self.col_stride.is_("==", 1), cols.is_(">=", self.cols))
        with code.loop(0, rows.at_most(self.rows)) as i:
            source = code.at(tile, self.total, i * self.cols)
            target = code.at(out, element, i * self.row_stride)
            with code.if_else(is_whole) as (at_once, singly):
                with at_once:
                    row = code.read(source, ir.VectorType(self.total, self.cols))
                    code.write(target, self.finished(row))
                with singly, code.loop(0, cols.at_most(self.cols)) as j:
                    value = self.finished(code.read(code.at(source, self.total, j), self.total))
                    code.write(code.at(target, element, j * self.col_stride), value)

    def finished(self, x: Any) -> Any:
        code, out = self.code, self.out
        if out == FLOAT16:
            return code.fptrunc(x, like(x, type_of(out)))
        if is_bfloat16(out):
            bits = code.bitcast(x, like(x, INT32))
            odd = code.and_(code.lshr(bits, bits.type(16)), bits.type(1))
            nearest = code.lshr(code.add(bits, code.add(odd, bits.type(0x7FFF))), bits.type(16))
            is_nan = code.fcmp_unordered("!=", x, x)
            return code.resize(code.select(is_nan, bits.type(0x7FC0), nearest), 16)
        if out.kind == "f":
            return x
        if self.lanes is ANY_BITS:
            x = code.icmp_unsigned("!=", x, x.type(0))
        elif self.lanes is ODD_BITS:
            for shift in (16, 8, 4, 2, 1):
                x = code.xor(x, code.lshr(x, x.type(shift)))
            x = code.resize(x, 1)
        return code.resize(x, 8 * out.itemsize)
