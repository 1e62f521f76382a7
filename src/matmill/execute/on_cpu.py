"""What surrounds a CPU strategy: compile costs, vectors, empty sums, overlap, alpha and beta."""

from __future__ import annotations

import contextvars
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from matmill.arrays.numpy_arrays import address_of
from matmill.devices.cpu import this_cpu
from matmill.dtypes import HALVES, accumulator, as_scalar, scaling_dtype
from matmill.errors import DeviceError
from matmill.execute.job import Job, Request, Scalars
from matmill.planner import Choice, choose_for_cpu
from matmill.strategies.base import CpuStrategy
from matmill.strategies.cpu.compiled import CompiledStrategy
from matmill.strategies.cpu.kernel import Kernel
from matmill.strategies.cpu.residues import combine

# A kernel takes 0.3 to 2 s to compile, once for each machine, and under 0.1 s to load. One call
# alone must save about that much. Calls that recur are likely to go on, so they need save less.
_SAVED_BY_ONE_CALL = 0.5
_SAVED_BY_REPEATS = 0.01
# A kernel rounds floats differently from BLAS, so they take it from the first call or never.
_SAVED_BY_A_FLOAT_CALL = 0.003

_HUGE_PAGE = 2 << 20
_ALWAYS_FRESH_BYTES = 32 << 20  # malloc reuses smaller blocks, whose pages do not fault again.

_seconds_forgone: defaultdict[Kernel, float] = defaultdict(float)  # By not having each kernel.

# No device warns of overflow or NaN, and BLAS raises flags for values it never uses. Running in a
# copy of this costs a tenth of what `np.errstate` does.
_QUIET = contextvars.Context()
_QUIET.run(np.seterr, all="ignore")


class CpuJob(Job):
    device_name = "cpu"

    def __init__(self, request: Request) -> None:
        self.request = request
        problem = request.problem()
        self._best = choose_for_cpu(problem, this_cpu(), request.strategy)
        self._take(self._best)
        self._awaited: Kernel | None = None  # The best choice's kernel, until it is repaid.
        if isinstance(self._best.strategy, CompiledStrategy) and request.strategy is None:
            self._do_without_kernels("it is faster, but by too little to repay loading its kernel")
            self._saving = self.choice.seconds - self._best.seconds
            if request.is_exact:
                self._awaited = self._best.strategy._work(problem).kernel
                self._take_best_if_repaid()
            elif self._saving >= _SAVED_BY_A_FLOAT_CALL:
                self._take(self._best)
        self._is_small = request.out.nbytes < _ALWAYS_FRESH_BYTES
        # Indices that give all three the same number of axes, of which the last two are a matrix.
        has_rows, has_cols = len(request.a.shape) > 1, len(request.b.shape) > 1
        rows, cols = (slice(None) if has else None for has in (has_rows, has_cols))
        rank = len(request.out.shape) + (not has_rows) + (not has_cols)
        self._as_a = (*[None] * (rank - max(2, len(request.a.shape))), ..., rows, slice(None))
        self._as_b = (*[None] * (rank - max(2, len(request.b.shape))), ..., slice(None), cols)
        self._as_out = (..., rows, cols)

    def run(self, a: Any, b: Any, out: Any, scalars: Scalars) -> Any:
        if shortcut := self._shortcut:
            if out is None:
                spec = self.request.out
                out = np.empty(spec.shape, spec.dtype)
            _QUIET.copy().run(shortcut, a, b, out)
        else:
            out = self._run_in_steps(a, b, out, scalars)
        if kernel := self._awaited:
            _seconds_forgone[kernel] += self._saving
            self._take_best_if_repaid()
        return out

    @np.errstate(all="ignore")
    def _run_in_steps(self, a: Any, b: Any, out: Any, scalars: Scalars) -> NDArray[Any]:
        spec, dtype = self.request.out, self.request.dtype
        if out is None and scalars is None:
            return self._product(a, b, self._new_result())
        if scalars is None and spec.dtype == dtype:
            if not (np.may_share_memory(out, a) or np.may_share_memory(out, b)):
                return self._product(a, b, out)
            np.copyto(out, self._product(a, b, np.empty_like(out)))
            return np.asarray(out)
        # A half that is scaled into its own type is rounded once, at the end.
        unrounded = dtype in HALVES and spec.dtype == dtype
        value = self._product(
            a, b, np.empty(spec.shape, accumulator(dtype) if unrounded else dtype)
        )
        if scalars is not None:
            value = self._scale(value, out, *scalars)
        if out is None:
            return value.astype(dtype, copy=False)
        np.copyto(out, value, casting="unsafe")
        return np.asarray(out)

    def _new_result(self) -> NDArray[Any]:
        spec = self.request.out
        if self._is_small or not isinstance(self.choice.strategy, CompiledStrategy):
            return np.empty(spec.shape, spec.dtype)
        # Kernels run at the speed of memory, so faults on ragged ends would cost a quarter more.
        block = np.empty(spec.nbytes + 2 * _HUGE_PAGE, np.uint8)
        return np.ndarray(spec.shape, spec.dtype, block, -address_of(block) % _HUGE_PAGE)

    def _product(self, a: NDArray[Any], b: NDArray[Any], out: NDArray[Any]) -> NDArray[Any]:
        if not (a.size and out.size):
            out[...] = 0
            return out
        work = a[self._as_a], b[self._as_b], out[self._as_out]
        try:
            self._multiply(*work)
        except DeviceError as error:
            if self.request.strategy:
                raise
            self._do_without_kernels(str(error))
            self._multiply(*work)
        return out

    def _multiply(self, a: NDArray[Any], b: NDArray[Any], out: NDArray[Any]) -> None:
        if modulus := self.request.modulus:
            self.choice.strategy._multiply_modulo(a, b, modulus, out)
        else:
            self.choice.strategy._multiply(a, b, self.request.dtype, out)

    def _take(self, choice: Choice[CpuStrategy]) -> None:
        p = choice.problem
        is_bare = p.out.dtype == p.dtype and not (p.has_alpha or p.has_beta or p.modulus)
        # Objects run their own code, which needs the caller's context.
        has_objects = any(x.dtype.hasobject for x in (p.a, p.b, p.out))
        suits = is_bare and p.multiplications and not has_objects
        self.choice, self._shortcut = choice, choice.strategy._shortcut(p) if suits else None

    def _do_without_kernels(self, why: str) -> None:
        self._take(choose_for_cpu(self._best.problem, this_cpu(), None, why))

    def _take_best_if_repaid(self) -> None:
        kernel = self._awaited
        if kernel and (
            self._saving >= _SAVED_BY_ONE_CALL or _seconds_forgone[kernel] >= _SAVED_BY_REPEATS
        ):
            self._take(self._best)
            self._awaited = None

    def _scale(self, value: NDArray[Any], out: Any, alpha: Any, beta: Any) -> NDArray[Any]:
        if modulus := self.request.modulus:
            terms = [(int(alpha), value), (int(beta), out)]
            return combine(terms[: 1 + self.request.has_beta], modulus, value)
        dtype = scaling_dtype(self.request.dtype, self.request.out.dtype)
        value = value.astype(dtype, copy=False)
        if self.request.has_alpha:
            value *= as_scalar(alpha, dtype)
            if dtype.kind == "c" and self.request.dtype.kind != "c":
                value.imag = 0  # Not Inf · 0.
        if self.request.has_beta:  # In buffered pieces, so that beta * out is never held whole.
            flags: Any = ["external_loop", "buffered", "refs_ok", "zerosize_ok"]
            access: Any = [["readwrite"], ["readonly"]]
            with np.nditer([value, out], flags, access, [dtype] * 2, casting="unsafe") as pieces:
                for new, old in pieces:
                    new += as_scalar(beta, dtype) * old
        return value
