"""A launch of a user's kernel: whether CUDA would take it, and what it does when it is run."""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from matmill.checker.building.debug_info import Field
from matmill.checker.building.kernels import UserKernel
from matmill.checker.log import Log, finding
from matmill.checker.report import Finding
from matmill.runtime.emulator import CARD, machine
from matmill.runtime.emulator.abi import Flag
from matmill.runtime.emulator.host_calls import KernelStopped
from matmill.runtime.emulator.machine import Buffer, Dim3, Grid, Outcome
from matmill.runtime.emulator.translator.ptx import Line

USUAL_SHARED_BYTES = 48 << 10
TOUCHED = np.uint8(Flag.READ | Flag.WRITTEN)
HANGS = "never leaves this loop"
MOST_THREADS = 1024, 1024, 64
MOST_BLOCKS = 2**31 - 1, 65535, 65535

_QUIET_SECONDS = 2.0


def times(sizes: Sequence[int]) -> str:
    used = max(index + 1 for index, size in enumerate(sizes) if size != 1 or not index)
    return "×".join(map(str, sizes[:used]))


@dataclass(frozen=True)
class Launch:
    kernel: UserKernel
    blocks: Dim3
    threads: Dim3
    shared_bytes: int
    arguments: tuple[bytes, ...]
    line: Line | None = None  # The host's.

    def __str__(self) -> str:
        return f"{self.kernel.name}<<<{times(self.blocks)}, {times(self.threads)}>>>"

    def value(self, x: Field) -> int | float:
        content = self.arguments[x.parameter][x.offset : x.offset + x.size]
        if x.is_pointer or x.dtype is None:
            return int.from_bytes(content, "little")
        value: int | float = np.frombuffer(content, x.dtype)[0].item()
        return value

    def given(self, values: dict[Field, float]) -> Launch:
        """With other values for some of its parameters."""
        return replace(self, arguments=packed(self.arguments, values))

    @property
    def pointers(self) -> dict[Field, int]:
        return {x: int(self.value(x)) for x in self.kernel.signature.fields if x.is_pointer}


def packed(arguments: Iterable[bytes], values: dict[Field, float]) -> tuple[bytes, ...]:
    contents = list(map(bytearray, arguments))
    for x, value in values.items():
        number = np.array(value).astype(np.uint64 if x.is_pointer else x.dtype)
        contents[x.parameter][x.offset : x.offset + x.size] = number.tobytes()
    return tuple(map(bytes, contents))


def refusal(launch: Launch) -> Finding | None:
    """Why a GPU would not start it."""
    threads, bound = math.prod(launch.threads), launch.kernel.most_threads
    static = launch.kernel.translation.static_shared_bytes
    allowed = launch.kernel.most_dynamic_bytes or USUAL_SHARED_BYTES - static
    if 0 in launch.blocks:
        why = "its grid has no blocks", "Round the grid up, as in (n + block - 1) / block."
    elif not 0 < threads <= 1024 or any(map(int.__gt__, launch.threads, MOST_THREADS)):
        why = (
            f"a block has {threads:,} threads, and may have 1 to 1,024, with up to 64 along z",
            "Use a block such as 16×16, and a grid of as many blocks as cover the result.",
        )
    elif any(map(int.__gt__, launch.blocks, MOST_BLOCKS)):
        why = "a grid may have only 65,535 blocks along y and z", "Put the long side along x."
    elif bound and threads > bound:
        why = f"its __launch_bounds__ allow {bound} threads", "Change one or the other."
    elif any(map(int.__mod__, launch.blocks, launch.kernel.executable.cluster)):
        why = "its grid is no whole number of clusters", "Round the grid up to one."
    elif launch.shared_bytes > min(allowed, CARD.shared_bytes - static):
        why = (
            f"it asks for {static + launch.shared_bytes:,} bytes of shared memory",
            "Over 48 KiB needs cudaFuncSetAttribute(kernel, "
            "cudaFuncAttributeMaxDynamicSharedMemorySize, bytes), and no card has over 227 KiB.",
        )
    else:
        return None
    message = f"{launch} never starts: {why[0]}"
    return finding("illegal-launch", launch.line or launch.kernel.line, message, why[1])


def cloned(buffers: Iterable[Buffer]) -> list[Buffer]:
    clones = []
    for x in buffers:
        clones.append(copy.copy(x))
        fresh = Buffer.new(x.name, x.address, x.size)
        fresh.bytes[:], fresh.flags[:] = x.bytes, x.flags
        clones[-1].bytes, clones[-1].flags = fresh.bytes, fresh.flags
    return clones


def holding(buffers: Iterable[Buffer], address: int) -> Buffer | None:
    return next((x for x in buffers if 0 <= address - x.address < max(x.size, 1)), None)


@dataclass
class Run:
    launch: Launch
    buffers: list[Buffer]  # As it left them.
    outcome: Outcome
    seconds: float

    @property
    def is_sampled(self) -> bool:
        return self.outcome.has_ended and self.outcome.clusters_done < self.outcome.clusters

    @property
    def has_faults(self) -> bool:
        hard = any(not x.kind.may_be_harmless for x in self.outcome.faults)
        return hard or not self.outcome.has_ended


@dataclass
class Runner:
    """Runs launches, within limits.

    Attributes:
        patience: The seconds that a launch may take. A longer one is sampled.
        longest_block: The pauses, of half a million turns of loops each, that make a hang.
        gives_up: Whether a long block is stopped once it has a fault.
    """

    log: Log
    patience: float = 20
    longest_block: int = 2500
    gives_up: bool = False

    def run(
        self, launch: Launch, buffers: list[Buffer], poison: int = -1, only_block: int | None = None
    ) -> Run:
        started, pauses, last_done, next_word = time.monotonic(), 0, -1, _QUIET_SECONDS

        def pace(done: int, total: int, index: int, faults: int) -> int:
            nonlocal pauses, last_done, next_word
            pauses, last_done = pauses * (done == last_done) + 1, done
            if pauses > self.longest_block:
                raise KernelStopped(HANGS)
            if self.gives_up and faults and pauses > 2:
                raise KernelStopped("has faults")
            spent = time.monotonic() - started
            if spent > next_word:
                next_word = spent + 0.2
                self.log.send("progress", (str(launch), index, total))
            affordable = max(self.patience - spent, 0) * max(done, 1) / spent
            is_slow = spent > self.patience / 10
            step = math.ceil((total - index) / max(affordable, 1)) if is_slow else 1
            # So that a sample does not keep to one column of the grid.
            return next(x for x in range(step, 2 * total + 2) if math.gcd(x, total) == 1)

        for x in buffers:
            x.flags &= ~TOUCHED
        kernel, shape = launch.kernel.executable, (launch.blocks, launch.threads)
        grid = Grid(kernel, *shape, launch.shared_bytes, launch.arguments, kernel.cluster)
        outcome = machine.run(
            grid, buffers, poison=poison, traces=True, pace=pace, only_cluster=only_block
        )
        return Run(launch, buffers, outcome, time.monotonic() - started)

    def depends_on_garbage(self, run: Run, before: list[Buffer]) -> bool:
        """Whether what it writes changes with the values that were never set."""
        if not any(x.kind.may_be_harmless for x in run.outcome.faults):
            return False
        again = self.run(run.launch, cloned(before), poison=0)
        for first, second in zip(run.buffers, again.buffers, strict=True):
            written = (first.flags & second.flags & Flag.WRITTEN) > 0
            if (first.bytes != second.bytes)[written].any():
                return True
        return again.outcome.printed != run.outcome.printed and not run.is_sampled
