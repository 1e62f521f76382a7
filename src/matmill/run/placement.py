"""Where host arrays are multiplied when no device is named: wherever that is sooner done."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from matmill.dtypes import is_device_dtype
from matmill.errors import DeviceError
from matmill.panels import A, B
from matmill.run.host_panels import HostPanels
from matmill.run.in_panels import within_limit
from matmill.run.job import Job, Request, Switching
from matmill.run.on_cpu import CpuJob
from matmill.run.staging import staged_job
from matmill.runtime.cuda import current_gpu, is_started
from matmill.runtime.cuda.link import download_seconds, upload_seconds

_ROUND_TRIP_SECONDS = 2e-4  # The host's share of the smallest product on a GPU.
_START_SECONDS = 2.0  # Loading CUDA, making a context, and a first kernel.
_LEAST_FLOAT_MULTIPLICATIONS = 1 << 32  # A smaller product of floats never starts CUDA.

_seconds_forgone = 0.0  # What the GPU would have saved so far, had it been started.


def faster_of_cpu_and_gpu(request: Request) -> Job:
    """The devices round floats differently, so only exact products may change device over time."""
    on_cpu = within_limit(request, CpuJob)
    if on_cpu.seconds <= _ROUND_TRIP_SECONDS or not all(map(is_device_dtype, request.dtypes)):
        return on_cpu
    if request.structure.is_invariant:  # The choice of device would depend on the sizes.
        return on_cpu
    multiplications = math.prod(request.out.shape) * request.a.shape[-1]
    if multiplications < _LEAST_FLOAT_MULTIPLICATIONS and not request.is_exact:
        return on_cpu
    saving = on_cpu.seconds - _trip_seconds(HostPanels.whole(request))
    if saving <= 0:
        return on_cpu
    return _until_repaid(on_cpu, saving) if request.is_exact else _faster(on_cpu)


def _trip_seconds(cut: HostPanels) -> float:
    """All but the kernels."""
    out = cut.request.out.nbytes
    sent = [
        cut.panels.visited(x) * cut.specs[x].dtype.itemsize
        if cut.panels.is_cut(x)
        else cut.panel_bytes(x)
        for x in (A, B)
    ]
    count = cut.panels.count
    each = upload_seconds((sum(sent) + out * cut.request.has_beta) // count)
    return count * (_ROUND_TRIP_SECONDS + each + download_seconds(out // count))


def _faster(on_cpu: Job) -> Job:
    def beside(gpu: int) -> Job:
        on_gpu = staged_job(on_cpu.request, gpu, fallback=on_cpu)
        return on_gpu if _trip_seconds(on_gpu.cut) + on_gpu.seconds < on_cpu.seconds else on_cpu

    try:
        return on_current_gpu(beside)
    except (DeviceError, MemoryError):
        return on_cpu


def on_current_gpu(make: Callable[[int], Job]) -> Job:
    """On whichever GPU is current in the calling thread, as PyTorch and CuPy have it."""
    on = functools.cache(make)
    return Switching(lambda: on(current_gpu()))


def _until_repaid(on_cpu: Job, saving: float) -> Job:
    """On the CPU until starting CUDA would have been repaid, by this run or over many."""
    settled = functools.cache(functools.partial(_faster, on_cpu))

    def choose() -> Job:
        return settled() if is_started() or _seconds_forgone + saving >= _START_SECONDS else on_cpu

    def count() -> None:
        global _seconds_forgone
        _seconds_forgone += saving

    return Switching(choose, count)
