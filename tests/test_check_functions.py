"""`check` on Python functions."""

import numpy as np
import pytest
from checking import assert_errors

import matmill

pytest.importorskip("elftools")


def remembering(kept={}):  # noqa: B006
    return lambda a, b: kept.setdefault((id(a), a.shape, b.shape), a @ b).copy()


def reusing():
    results = {}
    return lambda a, b: np.matmul(a, b, results.setdefault((len(a), b.shape[1]), a @ b))


def spoiling(a, b):
    c = a @ b
    a *= 2
    return c


def by_whole_tiles(a, b):
    k = len(b) // 16 * 16
    return a[:, :k] @ b[:k]


def without_rows_of_zeros(a, b):
    return np.where(a.any(1, keepdims=True), a @ b, np.nan)


def until_a_tile_of_zeros(a, b):
    k = next((x for x in range(0, len(b), 64) if not a[:, x : x + 64].any()), len(b))
    return a[:, :k] @ b[:k]


@pytest.mark.parametrize(
    ("function", "dtype", "kind", "words"),
    [
        (remembering(), None, "stale-result", "held before"),
        (reusing(), None, "stale-result", "overwrites"),
        (spoiling, None, "changed-input", "operand a"),
        (by_whole_tiles, None, "missing-terms", "K is a multiple of 16"),
        (lambda a, b: (a @ b).T.reshape(len(a), -1), None, "transposed", "transpose"),
        (lambda a, b: b @ a, None, "swapped-operands", "b @ a"),
        (lambda a, b: a[:, -1:] * b[-1:], None, "last-term", "last term"),
        (lambda a, b: (a.astype("f") @ b.astype("f")).astype("i4"), "int32", "narrow-sum",
            "in a float"),
        (lambda a, b: a.astype("f2").astype("f") @ b, None, "precision", "narrower type"),
        (without_rows_of_zeros, None, "wrong-product", "with zeros in the operands"),
        (until_a_tile_of_zeros, None, "wrong-product", "first tiles along K"),
        (lambda a, b: a @ b if b.any() else b, None, "wrong-shape", "with only zeros"),
        (lambda a, b: a.sum(), None, "wrong-shape", "the product is float32 (64, 96)"),
        (lambda a, b: (a @ b).astype(int), None, "wrong-shape", "it returns int64"),
        (lambda a, b: a @ b + range(int(a.max() % 1 == 0))[0], None, "exception", "test the sums"),
        (lambda a, b: a @ b * (np.arange(len(a)) < 1024)[:, None], None, "wrong-product", "1030×"),
    ],
)  # fmt: skip
def test_a_fault_is_named(function, dtype, kind, words):
    assert_errors(matmill.check(function, dtype=dtype, library="numpy"), (kind, "", words))


@pytest.mark.parametrize(
    "dtype", ["int8", "uint16", "int64", "float16", "bfloat16", "float32", "float64"]
)
def test_a_right_function_passes(dtype):
    report = matmill.check(matmill.matmul, dtype=dtype)
    assert report, report
    assert "9×2048×11" in report.checked[-1]


def test_the_library_is_found(torch):
    report = matmill.check(torch.mm, size=(3, 4, 5))
    assert report, report
    assert "arrays of torch" in report.checked[0]


def test_an_exception_is_a_finding_on_its_line():
    def broken(a, b):
        return a[len(a)]

    assert_errors(matmill.check(broken, library="numpy"), ("exception", "a[len(a)]", "IndexError"))


def test_a_files_settings_are_refused():
    with pytest.raises(TypeError, match="block= is for a CUDA file"):
        matmill.check(np.matmul, block=16)


@pytest.mark.gpu
def test_functions_on_a_gpu(torch, cupy):
    assert matmill.check(lambda a, b: cupy.matmul(cupy.asarray(a), cupy.asarray(b)), library="cupy")
    assert matmill.check(torch.mm, dtype=torch.bfloat16)
    assert not matmill.check(lambda a, b: torch.mm(a[:, 1:], b[1:]), library="torch-cuda")
