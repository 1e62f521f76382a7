"""`memory_limit=`: host arrays in panels, and a cap on the scratch of device arrays."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from support import (
    BFLOAT16,
    CPU,
    EMULATOR,
    H100,
    STAGED,
    assert_product,
    dense_problem,
    laid_out,
    on,
    random_operands,
    random_values,
)

import matmill
from matmill.options import parse_budget
from matmill.planner import choose_for_gpu
from matmill.run import in_panels, progress

SMALL = {"memory_limit": "64KiB"}


def check(target, a, b, out=None, *, fresh=False, casting="same_kind", **options):
    result = target.multiply(a, b, out, fresh=fresh, casting=casting, **options, **SMALL)
    assert_product(result, a, b, out, **options)


def cuts(a, b, **options):
    """Along each batch axis, M, N and K."""
    job = matmill.plan(a, b, device="cpu", **SMALL, **options)._job
    return job.cut.panels.cuts


@pytest.mark.parametrize(
    ("given", "size"),
    [
        ("2GiB", 2 << 30),
        ("1.5 mb", 1_500_000),
        ("4G", 4 * 10**9),
        ("70000", 70_000),
        (2e9, 2 * 10**9),
        (np.int64(1 << 20), 1 << 20),
    ],
)
def test_sizes(given, size):
    assert parse_budget(given) == size


@pytest.mark.parametrize("given", [4, -1, True, "", "GiB", "2 pints", "1,5GB", np.nan, np.inf])
def test_a_bad_size_is_refused(given):
    with pytest.raises(ValueError, match="'2GiB'"):
        matmill.matmul([1], [1], memory_limit=given)


@pytest.mark.parametrize(
    "shapes",
    [
        ((101, 131), (131, 97)),
        ((30_001,), (30_001,)),
        ((301,), (2, 301, 99)),
        ((3, 99, 301), (301,)),
        ((5, 1, 33, 21), (7, 21, 18)),
        ((3001, 3, 3), (3001, 3, 3)),
        ((201, 0), (0, 199)),
        ((0, 301), (301, 199)),
    ],
    ids=str,
)
def test_any_shape(shapes):
    a, b = (random_values(shape, "int32", seed) for seed, shape in enumerate(shapes))
    assert max(cuts(a, b)) > 1
    check(CPU, a, b, fresh=True)


@pytest.mark.parametrize("layout", ["columns", "reversed", "odd", "batch-last"])
def test_any_layout(layout):
    shapes = (2, 71, 131), (2, 131, 67), (3, 2, 71, 67)
    a, b, out = (laid_out(random_values(shape, "int64"), layout) for shape in shapes)
    check(CPU, a, b, out, beta=3)


@on(EMULATOR)
def test_kernels_are_told_each_panel_s_alignment(target):
    check(target, *random_operands(36, 1000, 36, "int32"))


@pytest.mark.parametrize(
    ("operands", "out", "options"),
    [
        ("bool", "bool", {}),
        ("bool", "int32", {}),
        ("int32", "bool", {"dtype": "bool", "casting": "unsafe"}),
        ("int8", "int8", {}),
        ("int8", "int64", {"alpha": 1000, "beta": 7}),  # The sum wraps before it is widened.
        ("int16", "float32", {}),
        ("float16", "float16", {}),
        ("float16", "float16", {"alpha": 0.3, "beta": 2}),
        ("float16", "float64", {"beta": 2}),
        ("float32", "float16", {"dtype": "float16"}),
        (BFLOAT16, BFLOAT16, {}),
        ("complex64", "complex64", {"alpha": 1j}),
    ],
    ids=str,
)
def test_cutting_k_keeps_the_meaning(operands, out, options):
    a, b = random_operands(5, 9001, 6, operands)
    assert cuts(a, b)[-1] > 1
    check(CPU, a, b, random_values((5, 6), out), **options)


def test_halves_are_summed_in_float32():
    a = np.repeat(np.float16([100, 1, -100]), [20_000, 3, 20_000])
    assert matmill.matmul(a, np.ones_like(a), **SMALL) == 3


@on(CPU, EMULATOR, STAGED)
def test_a_modulus(target):
    (a, b), m = random_operands(3, 3001, 4, "int64"), 2**63 - 25
    old = random_values((3, 4), "int64")
    true = a.astype(object) @ b.astype(object)
    assert (target.multiply(a, b, modulus=m, **SMALL) == true % m).all()
    scaled = target.multiply(a, b, old, modulus=m, alpha=-5, beta=9, **SMALL)
    assert (scaled == (-5 * true + 9 * old.astype(object)) % m).all()


@on(CPU, STAGED)
def test_a_large_partial_sum_is_no_overflow(target):
    a = np.repeat(np.int64([2**62, 5, -(2**62)]), [9000, 1, 9000])
    assert target.multiply(a, np.full_like(a, 2**40), overflow="raise", **SMALL) == 5 * 2**40


@on(CPU, STAGED)
@pytest.mark.parametrize("is_vector", [False, True])
def test_overflow_names_the_element_in_the_whole_and_leaves_out_alone(target, is_vector):
    a, b = np.ones((3, 901, 4), "int16"), np.ones((4, 50), "int16")
    a[2, 850], b[:, 41] = 100, 100
    b, where = (b[:, 41], "2, 850") if is_vector else (b, "2, 850, 41")
    out = np.full((a @ b).shape, 7, "int16")
    with pytest.raises(OverflowError, match=rf"element \[{where}\] is 40007,.* int32 would"):
        target.call(matmill.matmul, a, b, out, beta=1, overflow="raise", **SMALL)
    assert (out == 7).all()


def test_out_may_be_an_operand():
    a = laid_out(random_values((120, 120), "int32"), "columns")
    before = a.copy()
    matmill.matmul(a, a, a, beta=2, **SMALL)
    assert_product(a, before, before, before, beta=2)


def test_objects():
    a, b = (x.astype(object) for x in random_operands(2, 3001, 2, "int64"))
    assert (matmill.matmul(a, b, **SMALL) == a @ b).all()


@pytest.mark.parametrize("options", [{"alpha": 3}, {"overflow": "raise"}], ids=str)
def test_mapped_files_keep_the_heap_small(tmp_path, options):
    a, b, out = (
        np.lib.format.open_memmap(tmp_path / f"{name}.npy", "w+", "int32", shape)
        for name, shape in (("a", (1500, 66)), ("b", (66, 1500)), ("c", (1500, 1500)))
    )
    a[:, 0], b[1] = 2**20, 2**20  # They never meet, but the ranges alone prove nothing.
    a[:, 2:], b[2:] = random_operands(1500, 64, 1500, "int32", bits=8)
    tracemalloc.start()
    try:
        matmill.matmul(a, b, out, device="cpu", memory_limit="2MiB", **options)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < out.nbytes / 2
    assert (out == options.get("alpha", 1) * (a.astype(float) @ b)).all()


def test_a_plan_shows_its_parts_and_runs():
    a, b = random_operands(5, 9001, 6, "float16")
    plan = matmill.plan(a, b, **SMALL)
    assert f"(9001×6 float16) -> float16, in {cuts(a, b)[-1]} parts" in str(plan)
    assert_product(plan(), a, b)


def test_long_work_is_sliced_for_someone_who_watches(monkeypatch, fresh_plans):
    monkeypatch.setattr(in_panels, "_WATCHED_SECONDS", 1e-9)
    (a, b), heard = random_operands(1536, 4, 5, "int32"), []
    with progress.reporting_to(lambda *report: heard.append(report)):
        assert_product(matmill.matmul(a, b), a, b)
    assert heard == [("Multiplying", done, 3) for done in range(4)]


@pytest.mark.parametrize("shapes", [((4096, 4096),) * 2, ((200, 1 << 20), (1 << 20, 200))], ids=str)
@pytest.mark.parametrize("limit", [64 << 10, 4 << 20])
def test_it_caps_the_scratch_of_device_arrays(shapes, limit):
    problem = dense_problem(*shapes, "int32")
    assert choose_for_gpu(problem, H100, None).scratch_bytes > limit
    assert choose_for_gpu(replace(problem, memory_limit=limit), H100, None).scratch_bytes <= limit


@pytest.mark.parametrize("strategy", ["blas", "cpu-skinny"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_strategy_for_halves_takes_their_float32_sums(strategy, dtype):
    a, b = random_operands(20, 5000, 20, dtype)
    assert matmill.plan(a, b, strategy=strategy, memory_limit="64KiB")._job.cut.panels.cuts_k
    assert_product(CPU.using(strategy).multiply(a, b, memory_limit="64KiB"), a, b)
