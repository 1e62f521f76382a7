"""What the strategies that the planner weighs have in common.

A strategy turns a `Spec` into a `Family`, once. Thresholds on the sizes then give a few of its
`Variant`s, each with a `Cost` that is plain arithmetic, and only the cheapest is bound to launches.
"""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar, NamedTuple, Protocol

from matmill.kernels.diagonal import has_drifted
from matmill.kernels.mirror import mirror_seconds
from matmill.kernels.spec import Schedule, Sizes, Spec, sizes_of, spec_of
from matmill.problem import Problem
from matmill.runtime.program import Gpu, Kernel
from matmill.runtime.rates import Rates
from matmill.squares import FRESH_SUM
from matmill.strategy import KernelStrategy, Mirror, Program, UnsuitableError

_PANELS_SLOWDOWN = 1.4  # What cutting a product into panels is taken to cost.


class Cost(Protocol):
    multiply_seconds: float  # For each multiplication, at best.

    def estimates(self, sizes: Sizes) -> Sequence[tuple[float, float, int]]:
        """A call's seconds, the device's, and the parts of K: for each way to split it."""


class Variant(ABC):
    """One set of kernels, which are compiled only once it has been chosen."""

    name: str  # Among its family.
    cost: Cost
    schedule = Schedule.RECTANGLE
    handicap = 0.0  # Beside its family's.
    is_symmetric = True  # Whether swapping the operands leaves every sum's bits as they were.
    fresh_sum = FRESH_SUM  # Or 1, if it adds all of K in one chain.

    def parts(self, sizes: Sizes, splits: int) -> int:
        """Of K, that are summed apart."""
        return splits

    def mirror(self, spec: Spec, sizes: Sizes, splits: int) -> Mirror:
        """What must follow it, in a Gram product."""
        if has_drifted(spec, sizes.k, self.parts(sizes, splits), self.fresh_sum):
            return Mirror.WITH_DIAGONAL
        is_whole = self.is_symmetric and self.schedule != Schedule.TRIANGLE
        return Mirror.NONE if is_whole else Mirror.TRIANGLE

    def estimates(self, spec: Spec, sizes: Sizes) -> Sequence[tuple[float, float, int]]:
        estimates = self.cost.estimates(sizes)
        if not spec.structure.is_gram:
            return estimates
        mirrored = []
        for call, device, splits in estimates:
            more = mirror_seconds(spec, sizes, self.mirror(spec, sizes, splits))
            mirrored.append((call + more, device + more, splits))
        return mirrored

    @abstractmethod
    def bind(self, p: Problem, splits: int, seconds: float) -> Program:
        """The launches for a folded problem of its spec. Raises UnsuitableError."""

    @functools.cached_property
    def kernel(self) -> Callable[[bool], Kernel]:
        """Its main kernel, of which it has two forms: most often, with K whole and split."""
        return functools.cache(self._make_kernel)

    def _make_kernel(self, form: bool, /) -> Kernel:
        raise NotImplementedError


class Family(ABC):
    """One strategy's variants for one spec."""

    handicap = 0.0  # Seconds that are held against it.
    multiply_seconds = 0.0  # No variant takes less for a multiplication.

    @abstractmethod
    def variants(self, sizes: Sizes) -> Sequence[Variant]:
        """Those that are worth an estimate. Raises UnsuitableError."""


class Candidate(NamedTuple):
    call_seconds: float  # With the host's time, and the handicap.
    device_seconds: float
    splits: int
    variant: Variant
    strategy: TunedStrategy
    handicap: float
    spec: Spec

    def bind(self, p: Problem) -> Program:
        program = self.variant.bind(p, self.splits, self.device_seconds)
        if self.spec.structure.is_gram:
            program.mirror = self.variant.mirror(self.spec, sizes_of(p), self.splits)
        program.handicap = self.handicap
        return program


class TunedStrategy(KernelStrategy):
    _ragged_axes: ClassVar[str] = ""  # Along which it takes groups.
    _reads_nests: ClassVar[bool] = False

    @abstractmethod
    def _family(self, spec: Spec) -> Family:
        """Raises UnsuitableError."""

    def _program(self, problem: Problem, gpu: Gpu) -> Program:
        """By the full search, which also prefers a candidate that keeps to the scratch limit."""
        p, too_large = problem.folded(), None
        refusal = UnsuitableError("none of its kernels fits this card")
        for candidate in sorted(candidates(self, p, gpu), key=lambda x: x.call_seconds):
            if too_large and candidate.device_seconds > _PANELS_SLOWDOWN * too_large.seconds:
                break
            try:
                program = candidate.bind(p)
            except UnsuitableError as reason:
                refusal = reason
                continue
            if program.scratch_bytes <= p.scratch_limit:
                return program
            too_large = too_large or program
        if too_large is None:
            raise refusal
        return too_large


@functools.lru_cache(4096)
def family_of(strategy: TunedStrategy, spec: Spec) -> Family:
    if spec.structure.ragged not in strategy._ragged_axes:
        raise UnsuitableError("it takes no groups")
    if (spec.a.nest_rank or spec.b.nest_rank) and not strategy._reads_nests:
        raise UnsuitableError("it takes no nested axes")
    return strategy._family(spec)


def candidates(strategy: TunedStrategy, p: Problem, gpu: Gpu) -> Iterator[Candidate]:
    """All of them, for a folded problem."""
    spec, sizes = spec_of(p, gpu), sizes_of(p)
    family = family_of(strategy, spec)
    for variant in family.variants(sizes):
        handicap = family.handicap + variant.handicap
        for call, device, splits in variant.estimates(spec, sizes):
            yield Candidate(call + handicap, device, splits, variant, strategy, handicap, spec)


def host_seconds(rates: Rates, launches: int, uses_cublas: bool = False) -> float:
    return rates.host_call + launches * rates.host_launch + uses_cublas * rates.host_cublas


def call_seconds(host: float, device: float) -> float:
    """The host queues the next call while the device works, so the slower sets the pace.

    Either estimate may be wrong, so the other counts as far as it comes close.
    """
    return math.sqrt(math.hypot(host * host, device * device))
