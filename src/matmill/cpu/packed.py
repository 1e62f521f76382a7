"""The packed product on the CPU: panels, a register-tile micro-kernel, and threads."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from matmill.arrays.numpy_arrays import without_repeats
from matmill.cpu import compiler, lanes, rates
from matmill.cpu.compiled import CompiledStrategy, KernelWork
from matmill.cpu.kernel import CpuKernel
from matmill.cpu.lanes import INSTRUCTION_SETS, InstructionSet, Lanes
from matmill.cpu.layouts import Array, problem_of, views
from matmill.cpu.panels import Terms, result_panels
from matmill.cpu.passes import Arithmetic, multiply
from matmill.dtypes import FLOAT32, HALVES, DType, accumulator, is_device_dtype, is_integer
from matmill.panels import OUT, A, B, Panels
from matmill.problem import Problem, ceil_div, round_up
from matmill.strategy import UnsuitableError

_LONGEST_K = 1 << 15  # A longer one is summed in parts of this, so that a panel stays small.
_LEAST_SCRATCH, _MOST_SCRATCH = 1 << 20, 28 << 20  # malloc reuses a block of up to 32 MiB.
_SHORTEST_TRIANGLE_K = 512  # Below it, mirroring costs what is saved.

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
        # Swapping complex operands would change the bits.
        p = _arranged(problem_of(a, b, dtype, out, modulus), not (is_lower or dtype.kind == "c"))
        a, b, out = views(p, a, b, out)
        ranges = _type_range(a.dtype), _type_range(b.dtype)
        chosen = _lanes_for(dtype, modulus, isa, *ranges)
        if chosen is not _lanes_for(dtype, modulus, isa, (0, 0), (0, 0)):
            ranges = _value_range(a), _value_range(b)
            chosen = _lanes_for(dtype, modulus, isa, *ranges)
        product = _Product(
            Arithmetic(isa, chosen, chosen is lanes.BYTES and ranges[0][0] < 0), dtype
        )
        for (*_, top, left), terms, target in result_panels(_panels(p, isa, chosen), a, b, out):
            if not is_lower or top + target.shape[-2] > left:
                product.sum_terms(terms, target, is_lower=is_lower and top == left)


@functools.lru_cache(1024)
def _arranged(p: Problem, folds: bool) -> Problem:
    return p.folded() if folds else p


@functools.cache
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


@functools.lru_cache(1024)
def _panels(p: Problem, isa: InstructionSet, chosen: Lanes) -> Panels:
    rows, cols = isa.rows, isa.cols(chosen)
    size = chosen.word.itemsize / chosen.per_word * (8 if p.dtype.kind == "c" else 1)

    def footprint(panels: Panels) -> float:
        (*a_batch, m, k), (*b_batch, _, n) = panels.shape(A), panels.shape(B)
        lines = math.prod(a_batch) * round_up(m, rows) + math.prod(b_batch) * round_up(n, cols)
        *batch, _, _ = result = panels.shape(OUT)
        has_sums = panels.cuts_k or p.dtype.kind == "c"
        sums = 2 * math.prod(result) * accumulator(p.dtype).itemsize * has_sums
        return lines * round_up(k, chosen.per_word) * size + sums + 48 * math.prod(batch)

    whole = Panels.of(p)
    panels = Panels(whole.sizes, (*whole.steps[:-1], min(p.k, _LONGEST_K)), whole.axes)
    budget = min(max(_LEAST_SCRATCH, 2 * p.stored_bytes), _MOST_SCRATCH)
    return panels.within(budget, footprint, (1, 1, 0), (rows, cols, math.inf))


class _Product(NamedTuple):
    arithmetic: Arithmetic
    dtype: DType

    def sum_terms(self, terms: Terms, out: Array, *, is_lower: bool) -> None:
        if len(terms) == 1 and self.dtype.kind != "c":
            a, b = map(self._readable, terms[0])
            multiply(self.arithmetic, a, b, out, is_lower)
            return
        dtype, chosen = FLOAT32 if self.dtype in HALVES else self.dtype, self.arithmetic.lanes
        total, term = np.zeros(out.shape, dtype), np.zeros(out.shape, dtype)
        for a, b in terms:
            if dtype.kind == "c":
                multiply(self.arithmetic, *_as_real(a, b, dtype), term.view(chosen.word), False)
            else:
                multiply(self.arithmetic, self._readable(a), self._readable(b), term, is_lower)
            (np.bitwise_xor if chosen is lanes.ODD_BITS else np.add)(total, term, out=total)
        out[...] = total

    def _readable(self, x: Array) -> Array:
        """Packing converts integers, and widens halves."""
        is_widened = x.dtype in HALVES and self.dtype == FLOAT32
        is_kept = x.dtype == self.dtype or (is_integer(x.dtype) and is_integer(self.dtype))
        return x if is_kept or is_widened else x.astype(self.dtype)


def _as_real(a: Array, b: Array, dtype: DType) -> tuple[Array, Array]:
    """A keeps its two parts side by side, and each element of B becomes [[re, im], [-im, re]]."""
    real, (*batch, k, n) = np.finfo(dtype).dtype, b.shape
    b, blocks = b.astype(dtype, copy=False), np.empty((*batch, k, 2, n, 2), real)
    blocks[..., 0, :, 0] = blocks[..., 1, :, 1] = b.real
    blocks[..., 0, :, 1], blocks[..., 1, :, 0] = b.imag, -b.imag
    return np.ascontiguousarray(a, dtype).view(real), blocks.reshape(*batch, 2 * k, 2 * n)
