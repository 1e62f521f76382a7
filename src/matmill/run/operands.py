"""Brings a call's arrays, of whatever libraries, to plain ones on one device and one stream."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from matmill.arrays import foreign, library_of, stream_handle
from matmill.arrays.base import Library
from matmill.arrays.foreign import View
from matmill.arrays.meaning import check_integers_kept, in_subclass
from matmill.arrays.numpy_arrays import NUMPY
from matmill.options import Options
from matmill.problem import ArraySpec
from matmill.run.jobs import devices_differ, read_only
from matmill.run.views import VIEWS
from matmill.runtime.cuda import open_gpu


@dataclass
class Operands:
    """Every array of a call, inputs first. Host arrays become NumPy's."""

    inputs: Sequence[Any]
    outputs: Sequence[Any]

    def __post_init__(self) -> None:
        self._arrays = [*self.inputs, *self.outputs]
        self._libraries = [library_of(array) for array in self._arrays]
        self.gpu = self._common_gpu()
        known = [library for library in self._libraries if library not in (None, NUMPY)]
        # The library whose stream and allocator are used.
        self.lead: Library = NUMPY if self.gpu is None else next(iter(known), VIEWS)
        # The library that a new result belongs to; None for a foreign one.
        makers = [
            library for library in self._libraries[: len(self.inputs)] if library is not NUMPY
        ]
        self.maker = next((library for library in makers if library), None) if makers else NUMPY

    def _common_gpu(self) -> int | None:
        places = set()
        for array, library in zip(self._arrays, self._libraries, strict=True):
            if library:
                places.add(library.gpu(array))
            elif not foreign.is_on_gpu(array):
                places.add(None)
            elif hasattr(array, "__dlpack_device__"):
                places.add(array.__dlpack_device__()[1])
            elif (gpu := VIEWS.gpu(foreign.view(array))) is not None:
                places.add(gpu)
        if len(places) > 1:
            raise devices_differ(places)
        return places.pop() if places else 0

    @contextlib.contextmanager
    def opened(self, stream: Any, *, writes: bool = True) -> Iterator[list[Any]]:
        """Yields the plain arrays, with the call's stream current; then finishes the outputs."""
        gpu = self.gpu
        with self._on_host(stream) if gpu is None else self._on_gpu(stream, gpu, writes):
            first = len(self.inputs)
            plain = [
                self._plain(array, library, is_out=index >= first)
                for index, (array, library) in enumerate(
                    zip(self._arrays, self._libraries, strict=True)
                )
            ]
            reached = [
                self._reach(array, library, is_out=index >= first)
                for index, (array, library) in enumerate(zip(plain, self._libraries, strict=True))
            ]
            # Another library's host array may be misaligned too.
            self._held = list(map(NUMPY.plain, reached)) if gpu is None else reached
            for out, target in zip(self.outputs, reached[first:], strict=True):
                check_writable(out, target)
            yield self._held
            for index, out in enumerate(self.outputs if writes else (), start=first):
                NUMPY.written(reached[index], self._held[index])
                if library := self._libraries[index]:
                    library.written(out, plain[index])

    def _plain(self, array: Any, library: Library | None, *, is_out: bool) -> Any:
        """Kernels conjugate an input as they read it."""
        is_readable = library is self.lead is not NUMPY and not is_out
        if not library or (is_readable and library.signature_if_plain(array)):
            return array
        return library.plain(array)

    def _reach(self, array: Any, library: Library | None, *, is_out: bool) -> Any:
        if self.gpu is None:
            if library:
                return library.to_numpy(array)
            return foreign.view(array, is_out=is_out).to_numpy()
        if library is self.lead:
            return array
        stream = self.lead.current_stream(self.gpu)
        view = foreign.view(array, stream, is_out=is_out)
        if view.stream is not None:
            open_gpu(self.gpu).order(view.stream, stream)
        return replace(view, gpu=self.gpu)

    def _on_host(self, stream: Any) -> contextlib.AbstractContextManager[Any]:
        if stream is None:
            return contextlib.nullcontext()
        return VIEWS.on_stream(stream_handle(stream), 0)  # Used if they are staged.

    @contextlib.contextmanager
    def _on_gpu(self, stream: Any, gpu: int, writes: bool) -> Iterator[None]:
        device = open_gpu(gpu)
        handle = self.lead.current_stream(gpu) if stream is None else stream_handle(stream)
        with contextlib.nullcontext() if stream is None else self.lead.on_stream(handle, gpu):
            yield
        strangers = [library is not self.lead for library in self._libraries]
        if writes and stream is None and any(strangers[len(self.inputs) :]):
            # Neither protocol can tell the owner which stream its array was written on.
            device.synchronize(handle)
        elif stream is not None or any(strangers):
            device.keep(self._held, handle)

    def new_foreign(self, spec: ArraySpec) -> Any:
        """An empty array of the inputs' foreign library, on their GPU."""
        xp, device = foreign.home(*self.inputs)
        dtype = getattr(xp, spec.dtype.name, spec.dtype)
        array = xp.empty(spec.shape, dtype=dtype, device=device)
        foreign.check_not_narrowed(foreign.view(array).spec.dtype, spec.dtype)
        return array

    def check_exact(self, options: Options) -> None:
        if options.checks_overflow:
            for array in self.inputs:
                check_integers_kept(array)

    def from_numpy(self, result: NDArray[Any], a: Any, b: Any) -> Any:
        """The product of `a` and `b`, which are among the inputs, as an array of theirs."""
        if self.maker:
            return in_subclass(self.maker.from_numpy(result), (a, b))
        xp, device = foreign.home(*self.inputs)
        made = xp.asarray(result, device=device)
        foreign.check_not_narrowed(foreign.view(made).spec.dtype, result.dtype)
        return made


def check_writable(out: Any, target: Any) -> None:
    if library_of(out) is NUMPY and not isinstance(out, np.ndarray):
        raise TypeError(f"return arrays must be of ArrayType, and out is a {type(out).__name__}")
    if isinstance(target, View | np.ndarray):
        flags = getattr(out if isinstance(out, np.ndarray) else target, "flags", None)
        if not (flags.writeable if flags else getattr(target, "writable", True)):
            raise read_only()
