"""Shapes, types and their errors are NumPy's. These are settled before any device is chosen."""

import itertools
import re
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, mutually_broadcastable_shapes
from support import BFLOAT16, CPU, output_of, poisoned, python_process, random_values

import matmill
from matmill.dtypes import DEVICE_DTYPES

PHRASES = re.compile(
    r"Input operand \d does not have enough dimensions"
    r"|mismatch in its core dimension"
    r"|size \d+ is different from \d+"
    r"|operands could not be broadcast together"
    r"|Cannot cast ufunc 'matmul' (?:input \d|output) from \S+ to \S+ with casting rule '\w+'"
)
NUMPY_DTYPES = st.sampled_from([name for name in DEVICE_DTYPES if name != "bfloat16"])
ANY_SHAPE = array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3)


def assert_like_numpy(a, b, out=None, **options):
    try:
        expected = np.matmul(a, b, out=None if out is None else out.copy(), **options)
    except (TypeError, ValueError) as error:
        kind, phrases = TypeError if isinstance(error, TypeError) else ValueError, str(error)
    else:
        result = matmill.matmul(a, b, out, **options)
        assert type(result) is type(expected)
        np.testing.assert_array_equal(result, expected, strict=True)
        return
    with pytest.raises(kind) as caught:
        matmill.matmul(a, b, out, **options)
    assert set(PHRASES.findall(phrases)) <= set(PHRASES.findall(str(caught.value)))


@settings(max_examples=300)
@given(ANY_SHAPE, ANY_SHAPE)
def test_any_two_shapes(a, b):
    assert_like_numpy(random_values(a, "int32"), random_values(b, "int32", 1))


@settings(max_examples=200)
@given(
    mutually_broadcastable_shapes(
        signature=np.matmul.signature, min_side=0, max_side=4, max_dims=4
    ),
    st.sampled_from([(), (1,), (2,)]),
)
def test_shapes_that_fit(shapes, extra_axes):
    a, b = (random_values(shape, "int32", i) for i, shape in enumerate(shapes.input_shapes))
    assert_like_numpy(a, b)
    assert_like_numpy(a, b, poisoned((*extra_axes, *shapes.result_shape), "int32"))


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
@settings(max_examples=500)
@given(
    NUMPY_DTYPES,
    NUMPY_DTYPES,
    st.none() | NUMPY_DTYPES,
    st.none() | NUMPY_DTYPES,
    st.sampled_from(["same_kind", "unsafe", "safe", "equiv", "no"]),
)
def test_types_and_casting(a, b, out, dtype, casting):
    x, y = np.array([[1, 2, 0], [3, 0, 5]], a), np.array([[0, 7], [0, 1], [2, 3]], b)
    assert_like_numpy(x, y, out and np.zeros((2, 2), out), dtype=dtype, casting=casting)


def test_bfloat16_is_a_float_like_float16():
    ones = np.ones((2, 2), BFLOAT16)
    assert matmill.matmul(ones, ones).dtype == BFLOAT16
    assert matmill.matmul(ones, ones, dtype="float32").dtype == np.float32
    assert matmill.matmul(ones, ones, np.empty((2, 2), np.float16)).tolist() == [[2, 2], [2, 2]]
    CPU.check(np.eye(2), np.eye(2), dtype=BFLOAT16, fresh=True)
    with pytest.raises(TypeError, match="Cannot cast ufunc 'matmul' output"):
        matmill.matmul(ones, ones, np.empty((2, 2), np.int32))


def test_lists_and_tuples():
    for a, b in itertools.product([[[1, 2], [3, 4]], (1.5, 2), [True, False]], repeat=2):
        assert_like_numpy(a, b)


def test_object_and_long_double_arrays_go_to_numpy():
    assert_like_numpy(np.array([[2**70, Fraction(1, 3)]]), np.array([[3], [2]], object))
    assert_like_numpy(np.ones((2, 3), np.longdouble) / 3, np.ones(3, np.int8))


def test_out_may_be_a_tuple_of_one():
    out = np.empty((2, 2))
    assert matmill.matmul(np.eye(2), np.eye(2), out=(out,)) is out
    assert out.tolist() == [[1, 0], [0, 1]]


def test_numpys_own_tests_pass(tmp_path):
    (tmp_path / "test_theirs.py").write_text(
        "import matmill\n"
        "from numpy._core.tests import test_multiarray\n"
        "class TestOurs(test_multiarray.TestMatmul):\n"
        "    matmul = staticmethod(matmill.matmul)\n"
    )
    script = f"import pytest; raise SystemExit(pytest.main(['-q', {str(tmp_path)!r}]))"
    assert " passed" in output_of(python_process(script))


def test_equal_types_with_different_scalars_are_kept_apart():
    a = np.ones((2, 2), "l")
    assert [matmill.matmul(a, a, dtype=code).dtype.char for code in "qlq"] == list("qlq")
