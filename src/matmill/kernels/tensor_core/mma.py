"""Every type on the tensor cores of any card, by `mma.sync`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from matmill.dtypes import is_integer
from matmill.kernels.costs import TiledCost, overlapped
from matmill.kernels.launches import (
    check_setting,
    check_stageable,
    make_kernel,
    staged_bytes,
)
from matmill.kernels.spec import Sizes, Spec
from matmill.kernels.split_k import SPLITS, SplitK
from matmill.kernels.tensor_core.packer import Packer, check_sizes
from matmill.kernels.tensor_core.packing import PackedVariant, Packing, Structs
from matmill.kernels.tensor_core.schemes import STEP_BYTES, Scheme, schemes_for
from matmill.kernels.tuned import Family, TunedStrategy, Variant
from matmill.problem import SECTOR_BYTES, Problem
from matmill.runtime.program import Constant, Kernel, Launch
from matmill.strategy import UnsuitableError

# A block's rows and columns, and a warp's. Turing stages its loads in registers, so it has fewer.
_TILES = {256: (128, 256, 64, 64), 128: (128, 128, 64, 64), 64: (64, 64, 32, 32)}
_TURING_TILES = {128: (128, 128, 64, 32), 64: (64, 64, 32, 32)}
_MOST_STAGES = {256: 4, 128: 3, 64: 3}


@dataclass(frozen=True)
class Mma(TunedStrategy):
    """Integers as 8-bit limbs, bool as bits, and floats in pieces or by residues, on `mma.sync`.

    Args:
        tile: A block's columns: 64 or 128, with as many rows, or 256, with 128.
        splits: How many parts K is summed in, at most.
        residues: Whether floats are multiplied by residues.
    """

    name = "mma"
    summary = "packed planes on mma.sync tensor cores"
    _ragged_axes, _reads_nests = "m", True

    tile: int | None = None
    splits: int | None = None
    residues: bool | None = None

    def __post_init__(self) -> None:
        check_setting("tile", self.tile, tuple(_TILES))
        check_setting("splits", self.splits, SPLITS)
        check_setting("residues", self.residues, (False, True))

    def _family(self, spec: Spec) -> Family:
        return _Family(self, spec)


class _Family(Family):
    def __init__(self, settings: Mma, spec: Spec) -> None:
        gpu, self._spec, self._residues = spec.gpu, spec, settings.residues
        has_wgmma = gpu.capability == (9, 0) and not is_integer(spec.dtype)
        self.handicap = (
            gpu.rates.second_best_handicap if has_wgmma else gpu.rates.shared_kernel_handicap
        )
        known = _TILES if gpu.capability >= (8, 0) else _TURING_TILES
        if settings.tile not in (None, *known):
            raise UnsuitableError("its tile would not fit a block")

        @functools.cache
        def variants(scheme: Scheme) -> list[_Variant]:
            packer = Packer(spec, scheme, reads_across=False)
            tiles = [settings.tile] if settings.tile else known
            return [_Variant(packer, known[tile], settings.splits) for tile in tiles]

        self._variants = variants
        self.multiply_seconds = Packer.least_products(spec) / (
            gpu.rates.int8_mma_lanes * gpu.multiprocessors * gpu.clock
        )

    def variants(self, sizes: Sizes) -> Sequence[Variant]:
        check_sizes(sizes)
        return [
            x for y in schemes_for(self._spec, sizes, self._residues) for x in self._variants(y)
        ]


class _Variant(PackedVariant):
    def __init__(self, packer: Packer, tile: tuple[int, int, int, int], splits: int | None) -> None:
        spec, scheme = packer.spec, packer.scheme
        gpu, rates = spec.gpu, spec.gpu.rates
        rows, cols, warp_rows, warp_cols = self._tile = tile
        self.name, self.packer, self.schedule = f"{cols}{scheme.name}", packer, spec.schedule
        self.is_symmetric = packer.is_symmetric
        self._threads = 32 * rows * cols // (warp_rows * warp_cols)
        stage = (rows + cols) * STEP_BYTES
        self._is_turing = gpu.capability < (8, 0)
        self._stages = 2 if self._is_turing else min(_MOST_STAGES[cols], gpu.shared_bytes // stage)
        self._shared_bytes = self._stages * stage
        self._per_sm = min(2, gpu.shared_bytes // self._shared_bytes)
        fits = staged_bytes(spec.out, rows, cols // scheme.parts) <= self._shared_bytes
        self._by_sectors = 0 < spec.out.alignment < SECTOR_BYTES and fits and not scheme.is_guarded
        products = scheme.typical_products
        step = rows * cols * STEP_BYTES / scheme.lanes(rates.int8_mma_lanes, rates.half_mma_lanes)
        step = products * overlapped(step, (rows + cols) * rates.mma_fragment_clocks)
        storing = rows * cols * (rates.mma_store_clocks + packer.finishing_clocks)
        self.cost: TiledCost = TiledCost(
            spec,
            (rows, cols // scheme.parts, scheme.step),
            resident=gpu.multiprocessors * self._per_sm,
            traffic=packer.traffic(1, self._by_sectors),
            step_clocks=step,
            tile_clocks=storing + products * rates.mma_pair_clocks,
            step_latency=step,
            tile_latency=products * rates.mma_pair_latency + storing,
            line_bytes=(products * STEP_BYTES, products * STEP_BYTES * scheme.parts),
            splits=splits if packer.can_split else 1,
            launches=packer.all_launches,
            packing=packer.cost,
            slowdown=packer.caution,
            schedule=spec.schedule,
        )

    def _with_scheme(self, scheme: Scheme) -> PackedVariant:
        return _Variant(Packer(self.packer.spec, scheme, reads_across=False), self._tile, 1)

    def _main_loop(
        self, p: Problem, packing: Packing, tiles: int, split: SplitK
    ) -> tuple[int, Callable[[Structs], Launch]]:
        if self._by_sectors:
            check_stageable(p)
        blocks, kernel = min(tiles, self.cost.resident), self.kernel(bool(split.combine))
        return blocks, lambda x: Launch(kernel, blocks, self._threads, x, self._shared_bytes)

    def _make_kernel(self, is_split: bool) -> Kernel:
        source, packer = Path(__file__).with_suffix(".cu"), self.packer
        constants: dict[str, Constant] = {
            **packer.constants,
            **dict(zip(("TILE_M", "TILE_N", "WARP_M", "WARP_N"), self._tile, strict=True)),
            "STAGES": self._stages,
            "BLOCKS_PER_SM": self._per_sm,
            "STAGED_OUTPUT": self._by_sectors and not is_split,
            "TURING": self._is_turing,
        }
        return make_kernel(
            source,
            packer.spec,
            self._threads,
            constants,
            out_width=2,
            is_split=is_split,
            schedule=self.schedule,
        )
