"""Host arrays through a real GPU's pinned buffers and memory pool."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import STAGED, assert_product, random_operands, random_values

import matmill
from matmill.run import staging
from matmill.runtime.cuda import open_gpu

pytestmark = pytest.mark.gpu


def assert_exact(result, a, b):
    """By random vectors, since NumPy takes minutes over such integers. It wraps as they do."""
    probes = random_values((b.shape[1], 2), b.dtype, seed=9)
    np.testing.assert_array_equal(result @ probes, a @ (b @ probes))


@pytest.mark.parametrize("limit", [None, "24MiB"])
def test_panels_overlap_and_stay_exact(limit, monkeypatch, fresh_plans):
    monkeypatch.setattr(staging, "_WORTH_OVERLAPPING", 0)
    a, b = random_operands(2304, 2048, 2048, "int32")
    assert matmill.plan(a, b.T, device="cuda", memory_limit=limit)._job.parts > 1
    assert_exact(matmill.matmul(a, b.T, device="cuda", memory_limit=limit), a, b.T)


def test_halves_are_summed_in_float32():
    a, b = random_operands(128, 1 << 14, 128, "float16")
    assert_product(matmill.matmul(a, b, device="cuda", memory_limit="4MiB"), a, b)


def test_many_threads():
    def check(seed):
        a, b = random_operands(1024, 1024, 1024, "int32", seed)
        for _ in range(3):
            assert_exact(matmill.matmul(a, b, device="cuda"), a, b)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check, range(8)))


def test_the_pool_keeps_some_memory_and_no_more():
    from matmill.runtime.cuda.pool import spare

    device = open_gpu(0)
    for size in (2 * device.kept_bytes, 1 << 20):
        device.allocate(size, 0)
        device.synchronize(0)
        assert spare(device._pool) <= device.kept_bytes
    assert 1 << 20 <= spare(device._pool) <= device.free_bytes()


def test_a_failed_allocation_is_a_memory_error():
    with pytest.raises(MemoryError):
        open_gpu(0).allocate(1 << 40, 0)


def test_a_driver_with_no_memory_pools_allocates_plainly(monkeypatch):
    monkeypatch.setitem(vars(open_gpu(0)), "_pool", None)
    STAGED.check(*random_operands(300, 200, 100, "int32"))
