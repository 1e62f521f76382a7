"""A call without its values: checked and planned once, then run on any arrays that match."""

from __future__ import annotations

import functools
import struct
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from matmill.dtypes import DType, accumulator, as_scalar, check_scalar, scaling_dtype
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

    def problem(self) -> Problem:
        problem = pose(self.a, self.b, self.out, self.dtype, self.has_alpha, self.has_beta)
        limit = self.memory_limit
        return replace(
            problem, allows_tf32=self.allows_tf32, modulus=self.modulus, memory_limit=limit
        )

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
        """The job that would run now, which stays on its device."""
        return self

    @abstractmethod
    def run(self, a: Any, b: Any, out: Any, scalars: Scalars) -> Any:
        """Returns `out`, or a new array where that is None."""
