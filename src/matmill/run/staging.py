"""Host arrays on a GPU: each panel there and back, while the kernels work on another."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from matmill.arrays.numpy_arrays import without_repeats
from matmill.errors import format_bytes
from matmill.options import LEAST_BUDGET, Scalars
from matmill.panels import OUT, SIDES
from matmill.problem import ArraySpec, Shape, dense_strides, round_up
from matmill.run.host_panels import HostPanels
from matmill.run.in_panels import PanelJob, Places
from matmill.run.job import Job, Request
from matmill.run.on_kernels import KernelJob, copy_array
from matmill.run.views import VIEWS, ViewLibrary
from matmill.runtime.cuda import open_gpu
from matmill.runtime.cuda.link import Pair, link_to

if TYPE_CHECKING:
    from matmill.runtime.cuda.device import CudaDevice

_ALIGNMENT = 512  # As CUDA's own allocations have.
_SUMMING_COST = 1 / 8  # The result stays on the GPU while K goes by, so only its kernels slow.
_SCRATCH_SHARE = 1.25  # Of the operands' panels: room for their limbs or pieces.
_OVERLAPPED_PANELS = 4
_WORTH_OVERLAPPING = 2e-3  # Seconds of kernels. Each panel costs the host some time too.
_LEAST_FREE_BYTES = 64 << 20  # A GPU with less is full.

_scratch: ContextVar[int] = ContextVar("scratch")


class _Addresses(ViewLibrary):
    """Arrays as bare addresses in the running call's one allocation."""

    def pointer(self, array: Any) -> int:
        return int(array)

    def scratch_allocator(self, size: int, gpu: int) -> Callable[[], int]:
        return _scratch.get


_ADDRESSES = _Addresses()


def _stored_order(strides: Shape) -> list[int]:
    """Axes from outermost to innermost. The GPU's copy keeps that order, but has no gaps."""
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))


def _staged(spec: ArraySpec) -> ArraySpec:
    order = _stored_order(spec.strides)
    stored = [spec.shape[axis] if spec.strides[axis] else 1 for axis in order]
    dense = dict(zip(order, dense_strides(stored, spec.dtype.itemsize), strict=True))
    strides = tuple(dense[axis] if old else 0 for axis, old in enumerate(spec.strides))
    return ArraySpec(spec.shape, strides, spec.dtype)


def _as_stored(panel: NDArray[Any]) -> NDArray[Any]:
    return without_repeats(panel).transpose(_stored_order(panel.strides))


class _GpuPlaces(Places):
    def __init__(self, device: CudaDevice, stream: int, places: list[list[int]]) -> None:
        self._device, self._stream, self._places = device, stream, places
        self._link = link_to(device)
        self._unsent: list[Pair] = []  # Sent together, so that threads are woken once.

    def put(self, side: int, panel: NDArray[Any], *, is_read: bool = True) -> int:
        self._places[side].reverse()
        if is_read:
            self._unsent.append((_as_stored(panel), self._places[side][0]))
        return self._places[side][0]

    def wait(self) -> None:
        self._link.upload(self._unsent)
        self._unsent.clear()
        self._device.synchronize(self._stream)

    def take(self, placed: int, panel: NDArray[Any]) -> None:
        self._link.download([(_as_stored(panel), placed)])

    def take_diagonal(self, placed: int, panel: NDArray[Any]) -> NDArray[Any]:
        *batch, row, col = _staged(ArraySpec(panel.shape, panel.strides, panel.dtype)).strides
        diagonal, (spare,) = np.empty(panel.shape[:-1], panel.dtype), self._places[-1]
        spread = ArraySpec(diagonal.shape, (*batch, row + col), panel.dtype)
        dense = ArraySpec.dense(diagonal.shape, panel.dtype)
        copy_array(self._device, self._stream, placed, spread, spare, dense)
        self.wait()
        self._link.download([(diagonal, spare)])
        self._link.upload([(np.zeros_like(diagonal), spare)])
        copy_array(self._device, self._stream, spare, dense, placed, spread)
        return diagonal


def _offsets(cut: HostPanels) -> tuple[list[list[int]], int]:
    """Offsets for each side's panels (see `Places`) and any diagonal, and the bytes they take."""
    places, end = [], 0
    for side in SIDES:
        size = round_up(cut.panel_bytes(side), _ALIGNMENT)
        count = 1 + (cut.panels.is_cut(side) and not (side == OUT and cut.panels.cuts_k))
        places.append([end + size * index for index in range(count)])
        end += size * count
    if cut.sums_diagonal:
        places.append([end])
        end += round_up(cut.panel_bytes(OUT) // cut.panels.steps[-2], _ALIGNMENT)
    return places, end


def _device_bytes(cut: HostPanels) -> int:
    a, b, _ = map(cut.panel_bytes, SIDES)
    return _offsets(cut)[1] + int(_SCRATCH_SHARE * (a + b))


def staged_job(request: Request, gpu: int, fallback: Job | None = None) -> StagedJob:
    """`fallback` runs instead whenever the GPU is full."""
    cut = HostPanels.whole(request).within(request.memory_limit, _device_bytes, _SUMMING_COST)
    job = StagedJob(cut, gpu, fallback)
    # A strategy that was asked for gets the whole product, for which its settings are meant.
    # A Gram product in slices would be left for the host to mirror.
    may_slice = request.strategy is None and not request.structure.is_gram
    if job.parts == 1 and job.seconds > _WORTH_OVERLAPPING and may_slice:
        sliced = cut.sliced(_OVERLAPPED_PANELS)
        if request.memory_limit is None or _device_bytes(sliced) <= request.memory_limit:
            return StagedJob(sliced, gpu, fallback)
    return job


class StagedJob(PanelJob):
    """A call takes all its GPU memory at once, so it cannot run short once it has written."""

    def __init__(self, cut: HostPanels, gpu: int, fallback: Job | None) -> None:
        self._device, self._gpu, self._fallback = open_gpu(gpu), gpu, fallback
        self._offsets, self._scratch_offset = _offsets(cut)
        super().__init__(cut, self._on_staged)
        self._bytes = self._scratch_offset + max(
            job.choice.scratch_bytes for job in self._jobs.values()
        )

    def _on_staged(self, panel: Request) -> Job:
        a, b, out = map(_staged, (panel.a, panel.b, panel.out))
        left = panel.memory_limit and panel.memory_limit - self._scratch_offset
        staged = replace(panel, a=a, b=b, out=out, memory_limit=left)
        return KernelJob(staged, self._device, self._gpu, _ADDRESSES, (_ADDRESSES,) * 3)

    def _sibling(self, cut: HostPanels) -> Job:
        return StagedJob(cut, self._gpu, self._fallback)

    def _fill(self, a: Any, b: Any, out: Any, scalars: Scalars) -> None:
        with contextlib.ExitStack() as stack:
            try:
                places = stack.enter_context(self._allocated())
            except MemoryError:
                self._leaner().run(a, b, out, scalars)
            else:
                self._multiply(self.cut.views(a, b, out), scalars, places)

    @contextlib.contextmanager
    def _allocated(self) -> Iterator[Places]:
        device, stream = self._device, VIEWS.current_stream(self._gpu)
        if self._bytes > device.kept_bytes and self._bytes > device.free_bytes():
            raise MemoryError  # Trying would take all that is free, for a while, from others.
        memory = device.allocate(self._bytes, stream)
        token = _scratch.set(memory.pointer + self._scratch_offset)
        try:
            device.synchronize(stream)  # Only now is the memory there for other streams.
            addresses = [[memory.pointer + offset for offset in side] for side in self._offsets]
            yield _GpuPlaces(device, stream, addresses)
        finally:
            _scratch.reset(token)
            del memory
            device.synchronize(stream)  # The pool gives back what it may not keep.

    def _leaner(self) -> Job:
        free = self._device.free_bytes()
        budget = min(self._bytes // 2, free * 3 // 4)
        if free >= _LEAST_FREE_BYTES and budget >= LEAST_BUDGET:
            return staged_job(replace(self.request, memory_limit=budget), self._gpu, self._fallback)
        if self._fallback is None:
            raise MemoryError(
                f"{self.device_name} has only {format_bytes(free)} free: free some memory, "
                "or use device='cpu'"
            )
        return self._fallback
