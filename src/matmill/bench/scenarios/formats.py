"""Values that a guard must refuse or scale, and types that need only a few bits."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

import matmill
from matmill.bench.libraries import Peer
from matmill.bench.machine import Machine
from matmill.bench.operands import Operands
from matmill.bench.reference import Reference
from matmill.bench.trial import Call, Trial, our_product, peer_product, product_trial
from matmill.bench.workloads import Workload

_SMALL_MODULUS = 251


@contextmanager
def long_tails(row: Workload, machine: Machine) -> Iterator[Trial]:
    """`exp(8·normal)`."""
    operands, module = Operands(row, machine.holder), machine.holder.module
    for x in operands.stored:
        machine.holder.copy(x, module.exp(8 * x))
    yield _beside_torch(operands, machine)


@contextmanager
def gaussian_kernel(row: Workload, machine: Machine) -> Iterator[Trial]:
    """`exp(-100·d²)` of distances between normal points, which passes through the subnormals."""
    operands, holder = Operands(row, machine.holder), machine.holder
    points = holder.normal(row.a_shape[0], row.dtype)
    holder.copy(operands.a, holder.module.exp(-100 * (points[:, None] - points) ** 2))
    yield _beside_torch(operands, machine)


def _beside_torch(operands: Operands, machine: Machine) -> Trial:
    """Its check leaves the values as they are. They are not normal, so BLAS sets the bound."""
    ours, torch = our_product(operands), machine.peers["torch"]

    def fault() -> str | None:
        reference = Reference(operands)
        theirs = machine.holder.adopt(peer_product(torch, operands).run(), torch)
        return reference.fault(ours.run(), max(4, 1.5 * reference.error(theirs)))

    trial = Trial(ours, lambda: matmill.plan(operands.a, operands.b).strategy, fault)
    trial.add_peer(machine, "torch", partial(peer_product, operands=operands))
    return trial


@contextmanager
def beside_int8(row: Workload, machine: Machine) -> Iterator[Trial]:
    """The rival counts the same zeros and ones as int8, with B in the layout that it prefers."""
    operands = Operands(row, machine.holder)

    def counting(peer: Peer) -> Call:
        a, b = (
            peer.view(peer.adopt(x, machine.holder), np.dtype(np.int8)) for x in operands.stored
        )
        return Call(partial(peer.module._int_mm, a, b.T), peer.wait)

    trial = product_trial(operands, modulus=row.modulus)
    trial.add_peer(machine, "torch", counting)
    yield trial


@contextmanager
def small_modulus(row: Workload, machine: Machine) -> Iterator[Trial]:
    """On operands of their type's whole range. The rival's product wraps."""
    operands = Operands(row, machine.holder)
    operands.workload = replace(row, modulus=_SMALL_MODULUS)
    trial = product_trial(operands, modulus=_SMALL_MODULUS)
    trial.add_peer(machine, "cupy", partial(peer_product, operands=operands))
    yield trial
