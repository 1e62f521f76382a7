"""What keeps the contract when K is cut: the type that parts are added in, and the last step."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from matmill.arrays.numpy_arrays import NUMPY
from matmill.dtypes import FLOAT32, HALVES, DType
from matmill.options import Scalars
from matmill.problem import ORDINARY
from matmill.run.job import Request
from matmill.run.on_cpu import CpuJob


def sum_dtype(request: Request) -> DType:
    """Halves are added in float32, and truths are counted. Integers wrap as the whole sum does."""
    if request.dtype.kind == "b":
        return np.dtype(np.uint32 if request.a.shape[-1] < 2**32 else np.uint64)
    return FLOAT32 if request.dtype in HALVES else request.dtype


def operand_dtype(request: Request, given: DType) -> DType:
    """What an operand must be cast to first, where multiplying in `sum_dtype` would skip that."""
    return given if request.modulus or sum_dtype(request) == request.dtype else request.dtype


@np.errstate(all="ignore")
def cast(array: NDArray[Any], dtype: DType) -> NDArray[Any]:
    return array if array.dtype == dtype else array.astype(dtype, order="C")


@np.errstate(all="ignore")
def finish(request: Request, total: NDArray[Any], out: NDArray[Any], scalars: Scalars) -> None:
    """Rounds, scales and stores a complete sum, as a job for the whole of K would."""
    if scalars is None:
        np.copyto(out, total.astype(request.dtype, copy=False), casting="unsafe")
        return
    # A half that is scaled into its own type is rounded once, at the end.
    dtype = total.dtype if out.dtype == request.dtype else request.dtype
    # Each sum is a row of one, times one: that leaves alpha, beta and the modulus to a job.
    arrays = total[..., None], np.ones(1, total.dtype), out
    a, b, target = map(NUMPY.describe, arrays)
    scaling = replace(request, a=a, b=b, out=target, dtype=dtype, strategy=None, structure=ORDINARY)
    CpuJob(scaling).run(*arrays, scalars)
