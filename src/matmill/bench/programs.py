"""Whole programs whose shapes change. Each contender runs one in a new process of its own."""

from __future__ import annotations

import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias

import matmill
from matmill.bench.libraries import LIBRARIES, Holder
from matmill.bench.machine import Machine
from matmill.bench.results import Result
from matmill.bench.workloads import Workload

Products: TypeAlias = Callable[[Holder, Workload], Iterator[tuple[Any, Any]]]

_CHECKED_EVERY = 37
_CHECKED_SIDE = 16


@dataclass(frozen=True, kw_only=True)
class WholeProgram(Workload):
    """Its time is the sum of its calls from an empty kernel cache, or else their median."""

    products: Products
    peer: str = "torch"
    starts_empty: bool = False


class _Pass(NamedTuple):
    seconds: list[float]
    compiling: int  # Calls that added to the kernel cache.
    fault: str | None


def run_program(result: Result, program: WholeProgram, machine: Machine) -> None:
    with tempfile.TemporaryDirectory(prefix="matmill-") as cache:
        for _ in range(1 if program.starts_empty else 2):
            ours = _in_new_process(program, machine, cache, is_ours=True)
        theirs = _in_new_process(program, machine, cache, is_ours=False)
    figure = sum if program.starts_empty else statistics.median
    result.seconds, result.peer_seconds[program.peer] = figure(ours.seconds), figure(theirs.seconds)
    result.compiling = ours.compiling / len(ours.seconds)
    result.check, result.note = "wrong" if ours.fault else "ok", ours.fault or ""
    if ours.compiling and not ours.fault:
        result.note = f"{ours.compiling} of {len(ours.seconds):,} calls compiled a kernel"


def _in_new_process(program: WholeProgram, machine: Machine, cache: str, is_ours: bool) -> _Pass:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_run, program, machine.gpu, cache, is_ours).result()


def _run(program: WholeProgram, gpu: int | None, cache: str, is_ours: bool) -> _Pass:
    os.environ["MATMILL_CACHE_DIR"] = os.environ["CUPY_CACHE_DIR"] = cache
    os.environ["CUDA_CACHE_DISABLE"] = "1"  # NVRTC keeps what it compiles in the driver's cache.
    library = LIBRARIES[program.peer](gpu)
    assert isinstance(library, Holder)
    library.seed(0)
    multiply = matmill.matmul if is_ours else library.module.matmul
    seconds, compiling, samples = list[float](), 0, []
    for a, b in program.products(library, program):
        library.wait(None)
        cached, start = len(os.listdir(cache)), perf_counter()
        c = multiply(a, b)
        library.wait(c)
        seconds.append(perf_counter() - start)
        compiling += len(os.listdir(cache)) > cached
        if is_ours and len(seconds) % _CHECKED_EVERY == 1:
            samples.append((a, b, c))
    return _Pass(seconds, compiling, next(filter(None, (fault_in(*x) for x in samples)), None))


def fault_in(a: Any, b: Any, c: Any) -> str | None:
    """By the last corner of each matrix."""
    last = slice(-_CHECKED_SIDE, None)
    is_right = matmill.verify(a[..., last, :], b[..., last], c[..., last, last])
    return None if is_right else f"the product of {tuple(a.shape)} and {tuple(b.shape)} is wrong"
