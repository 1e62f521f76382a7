"""The packed product, on every instruction set that this CPU has, at the extremes of each kind."""

import itertools

import numpy as np
import pytest
from support import BFLOAT16, CPU, laid_out, random_operands, random_values

import matmill
from matmill.cpu import packed
from matmill.cpu.compiler import instruction_sets_here
from matmill.strategies import CpuPacked


@pytest.fixture(params=[x.name for x in instruction_sets_here()])
def target(request):
    return CPU.using(CpuPacked(request.param))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_the_extremes_of_each_width(target, dtype):
    """Some instructions saturate, and a word's sum may wrap before it is widened."""
    edges = [0, 127, 128, 255, 256, 2047, 2048, 32767, 32768, 2**31 - 1]
    for x, y in itertools.product([*edges, *(~x for x in edges)], repeat=2):
        a, b = np.full((2, 2100), x, dtype), np.full((2100, 3), y, dtype)
        result = matmill.matmul(a, b, **target.options)
        assert (result == np.array(2100 * x * y % 2**64, np.uint64).astype(dtype)).all(), (x, y)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        *((x, {}) for x in ("bool", "uint8", "int16", "uint64", "float16", BFLOAT16, "complex128")),
        ("int8", {"dtype": "int32"}),
        ("bool", {"dtype": "int64"}),
    ],
)
def test_types_and_layouts(target, dtype, options):
    a, b = random_operands(205, 1100, 290, dtype)
    for layout in ("rows", "columns", "stepped"):
        target.check(laid_out(a, layout), laid_out(b, layout), **options)


def test_modulo_2(target):
    for k in (77, 40_000):
        a, b = random_operands(15, k, 37, "int16")
        expected = a.astype(np.int64) @ b % 2
        np.testing.assert_array_equal(target.multiply(a, b, modulus=2), expected)


def test_one_wide_value_anywhere_is_seen():
    a, b = random_operands(50, 300, 40, "int64", bits=4)
    b[-1, -1] = -(2**40)
    CPU.using("cpu-packed").check(a, b)


@pytest.mark.parametrize("dtype", ["bool", "int32", "float16", "complex64"])
def test_batches_in_panels_with_k_in_parts(dtype, monkeypatch):
    monkeypatch.setattr(packed, "_panels", packed._panels.__wrapped__)
    monkeypatch.setattr(packed, "_LONGEST_K", 64)
    monkeypatch.setattr(packed, "_MOST_SCRATCH", 20_000)
    a, b = random_values((3, 1, 50, 150), dtype), random_values((2, 150, 70), dtype, 1)
    CPU.using("cpu-packed").check(a, laid_out(b, "reversed"))
    CPU.using("cpu-packed").check(a[:0], b)


def test_an_instruction_set_must_exist():
    with pytest.raises(ValueError, match="avx2"):
        CpuPacked("mmx")
