"""Checks a call on JAX arrays before XLA sees it: XLA would turn any error into one of its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax

if jax.__version_info__ < (0, 8):  # Before the imports that an older one lacks.
    raise TypeError(f"matmill takes arrays from JAX 0.8 on, not {jax.__version__}: upgrade it")

import numpy as np

from matmill import run
from matmill.arrays.numpy_arrays import NUMPY
from matmill.dtypes import DType, is_integer
from matmill.frameworks import jax_ops, rules
from matmill.options import Options, Scalars
from matmill.run import grouped
from matmill.run.operands import Operands
from matmill.run.overflow import CheckedJob


def multiply(a: Any, b: Any, out: Any, scalars: Scalars, stream: Any, options: Options) -> Any:
    if not (_is_traced((a, b)) or (isinstance(a, jax.Array) and isinstance(b, jax.Array))):
        # It refuses different devices, where JAX would copy between them.
        Operands([x.addressable_data(0) if isinstance(x, jax.Array) else x for x in (a, b)], ())
    return _call((a, b), out, scalars, stream, options, "")


def multiply_grouped(
    arrays: tuple[Any, Any, Any], out: Any, scalars: Scalars, stream: Any, options: Options
) -> Any:
    return _call(arrays, out, scalars, stream, options, "m")


def _call(
    given: Sequence[Any], out: Any, scalars: Scalars, stream: Any, options: Options, ragged: str
) -> Any:
    if out is not None:
        raise TypeError("out= cannot be used with JAX, whose arrays never change: use the result")
    if stream is not None:
        raise TypeError("stream= cannot be used with JAX, which chooses its own: leave it out")
    a, b, *offsets = arrays = [x if isinstance(x, jax.Array) else NUMPY.plain(x) for x in given]
    request = rules.checked_request(jax_ops.specs(*arrays), scalars, options, ragged)
    for name, spec in (("the result", request.out), ("a", request.a), ("b", request.b)):
        _check_not_narrowed(name, spec.dtype)
    if ragged and _is_on_host(offsets[0]):
        grouped.check_offsets(np.asarray(offsets[0]), a.shape[0])
    is_traced = _is_traced(arrays)
    if request.is_checked:
        if is_traced:
            raise rules.cannot_trace_overflow()
        _check_overflow(list(map(_on_one_device, arrays)), scalars, options, ragged)
        options = options.cast_to(request.dtype)._replace(checks_overflow=False)
    if is_traced and is_integer(request.out.dtype):
        a, b = jax.lax.stop_gradient((a, b))
    if scalars and isinstance(scalars[0], np.generic):
        scalars = scalars[0].item(), 0  # JAX finds what it has compiled by ==, and f32(0.1) == 0.1.
    product = jax_ops.product if is_traced else jax_ops.eagerly
    return product(a, b, *offsets, scalars=scalars, options=options, ragged=ragged)


def _is_traced(arrays: Sequence[Any]) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in arrays)


def _is_on_host(array: Any) -> bool:
    if not isinstance(array, jax.Array):
        return True
    return not _is_traced([array]) and all(x.platform == "cpu" for x in array.devices())


def _check_not_narrowed(name: str, dtype: DType) -> None:
    if (narrowed := jax.dtypes.canonicalize_dtype(dtype)) != dtype:
        raise TypeError(
            f"{name} is {dtype}, which JAX would narrow to {narrowed}: turn on x64, with "
            "jax.config.update('jax_enable_x64', True), or use narrower operands or dtype="
        )


def _check_overflow(arrays: list[Any], scalars: Scalars, options: Options, ragged: str) -> None:
    operands = Operands(arrays, ())
    with operands.opened(None) as plain:
        if ragged:
            grouped.run_grouped(plain, None, scalars, options, ragged, operands.lead)
            return
        a, b = plain
        job = run.find_job(a, b, None, scalars, options, operands.lead)
        assert isinstance(job, CheckedJob)
        job.check(a, b, None, scalars)


def _on_one_device(array: Any) -> Any:
    if not isinstance(array, jax.Array) or len(array.devices()) == 1:
        return array
    return jax.device_put(array, min(array.devices(), key=lambda device: device.id))
