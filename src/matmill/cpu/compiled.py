"""What the strategies with compiled kernels share."""

from __future__ import annotations

import functools
from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from matmill.arrays.numpy_arrays import address_of
from matmill.cpu import compiler
from matmill.cpu.kernel import NOTHING_PINNED, CpuKernel, RunSizes, layout_of
from matmill.cpu.layouts import Array, problem_of
from matmill.dtypes import DType, is_device_dtype, is_integer
from matmill.problem import Problem
from matmill.runtime.cpu import Cpu, share_out, this_cpu
from matmill.strategy import CpuStrategy, UnsuitableError

_CALL_SECONDS = 8e-6
_THREAD_SECONDS = 6e-5  # Waking one, and waiting for it.
_SMALL_ELEMENTS = 1 << 14  # Operands this small are cast first, and so share one kernel.


def threads_for(seconds: float, cpu: Cpu) -> int:
    """As many as repay waking them, for work that would take one so long."""
    return max(1, min(cpu.threads, int((seconds / _THREAD_SECONDS) ** 0.5)))


@dataclass(frozen=True)
class KernelWork:
    """One run of a kernel, as `items` parts that threads may take in any order."""

    problem: Problem  # As the kernel sees it.
    kernel: CpuKernel
    items: int
    seconds: float  # On one thread.

    def threads(self, cpu: Cpu) -> int:
        return min(threads_for(self.seconds, cpu), self.items)

    @functools.cached_property
    def _threads_here(self) -> int:
        return self.threads(this_cpu())

    @functools.cached_property
    def _layout(self) -> Array:
        return layout_of(self.problem)

    def run(self, a: Array, b: Array, out: Array) -> None:
        entry = compiler.load(self.kernel)
        arrays = (b, a, out, self._layout) if self.problem.swapped else (a, b, out, self._layout)

        def part(start: int, stop: int) -> None:
            first, second, result, layout = map(address_of, arrays)
            entry(first, second, result, layout, start, stop)

        share_out(part, self.items, self._threads_here)


class CompiledStrategy(CpuStrategy):
    """Its estimate leaves out compiling and loading: the job decides when those are repaid."""

    _compile_share: ClassVar[float] = 1  # Of the time that Numba takes for a kernel.

    @abstractmethod
    def _arrange(self, problem: Problem) -> KernelWork:
        """Raises UnsuitableError."""

    @functools.lru_cache(maxsize=1024)  # noqa: B019 (strategies are few, and hold no arrays)
    def _work(self, problem: Problem) -> KernelWork:
        self._check_types(problem)
        return self._arrange(problem)

    def _check_types(self, problem: Problem) -> None:
        dtype = problem.dtype
        for source in (problem.a.dtype, problem.b.dtype):
            if not (is_device_dtype(source) and is_device_dtype(dtype)):
                raise UnsuitableError("it takes no objects or long doubles")
            if not (np.can_cast(source, dtype) or (is_integer(source) and dtype.kind in "iu")):
                raise UnsuitableError(f"it does not round {source} to {dtype}")

    def _estimate(self, problem: Problem, cpu: Cpu) -> float:
        work = self._work(problem)
        threads = work.threads(cpu)
        return _CALL_SECONDS + (threads - 1) * _THREAD_SECONDS + work.seconds / threads

    def _multiply(self, a: Array, b: Array, dtype: DType, modulus: int, out: Array) -> None:
        problem = problem_of(a, b, dtype, out, modulus)
        if not (modulus or a.dtype == b.dtype == dtype) and _is_small(problem):
            a, b = a.astype(dtype), b.astype(dtype)
            problem = problem_of(a, b, dtype, out)
        self._work(problem).run(a, b, out)


def _is_small(problem: Problem) -> bool:
    return problem.count * (problem.m + problem.n) * problem.k <= _SMALL_ELEMENTS


def kernel_for(
    name: str, problem: Problem, pinned: RunSizes[int | None] = NOTHING_PINNED
) -> CpuKernel:
    def unsigned(dtype: DType) -> DType:  # A sign matters only to an integer that is widened.
        is_moot = problem.dtype.kind in "iu" and dtype.itemsize >= problem.dtype.itemsize
        return np.dtype(f"u{dtype.itemsize}") if dtype.kind == "i" and is_moot else dtype

    types = (problem.a.dtype, problem.b.dtype, problem.dtype, problem.out.dtype)
    a, b, dtype, out = map(unsigned, types)
    return CpuKernel(name, a, b, dtype, out, pinned)
