"""What every strategy is: a name, its limits, its cost, and its work."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

from numpy.typing import NDArray

from matmill.dtypes import DType
from matmill.problem import Problem
from matmill.runtime.cpu import Cpu
from matmill.runtime.program import Gemm, Gpu, Launch

Shortcut: TypeAlias = Callable[[NDArray[Any], NDArray[Any], NDArray[Any]], object]


class UnsuitableError(Exception):
    """A strategy cannot run this problem on this device. The message says why."""


@dataclass(frozen=True)
class Strategy:
    """One way to multiply. Its fields are its settings; `None` leaves one to the planner."""

    name: ClassVar[str]
    summary: ClassVar[str]


class CpuStrategy(Strategy, ABC):
    _least_seconds: ClassVar[float] = 0.0  # Of any product.

    @abstractmethod
    def _estimate(self, problem: Problem, cpu: Cpu) -> float:
        """Seconds, from shapes alone. Raises UnsuitableError."""

    @abstractmethod
    def _multiply(
        self, a: NDArray[Any], b: NDArray[Any], dtype: DType, modulus: int, out: NDArray[Any]
    ) -> None:
        """Writes the product of `a` and `b`, each cast to `dtype`, into `out`.

        With a modulus, it is that of their true values, reduced.

        All three are aligned and native-endian, have the same number of axes (two or more) and
        at least one element, and may have any strides. The operands' batch axes broadcast to
        `out`'s. `out` overlaps neither, and has type `dtype`, or float32 where that is a half.
        """

    def _skips_upper(self, problem: Problem) -> bool:
        """Whether `_multiply` takes `is_lower=True`, and then needs only the lower triangle."""
        return False

    def _shortcut(self, problem: Problem) -> Shortcut | None:
        """`_multiply` for this problem alone, where one call can do all that `matmul` would.

        It takes a, b and out as the caller gave them: they may be vectors, and may overlap.
        """
        return None


@dataclass(frozen=True)
class Loop:
    """The host repeats a program's launches for each matrix, on up to `streams` streams in turn."""

    streams: int
    scratch_bytes: int  # For each stream.


class Mirror(enum.IntEnum):
    """What a Gram product still needs after its launches. Each does what those before it do."""

    NONE = 0
    TRIANGLE = 1  # Only the lower one is final.
    WITH_DIAGONAL = 2  # It may have drifted, and is summed again.


@dataclass(slots=True)
class Program:
    """A strategy's answer to one problem on one GPU."""

    problem: Problem  # As the launches see it: perhaps transposed.
    launches: tuple[Launch, ...]
    seconds: float  # On the device.
    scratch_bytes: int = 0
    gemm: Gemm | None = None
    loop: Loop | None = None
    handicap: float = 0.0  # Seconds that the planner holds against it.
    mirror: Mirror = Mirror.NONE


class KernelStrategy(Strategy, ABC):
    @abstractmethod
    def _program(self, problem: Problem, gpu: Gpu) -> Program:
        """The launches and their cost, from shapes alone. Raises UnsuitableError."""


class ClassicStrategy(KernelStrategy, ABC):
    """A textbook method, which runs only when it is asked for."""

    @abstractmethod
    def _program(self, problem: Problem, gpu: Gpu, listed: bool = False) -> Program:
        """Where the matrices are `listed`, each lies in an allocation of its own.

        The batch then has one axis, along which a stride only says whether the matrices differ,
        and the Call's a, b and out point at tables with an address for every product.
        """
