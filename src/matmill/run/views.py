"""Device memory of no known library (staged or foreign arrays), with CUDA's own allocator."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from matmill.arrays import LIBRARIES
from matmill.arrays.base import Library, Signature, out_of_memory
from matmill.arrays.foreign import View
from matmill.problem import ArraySpec
from matmill.runtime.cuda import open_gpu, require_packages

_stream = ContextVar("stream", default=0)


class ViewLibrary(Library):
    def signature(self, array: Any) -> Signature:
        return self, array.gpu, array.writable, array.spec

    def spec(self, signature: Signature) -> ArraySpec:
        spec: ArraySpec = signature[3]
        return spec

    def gpu(self, array: Any) -> int | None:
        """None for an empty array, which may have no address to tell by."""
        if not array.spec.nbytes:
            return None
        require_packages()
        from matmill.runtime.cuda.device import gpu_holding

        return gpu_holding(array.pointer)

    def pointer(self, array: Any) -> int:
        address: int = array.pointer
        return address

    def allocator(self, spec: ArraySpec, gpu: int) -> Callable[[], View]:
        def allocate() -> View:
            try:
                memory = open_gpu(gpu).allocate(spec.extent[1], _stream.get())
            except MemoryError:
                raise out_of_memory(spec, f"cuda:{gpu}") from None
            return View(memory.pointer, spec, memory, gpu=gpu)

        return allocate

    def current_stream(self, gpu: int) -> int:
        return _stream.get()

    @contextlib.contextmanager
    def on_stream(self, stream: int, gpu: int) -> Iterator[None]:
        token = _stream.set(stream)
        try:
            yield
        finally:
            _stream.reset(token)


VIEWS = LIBRARIES.setdefault(View, ViewLibrary())
