"""The product and the grouped product as JAX primitives, with rules for `jit`, `grad` and `vmap`.

Their `settings` are `scalars`, `options` and `ragged`, which is empty for the plain product.
"""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from matmill.frameworks import jax_buffers, jax_sharding, rules
from matmill.options import Options
from matmill.problem import ArraySpec

_PLAIN, _GROUPED = Primitive("matmill_matmul"), Primitive("matmill_grouped_matmul")


def product(*arrays: Any, **settings: Any) -> Any:
    if settings["ragged"]:
        return _GROUPED.bind(*jax_sharding.varying_alike(*arrays), **settings)
    return jax_sharding.sharded_product(functools.partial(_PLAIN.bind, **settings), *arrays)


_compiled = jax.jit(product, static_argnames=("scalars", "options", "ragged"))


def eagerly(*arrays: Any, **settings: Any) -> Any:
    with jax.disable_jit(False):
        return _compiled(*arrays, **settings)


def specs(*arrays: Any) -> list[ArraySpec]:
    return [ArraySpec.dense(x.shape, x.dtype) for x in arrays]


def _result(a: Any, b: Any, *offsets: Any, **settings: Any) -> Any:
    spec = rules.checked_request(specs(a, b, *offsets), **settings).out
    like = b if a.sharding.mesh.empty else a  # For its mesh, and the axes along which all vary.
    return like.update(
        shape=spec.shape,
        dtype=spec.dtype,
        weak_type=a.weak_type and b.weak_type and settings["options"].dtype is None,
        sharding=like.sharding.update(spec=jax.sharding.PartitionSpec()),
    )


def _transpose(
    gradient: Any, a: Any, b: Any, *offsets: Any, options: Options, ragged: str, **settings: Any
) -> list[Any]:
    gradients = [None] * (2 + len(offsets))
    if type(gradient) is ad.Zero:
        return gradients
    options = rules.for_gradients(options, gradient.dtype)

    def times(x: Any, y: Any, axis: str = "") -> Any:
        return product(x, y, *offsets, options=options, ragged=axis, **settings)

    if ad.is_undefined_primal(a):
        side, like = 0, a.aval
        value = rules.gradient_of_a(jnp.moveaxis, times, gradient, like.shape, b, ragged)
    else:
        side, like = 1, b.aval
        value = rules.gradient_of_b(jnp.moveaxis, times, gradient, a, like.shape, ragged)
    gradients[side] = (value if like.dtype.kind == "c" else value.real).astype(like.dtype)
    return gradients


def _map(operands: Any, axes: Any, **settings: Any) -> tuple[Any, int]:
    times = functools.partial(product, **settings)
    if not settings["ragged"]:
        a, b = operands
        return rules.mapped(jnp.moveaxis, times, a, b, axes), 0
    # A launch for each member, since each may have offsets of its own.
    mapped = {i: jnp.moveaxis(operands[i], x, 0) for i, x in enumerate(axes) if x is not None}
    return jax.lax.map(lambda one: times(*(dict(enumerate(operands)) | one).values()), mapped), 0


def _lower(call: Any, context: Any, *operands: Any, **settings: Any) -> Any:
    (result,) = specs(*context.avals_out)
    lowered = mlir.lower_fun(functools.partial(call, result=result), multiple_results=False)
    (value,) = lowered(context, *operands, **settings)
    if not settings["ragged"]:
        jax_sharding.add_sharding_rule(value.owner, *(x.shape for x in context.avals_in))
    return [value]


_TANGENTS = (
    lambda tangent, a, b, *offsets, **settings: product(tangent, b, *offsets, **settings),
    lambda tangent, a, b, *offsets, **settings: product(a, tangent, *offsets, **settings),
)
ad.defjvp(_PLAIN, *_TANGENTS)
ad.defjvp(_GROUPED, *_TANGENTS, None)
for _primitive in (_PLAIN, _GROUPED):
    _primitive.def_impl(eagerly)
    _primitive.def_abstract_eval(_result)
    ad.primitive_transposes[_primitive] = _transpose
    batching.primitive_batchers[_primitive] = _map
    for _platform, _call in (("cpu", jax_buffers.on_cpu), ("cuda", jax_buffers.on_gpu)):
        mlir.register_lowering(_primitive, functools.partial(_lower, _call), platform=_platform)
