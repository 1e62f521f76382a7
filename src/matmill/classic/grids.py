"""A launch of the user's own shape: whether it is legal, what it reaches, and how long it takes."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from matmill.kernels.launches import make_kernel, problem_struct
from matmill.kernels.spec import spec_of
from matmill.problem import Problem, ceil_div, round_up
from matmill.runtime.program import Constant, Gpu, Launch, int64s
from matmill.strategy import ClassicStrategy, UnsuitableError

Dim: TypeAlias = int | tuple[int] | tuple[int, int] | None
Pair: TypeAlias = tuple[int, int]

_DEFAULT_BLOCK, _DEFAULT_SQUARE = (256, 1), (16, 16)
_RESIDENT_THREADS, _RESIDENT_BLOCKS = 2048, 32  # On one SM.
_CLOCKS_TO_START_A_BLOCK = 100


def check_dim(name: str, value: Dim) -> None:
    """Only its form: which sizes are legal is for the device to say."""
    sizes = value if isinstance(value, tuple) else (value,)
    if value is not None and not (len(sizes) in (1, 2) and all(type(x) is int for x in sizes)):
        raise ValueError(f"{name}={value!r} is not possible: use an integer, a pair, or None")


def check_word(name: str, value: str | None, allowed: tuple[str, ...]) -> None:
    if value is not None and value not in allowed:
        raise ValueError(f"{name}={value!r} is not possible: use {', '.join(allowed)}, or None")


def _pair(value: int | tuple[int, ...]) -> Pair:
    x, y, *_ = (*value, 1) if isinstance(value, tuple) else (value, 1)
    return x, y


def _is_pair(value: Dim) -> bool:
    return isinstance(value, tuple) and len(value) == 2


def _shown(pair: Pair) -> str:
    return f"{pair[0]:,}" if pair[1] == 1 else f"{pair[0]:,}×{pair[1]:,}"


def check_launch(gpu: Gpu, threads: Pair, blocks: Pair, shared_bytes: int) -> None:
    faults = []
    if min(threads) < 1 or math.prod(threads) > gpu.most_threads:
        limit = f"1 to {gpu.most_threads:,}"
        faults.append(f"a block of {_shown(threads)} threads (the limit is {limit} in all)")
    if not all(1 <= size <= most for size, most in zip(blocks, gpu.most_blocks, strict=True)):
        limit = "1 to {:,} along x and 1 to {:,} along y".format(*gpu.most_blocks)
        faults.append(f"a grid of {_shown(blocks)} blocks (the limit is {limit})")
    if shared_bytes > gpu.shared_bytes:
        limit = f"{gpu.shared_bytes:,}"
        faults.append(f"{shared_bytes:,} bytes of shared memory a block (the limit is {limit})")
    if faults:
        raise UnsuitableError(f"{gpu.model} cannot launch {', or '.join(faults)}")


@dataclass(frozen=True)
class Work:
    """The result in pieces of `rows` × `cols`, each of which is one thread's or one block's."""

    problem: Problem
    rows: int = 1
    cols: int = 1
    terms: int = 1  # How many workers share a piece.
    by_block: bool = False
    has_two_axes: bool = False  # A 2-D launch is laid over the result, not numbered through.
    shared_per_thread: int = 0  # Bytes.

    @property
    def down(self) -> int:
        return ceil_div(self.problem.m, self.rows)

    @property
    def across(self) -> int:
        return ceil_div(self.problem.n, self.cols)


@dataclass(frozen=True)
class Grid:
    """A legal launch over some work."""

    work: Work
    gpu: Gpu
    threads: Pair
    blocks: Pair
    is_planar: bool

    @classmethod
    def over(cls, work: Work, gpu: Gpu, block: Dim = None, grid: Dim = None) -> Grid:
        """With no `grid`, one that covers the work, as far as the device allows."""
        is_planar = work.has_two_axes and (
            _is_pair(grid) or (_is_pair(block) and (grid is None or not work.by_block))
        )
        default = _DEFAULT_SQUARE if is_planar else _DEFAULT_BLOCK
        threads = default if block is None else _pair(block)
        blocks = (1, 1) if grid is None else _pair(grid)
        check_launch(gpu, threads, blocks, math.prod(threads) * work.shared_per_thread)
        given = cls(work, gpu, threads, blocks, is_planar)
        if grid is not None:
            return given
        x, y = map(min, given.passes, gpu.most_blocks)
        return cls(work, gpu, threads, (x, y), is_planar)

    @property
    def extent(self) -> Pair:
        """`Extent` in grids.cuh."""
        work = self.work
        x, y = work.across * work.terms, work.problem.count * work.down
        return (x, y) if self.is_planar else (x * y, 1)

    @property
    def reach(self) -> Pair:
        """How much of the extent one pass of the grid-stride loops covers."""
        per_block = (1, 1) if self.work.by_block else self.threads
        x, y = self.blocks[0] * per_block[0], self.blocks[1] * per_block[1]
        return (x, y) if self.is_planar else (x * y, 1)

    @property
    def passes(self) -> Pair:
        x, y = map(ceil_div, self.extent, self.reach)
        return x, y

    def launch(
        self, module: str, listed: bool, *structs: tuple[int, ...], **constants: Constant
    ) -> Launch:
        """Of the kernel beside `module`. It is compiled once, for the largest legal block."""
        p, source = self.work.problem, Path(module).with_suffix(".cu")
        constants["LISTED"] = listed
        return Launch(
            make_kernel(source, spec_of(p, self.gpu), self.gpu.most_threads, constants),
            self.blocks[0],
            self.threads[0],
            (problem_struct(p), *(int64s(*fields) for fields in structs)),
            shared_bytes=math.prod(self.threads) * self.work.shared_per_thread,
            blocks_y=self.blocks[1],
            threads_y=self.threads[1],
        )

    def seconds(self, steps: float, rate: float, latency: float) -> float:
        """A thread takes `steps` steps for a piece, each `latency` clocks after the last, and a
        full SM takes `rate` of them in a clock."""
        gpu, blocks, threads = self.gpu, math.prod(self.blocks), math.prod(self.threads)
        share = math.prod(min(1, x / y) for x, y in zip(self.extent, self.reach, strict=True))
        on_an_sm = math.ceil(blocks * share / gpu.multiprocessors)
        lanes = round_up(threads, 32)
        waves = ceil_div(on_an_sm, max(1, min(_RESIDENT_BLOCKS, _RESIDENT_THREADS // lanes)))
        busy_lanes = max(32, lanes * min(1, blocks * share))
        step = max(on_an_sm * busy_lanes / rate, waves * latency)
        starting = blocks / gpu.multiprocessors * _CLOCKS_TO_START_A_BLOCK
        clocks = max(math.prod(self.passes) * steps * step, starting)
        moving = 1.2 * self.work.problem.stored_bytes / gpu.bandwidth
        return gpu.rates.launch_seconds + max(clocks / gpu.clock, moving)

    def missed(self) -> str | None:
        """The elements that one pass leaves unfinished, in words."""
        work, p, (x, y) = self.work, self.work.problem, self.reach
        if self.passes == (1, 1):
            return None
        line, piece = (min(y, self.extent[1]), 0)
        if not self.is_planar:
            line, piece = divmod(x // work.terms, work.across)
        matrix, row = line // work.down, line % work.down * work.rows
        of_matrix = f" of matrix {matrix:,}" if p.count > 1 else ""
        if self.is_planar:
            cols = min(p.n, x * work.cols)
            done = (matrix * p.m + row) * cols
            places = [f"every column from {cols:,} on"] * (cols < p.n)
            places += [f"every row from row {row:,}{of_matrix} on"] * (matrix < p.count)
        else:
            col = piece * work.cols
            done = (matrix * p.m + row) * p.n + min(work.rows, p.m - row) * col
            row, col = (col, row) if p.swapped else (row, col)
            places = [f"everything from row {row:,}, column {col:,}{of_matrix} on"]
        total = p.count * p.m * p.n
        return f"{total - done:,} of {total:,} elements: {', and '.join(places)}"


class GridStrategy(ClassicStrategy, ABC):
    """One whose kernel strides over a grid that the user may choose."""

    def __post_init__(self) -> None:
        for name in ("block", "grid"):
            check_dim(name, getattr(self, name, None))

    @abstractmethod
    def _grid(self, problem: Problem, gpu: Gpu) -> Grid:
        """Raises UnsuitableError."""

    def _missed(self, problem: Problem, gpu: Gpu) -> str | None:
        """What this launch would leave wrong with no grid-stride loop; None if nothing."""
        return self._grid(problem, gpu).missed()
