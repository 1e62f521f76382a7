"""One GPU: its facts, its context, its loaded kernels and its memory."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from cuda.bindings import driver

from matmill.errors import DeviceError
from matmill.runtime.cuda import compiler
from matmill.runtime.cuda.cublas import CublasHandle
from matmill.runtime.cuda.launcher import Launcher
from matmill.runtime.cuda.lifetimes import keep_until_done
from matmill.runtime.cuda.pool import has_pools, pool_keeping, spare
from matmill.runtime.cuda.status import check, driver_version
from matmill.runtime.program import LEGACY_STREAM, Gemm, Gpu, Kernel, Launch, Runner

_OLDEST_CAPABILITY = (7, 5)
_MOST_KEPT_BYTES = 1 << 30
_MOST_SHARED = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_ALREADY = contextlib.nullcontext()


def gpu_count() -> int:
    try:
        status = driver.cuInit(0)
    except (RuntimeError, OSError):
        raise DeviceError(
            "no NVIDIA driver was found: install version 530 or later (nvidia-smi must run), "
            "or use device='cpu'"
        ) from None
    check(status, "starting")
    return int(check(driver.cuDeviceGetCount(), "counting GPUs"))


def gpu_of_context() -> int:
    """0 for a thread that has no context yet."""
    gpu_count()
    status, handle = driver.cuCtxGetDevice()
    return 0 if status else int(handle)


def explicit(stream: int) -> int:
    """The bindings take 0 for the thread's own stream, if an environment variable says so."""
    return stream or LEGACY_STREAM


def gpu_holding(pointer: int) -> int:
    gpu_count()
    attribute = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(check(driver.cuPointerGetAttribute(attribute, pointer), "finding an array's GPU"))


def _facts(handle: Any) -> Gpu:
    def attribute(name: str) -> int:
        key = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check(driver.cuDeviceGetAttribute(key, handle), "describing the GPU"))

    model = check(driver.cuDeviceGetName(128, handle), "naming the GPU")
    pins = attribute("GLOBAL_MEMORY_BUS_WIDTH")
    return Gpu(
        model=model.partition(b"\0")[0].decode(),
        capability=(attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")),
        multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
        shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        l2_bytes=attribute("L2_CACHE_SIZE"),
        # Two transfers a clock, of which a copy reaches about nine tenths. Unified memory says 0.
        bandwidth=0.9 * 2e3 * attribute("MEMORY_CLOCK_RATE") * pins / 8 or 2e11,
        clock=1e3 * attribute("CLOCK_RATE"),
        has_cublas=True,  # Loading it is slow, so that waits until a plan wants it.
        most_threads=attribute("MAX_THREADS_PER_BLOCK"),
        most_blocks=(attribute("MAX_GRID_DIM_X"), attribute("MAX_GRID_DIM_Y")),
    )


class CudaDevice:
    def __init__(self, index: int) -> None:
        count = gpu_count()
        if index >= count:
            raise DeviceError(f"there is no cuda:{index}: the last GPU here is cuda:{count - 1}")
        handle = check(driver.cuDeviceGet(index), "opening the GPU")
        self.name, self.gpu = f"cuda:{index}", _facts(handle)
        if self.gpu.capability < _OLDEST_CAPABILITY:
            raise DeviceError(f"{self.gpu.model} is older than sm_75: use device='cpu'")
        compiler.check_fits(driver_version(), self.gpu.capability)
        # The primary context is the one that PyTorch, CuPy and JAX use too.
        self._context = check(driver.cuDevicePrimaryCtxRetain(handle), "starting the GPU")
        self._index = index
        total = check(driver.cuDeviceTotalMem(handle), "describing the GPU")
        self.kept_bytes = min(_MOST_KEPT_BYTES, int(total) // 16)  # Between calls, at most.
        self._kernels: dict[Kernel, tuple[Any, int]] = {}  # With the shared bytes allowed so far.
        self._functions: dict[tuple[str, int], Any] = {}  # Those ready for so many.
        self._launcher = Launcher(self.gpu, self.current)
        self._side_streams: dict[int, list[int]] = {}
        self._loading = threading.Lock()
        self._process = os.getpid()

    def current(self) -> contextlib.AbstractContextManager[None]:
        """Makes this the calling thread's GPU, and puts back whichever it had."""
        status, context = driver.cuCtxGetCurrent()
        return _ALREADY if not status and context == self._context else self._pushed()

    @contextlib.contextmanager
    def _pushed(self) -> Iterator[None]:
        check(driver.cuCtxPushCurrent(self._context), "selecting the GPU")
        try:
            yield
        finally:
            check(driver.cuCtxPopCurrent(), "releasing the GPU")

    def load(
        self, launches: Sequence[Launch], gemm: Gemm | None = None, likely: Iterable[Kernel] = ()
    ) -> Runner:
        try:
            functions = [self._functions[x.kernel.key, x.shared_bytes] for x in launches]
        except KeyError:
            functions = self._load_functions(launches, likely)
        if gemm is None:
            return self._launcher.runner(launches, functions)
        run_gemm, cut = self._cublas.load(gemm), len(launches) - gemm.launches_after
        if not launches:
            return run_gemm
        before = self._launcher.runner(launches[:cut], functions[:cut])
        after = self._launcher.runner(launches[cut:], functions[cut:])

        def run(call: bytes, stream: int) -> None:
            before(call, stream)
            run_gemm(call, stream)
            after(call, stream)

        return run

    def load_foreign(
        self,
        cubin: bytes,
        symbol: str,
        blocks: Sequence[int],
        threads: Sequence[int],
        shared_bytes: int,
        arguments: Sequence[bytes],
    ) -> Callable[[], None]:
        """What queues one launch of a kernel that is not ours, on the default stream."""
        with self.current():
            module = check(driver.cuModuleLoadData(cubin), "loading a kernel")
            function = check(
                driver.cuModuleGetFunction(module, symbol.encode()), "loading a kernel"
            )
            check(
                driver.cuFuncSetAttribute(function, _MOST_SHARED, shared_bytes), "loading a kernel"
            )
        values = (ctypes.c_char_p * len(arguments))(*arguments)

        def queue() -> None:
            with self.current():
                launch = *blocks, *threads, shared_bytes, LEGACY_STREAM, ctypes.addressof(values), 0
                check(driver.cuLaunchKernel(function, *launch), "launching a kernel")

        return queue

    @functools.cached_property
    def _cublas(self) -> CublasHandle:
        return CublasHandle(self.current)

    def start_cublas(self) -> bool:
        try:
            return bool(self._cublas)
        except (DeviceError, MemoryError):
            return False

    def needs_workspace(self, gemm: Gemm, alignments: tuple[int, int, int]) -> bool:
        return self._cublas.needs_workspace(gemm, alignments)

    def _load_functions(self, launches: Sequence[Launch], likely: Iterable[Kernel]) -> list[Any]:
        """A loaded kernel stays loaded: a captured graph may hold it."""
        with self._loading, self.current():
            missing = list({launch.kernel for launch in launches} - self._kernels.keys())
            binaries = compiler.cubins(missing, self.gpu.architecture, likely)
            for kernel, binary in zip(missing, binaries, strict=True):
                doing = f"loading {kernel.source.name}"
                module = check(driver.cuModuleLoadData(binary), doing)
                function = check(driver.cuModuleGetFunction(module, kernel.name.encode()), doing)
                self._kernels[kernel] = function, 0
            for kernel, shared_bytes in ((x.kernel, x.shared_bytes) for x in launches):
                function, allowed = self._kernels[kernel]
                if shared_bytes > allowed:
                    check(
                        driver.cuFuncSetAttribute(function, _MOST_SHARED, shared_bytes),
                        "loading a kernel",
                    )
                    self._kernels[kernel] = function, shared_bytes
                self._functions[kernel.key, shared_bytes] = ctypes.c_void_p.from_param(
                    int(function)
                )
        return [self._functions[x.kernel.key, x.shared_bytes] for x in launches]

    @functools.cached_property
    def _pool(self) -> Any:
        """None where the driver has no pools, as in Windows' TCC mode."""
        return pool_keeping(self.kept_bytes, self._index) if has_pools(self._index) else None

    def free_bytes(self) -> int:
        with self.current():
            free = int(check(driver.cuMemGetInfo(), "measuring free memory"))
            return free if self._pool is None else free + spare(self._pool)

    def pin(self, size: int) -> int:
        """The address of page-locked host memory, which is never freed."""
        with self.current():
            return int(check(driver.cuMemHostAlloc(size, 0), "pinning host memory"))

    def new_stream(self) -> int:
        """One that does not wait for the default stream."""
        with self.current():
            made = driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value)
        return int(check(made, "making a stream"))

    def allocate(self, size: int, stream: int) -> Allocation:
        with self.current():
            if self._pool is None:
                made = driver.cuMemAlloc(max(size, 1))
            else:
                made = driver.cuMemAllocFromPoolAsync(max(size, 1), self._pool, explicit(stream))
        pointer = check(made, "allocating")
        allocation = Allocation(int(pointer))
        weakref.finalize(allocation, self._free, pointer, stream).atexit = False
        return allocation

    def _free(self, pointer: Any, stream: int) -> None:
        if os.getpid() == self._process:
            with self.current():
                if self._pool is None:
                    self.synchronize(stream)
                    check(driver.cuMemFree(pointer), "freeing")
                else:
                    check(driver.cuMemFreeAsync(pointer, explicit(stream)), "freeing")

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        """Between the host and the GPU, either way."""
        with self.current():
            check(driver.cuMemcpyAsync(target, source, size, explicit(stream)), "copying")

    def transfer(self, target: int, source: int, size: int, stream: int) -> None:
        """`copy` and wait, with this GPU current already: each driver call yields the GIL."""
        try:
            check(driver.cuMemcpyAsync(target, source, size, explicit(stream)), "copying")
        finally:  # Even after Ctrl-C, the next thread must find the buffer at rest.
            check(driver.cuStreamSynchronize(explicit(stream)), "waiting for the GPU")

    def read(self, pointer: int, size: int, stream: int) -> bytes:
        landing = ctypes.create_string_buffer(size)
        self.copy(ctypes.addressof(landing), pointer, size, stream)
        self.synchronize(stream)
        return landing.raw

    def synchronize(self, stream: int) -> None:
        with self.current():
            check(driver.cuStreamSynchronize(explicit(stream)), "waiting for the GPU")

    def order(self, earlier: int, later: int) -> None:
        """Makes stream `later` wait for what `earlier` holds now."""
        with self.current():
            event = self._mark(earlier)
            check(driver.cuStreamWaitEvent(explicit(later), event, 0), "ordering streams")
            check(driver.cuEventDestroy(event), "ordering streams")

    def branch(self, stream: int) -> int:
        return self._branches(stream, 1)[0]

    @contextlib.contextmanager
    def fork(self, stream: int, count: int) -> Iterator[Sequence[int]]:
        sides = self._branches(stream, count)
        try:
            yield sides
        finally:
            for side in sides:
                self.order(side, stream)

    def _branches(self, stream: int, count: int) -> list[int]:
        # A side stream stays in a graph's capture until that ends, so each serves one stream only.
        with self._loading:
            sides = self._side_streams.setdefault(stream, [])
            while len(sides) < count:
                sides.append(self.new_stream())
        for side in sides[:count]:
            self.order(stream, side)
        return sides[:count]

    def keep(self, arrays: object, stream: int) -> None:
        """Holds `arrays` until the stream's work so far is done, with no wait here."""
        if not self.is_capturing(stream):
            with self.current():
                keep_until_done(arrays, self._mark(stream), self._pushed())

    def is_capturing(self, stream: int) -> bool:
        with self.current():
            capture = check(driver.cuStreamIsCapturing(explicit(stream)), "inspecting the stream")
        return bool(capture != driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE)

    def _mark(self, stream: int) -> Any:
        flags = driver.CUevent_flags
        quiet = flags.CU_EVENT_DISABLE_TIMING | flags.CU_EVENT_BLOCKING_SYNC
        event = check(driver.cuEventCreate(quiet), "making an event")
        check(driver.cuEventRecord(event, explicit(stream)), "recording an event")
        return event


class Allocation:
    """Device memory, freed in its stream's order when this is dropped."""

    def __init__(self, pointer: int) -> None:
        self.pointer = pointer
