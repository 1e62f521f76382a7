"""The least time that any strategy could take, at the rates that the planner assumes."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

from matmill.cpu.rates import memory_seconds, multiply_seconds
from matmill.dtypes import FLOAT32, accumulator, is_integer
from matmill.kernels.costs import multiplies_per_clock
from matmill.kernels.spec import sizes_of, spec_of
from matmill.kernels.tensor_core.schemes import schemes_for
from matmill.problem import Problem
from matmill.runtime.cpu import Cpu
from matmill.runtime.program import Gpu
from matmill.strategy import UnsuitableError


class Floors(NamedTuple):
    """In seconds."""

    memory: float
    arithmetic: float


def floors(problem: Problem, facts: Gpu | Cpu, *, full_range: bool) -> Floors:
    """Integers that use their `full_range` need more products on tensor cores than small ones."""
    if isinstance(facts, Gpu):
        rate = _peak_rate(problem, facts, full_range)
        return Floors(problem.stored_bytes / facts.bandwidth, problem.multiplications / rate)
    each = multiply_seconds(FLOAT32 if is_integer(problem.dtype) else accumulator(problem.dtype))
    moving = memory_seconds(problem.stored_bytes, facts.threads)
    return Floors(moving, problem.multiplications * each / facts.threads)


def _peak_rate(problem: Problem, gpu: Gpu, full_range: bool) -> float:
    """Multiply-adds a second on the fastest units that keep the type's precision."""
    clocks = gpu.multiprocessors * gpu.clock
    rates = [multiplies_per_clock(problem.dtype, gpu, on_tensor_cores=True) * clocks]
    with contextlib.suppress(UnsuitableError):
        spec = spec_of(problem, gpu)
        for scheme in schemes_for(spec, sizes_of(problem)):
            cost = (
                scheme.packed_bytes
                * scheme.products[full_range]
                * scheme.parts**2
                / scheme.per_packed
            )
            lanes = scheme.lanes(gpu.rates.int8_tensor_lanes, gpu.rates.half_tensor_lanes)
            rates.append(lanes * clocks / cost)
    return max(rates)
