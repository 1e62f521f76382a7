"""Exact integers on the tensor cores of any card from sm_80."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from matmill.dtypes import is_integer
from matmill.kernels.costs import TiledCost, overlapped
from matmill.kernels.launches import SPLITS, SplitK, check_setting, make_kernel
from matmill.kernels.spec import Sizes, Spec
from matmill.kernels.tensor_core.packing import Packer, Packing, check_sizes
from matmill.kernels.tensor_core.schemes import STEP_BYTES, Scheme, scheme_for
from matmill.kernels.tuned import Family, TunedStrategy, Variant
from matmill.problem import Problem
from matmill.runtime.program import Kernel, Launch
from matmill.strategy import Program, UnsuitableError

_THREADS = 128
_STAGES = 3
_TILES = (128, 64)


@dataclass(frozen=True)
class Mma(TunedStrategy):
    """Integers and bool as 8-bit limbs, on `mma.sync`.

    Args:
        tile: The side of a block's tile: 64 or 128.
        splits: How many parts K is summed in, at most.
    """

    name = "mma"
    summary = "8-bit limbs on mma.sync tensor cores"
    _ragged_axes, _reads_nests = "m", True

    tile: int | None = None
    splits: int | None = None

    def __post_init__(self) -> None:
        check_setting("tile", self.tile, _TILES)
        check_setting("splits", self.splits, SPLITS)

    def _family(self, spec: Spec) -> Family:
        if spec.gpu.capability < (8, 0):
            raise UnsuitableError("it needs a card from sm_80")
        if not is_integer(spec.dtype):
            raise UnsuitableError("it multiplies only integers and bool")
        return _Family(self, spec)


class _Family(Family):
    def __init__(self, settings: Mma, spec: Spec) -> None:
        self.handicap = spec.gpu.rates.shared_kernel_handicap
        self._spec, self._scheme = spec, scheme_for(spec)

        @functools.cache
        def variants(scheme: Scheme) -> list[_Variant]:
            packer = Packer(spec, scheme, reads_across=False)
            tiles = [settings.tile] if settings.tile else _TILES
            return [_Variant(packer, tile, settings.splits) for tile in tiles]

        self._variants = variants
        # Residues can halve the products.
        self.multiply_seconds = variants(self._scheme)[0].cost.multiply_seconds / 2

    def variants(self, sizes: Sizes) -> Sequence[Variant]:
        check_sizes(sizes)
        return self._variants(self._scheme.at(self._spec, sizes))


class _Variant(Variant):
    def __init__(self, packer: Packer, tile: int, splits: int | None) -> None:
        self.name, self._packer, self._tile = str(tile), packer, tile
        self._shared_bytes = _STAGES * 2 * tile * STEP_BYTES
        spec, scheme, rates = packer.spec, packer.scheme, packer.spec.gpu.rates
        products, self.schedule = scheme.typical_products, spec.schedule
        step = tile**2 * STEP_BYTES / rates.int8_mma_lanes
        step = products * overlapped(step, 2 * tile * rates.mma_fragment_clocks)
        storing = rates.mma_store_clocks + rates.spill_clocks * (scheme.spills and products > 1)
        self.cost: TiledCost = TiledCost(
            spec,
            (tile, tile, scheme.step),
            resident=spec.gpu.multiprocessors * min(2, spec.gpu.shared_bytes // self._shared_bytes),
            traffic=packer.traffic(1),
            step_clocks=step,
            tile_clocks=storing * tile**2 + products * rates.mma_pair_clocks,
            step_latency=step,
            tile_latency=products * rates.mma_pair_latency + storing * tile**2,
            line_bytes=(products * STEP_BYTES,) * 2,
            splits=1 if spec.is_modular else splits,  # combine.cu adds only exact sums.
            launches=1 + packer.launches,
            packing=packer.seconds,
            schedule=spec.schedule,
        )

    def bind(self, p: Problem, splits: int, seconds: float) -> Program:
        packer, area = self._packer, self._tile**2
        split = SplitK(p, packer.spec, splits, packer.scheme.step, self.schedule)
        tiles = self.cost.most_tiles(p, split.count)
        blocks, kernel = min(tiles, self.cost.resident), self.kernel(split.count > 1)

        def multiply(structs: tuple[bytes, bytes]) -> list[Launch]:
            return [Launch(kernel, blocks, _THREADS, structs, self._shared_bytes)]

        packing = Packing(packer, p, split.scratch_bytes)
        return packing.program(p, split, (blocks * area, tiles * area), multiply, seconds)

    def _make_kernel(self, is_split: bool) -> Kernel:
        source, packer = Path(__file__).with_suffix(".cu"), self._packer
        constants = {**packer.constants, "TILE": self._tile}
        return make_kernel(
            source,
            packer.spec,
            _THREADS,
            constants,
            out_width=2,
            is_split=is_split,
            schedule=self.schedule,
        )
