"""Bool and small moduli, whose work follows their bits and not their type; and wide moduli."""

import dataclasses
import itertools

import numpy as np
import pytest
from support import (
    CPU,
    CUDA,
    EMULATOR,
    H100,
    dense_problem,
    laid_out,
    on,
    poisoned,
    random_operands,
    random_values,
)

import matmill
from matmill.kernels.tensor_core import mma, schemes, wgmma
from matmill.planner import choose_for_gpu

LOOPS = [x.using(y) for x in (EMULATOR, CUDA) for y in ("wgmma", "mma")]
GOLDILOCKS = 2**64 - 2**32 + 1


@pytest.fixture
def by_bits(monkeypatch, fresh_plans):
    for module in (mma, wgmma):
        monkeypatch.setattr(module, "schemes_for", lambda *x: schemes.schemes_for(*x)[1:])


def true_product(a, b):
    return a.astype(object) @ b.astype(object)


@on(*LOOPS[1:])
@pytest.mark.parametrize(
    "layouts",
    [("padded", "padded"), ("odd", "columns"), ("padded-columns", "odd"), ("stepped", "reversed")],
)
def test_counts_of_bools_in_every_layout(target, layouts, by_bits):
    """Any byte but 0 is true."""
    a, b = (
        random_values(x, "uint8") * (random_values(x, "uint8", 1) < 99)
        for x in ((37, 1109), (1109, 45))
    )
    x, y = (laid_out(z.view(bool), layout) for z, layout in zip((a, b), layouts, strict=True))
    np.testing.assert_array_equal(
        target.multiply(x, y, dtype="int32"), (a > 0).astype(int) @ (b > 0)
    )


@on(*LOOPS)
def test_bool(target, by_bits):
    target.check(*random_operands(70, 2100, 144, "bool"))


@on(*LOOPS[1:])
@pytest.mark.parametrize("dtype", ["int8", "int64"])
def test_modulo_2(target, dtype, by_bits):
    a, b = random_operands(20, 1100, 24, dtype)
    np.testing.assert_array_equal(
        target.multiply(a, b, modulus=2), (a & 1).astype(int) @ (b & 1) % 2
    )


@on(*LOOPS[1:])
@pytest.mark.parametrize(
    ("dtype", "moduli"),
    [
        ("int32", (3, 251, 256)),
        ("uint32", (257, 65536)),
        ("int64", (65537, 2**24)),
        ("uint64", (2**48 + 1, 2**56)),
    ],
)
def test_operands_are_reduced_first(target, dtype, moduli):
    a, b = random_operands(20, 70, 24, dtype)
    for modulus in moduli:
        limits = np.iinfo(dtype)
        a[0, :6] = b[:6, 0] = [limits.min, limits.max, modulus // 2, modulus // 2 + 1, modulus, 0]
        np.testing.assert_array_equal(
            target.multiply(a, b, modulus=modulus), true_product(a, b) % modulus
        )


def test_the_work_follows_the_modulus():
    def seconds(modulus):
        problem = dense_problem((4096, 4096), (4096, 4096), "int32")
        return choose_for_gpu(dataclasses.replace(problem, modulus=modulus), H100, None).seconds

    # They take 1/8, 1, 4 and 16 products of bytes, beside the same packing.
    times = [seconds(modulus) for modulus in (2, 251, 65521, 998244353)]
    assert all(1.25 * quicker < slower for quicker, slower in itertools.pairwise(times))


@on(
    CPU,
    CPU.using("blas"),
    *(x.using(y) for x in (EMULATOR, CUDA) for y in ("general", "mma")),
    CUDA.using("wgmma"),
)
@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_moduli_up_to_2_to_the_64(target, dtype):
    a, b = random_operands(20, 70, 24, dtype)
    for modulus in (2**63, 2**63 + 1, GOLDILOCKS, 2**64 - 1):
        # Results on each side of half the modulus, where a residue near zero changes its sign.
        near = [(modulus // 2 + x) % 2**64 for x in range(-12, 12)]
        a[0], b[0] = np.eye(1, 70), np.array(near, np.uint64).astype(dtype)
        old = random_values((20, 24), "uint64", 2)
        result = target.multiply(a, b, old, modulus=modulus, alpha=modulus - 1, beta=2**63 + 5)
        expected = ((2**63 + 5) * old.astype(object) - true_product(a, b)) % modulus
        assert result.tolist() == expected.tolist()
        result = target.multiply(a, b, poisoned((20, 24), "uint64"), modulus=modulus)
        assert result.tolist() == (true_product(a, b) % modulus).tolist()


def test_a_wide_modulus_gives_uint64():
    a = random_values((40, 40), "int32")
    result = matmill.matrix_power(a, 3, modulus=GOLDILOCKS)
    assert result.dtype == np.uint64
    assert result.tolist() == (true_product(true_product(a, a), a) % GOLDILOCKS).tolist()
    square = matmill.matmul(a, a, modulus=GOLDILOCKS)
    assert matmill.verify(a, a, square, modulus=GOLDILOCKS)
    assert not matmill.verify(a, a, square + 1, modulus=GOLDILOCKS)
    lazy = pytest.importorskip("dask.array").from_array(a, 7)
    np.testing.assert_array_equal(matmill.matmul(lazy, lazy, modulus=GOLDILOCKS), square)
