"""`verify` passes every right product, fails every wrong one, and says what is wrong."""

import io
from pathlib import Path

import numpy as np
import pytest
from support import random_operands, random_values

import matmill
from matmill import cli, verify
from matmill.dtypes import DEVICE_DTYPES
from matmill.verification import product, survey


@pytest.fixture
def large(monkeypatch):
    """Treats a side of 130 as too large to work out in full."""
    monkeypatch.setattr(survey, "_MOST_BY_LOOPS", 0)


def tf32(x, nearest=True):
    return ((x.view(np.int32) + 0x1000 * nearest) & ~0x1FFF).view(x.dtype)


@pytest.mark.parametrize("dtype", DEVICE_DTYPES.values(), ids=str)
def test_one_wrong_element_of_any_type(dtype):
    a, b = random_values((2, 1, 9, 30), dtype), random_values((3, 30, 7), dtype, 1)
    c = (a @ b).astype(dtype)
    report = verify(a, b, c)
    assert (bool(report), report.checked, report.size, report.miss_chance) == (True, 378, 378, 0)
    right = c[1, 2, 3, 4]
    c[1, 2, 3, 4] = not right if dtype.kind == "b" else right + 1
    report = verify(a, b, c)
    ((index, found, expected),) = report.mismatches
    assert (bool(report), report.wrong, index, found) == (False, 1, (1, 2, 3, 4), c[index])
    assert np.isclose(complex(expected), complex(right), rtol=0.01)
    assert "c[1, 2, 3, 4] is" in str(report)


@pytest.mark.parametrize("dtype", ["int16", "float32"])
@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [((4,), (4,)), ((4,), (2, 4, 3)), ((2, 3, 4), (4,)), ((3, 0), (0, 2)), ((0, 3, 2), (2, 2))],
)
def test_vectors_and_empty_axes(a_shape, b_shape, dtype):
    a, b = random_values(a_shape, dtype), random_values(b_shape, dtype, 1)
    assert verify(a, b, a @ b)
    report = verify(a, b, a @ b + 1)
    assert (report.wrong, bool(report)) == (report.size, not report.size)


def test_a_batch_that_is_checked_in_pieces():
    a, b = random_values((150_000, 4, 4), "int32"), random_values((4, 4), "int32")
    c = a @ b
    c[-2, 1, 1] += 1
    report = verify(a, b, c)
    assert (report.wrong, report.checked) == (1, c.size)


def test_shapes_and_types_that_do_not_fit():
    assert "c has shape (3, 2)" in str(verify(np.ones((2, 4)), np.ones((4, 3)), np.ones((3, 2))))
    assert not verify([[1, 1]], [[1], [1]], [2])
    with pytest.raises(ValueError, match="mismatch in its core dimension"):
        verify([1, 2], [1, 2, 3], 0)
    with pytest.raises(TypeError, match="no reference for object"):
        verify([2**70], [1], 2**70)


def test_dtype_sets_the_arithmetic_and_the_type_of_c_does_not():
    a, b = random_operands(5, 20, 6, "int8")
    wide = np.matmul(a, b, dtype=np.int32)
    assert verify(a, b, wide, dtype="int32")
    assert verify(a, b, (a @ b).astype(np.float64))
    assert "product in int32" in verify(a, b, wide).pattern
    assert not verify(a, b, a @ b, dtype="int32")
    assert not verify([2**62 + 1], [1], np.uint64(2**62))


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "int64"])
def test_probes_find_an_error_in_the_top_bit(large, dtype):
    a, b = random_operands(130, 131, 132, dtype)
    c = a @ b
    report = verify(a, b, c)
    assert (bool(report), report.checked, report.miss_chance) == (True, c.size, 2**-40)
    c.view(np.uint8)[77, 51 * c.itemsize - 1] ^= 0x80
    for _ in range(12):  # One probe alone would pass every second time.
        assert [index for index, *_ in verify(a, b, c).mismatches] == [(77, 50)]


def test_probes_see_what_a_cast_of_c_would_hide(large):
    a, b = random_operands(130, 130, 130, "int32")
    for wide, change in ((np.int64, 2**32), (np.float64, 0.25)):
        c = (a @ b).astype(wide)
        assert verify(a, b, c)
        c[5, 6] += np.sign(c[5, 6]) * change
        assert verify(a, b, c).wrong == 1
    rounded = (a @ b).astype(np.float32)
    assert not verify(a, b, rounded)


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize(
    ("x", "y", "dtype", "claimed"),
    [
        (94906267, 94906267, "int64", "float64"),
        (94906267, 94906267, "uint64", "complex128"),
        (4097, 4097, "int32", "float32"),
        (2**63 - 1, 1, "int64", "float64"),
        (2**64 - 1, 1, "uint64", "float64"),
        (2049, 1, "int16", "float16"),
        (257, 1, "int16", "bfloat16"),
    ],
)
def test_integers_that_are_claimed_as_floats_must_be_exact(request, is_large, x, y, dtype, claimed):
    if is_large:
        request.getfixturevalue("large")
    a, b = np.eye(130, dtype=dtype), np.eye(130, dtype=dtype)
    assert verify(a, b, a.astype(claimed))
    a[7, 7], b[7, 7] = x, y
    report = verify(a, b, (a @ b).astype(claimed))
    assert [(index, int(true)) for index, _, true in report.mismatches] == [((7, 7), x * y)]


@pytest.mark.parametrize("dtype", ["float16", "float32", "complex128"])
@pytest.mark.parametrize("value", [1000, np.nan])
def test_a_lone_error_is_found_in_any_tile_beside_infinities(monkeypatch, dtype, value):
    monkeypatch.setattr(product, "_TILE_SIDE", 48)
    a, b = random_values((2, 130, 130), dtype), random_values((130, 140), dtype, 1)
    a[1, 3, 3] = b[9, 9] = np.inf
    with np.errstate(invalid="ignore"):
        c = a @ b
    report = verify(a, b, c)
    assert (bool(report), report.checked) == (True, c.size)
    c[1, 77, 50] = value
    assert [index for index, *_ in verify(a, b, c).mismatches] == [(1, 77, 50)]


@pytest.mark.parametrize("signs", [[1, 1], [1, -1]])
def test_the_worst_order_of_summing_passes(signs):
    a = np.repeat(np.float32(signs) / 10, 100_000)
    assert verify(a, np.ones_like(a), np.cumsum(a)[-1])


def test_a_long_sum_without_its_last_term():
    a, b = random_operands(32, 16384, 32, "float32")
    for strict in (True, False):
        assert verify(a, b, a @ b, strict=strict)
        report = verify(a, b, a[:, :-1] @ b[:-1], strict=strict)
        assert (bool(report), report.pattern) == (False, "the term k = 16383 is left out")


def test_a_sum_of_ones_that_is_one_short():
    a = np.ones((4, 4100), np.float32)
    assert [verify(a, a.T, np.full((4, 4), c, a.dtype)).wrong for c in (4099, 4100)] == [16, 0]


def test_one_element_of_a_long_sum_set_to_zero():
    a, b = random_operands(64, 65536, 64, "float32")
    c = a @ b
    at = np.unravel_index(abs(c - 90).argmin(), c.shape)
    c[at] = 0
    assert [index for index, *_ in verify(a, b, c).mismatches] == [at]


def test_one_element_of_a_large_product_of_halves():
    a, b = random_operands(1700, 1700, 1700, "bfloat16")
    c = (a.astype("f") @ b.astype("f")).astype(a.dtype)
    c[1234, 567] += 2
    report = verify(a, b, c)
    assert (report.checked, [index for index, *_ in report.mismatches]) == (c.size, [(1234, 567)])


@pytest.mark.parametrize(
    ("row", "right", "wrong"),
    [
        ([np.inf, 1], [np.inf], [-np.inf, np.nan, 3e38]),
        ([np.inf, -np.inf], [np.nan], [np.inf, 0]),
        ([3e38, 3e38], [np.inf], [0, 3e38]),
        ([3e38, 3e38, -3e38], [np.inf, 3e38], [0]),
        ([1, 2], [3], [np.inf, np.nan, 3.0001]),
        ([1e-40, 1e-40], [2e-40], [0]),
    ],
)
def test_special_values(row, right, wrong):
    a = np.float32(row)
    verdicts = [bool(verify(a, np.ones_like(a), np.float32(c))) for c in right + wrong]
    assert verdicts == [True] * len(right) + [False] * len(wrong)


def test_a_half_may_overflow_only_where_its_value_does():
    a = np.float16([60000, 60000, -60000])
    assert verify(a[:2], np.ones(2, a.dtype), np.float16(np.inf))
    assert not verify(a, np.ones(3, a.dtype), np.float16(np.inf))


@pytest.mark.parametrize("k", [8, 2000])
@pytest.mark.parametrize("nearest", [True, False])
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_tf32_is_named_and_passes_only_when_allowed(k, nearest, dtype):
    a, b = random_operands(12, k, 10, dtype)
    assert verify(a, b, a @ b).precision == "float32"
    c = tf32(a, nearest) @ tf32(b, nearest)
    reports = verify(a, b, c), verify(a, b, c, strict=False)
    assert [(bool(x), x.precision) for x in reports] == [(False, "TF32"), (True, "TF32")]


def test_an_error_of_tf32s_size_is_not_excused_unless_it_is_tf32s():
    a, b = random_operands(12, 8, 10, "float32")
    assert not verify(a, b, (a @ b) * np.float32(1.0003), strict=False)


def test_other_lower_precisions_are_named():
    a, b = random_operands(20, 64, 20, "float64")
    for name in ("float32", "bfloat16"):
        x, y = (z.astype(DEVICE_DTYPES[name]).astype(np.float32) for z in (a, b))
        report = verify(a, b, x @ y)
        assert (bool(report), report.precision) == (False, name)
    a, b = random_operands(20, 500, 20, "float16")
    assert verify(a, b, np.cumsum(a[:, :, None] * b, axis=1)[:, -1]).precision == "float16"


def blanked(c, *places, value=0):
    for place in places:
        c[place] = value
    return c


@pytest.mark.parametrize("dtype", ["int32", "float32"])
@pytest.mark.parametrize(
    ("mistake", "pattern"),
    [
        (lambda a, b: (a @ b).T.reshape(130, 140), "row- and column-major are confused in C"),
        (lambda a, b: a.reshape(135, 130).T @ b, "row- and column-major are confused in A"),
        (lambda a, b: a @ b + (np.arange(140) > 136), "only in the last 3 columns"),
        (
            lambda a, b: blanked(a @ b, np.s_[128:], np.s_[:, 128:]),
            "only in the last 2 rows and the last 12 columns; every wrong element is 0",
        ),
        (lambda a, b: blanked(a @ b, np.s_[5:9, 3], value=-1), "every wrong element is -1"),
        (lambda a, b: a @ b + np.eye(130, 140, dtype=a.dtype), None),
    ],
)
@pytest.mark.parametrize("is_large", [False, True])
def test_patterns(request, is_large, mistake, pattern, dtype):
    if is_large:
        request.getfixturevalue("large")
    a, b = random_operands(130, 135, 140, dtype)
    report = verify(a, b, mistake(a, b).astype(dtype))
    assert not report
    assert report.pattern.startswith(pattern) if pattern else report.pattern is None


def test_swapped_operands_and_a_short_batch_are_named():
    a, b = random_values((10, 4, 4), "int32"), random_values((10, 4, 4), "int32", 1)
    assert verify(a, b, b @ a).pattern.endswith("B @ A")
    assert verify(a, b, blanked(a @ b, np.s_[8:])).pattern.startswith("only in the last 2 matrices")


def test_no_strategy_takes_part(monkeypatch, fresh_plans):
    monkeypatch.setattr(matmill.planner, "_cheapest", None)
    assert verify([[1, 2]], [[3], [4]], [[11]])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_tensors_mix_with_other_arrays(torch, device):
    a = torch.randn(9, 12, device=device, requires_grad=True)
    b = torch.randn(5, 24, device=device).T[::2]
    assert verify(a, b.cpu().numpy(), a @ b)
    assert verify(
        a, b, (a.bfloat16().float() @ b.bfloat16().float()).bfloat16(), dtype=torch.bfloat16
    )
    assert not verify(a, b, -a @ b)


@pytest.mark.gpu
def test_cupy_arrays_with_negative_strides(cupy):
    a, b = (cupy.asarray(x)[::-1, 1:] for x in random_operands(6, 8, 5, "int32"))
    assert verify(a, b[1:], a.get() @ b[1:].get())


@pytest.mark.parametrize("modulus", [2, 2**32, 2**63 - 1])
@pytest.mark.parametrize("is_probed", [False, True])
def test_a_modulus(modulus, is_probed, request):
    if is_probed:
        request.getfixturevalue("large")
    a, b = random_values((130, 130), "int64"), random_values((130, 130), "uint64", 1)
    c = (a.astype(object) @ b.astype(object) % modulus).astype(np.int64)
    report = verify(a, b, c, modulus=modulus)
    assert (bool(report), report.miss_chance > 0) == (True, is_probed)
    right = int(c[70, 9])
    for wrong in ((right + modulus // 2) % modulus, right - modulus):
        c[70, 9] = wrong
        assert verify(a, b, c, modulus=modulus).mismatches == (((70, 9), wrong, right),)


@pytest.mark.filterwarnings("error")
def test_a_real_product_may_be_held_as_complex():
    a, b = random_operands(8, 8, 8, "float32")
    assert matmill.verify(a, b, a @ b + 0j)
    assert matmill.verify(a, b, a @ b + 1j).wrong == 64


def test_the_command_takes_a_modulus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.csv").write_text("1,2\n3,-4\n")
    Path("c.csv").write_text("2,4\n1,2\n")
    statuses = [cli.run(["verify", "a.csv", "a.csv", "c.csv", "--modulus", m]) for m in "571"]
    assert statuses == [0, 1, 2]


def test_the_command(tmp_path, monkeypatch, capsys):
    def run(*arguments):
        return cli.run(["verify", *arguments]), *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    Path("a.csv").write_text("1,2\n3,4\n")
    np.save("v.npy", np.array([100, 50], np.int8))
    Path("c.csv").write_text("200\n500\n")
    assert run("a.csv", "v.npy", "c.csv") == (
        0,
        "right\nchecked: every element, exactly in int64\n",
        "",
    )
    status, out, _ = run("a.csv", "v.npy", "c.csv", "--dtype", "int8")
    assert (status, out.splitlines()[:2]) == (
        1,
        ["wrong: 2 of 2 elements", "  c[0] is 200, not -56"],
    )
    assert run("c.csv", "a.csv", "c.csv")[0] == run("a.csv", "v.npy", "none.csv")[0] == 2

    a, b = random_operands(8, 8, 8, "float32")
    for name, array in {"a": a, "b": b, "c": tf32(a) @ tf32(b)}.items():
        np.save(name, array)
    flags = [], ["--strict"], ["--no-strict"]
    assert [run("a.npy", "b.npy", "c.npy", *flag)[0] for flag in flags] == [1, 1, 0]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_long_sum_of_halves_is_not_zero_or_its_negative(dtype):
    a, b = random_operands(8, 100_000, 8, dtype)
    c = (a.astype("f") @ b.astype("f")).astype(dtype)
    assert [bool(verify(a, b, x)) for x in (c, np.zeros_like(c), -c)] == [True, False, False]


@pytest.mark.parametrize("name", ["a.npy", "a.csv"])
def test_the_command_passes_what_multiply_wrote_with_the_same_flags(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matmill.save(name, [[1000, -2], [3, 4]])
    flags = ["--modulus", "251", "--dtype", "uint8"]
    assert cli.run(["multiply", name, name, "-o", "c.npy", *flags]) == 0
    assert np.load("c.npy")[0, 0] == (10**6 - 6) % 251
    assert cli.run(["verify", name, name, "c.npy", *flags]) == 0


@pytest.mark.parametrize("flags", [[], ["--modulus", str(2**60)]])
def test_the_command_rounds_no_fraction_to_the_right_integer(flags, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, text in {"a": "4503599627370498", "b": "1", "c": "4503599627370497.5"}.items():
        Path(name).write_text(text)
    assert cli.run(["verify", "a", "b", "c", *flags]) == 1
    assert capsys.readouterr().out == (
        "wrong: c: line 1, column 1: '4503599627370497.5' is not an integer\n"
    )


@pytest.mark.parametrize(
    ("text", "status"),
    [("9007199515875289.0", 0), ("9.007199515875288e15", 1), ("9007199515875289.5", 1)],
)
@pytest.mark.parametrize("is_piped", [False, True])
def test_the_command_reads_an_integer_that_is_written_as_a_float(
    text, status, is_piped, tmp_path, monkeypatch
):
    a, c = tmp_path / "a.csv", tmp_path / "c.csv"
    a.write_text("94906267\n")
    c.write_text(text)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    assert cli.run(["verify", str(a), str(a), "-" if is_piped else str(c)]) == status
