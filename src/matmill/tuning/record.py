"""Times candidates on the current GPU. It needs PyTorch, for arrays of random values."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import timeit
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import matmill
from matmill.kernels.tensor_core.schemes import typical
from matmill.runtime.cuda import compiler, current_gpu, open_gpu
from matmill.runtime.cuda.stopwatch import time_on
from matmill.runtime.program import CALL, Gpu
from matmill.strategies import Cublas, General
from matmill.strategy import Program, Strategy, UnsuitableError
from matmill.tuning.cases import Case, Timings

_MOST_POOL_BYTES = 2 << 30  # For each operand. The result and the scratch have twice as much.
_MOST_EACH = 7  # Of one strategy's candidates.
_CLOSE, _FAR = 2, 6  # Over the best estimate: for any candidate, and for a strategy's best.
_BURST_SECONDS = 1e-3
_MOST_CALLS = 12


def contenders(case: Case, gpu: Gpu) -> Iterator[tuple[str, Program]]:
    """The candidates that could win, and the best of any strategy that is not hopeless."""
    ranked = sorted(case.candidates(gpu).items(), key=lambda x: x[1].device_seconds)
    p, best, taken = case.problem(), ranked[0][1].device_seconds, Counter[str]()
    chosen = min(ranked, key=lambda x: x[1].call_seconds)[0]
    for name, candidate in ranked:
        rank = taken[candidate.strategy.name]
        is_near = candidate.device_seconds < best * (_CLOSE if rank else _FAR)
        if name == chosen or (is_near and rank < _MOST_EACH):
            with contextlib.suppress(UnsuitableError):
                program = candidate.bind(p)
                if program.scratch_bytes <= p.scratch_limit:
                    taken[candidate.strategy.name] += 1
                    yield name, program


def record(cases: Sequence[Case], earlier: dict[Case, dict[str, float]]) -> Timings:
    """What `earlier` has is not timed again."""
    import torch

    device = open_gpu(current_gpu())
    timings = Timings(device.gpu, _host_timings(), earlier)
    pool_bytes = min(_MOST_POOL_BYTES, device.free_bytes() >> 24 << 20)
    work = {
        case: [x for x in contenders(case, device.gpu) if x[0] not in timings.device.get(case, ())]
        for case in sorted(cases)
        if case in earlier or 2 * case.problem().stored_bytes <= pool_bytes
    }
    kernels = {x.kernel for programs in work.values() for _, p in programs for x in p.launches}
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        compile_one = functools.partial(compiler.cubin, architecture=device.gpu.architecture)
        for _ in pool.map(compile_one, kernels):  # Into the cache.
            pass
    out, scratch = (torch.empty(2 * pool_bytes, dtype=torch.uint8, device="cuda") for _ in "ab")
    unscaled = bytes(32)

    def seconds(program: Program, values: Any) -> float:
        addresses = [values.data_ptr(), values.data_ptr() + pool_bytes]
        a, b = addresses[::-1] if program.problem.swapped else addresses
        call = CALL.pack(a, b, out.data_ptr(), scratch.data_ptr(), unscaled)
        run = device.load(program.launches, program.gemm)
        calls = max(1, min(_MOST_CALLS, int(_BURST_SECONDS / program.seconds)))

        def burst() -> float:
            # The device is kept busy while the host queues, so only the device's time counts.
            scratch[: pool_bytes // 2].zero_()
            run(call, 0)
            return time_on(device, 0, lambda: [run(call, 0) for _ in range(calls)]) / calls

        return min(burst() for _ in range(3))

    for case, programs in work.items():
        hardest, *easiest = _values(case.dtype, pool_bytes)
        for name, program in programs:
            time = seconds(program, hardest)
            if easiest and program.launches[0].kernel.name in ("pack", "fused"):
                time = typical(seconds(program, easiest[0]), time)
            timings.device.setdefault(case, {})[name] = time
    return timings


@functools.lru_cache(1)
def _values(name: str, pool_bytes: int) -> list[Any]:
    """For both operands. Integers come over their whole range, and then small."""
    import torch

    dtype = getattr(torch, name)
    count = 2 * pool_bytes // dtype.itemsize
    if dtype.is_floating_point or dtype.is_complex:
        return [torch.randn(count, dtype=dtype, device="cuda")]
    draw = functools.partial(torch.randint, size=(count,), dtype=dtype, device="cuda")
    if dtype == torch.bool:
        return [draw(0, 2)]
    bits = torch.randint(256, (2 * pool_bytes,), dtype=torch.uint8, device="cuda")
    return [bits.view(dtype), draw(-100 * dtype.is_signed, 100)]


def _host_timings() -> list[tuple[int, bool, float]]:
    """Of whole calls on products that take the device next to no time."""
    import torch

    a = torch.ones(32, 32, device="cuda")

    def seconds(strategy: Strategy | None) -> float:
        call = functools.partial(matmill.matmul, a, a, strategy=strategy)
        return min(timeit.repeat(call, torch.cuda.synchronize, number=200, repeat=20)) / 200

    one = seconds(None)
    naming = seconds(General(splits=1)) - one  # The planner's own choice does not pay this.
    two, cublas = seconds(General(tile=96, splits=2)), seconds(Cublas())
    return [(1, False, one), (2, False, two - naming), (0, True, cublas - naming)]
