"""The strategies that cards without `wgmma` lean on, asked for by name."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from matmill.bench.machine import Machine
from matmill.bench.operands import Operands
from matmill.bench.trial import Trial, peer_product, product_trial
from matmill.bench.workloads import Workload
from matmill.dtypes import is_integer


@contextmanager
def on_cublas(row: Workload, machine: Machine) -> Iterator[Trial]:
    yield _trial("cublas", row, machine)


@contextmanager
def on_mma(row: Workload, machine: Machine) -> Iterator[Trial]:
    yield _trial("mma", row, machine)


def _trial(strategy: str, row: Workload, machine: Machine) -> Trial:
    operands = Operands(row, machine.holder)
    trial = product_trial(operands, strategy=strategy)
    peer = "cupy" if is_integer(row.dtype) else "torch"
    trial.add_peer(machine, peer, partial(peer_product, operands=operands))
    return trial
