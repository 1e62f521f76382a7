"""The checks that the other tests rely on do fail when they should."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from support import CPU, assert_product, laid_out, random_operands, random_values


@pytest.mark.parametrize("step", [-4, 4, 6 * 4], ids=["before", "between", "after"])
def test_a_stray_write_is_noticed(step):
    placed = CPU.put(laid_out(np.ones(3, np.int32), "stepped"))
    placed.array[:] = 5
    assert placed.read().tolist() == [5, 5, 5]
    as_strided(placed.array, (2,), (step,))[1] = 5
    with pytest.raises(AssertionError, match="outside out"):
        placed.read()


def test_a_write_to_an_operand_is_noticed():
    placed = CPU.put(np.ones(3))
    placed.array[1] = 2
    with pytest.raises(AssertionError, match="written to"):
        placed.assert_untouched()


@pytest.mark.parametrize("layout", ["columns", "odd", "reversed", "misaligned", "batch-last"])
def test_placing_keeps_strides_and_misalignment(layout):
    values = random_values((2, 3, 5), "int32")
    source = laid_out(values, layout)
    placed = CPU.put(source).array
    assert placed.strides == source.strides != values.strides
    assert placed.ctypes.data % 16 == source.ctypes.data % 16
    assert np.array_equal(placed, values)


@pytest.mark.parametrize(
    ("dtype", "fault"), [("int64", 1), ("float32", 1e-3), ("float32", np.nan), ("float64", 1e-11)]
)
def test_one_wrong_element_is_noticed(dtype, fault):
    a, b = random_operands(20, 100, 20, dtype)
    product = a @ b
    assert_product(product, a, b)
    product[-1, -1] += fault
    with pytest.raises(AssertionError):
        assert_product(product, a, b)


def test_the_bound_does_not_let_tf32_pass_for_float32():
    a, b = random_operands(20, 4096, 20, "float32")
    x, y = ((z.view(np.uint32) + 0x1000 & 0xFFFFE000).view(np.float32) for z in (a, b))
    with pytest.raises(AssertionError, match="elements are wrong"):
        assert_product(x @ y, a, b)


def test_only_an_allowed_error_may_overflow():
    a, infinity = np.ones((1, 1), np.uint16), np.full((1, 1), np.inf, np.float16)
    old = np.full((1, 1), -0.001, np.float16)
    assert_product(infinity, a, a * 65520, old, beta=1)  # float32 rounds the sum to 65520.
    with pytest.raises(AssertionError, match="elements are wrong"):
        assert_product(infinity, a, a * 65519, old, beta=1)
