"""A call without its values: checked and planned once, then run on any arrays that match."""

from __future__ import annotations

import functools
import itertools
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from matmill.arrays.base import Library
from matmill.dtypes import (
    DType,
    accumulator,
    as_scalar,
    check_scalar,
    is_integer,
    residue_dtype,
    result_dtype,
    scaling_dtype,
)
from matmill.options import Options, Scalars
from matmill.planner import Choice
from matmill.problem import (
    ORDINARY,
    ArraySpec,
    Problem,
    Structure,
    pose,
    repeats_elements,
    result_shape,
)
from matmill.strategies import Strategy
from matmill.strategy import ClassicStrategy

Make: TypeAlias = Callable[["Request"], "Job"]


@dataclass(slots=True, unsafe_hash=True)
class Request:
    """A checked call. Like a problem, it is a value that nothing changes."""

    a: ArraySpec
    b: ArraySpec
    out: ArraySpec
    dtype: DType
    has_alpha: bool = False
    has_beta: bool = False
    strategy: Strategy | None = None
    allows_tf32: bool = False
    modulus: int = 0
    is_checked: bool = False  # For overflow.
    memory_limit: int | None = None
    structure: Structure = ORDINARY

    @property
    def dtypes(self) -> tuple[DType, ...]:
        return self.a.dtype, self.b.dtype, self.out.dtype, self.dtype

    @property
    def is_exact(self) -> bool:
        """Whether every device and strategy gives the same bits."""
        return all(map(is_integer, self.dtypes))

    def problem(self) -> Problem:
        out = self.out
        if self.structure.ragged == "m":  # Every group has rows of the one result.
            out = replace(out, shape=self.b.shape[:1] + out.shape, strides=(0, *out.strides))
        return Problem(
            *pose(self.a, self.b, out), self.dtype, self.has_alpha, self.has_beta,
            self.allows_tf32, self.modulus, False, self.memory_limit, self.structure,
        )  # fmt: skip

    def check_scalars(self, scalars: tuple[Any, Any]) -> None:
        if self.has_alpha:
            check_scalar("alpha", scalars[0], self.dtype)
        if self.has_beta:
            check_scalar("beta", scalars[1], self.dtype)

    def pack_scalars(self, scalars: Scalars) -> bytes:
        """With the modulus, as a kernel's Call holds them."""
        if m := self.modulus:
            alpha, beta = scalars or (1, 0)
            return struct.pack("3Qd", int(alpha) % m, m, int(beta) % m, 1 / m)
        dtype, unscaled = _scalar_format(self.dtype, self.out.dtype)
        return unscaled if scalars is None else _packed(scalars, dtype)

    def scales_by_zero(self, scalars: Scalars) -> bool:
        """cuBLAS then skips reading an array, and would miss the NaN that 0 · NaN is."""
        used = itertools.compress(scalars or (), (self.has_alpha, self.has_beta))
        return any(as_scalar(x, _scalar_format(self.dtype, self.out.dtype)[0]) == 0 for x in used)


@functools.lru_cache(1024)
def _scalar_format(result: DType, out: DType) -> tuple[DType, bytes]:
    """With 1 and 0 in it."""
    dtype = accumulator(scaling_dtype(result, out))
    return dtype, _packed((1, 0), dtype)


def _packed(scalars: tuple[Any, Any], dtype: DType) -> bytes:
    return b"".join([as_scalar(value, dtype).tobytes().ljust(16, b"\0") for value in scalars])


def broadcast_out() -> ValueError:
    return ValueError("out is a broadcast view, whose elements share memory: pass a copy")


def make_request(a: ArraySpec, b: ArraySpec, out: ArraySpec | None, options: Options) -> Request:
    """Raises NumPy's errors for shapes and types that do not fit."""
    dtype, is_checked, allows_tf32 = _arithmetic(
        a.dtype, b.dtype, out.dtype if out else None, options, a.dtype.num, b.dtype.num
    )
    shape = result_shape(a.shape, b.shape, out.shape if out else None)
    if out is None:
        out = ArraySpec.dense(shape, dtype)
    elif repeats_elements(out.shape, out.strides):
        raise broadcast_out()
    is_ordinary = not (
        a.is_conjugated or b.is_conjugated or options.is_gram or options.is_invariant
    )
    return Request(
        a, b, out, dtype, options.has_alpha, options.has_beta, options.strategy, allows_tf32,
        options.modulus, is_checked, options.memory_limit,
        ORDINARY if is_ordinary else _structure(a, b, dtype, options),
    )  # fmt: skip


def _structure(a: ArraySpec, b: ArraySpec, dtype: DType, options: Options) -> Structure:
    is_invariant = options.is_invariant and not is_integer(dtype)  # Exact sums always are.
    if is_invariant and options.strategy:
        raise ValueError("batch_invariant=True has its own way to sum floats: leave strategy= out")
    return Structure((a.is_conjugated, b.is_conjugated), options.is_gram, is_invariant)


def may_be_gram(request: Request) -> bool:
    """Whether it is a Gram product if its operands begin at one address."""
    a, b = request.a, request.b
    if len(a.shape) < 2 or a.shape[:-2] + a.shape[:-3:-1] != b.shape or a.dtype != b.dtype:
        return False
    steps = zip(b.shape, a.strides[:-2] + a.strides[:-3:-1], b.strides, strict=True)
    is_transposed = all(size == 1 or x == y for size, x, y in steps)
    has_triangle = b.shape[-1] > 1 or a.is_conjugated != b.is_conjugated
    is_free = not (request.structure.is_invariant or isinstance(request.strategy, ClassicStrategy))
    # Objects need not commute.
    is_free &= not (request.dtype.hasobject or request.out.dtype.hasobject)
    return is_transposed and has_triangle and is_free and 0 not in b.shape and not request.has_beta


@functools.lru_cache(1024)
def _arithmetic(
    a: DType, b: DType, out: DType | None, options: Options, *numbers: int
) -> tuple[DType, bool, bool]:
    """Its type, whether overflow is checked, and whether TF32 is allowed.

    The `numbers` tell `long` from `longlong`, which are equal types with different scalars.
    """
    dtype, casting = options.dtype, options.casting
    integers = is_integer(a) and is_integer(b)
    if options.modulus:
        if out is not None and (dtype is None or is_integer(dtype)):
            dtype = out
        dtype, casting = residue_dtype(a, b, dtype, options.modulus), "unsafe"
    elif options.checks_overflow and integers:
        if dtype is None and not is_integer(np.promote_types(a, b)):  # uint64 with a signed type.
            dtype = out if out is not None and out.kind in "iu" else np.dtype(np.int64)
        if dtype is not None and dtype.kind == "u" and casting == "same_kind":
            casting = "unsafe"  # A negative operand keeps its value: only the result must fit.
    dtype = result_dtype(a, b, out, dtype, casting)
    is_checked = options.checks_overflow and integers and dtype.kind in "iu" and not options.modulus
    if is_checked and out is not None:
        if out.kind in "iu":
            dtype = out  # What is stored is then the true value, however narrow the operands are.
        elif options.has_beta:
            raise TypeError(f"overflow='raise' with beta needs an integer out, and not {out}")
    return dtype, is_checked, options.allows_tf32 and dtype.char in "fF"


class Job(ABC):
    """It holds shapes and kernels, never an array or anything of its values."""

    request: Request
    device_name: str
    choice: Choice[Any]
    parts = 1  # The panels of host arrays that it goes through. `choice` is for the first.
    libraries: tuple[Library, ...] = ()  # Those of a GPU's arrays, if they differ.
    may_be_gram = False

    @property
    def seconds(self) -> float:
        job = self.current
        return job.choice.seconds * job.parts

    @property
    def current(self) -> Job:
        """The job that would do the multiplying now. Only that one has a device and a choice."""
        return self

    def others(self) -> Sequence[tuple[str, float | str]]:
        """Each losing strategy's estimate or refusal, by the full search."""
        return self.current.others()

    @abstractmethod
    def run(self, a: Any, b: Any, out: Any, scalars: Scalars) -> Any:
        """Returns `out`, or a new array where that is None."""


class Switching(Job):
    """Asks, at each call, which job is to do the work. `on_run` is told of calls, not of plans."""

    def __init__(self, choose: Callable[[], Job], on_run: Callable[[], None] | None = None) -> None:
        self._choose, self._on_run = choose, on_run
        self.request = choose().request

    @property
    def current(self) -> Job:
        return self._choose().current

    def run(self, a: Any, b: Any, out: Any, scalars: Scalars) -> Any:
        job = self._choose()
        if self._on_run:
            self._on_run()
        return job.run(a, b, out, scalars)
