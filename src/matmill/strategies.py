"""The named ways to multiply. Pass a name, or an object with settings, as `strategy=`."""

from __future__ import annotations

import importlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from matmill.cpu.blas import Blas
from matmill.cpu.numpy_matmul import NumPy
from matmill.cpu.packed import CpuPacked
from matmill.cpu.skinny import CpuSkinny
from matmill.cpu.tiny import CpuTiny
from matmill.kernels.general import General
from matmill.kernels.outer import Outer
from matmill.kernels.skinny import Skinny
from matmill.kernels.tensor_core.cublas import Cublas
from matmill.kernels.tensor_core.fused import Fused
from matmill.kernels.tensor_core.mma import Mma
from matmill.kernels.tensor_core.small import Small
from matmill.kernels.tensor_core.wgmma import Wgmma
from matmill.kernels.tiny import Tiny
from matmill.strategy import Strategy

if TYPE_CHECKING:
    from matmill.classic.atomic import Atomic
    from matmill.classic.batched import Batched
    from matmill.classic.coarsened import Coarsened
    from matmill.classic.composite import Composite
    from matmill.classic.dynamic import Dynamic
    from matmill.classic.host_loop import HostLoop
    from matmill.classic.per_element import PerElement
    from matmill.classic.per_matrix import PerMatrix
    from matmill.classic.reduction import Reduction
    from matmill.classic.row_per_thread import RowPerThread
    from matmill.classic.streams import Streams
    from matmill.classic.tiled import Tiled

__all__ = [
    "ALL",
    "AUTOMATIC",
    "Atomic",
    "Batched",
    "Blas",
    "Coarsened",
    "Composite",
    "CpuPacked",
    "CpuSkinny",
    "CpuTiny",
    "Cublas",
    "Dynamic",
    "Fused",
    "General",
    "HostLoop",
    "Mma",
    "NumPy",
    "Outer",
    "PerElement",
    "PerMatrix",
    "Reduction",
    "RowPerThread",
    "Skinny",
    "Small",
    "Strategy",
    "Streams",
    "Tiled",
    "Tiny",
    "Wgmma",
]

#: What the planner chooses among.
AUTOMATIC: tuple[Strategy, ...] = (
    NumPy(),
    Blas(),
    CpuTiny(),
    CpuSkinny(),
    CpuPacked(),
    General(),
    Skinny(),
    Tiny(),
    Outer(),
    Small(),
    Fused(),
    Mma(),
    Wgmma(),
    Cublas(),
)

# These run only when asked for, and are loaded then: "per-element" is per_element.PerElement.
_CLASSIC = (
    "per-element",
    "tiled",
    "coarsened",
    "per-matrix",
    "composite",
    "host-loop",
    "streams",
    "batched",
    "dynamic",
    "row-per-thread",
    "atomic",
    "reduction",
)
_CLASSES = {name.title().replace("-", ""): name for name in _CLASSIC}


def _load(name: str) -> type[Strategy]:
    module = importlib.import_module(f"matmill.classic.{name.replace('-', '_')}")
    loaded: type[Strategy] = getattr(module, name.title().replace("-", ""))
    return loaded


class _ByName(Mapping[str, Strategy]):
    def __init__(self) -> None:
        self._loaded = {strategy.name: strategy for strategy in AUTOMATIC}
        self._names = (*self._loaded, *_CLASSIC)

    def __getitem__(self, name: str) -> Strategy:
        if name not in self._loaded and name in _CLASSIC:
            self._loaded[name] = _load(name)()
        return self._loaded[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return repr(dict(self))


#: Every strategy by name, with its default settings.
ALL: Mapping[str, Strategy] = _ByName()

if not TYPE_CHECKING:  # Or a type checker would accept any misspelt name.

    def __getattr__(name: str) -> type[Strategy]:
        if name not in _CLASSES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _load(_CLASSES[name])

    def __dir__() -> list[str]:
        return __all__
