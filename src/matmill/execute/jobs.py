"""Finds or makes the job for a call's plain arrays."""

from __future__ import annotations

import os
from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from matmill.arrays import LIBRARIES, as_dtype
from matmill.arrays.base import Library
from matmill.devices import check_name, gpu_index
from matmill.devices.cuda import open_gpu
from matmill.devices.program import KernelDevice
from matmill.dtypes import Casting, allows_tf32, check_modulus, is_integer, residue_dtype
from matmill.execute.budget import parse_budget
from matmill.execute.inspectors import HostInspector, KernelInspector
from matmill.execute.job import Job, Request
from matmill.execute.on_cpu import CpuJob
from matmill.execute.on_kernels import KernelJob
from matmill.execute.overflow import CheckedJob
from matmill.execute.overflow_panels import CheckedInPanels
from matmill.execute.panels import within_limit
from matmill.execute.placement import OnCurrentGpu, faster_of_cpu_and_gpu
from matmill.execute.staging import staged_job
from matmill.planner import find_strategy
from matmill.problem import check
from matmill.strategies.base import CpuStrategy


class Given(NamedTuple):
    """The caller's options, not yet checked."""

    dtype: Any
    casting: Casting
    modulus: Any
    overflow: str
    precision: str
    device: Any
    strategy: Any
    memory_limit: Any
    has_alpha: bool
    has_beta: bool


Options: TypeAlias = tuple[Any, ...]  # Given's fields: a plain tuple is quicker to make.

_MOST_JOBS = 1024

#: By `job_key`. A job holds shapes and kernels, never an array or anything of its values.
JOBS: dict[Hashable, Job] = {}

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=JOBS.clear)


def check_hashable(options: Options) -> None:
    try:
        hash(options)
    except TypeError:
        for name, value in zip(Given._fields, options, strict=True):
            if not isinstance(value, Hashable):
                raise TypeError(
                    f"{name}= cannot be a {type(value).__name__}: pass one plain value"
                ) from None
        raise


def job_key(a: Any, b: Any, out: Any, options: Options) -> Hashable:
    return (
        LIBRARIES[type(a)].signature(a),
        LIBRARIES[type(b)].signature(b),
        out is None or LIBRARIES[type(out)].signature(out),
        options,
    )


def make_request(a: Any, b: Any, out: Any, options: Options) -> Request:
    given = Given(*options)
    if given.overflow not in ("wrap", "raise"):
        raise ValueError(f"unknown overflow {given.overflow!r}: use 'wrap' or 'raise'")
    x, y = LIBRARIES[type(a)].describe(a), LIBRARIES[type(b)].describe(b)
    target = None if out is None else LIBRARIES[type(out)].describe(out)
    dtype, casting, modulus = as_dtype(given.dtype), given.casting, 0
    if given.modulus is not None:
        np.can_cast(bool, bool, casting)  # Any rule will do, but it must be one.
        modulus, casting = check_modulus(given.modulus), "unsafe"
        if target and (dtype is None or is_integer(dtype)):
            dtype = target.dtype
        dtype = residue_dtype(x.dtype, y.dtype, dtype, modulus)
    integers = is_integer(x.dtype) and is_integer(y.dtype)
    would_round = integers and not is_integer(np.promote_types(x.dtype, y.dtype))
    if given.overflow == "raise" and dtype is None and would_round:  # uint64 with a signed type.
        dtype = target.dtype if target and target.dtype.kind in "iu" else np.dtype(np.int64)
    is_unsigned = dtype is not None and dtype.kind == "u"
    if given.overflow == "raise" and integers and is_unsigned and casting == "same_kind":
        casting = "unsafe"  # A negative operand keeps its value: only the result must fit.
    result, dtype = check(x, y, target, dtype, casting)
    exact = integers and dtype.kind in "iu"
    checked = given.overflow == "raise" and exact and not modulus
    if checked and result.dtype.kind in "iu":
        # What is stored is then the true value, however narrow the operands are.
        dtype = result.dtype
    elif checked and given.has_beta:
        raise TypeError(f"overflow='raise' with beta needs an integer out, and not {result.dtype}")
    strategy, tf32 = find_strategy(given.strategy), allows_tf32(given.precision, dtype)
    scaling, limit = (given.has_alpha, given.has_beta), parse_budget(given.memory_limit)
    return Request(x, y, result, dtype, *scaling, strategy, tf32, modulus, checked, limit)


def kernel_device(gpu: int | None, options: Options) -> KernelDevice | None:
    """The device whose kernels reach the arrays where they are; None for the host's others."""
    name = _device_name(options)
    if gpu is None:
        if name != "emulator":
            return None
        from matmill.devices.emulator import open_emulator

        return open_emulator()
    if name not in (None, "cuda", f"cuda:{gpu}"):
        raise ValueError(
            f"the arrays are on cuda:{gpu}, and are multiplied there, not on {name}: "
            "move them, or leave device= out"
        )
    return open_gpu(gpu)


def find_job(a: Any, b: Any, out: Any, options: Options, lead: Library, gpu: int | None) -> Job:
    """`lead` is the library that allocates, on `gpu`; host arrays are all NumPy's by now."""
    check_hashable(options)
    key = job_key(a, b, out, options)
    if (job := JOBS.get(key)) and job.reusable:
        return job
    request = make_request(a, b, out, options)
    device = kernel_device(gpu, options)
    readers = [lead if x is None else LIBRARIES[type(x)] for x in (a, b, out)]

    def make(wanted: Request, has_own_out: bool) -> Job:
        if device is None:
            return _host_job(wanted, _device_name(options))
        arrays = readers[0], readers[1], lead if has_own_out else readers[2]
        on_device = partial(KernelJob, device=device, gpu=gpu or 0, library=lead, readers=arrays)
        return within_limit(wanted, on_device) if gpu is None else on_device(wanted)

    if request.is_checked:
        inspector = KernelInspector(device, lead, gpu or 0) if device else HostInspector()
        job = (CheckedInPanels if gpu is None else CheckedJob)(request, make, inspector)
    else:
        job = make(request, False)
    if len(JOBS) >= _MOST_JOBS:
        JOBS.clear()
    JOBS[key] = job
    return job


def _device_name(options: Options) -> str | None:
    device = Given(*options).device
    return None if device is None else check_name(device)


def _host_job(request: Request, device: str | None) -> Job:
    if device is None and request.strategy is None:
        return faster_of_cpu_and_gpu(request)
    if device == "cpu" or (device is None and isinstance(request.strategy, CpuStrategy)):
        return within_limit(request, CpuJob)
    if device in (None, "cuda"):
        return OnCurrentGpu(partial(staged_job, request))
    return staged_job(request, gpu_index(device))
