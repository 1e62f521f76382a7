"""How `fused` cuts a type and reads an operand: the Python side of words.cuh and loader.cuh."""

from __future__ import annotations

from dataclasses import dataclass

from matmill.dtypes import FLOAT32, HALVES, is_integer
from matmill.kernels.spec import Layout, Spec
from matmill.kernels.tensor_core.schemes import limb_pairs
from matmill.problem import SECTOR_BYTES, VECTOR_BYTES, ceil_div
from matmill.runtime.program import Constant
from matmill.strategy import UnsuitableError

MMA_WORDS = 8  # Of K, in one instruction.


@dataclass(frozen=True)
class Words:
    planes: int
    per_word: int
    products: int  # Pairs of planes that are multiplied, at most.
    drifts: bool = False  # A long sum in one accumulator would.
    word_bytes: int = 4

    @property
    def are_pieces(self) -> bool:
        """Of float32, which takes three."""
        return self.planes % 3 == 0

    @classmethod
    def of(cls, p: Spec) -> Words:
        a, b, result = p.a.dtype, p.b.dtype, p.dtype
        size = a.itemsize
        if p.is_modular:
            raise UnsuitableError("it takes no modulus")
        if a == b == result and a.kind == "b":
            return cls(1, 4, 1)
        are_limbs = all(x.kind in "iu" for x in (a, b, result)) and size == b.itemsize
        if are_limbs and (size == result.itemsize or size < result.itemsize <= 4):
            return cls(size, 4, limb_pairs(size, size, result.itemsize))
        if a == b and a in HALVES and result in (a, FLOAT32):
            return cls(1, 2, 1, result == FLOAT32)
        if a == b == result and not is_integer(a):
            parts = 2 if a.kind == "c" else 1
            if size == 4 * parts:
                return cls(3 * parts, 2, 6 * parts**2, True)
            return cls(parts, 1, parts**2, True, 8)
        raise UnsuitableError(f"it does not multiply {a} by {b} as {result}")


@dataclass(frozen=True)
class Feed:
    """An operand is loaded in runs of `width` neighbours, which lie along K or across it."""

    words: Words
    size: int  # Of an element.
    along_k: bool
    width: int
    is_aligned: bool

    @classmethod
    def of(cls, x: Layout, words: Words) -> Feed:
        size, along_k = x.dtype.itemsize, x.by_rows
        if not x.alignment:
            raise UnsuitableError("it needs operands whose rows or columns are contiguous")
        vector = VECTOR_BYTES // size
        width = max(vector, words.per_word) if along_k else min(vector, 4)
        if x.length_divisor % width == 0 and x.vector_width(width) == min(width, vector):
            return cls(words, size, along_k, width, True)
        narrow = (8 // size if along_k else 4) * (size < 4)
        return cls(words, size, along_k, narrow or (words.per_word if along_k else 1), False)

    def runs(self, lines: int, depth: int, threads: int) -> int:
        """What each thread loads of a slice: 0 where a row has more runs than threads."""
        per_word = self.words.per_word
        inner, outer = (depth * per_word, lines) if self.along_k else (lines, depth)
        rows_at_once = threads // (inner // self.width)
        return rows_at_once and ceil_div(outer, rows_at_once) * (1 if self.along_k else per_word)

    @property
    def needs_shift(self) -> bool:
        return self.size < 4 and not self.is_aligned

    @property
    def registers_each(self) -> int:
        return self.width * self.size // 4 + self.needs_shift

    @property
    def loads_each(self) -> int:
        if self.is_aligned:
            return ceil_div(self.width * self.size, VECTOR_BYTES)
        return self.registers_each if self.needs_shift else self.width

    def shared_bytes(self, lines: int, depth: int) -> int:
        """Of a `Slice`."""
        planes, size = self.words.planes, self.words.word_bytes
        if self.along_k:
            return planes * lines * (depth + 4) * size
        return planes * depth * (lines * size // SECTOR_BYTES | 1) * SECTOR_BYTES

    def constants(self, name: str) -> dict[str, Constant]:
        return {
            f"{name}_ALONG_K": self.along_k,
            f"{name}_WIDTH": self.width,
            f"{name}_ALIGNED": self.is_aligned,
        }
