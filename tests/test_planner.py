"""The planner, on cards that are only described: its choice, its scratch and its panels."""

import contextlib
import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    CUDA,
    EMULATOR,
    H100,
    dense_problem,
    laid_out,
    on,
    product_shape,
    random_values,
)

import matmill
from matmill import planner
from matmill.dtypes import DEVICE_DTYPES
from matmill.options import DEFAULTS
from matmill.planner import choose_for_gpu
from matmill.problem import ArraySpec, Problem
from matmill.run.job import make_request
from matmill.runtime.program import Gpu
from matmill.strategies import General
from matmill.strategy import KernelStrategy

T4 = Gpu("T4", (7, 5), 40, 64 << 10, 4 << 20, 3e11, 1.59e9)
RTX_4090 = Gpu("RTX 4090", (8, 9), 128, 99 << 10, 72 << 20, 9e11, 2.5e9)
KERNEL_STRATEGIES = [s for s in matmill.strategies.ALL.values() if isinstance(s, KernelStrategy)]
SIZES = st.sampled_from([1, 2, 3, 16, 100, 1000, 4097, 20000])


@settings(max_examples=150)
@given(
    st.sampled_from([H100, T4, RTX_4090]),
    st.sampled_from([1, 1, 7, 1000]),
    st.tuples(SIZES, SIZES | st.just(10**6), SIZES),
    st.sampled_from(list(DEVICE_DTYPES)),
)
def test_every_plan_fits_its_card_and_the_scratch_limit(gpu, count, sizes, dtype):
    m, k, n = sizes
    count = count if m * k + k * n < 10**7 else 1
    problem = dense_problem((count, m, k), (count, k, n), dtype)
    stored = count * (m * k + k * n + m * n) * np.dtype(dtype).itemsize
    best = choose_for_gpu(problem, gpu, None)
    choices = [best]
    for strategy in KERNEL_STRATEGIES:
        with contextlib.suppress(ValueError):
            choices.append(choose_for_gpu(problem, gpu, strategy))
    for choice in choices:
        assert choice.scratch_bytes <= min(max(1.5 * stored, 64 << 20), 4 << 30)
        programs = [panel.program for panel in choice.panels]
        assert sum(p.problem.multiplications for p in programs) == count * m * k * n
        for launch in (launch for program in programs for launch in program.launches):
            assert 0 < launch.blocks < 2**31
            assert 0 < launch.threads <= 1024
            assert launch.shared_bytes <= gpu.shared_bytes


@settings(max_examples=400)
@given(
    st.sampled_from([H100, T4, RTX_4090]),
    st.sampled_from([1, 1, 1, 7, 1000]),
    st.tuples(*[st.floats(0, 13).map(lambda bits: round(2**bits))] * 3),
    st.sampled_from(list(DEVICE_DTYPES)),
)
def test_a_call_gets_what_the_full_search_finds(gpu, count, sizes, dtype):
    m, k, n = sizes
    problem = dense_problem((count, m, k), (count, k, n), dtype)
    quick, full = choose_for_gpu(problem, gpu, None), planner.search(problem, gpu, None)
    assert quick.seconds == pytest.approx(full.seconds, rel=0.02)
    assert quick.strategy == full.strategy or quick.seconds == pytest.approx(full.seconds, rel=0.01)


def test_the_same_problem_gets_the_same_plan():
    problems = [dense_problem((500, 9000), (9000, 300), "int32") for _ in range(2)]
    first = choose_for_gpu(problems[0], H100, None)
    assert first == choose_for_gpu(problems[1], dataclasses.replace(H100), None)


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_kernels_are_not_compiled_for_each_size(dtype):
    kernels = set()
    for size in range(4096, 8192, 64):
        choice = choose_for_gpu(dense_problem((size, size), (size, size), dtype), H100, None)
        kernels |= {launch.kernel for panel in choice.panels for launch in panel.program.launches}
    assert len(kernels) <= 10


@pytest.mark.parametrize(
    ("gpu", "strategy"),
    [(H100, "wgmma"), (RTX_4090, "mma"), (T4, "mma")],
    ids=["H100", "4090", "T4"],
)
def test_large_integer_products_use_the_best_cores_of_the_card(gpu, strategy):
    problem = dense_problem((4096, 4096), (4096, 4096), "int32")
    assert choose_for_gpu(problem, gpu, None).strategy.name == strategy


def test_a_scattered_operand_is_not_gathered_again_for_each_row():
    a = ArraySpec((13_000, 128, 16), (16384, 8, 1024), np.dtype("complex64"))
    b = ArraySpec((13_000, 16, 8), (8, 104_000, 1_664_000), a.dtype)
    problem = make_request(a, b, None, DEFAULTS).problem()
    assert choose_for_gpu(problem, H100, None).strategy.name != "tiny"


def test_a_broadcast_operand_counts_once_towards_the_scratch_limit():
    shared = dense_problem((64, 1024, 1024), (1024, 1024), "int32")
    assert shared.scratch_limit == (64 + 1 + 64) * 4 * 2**20 * 3 // 2


def test_a_strategy_that_cannot_keep_to_the_limit_is_refused():
    problem = dense_problem((256, 2**14), (2**14, 256), "float32")
    with pytest.raises(ValueError, match=r"'general' cannot run this.*64 MiB of scratch"):
        choose_for_gpu(problem, H100, General(splits=1024))


@on(
    *(place.using(General(tile=96, splits=2)) for place in (EMULATOR, CUDA)),
    *(place.using("mma") for place in (EMULATOR, CUDA)),
    CUDA.using("wgmma"),
)
@pytest.mark.usefixtures("fresh_plans")
@pytest.mark.parametrize(
    ("a_shape", "b_shape", "layout"),
    [
        ((530, 40), (40, 70), "padded"),
        ((70, 40), (40, 530), "padded"),
        ((270, 40), (40, 290), "padded-columns"),
        ((3, 1, 20, 40), (2, 40, 20), "reversed"),
    ],
    ids=["rows", "columns", "transposed", "batch"],
)
def test_panels_cover_the_result_once(target, a_shape, b_shape, layout, monkeypatch):
    a, b = random_values(a_shape, "int16"), random_values(b_shape, "int16", 1)
    out = laid_out(random_values(product_shape(a, b), "int16"), layout)
    arrays = [target.put(x).array for x in (a, b, out)]
    whole = target.call(matmill.plan, *arrays, beta=3).scratch_bytes
    monkeypatch.setattr(Problem, "scratch_limit", whole * 9 // 10)
    monkeypatch.setattr(planner, "ALWAYS_ALLOWED_SCRATCH", 0)
    plan = target.call(matmill.plan, *arrays, alpha=2, beta=3)
    assert "panels" in str(plan)
    assert 0 < plan.scratch_bytes < whole
    target.check(a, b, out, alpha=2, beta=3)  # With beta, an element made twice is wrong too.


def test_cublas_never_sums_many_halves_into_float32_on_tensor_cores():
    problem = dense_problem((512, 4096), (4096, 512), "float16")
    out = dataclasses.replace(problem.out, dtype=np.dtype("float32"))
    problem = dataclasses.replace(problem, out=out, dtype=out.dtype)
    for allows_tf32, operand in ((False, "float32"), (True, "float16")):
        asked = dataclasses.replace(problem, allows_tf32=allows_tf32)
        choice = choose_for_gpu(asked, H100, matmill.strategies.Cublas())
        assert choice.panels[0].program.gemm.operand_dtype == operand


def test_a_split_of_k_does_not_push_a_product_into_panels():
    choice = choose_for_gpu(dense_problem((1024, 4096), (4096, 1024), "float32"), H100, None)
    assert (choice.strategy.name, len(choice.panels)) == ("wgmma", 1)
