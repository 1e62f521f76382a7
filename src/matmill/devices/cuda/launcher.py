"""Queues a program's kernels. Every GPU call ends here, so each microsecond counts."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from cuda.bindings import driver

from matmill.devices.cuda.status import check, driver_version
from matmill.devices.program import BUFFERS, CALL, Gpu, Launch, TensorMap

_EARLY_STARTS_IN_GRAPHS = 12.3  # The driver version from which they can be captured.
_TENSOR_MAP_BYTES = 128
_pointer = ctypes.c_void_p.from_param


@functools.cache
def _launch_function() -> Any:
    """cuLaunchKernelEx itself: the bindings would convert each argument again on every call."""
    legacy = driver.CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM.value  # For 0.
    found = driver.cuGetProcAddress(b"cuLaunchKernelEx", 12000, legacy)
    address = check(found, "finding the driver")
    function = ctypes.CFUNCTYPE(ctypes.c_int)(int(address))
    function.argtypes = None  # type: ignore[assignment]  # They are converted once, beforehand.
    return function


class Launcher:
    def __init__(
        self,
        launches: Sequence[Launch],
        functions: Sequence[Any],
        gpu: Gpu,
        current: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._steps = [
            (launch, _pointer(int(function)), launch.packed_structs())
            for launch, function in zip(launches, functions, strict=True)
        ]
        self._current = current
        self._starts_early = (
            gpu.capability >= (9, 0) and float(driver_version()) >= _EARLY_STARTS_IN_GRAPHS
        )
        self._launch = _launch_function()
        # Allocators hand out the same few addresses again and again.
        self._arguments = functools.lru_cache(16)(self._build_arguments)
        self._configurations = functools.lru_cache(16)(self._build_configurations)

    def run(self, call: bytes, stream: int) -> None:
        for arguments, _ in self._arguments(call, stream):
            if self._launch(*arguments):
                with self._current():  # It may be a new thread, or one that is on another GPU.
                    check((self._launch(*arguments),), "launching a kernel")

    def _build_arguments(self, call: bytes, stream: int) -> list[tuple[tuple[Any, ...], Any]]:
        """For each launch, with the configuration that they point into."""
        arguments = []
        for (launch, function, structs), configuration in zip(
            self._steps, self._configurations(stream), strict=True
        ):
            values = [call, *structs]
            if launch.tensor_maps:
                addresses = dict(zip(BUFFERS, CALL.unpack(call), strict=False))
                with self._current():
                    values += [_encode(m, addresses[m.buffer]) for m in launch.tensor_maps]
            parameters = (ctypes.c_char_p * len(values))(*values)
            arguments.append(
                ((_pointer(configuration.getPtr()), function, parameters, None), configuration)
            )
        return arguments

    def _build_configurations(self, stream: int) -> list[Any]:
        return [_configuration(step[0], stream, self._starts_early) for step in self._steps]


def _configuration(launch: Launch, stream: int, starts_early: bool) -> Any:
    configuration = driver.CUlaunchConfig()
    configuration.gridDimX, configuration.gridDimY = launch.blocks, launch.blocks_y
    configuration.blockDimX, configuration.blockDimY = launch.threads, launch.threads_y
    configuration.gridDimZ = configuration.blockDimZ = 1
    configuration.sharedMemBytes = launch.shared_bytes
    configuration.hStream = driver.CUstream(stream)
    # Safe because every other kernel begins with await_earlier_kernels().
    if starts_early and not launch.kernel.is_parent:
        attribute = driver.CUlaunchAttribute()
        attribute.id = (
            driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        )
        attribute.value.programmaticStreamSerializationAllowed = 1
        configuration.attrs, configuration.numAttrs = [attribute], 1
    return configuration


@functools.lru_cache(1024)
def _encode(tensor: TensorMap, address: int) -> bytes:
    bits = 8 * tensor.element_bytes
    result = driver.cuTensorMapEncodeTiled(
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{bits}"),
        len(tensor.shape),
        address + tensor.offset,
        [driver.cuuint64_t(size) for size in tensor.shape],
        [driver.cuuint64_t(stride) for stride in tensor.strides],
        [driver.cuuint32_t(size) for size in tensor.box],
        [driver.cuuint32_t(1)] * len(tensor.shape),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    encoded = check(result, "describing an array to the copy engine")
    return ctypes.string_at(encoded.getPtr(), _TENSOR_MAP_BYTES)
