"""cuBLAS, found by cuda-pathfinder and called through ctypes."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from ctypes import c_char_p, c_int, c_longlong, c_size_t, c_void_p
from typing import Any

from matmill.dtypes import HALVES, accumulator
from matmill.errors import DeviceError
from matmill.runtime.program import BUFFERS, CALL, Gemm, Runner

# From library_types.h and cublas_api.h.
_TYPES = {"float32": 0, "float64": 1, "float16": 2, "complex64": 4, "complex128": 5, "bfloat16": 14}
_COMPUTE_32F, _COMPUTE_32F_PEDANTIC, _COMPUTE_64F_PEDANTIC, _COMPUTE_TF32 = 68, 69, 71, 77
_NO_REDUCED_PRECISION_SUMS = 16
_DEFAULT_ALGORITHM = -1
_ALLOCATION_FAILED = 3


def _compute_type(gemm: Gemm) -> int:
    """Only a pedantic type keeps its precision under settings such as NVIDIA_TF32_OVERRIDE=1."""
    if gemm.allows_tf32:
        return _COMPUTE_TF32
    if gemm.operand_dtype in HALVES:  # Pedantic would keep them off the tensor cores.
        return _COMPUTE_32F
    is_double = gemm.result_dtype.name in ("float64", "complex128")
    return _COMPUTE_64F_PEDANTIC if is_double else _COMPUTE_32F_PEDANTIC


class Cublas:
    """One handle for one GPU. Raises DeviceError where the library is missing."""

    def __init__(self, current: Callable[[], AbstractContextManager[None]]) -> None:
        try:
            from cuda.pathfinder import load_nvidia_dynamic_lib

            self._library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
        except (ImportError, RuntimeError, OSError) as error:
            raise DeviceError(f"cuBLAS did not load: {str(error).splitlines()[0]}") from None
        self._library.cublasGetStatusName.restype = c_char_p
        self._current, self._handle = current, c_void_p()
        self._lock = threading.Lock()  # The stream and the workspace are the handle's state.
        self._bound: tuple[int, int] | None = None
        with current():
            self._check(self._library.cublasCreate_v2(ctypes.byref(self._handle)))
        self._check(self._library.cublasSetMathMode(self._handle, _NO_REDUCED_PRECISION_SUMS))

    def load(self, gemm: Gemm) -> Runner:
        library, handle = self._library, self._handle
        m, n, k, count = gemm.sizes
        a, b, out = gemm.operands
        scalar = accumulator(gemm.result_dtype)
        one_and_zero = scalar.type(1).tobytes().ljust(16, b"\0") + bytes(16)
        compute = _compute_type(gemm)
        function = (
            library.cublasGemmBatchedEx if gemm.by_pointers else library.cublasGemmStridedBatchedEx
        )
        ending: tuple[int, ...] = (count, compute, _DEFAULT_ALGORITHM)
        strided = not gemm.by_pointers and count > 1
        if count == 1 and not gemm.by_pointers:
            function, ending = library.cublasGemmEx, ending[1:]
        arrays: list[tuple[Any, ...]] = [
            (
                BUFFERS.index(x.buffer),
                x.offset,
                _TYPES[dtype.name],
                x.pitch,
                *[c_longlong(x.stride)] * strided,
            )
            for x, dtype in (
                (a, gemm.operand_dtype),
                (b, gemm.operand_dtype),
                (out, gemm.result_dtype),
            )
        ]
        # cuBLAS is column-major, so it is asked for out.T = b.T @ a.T.
        opening = (handle, int(not b.across), int(a.across), n, m, k)
        workspace, workspace_bytes = gemm.workspace

        @functools.lru_cache(16)
        def arguments(call: bytes) -> tuple[int, tuple[Any, ...]]:
            *addresses, scalars = CALL.unpack(call)
            scalars = scalars if gemm.is_scaled else one_and_zero
            x, y, z = ((c_void_p(addresses[i] + offset), *rest) for i, offset, *rest in arrays)
            operands = (scalars[:16], *y, *x, scalars[16:], *z)
            return addresses[-1] + workspace, (*opening, *operands, *ending)

        def run(call: bytes, stream: int) -> None:
            room, values = arguments(call)
            with self._lock, self._current():
                if self._bound != (stream, room):
                    self._bind(stream, room, workspace_bytes)
                if status := function(*values):
                    self._check(status)

        return run

    def _bind(self, stream: int, workspace: int, size: int) -> None:
        self._bound = None
        self._check(self._library.cublasSetStream_v2(self._handle, c_void_p(stream)))
        self._check(
            self._library.cublasSetWorkspace_v2(self._handle, c_void_p(workspace), c_size_t(size))
        )
        self._bound = stream, workspace

    def _check(self, status: Any) -> None:
        if status == _ALLOCATION_FAILED:
            raise MemoryError("the GPU ran out of memory inside cuBLAS: free some, and call again")
        if status:
            name = self._library.cublasGetStatusName(c_int(status)).decode()
            raise DeviceError(f"cuBLAS failed with {name}: try strategy='general'")
