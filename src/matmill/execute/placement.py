"""Where host arrays are multiplied when no device is named: wherever that is sooner done."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from matmill.devices.cuda import current_gpu, is_started
from matmill.devices.cuda.link import download_seconds, upload_seconds
from matmill.dtypes import is_device_dtype
from matmill.errors import DeviceError
from matmill.execute.job import Job, Request, Scalars
from matmill.execute.on_cpu import CpuJob
from matmill.execute.panels import within_limit
from matmill.execute.staging import staged_job
from matmill.execute.tiling import A, B, Tiling

_ROUND_TRIP_SECONDS = 2e-4  # The host's share of the smallest product on a GPU.
_START_SECONDS = 2.0  # Loading CUDA, making a context, and a first kernel.
_LEAST_FLOAT_MULTIPLICATIONS = 1 << 32  # A smaller product of floats never starts CUDA.

_seconds_forgone = 0.0  # What the GPU would have saved so far, had it been started.


def faster_of_cpu_and_gpu(request: Request) -> Job:
    """The devices round floats differently, so only exact products may change device over time."""
    on_cpu = within_limit(request, CpuJob)
    if on_cpu.seconds <= _ROUND_TRIP_SECONDS or not all(map(is_device_dtype, request.dtypes)):
        return on_cpu
    saving = on_cpu.seconds - _trip_seconds(Tiling.whole(request))
    if saving <= 0:
        return on_cpu
    if request.is_exact:
        return _UntilRepaid(on_cpu, saving)
    is_large = request.problem().multiplications >= _LEAST_FLOAT_MULTIPLICATIONS
    return _faster(on_cpu) if is_large else on_cpu


def _trip_seconds(tiling: Tiling) -> float:
    """All but the kernels."""
    out = tiling.request.out.nbytes
    sent = [tiling.visited_bytes(x) if tiling.is_cut(x) else tiling.panel_bytes(x) for x in (A, B)]
    count = tiling.count
    each = upload_seconds((sum(sent) + out * tiling.request.has_beta) // count)
    return count * (_ROUND_TRIP_SECONDS + each + download_seconds(out // count))


def _faster(on_cpu: Job) -> Job:
    def beside(gpu: int) -> Job:
        on_gpu = staged_job(on_cpu.request, gpu, fallback=on_cpu)
        return on_gpu if _trip_seconds(on_gpu.tiling) + on_gpu.seconds < on_cpu.seconds else on_cpu

    try:
        return OnCurrentGpu(beside)
    except (DeviceError, MemoryError):
        return on_cpu


class OnCurrentGpu(Job):
    """On whichever GPU is current in the calling thread, as PyTorch and CuPy have it."""

    def __init__(self, make: Callable[[int], Job]) -> None:
        self._on = functools.cache(make)
        self.request = self.current.request

    @property
    def current(self) -> Job:
        return self._on(current_gpu())

    def run(self, a: Any, b: Any, out: Any, scalars: Scalars) -> Any:
        return self.current.run(a, b, out, scalars)


class _UntilRepaid(Job):
    """On the CPU until starting CUDA would have been repaid, by this run or over many."""

    def __init__(self, on_cpu: Job, saving: float) -> None:
        self.request, self._on_cpu, self._saving = on_cpu.request, on_cpu, saving

    @property
    def current(self) -> Job:
        is_repaid = is_started() or _seconds_forgone + self._saving >= _START_SECONDS
        return self._settled.current if is_repaid else self._on_cpu

    @functools.cached_property
    def _settled(self) -> Job:
        return _faster(self._on_cpu)

    def run(self, a: Any, b: Any, out: Any, scalars: Scalars) -> Any:
        global _seconds_forgone
        job = self.current
        _seconds_forgone += self._saving
        return job.run(a, b, out, scalars)
