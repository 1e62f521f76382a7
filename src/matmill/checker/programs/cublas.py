"""cuBLAS's products, by NumPy, for programs that compare their kernel with it."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from matmill.checker.products.model import A, Array, B, C, Product
from matmill.checker.products.verdicts import Pointer
from matmill.checker.programs.memory import EVER_WRITTEN, CallError
from matmill.checker.programs.runtime import CALLS, LOW, Runtime, call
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
    r: Runtime, _: int, a_turned: int, b_turned: int, m: int, n: int, k: int, alpha: int,
    a: int, a_type: int, lda: int, b: int, b_type: int, ldb: int, beta: int,
    c: int, c_type: int, ldc: int, arithmetic: int,
) -> None:  # fmt: skip
    codes = [x & LOW for x in (a_type, b_type, c_type)]
    codes.append(
        arithmetic & LOW if arithmetic & LOW in _TYPES else _SCALARS.get(arithmetic & LOW, 0)
    )
    if not set(codes) <= _TYPES.keys():
        raise ObstacleError(f"{r.line}: cannot run cuBLAS on these types")
    x, y, z, scalar = (DEVICE_DTYPES[_TYPES[code]] for code in codes)
    scales = (r.memory.fetch(at, scalar.itemsize)[0].view(scalar)[0].item() for at in (alpha, beta))
    size, layout = (
        Size(m & LOW, k & LOW, n & LOW),
        (not a_turned & LOW, not b_turned & LOW, True),
    )
    product = Product(
        size,
        ("A", "B", "C"),
        (x, y, z),
        layout,
        (lda & LOW, ldb & LOW, ldc & LOW),
        (False, False),
        *scales,
    )
    if not product.fits([2**62] * 3):
        raise CallError(
            "bad-call",
            "a leading dimension is less than its matrix's rows",
            "cuBLAS is column-major.",
        )
    pointers = [Pointer(at, product.dtypes[i], product.span(i)) for i, at in enumerate((a, b, c))]
    found = [
        r.memory.span(at, count * dtype.itemsize, name)[0]
        for (at, dtype, count), name in zip(pointers, "ABC", strict=True)
    ]
    buffers = [each for each in found if each]
    if len(buffers) < 3:
        raise CallError(
            "host-pointer", "a matrix is in the host's memory", "Pass memory from cudaMalloc."
        )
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
        whole |= np.full(flags.shape[1], Flag.INITIALISED | EVER_WRITTEN, np.uint8).view(
            whole.dtype
        )


def _of_one_type(code: int) -> Callable[..., int | None]:
    def multiply(
        r: Runtime,
        _: int,
        a_turned: int,
        b_turned: int,
        m: int,
        n: int,
        k: int,
        alpha: int,
        a: int,
        lda: int,
        b: int,
        ldb: int,
        beta: int,
        c: int,
        ldc: int,
    ) -> int | None:
        return CALLS["cublasGemmEx"](
            r,
            0,
            a_turned,
            b_turned,
            m,
            n,
            k,
            alpha,
            a,
            code,
            lda,
            b,
            code,
            ldb,
            beta,
            c,
            code,
            ldc,
            code,
        )

    return multiply


CALLS.update({f"cublas{letter}gemm": _of_one_type(code) for code, letter in enumerate("SDH")})
