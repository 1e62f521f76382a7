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
from matmill.runtime.cuda.cublas_lt import CublasLt, Types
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
_ALLOCATION_FAILED, _INVALID_VALUE, _NOT_SUPPORTED = 3, 7, 15

_pointer = c_void_p.from_param
_long = c_longlong.from_param


@functools.cache
def _types(operand: DType, result: DType, allows_tf32: bool) -> Types:
    """Only a pedantic one keeps its precision under settings such as NVIDIA_TF32_OVERRIDE=1."""
    if allows_tf32:
        compute = _COMPUTE_TF32
    elif operand in HALVES:  # Pedantic would keep them off the tensor cores.
        compute = _COMPUTE_32F
    elif result.char in "dD":  # Pedantic is up to a quarter slower, and only emulation needs it.
        compute = _COMPUTE_64F + _PEDANTIC * any(x.startswith("CUBLAS_EMULAT") for x in os.environ)
    else:
        compute = _COMPUTE_32F + _PEDANTIC
    scalar = accumulator(result)
    unscaled = scalar.type(1).tobytes().ljust(32, b"\0")
    numbers = _TYPES[operand.name], _TYPES[result.name], compute, _TYPES[scalar.name]
    return Types(*numbers, unscaled, result.kind == "c")


def _unpacked(gemm: Gemm, call: bytes) -> tuple[Types, list[int], bytes]:
    """With the addresses of a, b, out and the workspace, and then alpha and beta."""
    types = _types(gemm.operand_dtype, gemm.result_dtype, gemm.allows_tf32)
    *buffers, scalars = CALL.unpack(call)
    addresses = [buffers[BUFFERS.index(x.buffer)] + x.offset for x in gemm.operands]
    addresses.append(buffers[-1] + gemm.workspace[0])
    return types, addresses, scalars if gemm.is_scaled else types.unscaled


class CublasHandle:
    """One handle for one GPU. Raises DeviceError where the library is missing."""

    def __init__(self, current: Callable[[], AbstractContextManager[None]]) -> None:
        try:
            from cuda.pathfinder import load_nvidia_dynamic_lib

            lower, self._library = (
                ctypes.CDLL(load_nvidia_dynamic_lib(x).abs_path) for x in ("cublasLt", "cublas")
            )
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
        self._lower = CublasLt(lower, self._handle, self._check)

    def load(self, gemm: Gemm) -> Runner:
        prepared, multiply, current = self._prepared, self._lower.multiply, self._current

        def run(call: bytes, stream: int) -> None:
            with current():
                arguments = prepared(gemm, call, stream)
                status = multiply(*arguments) if arguments else _NOT_SUPPORTED
                if status in (_INVALID_VALUE, _NOT_SUPPORTED):  # Nothing has been written.
                    self._run_whole(gemm, call, stream)
                elif status:
                    self._check(status)

        return run

    def needs_workspace(self, gemm: Gemm, alignments: tuple[int, int, int]) -> bool:
        types = _types(gemm.operand_dtype, gemm.result_dtype, gemm.allows_tf32)
        with self._current():
            kernel = self._lower.kernel(gemm, types, alignments)
        return not kernel or kernel.workspace_bytes > 0

    def _arguments(self, gemm: Gemm, call: bytes, stream: int) -> tuple[Any, ...] | None:
        return self._lower.arguments(gemm, *_unpacked(gemm, call), stream)

    def _run_whole(self, gemm: Gemm, call: bytes, stream: int) -> None:
        """What the lower layer does not take, or refuses."""
        types, (*addresses, workspace), scalars = _unpacked(gemm, call)
        with self._lock:
            if self._bound != (stream, workspace):
                self._bind(stream, workspace, workspace and gemm.workspace[1])
            way = self._triangle if gemm.triangle else self._rectangle
            self._check(way(gemm, types, list(map(_pointer, addresses)), scalars))

    def _rectangle(self, gemm: Gemm, types: Types, pointers: list[Any], scalars: bytes) -> Any:
        m, n, k, count = gemm.sizes
        a, b, out = (
            [pointer, dtype, x.pitch] + [_long(x.stride)] * (not gemm.by_pointers)
            for x, pointer, dtype in zip(
                gemm.operands, pointers, (types.operand, types.operand, types.result), strict=True
            )
        )
        name = "cublasGemmBatchedEx" if gemm.by_pointers else "cublasGemmStridedBatchedEx"
        return getattr(self._library, name)(
            self._handle, *gemm.operations, n, m, k, scalars[:16], *b, *a, scalars[16:], *out,
            count, types.compute, _DEFAULT_ALGORITHM,
        )  # fmt: skip

    def _triangle(self, gemm: Gemm, types: Types, pointers: list[Any], scalars: bytes) -> Any:
        (m, _, k, _), (a, _, out), library = gemm.sizes, gemm.operands, self._library
        update = getattr(library, f"cublas{_PREFIXES[gemm.result_dtype.char]}{gemm.triangle}_v2")
        operation = 0 if a.across else 2 if gemm.triangle == "herk" else 1
        mode = _PEDANTIC_MATH * (types.compute % 2 == _PEDANTIC)  # These take no such type.
        library.cublasSetMathMode(self._handle, _NO_REDUCED_PRECISION_SUMS | mode)
        try:
            return update(
                self._handle, _UPPER, operation, m, k,
                scalars[:16], pointers[0], a.pitch, scalars[16:], pointers[2], out.pitch,
            )  # fmt: skip
        finally:
            library.cublasSetMathMode(self._handle, _NO_REDUCED_PRECISION_SUMS)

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
