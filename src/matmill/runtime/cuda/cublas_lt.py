"""cuBLAS's own lower layer, whose choice of a kernel can be kept.

`cublasGemmEx` looks for a kernel at each call, and takes 400 µs to find one for a new shape.
"""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable
from ctypes import c_size_t, c_void_p
from typing import Any, NamedTuple

from matmill.problem import alignment_of
from matmill.runtime.program import Gemm

# From cublasLt.h.
_TRANSPOSES = 3, 4
_BATCH_COUNT, _BATCH_STRIDE = 5, 6
_WORKSPACE_BYTES, _REDUCTIONS, _ALIGNMENTS, _IMPLEMENTATIONS = 1, 3, (5, 6, 7, 8), 12
_IN_PLACE, _IN_COMPUTE_TYPE = 1, 2
_GAUSSIAN = 1 << 32
_WORKSPACE_WORD = 8  # Of a cublasLtMatmulHeuristicResult_t.
_OPAQUE_BYTES = 512  # More than any of its descriptors takes.
_ROW_GRAIN = 8  # Every tile is a multiple of this.

_Opaque = ctypes.c_uint64 * (_OPAQUE_BYTES // 8)
_size = c_size_t.from_param
_pointer = c_void_p.from_param


class Types(NamedTuple):
    """As cuBLAS numbers them."""

    operand: int
    result: int
    compute: int
    scalar: int
    unscaled: bytes  # 1 and 0, as scalars.
    is_complex: bool


class Found(NamedTuple):
    algorithm: Any
    workspace_bytes: int


class _Layout(NamedTuple):
    """Column-major matrices."""

    dtype: int
    rows: int
    cols: int
    pitch: int
    matrices: int
    stride: int


def _layouts(gemm: Gemm, types: Types, m: int) -> tuple[_Layout, _Layout, _Layout]:
    """Of b, a and out."""
    (_, n, k, count), (a, b, out) = gemm.sizes, gemm.operands
    return (
        _Layout(types.operand, *((n, k) if b.across else (k, n)), b.pitch, count, b.stride),
        _Layout(types.operand, *((m, k) if a.across else (k, m)), a.pitch, count, a.stride),
        _Layout(types.result, n, m, out.pitch, count, out.stride),
    )


class CublasLt:
    def __init__(self, library: ctypes.CDLL, handle: c_void_p, check: Callable[[int], None]):
        self._library, self._handle, self._check = library, handle, check
        self.multiply = library.cublasLtMatmul
        self._operation = functools.cache(self._make_operation)
        self._layout = functools.lru_cache(8192)(self._make_layout)
        self._kernel = functools.lru_cache(4096)(self._find_kernel)

    def arguments(
        self, gemm: Gemm, types: Types, addresses: list[int], scalars: bytes, stream: int
    ) -> tuple[Any, ...] | None:
        """For `multiply`, given the addresses of a, b, out and the workspace.

        None where it has no kernel.
        """
        a, b, out, workspace = addresses
        kernel = self.kernel(gemm, types, (alignment_of(a), alignment_of(b), alignment_of(out)))
        if kernel is None:
            return None
        x, y, z = map(self._layout, _layouts(gemm, types, gemm.sizes[0]))
        return (
            self._handle, self._operation(gemm.operations, types),
            scalars[:16], _pointer(b), x, _pointer(a), y,
            scalars[16:], _pointer(out), z, _pointer(out), z,
            kernel.algorithm, _pointer(workspace), _size(workspace and kernel.workspace_bytes),
            _pointer(stream),
        )  # fmt: skip

    def kernel(self, gemm: Gemm, types: Types, alignments: tuple[int, int, int]) -> Found | None:
        """For a, b and out that are so aligned."""
        if gemm.triangle or gemm.by_pointers:
            return None
        m, _, _, count = gemm.sizes
        if m > _ROW_GRAIN and count == 1 and not gemm.operands[0].across:
            m += -m % _ROW_GRAIN  # Neighbours share a search.
        layouts = _layouts(gemm, types, m)
        return self._kernel(gemm.operations, types, layouts, alignments, gemm.workspace[1])

    def _descriptor(
        self, kind: str, fields: tuple[Any, ...], attributes: dict[int, bytes]
    ) -> ctypes.Array[Any]:
        made, library = _Opaque(), self._library
        start = getattr(library, f"cublasLt{kind}Init_internal")
        self._check(start(made, _size(_OPAQUE_BYTES), *fields))
        for name, value in attributes.items():
            put = getattr(library, f"cublasLt{kind}SetAttribute")
            self._check(put(made, name, value, _size(len(value))))
        return made

    def _make_operation(self, operations: tuple[int, int], types: Types) -> Any:
        transposes = {x: struct.pack("i", y) for x, y in zip(_TRANSPOSES, operations, strict=True)}
        return self._descriptor("MatmulDesc", (types.compute, types.scalar), transposes)

    def _make_layout(self, x: _Layout) -> Any:
        batch = {
            _BATCH_COUNT: struct.pack("i", x.matrices),
            _BATCH_STRIDE: struct.pack("q", x.stride),
        }
        fields = x.dtype, _size(x.rows), _size(x.cols), _size(x.pitch)
        return self._descriptor("MatrixLayout", fields, batch if x.matrices > 1 else {})

    def _find_kernel(
        self,
        operations: tuple[int, int],
        types: Types,
        layouts: tuple[_Layout, _Layout, _Layout],
        alignments: tuple[int, int, int],
        workspace_bytes: int,
    ) -> Found | None:
        # Partial sums may lie in the result only where that has their type.
        reductions = _IN_COMPUTE_TYPE | _IN_PLACE * (types.result == types.scalar)
        a, b, out = alignments
        wishes = {
            x: struct.pack("I", y) for x, y in zip(_ALIGNMENTS, (b, a, out, out), strict=True)
        }
        wishes[_WORKSPACE_BYTES] = struct.pack("Q", workspace_bytes)
        wishes[_REDUCTIONS] = struct.pack("I", reductions)
        if types.is_complex:  # Gauss's three products add the parts first, which loses a small one.
            wishes[_IMPLEMENTATIONS] = struct.pack("q", ~_GAUSSIAN)
        (x, y, z), kernel, found = map(self._layout, layouts), _Opaque(), ctypes.c_int()
        status = self._library.cublasLtMatmulAlgoGetHeuristic(
            self._handle, self._operation(operations, types), x, y, z, z,
            self._descriptor("MatmulPreference", (), wishes), 1, kernel, ctypes.byref(found),
        )  # fmt: skip
        return None if status or not found.value else Found(kernel, kernel[_WORKSPACE_WORD])
