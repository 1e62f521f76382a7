"""`modulus=` and `overflow="raise"`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from importlib.util import find_spec

from matmill.bench.machine import Machine
from matmill.bench.operands import Operands
from matmill.bench.trial import Call, Trial, our_product, peer_product, product_trial
from matmill.bench.workloads import Workload
from matmill.runtime.cpu import this_cpu


@contextmanager
def beside_cupy(row: Workload, machine: Machine) -> Iterator[Trial]:
    """No GPU library has a modulus, so the rival is a plain product, which wraps and is wrong."""
    operands = Operands(row, machine.holder)
    trial = product_trial(operands, modulus=row.modulus, **machine.options)
    trial.add_peer(machine, "cupy", partial(peer_product, operands=operands))
    yield trial


@contextmanager
def beside_flint(row: Workload, machine: Machine) -> Iterator[Trial]:
    operands = Operands(row, machine.holder)
    trial = product_trial(operands, modulus=row.modulus, **machine.options)
    if find_spec("flint"):
        trial.rivals["flint"] = partial(_flint_product, operands)
    else:
        trial.note = "its peer, flint, is absent: run pip install python-flint"
    yield trial


def _flint_product(operands: Operands) -> Call:
    flint = import_module("flint")
    flint.ctx.threads = this_cpu().threads
    a, b = (flint.nmod_mat(x.tolist(), operands.workload.modulus) for x in (operands.a, operands.b))
    return Call(lambda: a * b)


@contextmanager
def overflow(row: Workload, machine: Machine) -> Iterator[Trial]:
    operands = Operands(row, machine.holder)
    trial = product_trial(operands, overflow="raise", **machine.options)
    trial.rivals["overflow=wrap"] = partial(our_product, operands, **machine.options)
    yield trial
