"""NVIDIA's cuBLAS, for the floats that it is ahead on. What it cannot read is repacked first."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from pathlib import Path

from matmill.dtypes import FLOAT32, HALVES, DType, is_integer
from matmill.kernels.costs import Traffic, multiplies_per_clock, overlapped
from matmill.kernels.launches import make_kernel, problem_struct
from matmill.kernels.spec import Schedule, Sizes, Spec
from matmill.kernels.tensor_core.packer import (
    Packer,
    Planes,
    check_sizes,
    planes_in_place,
)
from matmill.kernels.tensor_core.packing import Packing
from matmill.kernels.tensor_core.schemes import Scheme
from matmill.kernels.tuned import Family, TunedStrategy, Variant, call_seconds, host_seconds
from matmill.problem import VECTOR_BYTES, Problem, ceil_div, round_up
from matmill.runtime.program import Gemm, GemmOperand, Gpu, Kernel, Launch, int64s
from matmill.strategy import Program, UnsuitableError

_THREADS = 256
_SPLIT_TILE = 128  # The side of its float32 tiles, where it splits K.
# With these, a real or complex Gram diagonal that is left as it is has under 2 eps, RMS.
_CHAIN_TILES, _SHORTEST_PART = (64, 16), 2048
_LONGEST_FLOAT32_PART = 4096  # A much longer chain rounds its smallest squares to nothing.
_HALVES_IN_A_VECTOR = VECTOR_BYTES // 2
_SHORTEST_PADDED_SIDE = 256
_SHORTEST_SYRK_SIDE = 2048  # It never splits K, so its tiles alone must fill the card.
_LONGEST_TRUNCATED_SUM = 64  # As for our own kernels.


@dataclass(frozen=True)
class Cublas(TunedStrategy):
    """One cuBLAS call (single, strided or by pointers), with reduced-precision sums off."""

    name = "cublas"
    summary = "NVIDIA's cuBLAS"
    _reads_nests = True

    def _family(self, spec: Spec) -> Family:
        if not spec.gpu.has_cublas:
            raise UnsuitableError("cuBLAS cannot be loaded here")
        if is_integer(spec.dtype):
            raise UnsuitableError("cuBLAS multiplies only floats")
        out = spec.out
        # Listed pointers must be aligned.
        is_aligned = spec.batch_rank == 1 or out.alignment >= VECTOR_BYTES
        if out.dtype != spec.dtype or not (out.is_pitched and is_aligned):
            raise UnsuitableError("cuBLAS needs an out of the result's type, with whole rows")
        return _Family(spec)


class _Family(Family):
    def __init__(self, spec: Spec) -> None:
        self._spec, self._variant = spec, functools.cache(functools.partial(_Variant, spec))

    @functools.cached_property
    def _padded(self) -> Variant:
        return _Variant(self._spec, False, True, False, False, pads=True)

    def variants(self, sizes: Sizes) -> list[Variant]:
        check_sizes(sizes)
        m, n, k, count, a_count, b_count = sizes
        is_short = k <= _LONGEST_TRUNCATED_SUM
        spec = self._spec
        has_syrk = spec.schedule == Schedule.TRIANGLE and spec.dtype.char in "fdFD"
        by_syrk = has_syrk and count == 1 and m >= _SHORTEST_SYRK_SIDE and not spec.allows_tf32
        ways: list[Variant] = [self._variant(is_short, min(m, n, k) >= 128, False, by_syrk)]
        lines = [
            x for x in spec[:3] if min(x.alignment // 2, x.length_divisor) < _HALVES_IN_A_VECTOR
        ]
        is_odd = spec.dtype in HALVES and lines and spec.batch_rank == 1
        if is_odd and min(m, n, k) >= _SHORTEST_PADDED_SIDE:
            ways.append(self._padded)
        if spec.out_is_stacked and not spec.a.nest_rank and b_count == 1 and a_count == count:
            ways.append(self._variant(is_short, min(m * count, n, k) >= 128, True, False))
        return ways


class _Variant(Variant):
    """With `stacks`, a batch that shares B is repacked as one tall matrix.

    With `pads`, K and N are made whole vectors, and the result goes by way of the scratch.
    """

    is_symmetric, fresh_sum = False, 1

    def __init__(
        self,
        spec: Spec,
        is_short: bool,
        is_large: bool,
        stacks: bool,
        by_syrk: bool,
        pads: bool = False,
    ) -> None:
        self.name = "stacked" if stacks else "padded" if pads else "as it is"
        self._stacks = stacks
        a, b, operand = spec.a, spec.b, spec.dtype
        # Its tensor cores' long sums drift by more than a float32 result allows.
        may_drift = spec.allows_tf32 or is_short
        if spec.dtype == FLOAT32 and a.dtype == b.dtype and a.dtype in HALVES and may_drift:
            operand = a.dtype
        if operand.name == "bfloat16" and spec.gpu.capability < (8, 0):
            raise UnsuitableError("cuBLAS has bfloat16 only from sm_80")
        self._operand, self._by_pointers = operand, spec.batch_rank > 1
        # Large halves are several times slower unaligned. It also counts the length of a line.
        has_whole_lines = all(x.length_divisor >= 8 for x in (a, b) if x.by_rows)
        may_align = operand in HALVES and has_whole_lines and spec.out.alignment >= VECTOR_BYTES
        aligns = self._by_pointers or (may_align and is_large)
        by_syrk &= operand == spec.dtype
        self.schedule = Schedule.TRIANGLE if by_syrk else Schedule.RECTANGLE
        # It conjugates only an operand that it transposes. Packing conjugates the others.
        conjugates = spec.structure.conjugates
        suits = not (conjugates[0] and a.by_rows), not conjugates[1] or b.by_rows
        if by_syrk:  # It reads only A.
            suits = conjugates[0] == (spec.structure.is_hermitian and not a.by_rows), True
        ready = a.dtype == operand and suits[0] and not stacks, b.dtype == operand and suits[1]
        scheme = Scheme(operand.name, operand.itemsize, (1, 1), ready)
        self._packer = Packer(spec, scheme, True, VECTOR_BYTES if aligns else 1)
        out = spec.out
        self._pads_out = pads and min(out.alignment // 2, out.length_divisor) < _HALVES_IN_A_VECTOR
        is_scaled_later = self._pads_out and (spec.has_alpha or spec.has_beta)
        self._stored = FLOAT32 if is_scaled_later else spec.dtype  # So that it is rounded once.
        if pads:
            scheme = scheme._replace(ready=(False, False), k_multiple=_HALVES_IN_A_VECTOR)
            self._packer = Packer(spec, scheme, True, n_multiple=_HALVES_IN_A_VECTOR)
        unpacked = [
            x for x, here in zip(spec[:3], (*self._packer.in_place, True), strict=True) if here
        ]
        is_unaligned = any(x.alignment < VECTOR_BYTES for x in unpacked)
        is_unaligned |= operand in HALVES and not has_whole_lines
        self.cost = _Cost(
            self._packer, operand, is_unaligned and not pads, stacks, by_syrk, self._pads_out
        )

    def parts(self, sizes: Sizes, splits: int) -> int:
        """A low guess. On Hopper, it is seen to split a single matrix's K to fill the card."""
        gpu = self._packer.spec.gpu
        if sizes.matrices > 1 or gpu.capability != (9, 0):
            return 1
        tiles = ceil_div(sizes.m, _CHAIN_TILES[self._operand.kind == "c"]) ** 2
        filling = min(gpu.multiprocessors // tiles, sizes.k // _SHORTEST_PART)
        loses_squares = self._operand.char in "fF" and sizes.k > filling * _LONGEST_FLOAT32_PART
        return 1 if loses_squares else max(1, filling)

    def bind(self, p: Problem, splits: int, seconds: float) -> Program:
        packer, by_pointers = self._packer, self._by_pointers
        packing, out = Packing(packer, p, 0), planes_in_place(p.out, True)
        if max(packing.a.pitch, packing.b.pitch, out.pitch) >= 2**31:
            raise UnsuitableError("cuBLAS counts strides in 32 bits")
        launches, table = [], packing.end
        if packer.launches or by_pointers:
            structs = problem_struct(p), packing.struct()
            launches = packing.launches(structs)
            if by_pointers:
                blocks = ceil_div(p.count, _THREADS)
                launches.append(
                    Launch(self.kernel(True), blocks, _THREADS, (*structs, int64s(table)))
                )

        def described(
            entry: int, name: str, planes: Planes, size: int, across: bool
        ) -> GemmOperand:
            is_packed = entry < 2 and not packer.in_place[entry]
            buffer, offset = ("scratch", planes.offset) if is_packed else (name, 0)
            if by_pointers:
                buffer, offset = "scratch", table + 8 * entry * p.count
            stride = planes.matrix_stride * planes.index[0] // size
            is_conjugated = entry < 2 and not is_packed and p.structure.conjugates[entry]
            return GemmOperand(buffer, offset, planes.pitch // size, stride, across, is_conjugated)

        workspace = table + round_up(24 * p.count, 256) * by_pointers
        # What NVIDIA recommends for Hopper and later, and for earlier cards.
        workspace_bytes = (32 if packer.spec.gpu.capability >= (9, 0) else 4) << 20
        size, n, k = self._operand.itemsize, p.n, packer.scheme.line_values(p.k)
        result, after = described(2, "out", out, p.dtype.itemsize, False), list[Launch]()
        if self._pads_out:
            n = round_up(n, _HALVES_IN_A_VECTOR)
            result = GemmOperand("scratch", workspace, n, p.m * n, False)
            blocks = min(
                ceil_div(p.count * p.m, _THREADS // 32), 8 * packer.spec.gpu.multiprocessors
            )
            after.append(
                Launch(
                    self.kernel(False), blocks, _THREADS, (problem_struct(p), int64s(workspace, n))
                )
            )
            workspace += round_up(p.count * p.m * n * self._stored.itemsize, 256)
        gemm = Gemm(
            (p.m * p.count, n, k, 1) if self._stacks else (p.m, n, k, p.count),
            (
                described(0, "a", packing.a, size, packer.across[0]),
                described(1, "b", packing.b, size, packer.across[1]),
                result,
            ),
            self._operand,
            self._stored,
            by_pointers,
            p.allows_tf32,
            (p.has_alpha or p.has_beta) and not after,
            (workspace, workspace_bytes),
            ("herk" if p.structure.is_hermitian else "syrk") if self.schedule else "",
            len(after),
        )
        return Program(p, (*launches, *after), seconds, workspace + workspace_bytes, gemm)

    def _make_kernel(self, lists_addresses: bool) -> Kernel:
        source = Path(__file__).with_name("pointers.cu" if lists_addresses else "unpad.cu")
        constants = {**self._packer.constants, "Stored": self._stored}
        return make_kernel(source, self._packer.spec, _THREADS, constants)


def multiply_seconds(dtype: DType, gpu: Gpu, allows_tf32: bool) -> float:
    """On large aligned products."""
    rates, clocks = gpu.rates, gpu.multiprocessors * gpu.clock
    if dtype in HALVES or (allows_tf32 and gpu.capability >= (8, 0)):
        size = dtype.itemsize * (2 if dtype.kind == "c" else 1)
        return rates.cublas_half_issue * size / (2 * rates.half_tensor_lanes * clocks)
    is_double = dtype.char in "dD"
    issue = rates.cublas_float64_issue if is_double else rates.cublas_float32_issue
    if dtype.kind == "c":
        issue *= rates.cublas_complex128_issue if is_double else rates.cublas_complex64_issue
    return issue / (multiplies_per_clock(dtype, gpu, on_tensor_cores=True) * clocks)


class _Cost:
    def __init__(
        self,
        packer: Packer,
        operand: DType,
        is_unaligned: bool,
        stacks: bool,
        by_syrk: bool,
        pads_out: bool,
    ) -> None:
        spec, gpu, rates = packer.spec, packer.spec.gpu, packer.spec.gpu.rates
        is_half = operand in HALVES
        self._gpu, self._stacks, self._packing = gpu, stacks, packer.cost
        self._tile = 64 if is_half else 32
        self._epilogue = rates.cublas_half_epilogue if is_half else rates.cublas_float32_epilogue
        if operand.char in "dD":
            self._epilogue = rates.cublas_float64_epilogue
        self._multiply = multiply_seconds(operand, gpu, spec.allows_tf32) / (1 + by_syrk)
        if is_half and is_unaligned:
            self._multiply *= rates.cublas_unaligned_half_issue
        elif is_unaligned and operand.char == "d":
            self._multiply *= rates.cublas_unaligned_float64_issue
        self._short_k = rates.cublas_short_k_issue if is_half else 1
        self.multiply_seconds = 0.0  # Its one estimate is as quick as a bound.
        self._chain = 0.0
        if operand.char in "fF" and not spec.allows_tf32:  # On ordinary cores.
            self._chain = rates.cublas_float32_chain_clocks / gpu.clock
        elif operand.char in "dD":
            self._chain = rates.cublas_float64_chain_clocks / gpu.clock
        out = spec.dtype.itemsize * (1 + is_unaligned * rates.cublas_unaligned_traffic)
        reading = rates.cublas_unaligned_half_traffic if is_half and is_unaligned else 1
        read = operand.itemsize * reading
        self._traffic = Traffic.of(spec, rates.cublas_traffic, (read, read, out))
        self._unpadding = pads_out * 2 * spec.dtype.itemsize * rates.pack_traffic / gpu.bandwidth
        self._host = host_seconds(
            rates, packer.launches + (spec.batch_rank > 1) + pads_out, uses_cublas=True
        )

    def estimates(self, sizes: Sizes) -> list[tuple[float, float, int]]:
        (m, n, k, count, _, _), gpu, tile = sizes, self._gpu, self._tile
        serial = gpu.rates.cublas_seconds + self._packing.seconds(sizes)
        serial += count * m * n * self._unpadding
        if self._stacks:
            m, count = m * count, 1
            sizes = Sizes(m, n, k, 1, 1, 1)
        results = count * (m + -m % tile) * (n + -n % tile)
        padded = results * (k + self._epilogue)
        # With few waves of tiles, the last is part empty. A single matrix gets more from a long K.
        waves = results / (gpu.multiprocessors * gpu.rates.cublas_wave_results)
        waves *= 1 + (count == 1) * k / gpu.rates.cublas_wave_k
        padded *= 1 + gpu.rates.cublas_tail / (1 + waves)
        long_sum = gpu.rates.cublas_split_k_seconds * math.sqrt(k)
        moving = self._traffic.seconds(sizes)
        if m == 1 or n == 1:  # It has kernels of their own for vectors.
            padded /= 5
            moving *= gpu.rates.cublas_vector_caution
        else:
            # It splits K for a single matrix, which fills the card unless its tiles are part empty.
            filled = results / (gpu.multiprocessors * gpu.rates.cublas_split_results)
            filled *= min(m, n) < _SPLIT_TILE
            long_sum += k * self._chain * (1 if count > 1 else min(1, filled))
        each_matrix = gpu.rates.cublas_matrix_clocks * count / (gpu.multiprocessors * gpu.clock)
        each_matrix *= self._short_k if k <= _HALVES_IN_A_VECTOR else 1
        device = serial + overlapped(padded * self._multiply, moving, each_matrix, long_sum)
        return [(call_seconds(self._host, device), device, 1)]
