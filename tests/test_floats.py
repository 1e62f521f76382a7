"""Floats keep their range, their precision and IEEE's special values."""

import math

import numpy as np
import pytest
from support import BFLOAT16, random_operands

import matmill

FLT_MAX = float(np.finfo(np.float32).max)

# NumPy warns of the invalid operations that these tests ask for.
pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in:RuntimeWarning")


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_infinity(target, dtype):
    assert target.dot(np.array([np.inf], dtype), np.array([1], dtype)) == math.inf
    assert math.isnan(target.dot(np.array([np.inf], dtype), np.array([0], dtype)))


def test_a_real_infinity_is_still_real_in_a_complex_out(target):
    x, y = np.array([np.inf], "float32"), np.ones(1, "float32")
    assert target.dot(x, y, "complex64", alpha=-2) == complex(-math.inf, 0)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_nan_spoils_only_its_own_row_or_column(target, dtype):
    a, b = target.operands(dtype)
    a[..., 1, -1] = b[..., 0, 2] = np.nan
    spoiled = np.isnan(target.check(a, b))
    rows, columns = np.indices(spoiled.shape[-2:])
    assert (spoiled == ((rows == 1) | (columns == 2))).all()


@pytest.mark.parametrize(
    ("dtype", "x", "y", "expected"),
    [
        ("float32", [FLT_MAX], [1], FLT_MAX),
        ("float32", [2**-149], [2**100], 2**-49),
        ("float32", [2**-100], [2**-49], 2**-149),
        ("float32", [2**100, 2**-100], [2**-100, 2**100], 2),
        ("float32", [11184811], [1], 11184811),
        ("float32", [1024.5], [1], 1024.5),
        ("float16", [60000, 60000, -60000], [1, 1, 1], 60000),
        ("float16", [2**-24], [2**10], 2**-14),
        ("float16", [60000, 60000], [1, 1], math.inf),
        ("complex128", [1 + 1e-20j], [1 + 1e-20j], 1 + 2e-20j),
    ],
)
def test_range_and_precision(target, dtype, x, y, expected):
    assert target.dot(np.array(x, dtype), np.array(y, dtype)) == expected


@pytest.mark.parametrize("dtype", [np.dtype("float16"), BFLOAT16], ids=str)
def test_halves_accumulate_in_float32(target, dtype):
    ones = np.ones((3, 4096), dtype)
    assert (target.unsplit().multiply(ones, ones.T) == 4096).all()


def test_the_error_does_not_grow_with_k(target):
    target.unsplit().check(*random_operands(5, 20000, 5, "float32"))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_identity_changes_nothing(target, dtype):
    a, b = target.operands(dtype)
    info = np.finfo(dtype)
    exponents = np.random.default_rng(0).integers(info.minexp - 8, info.maxexp - 3, a.shape)
    a = np.ldexp(a, exponents).astype(dtype)
    identity = np.eye(*b.shape[-2:], dtype=dtype)
    np.testing.assert_array_equal(target.multiply(a, identity), a[..., : b.shape[-1]])


@pytest.mark.parametrize("dtype", ["float64", "complex64", "float16"])
@pytest.mark.parametrize("zero", [0, 1e-60], ids=["zero", "zero-in-float32"])
def test_scaling_by_zero_does_not_hide_a_nan(target, dtype, zero):
    a, b = target.operands(dtype)
    a[..., 0, 0] = np.nan
    result = target.multiply(a, b, alpha=zero)
    assert np.isnan(result[..., 0, :]).all()
    assert not np.isnan(result[..., 1:, :]).any()


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", [None, "cublas", "batched", "host-loop"])
def test_alpha_zero_does_not_hide_a_nan_from_cublas(cupy, strategy):
    a = cupy.ones((2048, 2048) if strategy is None else (64, 64))
    a[0, 0] = np.inf
    (listed,) = matmill.matmul_each([a], a, alpha=0, strategy=strategy)
    old = cupy.full(a.shape, np.nan, "f")
    matmill.matmul(*[cupy.ones_like(old)] * 2, old, beta=1e-60, strategy=strategy)
    assert cupy.isnan(old).all()
    for result in (matmill.matmul(a, a, alpha=0, strategy=strategy), listed):
        assert cupy.isnan(result[0]).all()
        assert not result[1:, 1:].any()


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", [None, "cublas"])
@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((10640, 1152), (1152, 208)),
        ((1024, 1024), (1024, 1024)),
        ((8, 300, 500), (8, 500, 400)),
        ((2, 1, 300, 500), (3, 500, 400)),
        ((2048, 512), None),
    ],
    ids=str,
)
def test_a_small_complex_part_survives_cublas(cupy, a_shape, b_shape, dtype, strategy):
    """Left to itself, it takes three real products for some large shapes."""
    a = cupy.full(a_shape, 1 + 1e-20j, dtype)
    b = cupy.full(b_shape, 1 + 1e-20j, dtype) if b_shape else a.T
    parts = matmill.matmul(a, b, strategy=strategy).get() / a_shape[-1]
    np.testing.assert_allclose(parts.real, 1, rtol=1e-4)
    np.testing.assert_allclose(parts.imag, 2e-20, rtol=1e-4)
