"""The kernels for products with a short side: both storage orders, tile edges and slices of K."""

from __future__ import annotations

import tracemalloc
from typing import Any

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import matmill

SHAPES = [
    ((703, 4097), (4097,)),
    ((303,), (303, 8193)),
    ((3_000_001,), (3_000_001,)),
    ((1 << 21,), (1 << 21,)),
    ((8, 70_001), (70_001, 7)),
    ((2, 1, 3, 100_003), (3, 100_003, 5)),
    ((17, 300), (300, 513)),
    ((5000, 70), (70, 3)),
    ((301, 1), (1, 299)),
    ((40, 2, 100), (100, 33)),
]


def skinny(a: Any, b: Any, out: Any = None, **options: Any) -> Any:
    return matmill.matmul(a, b, out, strategy="cpu-skinny", **options)


@pytest.mark.parametrize(("a_shape", "b_shape"), SHAPES)
def test_any_layout(a_shape: tuple[int, ...], b_shape: tuple[int, ...]) -> None:
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-(2**31), 2**31, shape, np.int32) for shape in (a_shape, b_shape))
    for x, y in ((a, b), (np.flip(a), np.asfortranarray(b)), (np.asfortranarray(a), np.flip(b))):
        expected = x @ y
        frame = np.full([size + 2 for size in expected.shape], 7, np.int32)
        inner = (*[slice(-2, 0, -1)] * expected.ndim, ...)
        assert_array_equal(skinny(x, y, frame[inner]), expected)
        frame[inner] = 7
        assert_array_equal(frame, 7)


@pytest.mark.parametrize("order", "CF")
def test_mixed_signs_widen_with_no_copy(order: Any) -> None:
    rng = np.random.default_rng(0)
    a = np.asarray(rng.integers(-128, 128, (3000, 3000), np.int8), order=order)
    b = rng.integers(0, 256, 3000, np.uint8)
    assert_array_equal(skinny(a, b, dtype="int64"), np.matmul(a, b, dtype="int64"), strict=True)
    tracemalloc.start()
    try:
        skinny(a, b, dtype="int64")
        assert tracemalloc.get_traced_memory()[1] < a.nbytes / 4
    finally:
        tracemalloc.stop()


def test_bool_finds_one_match_in_any_slice() -> None:
    a, b = np.zeros((2, 4, 500_001), np.uint8)
    for row, place in enumerate((0, 250_000, 500_000)):
        a[row, place], b[row, place] = 2, 128
    a[3, :256] = b[3, 1:257] = 1
    x, y = a.view(bool), b.view(bool).T
    assert_array_equal(skinny(x, y).view(np.uint8), (x @ y).view(np.uint8))


@pytest.mark.parametrize("order", "CF")
def test_long_sums_of_halves_are_rounded_once(order: Any) -> None:
    rng = np.random.default_rng(0)
    a = np.asarray(rng.random((100, 40_000), np.float32).astype(np.float16), order=order)
    truth = a.astype(float) @ a[0].astype(float)
    assert abs(skinny(a, a[0]) / truth - 1).max() <= 2.0**-11 + 2.0**-20


@pytest.mark.parametrize(
    ("a", "reason"), [(np.ones((65, 65), int), "at most 64"), (np.ones((3, 3)), "not float64")]
)
def test_refusals_say_why(a: Any, reason: str) -> None:
    with pytest.raises(ValueError, match=reason):
        skinny(a, a)
