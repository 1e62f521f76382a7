"""Where a comparison runs: how arrays get there and back, and how a call is timed."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from matmill.arrays import LIBRARIES
from matmill.arrays.foreign import View
from matmill.bench import timing
from matmill.bench.machine import cpu_model
from matmill.errors import DeviceError
from matmill.problem import ArraySpec
from matmill.run.views import VIEWS, ViewLibrary
from matmill.runtime import gpu_index
from matmill.runtime.cpu import Cpu, this_cpu
from matmill.runtime.cuda import open_gpu
from matmill.runtime.program import Gpu, Kernel
from matmill.verification.reference import Array

_POISON = 0xFF  # NaN in every float type.
_STREAM = 0


def open_arena(device: str) -> Arena:
    return GpuArena(device) if device.startswith("cuda") else Arena(device)


class Arena:
    """The CPU or the emulator, where arrays stay as they are. They are all contiguous."""

    has_transfers = False

    def __init__(self, device: str) -> None:
        self.device, self.is_timed = device, device != "emulator"
        self.model = cpu_model() if device == "cpu" else device
        self.facts: Gpu | Cpu = this_cpu()

    def stand_in(self, array: Array) -> Any:
        """Enough to plan with."""
        return array

    def room_for(self, array: Array) -> Any:
        return array

    def write(self, target: Any, array: Array) -> None:
        """Into what `room_for(array)` gave."""

    def read(self, source: Any, start: int, landing: Array) -> None:
        """Fills `landing` with the elements from `start` on."""
        landing.reshape(-1)[:] = source.reshape(-1)[start : start + landing.size]

    def poison(self, target: Any) -> None:
        target.reshape(-1).view(np.uint8)[:] = _POISON

    def compile_ahead(self, kernels: Iterable[Kernel]) -> None:
        """Only saves time: a kernel that fails here fails again, with its report, when it runs."""

    def seconds(self, call: Callable[[], object]) -> float:
        return timing.quickest(call, self._time)

    def _time(self, work: Callable[[], object]) -> float:
        return timing.by_the_wall(work)


class GpuArena(Arena):
    has_transfers = True

    def __init__(self, device: str) -> None:
        super().__init__(device)
        self._index = gpu_index(device)
        self._device = open_gpu(self._index)
        self.facts, self.model = self._device.gpu, self._device.gpu.model

    def stand_in(self, array: Array) -> _Resident:
        spec = ArraySpec(array.shape, array.strides, array.dtype)
        return _Resident(0, spec, None, gpu=self._index)

    def room_for(self, array: Array) -> _Resident:
        stand_in = self.stand_in(array)
        memory = VIEWS.allocator(stand_in.spec, self._index)()
        return replace(stand_in, pointer=memory.pointer, owner=memory)

    def write(self, target: Any, array: Array) -> None:
        self._device.copy(target.pointer, array.ctypes.data, array.nbytes, _STREAM)
        self._device.synchronize(_STREAM)

    def read(self, source: Any, start: int, landing: Array) -> None:
        address = source.pointer + start * landing.itemsize
        self._device.copy(landing.ctypes.data, address, landing.nbytes, _STREAM)
        self._device.synchronize(_STREAM)

    def poison(self, target: Any) -> None:
        from matmill.runtime.cuda.stopwatch import fill

        fill(self._device, target.pointer, _POISON, target.spec.nbytes, _STREAM)

    def compile_ahead(self, kernels: Iterable[Kernel]) -> None:
        from matmill.runtime.cuda.compiler import cubins

        with contextlib.suppress(DeviceError):
            cubins(list(dict.fromkeys(kernels)), self._device.gpu.architecture, ())

    def _time(self, work: Callable[[], object]) -> float:
        from matmill.runtime.cuda.stopwatch import time_on

        return time_on(self._device, _STREAM, work)


@dataclass(frozen=True)
class _Resident(View):
    """Its class gives it its library."""


class _Residents(ViewLibrary):
    """Every call gets the same scratch. CUDA's own pool would unmap it at each synchronisation,
    and mapping it again would be timed as part of the kernel."""

    def __init__(self) -> None:
        self._scratch: dict[int, View] = {}

    def gpu(self, array: Any) -> int:
        return int(array.gpu)

    def allocator(self, spec: ArraySpec, gpu: int) -> Callable[[], View]:
        size, allocate = spec.nbytes, VIEWS.allocator(spec, gpu)

        def reuse() -> View:
            if gpu not in self._scratch or self._scratch[gpu].spec.nbytes < size:
                self._scratch.pop(gpu, None)  # First, to make room.
                self._scratch[gpu] = allocate()
            return self._scratch[gpu]

        return reuse


LIBRARIES[_Resident] = _Residents()
