"""The emulator's faults as findings: one for each cause, with its likely repair."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterator

from matmill.checker.building.source import source_of
from matmill.checker.launches import HANGS, Launch, Run, Runner
from matmill.checker.log import finding, note
from matmill.checker.report import Finding
from matmill.runtime.emulator import faults
from matmill.runtime.emulator.abi import WINDOW_SHIFT, Kind, Space
from matmill.runtime.emulator.machine import Buffer, Fault
from matmill.runtime.emulator.translator.layout import Static
from matmill.runtime.emulator.translator.ptx import Line

STRAY = "out-of-bounds", "misaligned", "null-pointer", "host-pointer", "freed-memory"

_NEAR = 1 << 27  # An address further than this from any allocation was not worked out from one.
_EVERY_THREAD = "Every thread of a block must reach the same __syncthreads()."
_KEEP_THEM = "Let threads past the edge stay: guard their loads and stores, and not the barrier."
_WHOLE_WARP = "Keep the whole warp in the shuffle, with zeros where it has no work."
_ALIGN = "Keep rows to a multiple of that, or access single elements at such sizes."
_GUARD = "Check the index, and guard it where a block overhangs the edge."
_WAIT = "Wait for the copy, and then synchronise, before any thread uses its bytes."
_ADVICE = {
    Kind.DIVERGENT_BARRIER: ("divergent-barrier", f"{_EVERY_THREAD} Move it out of the branch."),
    Kind.SKIPPED_BARRIER: ("divergent-barrier", f"{_EVERY_THREAD} {_KEEP_THEM}"),
    Kind.EARLY_EXIT: ("divergent-barrier", _KEEP_THEM),
    Kind.PARTIAL_WARP: ("divergent-barrier", "All 32 lanes of a warp must execute it together."),
    Kind.LANE_NOT_IN_MASK: ("divergent-barrier", "The mask must name each lane that executes it."),
    Kind.ABSENT_LANE: ("divergent-barrier", _WHOLE_WARP),
    Kind.UNSET_MBARRIER: ("uninitialised", "Initialise it in one thread, and then synchronise."),
    Kind.UNSET_TENSOR_MAP: ("uninitialised", "Make it with cuTensorMapEncodeTiled."),
    Kind.DEADLOCK: ("deadlock", "The threads or bytes that it waits for never all come."),
    Kind.MISALIGNED: ("misaligned", _ALIGN),
    Kind.OUT_OF_BOUNDS: ("out-of-bounds", _GUARD),
    Kind.CONSTANT_WRITTEN: ("out-of-bounds", "Only the host can write constant memory."),
    Kind.MISSING_WAIT: ("missing-wait", _WAIT),
    Kind.OVERWRITTEN: ("missing-wait", "Wait for the wgmma before its tiles are released."),
    Kind.RACE: ("race", "Give each element one writer, or use an atomic."),
    Kind.UNINITIALISED: ("uninitialised", "Set it first: sums must start from zero."),
}


def _parameter_into(run: Run, region: Buffer | Static) -> tuple[str, int, int] | None:
    """The name of the parameter that points into a buffer, its address, and its elements' size."""
    inside = (
        (x.name, address, x.dtype.itemsize)
        for x, address in run.launch.pointers.items()
        if x.dtype is not None and 0 <= address - region.address <= region.size
    )
    return next(inside, None)


def _place(run: Run, region: Buffer | Static, address: int) -> str:
    if found := _parameter_into(run, region):
        return f"{found[0]}[{(address - found[1]) // found[2]}]"
    if steps := _steps(run, region):
        offset, indices = address - region.address, ""
        for step in steps:
            index, offset = divmod(offset, step)
            indices += f"[{index}]"
        return faults.source_name(region.name) + indices
    return faults.byte_of(region, address)


def _steps(run: Run, region: Buffer | Static) -> list[int] | None:
    return run.launch.kernel.debug_info.arrays.get((faults.source_name(region.name), region.size))


def _barrier_repair(run: Run, fault: Fault) -> tuple[Line | None, str]:
    """For a race in shared memory: the line that the barrier should follow, and why."""
    assert fault.other_site
    first, second = sorted([fault.site, fault.other_site], key=lambda x: x.line or Line("", 0))
    if not (first.line and second.line) or first.verb == second.verb:
        repair = "Give each element one writer, or put a __syncthreads() between them."
        return fault.site.line, repair
    sites = run.launch.kernel.translation.sites
    barriers = [x.line for x in sites if x.line and x.instruction.startswith(("bar", "mbarrier"))]
    if first.line == second.line:
        return first.line, "Read into a register, call __syncthreads(), and then write."
    if any(first.line < line < second.line for line in barriers):
        return second.line, (
            f"Add __syncthreads() after line {second.line.number} and its loop, so that no thread "
            "starts the next step while others are still in this one."
        )
    between = f"lines {first.line.number} and {second.line.number}"
    return second.line, f"Add __syncthreads() between {between}."


def _stray_pointer(run: Run, fault: Fault) -> Finding | None:
    """An access through a pointer that is no live allocation's."""
    region, thread = fault.region, faults.thread_name(fault.thread)
    is_near = region and -_NEAR < fault.address - region.address < region.size + _NEAR
    if fault.address >> WINDOW_SHIFT or (is_near and region and region.size):
        return None
    pointers = run.launch.pointers.items()
    near = [(x.name, at) for x, at in pointers if abs(at - fault.address) < _NEAR]
    name, address = near[0] if near else ("a pointer", fault.address)
    start = f"{thread} {fault.site.verb} through {name}"
    if is_near and region:
        return finding("freed-memory", fault.site.line, f"{start}, which is {region.name}")
    if address < _NEAR:
        repair = "Allocate it with cudaMalloc, passing the pointer's own address."
        return finding("null-pointer", fault.site.line, f"{start}, which is null", repair)
    if not near and any(abs(x.address - fault.address) < 1 << 36 for x in run.buffers):
        return None  # An index that has overflowed.
    message = f"{start}, which points to the host's memory"
    repair = "Pass memory from cudaMalloc or cudaMallocManaged. "
    repair += "A copied struct or table must hold such pointers too."
    return finding("host-pointer", run.launch.line or fault.site.line, message, repair)


def _finding(run: Run, fault: Fault, matters: bool) -> Finding:
    (kind, repair), line, region = _ADVICE[fault.kind], fault.site.line, fault.region
    message = faults.describe(fault, lambda region, address: _place(run, region, address))
    if fault.kind == Kind.OUT_OF_BOUNDS and region:
        if stray := _stray_pointer(run, fault):
            return stray
        if found := _parameter_into(run, region):
            _, start, itemsize = found
            message += f": it has {(region.address + region.size - start) // itemsize:,} elements"
        elif steps := _steps(run, region):
            lengths = map(operator.floordiv, [region.size, *steps], steps)
            message += f": its size is {''.join(f'[{x}]' for x in lengths)}"
        else:
            message += f": it has {region.size:,} bytes"
        if region.address == run.launch.kernel.translation.dynamic.address:
            repair = "The launch's third value gives dynamic shared memory its size, in bytes."
    elif fault.kind == Kind.RACE and region and region.space == Space.SHARED:
        line, repair = _barrier_repair(run, fault)
        if line != fault.site.line and fault.site.line:
            there = f" on line {fault.site.line.number}"
            message = message.replace(", in a race", f"{there}, in a race")
    elif fault.kind == Kind.RACE and line:
        if re.search(r"[-+]=", source_of(line.file).code_line(line.number)):
            repair = "+= is a read and then a write. "
            repair += "Sum in a register with one thread for each result, or use atomicAdd."
    elif fault.kind == Kind.UNINITIALISED and region and region.space == Space.SHARED:
        repair = "Store to every element that is read, with zeros past the matrix's edge."
    elif fault.kind == Kind.UNINITIALISED and region and region.space == Space.GLOBAL:
        repair = "New memory holds garbage: "
        repair += "copy all of it from values that are set, or clear it with cudaMemset."
    thread, block = fault.thread
    if matters:
        return finding(kind, line, message, repair, thread=thread, block=block)
    message += "; the results do not depend on it"
    return note(kind, line, message, thread=thread, block=block)


def findings_of(run: Run, depends_on_garbage: bool) -> Iterator[Finding]:
    """A fault is left out where an earlier one may well have caused it."""
    told: list[Fault] = []
    for fault in run.outcome.faults:
        matters = depends_on_garbage or not fault.kind.may_be_harmless
        is_local = fault.region is None or fault.region.space == Space.LOCAL
        if not matters and (run.has_faults or (fault.kind == Kind.UNINITIALISED and is_local)):
            continue
        if not any(_explains(earlier, fault) for earlier in told):
            yield _finding(run, fault, matters)
        told.append(fault)
    if run.outcome.stop:
        why, site, (thread, block) = run.outcome.stop
        kind = "hang" if why == HANGS else "assertion"
        repair = "Its condition never becomes false." * (why == HANGS)
        message = f"{faults.thread_name((thread, block))} {why}"
        yield finding(kind, site.line, message, repair, thread=thread, block=block)


def run_and_judge(
    runner: Runner, launch: Launch, buffers: list[Buffer], before: list[Buffer]
) -> tuple[Run, list[Finding]]:
    """`before` are clones of the buffers, and stay as they are."""
    run = runner.run(launch, buffers)
    return run, list(findings_of(run, runner.depends_on_garbage(run, before)))


def _explains(earlier: Fault, later: Fault) -> bool:
    def lines(x: Fault) -> set[Line | None]:
        return {site.line for site in (x.site, x.other_site) if site}

    is_shared = later.region is not None and later.region.space == Space.SHARED
    if earlier.kind == later.kind:
        is_paired = earlier.other_site is not None and bool(lines(earlier) & lines(later))
        is_same_array = later.kind == Kind.UNINITIALISED and earlier.region == later.region
        return is_paired or is_same_array or later.kind == Kind.DEADLOCK
    if earlier.kind <= Kind.DEADLOCK:
        return later.kind <= Kind.DEADLOCK or (is_shared and later.kind > Kind.CONSTANT_WRITTEN)
    if later.kind == Kind.UNINITIALISED:
        return earlier.region == later.region or (is_shared and earlier.kind >= Kind.MISSING_WAIT)
    return earlier.kind == Kind.MISSING_WAIT and is_shared
