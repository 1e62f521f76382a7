"""The packed product on the CPU: panels, a register-tile micro-kernel, and threads."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass

import numpy as np

from matmill.arrays.numpy_arrays import address_of, without_repeats
from matmill.cpu import compiler, lanes, rates
from matmill.cpu.compiled import CompiledStrategy, KernelWork, threads_for
from matmill.cpu.kernel import NOTHING_PINNED, CpuKernel
from matmill.cpu.lanes import INSTRUCTION_SETS, InstructionSet, Lanes
from matmill.cpu.layouts import Array, problem_of, views
from matmill.dtypes import FLOAT32, HALVES, DType, accumulator, is_device_dtype, is_integer
from matmill.panels import OUT, A, B, Panels
from matmill.problem import Problem, ceil_div, round_up
from matmill.runtime.cpu import share_out, this_cpu
from matmill.strategy import UnsuitableError

_LONGEST_K = 1 << 15  # A longer one is summed in parts of this, so that a panel stays small.
_LEAST_SCRATCH, _MOST_SCRATCH = 1 << 20, 28 << 20  # malloc reuses a block of up to 32 MiB.
_SHORTEST_TRIANGLE_K = 512  # Below it, mirroring costs what is saved.
_CACHE_LINE = 64
_SIGN_BITS = 0x80808080

Range = tuple[int, int]


@dataclass(frozen=True)
class CpuPacked(CompiledStrategy):
    """Packed panels and a register tile. Small integers take narrow instructions, and bool bits.

    Its estimate assumes that integers fill their type's range: small values are faster.

    Args:
        instructions: "avx512-vnni", "avx512", "avx2-vnni", "avx2" or "portable". By default, the
            first of these that the CPU has.
    """

    name = "cpu-packed"
    summary = "packed panels and a register tile, in the CPU's widest vectors"
    _compile_share = 0.15

    instructions: str | None = None

    def __post_init__(self) -> None:
        if self.instructions not in (None, *INSTRUCTION_SETS):
            raise ValueError(
                f"instructions={self.instructions!r} is not possible: "
                f"use {list(INSTRUCTION_SETS)}, or None"
            )

    def _check_types(self, problem: Problem) -> None:
        if not all(map(is_device_dtype, (problem.a.dtype, problem.b.dtype, problem.dtype))):
            raise UnsuitableError("it takes no objects or long doubles")
        if problem.modulus > 2:
            raise UnsuitableError("it takes no modulus but 2")
        if (
            self.instructions
            and INSTRUCTION_SETS[self.instructions] not in compiler.instruction_sets_here()
        ):
            raise UnsuitableError(f"this CPU has no {self.instructions}")

    def _arrange(self, problem: Problem) -> KernelWork:
        p, best = problem.folded(), INSTRUCTION_SETS["avx512-vnni"]
        ranges = _type_range(p.a.dtype), _type_range(p.b.dtype)
        chosen = _lanes_for(p.dtype, p.modulus, best, *ranges)
        kernel = CpuKernel("packed", p.a.dtype, p.b.dtype, p.dtype, p.out.dtype)
        tiles = p.count * ceil_div(p.m, best.rows) * ceil_div(p.n, best.cols(chosen))
        return KernelWork(p, kernel, tiles, rates.packed_seconds(p, chosen, best))

    def _skips_upper(self, problem: Problem) -> bool:
        return problem.k >= _SHORTEST_TRIANGLE_K and problem.dtype.kind != "c"

    def _multiply(
        self, a: Array, b: Array, dtype: DType, modulus: int, out: Array, is_lower: bool = False
    ) -> None:
        isa = (
            INSTRUCTION_SETS[self.instructions]
            if self.instructions
            else compiler.instruction_sets_here()[0]
        )
        p = problem_of(a, b, dtype, out, modulus)
        if not (is_lower or dtype.kind == "c"):  # Swapping complex operands would change the bits.
            p = p.folded()
        a, b, out = views(p, a, b, out)
        chosen = _lanes_for(dtype, modulus, isa, _type_range(a.dtype), _type_range(b.dtype))
        ranges = _type_range(a.dtype), _type_range(b.dtype)
        if (
            dtype.kind in "iu"
            and not modulus
            and chosen is not _lanes_for(dtype, 0, isa, (0, 0), (0, 0))
        ):
            ranges = _value_range(a), _value_range(b)
            chosen = _lanes_for(dtype, 0, isa, *ranges)
        product = _Product(isa, chosen, chosen is lanes.BYTES and ranges[0][0] < 0, dtype)
        panels = product.panels(p)
        for _, along_k in itertools.groupby(panels, lambda panel: panel[0][:-1]):
            starts = [start for start, _ in along_k]
            target = out[panels.index(OUT, starts[0])]
            below = starts[0][-3] - starts[0][-2]
            if not is_lower or below + target.shape[-2] > 0:
                terms = [(a[panels.index(A, x)], b[panels.index(B, x)]) for x in starts]
                product.sum_terms(terms, target, is_lower=is_lower and not below)


def _type_range(dtype: DType) -> Range:
    if dtype.kind in "iu":
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return (0, 1) if dtype.kind == "b" else (-(2**63), 2**64)


def _value_range(x: Array) -> Range:
    """One row's is quick to find, and shows most operands that are wide."""
    if x.dtype.kind not in "iu":
        return _type_range(x.dtype)
    row = x[(0,) * (x.ndim - 1)][:256]
    if max(-int(row.min()), int(row.max())) > 2 ** (4 * x.itemsize):
        return _type_range(x.dtype)
    stored = without_repeats(x)
    return int(stored.min()), int(stored.max())


def _lanes_for(dtype: DType, modulus: int, isa: InstructionSet, a: Range, b: Range) -> Lanes:
    """The narrowest that are exact for values in these ranges."""
    if modulus or dtype.kind == "b":
        return lanes.ODD_BITS if modulus else lanes.ANY_BITS
    if not is_integer(dtype):
        return lanes.DOUBLES if dtype.char in "dD" else lanes.FLOATS

    def fits(values: Range, bits: int) -> bool:
        """Higher bits than the result's do not matter."""
        return (
            8 * dtype.itemsize <= bits or -(1 << bits - 1) <= values[0] <= values[1] < 1 << bits - 1
        )

    if isa.has_vnni and fits(b, 8) and (fits(a, 8) or 0 <= a[0] <= a[1] < 256):
        return lanes.BYTES
    largest_sum = 2 * lanes.DEPTH * max(map(abs, a)) * max(map(abs, b))
    stays_in_a_word = dtype.itemsize <= 4 or largest_sum < 2**31
    if isa.features and fits(a, 16) and fits(b, 16) and stays_in_a_word:
        return lanes.SHORTS
    if stays_in_a_word:
        return lanes.INTS
    return lanes.WIDENED_INTS if fits(a, 32) and fits(b, 32) else lanes.LONGS


@dataclass(frozen=True)
class _Product:
    isa: InstructionSet
    lanes: Lanes
    flips: bool  # A's bytes are signed, and the instruction takes them as unsigned.
    dtype: DType

    def panels(self, p: Problem) -> Panels:
        rows, cols = self.isa.rows, self.isa.cols(self.lanes)
        size = self.lanes.word.itemsize / self.lanes.per_word * (8 if p.dtype.kind == "c" else 1)

        def footprint(panels: Panels) -> float:
            (*a_batch, m, k), (*b_batch, _, n) = panels.shape(A), panels.shape(B)
            lines = math.prod(a_batch) * round_up(m, rows) + math.prod(b_batch) * round_up(n, cols)
            *batch, _, _ = result = panels.shape(OUT)
            has_sums = panels.cuts_k or p.dtype.kind == "c"
            sums = 2 * math.prod(result) * accumulator(p.dtype).itemsize * has_sums
            return lines * round_up(k, self.lanes.per_word) * size + sums + 48 * math.prod(batch)

        whole = Panels.of(p)
        panels = Panels(whole.sizes, (*whole.steps[:-1], min(p.k, _LONGEST_K)), whole.axes)
        budget = min(max(_LEAST_SCRATCH, 2 * p.stored_bytes), _MOST_SCRATCH)
        return panels.within(budget, footprint, (1, 1, 0), (rows, cols, math.inf))

    def sum_terms(self, terms: list[tuple[Array, Array]], out: Array, *, is_lower: bool) -> None:
        if len(terms) == 1 and self.dtype.kind != "c":
            a, b = map(self._readable, terms[0])
            return self._multiply(a, b, out, is_lower)
        dtype = FLOAT32 if self.dtype in HALVES else self.dtype
        total, term = np.zeros(out.shape, dtype), np.zeros(out.shape, dtype)
        for a, b in terms:
            if dtype.kind == "c":
                self._multiply(*_as_real(a, b, dtype), term.view(self.lanes.word), False)
            else:
                self._multiply(self._readable(a), self._readable(b), term, is_lower)
            (np.bitwise_xor if self.lanes is lanes.ODD_BITS else np.add)(total, term, out=total)
        out[...] = total
        return None

    def _readable(self, x: Array) -> Array:
        """Packing converts integers, and widens halves."""
        is_widened = x.dtype in HALVES and self.dtype == FLOAT32
        is_kept = x.dtype == self.dtype or (is_integer(x.dtype) and is_integer(self.dtype))
        return x if is_kept or is_widened else x.astype(self.dtype)

    def _multiply(self, a: Array, b: Array, out: Array, is_lower: bool) -> None:
        chosen, (*batch, m, n) = self.lanes, out.shape
        rows, cols, words = (
            self.isa.rows,
            self.isa.cols(chosen),
            ceil_div(a.shape[-1], chosen.per_word),
        )
        each_a, each_b = round_up(m, rows) * words, round_up(n, cols) * words
        a_bytes, b_bytes = (
            round_up(math.prod(x.shape[:-2]) * each * chosen.word.itemsize, _CACHE_LINE)
            for x, each in ((a, each_a), (b, each_b))
        )
        scratch = np.empty(a_bytes + b_bytes + _CACHE_LINE, np.uint8)
        x = scratch[-address_of(scratch) % _CACHE_LINE :]
        y, flip = x[a_bytes:], _SIGN_BITS * self.flips
        seconds = rates.micro_kernel_seconds(math.prod(batch), m, n, words, chosen, self.isa)
        threads = threads_for(seconds, this_cpu())
        packers = threads_for(rates.memory_seconds(a_bytes + b_bytes, 1), this_cpu())
        _in_parts([self._packing(a, x, rows, flip), self._packing(b.mT, y, cols, 0)], packers)

        is_long = out.itemsize == 8 and chosen.per_word < 32 and chosen.word.kind == "i"
        total = np.dtype(np.int64) if is_long else chosen.word
        high, wide = _block(
            math.prod(batch), m, n, rows, cols, lanes.BLOCK_BYTES // total.itemsize, threads
        )
        starts = np.broadcast_arrays(
            *(
                each * np.arange(math.prod(z.shape[:-2])).reshape(z.shape[:-2])
                for z, each in ((a, each_a), (b, each_b))
            ),
            _starts(out),
        )
        steps = (step // out.itemsize for step in out.strides[-2:])
        layout = np.concatenate(
            [[m, n, words, *steps, high, wide, flip, is_lower], np.stack(starts, -1).ravel()]
        )
        stored = np.dtype(f"u{out.itemsize}") if is_integer(out.dtype) else out.dtype
        kernel = CpuKernel(
            f"packed.{chosen.name}",
            chosen.word,
            chosen.word,
            total,
            stored,
            instructions=self.isa.name,
        )
        blocks = math.prod(batch) * ceil_div(m, high) * ceil_div(n, wide)
        _in_parts([(kernel, (x, y, out, layout), blocks)], threads)

    def _packing(self, x: Array, packed: Array, width: int, flip: int) -> _Part:
        word, steps = self.lanes.word, (step // x.itemsize for step in x.strides[-2:])
        pinned = NOTHING_PINNED._replace(n=width)
        kernel = CpuKernel(
            f"pack.{self.lanes.name}", x.dtype, word, word, word, pinned, self.isa.name
        )
        starts, layout = _starts(x), np.array([*x.shape[-2:], *steps, flip], np.int64)
        return kernel, (x, starts, packed, layout), starts.size * ceil_div(x.shape[-2], width)


_Part = tuple[CpuKernel, tuple[Array, Array, Array, Array], int]  # With its items of work.


def _in_parts(parts: list[_Part], threads: int) -> None:
    """Threads are woken once for them all."""
    entries = [compiler.load(kernel) for kernel, _, _ in parts]

    def work(start: int, stop: int) -> None:
        for entry, (_, arrays, items) in zip(entries, parts, strict=True):
            first, second, third, layout = map(address_of, arrays)
            entry(first, second, third, layout, start * items // most, stop * items // most)

    most = max(items for _, _, items in parts)
    share_out(work, most, threads)


def _starts(x: Array) -> Array:
    """Where each matrix begins, in elements."""
    axes = zip(x.shape[:-2], x.strides[:-2], strict=True)
    offsets = (np.arange(size, dtype=np.int64) * (step // x.itemsize) for size, step in axes)
    return np.asarray(functools.reduce(np.add.outer, offsets))


def _block(count: int, m: int, n: int, rows: int, cols: int, widest: int, threads: int) -> Range:
    """As large as leaves each thread several."""
    high, wide = lanes.BLOCK_ROWS, widest
    while threads > 1 and count * ceil_div(m, high) * ceil_div(n, wide) < 6 * threads:
        if high > 4 * rows and (high >= wide or wide == cols):
            high //= 2
        elif wide > cols:
            wide //= 2
        else:
            break
    return high, wide


def _as_real(a: Array, b: Array, dtype: DType) -> tuple[Array, Array]:
    """A keeps its two parts side by side, and each element of B becomes [[re, im], [-im, re]]."""
    real, (*batch, k, n) = np.finfo(dtype).dtype, b.shape
    b, blocks = b.astype(dtype, copy=False), np.empty((*batch, k, 2, n, 2), real)
    blocks[..., 0, :, 0] = blocks[..., 1, :, 1] = b.real
    blocks[..., 0, :, 1], blocks[..., 1, :, 0] = b.imag, -b.imag
    return np.ascontiguousarray(a, dtype).view(real), blocks.reshape(*batch, 2 * k, 2 * n)
