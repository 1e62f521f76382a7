"""One small product after another, modulo any m below 2**63, with sums of two words."""

from __future__ import annotations

from typing import Any

import numpy as np

from matmill.cpu.kernel import LONGEST_SIDE, CpuKernel
from matmill.cpu.kernels.batch import locate
from matmill.cpu.kernels.elements import Function, reader, writer
from matmill.cpu.kernels.intrinsics import high_word, inlined, sizes_reader, stack_array
from matmill.dtypes import DType

_WORD: DType = np.dtype(np.uint64)
_ZERO, _ONE = np.uint64(0), np.uint64(1)


def build(kernel: CpuKernel) -> Function:
    read_a, read_b = _residue_reader(kernel.a), _residue_reader(kernel.b)
    write, sizes = writer(kernel.out), sizes_reader(kernel.pinned)
    new_columns, new_row = stack_array(_WORD, LONGEST_SIDE**2), stack_array(_WORD, LONGEST_SIDE)

    def tiny_modular(a: Any, b: Any, out: Any, layout: Any, start: int, stop: int) -> None:
        s = sizes(layout)
        m = np.uint64(s.modulus)
        # What a unit of the low word, and of the high word, is worth.
        low_weight, high_weight = _weight(_ONE, m), _weight((_ZERO - m) % m, m)
        columns, row = new_columns(), new_row()
        while start < stop:
            at_a, at_b, at_out = locate(layout, start)
            run = min(stop - start, s.run - start % s.run)
            start += run
            for item in range(run):
                if item == 0 or s.b_step:
                    for p in range(s.k):
                        for j in range(s.n):
                            stored = b[at_b + p * s.b_row + j * s.b_col]
                            columns[j * s.k + p] = read_b(stored, low_weight, m)
                for i in range(s.m):
                    for p in range(s.k):
                        row[p] = read_a(a[at_a + i * s.a_row + p * s.a_col], low_weight, m)
                    for j in range(s.n):
                        low, high = _dot(row, columns, j * s.k, s.k, m)
                        total = _times(low, low_weight, m) + _times(high, high_weight, m)
                        out[at_out + i * s.out_row + j * s.out_col] = write(_below(total, m))
                at_a += s.a_step
                at_b += s.b_step
                at_out += s.out_step

    return tiny_modular


def _residue_reader(source: DType) -> Function:
    read, is_signed = reader(source, _WORD), source.kind == "i"

    def residue(stored: Any, one: Any, m: Any) -> Any:
        x = read(stored)
        if x < m:
            return x
        if is_signed and np.int64(x) < 0:
            return m - _ONE - _times(~x, one, m)
        return _times(x, one, m)

    return inlined(residue)


@inlined
def _dot(row: Any, columns: Any, at: int, length: int, m: Any) -> tuple[Any, Any]:
    """Of residues, as two words. Taking m from the high one changes nothing modulo m."""
    low = high = _ZERO
    for p in range(length):
        term = row[p] * columns[at + p]
        low += term
        high = _below(high + high_word(row[p], columns[at + p]) + np.uint64(low < term), m)
    return low, high


@inlined
def _weight(residue: Any, m: Any) -> tuple[Any, Any]:
    """With `residue * 2**64 // m`, by long division: LLVM would call a library for that."""
    quotient, rest = _ZERO, residue
    for _ in range(64):
        quotient = quotient + quotient + np.uint64(rest + rest >= m)
        rest = _below(rest + rest, m)
    return residue, quotient


@inlined
def _times(x: Any, weight: tuple[Any, Any], m: Any) -> Any:
    """Any word times a weight, modulo m, by Shoup's method: the quotient is at most one short."""
    return _below(x * weight[0] - high_word(x, weight[1]) * m, m)


@inlined
def _below(x: Any, m: Any) -> Any:
    """`x % m`, for x below 2m."""
    return min(x, x - m)
