"""The kinds of arithmetic and the instruction sets that the packed product's kernels are for."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from matmill.dtypes import DType

DEPTH = 256  # Words of K that are summed in registers, before they are added to the totals.
BLOCK_ROWS, BLOCK_BYTES = 192, 1024  # The most rows of a block of totals, and the bytes of each.


class Lanes(NamedTuple):
    """What one lane of a vector holds: a word of `per_word` neighbours along K."""

    name: str
    word: DType
    per_word: int
    instructions: float = 1  # For a vector of products, as multiples of a float's one.


ANY_BITS = Lanes("any", np.dtype(np.int32), 32)  # Bool.
ODD_BITS = Lanes("odd", np.dtype(np.int32), 32)  # Modulo 2.
BYTES = Lanes("bytes", np.dtype(np.int32), 4)  # Unsigned in A, and signed in B.
SHORTS = Lanes("shorts", np.dtype(np.int32), 2)
INTS = Lanes("ints", np.dtype(np.int32), 1, 1.3)
WIDENED_INTS = Lanes("widened", np.dtype(np.int64), 1, 1.3)
LONGS = Lanes("longs", np.dtype(np.int64), 1, 1.6)
FLOATS = Lanes("floats", np.dtype(np.float32), 1)
DOUBLES = Lanes("doubles", np.dtype(np.float64), 1)

LANES = {
    x.name: x
    for x in (ANY_BITS, ODD_BITS, BYTES, SHORTS, INTS, WIDENED_INTS, LONGS, FLOATS, DOUBLES)
}


class InstructionSet(NamedTuple):
    name: str
    vector_bytes: int
    rows: int  # Of the register tile, which is two vectors wide.
    features: frozenset[str]  # By LLVM's names.

    @property
    def has_vnni(self) -> bool:
        """Without it bytes are multiplied as shorts, since `vpmaddubsw` saturates."""
        return "vnni" in self.name

    def cols(self, lanes: Lanes) -> int:
        return 2 * self.vector_bytes // lanes.word.itemsize


_AVX2 = frozenset({"avx2", "fma"})
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}

#: The best first.
INSTRUCTION_SETS = {
    x.name: x
    for x in (
        InstructionSet("avx512-vnni", 64, 12, _AVX512 | {"avx512vnni"}),
        InstructionSet("avx512", 64, 12, _AVX512),
        InstructionSet("avx2-vnni", 32, 6, _AVX2 | {"avxvnni"}),
        InstructionSet("avx2", 32, 6, _AVX2),
        InstructionSet("portable", 16, 6, frozenset()),
    )
}
