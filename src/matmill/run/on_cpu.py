"""What surrounds a CPU strategy: compile costs, vectors, empty sums, overlap, alpha and beta."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from matmill.arrays.numpy_arrays import address_of, without_repeats
from matmill.cpu.compiled import CompiledStrategy
from matmill.cpu.kernel import CpuKernel
from matmill.cpu.residues import combine
from matmill.dtypes import HALVES, DType, accumulator, as_scalar, scaling_dtype
from matmill.errors import DeviceError
from matmill.options import Scalars
from matmill.planner import Choice, choose_for_cpu, search_for_cpu
from matmill.run import gram
from matmill.run.job import Job, Request
from matmill.runtime.cpu import this_cpu
from matmill.strategy import CpuStrategy

# A kernel takes 0.3 to 2 s to compile, once for each machine, and under 0.1 s to load. One call
# alone must save about that much. Calls that recur are likely to go on, so they need save less.
_SAVED_BY_ONE_CALL = 0.5
_SAVED_BY_REPEATS = 0.01
# A kernel rounds floats differently from BLAS, so they take it from the first call or never.
_SAVED_BY_A_FLOAT_CALL = 0.003
_WORTH_A_SEARCH = 5e-4  # Until a job has taken this long, kernels are not even weighed.

_HUGE_PAGE = 2 << 20
_ALWAYS_FRESH_BYTES = 32 << 20  # malloc reuses smaller blocks, whose pages do not fault again.

# No device warns of overflow or NaN, and BLAS raises flags for values it never uses. Running in a
# copy of this costs a tenth of what `np.errstate` does.
_QUIET = contextvars.Context()
_QUIET.run(np.seterr, all="ignore")


@functools.lru_cache(1024)
def _forgone_without(kernel: CpuKernel) -> list[float]:
    """The seconds that it would have saved so far, to be added to."""
    return [0.0]


def _compile_share(choice: Choice[CpuStrategy]) -> float:
    return choice.strategy._compile_share if isinstance(choice.strategy, CompiledStrategy) else 1


class CpuJob(Job):
    device_name = "cpu"
    _is_settled = True  # Else it may yet move to a kernel.
    _is_lower = False  # Whether any call may have left the upper triangle out.
    _spent = 0.0
    _best: Choice[CpuStrategy] | None = None
    _why_not_compiled = "its kernel would not save enough to repay loading it"

    def __init__(self, request: Request) -> None:
        self.request = request
        problem = request.problem()
        if request.strategy or request.structure.is_invariant:
            self._take(search_for_cpu(problem, this_cpu(), request.strategy))
            return
        self._take(choose_for_cpu(problem, this_cpu()))
        if request.is_exact:
            self._is_settled = False
            if self.choice.seconds >= _WORTH_A_SEARCH:
                self._weigh_kernels(runs=0)
        elif self.choice.seconds >= _WORTH_A_SEARCH:
            best = search_for_cpu(problem, this_cpu(), None)
            if self.choice.seconds - best.seconds >= _SAVED_BY_A_FLOAT_CALL * _compile_share(best):
                self._take(best)

    def others(self) -> Sequence[tuple[str, float | str]]:
        is_compiled = isinstance(self.choice.strategy, CompiledStrategy)
        why_not = None if is_compiled else self._why_not_compiled
        return search_for_cpu(
            self.choice.problem, this_cpu(), self.request.strategy, why_not
        ).others

    def run(self, a: Any, b: Any, out: Any, scalars: Scalars) -> Any:
        if shortcut := self._shortcut:
            if out is None:
                spec = self.request.out
                out = np.empty(spec.shape, spec.dtype)
            _QUIET.copy().run(shortcut, a, b, out)
        else:
            out = self._run_in_steps(a, b, out, scalars)
        if (structure := self.request.structure).is_gram and (
            self._is_lower or not self.request.is_exact
        ):
            gram.mirror(out, structure.is_hermitian)
        if not self._is_settled:
            self._spent += self.choice.seconds
            if self._spent >= _WORTH_A_SEARCH:
                self._weigh_kernels(runs=1)
        return out

    def _weigh_kernels(self, runs: int) -> None:
        """Takes the best strategy's kernel once it is repaid, counting what `runs` have forgone."""
        best = self._best = self._best or search_for_cpu(self.choice.problem, this_cpu(), None)
        if isinstance(best.strategy, CompiledStrategy):
            saving = (self.choice.seconds - best.seconds) / _compile_share(best)
            forgone = _forgone_without(best.strategy._work(best.problem).kernel)
            forgone[0] += runs * saving
            if saving < _SAVED_BY_ONE_CALL and forgone[0] < _SAVED_BY_REPEATS:
                return
            self._take(best)
        self._is_settled = True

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
        if spec.nbytes < _ALWAYS_FRESH_BYTES or not isinstance(
            self.choice.strategy, CompiledStrategy
        ):
            return np.empty(spec.shape, spec.dtype)
        # Kernels run at the speed of memory, so faults on ragged ends would cost a quarter more.
        block = np.empty(spec.nbytes + 2 * _HUGE_PAGE, np.uint8)
        return np.ndarray(spec.shape, spec.dtype, block, -address_of(block) % _HUGE_PAGE)

    def _product(self, a: NDArray[Any], b: NDArray[Any], out: NDArray[Any]) -> NDArray[Any]:
        if not (a.size and out.size):
            out[...] = 0
            return out
        if any(conjugates := self.request.structure.conjugates):
            a, b = (_conjugated(x) if y else x for x, y in zip((a, b), conjugates, strict=True))
        as_a, as_b, as_out = _as_matrices(a.ndim, b.ndim, out.ndim)
        work = a[as_a], b[as_b], self.request.dtype, self.request.modulus, out[as_out]
        problem, strategy = self.choice.problem, self.choice.strategy
        is_lower = problem.structure.is_gram and strategy._skips_upper(problem)
        try:
            strategy._multiply(*work, *[True] * is_lower)
        except DeviceError as error:
            if self.request.strategy or self.request.structure.is_invariant:
                raise
            self._why_not_compiled = str(error)
            self._take(choose_for_cpu(self.choice.problem, this_cpu()))
            self.choice.strategy._multiply(*work)
        return out

    def _take(self, choice: Choice[CpuStrategy]) -> None:
        p = choice.problem
        is_bare = p.out.dtype == p.dtype and not (p.has_alpha or p.has_beta or p.modulus)
        # Objects run their own code, which needs the caller's context.
        has_objects = p.a.dtype.hasobject or p.b.dtype.hasobject or p.out.dtype.hasobject
        suits = is_bare and p.multiplications and not (has_objects or any(p.structure.conjugates))
        self._is_lower |= p.structure.is_gram and choice.strategy._skips_upper(p)
        self.choice, self._shortcut = choice, choice.strategy._shortcut(p) if suits else None

    def _scale(self, value: NDArray[Any], out: Any, alpha: Any, beta: Any) -> NDArray[Any]:
        if modulus := self.request.modulus:
            terms = [(int(alpha), value), (int(beta), out)]
            return combine(terms[: 1 + self.request.has_beta], modulus, value)
        dtype = scaling_dtype(self.request.dtype, self.request.out.dtype)
        value = value.astype(dtype, copy=False)
        by_parts = dtype.kind == "c" and self.request.structure.is_invariant
        times = _multiply_parts if by_parts else np.multiply
        if self.request.has_alpha:
            for (piece,) in _pieces([value], dtype):
                times(piece, as_scalar(alpha, dtype), piece)
            if dtype.kind == "c" and self.request.dtype.kind != "c":
                value.imag = 0  # Not Inf · 0.
        if self.request.has_beta:
            for new, old in _pieces([value, out], dtype):
                new += times(as_scalar(beta, dtype), old, np.empty_like(old))
        return value


def _pieces(arrays: list[Any], dtype: DType) -> Iterator[Any]:
    """Buffered, so that no temporary is held whole. The first array may be written to."""
    flags: Any = ["external_loop", "buffered", "refs_ok", "zerosize_ok"]
    access: Any = [["readwrite"], ["readonly"]][: len(arrays)]
    with np.nditer(arrays, flags, access, [dtype] * len(arrays), casting="unsafe") as pieces:
        yield from pieces if len(arrays) > 1 else zip(pieces)


def _multiply_parts(x: Any, y: Any, out: Any) -> Any:
    """NumPy's own complex product rounds differently in its loops for short and long arrays."""
    out.real, out.imag = x.real * y.real - x.imag * y.imag, x.real * y.imag + x.imag * y.real
    return out


def _conjugated(x: NDArray[Any]) -> NDArray[Any]:
    return np.broadcast_to(without_repeats(x).conj(), x.shape)


@functools.lru_cache(256)
def _as_matrices(a: int, b: int, out: int) -> tuple[Any, Any, Any]:
    """Indices that give arrays of these ranks the same number of axes, the last two a matrix."""
    rows, cols = (slice(None) if rank > 1 else None for rank in (a, b))
    rank = out + (a == 1) + (b == 1)
    return (
        (*[None] * (rank - max(2, a)), ..., rows, slice(None)),
        (*[None] * (rank - max(2, b)), ..., slice(None), cols),
        (..., rows, cols),
    )
