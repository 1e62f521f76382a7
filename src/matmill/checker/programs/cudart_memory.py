"""The CUDA runtime's calls that allocate, copy and free."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from matmill.checker.programs.memory import Allocation, CallError, MemoryKind
from matmill.checker.programs.runtime import Int32, Runtime, call
from matmill.checker.report import ObstacleError
from matmill.runtime.emulator.abi import Flag
from matmill.runtime.emulator.machine import Buffer

_DIRECTIONS = "HostToHost", "HostToDevice", "DeviceToHost", "DeviceToDevice"


def _allocator(kind: MemoryKind) -> Callable[..., None]:
    def allocate(r: Runtime, result: int, size: int) -> None:
        r.give(result, "Q", r.memory.allocate(size, kind, f"the memory allocated {r.here}").address)

    return allocate


call("cudaMalloc cudaMallocAsync")(_allocator("device"))
call("cudaMallocManaged")(_allocator("managed"))
call("cudaMallocHost cudaHostAlloc")(_allocator("pinned"))


@call("cudaMallocPitch")
def _allocate_pitched(r: Runtime, result: int, pitch: int, width: int, height: int) -> None:
    r.give(pitch, "Q", padded := width + -width % 512)
    _allocator("device")(r, result, padded * height)


@call("cudaHostGetDevicePointer")
def _device_pointer(r: Runtime, result: int, address: int) -> None:
    if not r.memory.nearest(address):
        raise ObstacleError(f"{r.line}: cannot run kernels on memory from cudaHostRegister")
    r.give(result, "Q", address)


@call("cudaFree cudaFreeHost cudaFreeAsync")
def _free(r: Runtime, address: int) -> None:
    r.memory.synchronise()
    if (found := r.memory.nearest(address)) and found.kind == "freed":
        raise CallError("freed-memory", f"this is {found.name}")
    if found and found.address == address:
        r.on_read(found, slice(0, 0))
        r.memory.release(found, f"memory that was freed {r.here}")
    elif address:
        repair = "Free the host's own memory with free or delete."
        raise CallError("bad-call", "CUDA did not allocate this pointer", repair)


def _check_direction(r: Runtime, to: int, source: int, direction: int) -> None:
    kinds = [x.kind if (x := r.memory.nearest(address)) else "host" for address in (source, to)]
    if direction >= len(_DIRECTIONS):
        return
    claims = _DIRECTIONS[direction].lower().split("to")
    for role, kind, claim in zip(("source", "destination"), kinds, claims, strict=True):
        if kind in ("host", "device") and kind != claim:
            said = f"cudaMemcpy{_DIRECTIONS[direction]}"
            message = f"it says {said}, but its {role} is the {kind}'s memory"
            repair = "The destination comes first, then the source, and the direction must agree."
            r.report(CallError("bad-copy", message, repair))
            return


def _move(
    r: Runtime, to: int, source: int, size: int,
    target: Buffer | None = None, origin: Buffer | None = None,
) -> None:  # fmt: skip
    """`target` or `origin` is a variable, which no allocation holds."""
    found, part = r.memory.span(source, size, "source", origin)
    into, _ = r.memory.span(to, size, "destination", target)
    content, flags = r.memory.fetch(source, size, origin)
    if found and not (isinstance(into, Allocation) and into.kind == "device"):
        r.on_read(found, part)
        if not flags.any() and not r.log.errors:
            message = "it copies memory that nothing has written"
            repair = "Copy from the buffer that the kernel writes, after the launch."
            r.report(CallError("uninitialised", message, repair))
    r.memory.put(to, content, flags, target)
    if isinstance(into, Allocation):
        into.copies = [*into.copies[-8:], (r.line, size)]


@call("cudaMemcpyAsync")
def _copy_later(r: Runtime, to: int, source: int, size: int, direction: Int32) -> None:
    if size:
        _check_direction(r, to, source, direction)
        _move(r, to, source, size)
    if not (into := r.memory.nearest(to)):  # CUDA waits for a copy to pageable memory.
        r.memory.synchronise()
    elif size == into.size and into.kind == "pinned":
        r.memory.close_to_host(into, np.ones(size, bool))


@call("cudaMemcpy")
def _copy(r: Runtime, to: int, source: int, size: int, direction: Int32) -> None:
    _copy_later(r, to, source, size, direction)
    r.memory.synchronise()


@call("cudaMemcpy2D cudaMemcpy2DAsync")
def _copy_rows(
    r: Runtime, to: int, to_pitch: int, source: int, pitch: int, width: int, height: int,
    direction: Int32,
) -> None:  # fmt: skip
    if width > min(to_pitch, pitch):
        message = f"its rows of {width:,} bytes are longer than a pitch"
        raise CallError("bad-copy", message, "Widths and pitches are in bytes.")
    _check_direction(r, to, source, direction)
    for row in range(height if width else 0):
        _move(r, to + row * to_pitch, source + row * pitch, width)
    r.memory.synchronise()


def _symbol(r: Runtime, address: int) -> Buffer:
    if address not in r.symbols:
        message = "it is given no __device__ or __constant__ variable"
        raise CallError("bad-copy", message, "Pass the variable itself.")
    return r.symbols[address]


@call("cudaMemcpyToSymbol cudaMemcpyToSymbolAsync")
def _copy_to_symbol(r: Runtime, symbol: int, source: int, size: int, offset: int) -> None:
    _move(r, _symbol(r, symbol).address + offset, source, size, target=_symbol(r, symbol))


@call("cudaMemcpyFromSymbol cudaMemcpyFromSymbolAsync")
def _copy_from_symbol(r: Runtime, to: int, symbol: int, size: int, offset: int) -> None:
    r.memory.synchronise()
    _move(r, to, _symbol(r, symbol).address + offset, size, origin=_symbol(r, symbol))


@call("cudaGetSymbolAddress")
def _symbol_address(r: Runtime, result: int, symbol: int) -> None:
    variable = _symbol(r, symbol)
    twin = r.memory.allocate(variable.size, "device", variable.name)
    twin.bytes, twin.flags = variable.bytes, variable.flags
    r.give(result, "Q", twin.address)


@call("cudaMemset cudaMemsetAsync")
def _fill(r: Runtime, address: int, value: int, size: int) -> None:
    if not size:
        return
    found, part = r.memory.span(address, size, "destination")
    if not found:
        raise CallError("bad-copy", "its destination is the host's memory", "Use memset there.")
    found.bytes[part], found.flags[part] = value & 255, Flag.INITIALISED
