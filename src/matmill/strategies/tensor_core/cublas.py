"""NVIDIA's cuBLAS, for the floats that it is ahead on. What it cannot read is repacked first."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path

from matmill.devices.program import Gemm, GemmOperand, Gpu, Launch
from matmill.dtypes import FLOAT32, HALVES, is_integer
from matmill.problem import VECTOR_BYTES, Problem, ceil_div, round_up
from matmill.strategies.base import KernelStrategy, Program, UnsuitableError
from matmill.strategies.cuda.launches import LAUNCH_SECONDS, Split, simplified
from matmill.strategies.cuda.rates import bytes_in_turn, cublas_rate, overlapped
from matmill.strategies.tensor_core.packing import Packing, Planes, as_stored
from matmill.strategies.tensor_core.schemes import Scheme

_THREADS = 256
_LONGEST_TRUNCATED_SUM = 64  # As in floats.cuh.


@dataclass(frozen=True)
class Cublas(KernelStrategy):
    """One cuBLAS call (single, strided or by pointers), with reduced-precision sums off."""

    name = "cublas"
    summary = "NVIDIA's cuBLAS"

    def _program(self, problem: Problem, gpu: Gpu) -> Program:
        if not gpu.has_cublas:
            raise UnsuitableError("cuBLAS cannot be loaded here")
        if is_integer(problem.dtype):
            raise UnsuitableError("cuBLAS multiplies only floats")
        p = simplified(problem)
        follows = p.out.batch_strides == (p.m * p.out.row_stride,)
        may_stack = p.count > 1 and follows and p.b.distinct == 1 and p.a.distinct == p.count
        ways = (_program(p, gpu, stacks) for stacks in {False, may_stack})
        return min(ways, key=lambda program: program.seconds)


def _program(p: Problem, gpu: Gpu, stacks: bool) -> Program:
    """With `stacks`, a batch that shares B is repacked as one tall matrix."""
    operand = p.dtype
    # Its tensor cores' long sums drift by more than a float32 result allows.
    may_drift = p.allows_tf32 or p.k <= _LONGEST_TRUNCATED_SUM
    if p.dtype == FLOAT32 and p.a.dtype == p.b.dtype and p.a.dtype in HALVES and may_drift:
        operand = p.a.dtype
    if operand.name == "bfloat16" and gpu.capability < (8, 0):
        raise UnsuitableError("cuBLAS has bfloat16 only from sm_80")
    by_pointers = len(p.batch) > 1
    # Large halves are several times slower unaligned, and listed pointers must be aligned.
    is_large = min(p.m * p.count**stacks, p.n, p.k) >= 128
    repays = operand in HALVES and is_large and p.k % 8 == 0 and as_stored(p.out)
    alignment = VECTOR_BYTES if repays or by_pointers else operand.itemsize
    out = as_stored(p.out, alignment if by_pointers else p.out.dtype.itemsize)
    if p.out.dtype != p.dtype or out is None:
        raise UnsuitableError("cuBLAS needs an out of the result's type, with whole rows")
    ready = p.a.dtype == operand and not stacks, p.b.dtype == operand
    packing = Packing.of(p, Scheme(operand, (1, 1), ready), gpu, True, alignment)
    if max(packing.a.pitch, packing.b.pitch, out.pitch) >= 2**31:
        raise UnsuitableError("cuBLAS counts strides in 32 bits")

    whole = Split.of(p, 1, 1)
    launches = packing.launches(whole)
    table = packing.spill_offset
    workspace = table + round_up(24 * p.count, 256) * by_pointers
    if by_pointers:
        launches += (_list_pointers(packing, whole, table),)

    def described(name: str, planes: Planes, entry: int) -> GemmOperand:
        buffer, offset = (name, 0) if planes.in_place else ("scratch", planes.offset)
        if by_pointers:
            buffer, offset = "scratch", table + 8 * entry * p.count
        size = (p.dtype if name == "out" else operand).itemsize
        stride = planes.matrix_stride * planes.index[0] // size
        return GemmOperand(buffer, offset, planes.pitch // size, stride, planes.across)

    # What NVIDIA recommends for Hopper and later, and for earlier cards.
    workspace_bytes = (32 if gpu.capability >= (9, 0) else 4) << 20
    gemm = Gemm(
        (p.m * p.count, p.n, p.k, 1) if stacks else (p.m, p.n, p.k, p.count),
        (described("a", packing.a, 0), described("b", packing.b, 1), described("out", out, 2)),
        operand,
        p.dtype,
        by_pointers,
        p.allows_tf32,
        p.has_alpha or p.has_beta,
        (workspace, workspace_bytes),
    )
    seconds = 2.6 * LAUNCH_SECONDS + packing.seconds(True) + _seconds(p, gemm, gpu)
    return Program(p, launches, seconds, workspace + workspace_bytes, gemm)


def _list_pointers(packing: Packing, whole: Split, table: int) -> Launch:
    source, blocks = (
        Path(__file__).with_name("pointers.cu"),
        ceil_div(whole.problem.count, _THREADS),
    )
    structs = packing.fields(), (table,)
    return whole.launch(source, blocks, _THREADS, packing.constants(), structs=structs)


def _seconds(p: Problem, gemm: Gemm, gpu: Gpu) -> float:
    m, n, k, count = gemm.sizes
    halves = gemm.operand_dtype in HALVES
    size, is_vector = gemm.operand_dtype.itemsize, min(m, n) == 1
    is_unaligned = any(x.pitch * size % VECTOR_BYTES for x in gemm.operands)
    if halves and k % 8:  # It also counts the length of a line, whatever the pitch.
        is_unaligned |= not all(x.across for x in gemm.operands[:2])
    tile, overhead = (64, 63) if halves else (32, 20 if size == 4 else 12)
    side = 64 if min(m, n) > tile and (m % 8 or n % 8) else tile
    padded = count * round_up(m, side) * round_up(n, side) * (round_up(k, tile // 4) + overhead)
    if is_vector:  # It has kernels of their own for vectors.
        padded //= 5
    rate = cublas_rate(gemm.operand_dtype, gpu, p.allows_tf32)
    if is_unaligned and halves:
        rate /= 4.5 if all(x.pitch % 2 == 0 for x in gemm.operands) else 6.7
    elif is_unaligned and gemm.operand_dtype.name == "float64":
        rate /= 1.2
    storing = 1.2 if is_unaligned and size == 4 else 0.17 * is_unaligned
    moving = (1.02 * bytes_in_turn(p, gpu) + storing * p.out.stored_bytes) / gpu.bandwidth
    each_matrix = 830 * count / gpu.multiprocessors / gpu.clock
    long_sum = 0.075e-6 * math.sqrt(k)
    if count > 1 and not is_vector:  # In a batch it does not split K.
        long_sum += (
            k * (18 if halves and is_unaligned else 2.4 if halves else 2.1 * size) / gpu.clock
        )
    times = padded / rate, moving, each_matrix, long_sum
    if halves and count == 1:  # Without reduced-precision sums it has fewer ways to split K.
        return 1.1 * overlapped(*times)
    if halves or gemm.operand_dtype.name in ("float64", "complex128"):  # Deeper pipelines.
        return (overlapped(*times) + max(times)) / 2
    return overlapped(*times)
