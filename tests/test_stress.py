"""The short end of `make stress`: every kernel family under the race check, and every function."""

import pytest
from stress import cases, kernels
from support import CPU, CUDA, EMULATOR, on

from matmill.kernels.tensor_core import schemes


@on(EMULATOR)
@pytest.mark.parametrize("number", range(len(kernels.PRODUCTS)))
def test_the_sanitizers_products_have_no_races(target, number, monkeypatch, fresh_plans):
    monkeypatch.setattr(schemes, "_SHORTEST_RESIDUE_SIDE", 1)
    kernels.check(target, *kernels.PRODUCTS[number])


@on(CPU, CUDA)
@pytest.mark.parametrize("family", range(40))
def test_seeded_cases(target, family):
    numbers = range(family, 10 * cases.FAMILIES, cases.FAMILIES)
    assert cases.check_family(target, 0, numbers) == 0
