"""Thousands of right float products pass `verify`, and thousands of wrong ones fail."""

import itertools
import os

import ml_dtypes
import numpy as np
import pytest
from support import BFLOAT16

from matmill import verify

DEPTH = int(os.environ.get("MATMILL_TEST_DEPTH", "1"))
F32 = np.dtype(np.float32)
TYPES = ["float32", "float16", "bfloat16", "float64", "complex64", "complex128"]

# Data. Each function makes the rows of A, or the columns of B, with K last.


def normal(rng, shape, is_a):
    return rng.standard_normal(shape)


def positive(rng, shape, is_a):
    return rng.random(shape)


def constant(rng, shape, is_a):
    return np.full(shape, rng.choice([0.1, 1 / 3, 1, -0.7, rng.random()]))


def nearly_constant(rng, shape, is_a):
    return 1 + rng.random(shape) * 10 ** rng.uniform(-7, -2)


def few_values(rng, shape, is_a):
    return rng.choice([0.3, -0.1, -0.1, -0.1] if is_a else [0.7], shape)


def whole_numbers(rng, shape, is_a):
    return rng.integers(rng.choice([-200, 0]), 200, shape).astype(float)


def cancelling(rng, shape, is_a):
    """The partial sums grow for half of K, then fall back."""
    return rng.random(shape) * np.where(is_a & (np.arange(shape[-1]) >= shape[-1] / 2), -1, 1)


def mirrored(rng, shape, is_a):
    """Likewise, to exactly zero."""
    half = rng.random((*shape[:-1], (shape[-1] + 1) // 2))
    return np.concatenate([half, -half if is_a else half], -1)[..., : shape[-1]]


def ascending(rng, shape, is_a):
    return np.sort(rng.standard_normal(shape)) if is_a else rng.random(shape)


def alternating(rng, shape, is_a):
    """Small sums in order of k, and large ones in interleaved lanes."""
    values = constant(rng, shape, is_a) + rng.choice([0, 0.1]) * rng.random(shape)
    return values * (-1) ** (np.arange(shape[-1]) // rng.choice([1, 4, 16]) * is_a)


def sparse(rng, shape, is_a):
    return rng.standard_normal(shape) * (rng.random(shape) < 0.1)


def wide(rng, shape, is_a):
    return np.exp(2 * rng.standard_normal(shape).clip(-9, 2)) * rng.choice(
        [rng.choice([-1, 1]), 1], shape
    )


def stagnating(rng, shape, is_a):
    """One large term, beside which the others are lost."""
    values = rng.random(shape) * 10 ** rng.uniform(-3, -1)
    values[..., 0] = 100
    return values


def mixed(rng, shape, is_a):
    """One line unlike the others."""
    values = rng.standard_normal(shape)
    values[..., -1, :] = rng.choice([constant, positive, cancelling])(rng, shape[-1:], is_a)
    return values


def waves(rng, shape, is_a):
    """Nearly orthogonal, so that only the diagonal's sums grow."""
    return np.cos(np.arange(shape[0])[:, None] * np.arange(shape[1]) * 2 * np.pi / 7)


DATA = [normal, positive, constant, nearly_constant, few_values, whole_numbers, cancelling]
DATA += [mirrored, ascending, alternating, sparse, wide, stagnating, mixed, waves]


def operands(rng, data, m, k, n, dtype):
    def make(lines, is_a):
        values = data(rng, (lines, k), is_a)
        if np.dtype(dtype).kind == "c":
            values = values + 1j * data(rng, (lines, k), is_a)
        return values.astype(dtype)

    return make(m, True), make(n, False).T


def shortened(x, bits, rounding=np.rint):
    if x.dtype.kind == "c":
        return shortened(x.real, bits, rounding) + 1j * shortened(x.imag, bits, rounding)
    fraction, exponent = np.frexp(x)
    return np.ldexp(rounding(fraction * 2**bits), exponent - bits)


# Ways to sum. Each takes real operands in the type of the sums.


def terms_of(a, b, multiple=1):
    terms = a[:, None] * b.T
    return np.pad(terms, [(0, 0), (0, 0), (0, -a.shape[1] % multiple)])


def blas(rng, a, b):
    return a @ b


def sequential(rng, a, b):
    return terms_of(a, b).cumsum(-1)[..., -1]


def backward(rng, a, b):
    return sequential(rng, a[:, ::-1], b[::-1])


def shuffled(rng, a, b):
    order = rng.permutation(len(b))
    return sequential(rng, a[:, order], b[order])


def pairwise(rng, a, b):
    return np.ascontiguousarray(terms_of(a, b)).sum(-1)


def split_k(rng, a, b):
    length = -(-len(b) // rng.choice([2, 3, 8, 50]))
    parts = terms_of(a, b, length).reshape(len(a), b.shape[1], -1, length)
    return parts.cumsum(-1)[..., -1].cumsum(-1)[..., -1]


def lanes(rng, a, b):
    count, width = rng.choice([2, 4, 32]), rng.choice([1, 4])
    terms = terms_of(a, b, count * width).reshape(len(a), b.shape[1], -1, count, width)
    terms = terms.swapaxes(2, 3).reshape(len(a), b.shape[1], count, -1)
    return terms.cumsum(-1)[..., -1].sum(-1)


def fused(rng, a, b):
    total = np.zeros((len(a), b.shape[1]), a.dtype)
    for term in np.moveaxis(terms_of(a.astype(np.longdouble), b), -1, 0):
        total = (total + term).astype(a.dtype)
    return total


def truncated_sum(terms, block, extra_bits):
    """Each block and the sum so far are aligned to the largest, cut, added, and cut again."""
    total = np.zeros(terms.shape[:2])
    blocks = np.moveaxis(terms.reshape(*total.shape, -1, block), 2, 0)
    for terms, largest in zip(blocks, abs(blocks).max(-1), strict=True):
        unit = np.ldexp(1.0, np.frexp(np.maximum(largest, abs(total)))[1] - 24 - extra_bits)
        units = np.trunc(terms / unit[..., None]).sum(-1) + np.trunc(total / unit)
        total = shortened(units * unit, 24, np.trunc)
    return total.astype(F32)


def tensor_cores(rng, a, b):
    block = rng.choice([4, 8, 16, 32] if len(b) < 500 else [16, 32])
    return truncated_sum(terms_of(a.astype(float), b, block), block, rng.choice([0, 1, 2, 20]))


def three_pieces(rng, a, b):
    """Six products of bfloat16 pieces on an H100's tensor cores, the smallest first."""

    def pieces(x):
        high = shortened(x.astype(float), 8)
        middle = shortened(x - high, 8)
        return high, middle, x - high - middle

    x, y = pieces(a), pieces(b)
    pairs = [(2, 0), (0, 2), (1, 1), (1, 0), (0, 1), (0, 0)]
    return truncated_sum(np.concatenate([terms_of(x[i], y[j], 16) for i, j in pairs], -1), 16, 2)


def methods_for(dtype):
    methods = [blas, sequential, backward, shuffled, pairwise, split_k, lanes, fused]
    if dtype in ("float64", "complex128"):
        return methods
    return [*methods, tensor_cores, *[three_pieces] * (dtype in ("float32", "complex64"))]


def multiply(rng, method, a, b):
    """Halves are left as their float32 sums."""
    if a.dtype.kind != "c":
        return method(rng, *(x.astype(F32 if x.itemsize == 2 else x.dtype) for x in (a, b)))
    x = np.stack([a.real, a.imag], -1).reshape(len(a), -1)
    real, imag = (
        method(rng, x, np.stack(pair, 1).reshape(-1, b.shape[1]))
        for pair in ((b.real, -b.imag), (b.imag, b.real))
    )
    return real + 1j * imag


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("data", DATA)
@np.errstate(over="ignore")
def test_right_products_pass(data, dtype):
    rng, faults = np.random.default_rng([DATA.index(data), TYPES.index(dtype)]), []
    for method, longest in itertools.product(methods_for(dtype), [40, 300, 2500] * DEPTH):
        if longest > 300 and method in (fused, three_pieces) and DEPTH == 1:
            continue
        m, n, k = *rng.integers(1, 7, 2), rng.integers(longest // 40, longest)
        a, b = operands(rng, data, m, k, n, dtype)
        c, options = multiply(rng, method, a, b), {}
        if rng.random() < 0.5:
            c = c.astype(dtype)
        elif rng.random() < 0.5:
            options = {"dtype": c.dtype}
        if not (report := verify(a, b, c, **options)):
            faults.append(f"{method.__name__} {m}x{k}x{n}: {report}")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("data", [normal, waves, whole_numbers, sparse])
@pytest.mark.parametrize(("block", "extra_bits"), [(4, 0), (8, 1), (16, 2), (32, 20)])
def test_a_diagonal_may_drift_where_nothing_else_does(data, block, extra_bits):
    a, _ = operands(np.random.default_rng(0), data, 7, 5024, 1, "float32")
    c = truncated_sum(terms_of(a.astype(float), a.T), block, extra_bits)
    assert verify(a, a.T, c)


def test_drift_on_ordered_data_is_not_taken_for_a_lost_term():
    """Every element drifts alike, and among thousands of terms some are alike in every element."""
    rng = np.random.default_rng(0)
    a, b = operands(rng, ascending, 40, 8000, 12, "bfloat16")
    c = truncated_sum(terms_of(a.astype(float), b.astype(float)), 4, 2)
    for i, j in itertools.product(range(0, 40, 8), range(0, 12, 2)):
        assert verify(a[i : i + 8], b[:, j : j + 2], c[i : i + 8, j : j + 2], dtype=F32)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("data", [normal, positive, constant])
@np.errstate(all="ignore")
def test_products_at_the_ends_of_the_range(data, dtype):
    rng, limits = np.random.default_rng(0), ml_dtypes.finfo(dtype)
    for exponent in (limits.minexp - 6, limits.maxexp - 14, limits.maxexp - 3):
        a, b = operands(rng, data, 5, 200, 4, dtype)
        a, b = ((x * 2.0 ** (exponent // 2)).astype(dtype) for x in (a, b))
        for method in (blas, sequential, lanes):
            assert verify(a, b, multiply(rng, method, a, b).astype(dtype))
        if exponent < limits.maxexp - 3:
            assert not verify(a, b, (multiply(rng, blas, a, b) * 1.5).astype(dtype))


def test_a_sum_in_sequence_may_stop_growing():
    a = np.float32([4096] + [0.9] * 50_000)
    assert (a * a).cumsum()[-1] == 2**24
    verdicts = [bool(verify(a, a, np.float32(c))) for c in (2**24, a @ a, 0.98 * 2**24)]
    assert verdicts == [True, True, False]


# Mistakes. Each returns the operands that are multiplied in place of the right ones.


def counted(a, where, times):
    a = a.copy()
    a[:, where] *= times
    return a


MISTAKES = {
    "last term dropped": lambda rng, a, b: (counted(a, -1, 0), b),
    "some term dropped": lambda rng, a, b: (counted(a, rng.integers(len(b)), 0), b),
    "some term doubled": lambda rng, a, b: (counted(a, rng.integers(len(b)), 2), b),
    "tail dropped": lambda rng, a, b: (counted(a, np.s_[-rng.integers(2, 16) :], 0), b),
    "TF32": lambda rng, a, b: (shortened(a, 11), shortened(b, 11)),
    "TF32 by cutting": lambda rng, a, b: (shortened(a, 11, np.trunc), shortened(b, 11, np.trunc)),
    "bfloat16": lambda rng, a, b: (shortened(a, 8), shortened(b, 8)),
    "bfloat16 in B": lambda rng, a, b: (a, shortened(b, 8)),
}


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_wrong_products_fail(mistake, dtype):
    rng, passed = np.random.default_rng([len(mistake), TYPES.index(dtype)]), []
    kinds = [normal, positive, cancelling, ascending]
    for data, longest in itertools.product(kinds, [20, 60, 200] * 5 * DEPTH):
        m, n, k = *rng.integers(8, 13, 2), rng.integers(longest // 2, longest)
        method = rng.choice([blas, pairwise, split_k, sequential])
        a, b = operands(rng, data, m, k, n, dtype)
        if verify(a, b, multiply(rng, method, *MISTAKES[mistake](rng, a, b))):
            passed.append(f"{data.__name__} {method.__name__} {m}x{k}x{n}")
    assert not passed


@pytest.mark.parametrize("data", [normal, positive, cancelling])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_mistakes_that_are_as_small_as_a_long_sums_rounding_fail(mistake, data):
    rng = np.random.default_rng(0)
    for k in (2000, 16_000):
        a, b = operands(rng, data, 8, k, 8, "float32")
        c = blas(rng, *MISTAKES[mistake](rng, a, b))
        assert not verify(a, b, c)
        assert bool(verify(a, b, c, strict=False)) == mistake.startswith("TF32")


@pytest.mark.parametrize("data", [normal, positive, constant, cancelling, sparse])
@pytest.mark.parametrize("k", [9, 300, 8000])
def test_tf32_on_tensor_cores_passes_when_it_is_allowed(k, data):
    rng = np.random.default_rng(k)
    for roundings in ((np.rint, np.rint), (np.trunc, np.trunc), (np.trunc, np.rint)):
        a, b = operands(rng, data, 8, k, 8, "float32")
        c = tensor_cores(rng, *map(shortened, (a, b), (11, 11), roundings))
        assert verify(a, b, c, strict=False)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("data", [normal, positive, cancelling, ascending, sparse])
def test_one_element_that_is_a_little_off_is_found(data, dtype):
    rng = np.random.default_rng([DATA.index(data), TYPES.index(dtype)])
    parts = 2 if np.dtype(dtype).kind == "c" else 1
    for longest in ([30, 300] * 4 + [10_000]) * DEPTH:
        m, n, k = *rng.integers(3, 9, 2), rng.integers(longest // 2, longest)
        a, b = operands(rng, data, m, k, n, dtype)
        c, at = multiply(rng, blas, a, b), (rng.integers(m), rng.integers(n))
        scale = abs(a[at[0]].astype(complex)) @ abs(b[:, at[1]].astype(complex))
        c[at] += (
            rng.choice([-1, 1]) * max(scale, 1) * np.finfo(c.dtype).eps * (200 + 5 * k**0.5) * parts
        )
        report = verify(a, b, c, dtype=c.dtype)
        assert [index for index, *_ in report.mismatches] == [at], (m, k, n)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "complex128"])
@pytest.mark.parametrize("data", [normal, positive, cancelling])
def test_sums_that_are_kept_in_a_shorter_type_fail(data, dtype):
    rng = np.random.default_rng(TYPES.index(dtype))
    short = np.dtype({"float64": "float32", "complex128": "complex64"}.get(dtype, dtype))
    for k in (16, 100, 1000, 10_000):
        a, b = operands(rng, data, 8, k, 8, dtype)
        report = verify(a, b, sequential(rng, a.astype(short), b.astype(short)).astype(dtype))
        assert (bool(report), report.precision) == (
            False,
            short.name.replace("complex64", "float32"),
        )


@pytest.mark.parametrize("dtype", [BFLOAT16, "float16", "float32", "float64", "complex64"])
@pytest.mark.parametrize("k", [3, 4100, 300_000])
def test_sums_that_cannot_round_must_be_exact(k, dtype):
    a, b = np.ones((2, k), dtype), np.full((k, 2), 0.125, dtype)
    sums = np.promote_types(dtype, F32)
    verdicts = [bool(verify(a, b, np.full((2, 2), n / 8, sums))) for n in (k - 1, k, k + 1)]
    assert verdicts == [False, True, False]
