"""JAX on several devices, and stacks of its transforms. Each test has a process of its own."""

import textwrap
from pathlib import Path

import pytest
from compositions import seeds
from support import output_of, python_process

pytest.importorskip("jax")


def run_on_four_devices(script):
    start = f"""
        import sys
        sys.path.insert(0, {str(Path(__file__).parent)!r})
        import jax, jax.numpy as jnp, numpy as np, pytest, jax_cases, matmill
        from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec as P
    """
    process = python_process(
        textwrap.dedent(start) + textwrap.dedent(script),
        XLA_FLAGS="--xla_force_host_platform_device_count=4 --xla_backend_optimization_level=0",
        JAX_PLATFORMS="cpu",
        JAX_ENABLE_X64="1",
    )
    return output_of(process)


@pytest.mark.parametrize(
    ("kind", "count"),
    [("on_one_device", 10), ("on_sharded_arrays", 20), ("in_shard_map", 10), ("in_pmap", 3)],
)
def test_generated_programs_give_the_values_and_shardings_of_jaxs_matmul(kind, count):
    compared = run_on_four_devices(f"print(sum(map(jax_cases.{kind}, {seeds(count)})))")
    assert int(compared) > len(seeds(count)) / 2


def test_known_answers_and_refusals():
    run_on_four_devices("""
        x, w = jnp.arange(16.0).reshape(4, 4), jnp.ones((4, 4))
        automatic = Mesh(jax.devices()[:2], ("i",))
        explicit = Mesh(jax.devices()[:2], ("i",), axis_types=(AxisType.Explicit,))

        def put(array, mesh, *axes):
            return jax.device_put(array, NamedSharding(mesh, P(*axes)))

        by_rows = jax.shard_map(
            matmill.matmul, mesh=automatic, in_specs=(P("i"), P()), out_specs=P("i")
        )
        assert jax.grad(lambda w: by_rows(x, w).sum())(w)[:, 0].tolist() == [24, 28, 32, 36]

        # With this name, vmap makes one operand vary inside shard_map, and not the other.
        whole = jax.shard_map(matmill.matmul, mesh=automatic, in_specs=P(), out_specs=P())
        by_name = jax.vmap(whole, (0, None), spmd_axis_name="i")
        assert jax.grad(lambda w: by_name(x, w).sum())(w)[:, 0].tolist() == [24, 28, 32, 36]

        by_groups = jax.shard_map(
            matmill.grouped_matmul, mesh=automatic, in_specs=(P("i"), P(), P("i")), out_specs=P("i")
        )
        ends = jnp.array([1, 2, 0, 2])  # The first row alone is in group 0.
        of_experts = jax.grad(lambda z: by_groups(x, z, ends).sum())(jnp.stack([w, w]))
        assert of_experts[:, :, 0].tolist() == [[0, 1, 2, 3], [24, 27, 30, 33]]

        with pytest.raises(ValueError, match="has no one sharding.*reshard"):
            matmill.matmul(put(x, explicit, None, "i"), put(w, explicit, "i"))

        square = jax.make_mesh((2, 2), ("i", "j"), axis_types=(AxisType.Explicit,) * 2)
        with jax.set_mesh(square):
            rows, stack = put(x, square, "i"), put(np.ones((2, 4, 4)), square, "j")
            result = jax.jit(jax.vmap(matmill.matmul, (None, 0)))(rows, stack)
            assert np.array(result)[1, :, 0].tolist() == [6, 22, 38, 54]
            assert result.sharding.spec == P("j", "i", None)

        for mesh in (automatic, explicit):
            rows = put(x.astype("int8"), mesh, "i")
            result = matmill.matmul(rows, np.eye(4, dtype="int8"), overflow="raise")
            assert result.tolist() == x.tolist()
            assert result.sharding.is_equivalent_to(rows.sharding, 2)
            with pytest.raises(OverflowError):
                matmill.matmul(rows, x.astype("int8"), overflow="raise")
            rows = put(x, mesh, "i")
            assert "dot(" not in jax.jit(matmill.matmul).lower(rows, w).compile().as_text()
    """)
