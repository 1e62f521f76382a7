"""The CPU: what the planner knows of it, and the threads that compiled kernels run on."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from matmill.problem import ceil_div

T = TypeVar("T")
R = TypeVar("R")

_THREAD_VARIABLES = [f"{x}_NUM_THREADS" for x in ("OMP", "OPENBLAS", "MKL", "NUMBA")]
_PARTS_PER_THREAD = 8  # So that a thread that starts late, or shares its core, delays little.


@dataclass(frozen=True)
class Cpu:
    threads: int
    name: str = "cpu"


@functools.cache
def this_cpu() -> Cpu:
    """The cores that this process may use, or the fewest that a usual variable allows."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    # OpenMP's may be a list, with a count for each level of nesting.
    asked = (os.environ.get(name, "").partition(",")[0].strip() for name in _THREAD_VARIABLES)
    return Cpu(min([cores, *(int(x) or cores for x in asked if x.isdecimal())]))


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(1, this_cpu().threads - 1), thread_name_prefix="matmill")


if hasattr(os, "register_at_fork"):  # Threads do not survive a fork.
    os.register_at_fork(after_in_child=_pool.cache_clear)


def share_out(work: Callable[[int, int], None], count: int, threads: int) -> None:
    """Calls `work(start, stop)` on ranges that cover `range(count)`, here and on other threads."""
    if min(threads, count) == 1:
        work(0, count)
        return
    step = ceil_div(count, threads * _PARTS_PER_THREAD)
    starts = list(reversed(range(0, count, step)))

    def take_parts() -> None:
        while True:
            try:
                start = starts.pop()
            except IndexError:
                return
            work(start, min(start + step, count))

    helpers: list[Future[None]] = []
    try:
        with contextlib.suppress(RuntimeError):  # Python is exiting, and starts no more work.
            for _ in range(min(threads, count) - 1):
                helpers.append(_pool().submit(take_parts))
        take_parts()
    finally:  # Even after Ctrl-C, nothing may still be writing when this returns.
        starts.clear()
        for helper in helpers:
            if not helper.cancel():
                helper.result()


def in_parallel(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`map`, on as many threads as help. The function should release the interpreter's lock."""
    results: dict[int, R] = {}

    def work(start: int, stop: int) -> None:
        results.update((index, function(items[index])) for index in range(start, stop))

    if items:
        share_out(work, len(items), this_cpu().threads)
    return [results[index] for index in range(len(items))]
