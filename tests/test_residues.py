"""Floats by residues: their guard, against exact rational arithmetic; and outliers, by cell."""

from fractions import Fraction

import numpy as np
import pytest
from conftest import forget_plans
from support import (
    CUDA,
    EMULATOR,
    TORCH_CUDA,
    assert_product,
    laid_out,
    on,
    random_operands,
    random_values,
    to_numpy,
)

import matmill
from matmill.kernels.tensor_core.packing import PackedVariant
from matmill.strategies import Mma, Wgmma

BOUND = 8  # In eps of |A| @ |B|.
LOOPS = Wgmma(tile=(64, 64), residues=True), Mma(tile=64, residues=True)
EVERYWHERE = [x.using(y) for x in (EMULATOR, CUDA) for y in LOOPS]
ONE_EACH = EVERYWHERE[1:]
TYPES = ["float64", "complex128", "float32", "complex64"]


def exact_dot(x, y):
    def real(u, v):
        return sum(Fraction(float(p)) * Fraction(float(q)) for p, q in zip(u, v, strict=True))

    return real(x.real, y.real) - real(x.imag, y.imag), real(x.real, y.imag) + real(x.imag, y.real)


def worst_error(result, a, b):
    """Of the elements that a wider sum finds worst, and some others: exactly, in eps."""
    x, y = (z.astype(np.clongdouble) for z in (a, b))
    scale, eps = abs(x) @ abs(y), float(np.finfo(result.dtype).eps)
    assert not result[scale == 0].any()
    rough = abs(result - x @ y) / np.where(scale > 0, scale, 1)
    errors = [0.0]
    for flat in [*np.argsort(-rough, axis=None)[:4], *range(0, result.size, result.size // 4)]:
        i, j = np.unravel_index(flat, result.shape)
        if allowed := Fraction(float(scale[i, j])) * Fraction(eps):
            parts = zip(
                (result[i, j].real, result[i, j].imag), exact_dot(a[i], b[:, j]), strict=True
            )
            errors.append(np.hypot(*(float((Fraction(float(z)) - t) / allowed) for z, t in parts)))
    return max(errors)


def hard_operands(kind, m, k, n, dtype, seed=0):
    a, b = random_operands(m, k, n, dtype, seed)
    draw, reach = np.random.default_rng(seed), np.finfo(dtype).maxexp // 4
    rows, depth, cols = np.arange(m)[:, None], np.arange(k), np.arange(n)
    if kind == "graded lines":
        a, b = (
            a * 2.0 ** draw.integers(-reach, reach, (m, 1)),
            b * 2.0 ** draw.integers(-reach, reach, n),
        )
    elif kind == "graded along k":
        scales = 2.0 ** draw.integers(-reach, reach, k)
        a, b = a * scales, b / scales[:, None]
    elif kind.startswith("exp"):
        a, b = (x * np.exp(float(kind[4:]) * draw.standard_normal(x.shape)) for x in (a, b))
    elif kind == "the largest meets zeros":
        a[:, 0], b[0] = 2.0**20, 0
    elif kind == "sparse":
        a, b = (x * (draw.random(x.shape) < 0.1) for x in (a, b))
    elif kind == "triangular":
        a, b = np.tril(a), np.triu(b)
    elif kind == "banded":
        a, b = a * (abs(rows - depth) < 9), b * (abs(depth[:, None] - cols) < 9)
    elif kind == "hilbert":
        a, b = 1 / (1 + rows + depth), 1 / (1 + depth[:, None] + cols)
    elif kind == "cancelling":
        a[:, k // 2 :], b[k // 2 :] = a[:, : k // 2], -b[: k // 2] * (1 + 2.0**-20)
    elif kind == "all rounding one way":  # And with sums as large as the norms allow.
        a, b = (np.full(x.shape, 1 / 3) for x in (a, b))
        a[:, 0] = b[0] = 2.0 ** (seed + 3)
    else:
        assert kind == "normal"
    return a.astype(dtype), b.astype(dtype)


KINDS = [
    "normal", "graded lines", "graded along k", "exp 1", "exp 2", "exp 8",
    "the largest meets zeros", "sparse",
    "triangular", "banded", "hilbert", "cancelling", "all rounding one way",
]  # fmt: skip


@pytest.fixture
def without_fallback(monkeypatch, fresh_plans):
    """Refused cells then stay as they were, which is NaN."""

    def bind(self, *arguments, original=PackedVariant.bind):
        program = original(self, *arguments)
        program.launches = program.launches[:-1] if len(arguments) == 3 else program.launches[-1:]
        return program

    monkeypatch.setattr(PackedVariant, "bind", bind)
    forget_plans()


@on(*ONE_EACH)
@pytest.mark.parametrize("dtype", TYPES)
def test_what_the_guard_passes_is_within_its_bound(target, dtype, without_fallback):
    passed = set()
    for kind, seed in [(x, 0) for x in KINDS] + [(KINDS[-1], x) for x in range(1, 9)]:
        a, b = hard_operands(kind, 20, 128, 16, dtype, seed)
        if not np.isnan(result := target.multiply(a, b)).all():
            assert worst_error(result, a, b) <= BOUND, kind
            passed.add(kind)
    assert {"normal", "graded lines", "hilbert", "cancelling"} <= passed
    assert not {"graded along k", "exp 8", "banded"} & passed


@on(*ONE_EACH)
@pytest.mark.parametrize("dtype", ["float64", "complex64"])
def test_what_it_refuses_is_multiplied_natively(target, dtype):
    for kind in ("graded along k", "exp 8", "banded", "the largest meets zeros"):
        a, b = hard_operands(kind, 20, 128, 16, dtype)
        assert worst_error(target.multiply(a, b), a, b) <= BOUND, kind


@on(*EVERYWHERE[:1], *EVERYWHERE[2:], CUDA.using(Wgmma((128, 256), (1, 2), residues=True)))
@pytest.mark.parametrize("value", [np.inf, np.nan, 1e200])
def test_one_bad_element_costs_only_its_cells(target, value, without_fallback):
    a, b = random_operands(10, 32, 530, "float64")
    b[-1, 300], a[:, -1] = value, 0
    refused = np.isnan(target.multiply(a, b)).any(axis=0)
    assert np.flatnonzero(refused).tolist() == list(range(256, 512))


@on(*ONE_EACH)
def test_each_cell_is_stored_by_one_of_three_ways(target):
    """Residues take the first, pieces the second, and a plain kernel the third."""
    a, b = random_operands(10, 32, 530, "float32")
    b[1:, 300], b[0, 520] = 0, 1e30
    target.check(a, b, random_values((10, 530), "float32"), beta=2)


@on(*EVERYWHERE)
def test_batches_layouts_and_scaling(target):
    a, b = random_values((2, 1, 70, 90), "float64"), random_values((3, 90, 65), "float64", 1)
    a[1, 0, 69, 89], b[2, 0, 0], b[0, :, 1] = np.inf, 5e-324, 0
    old = random_values((2, 3, 70, 65), "float64", 2)
    target.check(
        laid_out(a, "columns"), laid_out(b, "stepped"), laid_out(old, "odd"), alpha=3, beta=-1
    )


@on(*ONE_EACH)
@pytest.mark.parametrize("dtype", TYPES)
def test_whole_numbers_and_the_identity_are_exact(target, dtype):
    a, b = (np.round(9 * x) for x in random_operands(20, 128, 16, dtype))
    np.testing.assert_array_equal(target.multiply(a, b), a @ b)
    a = 1 + random_values((20, 128), dtype) / 8
    np.testing.assert_array_equal(target.multiply(a, np.eye(128, 16, dtype=dtype)), a[:, :16])


@on(*ONE_EACH)
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_overflow_and_underflow(target, dtype):
    limits = np.finfo(dtype)
    a, b = (1 + abs(x) / 8 for x in random_operands(20, 128, 16, dtype))
    large, small = (limits.dtype.type(2.0 ** (x // 2)) for x in (limits.maxexp, limits.minexp - 20))
    assert np.isposinf(target.multiply(a * large, b * large)).all()
    np.testing.assert_allclose(
        target.multiply(a * small, b * small),
        a @ b * small * small,
        rtol=1e-2 * (dtype == "float32") + 1e-9,
    )


@on(*(CUDA.using(x(residues=True)) for x in (Wgmma, Mma)))
@pytest.mark.parametrize("dtype", TYPES)
def test_large_ones(target, dtype, cupy):
    a, b = random_operands(1100, 2100, 900, dtype)
    a[700] *= np.exp(8 * np.random.default_rng(0).standard_normal(2100))
    result, theirs = target.multiply(a, b), (cupy.asarray(a) @ cupy.asarray(b)).get()
    assert_product(np.delete(result, 700, 0), np.delete(a, 700, 0), b)
    errors = [worst_error(x[700:701], a[700:701], b) for x in (result, theirs)]
    assert errors[0] <= max(BOUND, 1.5 * errors[1])
    placed = target.put(b).array
    gram = to_numpy(target.call(matmill.matmul, placed.T, placed))
    assert_product(gram, b.T, b)
    assert (gram == gram.T).all()


@on(TORCH_CUDA.using(Wgmma(residues=True)))
def test_a_graph_is_replayed_on_values_that_the_guard_treats_otherwise(target, torch):
    x, y = (target.put(z).array for z in hard_operands("normal", 600, 512, 300, "complex128"))
    target.call(matmill.matmul, x.conj(), y)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = target.call(matmill.matmul, x.conj(), y)
    for kind in ("graded along k", "normal", "triangular"):
        a, b = hard_operands(kind, 600, 512, 300, "complex128", 1)
        x.copy_(torch.tensor(a)), y.copy_(torch.tensor(b))
        graph.replay()
        assert_product(to_numpy(result), a.conj(), b)


@on(*(x.using(y(splits=1, residues=False)) for x in (EMULATOR, CUDA) for y in (Wgmma, Mma)))
def test_tiny_values_are_no_outliers_for_the_split(target, without_fallback):
    points = np.linspace(0, 2, 200)
    a = np.exp(-100 * (points[:40, None] - points) ** 2).astype("float32")
    assert ((a > 0) & (a < np.finfo("float32").tiny)).any()
    target.check(a, random_values((200, 30), "float32"))
    np.testing.assert_array_equal(target.multiply(a, np.eye(200, dtype="float32")), a)


@on(*(CUDA.using(x(splits=1, residues=False)) for x in (Wgmma, Mma)))
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_an_outlier_costs_a_large_split_only_its_cells(target, dtype, request):
    a, b = random_operands(1500, 2000, 1500, dtype)
    a[300, 5], b[1999, 1499] = 1e30, np.inf
    with np.errstate(all="ignore"):
        result = target.multiply(a, b)
        assert_product(result[:, :-1], a, b[:, :-1])
    assert not np.isfinite(result[:, -1]).any()
    request.getfixturevalue("without_fallback")
    cells = np.isnan(target.multiply(a, b))[::256, ::256]
    assert (cells == (np.arange(6)[:, None] == 1) | (np.arange(6) == 5)).all()


@on(*ONE_EACH)
@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
@pytest.mark.parametrize("step", [1e-20, 1e-6, 1e-3])
def test_a_small_complex_part_keeps_its_digits(target, dtype, step):
    """As complex-step differentiation needs, of all the elements or of one."""
    a, b = (abs(x).astype(dtype) for x in random_operands(20, 64, 24, dtype))
    eps = np.finfo(dtype).eps
    for where in (..., (3, 5)):
        x = a.copy()
        x.imag[where] = step * a.real[where]
        expected = x.imag.astype(np.longdouble) @ b.real.astype(np.longdouble)
        np.testing.assert_allclose(target.multiply(x, b).imag, expected, rtol=16 * eps)
        turned = target.multiply(b.T.copy(), 1j * x.T.copy(order="C"))
        np.testing.assert_allclose(-turned.real, expected.T, rtol=16 * eps)
