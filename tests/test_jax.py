"""JAX's arrays, eagerly and under `jit`, `grad` and `vmap`."""

import functools
import os

import numpy as np
import pytest
from support import assert_product, output_of, python_process, random_operands, random_values

import matmill

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Other tests share the GPU.


@pytest.fixture
def jax():
    """On the CPU, unless a test puts its arrays elsewhere."""
    jax = pytest.importorskip("jax")
    with jax.default_device(jax.devices("cpu")[0]), jax.enable_x64(False):
        yield jax


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def put(request, jax):
    try:
        device = jax.devices(request.param)[0]
    except RuntimeError:
        pytest.skip("this build of JAX has no CUDA")
    return lambda *arrays: jax.device_put(arrays, device)


def assert_close(jax, ours, theirs):
    close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4, strict=True)
    jax.tree.map(close, ours, theirs)


@pytest.mark.parametrize("dtype", ["bool", "int32", "bfloat16"])
def test_the_result_is_jaxs_on_the_same_device(jax, put, dtype):
    a, b = random_operands(5, 6, 7, dtype)
    x, y = put(a, b)
    result = matmill.matmul(x, y)
    assert isinstance(result, jax.Array)
    assert result.devices() == x.devices()
    assert_product(np.asarray(result), a, b)


def test_products_take_their_place_in_a_computation(jax, put):
    """XLA's own work comes before and after each."""
    a = random_values((200, 200), "int32")
    (x,) = put(a)
    with_scratch = None if x.device.platform == "cpu" else "mma"
    first = functools.partial(matmill.matmul, alpha=3, strategy=with_scratch)
    chain = jax.jit(lambda x: matmill.matmul(first(x.T + 1, x) - 2, x) + 5)
    with jax.transfer_guard("disallow"):
        result = chain(x)
    np.testing.assert_array_equal(result, (3 * ((a.T + 1) @ a) - 2) @ a + 5)


def test_gradients_under_jit_and_vmap(jax, put):
    def per_example(product):
        gradient = jax.grad(lambda x, y: jax.numpy.sin(product(x, y)).sum(), (0, 1))
        return jax.jit(jax.vmap(gradient, (1, None)))

    a, b = random_values((2, 3, 4, 5), "float32"), random_values((5, 2), "float32", 1)
    assert_close(jax, per_example(matmill.matmul)(*put(a, b)), per_example(jax.numpy.matmul)(a, b))


@pytest.mark.parametrize(
    "shapes",
    [((3,), (3,)), ((3,), (2, 3, 2)), ((2, 1, 2, 3), (3, 3, 1)), ((2, 0), (0, 3))],
    ids=str,
)
def test_both_modes_with_a_real_and_a_complex_operand(jax, shapes):
    @functools.partial(jax.jit, static_argnums=0)
    def derivatives(product, *operands):
        result, pull_back = jax.vjp(product, *operands)
        return pull_back(result), jax.jvp(product, operands, operands)

    a, b = random_values(shapes[0], "float32"), random_values(shapes[1], "complex64", 1)
    ours = derivatives(functools.partial(matmill.matmul, alpha=1 + 2j), a, b)
    assert_close(jax, ours, derivatives(lambda x, y: (1 + 2j) * (x @ y), a, b))


def test_second_derivatives_with_an_integer_operand(jax):
    def hessian(product):
        return jax.jit(jax.hessian(lambda x: product(product(x, counts), x)))(np.ones(2, "float32"))

    counts = np.array([[1, 2], [3, 4]], np.int8)
    assert hessian(matmill.matmul).tolist() == [[2, 5], [5, 8]]


def test_subnormals_are_kept(jax):
    tiny = np.full((2, 2), 1e-40, np.float32)
    result = matmill.matmul(jax.numpy.asarray(tiny), np.eye(2, dtype=np.float32))
    np.testing.assert_array_equal(result, tiny)


def test_nothing_is_narrowed_silently(jax):
    x, large = jax.numpy.full((2, 2), 2**20), np.full((2, 2), 2**40)
    widened = functools.partial(matmill.matmul, dtype="int64")
    for call in (
        lambda: widened(x, x),
        lambda: jax.jit(widened)(x, x),
        lambda: matmill.matmul(x, x.astype("float32")),
        lambda: matmill.matmul(x, large, modulus=7, dtype="int32"),
    ):
        with pytest.raises(TypeError, match="x64"):
            call()
    with jax.enable_x64(True):
        assert widened(x, x).tolist() == [[2**41] * 2] * 2


def test_overflow_is_checked_eagerly_and_refused_in_a_trace(jax, put):
    checked = functools.partial(matmill.matmul, overflow="raise")
    fits, too_large = put(*(np.full((2, 2), value, np.int8) for value in (7, 8)))
    assert checked(fits, fits).tolist() == [[98] * 2] * 2
    with pytest.raises(OverflowError, match="is 128"):
        checked(too_large, too_large)
    with pytest.raises(RuntimeError, match="overflow='raise' reads values"):
        jax.jit(checked)(fits, fits)


def test_out_and_stream_are_refused(jax):
    x, host = jax.numpy.ones((2, 2)), np.ones((2, 2), np.float32)
    for arrays in ((x, x, x), (host, host, x), (x, x, host)):
        with pytest.raises(TypeError, match="out= cannot be used with JAX"):
            matmill.matmul(*arrays)
    with pytest.raises(RuntimeError, match="takes no out="):
        matmill.matmul_each([host], host, [x])
    with pytest.raises(TypeError, match="stream= cannot be used with JAX"):
        matmill.matmul(x, x, stream=0)
    assert x.tolist() == host.tolist() == [[1, 1], [1, 1]]


def test_errors_keep_their_types(jax):
    x = jax.numpy.ones((2, 3))
    with pytest.raises(ValueError, match="mismatch in its core dimension"):
        jax.jit(matmill.matmul)(x, x)
    with pytest.raises(ValueError, match="needs device="):
        matmill.matmul(x, x.T, strategy="general", device="cpu")


def test_matmul_each_under_jit(jax):
    results = jax.jit(matmill.matmul_each)([np.ones((1, 2)), np.ones(2)], np.ones((2, 1)))
    assert [x.tolist() for x in results] == [[[2]], [2]]


def test_shapes_and_weak_types_are_jaxs(jax):
    weak, strong = jax.numpy.full((2, 2), 3.0), jax.numpy.ones((2, 2), "float32")
    for pair in ((weak, weak), (weak, strong), (strong, weak[0])):
        assert jax.typeof(matmill.matmul(*pair)) == jax.typeof(jax.numpy.matmul(*pair))
        assert jax.eval_shape(matmill.matmul, *pair) == jax.eval_shape(jax.numpy.matmul, *pair)
    assert not matmill.matmul(weak, weak, dtype="float32").weak_type


def test_a_gradient_through_shard_map(jax, put):
    x, w = put(np.arange(16, dtype="float32").reshape(4, 4), np.ones((4, 4), "float32"))
    rows, mesh = jax.sharding.PartitionSpec("i"), jax.sharding.Mesh([x.device], ("i",))
    specs = {"in_specs": (rows, jax.sharding.PartitionSpec()), "out_specs": rows}
    product = jax.shard_map(matmill.matmul, mesh=mesh, **specs)
    gradient = jax.jit(jax.grad(lambda w: product(x, w).sum()))(w)
    assert gradient[:, 0].tolist() == [24, 28, 32, 36]


def test_an_old_jax_is_refused(jax):
    script = """
        import jax, matmill, pytest
        jax.__version_info__, jax.__version__ = (0, 4, 38), "0.4.38"
        with pytest.raises(TypeError) as refusal:
            matmill.matmul(jax.numpy.ones(2), jax.numpy.ones(2))
        print(refusal.value)
    """
    assert output_of(python_process(script, JAX_PLATFORMS="cpu")).endswith("0.4.38: upgrade it")


def test_options_that_numpy_holds_equal_are_compiled_apart(jax):
    with jax.enable_x64(True):
        large, one = jax.numpy.array([[2**53 + 1]]), jax.numpy.ones((1, 1), "int64")
        assert matmill.matmul(large, one, dtype="float64").item() == 2.0**53
        assert matmill.matmul(large, one).item() == 2**53 + 1
        for alpha in (np.float32(0.1), 0.1):
            assert matmill.matmul(one, 1.0 * one, alpha=alpha).item() == float(alpha)
