"""What surrounds any strategy: from a caller's arrays to a job, and from its result back."""

from __future__ import annotations

from typing import Any

import numpy as np

from matmill.arrays import PAIR_SIGNATURES, SIGNATURES, signature_of
from matmill.arrays.base import Library
from matmill.options import Options, Scalars
from matmill.run.gram_operands import ProductOperands
from matmill.run.job import Job
from matmill.run.jobs import job_for
from matmill.run.on_kernels import KernelJob


def multiply(a: Any, b: Any, out: Any, scalars: Scalars, stream: Any, options: Options) -> Any:
    """Here and now: nothing is recorded, traced or deferred."""
    if stream is None:
        result = multiply_plain(a, b, out, scalars, options)
        if result is not NotImplemented:
            return result
    return multiply_unwrapped(a, b, out, scalars, stream, options)


def multiply_plain(a: Any, b: Any, out: Any, scalars: Scalars, options: Options) -> Any:
    """The short way, which nearly every call takes. NotImplemented if an array needs more."""
    x, y, at_a, at_b = PAIR_SIGNATURES[type(a), type(b)](a, b)
    z = None if out is None else SIGNATURES[type(out)](out)
    if not (x and y and (out is None or (z and not z[0].is_conjugated(z)))):
        return NotImplemented
    job = job_for(x, y, z, options)
    if at_a != at_b and out is scalars is None and isinstance(job, KernelJob):
        return job.product_at(at_a, at_b)  # Nothing below applies.
    if job.libraries and len({library.current_stream(x[1]) for library in job.libraries}) > 1:
        return NotImplemented  # Their streams must be ordered.
    if scalars is not None:
        job.request.check_scalars(scalars)
    if job.may_be_gram and _is_gram(job, x[0].pointer(a), y[0].pointer(b), scalars):
        job = job_for(x, y, z, options._replace(is_gram=True))
    result = job.run(a, b, out, scalars)
    if z:
        z[0].written(out, out)
    elif type(result) is np.ndarray and not result.ndim:
        return result[()]
    return result


def multiply_unwrapped(
    a: Any, b: Any, out: Any, scalars: Scalars, stream: Any, options: Options
) -> Any:
    """For lists, subclasses, foreign arrays and lazy views, and for a stream that is named."""
    operands = ProductOperands(a, b, out)
    operands.check_exact(options)
    # That has met the arrays' libraries. A process's first call must go as its later ones do.
    if (
        stream is None
        and (result := multiply_plain(a, b, out, scalars, options)) is not NotImplemented
    ):
        return result
    if out is None and operands.gpu is not None and operands.maker is None:
        out = operands.new_foreign(plan(a, b, None, scalars, stream, options).request.out)
        operands = ProductOperands(a, b, out)
    with operands.opened(stream) as (x, y, *rest):
        target = rest[0] if rest else None
        job = find_job(x, y, target, scalars, options, operands.lead)
        result = job.run(x, y, target, scalars)
    if out is not None:
        return out
    return operands.from_numpy(result, a, b) if operands.gpu is None else result


def plan(a: Any, b: Any, out: Any, scalars: Scalars, stream: Any, options: Options) -> Job:
    """The job that `multiply` would run, with nothing written."""
    operands = ProductOperands(a, b, out)
    with operands.opened(stream, writes=False) as (x, y, *rest):
        return find_job(x, y, rest[0] if rest else None, scalars, options, operands.lead)


def find_job(a: Any, b: Any, out: Any, scalars: Scalars, options: Options, lead: Library) -> Job:
    """For arrays that are plain already."""
    x, y, z = signature_of(a), signature_of(b), None if out is None else signature_of(out)
    # A call by the short way must find the same job.
    led = () if lead is x[0] else (lead,)
    job = job_for(x, y, z, options, *led)
    if scalars is not None:
        job.request.check_scalars(scalars)
    if job.may_be_gram and _is_gram(job, x[0].pointer(a), y[0].pointer(b), scalars):
        return job_for(x, y, z, options._replace(is_gram=True), *led)
    return job


def _is_gram(job: Job, at_a: int, at_b: int, scalars: Scalars) -> bool:
    """A complex alpha would leave it symmetric, but not Hermitian."""
    is_hermitian = job.request.a.is_conjugated != job.request.b.is_conjugated
    return at_a == at_b != 0 and not (is_hermitian and scalars and complex(scalars[0]).imag)
