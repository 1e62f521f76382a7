"""One row, ready to run: our call, its rivals, and a check."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import matmill
from matmill.bench.libraries import Peer
from matmill.bench.machine import Machine
from matmill.bench.operands import Operands
from matmill.bench.reference import Reference
from matmill.bench.workloads import Workload


class Call(NamedTuple):
    run: Callable[[], Any]
    wait: Callable[[Any], None] = lambda result: None  # Returns once the result is ready.
    rest: float = 0  # Seconds that it goes on disturbing whatever runs next.
    setting: Callable[[], AbstractContextManager[Any]] = nullcontext  # Entered outside the timing.


@dataclass
class Trial:
    ours: Call
    strategy: Callable[[], str]
    fault: Callable[[], str | None]  # Calls ours again, and says what is wrong, if anything is.
    rivals: dict[str, Callable[[], Call]] = field(default_factory=dict)  # Each may refuse.
    note: str = ""

    def add_peer(self, machine: Machine, name: str, call: Callable[[Any], Call]) -> None:
        """A rival that `call` makes from one of the machine's peers."""
        if name in machine.peers:
            self.rivals[name] = partial(call, machine.peers[name])
        else:
            self.note = f"its peer, {name}, is absent"


@dataclass(frozen=True, kw_only=True)
class Scenario(Workload):
    """A row that is more than one default call on arrays that are already on the device."""

    stage: Callable[[Workload, Machine], AbstractContextManager[Trial]]


def our_product(operands: Operands, **options: Any) -> Call:
    return Call(partial(matmill.matmul, operands.a, operands.b, **options), operands.holder.wait)


def peer_product(peer: Peer, operands: Operands) -> Call:
    a, b = (peer.adopt(stored, operands.holder) for stored in operands.stored)
    return Call(peer.product(a, b, operands.workload), peer.wait)


def product_trial(operands: Operands, **options: Any) -> Trial:
    """`matmul` with these options, and no rivals yet."""
    ours = our_product(operands, **options)

    def fault() -> str | None:
        operands.change()
        return Reference(operands).fault(ours.run())

    return Trial(ours, lambda: matmill.plan(operands.a, operands.b, **options).strategy, fault)
