"""cuBLAS, found by cuda-pathfinder and called through ctypes."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from ctypes import c_char_p, c_int, c_longlong, c_size_t, c_void_p
from typing import Any

from matmill.dtypes import HALVES, DType, accumulator
from matmill.errors import DeviceError
from matmill.runtime.program import BUFFERS, CALL, Gemm, Runner

# From library_types.h and cublas_api.h.
_TYPES = {"float32": 0, "float64": 1, "float16": 2, "complex64": 4, "complex128": 5, "bfloat16": 14}
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_TF32 = 68, 70, 77
_PEDANTIC = 1  # Added to either of the first two.
_NO_REDUCED_PRECISION_SUMS = 16
_PEDANTIC_MATH = 2
_DEFAULT_ALGORITHM = -1
_UPPER = 1
_PREFIXES = {"f": "S", "d": "D", "F": "C", "D": "Z"}
_ALLOCATION_FAILED = 3

_pointer = c_void_p.from_param
_long = c_longlong.from_param


@functools.cache
def _types(operand: DType, result: DType, allows_tf32: bool) -> tuple[int, int, int, bytes]:
    """Of the operands, the result and the arithmetic; then 1 and 0 as scalars.

    Only a pedantic type keeps its precision under settings such as NVIDIA_TF32_OVERRIDE=1.
    """
    if allows_tf32:
        compute = _COMPUTE_TF32
    elif operand in HALVES:  # Pedantic would keep them off the tensor cores.
        compute = _COMPUTE_32F
    elif result.char in "dD":  # Pedantic is up to a quarter slower, and only emulation needs it.
        compute = _COMPUTE_64F + _PEDANTIC * any(x.startswith("CUBLAS_EMULAT") for x in os.environ)
    else:
        compute = _COMPUTE_32F + _PEDANTIC
    unscaled = accumulator(result).type(1).tobytes().ljust(32, b"\0")
    return _TYPES[operand.name], _TYPES[result.name], compute, unscaled


class CublasHandle:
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
        self._prepared = functools.lru_cache(4096)(self._arguments)  # Addresses recur.
        self._bound: tuple[int, int] | None = None
        with current():
            self._check(self._library.cublasCreate_v2(ctypes.byref(self._handle)))
        self._check(self._library.cublasSetMathMode(self._handle, _NO_REDUCED_PRECISION_SUMS))

    def load(self, gemm: Gemm) -> Runner:
        def run(call: bytes, stream: int) -> None:
            workspace, function, arguments = self._prepared(gemm, call)
            with self._lock, self._current():
                if self._bound != (stream, workspace):
                    self._bind(stream, workspace, gemm.workspace[1])
                if status := function(*arguments):
                    self._check(status)

        return run

    def _arguments(self, gemm: Gemm, call: bytes) -> tuple[int, Any, list[Any]]:
        """The workspace's address, the function to call, and what to call it with."""
        (m, n, k, count), (a, b, out) = gemm.sizes, gemm.operands
        operand, result, compute, unscaled = _types(
            gemm.operand_dtype, gemm.result_dtype, gemm.allows_tf32
        )
        *addresses, scalars = CALL.unpack(call)
        scalars = scalars if gemm.is_scaled else unscaled
        workspace = addresses[-1] + gemm.workspace[0]
        if gemm.triangle:
            return workspace, *self._triangle(gemm, addresses, scalars, compute % 2 == _PEDANTIC)
        function = self._library.cublasGemmEx
        if gemm.by_pointers:
            function = self._library.cublasGemmBatchedEx
        elif count > 1:
            function = self._library.cublasGemmStridedBatchedEx
        # cuBLAS is column-major, so it is asked for out.T = b.T @ a.T.
        operations = (not b.across) + b.is_conjugated, a.across + a.is_conjugated
        arguments = [self._handle, *operations, n, m, k, scalars[:16]]
        for x, dtype in ((b, operand), (a, operand), (out, result)):
            if x is out:
                arguments.append(scalars[16:])
            arguments += _pointer(addresses[BUFFERS.index(x.buffer)] + x.offset), dtype, x.pitch
            if count > 1 and not gemm.by_pointers:
                arguments.append(_long(x.stride))
        if count > 1 or gemm.by_pointers:
            arguments.append(count)
        arguments += compute, _DEFAULT_ALGORITHM
        return workspace, function, arguments

    def _triangle(
        self, gemm: Gemm, addresses: list[int], scalars: bytes, is_pedantic: bool
    ) -> tuple[Any, list[Any]]:
        (m, _, k, _), (a, _, out), library = gemm.sizes, gemm.operands, self._library
        update = getattr(library, f"cublas{_PREFIXES[gemm.result_dtype.char]}{gemm.triangle}_v2")
        at_a, at_out = (_pointer(addresses[BUFFERS.index(x.buffer)] + x.offset) for x in (a, out))
        operation = 0 if a.across else 2 if gemm.triangle == "herk" else 1

        def pedantically(*arguments: Any) -> Any:  # These take no type of arithmetic.
            library.cublasSetMathMode(self._handle, _NO_REDUCED_PRECISION_SUMS | _PEDANTIC_MATH)
            try:
                return update(*arguments)
            finally:
                library.cublasSetMathMode(self._handle, _NO_REDUCED_PRECISION_SUMS)

        shape = self._handle, _UPPER, operation, m, k
        arguments = [*shape, scalars[:16], at_a, a.pitch, scalars[16:], at_out, out.pitch]
        return pedantically if is_pedantic else update, arguments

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
