"""Packs an operand into panels of a few lines, in the order that the micro-kernel reads them.

A panel has, for each word of K in turn, that word of each of its lines. What lies past K or past
the last line is zero. Each item of work is one panel.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from matmill.cpu.kernel import CpuKernel
from matmill.cpu.kernels.builder import Builder, Index, like, type_of
from matmill.cpu.lanes import LANES, ODD_BITS
from matmill.dtypes import FLOAT16, is_bfloat16

_WORDS_AT_ONCE = 8


def write(code: Builder, kernel: CpuKernel) -> None:
    _Packer(code, kernel).write()


class _Packer:
    def __init__(self, code: Builder, kernel: CpuKernel) -> None:
        self.code, self.dtype, self.lanes = code, kernel.a, LANES[kernel.name.partition(".")[2]]
        self.width, self.per_word = kernel.pinned.n or 0, self.lanes.per_word
        self.element, self.word = type_of(self.dtype), type_of(self.lanes.word)
        self.bits = 8 * self.lanes.word.itemsize // self.per_word
        layout = code.numbers(code.pointers[3], 5)
        self.lines, self.k, self.line_stride, self.k_stride, flip = layout
        self.flip = code.resize(flip.value, 32)

    def write(self) -> None:
        code, width, (source, starts, packed, _) = self.code, self.width, self.code.pointers
        words = (self.k + self.per_word - 1) // self.per_word
        panels = (self.lines + width - 1) // width
        done = code.local(ir.IntType(64))
        with code.loop(code.start, code.stop) as item:
            line = item % panels * width
            offset = code.number(starts, item // panels) + line * self.line_stride
            self.source = code.at(source, self.element, offset)
            self.panel = code.at(packed, self.word, item * words * width)
            lines = (self.lines - line).at_most(width)
            with code.if_then(lines.is_("<", width)), code.loop(0, words) as word:
                code.write(self.place(word, 0), ir.VectorType(self.word, width)(None))
            are_neighbours = code.and_(self.line_stride.is_("==", 1), lines.is_("==", width))
            with code.if_else(are_neighbours) as (across, other):
                with across:
                    code.write(done, self.across_k().value)
                with other:
                    code.write(done, self.along_k(lines).value)
            self.singly(code.number(done, 0), words, lines)

    def across_k(self) -> Index:
        """Where neighbouring lines are neighbours in memory. Returns the words that it has done."""
        code, words = self.code, self.k // self.per_word
        with code.loop(0, words) as word:
            rows = [
                self.read(0, word * self.per_word + j, self.width) for j in range(self.per_word)
            ]
            for j, row in enumerate(rows if self.per_word > 1 else ()):
                shifted = code.shl(wide := code.resize(row, 32), wide.type(j * self.bits))
                rows[0] = code.or_(rows[0], shifted) if j else shifted
            code.write(self.place(word, 0), self.flipped(rows[0]))
        return words

    def along_k(self, lines: Index) -> Index:
        code, at_once = self.code, 2 if self.bits == 1 else _WORDS_AT_ONCE
        words = code.choose(
            self.k_stride.is_("==", 1), self.k // (self.per_word * at_once) * at_once, 0
        )
        with code.loop(0, words, at_once) as word, code.loop(0, lines) as line:
            run = self.read(line, word * self.per_word, self.per_word * at_once)
            run = self.flipped(code.bitcast(run, ir.VectorType(self.word, at_once)))
            for i in range(at_once):
                code.write(self.place(word + i, line), code.extract_element(run, ir.IntType(32)(i)))
        return words

    def singly(self, first: Index, words: Index, lines: Index) -> None:
        code, total = self.code, self.code.local(self.word)
        with code.loop(first, words) as word, code.loop(0, lines) as line:
            if self.per_word == 1:
                code.write(total, self.read(line, word, 1))
            else:
                code.write(total, self.word(0))
                k = word * self.per_word
                with code.loop(0, (self.k - k).at_most(self.per_word)) as j:
                    value = code.resize(self.read(line, k + j, 1), 32)
                    shifted = code.shl(value, code.resize((j * self.bits).value, 32))
                    code.write(total, code.or_(code.read(total, self.word), shifted))
            code.write(self.place(word, line), self.flipped(code.read(total, self.word)))

    def place(self, word: Index, line: Index | int) -> Any:
        return self.code.at(self.panel, self.word, word * self.width + line)

    def flipped(self, words: Any) -> Any:
        """Signed bytes of A are made unsigned, by adding 128."""
        if self.bits != 8:
            return words
        count = getattr(words.type, "count", 0)
        return self.code.xor(words, self.code.splat(self.flip, count) if count else self.flip)

    def read(self, line: Index | int, k: Index, count: int) -> Any:
        """So many neighbours in memory, each as its part of a word."""
        code, dtype = self.code, self.dtype
        pointer = code.at(self.source, self.element, self.line_stride * line + k * self.k_stride)
        x = code.read(pointer, ir.VectorType(self.element, count) if count > 1 else self.element)
        if dtype == FLOAT16:
            return code.fpext(x, like(x, self.word))
        if is_bfloat16(dtype):
            return code.bitcast(
                code.shl(wide := code.resize(x, 32), wide.type(16)), like(x, self.word)
            )
        if dtype.kind == "f":
            return x
        if dtype.kind == "b" or (self.bits == 1 and self.lanes is not ODD_BITS):
            x = code.icmp_unsigned("!=", x, x.type(0))
        return code.resize(x, self.bits, is_signed=dtype.kind == "i")
