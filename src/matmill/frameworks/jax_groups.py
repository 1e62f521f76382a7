"""The grouped product as a JAX primitive, with rules for `jit`, `grad` and `vmap`."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from matmill.frameworks import jax_buffers, rules
from matmill.options import Options, Scalars
from matmill.problem import ArraySpec
from matmill.run.grouped import grouped_request

PRODUCT = Primitive("matmill_grouped_matmul")
_compiled = jax.jit(PRODUCT.bind, static_argnames=("scalars", "options", "ragged"))


def _eagerly(*arrays: Any, **settings: Any) -> Any:
    with jax.disable_jit(False):
        return _compiled(*arrays, **settings)


def _result(
    a: Any, b: Any, offsets: Any, *, scalars: Scalars, options: Options, ragged: str
) -> Any:
    x, y, ends = (ArraySpec.dense(z.shape, z.dtype) for z in (a, b, offsets))
    spec = grouped_request(x, y, ends, None, options, ragged).out
    whole = a.sharding.update(spec=jax.sharding.PartitionSpec())
    return a.update(shape=spec.shape, dtype=spec.dtype, weak_type=False, sharding=whole)


def _transpose(
    gradient: Any, a: Any, b: Any, offsets: Any, *, scalars: Scalars, options: Options, ragged: str
) -> Any:
    if type(gradient) is ad.Zero:
        return None, None, None
    options = rules.for_gradients(options, gradient.dtype)

    def times(x: Any, y: Any, axis: str) -> Any:
        return PRODUCT.bind(x, y, offsets, scalars=scalars, options=options, ragged=axis)

    if ad.is_undefined_primal(a):
        return (
            cast_gradient(rules.grouped_gradient_of_a(times, gradient, b, ragged), a.aval),
            None,
            None,
        )
    return (
        None,
        cast_gradient(rules.grouped_gradient_of_b(times, gradient, a, ragged), b.aval),
        None,
    )


def cast_gradient(gradient: Any, like: Any) -> Any:
    return (gradient if like.dtype.kind == "c" else gradient.real).astype(like.dtype)


def _map(operands: Any, axes: Any, **settings: Any) -> tuple[Any, int]:
    mapped = {
        i: jnp.moveaxis(operands[i], axis, 0) for i, axis in enumerate(axes) if axis is not None
    }

    def one(slices: dict[int, Any]) -> Any:
        return PRODUCT.bind(*(slices.get(i, x) for i, x in enumerate(operands)), **settings)

    return jax.lax.map(one, mapped), 0


def _lower(call: Any, context: Any, *operands: Any, **settings: Any) -> Any:
    (result,) = (ArraySpec.dense(x.shape, x.dtype) for x in context.avals_out)
    lowered = mlir.lower_fun(functools.partial(call, result=result), multiple_results=False)
    return lowered(context, *operands, **settings)


PRODUCT.def_impl(_eagerly)
PRODUCT.def_abstract_eval(_result)
ad.defjvp(
    PRODUCT,
    lambda tangent, a, b, offsets, **settings: PRODUCT.bind(tangent, b, offsets, **settings),
    lambda tangent, a, b, offsets, **settings: PRODUCT.bind(a, tangent, offsets, **settings),
    None,
)
ad.primitive_transposes[PRODUCT] = _transpose
batching.primitive_batchers[PRODUCT] = _map
mlir.register_lowering(
    PRODUCT, functools.partial(_lower, jax_buffers.grouped_on_cpu), platform="cpu"
)
mlir.register_lowering(
    PRODUCT, functools.partial(_lower, jax_buffers.grouped_on_gpu), platform="cuda"
)
