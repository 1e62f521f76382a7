"""`plan` says what will run and why, from shapes alone, and runs it when called."""

import numpy as np
import pytest
from support import (
    CPU,
    CUDA,
    EMULATOR,
    STAGED,
    TORCH_CUDA,
    assert_product,
    on,
    product_shape,
    random_values,
    to_numpy,
)

import matmill
from matmill.runtime.emulator.device import Emulator
from matmill.strategy import CpuStrategy

PLACES = (CPU, EMULATOR, CUDA, TORCH_CUDA, STAGED)


def test_it_names_the_strategy_and_device_that_run(target):
    a, b = target.any_operands()
    plan = target.call(matmill.plan, target.put(a).array, target.put(b).array)
    assert plan.device == {"cuda": "cuda:0"}.get(target.device, target.device)
    assert plan.strategy in ([target.strategy] if target.strategy else matmill.strategies.ALL)
    assert f"strategy: {plan.strategy} (" in str(plan)
    assert ("why: asked for" in str(plan)) == bool(target.strategy)
    assert_product(to_numpy(plan()), a, b)


@on(CPU, EMULATOR, CUDA)
def test_it_says_why_each_other_strategy_lost(target):
    plan = target.call(matmill.plan, *(target.put(x).array for x in target.operands("int32")))
    assert "(35×70 int32) @ (70×33 int32) -> int32" in str(plan)
    for strategy in matmill.strategies.AUTOMATIC:
        name = strategy.name
        is_rival = isinstance(strategy, CpuStrategy) == (target is CPU) and name != plan.strategy
        assert (f"not {name}: " in str(plan)) == is_rival


@on(*PLACES)
def test_it_writes_nothing_until_called_and_keeps_its_options(target):
    a, b = target.operands("int32")
    old = random_values(product_shape(a, b), "int32")
    x, y, out = (target.put(z) for z in (a, b, old))
    plan = target.call(matmill.plan, x.array, y.array, out.array, alpha=2, beta=-1)
    out.assert_untouched()
    assert plan() is out.array
    assert_product(out.read(), a, b, old, alpha=2, beta=-1)


@on(*PLACES)
def test_it_runs_on_new_values_and_on_other_arrays(target):
    (a, b), (c, d) = target.operands("int32", bits=2), target.operands("int32", seed=5)
    x, y, z, w = (target.put(values).array for values in (a, b, c, d))
    plan = target.call(matmill.plan, x, y)
    assert_product(to_numpy(plan(z, w)), c, d)
    x[...] = z
    assert_product(to_numpy(plan()), c, b)


@pytest.mark.emulator
def test_planning_compiles_and_allocates_nothing(monkeypatch):
    monkeypatch.delattr(Emulator, "load")
    a = np.broadcast_to(np.float64(1), (2**24, 2))
    plan = matmill.plan(a, a.T, device="emulator", strategy="general")
    assert plan.scratch_bytes == 0
    assert "launches:\n  general: " in str(plan)
