"""Gives a product of sharded JAX arrays the sharding that `jnp.matmul` gives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.mlir import ir
from jax.sharding import NamedSharding, PartitionSpec

from matmill.frameworks.rules import Product
from matmill.problem import Shape

Label = TypeVar("Label")


def sharded_product(product: Product, a: Any, b: Any) -> Any:
    """`product` sees one device's blocks where an operand's type says how it is sharded."""
    types = jax.typeof(a), jax.typeof(b)
    if all(x.sharding.spec == PartitionSpec(*[None] * x.ndim) for x in types):
        return product(*varying_alike(a, b))
    result = _result_sharding(a, b)
    mesh, axes = result.mesh, [*result.spec]
    specs = [PartitionSpec(*x) for x in _operand_labels(a.shape, b.shape, axes, None)]
    a, b = jax.sharding.reshard([a, b], [NamedSharding(mesh, x) for x in specs])
    # Not all of the mesh's explicit axes: a `vmap` round this may have taken some.
    if not (splitting := set(jax.tree.leaves(axes))):
        return sharded_product(product, a, b)
    return jax.shard_map(
        lambda x, y: sharded_product(product, x, y),
        mesh=mesh,
        in_specs=tuple(specs),
        out_specs=result.spec,
        axis_names=splitting,
    )(a, b)


def varying_alike(*arrays: Any) -> Sequence[Any]:
    """Inside `shard_map`, marks each array as varying along the others' mesh axes too.

    The mark's transpose is what sums a gradient over those axes. A choice among one array
    compiles to nothing, and has JAX add the mark by its own rules.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return arrays
    zero = sum(jax.lax.full_like(x, 0, "int32", shape=()) for x in arrays)
    return [jax.lax.select_n(zero, x) for x in arrays]


def _result_sharding(a: Any, b: Any) -> Any:
    try:
        return jax.make_jaxpr(jnp.matmul)(a, b).out_avals[0].sharding
    except Exception as error:  # JAX's errors about shardings have no public base class.
        raise ValueError(
            f"the product of {jax.typeof(a)} and {jax.typeof(b)} has no one sharding: "
            "reshard an operand with jax.sharding.reshard, or multiply inside jax.shard_map"
        ) from error


def _operand_labels(
    a: Shape, b: Shape, result: Sequence[Label], inner: Label
) -> list[list[Label | None]]:
    """Each operand axis gets the label of the result's axis that it becomes; None if broadcast."""
    batch = list(result)
    columns = [batch.pop()] if len(b) > 1 else []
    rows = [batch.pop()] if len(a) > 1 else []
    sizes = jnp.broadcast_shapes(a[:-2], b[:-2])

    def of_batch(shape: Shape) -> list[Label | None]:
        return [batch[i] if shape[i] == sizes[i] else None for i in range(-len(shape), 0)]

    return [[*of_batch(a[:-2]), *rows, inner], [*of_batch(b[:-2]), inner, *columns]]


def add_sharding_rule(call: Any, a: Shape, b: Shape) -> None:
    """Tells XLA which axes of a custom call correspond, as it knows for its own products.

    On a mesh with automatic axes, it would otherwise leave the result whole on every device.
    """
    result, *scratch = (x.type.shape for x in call.results)
    sizes = [*result, a[-1]]  # Of the rule's factors.

    def new_factor(size: int) -> int:
        sizes.append(size)
        return len(sizes) - 1

    operands = [
        [new_factor(1) if factor is None else factor for factor in factors]
        for factors in _operand_labels(a, b, range(len(result)), len(result))
    ]
    results = [range(len(result)), *(list(map(new_factor, shape)) for shape in scratch)]

    def listed(arrays: Sequence[Sequence[int]]) -> str:
        return ", ".join(f"[{', '.join(map(_factor_name, factors))}]" for factors in arrays)

    factors = ", ".join(f"{_factor_name(index)}={size}" for index, size in enumerate(sizes))
    call.attributes["sdy.sharding_rule"] = ir.Attribute.parse(
        f"#sdy.op_sharding_rule<({listed(operands)})->({listed(results)}) {{{factors}}} "
        f"need_replication={{{_factor_name(len(result))}}}, custom>"
    )


def _factor_name(index: int) -> str:
    """Shardy's names are i to z, and then z_1, z_2 and so on."""
    letters = "ijklmnopqrstuvwxyz"
    return letters[index] if index < len(letters) else f"z_{index - len(letters) + 1}"
