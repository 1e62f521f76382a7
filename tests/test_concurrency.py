"""Many threads at once, and a fork after a call."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import TARGETS, TORCH_CUDA, assert_product, on, output_of, python_process, to_numpy

import matmill

THREADS = 6

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")


@on(*TARGETS, TORCH_CUDA)
@pytest.mark.usefixtures("fresh_plans")
def test_threads_that_share_a_plan_do_not_share_scratch(target):
    # Each needs another number of limbs. The new threads have no CUDA context yet.
    operands = [target.any_operands(seed=2 * i, bits=6 * i + 2) for i in range(THREADS)]
    placed = [[target.put(x).array for x in pair] for pair in operands]
    start = threading.Barrier(THREADS)

    def work(arrays):
        start.wait()
        return [target.call(matmill.matmul, *arrays) for _ in range(4)]

    with ThreadPoolExecutor(THREADS) as pool:
        for pair, results in zip(operands, pool.map(work, placed), strict=True):
            for result in results:
                assert_product(to_numpy(result), *pair)


FORK = """
    import os, signal, numpy as np, matmill

    def multiply(**options):
        for shape in ((200, 200), (20000, 3, 3)):
            a = np.ones(shape, np.int32)
            for b in (a, a[..., :1]):
                try:
                    assert (matmill.matmul(a, b, **options) == shape[-1]).all()
                except ValueError as error:
                    assert "cannot run this" in str(error)

    {before}
    if not (child := os.fork()):
        signal.alarm(200)
        {in_child}
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    {before}
    print("done")
"""


@needs_fork
def test_a_forked_child_multiplies_on_the_cpu():
    names = [target.strategy for target in TARGETS if target.device == "cpu"]
    calls = f"[multiply(device='cpu', strategy=name) for name in {names}]"
    assert output_of(python_process(FORK.format(before=calls, in_child=calls))) == "done"


@needs_fork
@pytest.mark.gpu
def test_a_forked_child_is_told_that_it_cannot_use_the_gpu():
    in_child = """multiply()
        try:
            multiply(device="cuda")
        except matmill.DeviceError as error:
            print(error, flush=True)"""
    script = FORK.format(before="multiply(device='cuda')", in_child=in_child)
    assert "'spawn'" in output_of(python_process(script))


@needs_fork
@pytest.mark.parametrize("dtype", ["int32", "float32", "bool"])
def test_a_fork_while_another_thread_multiplies(dtype):
    script = f"""
        import os, signal, threading, numpy as np, matmill
        signal.alarm(100)
        a = np.eye(300, dtype="{dtype}")
        stop = threading.Event()

        def work():
            while not stop.is_set():
                matmill.matmul(a, a, device="cpu")

        thread = threading.Thread(target=work)
        thread.start()
        for _ in range(20):
            if not (child := os.fork()):
                signal.alarm(20)
                os._exit(int((matmill.matmul(a, a, device="cpu") != a).any()))
            assert os.waitpid(child, 0)[1] == 0
        stop.set()
        thread.join()
        print("done")
    """
    assert output_of(python_process(script)) == "done"
