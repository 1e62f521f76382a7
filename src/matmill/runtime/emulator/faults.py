"""What the runtime found, in words."""

from __future__ import annotations

import os
import re
from collections.abc import Callable

from matmill.runtime.emulator.abi import Kind, Space
from matmill.runtime.emulator.machine import Buffer, Dim3, Fault
from matmill.runtime.emulator.translator.layout import Static

_PLAIN = {
    Kind.PARTIAL_WARP: "executes {instruction} without the rest of its warp",
    Kind.LANE_NOT_IN_MASK: "executes {instruction} with a mask that leaves it out",
    Kind.UNSET_MBARRIER: "uses an mbarrier that was never initialised",
    Kind.UNSET_TENSOR_MAP: "copies by a tensor map that was never encoded",
    Kind.DEADLOCK: "waits here for ever",
    Kind.ABSENT_LANE: "shuffles from a lane that takes no part",
    Kind.DIVERGENT_BARRIER: "waits at this barrier, while {other} of its warp waits at {there}",
    Kind.SKIPPED_BARRIER: "waits at a barrier that {other} never reaches",
    Kind.EARLY_EXIT: "waits at a barrier, but {other} has already returned",
    Kind.CONSTANT_WRITTEN: "writes {place}, which is constant",
    Kind.MISALIGNED: "{verb} {size} bytes at {place}, which is misaligned for that",
    Kind.OUT_OF_BOUNDS: "{verb} {place}, out of bounds",
    Kind.MISSING_WAIT: "{verb} {place} before the asynchronous copy on {there} has been waited for",
    Kind.OVERWRITTEN: "{verb} {place}, which {there} overwrites before the wait for this wgmma",
    Kind.RACE: "{verb} {place}, in a race with {other}, which {other_verb} it on {there}",
    Kind.UNINITIALISED: "{verb} {place} before anything has written it",
}


def source_name(symbol: str) -> str:
    """A variable's own name, from one that C++ has mangled with its function's."""
    for found in re.finditer(r"(?=(\d+)([A-Za-z_]\w*?)(?:_\d)?E?$)", symbol):
        if symbol.startswith("_Z") and int(found[1]) == len(found[2]):
            return found[2]
    return symbol


def thread_name(place: tuple[Dim3, Dim3], *, with_block: bool = True) -> str:
    def shown(index: Dim3) -> str:
        used = index[: max(2, 3 * bool(index[2]))]
        return f"({', '.join(map(str, used))})" if any(used[1:]) else str(used[0])

    return f"thread {shown(place[0])}" + f" of block {shown(place[1])}" * with_block


def byte_of(region: Buffer | Static, address: int) -> str:
    if not region.address:
        return f"the address {address:#x}"
    name = source_name(region.name) or f"{Space(region.space).name.lower()} memory"
    return f"byte {address - region.address:,} of {name}"


def describe(fault: Fault, place_of: Callable[[Buffer | Static, int], str] = byte_of) -> str:
    """A sentence without its line. `place_of` names an address in or near a region."""
    other, there = fault.other_thread, fault.other_site.line if fault.other_site else None
    other_line = f"line {there.number}" if there else "another line"
    if there and fault.site.line and there.file != fault.site.line.file:
        other_line = os.path.basename(str(there))
    return f"{thread_name(fault.thread)} " + _PLAIN[fault.kind].format(
        instruction=fault.site.instruction,
        verb=fault.site.verb,
        size=fault.size,
        place=place_of(fault.region, fault.address) if fault.region else "a variable",
        other=other and thread_name(other, with_block=other[1] != fault.thread[1]),
        other_verb=fault.other_site and fault.other_site.verb,
        there=other_line,
    )
