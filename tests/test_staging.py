"""Host arrays on a GPU, and foreign device arrays, with the emulator standing in for the GPU."""

import collections
import contextlib
import ctypes
import functools
import itertools
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import (
    STAGED,
    assert_product,
    laid_out,
    output_of,
    poisoned,
    python_process,
    random_operands,
    random_values,
)

import matmill
from matmill.run import placement, progress, staging
from matmill.run.views import ViewLibrary
from matmill.runtime import cuda
from matmill.runtime.cpu import Cpu
from matmill.runtime.cuda import link
from matmill.runtime.emulator import open_emulator

pytestmark = pytest.mark.emulator


class PretendGpu:
    """Its memory is the host's. Work runs only once it is waited for, so a missing wait shows."""

    name, kept_bytes = "cuda:0", 0
    current = contextlib.nullcontext

    def __init__(self):
        self.gpu, self.free = open_emulator().gpu, 1 << 30
        self.copied, self.overlapped, self.waits, self.allocated, self.pinned = 0, 0, [], [], []
        self.new_stream = itertools.count(100).__next__
        self._queued, self._lock = collections.defaultdict(list), threading.RLock()

    def load(self, launches, gemm=None, likely=()):
        run = open_emulator().load(launches, gemm)
        return lambda call, stream: self._queued[stream].append(functools.partial(run, call, 0))

    def free_bytes(self):
        return self.free

    def allocate(self, size, stream):
        self.allocated.append(poisoned((size,), np.uint8))
        return types.SimpleNamespace(pointer=self.allocated[-1].ctypes.data)

    def pin(self, size):
        self.pinned.append(memory := poisoned((size,), np.uint8))
        return memory.ctypes.data

    def transfer(self, target, source, size, stream):
        with self._lock:
            self.copied += size
            self.overlapped += size * bool(self._queued[0])
        ctypes.memmove(target, source, size)

    def synchronize(self, stream):
        with self._lock:
            while self._queued[stream]:
                self._queued[stream].pop(0)()

    def order(self, earlier, later):
        self.waits.append((later, earlier))

    def keep(self, arrays, stream):
        self.kept = arrays


@pytest.fixture
def gpu(monkeypatch, fresh_plans):
    pretend = PretendGpu()
    monkeypatch.setattr(cuda, "_opened", {0: pretend})
    monkeypatch.setattr(placement, "current_gpu", lambda: 0)
    monkeypatch.setattr(ViewLibrary, "gpu", lambda library, array: 0)
    # So that small arrays go in many pieces, on several threads.
    monkeypatch.setattr(link, "_BUFFER_BYTES", 700)
    monkeypatch.setattr(link, "_THREAD_SECONDS", 1e-9)
    monkeypatch.setattr(link, "this_cpu", lambda: Cpu(4))
    return pretend


@pytest.mark.parametrize("layout", ["rows", "columns", "reversed", "misaligned", "batch-last"])
def test_any_layout_goes_there_and_back(gpu, layout):
    shapes = (2, 9, 20), (2, 20, 11), (2, 9, 11)
    a, b, out = (laid_out(random_values(shape, "int32"), layout) for shape in shapes)
    STAGED.check(a, b, out, beta=2)
    assert gpu.copied == a.nbytes + b.nbytes + 2 * out.nbytes


def test_a_broadcast_operand_is_sent_once_and_out_is_not_sent(gpu):
    a, b = random_operands(9, 20, 11, "int32")
    result = STAGED.check(np.broadcast_to(a, (5, 9, 20)), b)
    assert gpu.copied == a.nbytes + b.nbytes + result.nbytes


@pytest.mark.parametrize("shapes", [((7,), (7,)), ((3, 0), (0, 4)), ((0, 3), (3, 4))], ids=str)
def test_scalar_and_empty_products(gpu, shapes):
    STAGED.check(*(random_values(shape, "int32") for shape in shapes), fresh=True)


@pytest.mark.parametrize("options", [{}, {"alpha": 3, "beta": -2}], ids=["plain", "scaled"])
def test_panels_keep_to_the_budget_and_travel_while_kernels_run(gpu, options):
    a, b = random_operands(131, 150, 123, "int32")
    out = laid_out(random_values((131, 123), "int32"), "padded")
    result = STAGED.multiply(a, b, out, memory_limit="64KiB", **options)
    assert_product(result, a, b, out, **options)
    assert [memory.size <= 64 << 10 for memory in gpu.allocated] == [True]
    assert gpu.overlapped > 0.9 * (gpu.copied - out.nbytes)  # A sum leaves between kernels.


def test_a_long_product_is_sliced_for_overlap_with_nothing_sent_twice(gpu, monkeypatch):
    monkeypatch.setattr(staging, "_WORTH_OVERLAPPING", 0)
    a, b = random_values((7, 9, 20), "int32"), random_values((20, 11), "int32")
    out = STAGED.check(a, b, random_values((7, 9, 11), "int32"), beta=2)
    assert gpu.copied == a.nbytes + b.nbytes + 2 * out.nbytes
    assert gpu.overlapped > gpu.copied / 2


def test_work_larger_than_the_free_memory_goes_in_panels(gpu, monkeypatch):
    monkeypatch.setattr(staging, "_LEAST_FREE_BYTES", 0)
    gpu.free = 100_000
    STAGED.check(*random_operands(131, 150, 123, "int32"))
    assert gpu.allocated[0].size < gpu.free


def test_threads_share_a_bounded_set_of_pinned_buffers(gpu, monkeypatch):
    monkeypatch.setattr(link, "_LANES", 3)

    def check(seed):
        STAGED.check(*random_operands(9, 20, 11, "int32", seed))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check, range(24)))
    assert 1 <= len(gpu.pinned) <= 3


def test_ctrl_c_leaves_nothing_running(gpu):
    def interrupt(doing, done, total):
        if done == 2:
            raise KeyboardInterrupt

    a, b = random_operands(131, 150, 123, "int32")
    with progress.reporting_to(interrupt), pytest.raises(KeyboardInterrupt):
        matmill.matmul(a, b, device="cuda", memory_limit="64KiB")
    assert not any(gpu._queued.values())


@pytest.fixture
def worthwhile(monkeypatch):
    """Operands, for which the GPU saves a second."""
    monkeypatch.setattr(placement, "_ROUND_TRIP_SECONDS", -1.0)
    return random_operands(9, 20, 11, "int32")


def test_a_small_product_stays_on_the_cpu(gpu):
    assert matmill.plan(*random_operands(9, 20, 11, "int32")).device == "cpu"


def test_runs_count_toward_starting_cuda_and_plans_do_not(gpu, worthwhile, monkeypatch):
    monkeypatch.setattr(placement, "is_started", lambda: False)
    monkeypatch.setattr(placement, "_seconds_forgone", 0.0)
    monkeypatch.setattr(placement, "_START_SECONDS", 2.5)
    assert {matmill.plan(*worthwhile).device for _ in range(5)} == {"cpu"}
    used = []
    for _ in range(3):
        assert_product(matmill.matmul(*worthwhile), *worthwhile)
        used.append(gpu.copied > 0)
    assert used == [False, False, True]
    assert matmill.plan(*worthwhile).device == "cuda:0"


def test_tiny_jobs_never_start_cuda():
    script = """
        import sys, numpy, matmill
        from matmill.run import placement
        placement._START_SECONDS = 1e-9
        for n in (4, 16, 32):
            matmill.matmul(numpy.ones((n, n), "int32"), numpy.ones((n, n), "int32"))
        print("cuda.bindings" in sys.modules)
    """
    assert output_of(python_process(script)) == "False"


def test_a_full_gpu_falls_back_to_the_cpu_unless_it_was_asked_for(gpu, worthwhile):
    assert matmill.plan(*worthwhile).device == "cuda:0"
    gpu.free = 100
    assert_product(matmill.matmul(*worthwhile), *worthwhile)
    with pytest.raises(MemoryError, match="cuda:0 has only 100 bytes free"):
        matmill.matmul(*worthwhile, device="cuda")


def on_the_gpu(array, **fields):
    interface = {**array.__array_interface__, **fields}
    return types.SimpleNamespace(__cuda_array_interface__=interface, array=array)


def test_the_cuda_array_interface_is_read_in_place_after_its_stream(gpu):
    a, b = (laid_out(x, "reversed") for x in random_operands(9, 20, 11, "int32"))
    out = poisoned((9, 11), "int32")
    matmill.matmul(on_the_gpu(a, stream=77), on_the_gpu(b), on_the_gpu(out), stream=55)
    gpu.synchronize(55)
    assert_product(out, a, b)
    assert (gpu.copied, gpu.waits, len(gpu.kept)) == (0, [(55, 77)], 3)


def test_a_mask_or_a_read_only_flag_in_the_interface_is_respected(gpu):
    x = np.eye(2)
    with pytest.raises(TypeError, match="mask"):
        matmill.matmul(on_the_gpu(x, mask=on_the_gpu(x)), on_the_gpu(x), on_the_gpu(x))
    with pytest.raises(ValueError, match="read-only"):
        matmill.matmul(on_the_gpu(x), on_the_gpu(x), on_the_gpu(x, data=(x.ctypes.data, True)))


@pytest.mark.parametrize("out_dtype", ["float32", "int32"])
@pytest.mark.parametrize("is_started", [False, True])
@pytest.mark.usefixtures("worthwhile")
def test_floats_are_placed_by_their_size_alone(gpu, is_started, out_dtype, monkeypatch):
    monkeypatch.setattr(placement, "is_started", lambda: is_started)
    monkeypatch.setattr(placement, "_LEAST_FLOAT_MULTIPLICATIONS", 9 * 20 * 11)
    for m, device in ((8, "cpu"), (9, "cuda:0")):
        a, b = random_operands(m, 20, 11, "int32" if out_dtype == "float32" else "float32")
        arrays = a, b, np.empty((m, 11), out_dtype)
        for _ in range(12):
            before = gpu.copied
            matmill.matmul(*arrays, casting="unsafe")
            assert (gpu.copied > before) == (device != "cpu")
            assert matmill.plan(*arrays, casting="unsafe").device == device


@pytest.mark.parametrize("options", [{"device": "cuda"}, {}, {"overflow": "raise"}], ids=str)
def test_host_arrays_follow_the_current_gpu(gpu, worthwhile, options, monkeypatch):
    second = cuda._opened[1] = PretendGpu()
    second.name = "cuda:1"
    for index, current, other in ((0, gpu, second), (1, second, gpu), (0, gpu, second)):
        monkeypatch.setattr(placement, "current_gpu", lambda index=index: index)
        current.copied = other.copied = 0
        a, b = (x % 100 for x in worthwhile)
        assert_product(matmill.matmul(a, b, **options), a, b)
        assert (current.copied > 0, other.copied) == (True, 0)
        assert matmill.plan(a, b, **options).device == f"cuda:{index}"
