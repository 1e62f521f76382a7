"""A call without its values: checked and planned once, then run on any arrays that match."""

from __future__ import annotations

import functools
import itertools
import struct
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, TypeAlias

from matmill.dtypes import DType, accumulator, as_scalar, check_scalar, is_integer, scaling_dtype
from matmill.planner import Choice
from matmill.problem import ArraySpec, Problem, pose
from matmill.strategies import Strategy

Scalars: TypeAlias = tuple[Any, Any] | None  # alpha and beta, or None for 1 and 0.


@dataclass(frozen=True)
class Request:
    a: ArraySpec
    b: ArraySpec
    out: ArraySpec
    dtype: DType
    has_alpha: bool
    has_beta: bool
    strategy: Strategy | None
    allows_tf32: bool = False
    modulus: int = 0
    is_checked: bool = False  # For overflow.
    memory_limit: int | None = None

    @property
    def dtypes(self) -> tuple[DType, ...]:
        return self.a.dtype, self.b.dtype, self.out.dtype, self.dtype

    @property
    def is_exact(self) -> bool:
        """Whether every device and strategy gives the same bits."""
        return all(map(is_integer, self.dtypes))

    def problem(self) -> Problem:
        return Problem(
            *pose(self.a, self.b, self.out), self.dtype, self.has_alpha, self.has_beta,
            self.allows_tf32, self.modulus, False, self.memory_limit,
        )  # fmt: skip

    def check_scalars(self, scalars: tuple[Any, Any]) -> None:
        if self.has_alpha:
            check_scalar("alpha", scalars[0], self.dtype)
        if self.has_beta:
            check_scalar("beta", scalars[1], self.dtype)

    def pack_scalars(self, given: Scalars) -> bytes:
        """With the modulus, as a kernel's Call holds them."""
        scalars = given or (1, 0)
        if m := self.modulus:
            return struct.pack("3Qd", int(scalars[0]) % m, m, int(scalars[1]) % m, 1 / m)
        dtype = self._scalar_dtype
        return b"".join(as_scalar(value, dtype).tobytes().ljust(16, b"\0") for value in scalars)

    def scales_by_zero(self, scalars: Scalars) -> bool:
        """cuBLAS then skips reading an array, and would miss the NaN that 0 · NaN is."""
        used = itertools.compress(scalars or (), (self.has_alpha, self.has_beta))
        return any(as_scalar(value, self._scalar_dtype) == 0 for value in used)

    @functools.cached_property
    def _scalar_dtype(self) -> DType:
        return accumulator(scaling_dtype(self.dtype, self.out.dtype))


class Job(ABC):
    request: Request
    device_name: str
    choice: Choice[Any]
    parts = 1  # The panels of host arrays that it goes through. `choice` is for the first.
    reusable = True  # False where it can run again, but the same arrays might be planned otherwise.

    @property
    def seconds(self) -> float:
        return self.choice.seconds * self.parts

    @property
    def current(self) -> Job:
        """The job that would do the multiplying now. Only that one has a device and a choice."""
        return self

    @abstractmethod
    def run(self, a: Any, b: Any, out: Any, scalars: Scalars) -> Any:
        """Returns `out`, or a new array where that is None."""
