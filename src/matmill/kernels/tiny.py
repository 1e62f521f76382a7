"""Large batches of tiny matrices, by a kernel compiled for their shape."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from matmill.kernels.costs import (
    StreamingCost,
    Traffic,
    least_multiply_seconds,
    multiplies_per_clock,
)
from matmill.kernels.launches import MOST_BLOCKS, problem_struct
from matmill.kernels.spec import LONGEST_EXACT_SIZE, Sizes, Spec
from matmill.kernels.tiny_blocks import BYTES_PER_THREAD, GROUP_BYTES, best_block
from matmill.kernels.tiny_staging import storage_of
from matmill.kernels.tuned import Family, TunedStrategy, Variant
from matmill.problem import Matrices, Problem, ceil_div, merge_batch_axes
from matmill.runtime.program import Launch
from matmill.strategy import Program, UnsuitableError

_LONGEST_SIDE = LONGEST_EXACT_SIZE
# For a side past that. Each shape costs a compile, which a program with growing sides would pay
# at every step; and no two threads share a result.
_LEAST_BATCH_BYTES, _FEWEST_RESULTS = 128 << 20, 0.5
_SHORTEST_WALKED_AXIS = 2048  # Along a shorter last axis, too many groups would be part empty.


@dataclass(frozen=True)
class Tiny(TunedStrategy):
    """Sides up to 40, or over 128 MiB of products of up to 16 KiB each, through shared memory.

    A tall matrix counts as a batch of its rows.
    """

    name = "tiny"
    summary = "a kernel compiled for one tiny shape, moving whole groups of matrices"

    def _family(self, spec: Spec) -> Family:
        return _Family(spec)


class _Family(Family):
    def __init__(self, spec: Spec) -> None:
        self.handicap = 2 * spec.gpu.rates.special_kernel_handicap  # It serves only one shape.
        self.multiply_seconds = least_multiply_seconds(spec) / 4  # Bytes go four at a time.
        self._spec, self._variant = spec, functools.cache(functools.partial(_Variant, spec))

    def variants(self, sizes: Sizes) -> list[Variant]:
        m, n, k, count, _, _ = sizes
        spec, (short, long), variants = self._spec, sorted((m, n)), list[Variant]()
        a, b, out = (x.dtype.itemsize for x in spec[:3])
        size = a * m * k + b * k * n + out * m * n
        results = m * n * BYTES_PER_THREAD / size  # For each thread, at most.
        is_small = size <= GROUP_BYTES and results > _FEWEST_RESULTS
        is_long = max(long, k) > _LONGEST_SIDE
        if not is_long or (is_small and count * size > _LEAST_BATCH_BYTES):
            rows = min(short, 4, math.ceil(math.sqrt(results)))
            cols = min(long, 8, math.ceil(results / rows))
            variants.append(self._variant(rows, cols, is_long=is_long))
        if max(short, k) <= _LONGEST_SIDE < long:
            by_rows = spec.a.by_rows and m > n
            crosses_axes = count > 1 and long < _SHORTEST_WALKED_AXIS
            regathers = crosses_axes and (spec.b if m > n else spec.a).is_scattered
            variants.append(
                self._variant(min(short, 4), 2, True, not by_rows, crosses_axes, regathers)
            )
        if not variants:
            raise UnsuitableError(
                f"it takes sides up to {_LONGEST_SIDE}, or a large batch of small matrices"
            )
        return variants


class _Variant(Variant):
    """Its estimate is for a typical register tile. The best is sought only once it has won.

    A tall matrix that `is_cut` is a batch of its rows. That batch `is_innermost` in memory unless
    the matrix lies by rows. A group that `crosses_axes` spans several matrices, and `regathers` a
    scattered small operand for each row.
    """

    fresh_sum = 1

    def __init__(
        self,
        spec: Spec,
        rows: int,
        cols: int,
        is_cut: bool = False,
        is_innermost: bool = False,
        crosses_axes: bool = False,
        regathers: bool = False,
        is_long: bool = False,
    ) -> None:
        self.name, self._is_cut = "rows" if is_cut else "groups", is_cut
        gpu, rates, size = spec.gpu, spec.gpu.rates, spec.a.dtype.itemsize
        arithmetic = 1 / multiplies_per_clock(spec.sum_dtype, gpu)
        reading = rates.tiny_shared_clocks * max(size, 4) * (1 / rows + 1 / cols)
        clocks = (arithmetic + reading) / (4 if size == 1 and spec.dtype.kind in "iu" else 1)
        clocks *= rates.tiny_cut_issue if is_cut else 1
        clocks *= rates.tiny_crossing_issue if crosses_axes else 1
        clocks += regathers  # The L1 cache serves one scattered element a clock.
        a, b, out = (x.dtype.itemsize + is_innermost * rates.tiny_innermost_bytes for x in spec[:3])
        self._spec = spec
        caution = rates.tiny_caution if is_long else 1
        traffic = Traffic.of(spec, caution * rates.tiny_traffic, (a, b, out))
        self.cost = StreamingCost(gpu, traffic, rates.tiny_result_clocks, caution * clocks)

    def bind(self, p: Problem, splits: int, seconds: float) -> Program:
        p = _as_batch_of_rows(p) if self._is_cut else p
        length = p.batch[-1] * (p.m if self._is_cut else 1)
        crosses_axes = len(p.batch) > 1 and length < _SHORTEST_WALKED_AXIS
        along_k = _is_along_k(p.a), _is_along_k(p.b.T)
        stored = (
            storage_of(p.a if along_k[0] else p.a.T, crosses_axes),
            storage_of(p.b.T if along_k[1] else p.b, crosses_axes),
            storage_of(p.out, crosses_axes),
        )
        spec = self._spec._replace(structure=p.structure)  # Its operands may have changed places.
        block = best_block(spec, stored, along_k, len(p.batch))
        walked = p.count if crosses_axes else p.batch[-1]
        blocks = p.count // walked * ceil_div(walked, block.group)
        if blocks > MOST_BLOCKS:
            raise UnsuitableError("it would need more blocks than a launch can have")
        launch = Launch(
            block.kernel, blocks, block.threads, (problem_struct(p),), block.shared_bytes
        )
        return Program(p, (launch,), seconds)


def _is_along_k(x: Matrices) -> bool:
    """How an operand, with K as its columns, lies in shared memory.

    That is as in memory. But where the batch is innermost it is free, and bytes are best along K.
    """
    if x.is_row_major:
        return True
    is_free = 0 < abs(x.batch_strides[-1]) < min(abs(x.row_stride), abs(x.col_stride))
    return is_free and x.dtype.itemsize == 1


def _as_batch_of_rows(p: Problem) -> Problem:
    if p.n > _LONGEST_SIDE:
        p = p.transposed()
    # Several rows to a matrix let a thread use each value of a larger B more than once.
    rows = math.gcd(p.m, 4) if p.n * p.k > 64 and p.a.is_row_major and p.out.is_row_major else 1
    batch = (*p.batch, p.m // rows)

    def cut(x: Matrices, rows: int, step: int) -> Matrices:
        row_stride, strides = x.row_stride * (rows > 1), (*x.batch_strides, step)
        return Matrices(
            x.dtype, rows, x.cols, row_stride, x.col_stride, batch, strides, x.alignment
        )

    a, out = (cut(x, rows, rows * x.row_stride) for x in (p.a, p.out))
    return p.over(*merge_batch_axes(a, cut(p.b, p.k, 0), out))
