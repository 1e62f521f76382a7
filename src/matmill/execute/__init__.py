"""What surrounds any strategy: from a caller's arrays to a job, and from its result back."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from matmill.arrays import LIBRARIES
from matmill.arrays.numpy_arrays import NUMPY
from matmill.execute.job import Job, Scalars
from matmill.execute.jobs import JOBS, Options, find_job
from matmill.execute.operands import Operands, check_writable


def multiply(
    a: Any,
    b: Any,
    out: Any,
    scalars: Scalars,
    stream: Any,
    options: Options,
    on_miss: Callable[..., Any] | None = None,
) -> Any:
    """By the job that an earlier call left, or else by `on_miss`: `multiply_afresh` by default."""
    kind = type(a)
    if stream is None and type(b) is kind and (out is None or type(out) is kind):
        # The common call, seen before, whose arrays need no converting or checking.
        try:
            signature = LIBRARIES[kind].signature  # job_key, without the cost of calling it.
            job = JOBS[signature(a), signature(b), out is None or signature(out), options]
        except (KeyError, TypeError):  # Not seen before, or an option cannot be a key.
            pass
        else:
            if scalars is not None:
                job.request.check_scalars(scalars)
            result = job.run(a, b, out, scalars)
            if out is not None:
                LIBRARIES[kind].written(out, out)
            elif kind is np.ndarray and not result.ndim:
                return result[()]
            return result
    return (on_miss or multiply_afresh)(a, b, out, scalars, stream, options)


def multiply_afresh(
    a: Any, b: Any, out: Any, scalars: Scalars, stream: Any, options: Options
) -> Any:
    operands = Operands((a, b), () if out is None else (out,))
    operands.check_exact(options)
    if out is None and operands.gpu is not None and operands.maker is None:
        out = operands.new_foreign(plan(a, b, None, scalars, stream, options).request.out)
        operands = Operands((a, b), (out,))
    with operands.opened(stream) as (x, y, *target):
        job = _checked_job(operands, x, y, target, scalars, options)
        result = job.run(x, y, target[0] if target else None, scalars)
    if out is not None:
        return out
    return operands.from_numpy(result, a, b) if operands.lead is NUMPY else result


def plan(a: Any, b: Any, out: Any, scalars: Scalars, stream: Any, options: Options) -> Job:
    """The job that `multiply` would run, with nothing written."""
    operands = Operands((a, b) if out is None else (a, b, out), ())
    with operands.opened(stream) as (x, y, *target):
        if target:
            check_writable(out, target[0])
        return _checked_job(operands, x, y, target, scalars, options)


def _checked_job(
    operands: Operands, a: Any, b: Any, target: list[Any], scalars: Scalars, options: Options
) -> Job:
    job = find_job(a, b, target[0] if target else None, options, operands.lead, operands.gpu)
    if scalars is not None:
        job.request.check_scalars(scalars)
    return job


def scaling(alpha: Any, beta: Any, out: Any) -> tuple[Scalars, bool, bool]:
    """alpha and beta for a job, and whether each has any effect."""
    for name, value in (("alpha", alpha), ("beta", beta)):
        if not isinstance(value, (numbers.Number, np.generic)) or isinstance(value, np.flexible):
            raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    # PyTorch 2.7 cannot trace `bool` of a symbolic number.
    has_alpha, has_beta = not alpha == 1, not beta == 0  # noqa: SIM201
    if has_beta and out is None:
        raise ValueError("beta scales what out already holds, so it needs out=")
    scalars = (alpha if has_alpha else 1, beta if has_beta else 0)
    return scalars if has_alpha or has_beta else None, has_alpha, has_beta
