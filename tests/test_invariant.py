"""`batch_invariant=True`: a row's bits depend only on that row, B, the types and the device."""

import numpy as np
import pytest
from support import (
    BFLOAT16,
    CPU,
    CUDA,
    EMULATOR,
    STAGED,
    assert_product,
    laid_out,
    on,
    random_operands,
    random_values,
    to_numpy,
)

import matmill

TYPES = ["float16", BFLOAT16, "float32", "float64", "complex64", "complex128"]


def assert_same_bits(x, y):
    assert np.ascontiguousarray(x).tobytes() == np.ascontiguousarray(y).tobytes()


def check_rows(target, dtype, m, k, n, **options):
    a, b = random_operands(m, k, n, dtype)
    a[1] *= 1e-4 if dtype == "float16" else 1e-38  # Neighbours that might take another way.
    a[2, 0] = np.inf

    def multiply(x, y=b, out=None, **more):
        return target.multiply(x, y, out, batch_invariant=True, **options, **more)

    whole = multiply(a)
    assert options or assert_product(whole[3:], a[3:], b) is None
    assert_same_bits(multiply(a[-1]), whole[-1])
    assert_same_bits(multiply(a[3:20]), whole[3:20])
    return a, b, whole, multiply


@on(CPU, CUDA)
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("sizes", [(700, 1100, 300), (40, 40000, 3), (1500, 7, 5)])
def test_a_row_keeps_its_bits(target, dtype, sizes):
    a, b, whole, multiply = check_rows(target, dtype, *sizes)
    assert_same_bits(multiply(a[:2:-1]), whole[:2:-1])
    x, y, z = (laid_out(each, "columns") for each in (a[3:], b, whole[3:]))
    assert_same_bits(multiply(x, y, z), whole[3:])
    assert_same_bits(multiply(a[4:10].reshape(3, 2, -1), np.stack([b] * 3)), whole[4:10])
    assert_same_bits(multiply(a[4:10], np.stack([b] * 2))[1], whole[4:10])
    arrays = [target.put(x).array for x in (b, a[5:6], a[6:9], a[9:11], a[11:12])]
    parts = matmill.matmul_each(arrays[1:], arrays[0], batch_invariant=True)
    assert_same_bits(np.concatenate(list(map(to_numpy, parts))), whole[5:12])


@on(EMULATOR)
@pytest.mark.parametrize("dtype", [BFLOAT16, "float32"])
def test_on_the_emulator(target, dtype):
    check_rows(target, dtype, 150, 520, 72)


@on(CUDA)
def test_with_tf32(target):
    check_rows(target, "float32", 700, 1100, 300, precision="high")


@on(CPU, STAGED, CUDA)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_memory_limit_changes_no_bit(target, dtype):
    a, _, whole, multiply = check_rows(target, dtype, 90, 9001, 70)
    assert_same_bits(multiply(a[3:], memory_limit="1MB"), whole[3:])


@on(CPU, CUDA)
def test_a_gram_products_rows_too(target):
    a = target.put(random_operands(300, 600, 1, "complex64")[0]).array
    whole, row = (matmill.matmul(x, a.T, batch_invariant=True) for x in (a, a[7].copy()))
    assert_same_bits(to_numpy(whole)[7], to_numpy(row))


@on(CPU, CUDA)
def test_long_sums_of_one_sign_stay_accurate(target):
    a, b = map(abs, random_operands(2, 3_000_000, 2, "float32"))
    assert_product(target.multiply(a, b, batch_invariant=True), a, b)


def test_bad_input():
    a = np.ones((2, 2))
    with pytest.raises(ValueError, match="leave strategy= out"):
        matmill.matmul(a, a, batch_invariant=True, strategy="numpy")
    with pytest.raises(TypeError, match="True or False"):
        matmill.matmul(a, a, batch_invariant="no")


@on(CPU, EMULATOR, CUDA)
def test_contractions_and_chains(target):
    a, b, c = (random_values(x, "float32") for x in ((64, 16, 16), (16, 16, 8), (8, 8)))

    def results(x):
        x, y, z = (target.put(each).array for each in (x, b, c))
        options = {**target.options, "batch_invariant": True}
        yield matmill.einsum("mij,jin->mn", x, y, **options)
        yield matmill.tensordot(x, y, **options)
        yield matmill.einsum("mi,ij,jk->mk", x[:, 0], y[0], z, **options)
        yield matmill.multi_dot([x[:, 0], y[0], z], **options)

    for part in (a[:2], a[:1], np.asfortranarray(a)):
        for whole, other in zip(results(a), results(part), strict=True):
            assert_same_bits(to_numpy(whole)[: len(part)], to_numpy(other))


@on(CPU, EMULATOR, CUDA)
def test_complex_scaling(target):
    a, b = random_operands(50, 8, 1, "complex128")
    old = random_values((50, 1), "complex128", 2)
    options = {"alpha": 0.3 + 0.7j, "beta": 0.1 - 0.9j}
    whole = target.multiply(a, b, old, batch_invariant=True, **options)
    assert_product(whole, a, b, old, **options)
    for row in map(slice, range(20), range(1, 21)):
        one = target.multiply(a[row], b, old[row], batch_invariant=True, **options)
        assert_same_bits(whole[row], one)


@on(EMULATOR)
def test_too_little_memory_is_refused_in_its_own_words(target):
    a, b = (laid_out(x, "odd") for x in random_operands(3, 39_999, 2, "float16"))
    with pytest.raises(ValueError, match=r"batch_invariant=True cannot run this: .* scratch"):
        target.multiply(a, b, batch_invariant=True, memory_limit=65536)


def test_a_sum_over_the_axes_of_an_earlier_product():
    x, u, v = (random_values(s, "float32") for s in ((50, 9, 14), (14, 9, 5), (14, 9, 5, 6)))
    whole, *others = (
        matmill.einsum("bji,ijk,ijkl->bl", part, u, v, batch_invariant=True)
        for part in (x, x[:1], np.asfortranarray(x))
    )
    for other in others:
        assert_same_bits(whole[: len(other)], other)
