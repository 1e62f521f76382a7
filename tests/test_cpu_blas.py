"""NumPy's matmul and BLAS as strategies: exactness at the limits, layouts, and scratch."""

from __future__ import annotations

import tracemalloc
from typing import Any

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import matmill
from matmill.arrays.numpy_arrays import address_of
from matmill.cpu import pieces
from matmill.run import on_cpu

pytestmark = pytest.mark.filterwarnings("error")

INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]


def blas(a: Any, b: Any, **options: Any) -> Any:
    return matmill.matmul(a, b, strategy="blas", **options)


def full_range(shape: tuple[int, ...], dtype: Any, seed: int = 0) -> Any:
    info = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(info.min, info.max, shape, dtype, endpoint=True)


@pytest.mark.parametrize("dtype", ["int16", "int32", "int64"])
@pytest.mark.parametrize("k", [1, 127, 1024, 1041])
def test_sums_at_the_edge_of_every_width_are_exact(dtype: str, k: int) -> None:
    """Odd values just under each power of two, of one sign: one bit too many would round."""
    rng = np.random.default_rng(k)
    bits = 8 * np.dtype(dtype).itemsize
    for _ in range(150):
        a, b = (
            (sign * np.maximum(2**top - 1 - 2 * rng.integers(0, 3, shape), 1)).astype(dtype)
            for shape, top, sign in zip(
                [(int(rng.choice([2, 9])), k), (k, 5)],
                rng.integers(1, bits, 2).tolist(),
                rng.choice([-1, 1], 2),
                strict=True,
            )
        )
        assert_array_equal(blas(a, b), a @ b, strict=True)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_digits_at_their_largest_are_exact(dtype: str) -> None:
    bits = 8 * np.dtype(dtype).itemsize
    near_powers = [2**n - 1 for n in range(1, bits)]
    repeating = [sum((2 ** (w - 1) - 1) << s for s in range(0, bits, w)) for w in range(8, 33)]
    values = np.array([v % 2**bits for v in near_powers + repeating], f"u{dtype}").view(dtype)
    for k in (255, 2048, 2049):
        a = np.repeat(np.concatenate([values, ~values])[:, None], k, axis=1)
        a[:, 0] -= 1
        assert_array_equal(blas(a, a.T), a @ a.T)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_operands_are_cast_to_dtype_first(dtype: np.dtype[Any]) -> None:
    for first in INTEGERS:
        for second in INTEGERS:
            a, b = full_range((5, 70), first), full_range((70, 6), second, 1)
            expected = a.astype(dtype) @ b.astype(dtype)
            assert_array_equal(blas(a, b, dtype=dtype, casting="unsafe"), expected, strict=True)


@pytest.mark.parametrize(
    ("bits", "reach", "products", "dtype"),
    [(8, 32, 1, "float32"), (16, 32, 1, "float64"), (32, 32, 2, "float64"), (64, 64, 6, "float64")],
)
@pytest.mark.parametrize("k", [1024, 65536])
def test_few_products_are_used(bits: int, reach: int, products: int, dtype: str, k: int) -> None:
    split = pieces.best_split(bits, bits, reach, 1024, 1024, k)
    assert (split.products, split.dtype) == (products, dtype)


def test_values_are_read_afresh_on_every_call() -> None:
    a = np.ones((3, 40, 80), np.int64)[:, :, ::2]
    blas(a, a)
    a[-1, -1, -1] = -(2**63) + 12345
    assert_array_equal(blas(a, a), a @ a)


def test_every_nonzero_bool_byte_counts_one() -> None:
    a = np.tile(np.array([2, 128, 0, 255], np.uint8), (40, 64)).view(bool)
    for dtype in ("int8", "int32", "float16"):
        assert_array_equal(blas(a, a.T, dtype=dtype), np.full((40, 40), 192).astype(dtype))
    assert_array_equal(blas(a, a.T).view(np.uint8), 1)


def test_a_bool_product_stops_early_only_when_all_is_true() -> None:
    a, b = np.ones((20, 2000), bool), np.ones((2000, 20), bool)
    a[3], a[4, :-1] = False, False
    assert_array_equal(blas(a, b), a @ b)


def test_halves_overflow_only_at_the_end_and_quietly() -> None:
    a = np.array([[60000, 60000, -60000], [60000, 60000, 0]], np.float16)
    assert_array_equal(blas(a, np.ones(3, np.float16)), [60000, np.inf])


def test_half_sums_stay_in_float32_across_panels() -> None:
    a = np.full(1 << 21, 16, np.float16)
    a[1 << 20 : -1] = -16
    assert blas(a, np.ones_like(a)) == 32


@pytest.mark.parametrize("step", [-1, 2, -3])
def test_strided_floats_are_summed_as_well_as_dense_ones(step: int) -> None:
    a = np.random.default_rng(0).random((4, 600_000), np.float32)[:, ::step]
    dense = np.ascontiguousarray(a)
    truth = dense.astype(float) @ dense[0].astype(float)
    allowed = max(4 * np.finfo(np.float32).eps, 1.5 * abs(dense @ dense[0] / truth - 1).max())
    assert abs(matmill.matmul(a, a[0], strategy="numpy") / truth - 1).max() <= allowed


@pytest.mark.parametrize(("strategy", "dtype"), [("blas", "int32"), ("numpy", "float64")])
@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((50, 7, 40), (40, 9)),
        ((9, 40), (50, 40, 1)),
        ((30, 6, 1, 50), (6, 50, 50)),
        ((30, 1, 1, 300), (1, 20, 300, 1)),
        ((5, 1, 40, 60), (7, 60, 30)),
        ((700, 20, 20), (700, 20, 20)),
        ((3, 200_001), (200_001, 2)),
        ((200_001, 3), (3, 2)),
    ],
)
def test_folds_and_panels_cover_the_product(
    strategy: str, dtype: str, a_shape: tuple[int, ...], b_shape: tuple[int, ...]
) -> None:
    a, b = (full_range(s, np.int8, i).astype(dtype) for i, s in enumerate((a_shape, b_shape)))
    for x, y in ((a, b), (np.flip(a), np.asfortranarray(b)), (np.asfortranarray(a), b)):
        expected = x @ y
        assert_array_equal(matmill.matmul(x, y, strategy=strategy), expected)
        out = np.flip(np.full(expected.shape, -7, dtype, order="F"))
        assert_array_equal(matmill.matmul(x, y, out, strategy=strategy), expected)


@pytest.mark.parametrize(
    ("strategy", "dtype"), [("blas", "int64"), ("blas", "float16"), ("numpy", "float64")]
)
@pytest.mark.parametrize("shape", [(6000, 6000), (3600, 100, 100)])
def test_broadcast_operands_are_not_expanded(
    strategy: str, dtype: str, shape: tuple[int, ...]
) -> None:
    a = np.broadcast_to(np.ones(shape[-1], np.int8), shape)
    b = np.ones((shape[-1], 2), dtype)
    tracemalloc.start()
    try:
        result = matmill.matmul(a, b, strategy=strategy)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_array_equal(result, shape[-1])
    assert peak < result.nbytes + (16 << 20)


def test_scratch_stays_within_the_limit() -> None:
    a = full_range((1200, 1200), np.int32)
    tracemalloc.start()
    try:
        result = blas(a, a, dtype="int64")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak <= result.nbytes + (64 << 20)
    assert_array_equal(result[::97], a[::97].astype(np.int64) @ a)


def test_objects_keep_their_order() -> None:
    a, b = np.full((40, 2, 30), "x", object), np.ones((30, 3), object)
    assert_array_equal(matmill.matmul(a, b), a @ b)


@pytest.mark.parametrize(
    ("side", "dtype", "strategy"),
    [(4, "int64", "numpy"), (300, "int64", "blas"), (300, "bool", "blas"), (300, "f4", "numpy")],
)
@pytest.mark.usefixtures("fresh_plans")
def test_the_automatic_choice(side: int, dtype: str, strategy: str) -> None:
    on_cpu._forgone_without.cache_clear()  # Earlier tests' calls may have repaid a kernel.
    a = np.ones((side, side), dtype)
    assert matmill.plan(a, a, device="cpu").strategy == strategy


@pytest.mark.parametrize("strategy", ["numpy", "blas"])
def test_small_products_of_halves_are_summed_in_float32(strategy: str) -> None:
    ones = np.ones((2, 5000), np.float16)
    assert_array_equal(matmill.matmul(ones, ones.T, strategy=strategy), np.full((2, 2), 5000))


def test_floats_are_rounded_to_halves_before_a_small_product() -> None:
    a = np.array([1 + 2**-12, -1], np.float32)
    assert matmill.matmul(a, np.ones(2, np.float32), dtype="float16") == 0


def test_a_small_product_ignores_the_callers_error_state() -> None:
    a = np.full((2, 2), 1e30, np.float32)
    with np.errstate(all="raise"):
        for _ in range(2):
            assert np.isinf(matmill.matmul(a, a)).all()
        assert np.geterr()["over"] == "raise"


def test_an_empty_out_may_be_big_endian() -> None:
    out = np.empty((0, 2), ">f4")
    assert matmill.matmul(np.ones((0, 3), "f4"), np.ones((3, 2), "f4"), out) is out


def test_the_address_of_any_array_is_numpys() -> None:
    x = np.arange(12).reshape(3, 4)
    for array in (x, x[::-1, 1:], x[:0], x[1, 1, ...], x.view(np.recarray)):
        assert address_of(array) == array.ctypes.data
