"""The card's memory, as a program allocates it and copies to and from it."""

from __future__ import annotations

import bisect
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import numpy as np

from matmill.checker.launches import Launch
from matmill.checker.products.model import Array
from matmill.checker.programs.process import GARBAGE, Process
from matmill.checker.report import ObstacleError
from matmill.errors import format_bytes
from matmill.problem import round_up
from matmill.runtime.emulator.abi import Flag
from matmill.runtime.emulator.machine import Buffer
from matmill.runtime.emulator.translator.ptx import Line

EVER_WRITTEN = 32  # By a kernel. It is a flag of our own, which the emulator leaves alone.
IN_BYTES = "Sizes are in bytes: give the allocation and the copy the same count times sizeof."

MemoryKind: TypeAlias = Literal["device", "managed", "pinned", "operand", "freed"]

_FIRST_ADDRESS = 1 << 45  # The sanitizer leaves this free on x86-64 and on Arm.
_GAP = 1 << 28
_GARBAGE_RUN = 16  # Bytes. Fewer might be a program's own values.
_LARGEST_TABLE = 1 << 20
_LARGEST_PAGE = 1 << 16


class CallError(Exception):
    """A call of the runtime fails: a finding's kind, its message, and perhaps a repair."""


@dataclass(eq=False)
class Allocation(Buffer):
    """An "operand" is one of ours, which a host function may take for either side's."""

    kind: MemoryKind = "device"
    #: The lines and sizes of the last few copies into it.
    copies: list[tuple[Line | None, int]] = field(default_factory=list)


def note_writes(buffer: Buffer) -> Array:
    """Keeps what a launch has written past the next launch, and returns it."""
    written = np.asarray(buffer.flags & Flag.WRITTEN > 0)
    buffer.flags |= written * np.uint8(EVER_WRITTEN)
    return written


def _is_set(content: Array) -> Array:
    """For each of the host's bytes, whether anything has been stored in it."""
    whole = len(content) // _GARBAGE_RUN * _GARBAGE_RUN
    words = content[:whole].view(np.uint32) != GARBAGE * 0x01010101
    flags = np.full(len(content), Flag.INITIALISED, np.uint8)
    if not words.all():
        flags[:whole] = words.reshape(-1, _GARBAGE_RUN // 4).any(1).repeat(_GARBAGE_RUN)
    return flags


class Memory:
    def __init__(self, process: Process, limit: int) -> None:
        self._process, self.limit, self.used = process, limit, 0
        self.allocations: list[Allocation] = []  # By address. None is used twice.
        #: Spans that are closed to the host until it waits.
        self.busy: dict[Allocation, list[tuple[int, int]]] = {}

    def allocate(self, size: int, kind: MemoryKind, name: str) -> Allocation:
        if self.used + size > self.limit:
            raise ObstacleError(
                f"it allocates {format_bytes(self.used + size)}, and the limit is "
                f"{format_bytes(self.limit)}: use smaller matrices, or raise --memory-limit"
            )
        last = self.allocations[-1] if self.allocations else None
        address = round_up(last.address + last.size, _GAP) + _GAP if last else _FIRST_ADDRESS
        new = Allocation.new(name, address, size)
        new.kind = kind
        if kind != "device":
            new.bytes = self._process.share(address, size)
            new.bytes[:] = GARBAGE * (kind != "operand")
        self.used += size
        self.allocations.append(new)
        return new

    def release(self, x: Allocation, name: str) -> None:
        self.used -= x.size
        if x.kind != "device":
            self._process.protect(x.address, x.size, is_open=False)
        self.busy.pop(x, None)
        x.name, x.kind, x.size = name, "freed", 0
        x.bytes, x.flags = x.bytes[:0].copy(), x.flags[:0].copy()

    def forget(self, x: Allocation) -> None:
        """It no longer counts towards the limit, and its memory goes with its last user."""
        self.used -= x.size
        freed = Allocation(x.name, x.address, x.size, kind="freed")
        self.allocations[self.allocations.index(x)] = freed

    def nearest(self, address: int) -> Allocation | None:
        """None for the host's own memory."""
        index = bisect.bisect(self.allocations, address + _GAP // 2, key=lambda x: x.address) - 1
        found = self.allocations[index] if index >= 0 else None
        return found if found and address < found.address + found.size + _GAP // 2 else None

    def span(
        self, address: int, size: int, role: str, extra: Buffer | None = None
    ) -> tuple[Buffer | None, slice]:
        """Checks that one side of a copy has so many bytes."""
        found = extra or self.nearest(address)
        if isinstance(found, Allocation) and found.kind == "freed":
            raise CallError("freed-memory", f"its {role} is {found.name}")
        start = address - found.address if found else 0
        if found:
            room = max(0, found.size - start) * (start >= 0)
        else:
            room = self._process.measure(address, size)
        if room < size and not (room or found):
            message = f"its {role}, {address:#x}, is no memory of the program's"
            repair = "Pass memory that has been allocated, "
            repair += "and the pointer itself rather than its address."
            raise CallError("bad-copy", message, repair)
        if room < size:
            message = f"it takes {size:,} bytes, and its {role} has only {room:,}"
            raise CallError("bad-copy", message, IN_BYTES)
        return found, slice(start, start + size)

    def fetch(self, address: int, size: int, extra: Buffer | None = None) -> tuple[Array, Array]:
        """Some bytes, and which of them have been set."""
        found, part = self.span(address, size, "source", extra)
        if found:
            self.refresh(found)
            return found.bytes[part], found.flags[part] & np.uint8(Flag.INITIALISED)
        content = np.frombuffer(self._process.read(address, size), np.uint8)
        return content, _is_set(content)

    def put(self, address: int, content: Array, flags: Array, extra: Buffer | None = None) -> None:
        found, part = self.span(address, len(content), "destination", extra)
        if found:
            found.bytes[part] = content
            found.flags[part] = flags * np.uint8(Flag.INITIALISED | Flag.WRITTEN)
        else:
            self._process.write(address, np.ascontiguousarray(content).data)

    def refresh(self, x: Buffer) -> None:
        """The host may have written to it since."""
        if isinstance(x, Allocation) and x.kind in ("managed", "pinned"):
            x.flags |= _is_set(x.bytes)

    def reachable(self, launch: Launch) -> list[Buffer]:
        """All that it has a pointer to, directly or through tables."""
        found = dict.fromkeys(launch.kernel.build.variables.values())
        waiting = [np.frombuffer(x, np.uint8) for x in launch.arguments] + [x.bytes for x in found]
        while waiting and self.allocations:
            content = waiting.pop()[:_LARGEST_TABLE]
            words = content[: len(content) // 8 * 8].view(np.uint64)
            last = self.allocations[-1].address + (1 << 40)
            near = words[(words > _FIRST_ADDRESS - _GAP) & (words < last)]
            for x in map(self.nearest, np.unique(near).tolist()):
                if x and x not in found:
                    found[x] = None
                    self.refresh(x)
                    waiting.append(x.bytes)
        return list(found)

    def close_to_host(self, x: Buffer, changed: Array) -> None:
        """The pages that unfinished work writes all through, or the whole of a small allocation."""
        if isinstance(x, Allocation) and x.kind in ("managed", "pinned") and changed.any():
            first, last = np.flatnonzero(changed)[[0, -1]].tolist()
            start = round_up(first, _LARGEST_PAGE)
            end = x.size if last + 1 == x.size else last + 1 & -_LARGEST_PAGE
            if start < end:
                self.busy.setdefault(x, []).append((x.address + start, end - start))
                self._process.protect(x.address + start, end - start, is_open=False)

    def synchronise(self) -> None:
        for address, size in (span for spans in self.busy.values() for span in spans):
            self._process.protect(address, size, is_open=True)
        self.busy.clear()
