"""Cards that are not here: their rates, their plans, and those plans run on what is here."""

import dataclasses
import itertools
import re

import numpy as np
import pytest
from support import (
    BFLOAT16,
    CUDA,
    EMULATOR,
    H100,
    dense_problem,
    laid_out,
    on,
    random_operands,
    random_values,
)

from matmill import planner
from matmill.options import DEFAULTS
from matmill.run.jobs import kernel_device
from matmill.runtime import cards
from matmill.runtime.program import Gpu
from matmill.runtime.rates import rates_of
from matmill.strategies import Cublas, Mma

SIDES = 1, 17, 256, 1001, 4096
NAMES = cards.NAMES.split(", ")


def choose(card, dtype, side=8192, strategy=None):
    card = cards.named_card(card) if isinstance(card, str) else card
    return planner.choose_for_gpu(dense_problem((side, side), (side, side), dtype), card, strategy)


def is_by_residues(choice):
    return (
        choice.panels[0].program.launches[:1]
        and choice.panels[0].program.launches[0].kernel.name == "scan"
    )


@pytest.mark.parametrize("name", NAMES)
def test_no_plan_is_estimated_slower_than_cublas(name):
    card = cards.named_card(name)
    for dtype, (m, k, n) in itertools.product(
        ("float16", "float32", "float64", "complex64"), itertools.product(SIDES, repeat=3)
    ):
        problem = dense_problem((m, k), (k, n), dtype)
        ours, theirs = (planner.choose_for_gpu(problem, card, x).seconds for x in (None, Cublas()))
        assert ours <= theirs, (dtype, m, k, n)


def test_rates_follow_the_model_and_not_only_its_capability():
    assert choose("h100", "float32").strategy.name == "wgmma"
    assert (
        choose("h20", "float32").seconds
        >= choose("h20", "float32", strategy=Cublas()).seconds * 0.7
    )
    assert "bfloat16" not in str(choose("h20", "float32").panels[0].program.launches)
    assert (
        choose("b200", "float16").strategy.name
        == choose("b300", "float16").strategy.name
        == "cublas"
    )
    assert choose("b300", "int8").seconds > 3 * choose("b200", "int8").seconds
    assert rates_of((8, 9), "NVIDIA GeForce RTX 4090") is cards.named_card("rtx4090").rates
    assert rates_of((9, 0), "NVIDIA H200") is rates_of((9, 0), "NVIDIA GH200 480GB") is H100.rates


def test_an_unknown_card_leans_on_cublas():
    unknown = dataclasses.replace(H100, model="next", capability=(13, 0))
    for dtype in ("float16", "float32", "float64", "complex64", "complex128"):
        assert choose(unknown, dtype).strategy.name == "cublas"


@pytest.mark.parametrize("name", ["t4", "rtx3090", "l4", "rtx4090", "rtx5090"])
def test_cards_with_few_float64_units_take_residues(name):
    assert is_by_residues(choose(name, "float64", 4096))
    assert choose(name, "int8", 4096).strategy.name == "mma"


@pytest.fixture
def plan_for(monkeypatch, fresh_plans):
    """Has a device run what is planned for another card."""

    def use(target, name):
        device = kernel_device(
            0 if target.device == "cuda" else None, DEFAULTS._replace(device=target.device)
        )
        card = cards.named_card(name)
        if card.shared_bytes > device.gpu.shared_bytes or card.capability > device.gpu.capability:
            pytest.skip(f"the {name}'s kernels do not run here")
        facts = dataclasses.replace(card, has_cublas=device.gpu.has_cublas)
        monkeypatch.setattr(Gpu, "architecture", device.gpu.architecture)
        monkeypatch.setattr(device, "gpu", facts)

    return use


@on(EMULATOR, CUDA)
@pytest.mark.parametrize("dtype", ["int8", "int32", "float16"])
def test_the_tensor_cores_of_a_t4(target, dtype, plan_for):
    plan_for(target, "t4")
    a, b = random_operands(150, 333, 140, dtype)
    target.using(Mma(tile=128)).check(laid_out(a, "padded"), b)


@on(CUDA)
@pytest.mark.parametrize("name", ["t4", "a100", "rtx3090"])
@pytest.mark.parametrize("dtype", ["bool", "int32", "int64", "float16", "float32", "float64"])
def test_other_cards_plans(target, name, dtype, plan_for):
    plan_for(target, name)
    target.check(*random_operands(700, 900, 500, dtype))
    target.check(random_values((300, 40, 40), dtype), random_values((40, 33), dtype))


@on(CUDA.using("cublas"))
@pytest.mark.parametrize("dtype", ["float16", BFLOAT16])
@pytest.mark.parametrize("sizes", [(2048, 2047, 2048), (2049, 2051, 2047), (2048, 2048, 2045)])
def test_odd_halves_are_padded_for_cublas(target, dtype, sizes):
    a, b = random_operands(*sizes, dtype)
    program = (
        planner.choose_for_gpu(dense_problem(a.shape, b.shape, dtype), H100, Cublas())
        .panels[0]
        .program
    )
    assert not np.any(np.array(program.gemm.sizes[1:3]) % 8)
    target.check(a, b)
    target.check(a, b, random_values((len(a), b.shape[1]), dtype), alpha=2, beta=-1)


@on(CUDA.using("cublas"))
@pytest.mark.parametrize("dtype", ["float16", "float32", "complex128"])
@pytest.mark.parametrize("rows", [9, 65, 127, 257, 1001])
def test_rows_that_share_a_search_of_cublas(target, dtype, rows):
    """Its kernel is chosen for a few rows more, none of which may be read or written."""
    for k, n in ((512, 256), (4096, 24), (130, 67)):
        a, b = random_operands(rows, k, n, dtype)
        target.check(a, b)
        target.check(a, np.asfortranarray(b), random_values((rows, n), dtype), beta=2)


@pytest.mark.gpu
def test_a_user_can_print_a_row_for_their_card(capsys, torch):
    from matmill.tuning.__main__ import row

    row(cases=2)
    capability, pattern, rates = eval(
        capsys.readouterr().out.splitlines()[0],
        {"replace": dataclasses.replace, "H100": H100.rates},
    )[0]
    assert capability == torch.cuda.get_device_capability()
    assert re.search(pattern, torch.cuda.get_device_name())
    assert rates.host_call > 0
