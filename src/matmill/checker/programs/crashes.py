"""Why the host's code ended badly, from the address sanitizer's report."""

from __future__ import annotations

import re
import signal

from matmill.checker.building.source import source_of
from matmill.checker.log import finding
from matmill.checker.programs.memory import Memory
from matmill.checker.programs.process import Process
from matmill.checker.report import Finding
from matmill.errors import format_bytes
from matmill.runtime.emulator.translator.ptx import Line

USUAL_STACK_BYTES = 1 << 20  # Windows' default.

_INDEX = "Check the index, and that the allocation's size is in bytes."
_CAUSES = {
    "heap-buffer-overflow": ("{verb} outside an allocation{size}", _INDEX),
    "stack-buffer-overflow": ("{verb} outside a local array", _INDEX),
    "dynamic-stack-buffer-overflow": ("{verb} outside a local array", _INDEX),
    "global-buffer-overflow": ("{verb} outside a static array", _INDEX),
    "heap-use-after-free": ("{verb} memory that it has freed", "Free it after its last use."),
    "attempting": (
        "frees memory twice, or that malloc did not give",
        "Free CUDA's memory with cudaFree, and each pointer once.",
    ),
    "stack-overflow": (
        "overflows its stack",
        "Allocate large arrays with malloc or std::vector, or make them static.",
    ),
    "FPE": ("divides an integer by zero", ""),
    "ABRT": (
        "aborts, as after a failed assertion or an uncaught exception",
        "Its own message is in its output.",
    ),
    "hard": ("passes the memory limit", "Use smaller matrices, or raise --memory-limit."),
    "requested": (
        "asks for more memory than the limit",
        "Check the size for an overflow, or raise --memory-limit.",
    ),
}


def crash(process: Process, memory: Memory, status: int, report: str) -> Finding | None:
    first_stack = re.search(r"(?:\s*#\d+ 0x\w+.*\n)+", report)
    addresses = re.findall(r"#\d+ 0x(\w+)", first_stack[0]) if first_stack else []
    frames = [int(x, 16) + 1 for x in addresses]  # As if they were return addresses.
    line = process.line_of(frames) if frames else None
    if status == 128 + signal.SIGXCPU:
        message = f"the host's code has not ended after {process.seconds} s of its own time"
        return finding("hang", line, message, "If it is only slow, use smaller matrices.")
    if not (kind := re.search(r"AddressSanitizer: ([\w-]+)", report)):
        if status >= 0:
            return None
        message = f"the program was killed by {signal.Signals(-status).name}"
        return finding("host-crash", None, message)
    verb = "writes" if "WRITE" in report else "reads"
    address = int(found[1], 16) if (found := re.search(r"address 0x(\w+)", report)) else 1 << 63
    region = re.search(r"(\d+)-byte region", report)
    size = f" of {int(region[1]):,} bytes" if region else ""
    unknown = f"crashes ({kind[1]})", "A pointer was never set, or an index is far out."
    what, repair = _CAUSES.get(kind[1], unknown)
    if allocation := memory.nearest(address):
        if kind[1] != "SEGV":
            what, repair = "passes CUDA's memory to free or delete", "Use cudaFree."
        elif allocation.kind == "freed":
            what, repair = f"{verb} {allocation.name}", "Free it after its last use."
        elif allocation.kind == "device":
            what = f"{verb} the device's memory"
            repair = "Copy with cudaMemcpy, or allocate with cudaMallocManaged."
        elif allocation in memory.busy and 0 <= address - allocation.address < allocation.size:
            what = f"{verb} memory that a kernel or a copy may still be writing"
            repair = "Call cudaDeviceSynchronize() first."
        else:
            what, repair = f"{verb} outside {allocation.name}", _INDEX
    elif address < 1 << 16 and kind[1] == "SEGV":
        what = f"{verb} through a null pointer"
        repair = "Allocate it first, and check the program's arguments."
    message = "the host's code " + what.format(verb=verb, size=size)
    return finding("host-crash", line, message, repair)


def large_stack(size: int, line: Line | None) -> Finding:
    """`line` is of a call that was made with so much on the stack."""
    if line:
        source = source_of(line.file)
        at = source.line_at
        within = (x for x in source.functions if at(x.start) <= line <= at(x.end))
        arrays = re.compile(r"(?<=[;{])\s*(?!static\b)(?:\w+\s+)+(\w+)\s*\[[^\]]+\]")
        for function in (*within, *(x for x in source.functions if x.name == "main")):
            if found := arrays.search(source.code, function.start, function.end):
                line = source.line_at(found.start(1))
                break
    message = (
        f"local arrays take {format_bytes(size)} of the host's stack, and a program crashes past "
        "1 MiB on Windows, or 8 on Linux"
    )
    return finding("host-stack", line, message, _CAUSES["stack-overflow"][1])
