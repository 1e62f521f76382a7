"""A product of GPU arrays whose M, N or K is several axes, which packing reads where they lie."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Any

from matmill.arrays import PAIR_SIGNATURES
from matmill.arrays.base import Signature
from matmill.arrays.numpy_arrays import NUMPY
from matmill.dtypes import is_device_dtype
from matmill.options import Options
from matmill.problem import ArraySpec, Nest, joined_axes
from matmill.run.job import make_request
from matmill.run.jobs import kernel_device
from matmill.run.on_kernels import KernelJob

Ranks = tuple[int, int, int]  # How many axes M, K and N are.

_LONGEST_AXIS = 2**30


def multiply_nested(a: Any, b: Any, ranks: Ranks, options: Options) -> Any:
    """`a` is (batch, M, K) and `b` (batch, K, N). NotImplemented where copies would be quicker."""
    x, y, _, _ = PAIR_SIGNATURES[type(a), type(b)](a, b)
    job = x and y and x[:2] == y[:2] and _job_for(x, y, ranks, options)
    return job.run(a, b, None, None) if job else NotImplemented


@functools.lru_cache(1024)
def _job_for(x: Signature, y: Signature, ranks: Ranks, options: Options) -> KernelJob | None:
    library, gpu = x[:2]
    specs = library.spec(x), library.spec(y)
    device = kernel_device(gpu, options) if gpu is not None or library is NUMPY else None
    is_plain = all(z.is_aligned and z.nbytes and is_device_dtype(z.dtype) for z in specs)
    if not (device and is_plain) or options.strategy or options.checks_overflow:
        return None
    (a, a_nests), (b, b_nests) = _flat(specs[0], *ranks[:2]), _flat(specs[1], *ranks[1:])
    if max(*a.shape[-2:], b.shape[-1]) >= _LONGEST_AXIS:
        return None
    nests = a_nests, b_nests and (b_nests[1], b_nests[0])
    copies = (
        ArraySpec.dense(z.shape, z.dtype) if n else z for z, n in zip((a, b), nests, strict=True)
    )
    make = functools.partial(
        KernelJob, device=device, gpu=gpu or 0, library=library, readers=(library,) * 3
    )
    copied = make(make_request(next(copies), next(copies), None, options))
    request = make_request(a, b, None, options)
    job = make(replace(request, structure=request.structure._replace(nests=nests)))
    rates, bandwidth = device.gpu.rates, device.gpu.bandwidth
    copying = sum(
        rates.host_launch + 2 * rates.pack_traffic * z.nbytes / bandwidth
        for z, nest in zip((a, b), nests, strict=True)
        if nest
    )
    is_packed = job.choice.strategy.name != "general"
    return job if is_packed and job.seconds < copied.seconds + copying else None


def _flat(x: ArraySpec, first: int, second: int) -> tuple[ArraySpec, tuple[Nest, Nest] | None]:
    """As a batch of matrices, with the nests of their two axes unless strides alone will do."""
    batch, size = len(x.shape) - first - second, x.dtype.itemsize
    parts = slice(batch, batch + first), slice(batch + first, None)
    rows, cols = (joined_axes(x.shape[part], x.strides[part]) for part in parts)
    shape = x.shape[:batch] + tuple(math.prod(x.shape[part]) for part in parts)
    if len(rows) == len(cols) == 1:
        return replace(x, shape=shape, strides=(*x.strides[:batch], rows[0][1], cols[0][1])), None
    rows, cols = (tuple((n, step // size) for n, step in nest) for nest in (rows, cols))
    strides = *x.strides[:batch], shape[-1] * size, size
    return replace(x, shape=shape, strides=strides), (rows, cols)
