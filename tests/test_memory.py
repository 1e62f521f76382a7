"""When memory runs out: a leaner strategy, or a clear error and a next call that works."""

import tracemalloc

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
    random_operands,
    random_values,
    to_numpy,
)

import matmill
from matmill.arrays.base import out_of_memory
from matmill.arrays.numpy_arrays import NumPyLibrary
from matmill.strategies import General

# The result is too small to fill any card, so K is split, which takes scratch.
LONG_SUM = (16, 2**16, 16, "int32")


@on(CPU, EMULATOR, CUDA, TORCH_CUDA, STAGED)
def test_no_room_for_the_result(target):
    column = np.broadcast_to(np.float32(1), (2**24, 1))
    with pytest.raises(MemoryError, match=r"1\.00 PiB|1024 TiB"):
        target.multiply(column, column.T, fresh=True)
    target.check(*target.operands("int32"), fresh=True)


@pytest.fixture
def no_room_for_scratch(monkeypatch, fresh_plans):
    """On the emulator, where scratch is NumPy's bytes."""
    allocator = NumPyLibrary.allocator

    def limited(library, spec, gpu):
        def refuse():
            raise out_of_memory(spec, "the emulator")

        return refuse if spec.dtype == np.uint8 else allocator(library, spec, gpu)

    monkeypatch.setattr(NumPyLibrary, "allocator", limited)


@pytest.mark.emulator
@pytest.mark.usefixtures("no_room_for_scratch")
def test_no_room_for_scratch_runs_a_leaner_strategy():
    a, b = random_operands(*LONG_SUM)
    assert matmill.plan(a, b, device="emulator").scratch_bytes
    EMULATOR.check(a, b, random_values((16, 16), "int32"), beta=2)


@pytest.mark.emulator
@pytest.mark.usefixtures("no_room_for_scratch")
def test_a_strategy_that_was_asked_for_is_not_replaced():
    a, b = random_operands(*LONG_SUM)
    out = EMULATOR.put(np.ones((16, 16), np.int32))
    with pytest.raises(MemoryError, match="no room for 4 KiB"):
        matmill.matmul(a, b, out.array, device="emulator", strategy=General(tile=96, splits=4))
    out.assert_untouched()


@pytest.mark.gpu
def test_a_full_cupy_pool_runs_a_leaner_strategy(cupy):
    a, b = random_operands(*LONG_SUM)
    x, y, pool = cupy.asarray(a), cupy.asarray(b), cupy.cuda.MemoryPool()
    pool.set_limit(size=2048)
    assert matmill.plan(x, y).scratch_bytes > 2048
    with cupy.cuda.using_allocator(pool.malloc):
        result = matmill.matmul(x, y)
    assert pool.used_bytes() == result.nbytes
    assert_product(to_numpy(result), a, b)


@pytest.mark.gpu
def test_pytorch_allocates_the_result_and_gets_the_scratch_back(torch):
    x, y = (torch.tensor(values, device="cuda") for values in random_operands(*LONG_SUM))
    before = torch.cuda.memory_stats()
    result = matmill.matmul(x, y)
    after = torch.cuda.memory_stats()
    taken = after["requested_bytes.all.allocated"] - before["requested_bytes.all.allocated"]
    freed = after["requested_bytes.all.freed"] - before["requested_bytes.all.freed"]
    assert taken == result.nbytes + matmill.plan(x, y).scratch_bytes
    assert freed >= taken - result.nbytes > 0


@on(CPU, EMULATOR)
@pytest.mark.parametrize("dtype", ["<i4", ">i4"])
def test_a_broadcast_operand_is_never_expanded(target, dtype):
    a = np.broadcast_to(random_values((1, 1, 4096), "int32").astype(dtype), (8, 256, 4096))
    b = random_values((4096, 1), "int32")
    target.call(matmill.matmul, a, b)  # Loads whatever it needs.
    tracemalloc.start()
    try:
        result = target.call(matmill.matmul, a, b)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < a.nbytes / 2
    assert (result == a[0, 0] @ b).all()


def test_many_small_host_matrices_are_not_all_copied_at_once():
    matrices = [np.full((45, 45), float(index % 7)) for index in range(7)] * 1500
    tracemalloc.start()
    try:
        results = matmill.matmul_each(matrices, np.ones(45), device="cpu")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert [result[0] for result in results] == [45.0 * (index % 7) for index in range(10_500)]
    assert peak < 64 << 20
