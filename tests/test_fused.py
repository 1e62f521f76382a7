"""The fused kernel: its tiles, each way of cutting a type, its outliers and its stores."""

import numpy as np
import pytest
from support import (
    BFLOAT16,
    CUDA,
    EMULATOR,
    laid_out,
    on,
    poisoned,
    random_operands,
    random_values,
)

from matmill.kernels.tensor_core.fused import _TILES
from matmill.strategies import Fused

kernels = on(EMULATOR.using(Fused((32, 32), 1)), CUDA.using(Fused((32, 32), 1)))


@kernels
@pytest.mark.parametrize("tile", _TILES, ids=str)
def test_every_tile(target, tile):
    a, b = random_operands(tile[0] + 3, 37, tile[1] + 5, "float16")
    target.using(Fused(tile, 1)).check(a, b)


@kernels
@pytest.mark.parametrize(
    ("layouts", "k"), [(("odd", "odd"), 77), (("padded-columns", "padded-columns"), 96)], ids=str
)
@pytest.mark.parametrize(
    ("first", "second", "result"),
    [
        ("int8", "uint8", "int32"),
        ("uint16", "int16", "int32"),
        (BFLOAT16, BFLOAT16, "float32"),
        *((x, x, x) for x in ("bool", "int8", "int16", "uint32", "int64", "float16")),
        *((x, x, x) for x in ("float32", "float64", "complex64", "complex128")),
    ],
    ids=str,
)
def test_every_type(target, first, second, result, layouts, k):
    a, b = random_values((2, 40, k), first), random_values((2, k, 36), second, 1)
    target.check(*map(laid_out, (a, b), layouts), dtype=result)


@kernels
@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("outlier", [-128, 127, -129, 128, 2**16, -(2**31)])
def test_one_wide_integer_among_small_ones(target, dtype, outlier):
    a, b = random_operands(40, 96, 36, dtype, bits=8)
    for x in (a, b):
        x[-1, -1] = outlier
        target.check(a, b)


@kernels
def test_the_largest_limbs_do_not_wrap_below_the_top_of_int64(target):
    a = np.full((40, 96), -1 - 2**40, "int64")
    target.check(a, a.T.copy())


@kernels
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize("outlier", [1e-44, 1e-36, 3.4e38, np.inf, np.nan])
def test_one_float_that_cannot_be_split(target, dtype, outlier):
    for side in range(2):
        operands = list(random_operands(40, 96, 36, dtype))
        # It is alone in its line, so that nothing hides its error.
        lines, other = (operands[0], operands[1]) if side == 0 else (operands[1].T, operands[0].T)
        lines[35], lines[35, 50], other[50] = 0, outlier, 0.5 if outlier > 1 else 1e12
        got = target.multiply(*operands)
        with np.errstate(all="ignore"):
            wanted = np.einsum(
                "ik,kj->ij", *(x.astype("D" if dtype[0] == "c" else "d") for x in operands)
            )
        got, wanted = (got, wanted) if side == 0 else (got.T, wanted.T)
        np.testing.assert_allclose(got[35], wanted[35], rtol=2e-7)
        np.testing.assert_allclose(got[:35], wanted[:35], rtol=1e-5, atol=1e-4)


@kernels
@pytest.mark.parametrize("dtype", ["int8", "float16", "float32"])
@pytest.mark.parametrize("layout", ["rows", "odd"])
def test_rows_of_any_length_are_stored_whole_and_alone(target, dtype, layout):
    for n in (3, 7, 15, 17, 31, 33, 67):
        a, b = random_values((3, 35, 5), dtype), random_values((3, 5, n), dtype, 1)
        target.check(a, b, laid_out(poisoned((3, 35, n), dtype), layout))


@kernels
@pytest.mark.parametrize(("dtype", "k"), [("int32", 20), ("float16", 77)])
def test_a_block_takes_tile_after_tile(target, dtype, k):
    count = 40 if target.device == "emulator" else 4000
    target.check(random_values((count, 35, k), dtype), random_values((count, k, 24), dtype, 1))
