"""Where host arrays are multiplied when no device is named: wherever that is sooner done."""

from __future__ import annotations

from typing import Any

from matmill.devices.cuda import is_started
from matmill.devices.cuda.link import download_seconds, upload_seconds
from matmill.dtypes import is_device_dtype
from matmill.errors import DeviceError
from matmill.execute.challenge import Challenged
from matmill.execute.job import Job, Request, Scalars
from matmill.execute.on_cpu import CpuJob
from matmill.execute.panels import within_limit
from matmill.execute.staging import staged_job
from matmill.execute.tiling import A, B, Tiling

_ROUND_TRIP_SECONDS = 2e-4  # The host's share of the smallest product on a GPU.
_START_SECONDS = 2.0  # Loading CUDA, making a context, and a first kernel.
_CLOSE = 3  # Estimates within this factor of each other may be in the wrong order.

_seconds_forgone = 0.0  # What the GPU would have saved so far, had it been started.


def faster_of_cpu_and_gpu(request: Request) -> Job:
    """CUDA is started only once it would have repaid its start, in this call or over many."""
    on_cpu = within_limit(request, CpuJob)
    if on_cpu.seconds <= _ROUND_TRIP_SECONDS:
        return on_cpu
    trip = _trip_seconds(Tiling.whole(request))
    dtypes = (request.a.dtype, request.b.dtype, request.out.dtype, request.dtype)
    longest_trip = on_cpu.seconds * (_CLOSE if is_started() else 1)
    if trip >= longest_trip or not all(map(is_device_dtype, dtypes)):
        return on_cpu
    saving = on_cpu.seconds - trip
    return _faster(on_cpu) if _is_repaid(saving) else _UntilRepaid(on_cpu, saving)


def _trip_seconds(tiling: Tiling) -> float:
    """All but the kernels."""
    out = tiling.request.out.nbytes
    sent = [tiling.visited_bytes(x) if tiling.is_cut(x) else tiling.panel_bytes(x) for x in (A, B)]
    count = tiling.count
    each = upload_seconds((sum(sent) + out * tiling.request.has_beta) // count)
    return count * (_ROUND_TRIP_SECONDS + each + download_seconds(out // count))


def _is_repaid(saving: float) -> bool:
    return is_started() or _seconds_forgone + saving >= _START_SECONDS


def _faster(on_cpu: Job) -> Job:
    try:
        on_gpu = staged_job(on_cpu.request, 0, fallback=on_cpu)
    except (DeviceError, MemoryError):
        return on_cpu
    estimates = {on_cpu: on_cpu.seconds, on_gpu: _trip_seconds(on_gpu.tiling) + on_gpu.seconds}
    favourite, rival = sorted(estimates, key=estimates.__getitem__)
    if estimates[rival] >= _CLOSE * estimates[favourite]:
        return favourite
    return Challenged(favourite, rival, estimates[rival])


class _UntilRepaid(Job):
    """On the CPU, counting what each run forgoes, until the GPU is started."""

    reusable = False

    def __init__(self, on_cpu: Job, saving: float) -> None:
        self.request, self.device_name = on_cpu.request, on_cpu.device_name
        self.choice, self.parts = on_cpu.choice, on_cpu.parts
        self._on_cpu, self._saving = on_cpu, saving
        self._settled: Job | None = None

    def run(self, a: Any, b: Any, out: Any, scalars: Scalars) -> Any:
        global _seconds_forgone
        if self._settled is None:
            if _is_repaid(self._saving):
                self._settled = _faster(self._on_cpu)
            else:
                _seconds_forgone += self._saving
        return (self._settled or self._on_cpu).run(a, b, out, scalars)
