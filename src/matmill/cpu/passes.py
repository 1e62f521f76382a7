"""The two passes of a packed product, packing and multiplying, worked out once for each layout."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from matmill.arrays.numpy_arrays import address_of
from matmill.cpu import compiler, rates
from matmill.cpu.compiled import threads_for
from matmill.cpu.kernel import NOTHING_PINNED, CpuKernel
from matmill.cpu.lanes import BLOCK_BYTES, BLOCK_ROWS, InstructionSet, Lanes
from matmill.cpu.layouts import Array
from matmill.dtypes import is_integer
from matmill.problem import ArraySpec, ceil_div, round_up
from matmill.runtime.cpu import share_out, this_cpu

_CACHE_LINE = 64
_SIGN_BITS = 0x80808080
_MOST_KEPT_MATRICES = 1000  # Passes list where each matrix starts, so more would hold memory.


class Arithmetic(NamedTuple):
    isa: InstructionSet
    lanes: Lanes
    flips: bool  # A's bytes are signed, and the instruction takes them as unsigned.


class _Part(NamedTuple):
    entry: compiler.Entry
    layout: Array
    items: int


def multiply(arithmetic: Arithmetic, a: Array, b: Array, out: Array, is_lower: bool) -> None:
    make = _kept_passes if math.prod(out.shape[:-2]) <= _MOST_KEPT_MATRICES else _Passes
    x, y, z = (ArraySpec(each.shape, each.strides, each.dtype) for each in (a, b.mT, out))
    make(arithmetic, x, y, z, is_lower).run(a, b, out)


class _Passes:
    """`b` is transposed, so that both operands are lines of K."""

    def __init__(
        self, arithmetic: Arithmetic, a: ArraySpec, b: ArraySpec, out: ArraySpec, is_lower: bool
    ) -> None:
        (isa, lanes, flips), (*batch, m, n) = arithmetic, out.shape
        rows, cols, count = isa.rows, isa.cols(lanes), math.prod(batch)
        words, flip = ceil_div(a.shape[-1], lanes.per_word), _SIGN_BITS * flips
        sides = (a, round_up(m, rows) * words), (b, round_up(n, cols) * words)
        self._bytes = [
            round_up(math.prod(x.shape[:-2]) * each * lanes.word.itemsize, _CACHE_LINE)
            for x, each in sides
        ]
        self._starts = _starts(a), _starts(b)
        self._packing = _packing(arithmetic, a, rows, flip), _packing(arithmetic, b, cols, 0)
        self._packers = threads_for(rates.memory_seconds(sum(self._bytes), 1), this_cpu())
        seconds = rates.micro_kernel_seconds(count, m, n, words, lanes, isa)
        self._threads = threads_for(seconds, this_cpu())

        size = out.dtype.itemsize
        is_long = size == 8 and lanes.per_word < 32 and lanes.word.kind == "i"
        total = np.dtype(np.int64) if is_long else lanes.word
        high, wide = _block(count, m, n, rows, cols, BLOCK_BYTES // total.itemsize, self._threads)
        packed = (
            each * np.arange(math.prod(x.shape[:-2])).reshape(x.shape[:-2]) for x, each in sides
        )
        starts = np.stack(np.broadcast_arrays(*packed, _starts(out)), -1).ravel()
        steps = (step // size for step in out.strides[-2:])
        layout = np.concatenate([[m, n, words, *steps, high, wide, flip, is_lower], starts])
        stored = np.dtype(f"u{size}") if is_integer(out.dtype) else out.dtype
        kernel = CpuKernel(
            f"packed.{lanes.name}", lanes.word, lanes.word, total, stored, instructions=isa.name
        )
        blocks = count * ceil_div(m, high) * ceil_div(n, wide)
        self._multiplying = _Part(compiler.load(kernel), layout, blocks)

    def run(self, a: Array, b: Array, out: Array) -> None:
        scratch = np.empty(sum(self._bytes) + _CACHE_LINE, np.uint8)
        x = round_up(address_of(scratch), _CACHE_LINE)
        y = x + self._bytes[0]
        sides = zip(self._packing, (a, b), self._starts, (x, y), strict=True)
        packing = [(part, address_of(z), address_of(starts), to) for part, z, starts, to in sides]
        _share_out(packing, self._packers)
        _share_out([(self._multiplying, x, y, address_of(out))], self._threads)


_kept_passes = functools.lru_cache(256)(_Passes)


def _packing(arithmetic: Arithmetic, x: ArraySpec, width: int, flip: int) -> _Part:
    (isa, lanes, _), (*batch, lines, k) = arithmetic, x.shape
    pinned, word = NOTHING_PINNED._replace(n=width), lanes.word
    kernel = CpuKernel(f"pack.{lanes.name}", x.dtype, word, word, word, pinned, isa.name)
    steps = (step // x.dtype.itemsize for step in x.strides[-2:])
    layout = np.array([lines, k, *steps, flip], np.int64)
    return _Part(compiler.load(kernel), layout, math.prod(batch) * ceil_div(lines, width))


def _share_out(calls: list[tuple[_Part, int, int, int]], threads: int) -> None:
    """Each is a part and its three addresses. Threads are woken once for them all."""

    def work(start: int, stop: int) -> None:
        for (entry, layout, items), x, y, z in calls:
            entry(x, y, z, address_of(layout), start * items // most, stop * items // most)

    most = max(call[0].items for call in calls)
    share_out(work, most, threads)


def _starts(x: ArraySpec) -> Array:
    """Where each matrix begins, in elements."""
    axes = zip(x.shape[:-2], x.strides[:-2], strict=True)
    offsets = (np.arange(size, dtype=np.int64) * (step // x.dtype.itemsize) for size, step in axes)
    return np.asarray(functools.reduce(np.add.outer, offsets))


def _block(
    count: int, m: int, n: int, rows: int, cols: int, widest: int, threads: int
) -> tuple[int, int]:
    """As large as leaves each thread several."""
    high, wide = BLOCK_ROWS, widest
    while threads > 1 and count * ceil_div(m, high) * ceil_div(n, wide) < 6 * threads:
        if high > 4 * rows and (high >= wide or wide == cols):
            high //= 2
        elif wide > cols:
            wide //= 2
        else:
            break
    return high, wide
