"""The planner's rates and choices, against timings that were recorded on an H100."""

import functools
import random
from pathlib import Path

import numpy as np
import pytest
from support import H100, dense_problem

from matmill.planner import choose_for_gpu, kernels_nearby
from matmill.tuning import fit
from matmill.tuning.cases import Case, Timings

TIMINGS = Timings.load(Path(__file__).with_name("timings-h100.jsonl"))
RATES = TIMINGS.gpu.rates
UNFITTED = [name for name in vars(RATES) if name.endswith(("_lanes", "_caution"))]


@pytest.mark.parametrize("strategy", fit.strategies_of(TIMINGS))
def test_estimates_are_near_the_timings(strategy):
    assert np.median(abs(fit.errors(TIMINGS, RATES, strategy))) < np.log(1.2)


@functools.cache
def misfit_of(user, rates):
    return fit.misfit(fit.errors(TIMINGS, rates, user))


@pytest.mark.parametrize("rate", [*UNFITTED, *fit.FITTED])
def test_no_rate_would_fit_better_at_a_quarter_or_at_four_times(rate):
    """One that is ten times wrong would. So would one that nothing depends on, equally well."""
    users = fit.users_of(rate, TIMINGS)

    def misfit(factor):
        return sum(misfit_of(user, fit.scaled(RATES, {rate: factor})) for user in users)

    assert misfit(1) < min(misfit(1 / 4), misfit(4))


def test_choices_are_near_the_fastest():
    regrets = list(fit.regrets(TIMINGS, RATES))
    timed = [x for x in regrets if x]
    assert len(timed) > 0.9 * len(regrets), "record the new choices: see docs/architecture.md"
    assert np.mean(timed) < 1.04
    assert max(timed) < 1.7


def kernels_of(m, k, n, dtype):
    choice = choose_for_gpu(dense_problem((m, k), (k, n), dtype), H100, None)
    return {launch.kernel for panel in choice.panels for launch in panel.program.launches}


def test_small_products_share_a_few_kernels():
    """No kernel could save them more than the host's time, so none repays its compile."""
    draw = random.Random(0)
    shapes = [[round(2 ** draw.uniform(1, 8)) for _ in "mkn"] for _ in range(200)]
    assert len(set().union(*(kernels_of(*shape, "float16") for shape in shapes))) <= 3


def test_products_of_all_sizes_share_their_kernels():
    """Without the handicaps, each would take whichever kernel saves it a microsecond."""
    draw = random.Random(0)
    shapes = [[round(4096 ** draw.random()) for _ in "mkn"] for _ in range(300)]
    assert len(set().union(*(kernels_of(*shape, "float16") for shape in shapes))) <= 63


def test_a_transformer_compiles_few_kernels_as_its_rows_grow():
    """Where cuBLAS and wgmma are both bound by memory, a near tie must not cost a compile."""
    weights = (4096, 6144), (4096, 4096), (4096, 14336), (14336, 4096)
    cases = [Case("bfloat16", 1, m, k, n, "CF") for m in range(1, 257) for k, n in weights]
    programs = (choose_for_gpu(x.problem(), TIMINGS.gpu, None).panels[0].program for x in cases)
    kernels = {x.kernel for program in programs for x in program.launches}
    assert len(kernels) <= 4
    assert kernels <= set(kernels_nearby(cases[0].problem(), TIMINGS.gpu))


@pytest.mark.parametrize(("heads", "width"), [(8192, 32), (65536, 64)])
def test_attention_over_many_heads_does_not_compile_for_each_length(heads, width):
    problems = [Case("bfloat16", heads, 1, length, width).problem() for length in range(41, 200)]
    assert "tiny" not in {choose_for_gpu(x, H100, None).strategy.name for x in problems}


@pytest.mark.parametrize("side", [32, 64])
def test_small_aligned_products_do_not_compile_for_tensor_cores(side):
    assert kernels_of(side, 2 * side, side, "float16") == kernels_of(3, 5, 7, "float16")


def test_a_small_product_that_is_split_shares_its_kernel_with_odd_ones():
    (kernel,) = kernels_of(128, 256, 128, "float16")
    assert (kernel.name, dict(kernel.constants)["TILE_M"]) == ("general", 32)
    assert kernels_of(127, 255, 127, "float16") == {kernel}


def test_the_kernels_nearby_serve_other_numbers_of_rows():
    first = dense_problem((16, 4096), (4096, 4096), "int32")
    nearby = set(kernels_nearby(first, H100))
    assert all(kernels_of(m, 4096, 4096, "int32") <= nearby for m in (32, 256, 4096))


def test_cublas_gets_a_transformer_layer_only_where_it_is_not_behind():
    def choice(m, k, n):
        problem = Case("bfloat16", 1, m, k, n, "CF").problem()
        return choose_for_gpu(problem, H100, None).strategy.name

    assert choice(16, 4096, 1024) == "wgmma"  # Calling cuBLAS would take longer than this does.
    assert choice(192, 4096, 4096) == "wgmma"  # In 14 µs, to its 17.
    assert choice(192, 14336, 4096) == "cublas"  # A tie, at 52 µs.
    assert choice(1536, 4096, 1024) == "wgmma"  # Tiles 96 wide fill the card.
    assert choice(1024, 4096, 14336) == "cublas"  # In 167 µs, to our 205: a wave is part empty.
