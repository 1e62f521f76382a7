"""`modulus=` and `overflow="raise"`, against Python's own integers."""

import numpy as np
import pytest
from support import (
    CPU,
    CUDA,
    EMULATOR,
    STAGED,
    TORCH_CUDA,
    laid_out,
    on,
    poisoned,
    random_values,
    to_numpy,
)

import matmill

MODULI = [2, 3, 255, 2**16, 2**31 - 1, 2**32 + 15, 2**53 + 5, 2**62, 2**63 - 1]
KERNELS = [
    *(
        place.using(name)
        for place in (EMULATOR, CUDA)
        for name in ("general", "skinny", "tiny", "mma")
    ),
    CUDA.using("wgmma"),
]
reducers = on(CPU, STAGED, *KERNELS)
checkers = on(CPU, EMULATOR, CUDA, TORCH_CUDA)


def true_product(a, b):
    return a.astype(object) @ b.astype(object)


@reducers
@pytest.mark.parametrize(
    "types", [("int64", "int64"), ("uint64", "int32"), ("bool", "uint32")], ids="-".join
)
def test_residues_of_full_range_operands(target, types):
    a, b = random_values((2, 19, 30), types[0]), random_values((30, 21), types[1], 1)
    for m in MODULI:
        result = target.multiply(a, b, poisoned((2, 19, 21), "int64"), modulus=m)
        assert (result == true_product(a, b) % m).all(), m


@reducers
@pytest.mark.parametrize(("x", "y"), [(-(2**63), -(2**63)), (2**63 - 1, -1), (255, 65535)])
def test_residues_of_long_sums_of_extreme_values(target, x, y):
    k, m = 33026, 2**63 - 25
    a, b = np.full((1, 2, k), x), np.full((k, 2), y)
    assert (target.unsplit().multiply(a, b, modulus=m) == k * x * y % m).all()


@on(CPU, EMULATOR.using("skinny"), CUDA)
def test_residues_of_a_split_sum(target):
    a, b = random_values((2, 40000), "uint64"), random_values((40000, 2), "uint64", 1)
    assert (target.multiply(a, b, modulus=10**18 + 9) == true_product(a, b) % (10**18 + 9)).all()


@on(CPU, EMULATOR, EMULATOR.using("mma"), CUDA, CUDA.using("wgmma"))
def test_alpha_and_beta_are_inside_the_modulus(target):
    a, b, old = (random_values((9, 9), "int64", seed) for seed in range(3))
    for m in MODULI:
        result = target.multiply(a, b, old, modulus=m, alpha=-(3**70), beta=2**63 + 1)
        expected = -(3**70) * true_product(a, b) + (2**63 + 1) * old.astype(object)
        assert (result == expected % m).all(), m


@on(CPU, EMULATOR, CUDA)
def test_a_narrow_result_does_not_narrow_the_operands(target):
    a, b = np.array([[1000, -7]]), np.array([[70000], [3]])
    result = target.multiply(a, b, fresh=True, modulus=251, dtype="uint8")
    assert (result.dtype, result.item()) == (np.uint8, (70_000_000 - 21) % 251)


@pytest.mark.parametrize(
    ("dtype", "options", "error", "phrase"),
    [
        (
            "int8",
            {"modulus": 129},
            ValueError,
            "int8 is too narrow for residues modulo 129: use int16",
        ),
        (
            "int64",
            {"modulus": 300, "out": np.zeros((2, 2), "u1")},
            ValueError,
            "uint8 is too narrow",
        ),
        ("float32", {"modulus": 7}, TypeError, "is for integers, and not float32"),
        ("int32", {"modulus": 7, "dtype": "float64"}, TypeError, "not float64"),
        ("int32", {"modulus": 1}, ValueError, "from 2 to"),
        ("int64", {"modulus": 2**64}, ValueError, "from 2 to"),
        ("int32", {"modulus": 7.5}, TypeError, "must be an integer"),
        ("int32", {"overflow": "saturate"}, ValueError, "unknown overflow"),
    ],
)
def test_what_cannot_be_exact_is_refused(dtype, options, error, phrase):
    with pytest.raises(error, match=phrase):
        matmill.matmul(np.ones((2, 2), dtype), np.ones((2, 2), dtype), **options)


FITTING = [
    ("int8", [100, 27], [1, 1]),
    ("int8", [-64], [2]),
    ("int32", [2**31 - 1, 2**31 - 1, -(2**31 - 1)], [1, 1, 1]),
    ("int64", [2**62, 2**62, 5], [2**62, -(2**62), 1]),
    ("int64", [-(2**63)], [1]),
    ("uint64", [2**63, 2**63 - 1], [1, 1]),
]
OVERFLOWING = [
    ("int8", [100, 28], [1, 1], "int16 would hold it"),
    ("int32", [46341], [46341], "int64 would hold it"),
    ("int64", [-(2**63)], [-1], "uint64 would hold it"),
    ("int64", [2**32], [2**32], "no integer type"),  # It wraps to 0.
    ("int64", [2**62, 5], [2**62 - 1, 1], "no integer type"),
    ("int64", [-(2**63)] * 8, [2**63 - 1] * 8, "no integer type"),
    ("uint64", [2**63, 2**63], [1, 1], "no integer type"),
]


def cornered(dtype, x, y):
    """x·y as the last element of a batch whose others are zero."""
    a, b = np.zeros((2, 3, 8), dtype), np.zeros((8, 4), dtype)
    a[-1, -1, : len(x)], b[: len(y), -1] = x, y
    return a, b


@checkers
@pytest.mark.parametrize(("dtype", "x", "y"), FITTING)
def test_a_result_that_fits_raises_no_alarm(target, dtype, x, y):
    a, b = cornered(dtype, x, y)
    assert (target.multiply(a, b, fresh=True, overflow="raise") == true_product(a, b)).all()


@checkers
@pytest.mark.parametrize(("dtype", "x", "y", "remedy"), OVERFLOWING)
def test_an_overflow_is_named_and_out_is_untouched(target, dtype, x, y, remedy):
    a, b = cornered(dtype, x, y)
    out, value = target.put(poisoned((2, 3, 4), dtype)), true_product(a, b)[-1, -1, -1]
    with pytest.raises(OverflowError, match=rf"\[1, 2, 3\] is {value}, .* fit {dtype}; {remedy}"):
        target.call(
            matmill.matmul, target.put(a).array, target.put(b).array, out.array, overflow="raise"
        )
    out.assert_untouched()


@on(CPU, EMULATOR, CUDA)
@pytest.mark.parametrize("layout", ["rows", "odd", "reversed", "misaligned"])
def test_overflow_judges_the_final_value(target, layout):
    a, b = (laid_out(x, layout) for x in cornered("int32", [2**30], [4]))
    old = laid_out(np.full((2, 3, 4), 0, "int32"), layout)
    old[-1, -1, -1] = 2**30
    assert target.multiply(a, b, old, beta=-3, overflow="raise")[-1, -1, -1] == 2**30
    with pytest.raises(OverflowError, match=f"is {2**31},"):
        target.multiply(a, b, old, beta=-2, overflow="raise")
    with pytest.raises(OverflowError, match=f"is {-(2**232)},"):
        target.multiply(a, b, old, alpha=-(2**200), overflow="raise")


@checkers
def test_the_true_value_is_what_must_fit_out(target):
    x, y = np.array([[100, 100]], "int8"), np.array([[2], [1]], "int8")
    assert target.multiply(x, y, poisoned((1, 1), "int32"), overflow="raise") == 300
    with pytest.raises(OverflowError, match="is -100, which does not fit uint64; int8 would"):
        target.multiply(
            x,
            np.array([[-1], [0]], "int8"),
            poisoned((1, 1), "uint64"),
            casting="unsafe",
            overflow="raise",
        )


@on(CPU, EMULATOR, CUDA)
def test_overflow_means_nothing_for_floats_bool_or_empty_arrays(target):
    big = np.full((2, 2), 3e38, "float32")
    assert np.isinf(target.multiply(big, big, overflow="raise")).all()
    assert target.multiply(big > 0, big > 0, overflow="raise").all()
    assert not target.multiply(np.ones((2, 0), int), np.ones((0, 2), int), overflow="raise").any()


@on(CPU, EMULATOR, CUDA)
def test_both_options_hold_for_lists(target):
    values = [np.full((2, 2), x) for x in (3, 2**40, 5)]
    arrays = [target.put(x).array for x in values]
    results = matmill.matmul_each(arrays, arrays, modulus=101, **target.options)
    assert [to_numpy(x)[0, 0] for x in results] == [18, 2**81 % 101, 50]
    out = [target.put(poisoned((2, 2), "int64")) for _ in values]
    with pytest.raises(OverflowError, match=r"at index 1: element \[0, 0\]"):
        matmill.matmul_each(
            arrays, arrays, [x.array for x in out], overflow="raise", **target.options
        )
    out[0].assert_untouched()


@on(EMULATOR.using("per-matrix"))
def test_a_classic_strategy_checks_overflow_and_refuses_a_modulus(target):
    arrays = [np.full((2, 2), 2**40)] * 2
    with pytest.raises(OverflowError, match="at index 0"):
        matmill.matmul_each(arrays, arrays[0], overflow="raise", **target.options)
    for function, a in ((matmill.matmul_each, arrays), (matmill.matmul, arrays[0])):
        with pytest.raises(ValueError, match="it takes no modulus"):
            function(a, arrays[0], modulus=7, **target.options)


@pytest.mark.gpu
def test_the_overflow_check_is_refused_under_capture(torch):
    a = torch.ones((4, 4), dtype=torch.int32, device="cuda")
    matmill.matmul(a, a, overflow="raise")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        with pytest.raises(RuntimeError, match="graph cannot capture"):
            matmill.matmul(a, a, overflow="raise")
        a.add_(1)
