"""Products whose rows, or whose K, are cut into groups by offsets that only the device reads."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from matmill.arrays import SIGNATURES, signature_of
from matmill.arrays.base import Library, Signature
from matmill.arrays.numpy_arrays import NUMPY
from matmill.options import Options, Scalars
from matmill.problem import ArraySpec, Shape, overlap
from matmill.run.inspectors import HostInspector, Inspector, KernelInspector
from matmill.run.job import Job, Request, make_request
from matmill.run.jobs import kernel_device, placed
from matmill.run.on_kernels import KernelJob
from matmill.run.operands import Operands
from matmill.run.overflow import CheckedJob
from matmill.runtime.program import KernelDevice

_OFFSETS = struct.Struct("Qq")  # The end of a kernel's Call.


def grouped_request(
    a: ArraySpec,
    b: ArraySpec,
    offsets: ArraySpec,
    out: ArraySpec | None,
    options: Options,
    ragged: str,
) -> Request:
    """Along "m", group g is `a[rows] @ b[g]`. Along "k", it is `a[:, rows] @ b[rows]`."""
    if ragged == "m":
        _check_shapes(a.shape, b.shape, offsets, out.shape if out else None)
        one = replace(b, shape=b.shape[1:], strides=b.strides[1:])
        request = replace(make_request(a, one, out, options), b=b)
    else:
        # It sums over the rows, so it could not be invariant.
        request = make_request(a, b, None, options._replace(is_invariant=False))
        request.out = ArraySpec.dense(offsets.shape + request.out.shape, request.dtype)
    request.structure = request.structure._replace(ragged=ragged, offset_type=offsets.dtype.name)
    return request


def _check_shapes(a: Shape, b: Shape, offsets: ArraySpec, out: Shape | None) -> None:
    if len(a) != 2 or len(b) != 3:
        raise ValueError(
            f"grouped_matmul takes a of rows×K and b of groups×K×N, not shapes {a} and {b}"
        )
    if a[1] != b[1]:
        raise ValueError(
            f"grouped_matmul: shapes {a} and {b} differ in K: "
            f"b of shape {b[0], a[1], b[2]} would fit"
        )
    if offsets.shape != b[:1]:
        raise ValueError(
            f"grouped_matmul: offsets has shape {offsets.shape}, and needs shape {b[:1]}: "
            "the end row of each of b's groups"
        )
    if offsets.dtype.kind not in "iu" and b[0]:
        raise TypeError(f"grouped_matmul: offsets must be integers, not {offsets.dtype}")
    if a[0] and not b[0]:
        raise ValueError(f"grouped_matmul: a has {a[0]} rows, and b has no group for them")
    if out is not None and out != (a[0], b[2]):
        raise ValueError(f"grouped_matmul: out has shape {out}, and needs shape {a[0], b[2]}")


def check_offsets(offsets: NDArray[Any], length: int) -> None:
    ends = offsets.tolist()
    for group, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        if not start <= end <= length:
            raise ValueError(
                f"offsets[{group}] is {end}, and must be from {start} to {length}: each is the "
                "row at which its group ends, as the cumulative sum of their sizes gives it"
            )
    if ends and ends[-1] != length:
        raise ValueError(
            f"the last offset is {ends[-1]}, and must be the number of rows, {length}: "
            "pass the cumulative sum of the groups' sizes"
        )


def multiply_grouped(
    arrays: tuple[Any, Any, Any],
    out: Any,
    scalars: Scalars,
    stream: Any,
    options: Options,
    ragged: str = "m",
) -> Any:
    """`arrays` are a, b and the offsets."""
    if out is None and stream is None:
        signed = [SIGNATURES[type(x)](x) for x in arrays]
        places = {x and x[:2] for x in signed}
        if len(places) == 1 and (place := places.pop()) and place[1] is not None:
            return run_grouped(arrays, None, scalars, options, ragged, place[0])
    operands = Operands(arrays, () if out is None else (out,))
    operands.check_exact(options)
    with operands.opened(stream) as (a, b, offsets, *rest):
        target = rest[0] if rest else None
        if out is not None or operands.gpu is None or operands.maker:
            result = run_grouped((a, b, offsets), target, scalars, options, ragged, operands.lead)
            if out is not None:
                return out
            return operands.from_numpy(result, *arrays[:2]) if operands.gpu is None else result
        signatures = tuple(map(signature_of, (a, b, offsets)))
        out = operands.new_foreign(_request_for(signatures, options, ragged).out)
    return multiply_grouped(arrays, out, scalars, stream, options, ragged)


def run_grouped(
    arrays: Sequence[Any],
    out: Any,
    scalars: Scalars,
    options: Options,
    ragged: str,
    lead: Library,
) -> Any:
    """On arrays that are plain already."""
    a, b, offsets = arrays
    signatures = tuple([signature_of(x) for x in (*arrays, out) if x is not None])
    request, gpu = _request_for(signatures, options, ragged), signatures[0][1]
    if scalars is not None:
        request.check_scalars(scalars)
    if gpu is None:
        check_offsets(offsets, a.shape[ragged == "k"])
    make: Callable[[Request], Job] = functools.partial(_Loop, offsets, options.device)
    device = kernel_device(gpu, options)
    if device:
        first, second, third, *written = (x[0] for x in signatures)
        spec, at = third.spec(signatures[2]), third.pointer(offsets)
        if not spec.is_aligned:
            raise ValueError("grouped_matmul: offsets is misaligned: pass a copy")
        if written and overlap(at, spec.extent, written[0].pointer(out), request.out.extent):
            raise ValueError("grouped_matmul: out would overwrite offsets: pass a copy of them")
        where = _OFFSETS.pack(at, spec.strides[0] // spec.dtype.itemsize)

        def make(each: Request) -> Job:
            readers = first, second, written[0] if written and each is request else lead
            return _OneLaunch(_kernel_job(each, device, gpu or 0, lead, readers), readers, where)

    job = make(request)
    if request.is_checked:
        inspector: Inspector = (
            KernelInspector(device, lead, gpu or 0) if device else HostInspector()
        )
        job = CheckedJob(job, make, inspector)
    return job.run(a, b, out, scalars)


@functools.lru_cache(1024)
def _request_for(signatures: tuple[Signature, ...], options: Options, ragged: str) -> Request:
    a, b, offsets, *out = (x[0].spec(x) for x in signatures)
    return grouped_request(a, b, offsets, out[0] if out else None, options, ragged)


@functools.lru_cache(1024)
def _kernel_job(
    request: Request,
    device: KernelDevice,
    gpu: int,
    lead: Library,
    readers: tuple[Library, Library, Library],
) -> KernelJob:
    return KernelJob(request, device, gpu, lead, readers)


class _OneLaunch(Job):
    def __init__(self, job: KernelJob, readers: tuple[Library, ...], offsets: bytes) -> None:
        self.request, self._job, self._readers, self._offsets = job.request, job, readers, offsets

    def run(self, a: Any, b: Any, out: Any, scalars: Scalars) -> Any:
        packed = self.request.pack_scalars(scalars) + self._offsets
        return self._job.run_at(
            self._readers[0].pointer(a), self._readers[1].pointer(b), out, packed
        )


class _Loop(Job):
    """Host arrays, a group at a time."""

    def __init__(self, offsets: NDArray[Any], device: str | None, request: Request) -> None:
        self.request, self._ends, self._device = request, offsets.tolist(), device

    def run(self, a: Any, b: Any, out: Any, scalars: Scalars) -> Any:
        request, structure = self.request, self.request.structure
        if out is None:
            out = np.empty(request.out.shape, request.out.dtype)
        a, b = (x.copy() if np.may_share_memory(x, out) else x for x in (a, b))
        products = []
        for group, rows in enumerate(map(slice, [0, *self._ends], self._ends)):
            if structure.ragged == "k":
                parts = a[:, rows], b[rows], out[group]
            else:
                parts = a[rows], b[group], out[rows]
            x, y, z = map(NUMPY.describe, parts)
            part = replace(request, a=x, b=y, out=z, structure=structure._replace(ragged=""))
            products.append((_host_job(part, self._device), parts))
        # All are planned first, so that a refusal comes before anything is written.
        for job, (x, y, z) in products:
            job.run(x, y, z, scalars)
        return out


_host_job = functools.lru_cache(4096)(placed)
