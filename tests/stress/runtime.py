"""Threads on their own streams, memory over many calls, and allocations that fail."""

import contextlib
import gc
import itertools
import random
import resource
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
from support import STAGED, assert_product, random_values, to_numpy

import matmill
from matmill.planner import pick
from matmill.run.jobs import job_for
from matmill.runtime.cuda import open_gpu
from matmill.strategies import General, Mma, Streams, Wgmma
from stress import say
from stress.functions import Each, Matmul
from stress.products import Product, Trial

THREADS = 8
_SHAPES = 20_000  # Half of them must be more than any cache keeps.


def _dense(sizes, dtype, out=None, function=Matmul, **options):
    *batch, m, k, n = sizes
    operand, out = f"{dtype} rows", out and f"{dtype} {out}"
    return Product((*batch, m, k), (*batch, k, n), operand, operand, out, options, function)


# Between them, they use every kind of scratch and temporary.
_WITH_SCRATCH = [
    _dense((16, 2**14, 16), "int32"),
    _dense((16, 2**14, 16), "float32", "rows", alpha=2, beta=-1),
    _dense((160, 160, 160), "int64"),
    _dense((160, 160, 160), "float32"),
    _dense((33, 70, 35), "int32", "misaligned", beta=3),
    _dense((33, 70, 35), "int64", modulus=2**61 - 1),
    _dense((33, 70, 35), "int32", "rows", overflow="raise", beta=1),
    _dense((33, 70, 35), "int32", overflow="raise"),
    _dense((33, 70, 35), "int32", function=Each),
]


def _own_stream(target):
    if target.library == "cupy":
        import cupy

        return cupy.cuda.Stream(non_blocking=True)
    if target.library == "torch-cuda":
        import torch

        return torch.cuda.stream(torch.cuda.Stream())
    return contextlib.nullcontext()


def check_threads(place, rounds):
    """Every thread makes the same calls on values of its own, while plans come and go."""
    # PyTorch has no misaligned arrays.
    work = [
        (place, x) for x in _WITH_SCRATCH if "torch" not in place.library or "mis" not in str(x)
    ]
    if place.device != "cpu":
        work += [(place.using(Streams(3, Mma())), _dense((5, 40, 150, 40), "int32"))]
    together = threading.Barrier(THREADS)

    def thread(index):
        try:
            with _own_stream(place):
                for turn in range(rounds):
                    trials = [Trial(*pair, f"{index} {turn}") for pair in work]
                    if together.wait() == 0 and turn % 2:
                        job_for.cache_clear()
                    for trial in trials:
                        trial.run()
                    for trial, (_, product) in zip(trials, work, strict=True):
                        with _naming(f"thread {index}, round {turn}: {product}"):
                            trial.check()
        except threading.BrokenBarrierError:
            pass  # Another thread has the error.
        except BaseException:
            together.abort()
            raise

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(thread, range(THREADS)))
    say(f"threads: {THREADS * rounds * len(work):,} calls on {place} were right")


@contextlib.contextmanager
def _naming(what):
    try:
        yield
    except Exception as error:
        error.add_note(what)
        raise


def _usage(place):
    """Each measure, and by how much it may grow. The card's own count has other processes in it."""
    # These caches are bounded, but shapes share their entries, so they are not yet full.
    filling = [job_for, pick]
    if place.device == "cuda":
        launcher, cublas = open_gpu(0)._launcher, open_gpu(0)._cublas
        filling += [launcher._encoded, launcher._prepared, cublas._prepared]
    for cache in filling:
        assert cache.cache_info().maxsize < _SHAPES // 2
        cache.cache_clear()
    gc.collect()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    usage = {
        "host KiB": (peak >> 10 * (sys.platform == "darwin"), 16 << 10),
        "Python blocks": (sys.getallocatedblocks(), 2000),
    }
    if place.device == "cuda":
        import cupy
        from cuda.bindings import driver

        from matmill.runtime.cuda.status import check

        cupy.cuda.Device().synchronize()
        pool = open_gpu(0)._pool
        used = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_USED_MEM_CURRENT
        usage["Our pool KiB"] = int(check(driver.cuMemPoolGetAttribute(pool, used), "")) >> 10, 0
        usage["CuPy's pool KiB"] = cupy.get_default_memory_pool().total_bytes() >> 10, 16 << 10
    return usage


def check_flat_memory(place, repeats):
    """No more is in use after all the calls than after half of them."""
    # Settings are pinned and rows aligned, so that the kernels are all loaded early.
    ways = [("int32", None), ("float32", None)]
    if place.device != "cpu":
        ways = [("int32", General(32, 1)), ("float32", General(96, 2)), ("int16", Mma(64, 1))]
    if place.device == "cuda":
        ways += [("float32", "cublas")]
        ways += [("float16", Wgmma((64, 64), (1, 1), 1))] * (open_gpu(0).gpu.capability == (9, 0))
    whole = {dtype: random_values((64, 64), dtype, bits=5) for dtype, _ in ways}
    placed = {dtype: place.put(values).array for dtype, values in whole.items()}
    rng, stream, usages, calls = random.Random(0), _own_stream(place), [], 0
    for step in range(_SHAPES):
        dtype, strategy = ways[step % len(ways)]
        # cuBLAS remembers thousands of shapes, so it meets all of its own in the first half.
        rng.seed(step % (_SHAPES // 2) if strategy == "cublas" else step)
        m, k, n = (rng.randint(33, 64) for _ in "mkn")
        target, arrays, options, count = place.using(strategy), placed, {}, repeats
        if step % 200 == 0:  # These two wait for the GPU.
            options, count = {"overflow": "raise"}, 1
        elif step % 200 == 100 and place.device == "cuda":
            target, arrays, count = STAGED.using(strategy), whole, 1
        elif step % 7 == 1 and place.device == "cuda":
            options = {"stream": stream}
        calls += count
        for _ in range(count):
            x = arrays[dtype]
            result = target.call(matmill.matmul, x[:m, :k], x[:k, :n], **options)
        if step % 97 == 0 and "stream" not in options:
            assert_product(to_numpy(result), whole[dtype][:m, :k], whole[dtype][:k, :n])
        if step + 1 in (_SHAPES // 2, _SHAPES):
            assert job_for.cache_info().currsize < _SHAPES // 2, "plans are kept without end"
            usages.append(_usage(place))
    half, end = usages
    changes = ", ".join(f"{key} {half[key][0]:,} -> {end[key][0]:,}" for key in end)
    say(f"memory: over the last half of {calls:,} calls on {place}, {changes}")
    grown = [key for key, (now, slack) in end.items() if now > half[key][0] + slack]
    assert not grown, f"{' and '.join(grown)} grew"


@contextlib.contextmanager
def _failing(target, steps):
    """Refuses the allocations whose numbers are in `steps`. Yields a list of those it refused."""
    counter, refused = itertools.count(), []

    def limited(allocate):
        def maybe(*arguments, **options):
            if (step := next(counter)) in steps:
                refused.append(step)
                raise MemoryError
            return allocate(*arguments, **options)

        return maybe

    if target.library == "cupy":
        import cupy

        patch = cupy.cuda.using_allocator(limited(cupy.get_default_memory_pool().malloc))
    elif target.device == "cuda":
        patch = mock.patch.object(open_gpu(0), "allocate", limited(open_gpu(0).allocate))
    else:
        patch = mock.patch.object(np, "empty", limited(np.empty))
    with patch:
        yield refused


def check_failing_allocations(place):
    """One fails, or all from one on: the right result or a MemoryError, and the next call works."""
    outcomes = {"recovered": 0, "raised": 0}
    for product, lasting in itertools.product(_WITH_SCRATCH, (1, 10**9)):
        Trial(place, product, 1).run().check()
        for step in itertools.count():
            with _naming(f"from allocation {step}, {lasting} failed: {product}"):
                trial, raised = Trial(place, product, 1), False
                with _failing(place, range(step, step + lasting)) as refused:
                    try:
                        trial.run()
                    except MemoryError:
                        raised = True
                trial.check_surroundings() if raised else trial.check()
                Trial(place, product, 2).run().check()
            if not refused:
                break
            outcomes["raised" if raised else "recovered"] += 1
    assert outcomes["raised"], "no allocation was made to fail"
    say(f"allocations: on {place}, {outcomes}")
