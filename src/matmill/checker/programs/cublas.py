"""cuBLAS's products, by NumPy, for programs that compare their kernel with it."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from matmill.checker.products.model import A, Array, B, C, Product
from matmill.checker.products.pointers import Pointer
from matmill.checker.programs.memory import EVER_WRITTEN, CallError
from matmill.checker.programs.runtime import Int32, Runtime, call
from matmill.checker.report import ObstacleError
from matmill.checker.settings import Size
from matmill.dtypes import DEVICE_DTYPES
from matmill.runtime.emulator.abi import Flag
from matmill.runtime.emulator.machine import Buffer

_TYPES = {0: "float32", 1: "float64", 2: "float16", 3: "int8", 10: "int32", 14: "bfloat16"}
_SCALARS = {64: 2, 65: 2, 70: 1, 71: 1, 72: 10, 73: 10}  # By cublasComputeType_t; else float32.

call("cublasDestroy cublasSetMathMode cublasSetStream")(lambda r: None)


@call("cublasGemmEx")
def _multiply(
    r: Runtime, _: int, a_turned: Int32, b_turned: Int32, m: Int32, n: Int32, k: Int32, alpha: int,
    a: int, a_type: Int32, lda: Int32, b: int, b_type: Int32, ldb: Int32, beta: int,
    c: int, c_type: Int32, ldc: Int32, compute: Int32,
) -> None:  # fmt: skip
    codes = a_type, b_type, c_type, compute if compute in _TYPES else _SCALARS.get(compute, 0)
    if not set(codes) <= _TYPES.keys():
        raise ObstacleError(f"{r.line}: cannot run cuBLAS on these types")
    x, y, z, scalar = (DEVICE_DTYPES[_TYPES[code]] for code in codes)
    given = (r.memory.fetch(at, scalar.itemsize)[0].view(scalar)[0].item() for at in (alpha, beta))
    layout, pitches, (first, second) = (not a_turned, not b_turned, True), (lda, ldb, ldc), given
    names = "A", "B", "C"
    product = Product(Size(m, k, n), names, (x, y, z), layout, pitches, alpha=first, beta=second)
    if not product.fits([2**62] * 3):
        message = "a leading dimension is less than its matrix's rows"
        raise CallError("bad-call", message, "cuBLAS is column-major.")
    pointers = [Pointer(at, product.dtypes[i], product.span(i)) for i, at in enumerate((a, b, c))]
    spans = (r.memory.span(at, product.span_bytes(i), names[i]) for i, at in enumerate((a, b, c)))
    if len(buffers := [found for found, _ in spans if found]) < 3:
        message = "a matrix is in the host's memory"
        raise CallError("host-pointer", message, "Pass memory from cudaMalloc.")
    Multiplier().write(product, pointers, buffers)


class Multiplier:
    """Does a kernel's work by NumPy. A program that times a kernel repeats it on one A and B."""

    def __init__(self) -> None:
        self._last: tuple[Product, Array, Array, Array] | None = None

    def write(self, product: Product, pointers: list[Pointer], buffers: list[Buffer]) -> None:
        a, b, c = (pointers[which].elements(buffers) for which in (A, B, C))
        last = self._last
        if not (last and last[0] == product and all(map(np.array_equal, last[1:3], (a, b)))):
            last = self._last = product, a.copy(), b.copy(), product.sums(a, b, exactly=False)
        product.view(C, c)[:] = product.finished(last[3], product.view(C, c))
        flags = pointers[C].flags(buffers)
        whole = product.view(C, flags.reshape(-1).view(f"u{flags.shape[1]}"))
        marks = np.full(flags.shape[1], Flag.INITIALISED | EVER_WRITTEN, np.uint8)
        whole |= marks.view(whole.dtype)


def _of_one_type(code: int) -> Callable[..., None]:
    def multiply(
        r: Runtime, _: int, a_turned: Int32, b_turned: Int32, m: Int32, n: Int32, k: Int32,
        alpha: int, a: int, lda: Int32, b: int, ldb: Int32, beta: int, c: int, ldc: Int32,
    ) -> None:  # fmt: skip
        operands = a, code, lda, b, code, ldb, beta, c, code, ldc
        _multiply(r, 0, a_turned, b_turned, m, n, k, alpha, *operands, code)

    return multiply


for _code, _letter in enumerate("SDH"):
    call(f"cublas{_letter}gemm")(_of_one_type(_code))
