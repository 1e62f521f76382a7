"""NumPy arrays in and out, beside a GPU: the copies there and back are part of each time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from timeit import repeat
from typing import Any

import numpy as np

import matmill
from matmill.bench.libraries import Holder, NumPy
from matmill.bench.machine import Machine
from matmill.bench.operands import Operands
from matmill.bench.timing import FAR_BEHIND
from matmill.bench.trial import Call, Trial, our_product, product_trial
from matmill.bench.workloads import Workload
from matmill.dtypes import DType
from matmill.errors import format_seconds
from matmill.runtime.cpu import share_out, this_cpu

_SLOW_SECONDS = 1.0
# After a product this long, BLAS's threads spin, and would slow the threads that feed the GPU.
_THREADED_SECONDS, _SPIN_SECONDS = 2e-4, 0.15
_DRAWN_AT_ONCE = 1 << 20


@contextmanager
def round_trip(row: Workload, machine: Machine) -> Iterator[Trial]:
    operands = Operands(row, _ThreadedNumPy(None))

    def through(peer: Holder) -> Call:
        upload = peer.module.asarray
        return Call(lambda: peer.to_host(upload(operands.a) @ upload(operands.b)))

    trial = product_trial(operands, device=machine.device)
    trial.add_peer(machine, "cupy", through)
    yield trial


@contextmanager
def choice_of_device(row: Workload, machine: Machine) -> Iterator[Trial]:
    """`device=None`, beside each device that it could have chosen."""
    operands = Operands(row, _ThreadedNumPy(None))
    trial = product_trial(operands)
    calls: dict[str, Callable[[], Call]] = {
        name: partial(our_product, operands, device=name) for name in ("cpu", machine.device)
    }
    estimate = matmill.plan(operands.a, operands.b, device="cpu")._job.choice.seconds
    if estimate > _THREADED_SECONDS:
        calls["cpu"] = lambda: our_product(operands, device="cpu")._replace(rest=_SPIN_SECONDS)
    if estimate > _SLOW_SECONDS:
        on_gpu = min(repeat(calls[machine.device]().run, number=1, repeat=2))
        if estimate > FAR_BEHIND * on_gpu:
            del calls["cpu"]
            trial.note = f"the CPU is estimated at {format_seconds(estimate)}, and was not timed"
    trial.rivals = {f"device={name}": call for name, call in calls.items()}
    yield trial


@contextmanager
def memory_limit(row: Workload, machine: Machine) -> Iterator[Trial]:
    """With room for a quarter of the operands and the result."""
    operands = Operands(row, _ThreadedNumPy(None))
    trial = product_trial(operands, device=machine.device, memory_limit=row.bytes_moved // 4)
    whole, sampled = our_product(operands, device=machine.device), trial.fault

    def fault() -> str | None:  # A sample alone could miss a panel.
        is_same = np.array_equal(trial.ours.run(), whole.run())
        return sampled() if is_same else "the result differs from the one without a limit"

    trial.rivals["no limit"], trial.fault = lambda: whole, fault
    yield trial


class _ThreadedNumPy(NumPy):
    """One thread would take longer to draw gigabytes than all the timing does."""

    def integers(self, low: int, high: int, count: int, dtype: DType) -> Any:
        return self._drawn(lambda random, n: random.integers(low, high, n, dtype), count, dtype)

    def normal(self, count: int, dtype: DType) -> Any:
        return self._drawn(lambda random, n: random.standard_normal(n, dtype), count, dtype)

    def _drawn(self, draw: Callable[[Any, int], Any], count: int, dtype: DType) -> Any:
        array = np.empty(count, dtype)
        parts = np.array_split(array, 1 + count // _DRAWN_AT_ONCE)
        generators = self._random.spawn(len(parts))

        def fill(start: int, stop: int) -> None:
            for index in range(start, stop):
                parts[index][:] = draw(generators[index], len(parts[index]))

        share_out(fill, len(parts), this_cpu().threads)
        return array
