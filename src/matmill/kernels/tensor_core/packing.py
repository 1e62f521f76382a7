"""Where one problem's planes lie in the scratch, and the launches that make and multiply them."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace

from matmill.kernels.costs import TiledCost
from matmill.kernels.split_k import SplitK
from matmill.kernels.tensor_core import residues
from matmill.kernels.tensor_core.fallback import CELL, fallback_launch
from matmill.kernels.tensor_core.packer import THREADS, Packer
from matmill.kernels.tensor_core.schemes import Scheme
from matmill.kernels.tuned import Variant
from matmill.problem import Problem, ceil_div, round_up
from matmill.runtime.program import Launch, int64s
from matmill.strategy import Program

Structs = tuple[bytes, bytes]  # `Problem` and `Packing`.
Refusals = tuple[int, int, int, int, int]  # As in scheduler.cuh.

_NO_REFUSALS = 0, 0, 0, 0, 0
_WHOLE, _FIRST_PLANE, _REST = map(int64s, range(3))  # `Pass` in pack.cu.
_SCAN_LINES, _SCALE_BYTES = 16, 16  # A block's in scan.cu, and the size of a `LineScale`.
_GUARD = -1  # As a round.


class Packing:
    """After `start` bytes, the scratch holds the refusals, A's planes, B's, the surveys, the lines'
    scales, spill and stashes. Only the cells of the `earlier` refusals are multiplied."""

    __slots__ = (
        "_blocks",
        "_is_large",
        "_packer",
        "_scales",
        "_surveys",
        "a",
        "b",
        "earlier",
        "end",
        "refusals",
    )

    def __init__(
        self, packer: Packer, p: Problem, start: int, earlier: Refusals = _NO_REFUSALS
    ) -> None:
        scheme, gpu = packer.scheme, packer.spec.gpu
        self._packer, self.earlier = packer, earlier
        self.refusals, self._scales = _NO_REFUSALS, (0, 0)
        down, across = -(-p.m // CELL), -(-p.n // CELL)
        cells = scheme.may_refuse * (1 + down * across * (p.count if scheme.is_guarded else 1))
        first = start + round_up(cells, 256)
        self.a = a = packer.planes(p, 0, first)
        end = first + a.scratch_bytes
        self.b = b = (
            replace(a, scratch_bytes=0) if packer.shares_planes else packer.planes(p, 1, end)
        )
        self._surveys = end + b.scratch_bytes
        # Of pack.cu: enough for the planes, but no more than the card holds at once.
        each = (4 if scheme.per_packed > 1 else 16) * THREADS
        work = -(-a.scratch_bytes // (a.count * each)) - -b.scratch_bytes // (b.count * each)
        self._blocks = min(work, packer.blocks_per_sm * gpu.multiprocessors)
        self.end = self._surveys + round_up(16 * self._blocks, 256)
        # While the planes fit in the cache, writing them all costs less than a second launch.
        self._is_large = a.scratch_bytes + b.scratch_bytes > gpu.l2_bytes // 2
        if scheme.is_guarded:
            self.refusals = start, cells, down * across, across, 1
            of_a, of_b = a.matrices * p.m * _SCALE_BYTES, b.matrices * p.n * _SCALE_BYTES
            self._scales = self.end, self.end + of_a * (not packer.shares_planes)
            self.end += round_up(of_a + of_b, 256)
        elif cells:  # An outlier's cells are refused in every matrix, since it may be broadcast.
            self._is_large &= not p.structure.ragged  # A group's tiles do not keep to cells.
            self.refusals = start, cells, 0, across * self._is_large, int(self._is_large)

    def struct(self, stashes: int = 0, round_number: int = 0) -> bytes:
        """`Packing` in planes.cuh."""
        places = self._blocks, self._surveys, self.end, *self.earlier, *self.refusals, *self._scales
        fields = int64s(*self.a.fields(), *self.b.fields(), *places, stashes, round_number)
        return fields + residues.moduli_struct(self._packer.scheme.moduli)

    def launches(self, structs: Structs, round_number: int = 0) -> list[Launch]:
        packer, scheme = self._packer, self._packer.scheme
        if not packer.launches:
            return []
        passes = [_WHOLE]
        if scheme.products[0] < scheme.products[1] and (self._is_large or scheme.moduli.values):
            passes = [_FIRST_PLANE, _REST][round_number:]
        elif self._is_large and scheme.may_refuse and not scheme.is_guarded:
            passes = [_WHOLE, _REST]
        return [Launch(packer.kernel, self._blocks, THREADS, (*structs, x)) for x in passes]

    def scan(self, p: Problem, structs: Structs) -> Launch:
        of_b = self.b.matrices * (not self._packer.shares_planes)
        blocks = self.a.matrices * ceil_div(p.m, _SCAN_LINES) + of_b * ceil_div(p.n, _SCAN_LINES)
        return Launch(self._packer.scan_kernel, blocks, THREADS, structs)


class PackedVariant(Variant):
    """One main loop on packed planes, and all that goes before and after it."""

    cost: TiledCost
    packer: Packer

    @abstractmethod
    def _main_loop(
        self, p: Problem, packing: Packing, tiles: int, split: SplitK
    ) -> tuple[int, Callable[[Structs], Launch]]:
        """Its blocks, and what makes a launch of it."""

    @abstractmethod
    def _with_scheme(self, scheme: Scheme) -> PackedVariant:
        """The same tile."""

    @functools.cached_property
    def _after(self) -> PackedVariant | None:
        return self._with_scheme(self.packer.after) if self.packer.after else None

    def bind(
        self, p: Problem, splits: int, seconds: float, earlier: Refusals = _NO_REFUSALS
    ) -> Program:
        packer, scheme, (rows, cols, _) = self.packer, self.packer.scheme, self.cost.tile
        split = SplitK(p, self.cost, splits)
        tiles, is_split = self.cost.most_tiles(p, split.count), bool(split.combine)
        packing = Packing(packer, p, split.scratch_bytes + round_up(earlier[1], 256), earlier)
        blocks, multiply = self._main_loop(p, packing, tiles, split)
        stashes, launches = packing.end + 8 * blocks * rows * cols * scheme.spills, list[Launch]()
        for number in range(_GUARD if scheme.is_guarded else 0, scheme.rounds):
            structs = split.problem_struct, packing.struct(stashes, number)
            launches += [packing.scan(p, structs)] if number == _GUARD else []
            launches += *packing.launches(structs, number), multiply(structs)
        scratch = stashes + scheme.each_round * rows * cols * (blocks + tiles * (scheme.rounds - 1))
        if packer.after and self._after:
            after = self._after.bind(p, 1, 0, packing.refusals)
            launches, scratch = [*launches, *after.launches], max(scratch, after.scratch_bytes)
        elif scheme.may_refuse:
            refused = split.problem_struct + int64s(*earlier, *packing.refusals)
            launches.append(replace(fallback_launch(packer.spec, is_split), structs=(refused,)))
        return Program(p, (*launches, *split.combine), seconds, scratch)
