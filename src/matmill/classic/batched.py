"""One batched call of cuBLAS."""

from __future__ import annotations

from dataclasses import dataclass, replace

from matmill.classic.single import oriented_like, single
from matmill.dtypes import HALVES
from matmill.kernels.spec import Layout, spec_of
from matmill.kernels.tensor_core.cublas import Cublas, multiply_seconds
from matmill.problem import VECTOR_BYTES, Matrices, Problem, alignment_of
from matmill.runtime.program import GemmOperand, Gpu
from matmill.strategy import ClassicStrategy, Program, UnsuitableError


@dataclass(frozen=True)
class Batched(ClassicStrategy):
    """cuBLAS takes the whole batch: by strides, or for separate matrices by tables of addresses."""

    name = "batched"
    summary = "one batched cuBLAS call"

    def _program(self, problem: Problem, gpu: Gpu, listed: bool = False) -> Program:
        if not listed:
            return Cublas()._program(problem, gpu)
        one = Cublas()._program(single(problem, listed), gpu)
        p, gemm = one.problem, one.gemm
        assert gemm
        if not p.a.dtype == p.b.dtype == gemm.operand_dtype:
            raise UnsuitableError(f"cuBLAS needs separate operands to be {gemm.operand_dtype}")
        on_tensor_cores = gemm.operand_dtype in HALVES or p.allows_tf32
        arrays = zip(("a", "b", "out"), (p.a, p.b.T, p.out), spec_of(p, gpu)[:3], strict=True)
        a, b, out = (_table(*array, on_tensor_cores) for array in arrays)
        gemm = replace(
            gemm,
            sizes=(p.m, p.n, p.k, problem.count),
            operands=(a, b, out),
            by_pointers=True,
            workspace=(0, gemm.workspace[1]),
        )
        seconds = max(one.seconds, problem.multiplications * multiply_seconds(p.dtype, gpu, False))
        return Program(oriented_like(p, problem), (), seconds, gemm.workspace[1], gemm)


def _table(buffer: str, lines: Matrices, layout: Layout, on_tensor_cores: bool) -> GemmOperand:
    size = lines.dtype.itemsize
    across = not layout.by_rows
    x = lines.T if across else lines
    pitch = x.row_stride or x.cols
    if not layout.is_pitched or pitch >= 2**31:
        raise UnsuitableError("cuBLAS needs separate matrices to have whole rows or columns")
    # It cannot see addresses that are on the device, and may take them to be aligned like this.
    assumed = VECTOR_BYTES if on_tensor_cores else alignment_of(pitch * size)
    if x.alignment < assumed:
        raise UnsuitableError(f"cuBLAS needs each matrix to start on a multiple of {assumed} bytes")
    return GemmOperand(buffer, 0, pitch, 0, across)
