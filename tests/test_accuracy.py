"""The float contract on hard data. With `-s`, each case prints its error beside BLAS's."""

import numpy as np
import pytest
from support import BFLOAT16, CPU, CUDA, EMULATOR, on, random_operands, to_numpy

import matmill
from matmill.strategies import Fused, Wgmma

EPS = 2.0**-23
KINDS = ["normal", "positive", "cancelling", "wide-exponent"]
splitting = on(CUDA.using("wgmma"), CUDA.using("fused"), EMULATOR.using("fused"))


def hard_operands(kind, m, k, n, dtype):
    a, b = random_operands(m, k, n, dtype)
    rng = np.random.default_rng(5)
    if kind == "positive":
        a, b = (abs(x.real) + 1j * abs(x.imag) if x.dtype.kind == "c" else abs(x) for x in (a, b))
    elif kind == "cancelling":  # The second half of each sum all but undoes the first.
        a[:, k // 2 :], b[k // 2 :] = abs(a[:, : k // 2]), -abs(b[: k // 2])
        a[:, : k // 2], b[: k // 2] = a[:, k // 2 :] * (1 + 2**-12), -b[k // 2 :]
    elif kind == "wide-exponent":
        a, b = (x * 2.0 ** rng.integers(-20, 21, x.shape) for x in (a, b))
    return a.astype(dtype), b.astype(dtype)


def worst_error(product, a, b):
    """In eps of float32, over |A| @ |B|."""
    wide = "D" if a.dtype.kind == "c" else "d"
    a, b = a.astype(wide), b.astype(wide)
    return (abs(to_numpy(product) - a @ b) / (abs(a) @ abs(b))).max() / EPS


def assert_as_accurate_as_blas(target, kind, m, k, n, dtype):
    a, b = hard_operands(kind, m, k, n, dtype)
    wide = np.promote_types(dtype, "f")
    x, y = target.put(a).array, target.put(b).array
    plan = target.call(matmill.plan, x, y, dtype=wide)
    ours, blas = worst_error(plan(), a, b), worst_error(x.astype(wide) @ y.astype(wide), a, b)
    print(f"\n{np.dtype(dtype)} {m}x{k}x{n} {kind}: {plan.strategy} {ours:.2f}, BLAS {blas:.2f}")
    assert ours <= max(4, 1.5 * blas)


@on(CUDA)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("m", "k", "n", "dtype"),
    [
        (2048, 64, 2048, "float32"),
        (2048, 256, 2048, "float32"),
        (1024, 4096, 1024, "float32"),
        (256, 65536, 256, "float32"),
        (512, 2048, 512, "complex64"),
        (512, 16384, 512, BFLOAT16),
        (256, 65536, 1, "float32"),
        (1, 65536, 256, "float32"),
        (1, 20002, 126, "float32"),
        (8, 1 << 20, 8, "float32"),
    ],
    ids=str,
)
def test_the_planners_choice_on_a_gpu(target, kind, m, k, n, dtype):
    assert_as_accurate_as_blas(target, kind, m, k, n, dtype)


@on(CUDA.using(Fused(splits=1)), EMULATOR.using(Fused(splits=1)))
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", ["float32", "complex64", "float16"])
@pytest.mark.parametrize("k", [16, 256, 512, 20_000])
def test_fused_does_not_drift(target, kind, dtype, k):
    if (kind, dtype) == ("wide-exponent", "float16"):
        dtype = BFLOAT16
    side = 256 if target.device == "cuda" else 8
    assert_as_accurate_as_blas(target, kind, side, k, side, dtype)


@on(CUDA.using(Wgmma(residues=True)))
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", ["float64", "complex128", "float32", "complex64"])
def test_residues_are_as_accurate_as_cublas(target, kind, dtype):
    a, b = hard_operands(kind, 4096, 4096, 4096, dtype)  # From here the planner picks them.
    x, y = target.put(a).array, target.put(b).array
    rows, cols = a[::128].astype(np.clongdouble), b[:, ::128].astype(np.clongdouble)
    true, scale = rows @ cols, abs(rows) @ abs(cols) * np.finfo(dtype).eps
    ours, blas = (
        (abs(to_numpy(z)[::128, ::128] - true) / scale).max()
        for z in (target.call(matmill.matmul, x, y), x @ y)
    )
    print(f"\n{dtype} {kind}: residues {ours:.2f}, BLAS {blas:.2f}")
    assert ours <= max(4, 1.5 * blas)


@on(CUDA.using("fused"))
@pytest.mark.parametrize("kind", ["positive", "wide-exponent"])
@pytest.mark.parametrize(
    "sizes",
    [
        (4, 17, 2000, 33),
        (300, 33, 500, 17),
        (1, 99, 900, 9),
        (1, 730, 256, 720),
        (1, 30_000, 250, 18),
    ],
    ids=str,
)
def test_fused_doubles_are_as_accurate_as_cublas(target, kind, sizes):
    count, m, k, n = sizes
    a, b = hard_operands(kind, count * m, k, count * n, "float64")
    a, b = a.reshape(count, m, k), b.reshape(k, count, n).transpose(1, 0, 2).copy()
    x, y = target.put(a).array, target.put(b).array
    true, scale = a.astype(np.longdouble) @ b.astype(np.longdouble), abs(a) @ abs(b)
    ours, blas = (
        (abs(to_numpy(z) - true) / scale).max() / 2.0**-52
        for z in (target.call(matmill.matmul, x, y), x @ y)
    )
    assert ours <= max(4, 1.5 * blas)


@on(CPU, EMULATOR)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("m", "k", "n"), [(32, 4096, 32), (4, 65536, 1)])
def test_the_planners_choice_elsewhere(target, kind, m, k, n):
    assert_as_accurate_as_blas(target, kind, m, k, n, "float32")


@splitting
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize("exponent", [-149, -127, -110, -103, -96, -60, -49, 0, 59, 110, 124, 127])
def test_split_floats_are_exact_at_every_magnitude(target, dtype, exponent):
    rng, side = np.random.default_rng(0), 200 if target.device == "cuda" else 32
    a = (rng.uniform(1, 1.9999, (side, side)) * 2.0**exponent).astype(dtype)
    a = a + 1j * a.T if dtype == "complex64" else a
    eye = np.eye(side, dtype=dtype)
    np.testing.assert_array_equal(target.multiply(a, eye), a)
    np.testing.assert_array_equal(target.multiply(eye, a), a)


@splitting
@pytest.mark.parametrize("exponent", [-62, -55, -48, 50, 58])
def test_split_floats_whose_products_near_the_ends_of_the_range(target, exponent):
    a, b = random_operands(150, 200, 150, "float32")
    target.check(*((np.sign(x) + x / 8) * np.float32(2**exponent) for x in (a, b)))


@on(CUDA.using("wgmma"), CUDA.using("cublas"))
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_only_precision_high_allows_tf32(target, dtype):
    a, b = random_operands(512, 512, 512, dtype)
    assert worst_error(target.multiply(a, b), a, b) < 4
    assert 100 < worst_error(target.multiply(a, b, precision="high"), a, b) < 2**13


def test_precision_is_one_of_two_words():
    assert matmill.matmul([[1.5]], [[2]], precision="high") == 3
    with pytest.raises(ValueError, match="unknown precision 'low'"):
        matmill.matmul([[1.5]], [[2]], precision="low")


@on(CUDA)
def test_everything_works_where_cublas_cannot_be_loaded(target, monkeypatch, fresh_plans):
    from matmill.runtime.cuda.device import CudaDevice

    a, b = random_operands(1024, 1024, 1024, "float64")
    x, y = target.put(a).array, target.put(b).array
    assert matmill.plan(x, y.T).strategy == "cublas"
    monkeypatch.setattr(CudaDevice, "start_cublas", lambda self: False)
    assert "not cublas: cuBLAS cannot be loaded" in str(matmill.plan(x, x))
    target.check(a, b)
