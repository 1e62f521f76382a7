"""Queues a program's kernels. Every GPU call ends here, so each microsecond counts.

The driver is called through ctypes with packed bytes: the bindings take several times as long to
build a launch's configuration, or a tensor map.
"""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from cuda.bindings import driver

from matmill.runtime.cuda.status import check, driver_version
from matmill.runtime.program import BUFFERS, CALL, LARGEST_CLUSTER, Gpu, Launch, Runner, TensorMap

_DEPENDENT_LAUNCH_IN_GRAPHS = 12.3  # The driver version from which they can be captured.
_CONFIGURATION = struct.Struct("7I2PI4x")  # CUlaunchConfig.
_ATTRIBUTE = struct.Struct("I4x3I52x")  # CUlaunchAttribute.
_TENSOR_MAP_BYTES = 128
_TensorMapRoom = ctypes.c_char * (2 * _TENSOR_MAP_BYTES)  # For one on a multiple of its size.
_ELEMENT_TYPES = {
    size: getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * size}").value
    for size in (1, 2, 4, 8)
}
_WORDS, _HALF_WORDS = ([struct.Struct(f"{n}{code}").pack for n in range(6)] for code in "QI")
_ELEMENT_STEPS = _HALF_WORDS[5](1, 1, 1, 1, 1)
_TENSOR_MAP_OPTIONS = (
    driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE.value,
    driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B.value,
    driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B.value,
    driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE.value,
)
_PARAMETER_LISTS = [ctypes.c_char_p * count for count in range(16)]

_pointer = ctypes.c_void_p.from_param


def _driver_function(name: bytes) -> Any:
    legacy = driver.CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM.value  # For 0.
    address = check(driver.cuGetProcAddress(name, 12000, legacy), "finding the driver")
    function = ctypes.CFUNCTYPE(ctypes.c_int)(int(address))
    function.argtypes = None  # type: ignore[assignment]  # They are converted beforehand.
    return function


def _attributes(starts_early: bool, cluster: int) -> tuple[int, int, object]:
    """Their address, their number, and what keeps them alive."""
    names, chosen = driver.CUlaunchAttributeID, []
    if starts_early:  # It is safe because every kernel waits before it reads.
        chosen.append((names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 1, 0, 0))
    if cluster > 1:
        chosen.append((names.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, cluster, 1, 1))
    room = ctypes.create_string_buffer(b"".join([_ATTRIBUTE.pack(*x) for x in chosen]))
    return ctypes.addressof(room), len(chosen), room


@dataclass(eq=False, slots=True)
class _Loaded:
    launches: Sequence[Launch]
    functions: Sequence[Any]


class Launcher:
    """One GPU's."""

    def __init__(self, gpu: Gpu, current: Callable[[], AbstractContextManager[None]]) -> None:
        self._current = current
        self._launch = _driver_function(b"cuLaunchKernelEx")
        self._encode = _driver_function(b"cuTensorMapEncodeTiled")
        self._encoded = functools.lru_cache(4096)(self._encode_tensor_map)
        self._prepared = functools.lru_cache(4096)(self._arguments)  # Addresses recur.
        clusters = range(LARGEST_CLUSTER + 1)
        self._attributes = [[_attributes(early, x) for x in clusters] for early in (False, True)]
        self._starts_early = (
            gpu.capability >= (9, 0) and float(driver_version()) >= _DEPENDENT_LAUNCH_IN_GRAPHS
        )

    def runner(self, launches: Sequence[Launch], functions: Sequence[Any]) -> Runner:
        launch_kernel, prepared, loaded = self._launch, self._prepared, _Loaded(launches, functions)

        def run(call: bytes, stream: int) -> None:
            for arguments in prepared(loaded, call, stream):
                if launch_kernel(*arguments):
                    with self._current():  # It may be a new thread, or one on another GPU.
                        check((launch_kernel(*arguments),), "launching a kernel")

        return run

    def _arguments(self, loaded: _Loaded, call: bytes, stream: int) -> list[Any]:
        arguments = []
        for x, function in zip(loaded.launches, loaded.functions, strict=True):
            values = [call, *x.structs]
            if x.tensor_maps:
                addresses = CALL.unpack(call)
                for tensor in x.tensor_maps:
                    values.append(self._encoded(tensor, addresses[BUFFERS.index(tensor.buffer)]))
            attributes = self._attributes[self._starts_early and not x.kernel.is_parent][x.cluster]
            configuration = _CONFIGURATION.pack(
                x.blocks, x.blocks_y, 1, x.threads, x.threads_y, 1, x.shared_bytes,
                stream, attributes[0], attributes[1],
            )  # fmt: skip
            parameters = _PARAMETER_LISTS[len(values)](*values)
            arguments.append((configuration, function, parameters, None))
        return arguments

    def _encode_tensor_map(self, tensor: TensorMap, address: int) -> bytes:
        room = _TensorMapRoom()
        start = -ctypes.addressof(room) % _TENSOR_MAP_BYTES
        arguments = (
            ctypes.byref(room, start),
            _ELEMENT_TYPES[tensor.element_bytes],
            rank := len(tensor.shape),
            _pointer(address + tensor.offset),
            _WORDS[rank](*tensor.shape),
            _WORDS[rank - 1](*tensor.strides),
            _HALF_WORDS[rank](*tensor.box),
            _ELEMENT_STEPS,
            *_TENSOR_MAP_OPTIONS,
        )
        if self._encode(*arguments):
            with self._current():
                check((self._encode(*arguments),), "making a tensor map")
        return room.raw[start : start + _TENSOR_MAP_BYTES]
