"""Finds or makes the job for a call, from its arrays' signatures and its options."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable
from typing import Any

from matmill.arrays.base import Library, Signature
from matmill.arrays.numpy_arrays import NUMPY, borrowed
from matmill.options import Options, Scalars
from matmill.run.in_panels import within_limit
from matmill.run.inspectors import HostInspector, Inspector, KernelInspector
from matmill.run.job import Job, Make, Request, make_request, may_be_gram
from matmill.run.on_cpu import CpuJob
from matmill.run.on_kernels import KernelJob
from matmill.run.overflow import CheckedJob
from matmill.run.placement import faster_of_cpu_and_gpu, on_current_gpu
from matmill.run.staging import staged_job
from matmill.runtime import gpu_index
from matmill.runtime.cuda import open_gpu
from matmill.runtime.program import KernelDevice
from matmill.strategy import CpuStrategy


@functools.lru_cache(4096)
def job_for(
    a: Signature, b: Signature, out: Signature | None, options: Options, lead: Library | None = None
) -> Job:
    """`lead` lends its stream and its allocator. By default it is the first array's library."""
    request, gpu = request_for(a, b, out, options), a[1]
    first, second, third = libraries = a[0], b[0], (out or a)[0]
    if gpu is None:
        job = _host_job(request, options)
        job = job if first is second is third is NUMPY else _ThroughNumPy(job, libraries)
        job.may_be_gram = may_be_gram(request)
        return job
    device, lead = kernel_device(gpu, options), lead or first
    assert device
    job = KernelJob(request, device, gpu, lead, (first, second, third if out else lead))
    if request.is_checked:
        make = functools.partial(
            KernelJob, device=device, gpu=gpu, library=lead, readers=(first, second, lead)
        )
        job = CheckedJob(job, make, KernelInspector(device, lead, gpu))
    if not first is second is third:
        job.libraries = libraries
    job.may_be_gram = may_be_gram(request)
    return job


if hasattr(os, "register_at_fork"):  # A GPU's jobs cannot run in the child.
    os.register_at_fork(after_in_child=job_for.cache_clear)


def request_for(a: Signature, b: Signature, out: Signature | None, options: Options) -> Request:
    if a[1] != b[1] or (out and out[1] != a[1]):
        raise devices_differ({x[1] for x in (a, b, out) if x})
    if out and not out[2]:
        raise read_only()
    return make_request(a[0].spec(a), b[0].spec(b), out[0].spec(out) if out else None, options)


def devices_differ(gpus: Iterable[int | None]) -> ValueError:
    names = sorted("the CPU" if gpu is None else f"cuda:{gpu}" for gpu in gpus)
    return ValueError(
        f"the arrays are on different devices ({' and '.join(names)}): move them to one"
    )


def read_only() -> ValueError:
    return ValueError("output array is read-only: pass a writable out")


def kernel_device(gpu: int | None, options: Options) -> KernelDevice | None:
    """The device whose kernels reach the arrays where they are; None for the host's others."""
    name = options.device
    if gpu is None:
        if name != "emulator":
            return None
        from matmill.runtime.emulator import open_emulator

        return open_emulator()
    if name is not None and name not in ("cuda", f"cuda:{gpu}"):
        raise ValueError(
            f"the arrays are on cuda:{gpu}, and are multiplied there, not on {name}: "
            "move them, or leave device= out"
        )
    return open_gpu(gpu)


def _host_job(request: Request, options: Options) -> Job:
    """For NumPy's arrays."""
    inspector: Inspector = HostInspector()
    make: Make = functools.partial(placed, device=options.device)
    if emulator := kernel_device(None, options):
        on_it = functools.partial(
            KernelJob, device=emulator, gpu=0, library=NUMPY, readers=(NUMPY,) * 3
        )
        make, inspector = (
            functools.partial(within_limit, make=on_it),
            KernelInspector(emulator, NUMPY, 0),
        )
    job = make(request)
    return CheckedJob(job, make, inspector, in_panels=True) if request.is_checked else job


def placed(request: Request, device: str | None) -> Job:
    if device is None and request.strategy is None:
        return faster_of_cpu_and_gpu(request)
    if device == "cpu" or (device is None and isinstance(request.strategy, CpuStrategy)):
        return within_limit(request, CpuJob)
    if device is None or device == "cuda":
        return on_current_gpu(functools.partial(staged_job, request))
    return staged_job(request, gpu_index(device))


class _ThroughNumPy(Job):
    """Other libraries' host arrays, as views."""

    def __init__(self, job: Job, libraries: tuple[Library, Library, Library]) -> None:
        self.request, self._job, self._libraries = job.request, job, libraries
        self._maker = libraries[libraries[0] is NUMPY]

    @property
    def current(self) -> Job:
        return self._job.current

    def run(self, a: Any, b: Any, out: Any, scalars: Scalars) -> Any:
        first, second, third = self._libraries
        request = self.request
        x = a if first is NUMPY else borrowed(first.pointer(a), request.a)
        y = b if second is NUMPY else borrowed(second.pointer(b), request.b)
        if out is None:
            return self._maker.from_numpy(self._job.run(x, y, None, scalars))
        z = out if third is NUMPY else borrowed(third.pointer(out), request.out)
        self._job.run(x, y, z, scalars)
        return out
