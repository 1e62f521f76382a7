"""CuPy arrays."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import cupy

from matmill.arrays.base import Library, Signature, out_of_memory
from matmill.problem import VECTOR_BYTES, ArraySpec, alignment_of


@dataclass
class _Stream:
    """A raw handle, in the protocol that CuPy imports streams by."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


class CuPyLibrary(Library):
    def signature(self, array: Any) -> Signature:
        memory = array.data
        misalignment = memory.ptr % VECTOR_BYTES
        return self, memory.device_id, True, array.shape, array.strides, array.dtype, misalignment

    signature_if_plain = signature

    def spec(self, signature: Signature) -> ArraySpec:
        shape, strides, dtype, misalignment = signature[3:]
        return ArraySpec(shape, strides, dtype, alignment_of(misalignment))

    def gpu(self, array: Any) -> int:
        return int(array.device.id)

    def pointer(self, array: Any) -> int:
        address: int = array.data.ptr
        return address

    def allocator(self, spec: ArraySpec, gpu: int) -> Callable[[], Any]:
        def allocate() -> Any:
            if cupy.cuda.runtime.getDevice() != gpu:
                with cupy.cuda.Device(gpu):
                    return allocate()
            try:
                return cupy.ndarray(spec.shape, spec.dtype)
            except MemoryError:
                raise out_of_memory(spec, f"cuda:{gpu}") from None

        return allocate

    def scratch_allocator(self, size: int, gpu: int) -> Callable[[], Any]:
        from_pool = super().scratch_allocator(size, gpu)

        def allocate() -> Any:
            stream = cupy.cuda.get_current_stream(gpu)
            if not (stream.ptr and stream.is_capturing()):
                return from_pool()
            # The pool would hand these bytes out again between replays, so the graph owns them.
            with cupy.cuda.Device(gpu):
                return cupy.ndarray((size,), cupy.uint8, cupy.cuda.malloc_async(size))

        return allocate

    def current_stream(self, gpu: int) -> int:
        stream: int = cupy.cuda.get_current_stream(gpu).ptr
        return stream

    @contextlib.contextmanager
    def on_stream(self, stream: int, gpu: int) -> Iterator[None]:
        with cupy.cuda.Device(gpu):
            adopt = getattr(cupy.cuda.Stream, "from_external", None)  # From CuPy 14.
            with adopt(_Stream(stream)) if adopt else cupy.cuda.ExternalStream(stream, gpu):
                yield
