"""The CUDA runtime's calls that launch, wait and describe. A launch ends before it returns."""

from __future__ import annotations

import struct
import time

from matmill.checker.launches import MOST_BLOCKS, MOST_THREADS, USUAL_SHARED_BYTES, Launch
from matmill.checker.programs.memory import CallError
from matmill.checker.programs.runtime import (
    INVALID_CONFIGURATION,
    INVALID_VALUE,
    Int32,
    Runtime,
    call,
)
from matmill.checker.report import ObstacleError
from matmill.runtime.emulator import CARD
from matmill.runtime.emulator.abi import TENSOR_MAP
from matmill.runtime.emulator.machine import Buffer, Dim3

_ERRORS = {
    0: ("cudaSuccess", "no error"),
    INVALID_VALUE: ("cudaErrorInvalidValue", "invalid argument"),
    INVALID_CONFIGURATION: ("cudaErrorInvalidConfiguration", "invalid configuration argument"),
}
_UNKNOWN = "cudaErrorUnknown", "unknown error"
_MOST_DYNAMIC_SHARED = 8  # cudaFuncAttributeMaxDynamicSharedMemorySize.
# By their numbers in cudaDeviceAttr. Any other is 0.
_ATTRIBUTES = {
    **dict(enumerate((1024, *MOST_THREADS, *MOST_BLOCKS, USUAL_SHARED_BYTES, 64 << 10, 32), 1)),
    12: 65536,
    13: 1_000_000,
    16: CARD.multiprocessors,
    19: 1,
    31: 1,
    36: 1_000_000,
    37: 256,
    38: CARD.l2_bytes,
    39: 2048,
    41: 1,
    75: CARD.capability[0],
    76: CARD.capability[1],
    81: CARD.shared_bytes + 1024,
    82: 65536,
    83: 1,
    89: 1,
    97: CARD.shared_bytes,
    106: 32,
}


@call(
    "__cudaRegisterFatBinaryEnd __cudaUnregisterFatBinary cudaSetDevice cudaSetDeviceFlags",
    "cudaProfilerStart cudaProfilerStop cudaStreamDestroy cudaEventDestroy cudaStreamWaitEvent",
    "cudaFuncSetCacheConfig cudaFuncSetSharedMemConfig cudaDeviceSetCacheConfig cudaDeviceSetLimit",
    "cudaDeviceSetSharedMemConfig cudaMemPrefetchAsync cudaMemAdvise cudaStreamAttachMemAsync",
    "cudaHostRegister cudaHostUnregister cuInit",
)
def _succeed(r: Runtime) -> None:
    """These change only how fast things run, or in which order."""


@call(
    "cudaDeviceSynchronize cudaStreamSynchronize cudaEventSynchronize cudaStreamQuery",
    "cudaEventQuery cudaDeviceReset",
)
def _synchronise(r: Runtime) -> None:
    r.memory.synchronise()


@call("__cudaRegisterFatBinary __cudaInitModule")
def _register_binary(r: Runtime) -> int:
    return 1


@call("__cudaRegisterFunction")
def _register_kernel(r: Runtime, _: int, stub: int, name: int) -> None:
    symbol = r.process.text(name)
    r.kernels[stub] = next(x.kernels[symbol] for x in r.builds if symbol in x.kernels)


def _variable(r: Runtime, name: int) -> Buffer | None:
    symbol = r.process.text(name)
    return next((x.variables[symbol] for x in r.builds if symbol in x.variables), None)


@call("__cudaRegisterVar")
def _register_variable(r: Runtime, _: int, address: int, name: int) -> None:
    if variable := _variable(r, name):
        r.symbols[address] = variable


@call("__cudaRegisterManagedVar")
def _register_managed(r: Runtime, _: int, pointer: int, name: int) -> None:
    if variable := _variable(r, name):
        twin = r.memory.allocate(variable.size, "operand", variable.name)
        twin.bytes[:] = variable.bytes
        variable.bytes, twin.flags = twin.bytes, variable.flags
        r.process.write(pointer, struct.pack("Q", twin.address))


@call("__cudaGetKernel")
def _get_kernel(r: Runtime, result: int, stub: int) -> None:
    r.give(result, "Q", stub)


@call("__cudaPushCallConfiguration")
def _push(
    r: Runtime, blocks: int, deep: int, threads: int, thick: int, shared: int, stream: int
) -> None:
    r.configurations.append(((blocks, deep, threads, thick, shared, stream), r.line))


@call("__cudaPopCallConfiguration")
def _pop(r: Runtime, blocks: int, threads: int, shared: int, stream: int) -> None:
    values, r.launch_line = r.configurations.pop()
    r.process.write(blocks, struct.pack("3I", *_dim3(*values[:2])))
    r.process.write(threads, struct.pack("3I", *_dim3(*values[2:4])))
    r.process.write(shared, struct.pack("Q", values[4]))
    r.process.write(stream, struct.pack("Q", values[5]))


def _dim3(first: int, second: int) -> Dim3:
    return first % 2**32, first >> 32, second % 2**32


@call("__cudaLaunchKernel cudaLaunchKernel")
def _launch(
    r: Runtime, stub: int, blocks: int, deep: int, threads: int, thick: int, table: int, shared: int
) -> int:
    kernel, line, r.launch_line = r.kernels[stub], r.launch_line or r.line, None
    kernel.is_launched = True
    sizes = [size for _, size in kernel.translation.parameters]
    addresses = struct.unpack(f"{len(sizes)}Q", r.process.read(table, 8 * len(sizes)))
    arguments = tuple(map(r.process.read, addresses, sizes))
    shape = _dim3(blocks, deep), _dim3(threads, thick)
    error = r.launcher(Launch(kernel, *shape, shared, arguments, line))
    r.last_error = error or r.last_error
    return error


@call("cudaFuncSetAttribute")
def _set_attribute(r: Runtime, stub: int, attribute: Int32, value: Int32) -> None:
    if attribute == _MOST_DYNAMIC_SHARED:
        r.kernels[stub].most_dynamic_bytes = value


@call("cudaGetLastError")
def _take_error(r: Runtime) -> int:
    error, r.last_error = r.last_error, 0
    return error


@call("cudaPeekAtLastError")
def _peek_at_error(r: Runtime) -> int:
    return r.last_error


@call("cudaGetErrorName")
def _error_name(r: Runtime, error: Int32) -> int:
    return r.process.new_text(_ERRORS.get(error, _UNKNOWN)[0])


@call("cudaGetErrorString")
def _error_text(r: Runtime, error: Int32) -> int:
    return r.process.new_text(_ERRORS.get(error, _UNKNOWN)[1])


@call("cudaDeviceGetAttribute")
def _get_attribute(r: Runtime, result: int, attribute: Int32) -> None:
    r.give(result, "i", _ATTRIBUTES.get(attribute, 0))


call("cudaGetDevice")(lambda r, result: r.give(result, "i", 0))
call("cudaGetDeviceCount cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags")(
    lambda r, result: r.give(result, "i", 1)
)
call("cudaRuntimeGetVersion cudaDriverGetVersion")(lambda r, result: r.give(result, "i", 13000))


@call("cudaMemGetInfo")
def _memory_sizes(r: Runtime, free: int, total: int) -> None:
    r.give(free, "Q", r.memory.limit - r.memory.used)
    r.give(total, "Q", r.memory.limit)


@call(
    "cudaStreamCreate cudaStreamCreateWithFlags cudaStreamCreateWithPriority cudaEventCreate",
    "cudaEventCreateWithFlags cublasCreate",
)
def _new_handle(r: Runtime, result: int) -> None:
    r.handles += 16
    r.give(result, "Q", r.handles)


@call("cudaEventRecord cudaEventRecordWithFlags")
def _record(r: Runtime, event: int) -> None:
    r.events[event] = time.monotonic()


@call("cudaEventElapsedTime")
def _elapsed(r: Runtime, result: int, start: int, end: int) -> None:
    if not {start, end} <= r.events.keys():
        raise CallError("bad-call", "an event was never recorded", "Call cudaEventRecord on both.")
    r.has_timed = True
    r.give(result, "f", 1e3 * (r.events[end] - r.events[start]))


@call("cuTensorMapEncodeTiled")
def _encode(
    r: Runtime, result: int, kind: Int32, axes: Int32, address: int, shape: int, strides: int,
    box: int, steps: int, interleave: Int32, swizzle: Int32,
) -> None:  # fmt: skip
    def listed(pointer: int, code: str, count: int, rest: int) -> list[int]:
        layout = struct.Struct(f"{count}{code}")
        return [*layout.unpack(r.process.read(pointer, layout.size)), *[rest] * (5 - axes)]

    sizes = 1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4  # By CUtensorMapDataType.
    if interleave or swizzle > 3 or kind >= len(sizes) or set(listed(steps, "I", axes, 1)) != {1}:
        what = "a tensor map that interleaves, packs or skips elements"
        raise ObstacleError(f"{r.line}: cannot run {what}")
    pitches, sides = [sizes[kind], *listed(strides, "Q", axes - 1, 0)], listed(box, "I", axes, 1)
    if any(x % 16 for x in (address, *pitches[1:], sides[0] * pitches[0])) or max(sides) > 256:
        message = "its address, strides and box's rows must be multiples of 16 bytes"
        raise CallError("bad-call", f"{message}, and a box's sides up to 256")
    lengths = listed(shape, "Q", axes, 1)
    r.give(result, TENSOR_MAP.format, address, *pitches, *lengths, *sides, 16 << swizzle)
