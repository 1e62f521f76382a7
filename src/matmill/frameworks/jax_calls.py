"""The product as a JAX primitive, with rules for `jit`, `grad` and `vmap`."""

from __future__ import annotations

import functools
from typing import Any

import jax

if jax.__version_info__ < (0, 8):  # Before the imports that an older one lacks.
    raise TypeError(f"matmill takes arrays from JAX 0.8 on, not {jax.__version__}: upgrade it")

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from matmill import run
from matmill.arrays.numpy_arrays import NUMPY
from matmill.dtypes import DType, is_integer
from matmill.frameworks import jax_buffers, jax_groups, jax_sharding, rules
from matmill.options import Options, Scalars
from matmill.problem import ArraySpec
from matmill.run import grouped
from matmill.run.operands import Operands
from matmill.run.overflow import CheckedJob

_PRODUCT = Primitive("matmill_matmul")
_move = jnp.moveaxis


def _check_call(out: Any, stream: Any) -> None:
    if out is not None:
        raise TypeError("out= cannot be used with JAX, whose arrays never change: use the result")
    if stream is not None:
        raise TypeError("stream= cannot be used with JAX, which chooses its own: leave it out")


def _hashed_apart(scalars: Scalars) -> Scalars:
    """JAX finds what it has compiled by ==, and float32(0.1) == 0.1."""
    return scalars and (scalars[0].item() if isinstance(scalars[0], np.generic) else scalars[0], 0)


def multiply_grouped(
    arrays: tuple[Any, Any, Any], out: Any, scalars: Scalars, stream: Any, options: Options
) -> Any:
    _check_call(out, stream)
    a, b, offsets = (x if isinstance(x, jax.Array) else NUMPY.plain(x) for x in arrays)
    x, y, ends = _specs(a, b, offsets)
    request = grouped.grouped_request(x, y, ends, None, options, "m")
    for name, spec in (("the result", request.out), ("a", x), ("b", y)):
        _check_not_narrowed(name, spec.dtype)
    if scalars:
        request.check_scalars(scalars)
    is_on_host = not isinstance(offsets, jax.Array) or (
        not isinstance(offsets, jax.core.Tracer)
        and all(z.platform == "cpu" for z in offsets.devices())
    )
    if is_on_host:  # XLA would turn the ValueError into an error of its own.
        grouped.check_offsets(np.asarray(offsets), a.shape[0])
    if request.is_checked:
        if any(isinstance(z, jax.core.Tracer) for z in arrays):
            raise rules.cannot_trace_overflow()
        operands = Operands([_on_one_device(z) for z in (a, b, offsets)], ())
        with operands.opened(None) as plain:  # Outside XLA, for the same reason.
            grouped.run_grouped(plain, None, scalars, options, "m", operands.lead)
        options = options.cast_to(request.dtype)._replace(checks_overflow=False)
    if is_integer(request.dtype):
        a, b = jax.lax.stop_gradient((a, b))
    return jax_groups.PRODUCT.bind(
        jnp.asarray(a),
        jnp.asarray(b),
        jnp.asarray(offsets),
        scalars=_hashed_apart(scalars),
        options=options,
        ragged="m",
    )


def multiply(a: Any, b: Any, out: Any, scalars: Scalars, stream: Any, options: Options) -> Any:
    _check_call(out, stream)
    is_traced = any(isinstance(x, jax.core.Tracer) for x in (a, b))
    if not is_traced and not (isinstance(a, jax.Array) and isinstance(b, jax.Array)):
        # It refuses different devices, where JAX would copy between them.
        Operands([x.addressable_data(0) if isinstance(x, jax.Array) else x for x in (a, b)], ())
    a, b = (x if isinstance(x, jax.Array) else NUMPY.plain(x) for x in (a, b))
    request = rules.checked_request(_specs(a, b), scalars, options)
    for name, spec in (("the result", request.out), ("a", request.a), ("b", request.b)):
        _check_not_narrowed(name, spec.dtype)
    if request.is_checked:
        if is_traced:
            raise rules.cannot_trace_overflow()
        _check_overflow(a, b, scalars, options)
        options = options.cast_to(request.dtype)._replace(checks_overflow=False)
    if is_traced and is_integer(request.out.dtype):
        a, b = jax.lax.stop_gradient((a, b))
    return (_product if is_traced else _eagerly)(
        a, b, scalars=_hashed_apart(scalars), options=options
    )


def _product(a: Any, b: Any, **settings: Any) -> Any:
    return jax_sharding.sharded_product(functools.partial(_PRODUCT.bind, **settings), a, b)


def _specs(*arrays: Any) -> list[ArraySpec]:
    return [ArraySpec.dense(x.shape, x.dtype) for x in arrays]


def _check_not_narrowed(name: str, dtype: DType) -> None:
    if (narrowed := jax.dtypes.canonicalize_dtype(dtype)) != dtype:
        raise TypeError(
            f"{name} is {dtype}, which JAX would narrow to {narrowed}: turn on x64, with "
            "jax.config.update('jax_enable_x64', True), or use narrower operands or dtype="
        )


def _check_overflow(a: Any, b: Any, scalars: Scalars, options: Options) -> None:
    """Outside XLA, which would turn the OverflowError into an error of its own."""
    a, b = map(_on_one_device, (a, b))
    job = run.plan(a, b, None, scalars, None, options)
    assert isinstance(job, CheckedJob)
    with Operands((a, b), ()).opened(None) as (x, y):
        job.check(x, y, None, scalars)


def _on_one_device(array: Any) -> Any:
    if not isinstance(array, jax.Array) or len(array.devices()) == 1:
        return array
    return jax.device_put(array, min(array.devices(), key=lambda device: device.id))


_compiled = jax.jit(_product, static_argnames=("scalars", "options"))


def _eagerly(a: Any, b: Any, **settings: Any) -> Any:
    with jax.disable_jit(False):
        return _compiled(a, b, **settings)


def _result(a: Any, b: Any, *, scalars: Scalars, options: Options) -> Any:
    spec = rules.checked_request(_specs(a, b), scalars, options).out
    like = b if a.sharding.mesh.empty else a  # For its mesh, and the axes along which both vary.
    return like.update(
        shape=spec.shape,
        dtype=spec.dtype,
        weak_type=a.weak_type and b.weak_type and options.dtype is None,
        sharding=like.sharding.update(spec=jax.sharding.PartitionSpec()),
    )


def _transpose(gradient: Any, a: Any, b: Any, *, scalars: Scalars, options: Options) -> Any:
    if type(gradient) is ad.Zero:
        return None, None
    options = rules.for_gradients(options, gradient.dtype)
    times = functools.partial(_product, scalars=scalars, options=options)
    if ad.is_undefined_primal(a):
        return jax_groups.cast_gradient(
            rules.gradient_of_a(_move, times, gradient, a.aval.shape, b), a.aval
        ), None
    return None, jax_groups.cast_gradient(
        rules.gradient_of_b(_move, times, gradient, a, b.aval.shape), b.aval
    )


def _map(operands: Any, axes: Any, **settings: Any) -> tuple[Any, int]:
    a, b = operands
    return rules.mapped(_move, functools.partial(_product, **settings), a, b, axes), 0


def _lower(call: Any, context: Any, *operands: Any, **settings: Any) -> Any:
    (result,) = _specs(*context.avals_out)
    lowered = mlir.lower_fun(functools.partial(call, result=result), multiple_results=False)
    (value,) = lowered(context, *operands, **settings)
    jax_sharding.add_sharding_rule(value.owner, *(x.shape for x in context.avals_in))
    return [value]


_PRODUCT.def_impl(_eagerly)
_PRODUCT.def_abstract_eval(_result)
ad.defjvp(
    _PRODUCT,
    lambda tangent, a, b, **settings: _product(tangent, b, **settings),
    lambda tangent, a, b, **settings: _product(a, tangent, **settings),
)
ad.primitive_transposes[_PRODUCT] = _transpose
batching.primitive_batchers[_PRODUCT] = _map
mlir.register_lowering(_PRODUCT, functools.partial(_lower, jax_buffers.on_cpu), platform="cpu")
mlir.register_lowering(_PRODUCT, functools.partial(_lower, jax_buffers.on_gpu), platform="cuda")
