"""A product on XLA's own buffers and stream, from inside a compiled computation."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from matmill import run
from matmill.arrays import foreign
from matmill.arrays.base import Library
from matmill.arrays.foreign import View
from matmill.arrays.numpy_arrays import NUMPY
from matmill.frameworks.rules import checked_request
from matmill.options import Options, Scalars
from matmill.planner import choose_for_gpu
from matmill.problem import ArraySpec
from matmill.run import grouped
from matmill.run.views import ViewLibrary
from matmill.runtime import gpu_index
from matmill.runtime.cuda import open_gpu


def on_cpu(*arrays: Any, result: ArraySpec, scalars: Scalars, options: Options, ragged: str) -> Any:
    def callback(context: Any, out: Any, *operands: Any) -> None:
        views = [foreign.view(buffer).to_numpy() for buffer in (*operands, out)]
        with _subnormals_kept():
            _multiply(views, NUMPY, scalars, options, ragged)

    if not ragged:  # XLA would turn a refusal from inside the callback into an error of its own.
        a, b = (np.empty(x.shape, x.dtype) for x in arrays)
        run.plan(a, b, None, scalars, None, options)
    return buffer_callback(callback, result)(*arrays)


def on_gpu(*arrays: Any, result: ArraySpec, scalars: Scalars, options: Options, ragged: str) -> Any:
    def callback(context: Any, outputs: Any, *operands: Any) -> None:
        *views, scratch = map(_view, (*operands, *outputs))
        with _XLA.on_stream(context.stream, views[-1].gpu or 0), _lent(scratch):
            _multiply(views, _XLA, scalars, options, ragged)

    # XLA allocates only what is declared, so the plan's scratch is a second result.
    gpu = gpu_index(options.device or "cuda")
    specs = [ArraySpec.dense(x.shape, x.dtype) for x in arrays]
    if ragged:
        problem = checked_request(specs, scalars, options, ragged).problem()
        size = choose_for_gpu(problem, open_gpu(gpu).gpu, options.strategy).scratch_bytes
    else:
        a, b, out = (View(0, spec, None, gpu=gpu) for spec in (*specs, result))
        size = run.find_job(a, b, out, scalars, options, _XLA).choice.scratch_bytes
    scratch = jax.ShapeDtypeStruct((max(size, 1),), np.uint8)
    return buffer_callback(callback, (result, scratch))(*arrays)[0]


def _multiply(
    arrays: list[Any], lead: Library, scalars: Scalars, options: Options, ragged: str
) -> None:
    a, b, *offsets, out = arrays
    if ragged:
        grouped.run_grouped((a, b, *offsets), out, scalars, options, ragged, lead)
    else:
        run.find_job(a, b, out, scalars, options, lead).run(a, b, out, scalars)


def _view(buffer: Any) -> View:
    return replace(foreign.view(buffer), gpu=buffer.__dlpack_device__()[1])


_spare: ContextVar[list[View]] = ContextVar("spare")


@contextlib.contextmanager
def _lent(scratch: View) -> Iterator[None]:
    token = _spare.set([scratch])
    try:
        yield
    finally:
        _spare.reset(token)


class _XlaLibrary(ViewLibrary):
    def scratch_allocator(self, size: int, gpu: int) -> Callable[[], Any]:
        from_cuda = super().scratch_allocator(size, gpu)

        def allocate() -> Any:
            spare = _spare.get()  # It is too small only if this GPU differs from the first.
            return spare.pop() if spare and spare[0].spec.nbytes >= size else from_cuda()

        return allocate


_XLA = _XlaLibrary()

_C_LIBRARY = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)


def _float_settings() -> Any:
    settings = ctypes.create_string_buffer(256)  # More than any fenv_t.
    _C_LIBRARY.fegetenv(settings)
    return settings


_CALLERS_SETTINGS = _float_settings()


@contextlib.contextmanager
def _subnormals_kept() -> Iterator[None]:
    """XLA's threads flush them to zero, and so would any worker that was started from one."""
    theirs = _float_settings()
    _C_LIBRARY.fesetenv(_CALLERS_SETTINGS)
    try:
        yield
    finally:
        _C_LIBRARY.fesetenv(theirs)
