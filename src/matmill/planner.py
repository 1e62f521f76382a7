"""Problem and device facts in, strategy out. Pure: it looks at no values and touches no device.

`choose_for_gpu` is what a call takes. `search` weighs everything: it serves `explain`, and the
rare product whose first choice turns out not to fit.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

from matmill import strategies
from matmill.cpu.compiled import CompiledStrategy
from matmill.dtypes import HALVES, DType, is_device_dtype, is_integer
from matmill.errors import format_bytes
from matmill.kernels.diagonal import has_drifted
from matmill.kernels.mirror import mirror_launches
from matmill.kernels.spec import Sizes, Spec, sizes_of, spec_of
from matmill.kernels.tuned import (
    Candidate,
    Family,
    TunedStrategy,
    call_seconds,
    family_of,
    host_seconds,
)
from matmill.panels import OUT, A, B, Panels
from matmill.problem import ALWAYS_ALLOWED_SCRATCH, ORDINARY, Matrices, Problem, Shape, alignment_of
from matmill.runtime.cpu import Cpu
from matmill.runtime.program import Gpu, Kernel
from matmill.strategy import (
    ClassicStrategy,
    CpuStrategy,
    KernelStrategy,
    Mirror,
    Program,
    Strategy,
    UnsuitableError,
)

S = TypeVar("S", bound=Strategy)

_NARROWEST_PANEL = 256  # Below this, packing the other operand again costs more than the product.
_NEARBY_FACTORS = [2.0 ** (sign * power) for power in range(1, 9) for sign in (1, -1)]
_NUMPY: CpuStrategy = strategies.NumPy()
_WITHOUT_KERNELS = _NUMPY, strategies.Blas()
_UNSPLIT_GENERAL = strategies.General(splits=1)
_UNSPLIT_MMA = strategies.Mma(splits=1, residues=False)
_UNSPLIT_WGMMA = strategies.Wgmma(splits=1, residues=False)
_TUNED = [x for x in strategies.AUTOMATIC if isinstance(x, TunedStrategy)]


class Panel(NamedTuple):
    """A part of the result, with the byte offsets of its share of a, b and out."""

    program: Program
    offsets: tuple[int, int, int] = (0, 0, 0)


@dataclass(slots=True)
class Choice(Generic[S]):
    problem: Problem
    strategy: S
    seconds: float
    panels: tuple[Panel, ...] = ()
    scratch_bytes: int = 0
    others: tuple[tuple[str, float | str], ...] = ()  # From a search: each estimate or refusal.

    def mirror(self, gpu: Gpu) -> Program | None:
        """The launches that must follow the panels of a Gram product, if any."""
        if not self.problem.structure.is_gram:
            return None
        p = self.problem.folded()
        mirror = max((panel.program.mirror for panel in self.panels), default=Mirror.NONE)
        if len(self.panels) > 1 and not is_integer(p.dtype):  # They may be ordinary products.
            mirror = Mirror.WITH_DIAGONAL if has_drifted(spec_of(p, gpu), p.k) else Mirror.TRIANGLE
        return (
            Program(p, mirror_launches(p, gpu, mirror, self.scratch_bytes), 0.0) if mirror else None
        )


def find_strategy(given: str | Strategy | None) -> Strategy | None:
    if given is None or isinstance(given, Strategy):
        return given
    if given not in strategies.ALL:
        raise ValueError(f"unknown strategy {given!r}: use one of {', '.join(strategies.ALL)}")
    return strategies.ALL[given]


def choose_for_cpu(problem: Problem, cpu: Cpu) -> Choice[CpuStrategy]:
    """Of the strategies that need no kernel. Those that do are weighed by `search_for_cpu`."""
    least, best = 0.0, _NUMPY
    if problem.multiplications:
        least = math.inf
        for strategy in _WITHOUT_KERNELS:
            if strategy._least_seconds < least:
                try:
                    seconds = strategy._estimate(problem, cpu)
                except UnsuitableError:
                    continue
                if seconds < least:
                    least, best = seconds, strategy
    return Choice(problem, best, least)


def search_for_cpu(
    problem: Problem, cpu: Cpu, forced: Strategy | None, why_not_compiled: str | None = None
) -> Choice[CpuStrategy]:
    """`why_not_compiled` rules out the strategies that need a kernel."""
    if forced is not None and not isinstance(forced, CpuStrategy):
        raise ValueError(f"strategy {forced.name!r} needs device='cuda' or device='emulator'")
    if problem.structure.is_invariant:  # For other types, NumPy's plain loop is.
        dtypes = problem.a.dtype, problem.b.dtype, problem.dtype
        forced = strategies.CpuPacked() if all(map(is_device_dtype, dtypes)) else _NUMPY
    if not problem.multiplications:  # Only zeros to write, which no strategy need know about.
        return Choice(problem, forced or strategies.NumPy(), 0.0)

    def cost(strategy: CpuStrategy) -> Choice[CpuStrategy]:
        seconds = strategy._estimate(problem, cpu)
        if why_not_compiled and isinstance(strategy, CompiledStrategy):
            raise UnsuitableError(why_not_compiled)
        return Choice(problem, strategy, seconds)

    known = [s for s in strategies.AUTOMATIC if isinstance(s, CpuStrategy)]
    return _cheapest([forced] if forced else known, cost)


def choose_for_gpu(problem: Problem, gpu: Gpu, forced: Strategy | None) -> Choice[KernelStrategy]:
    if problem.structure.is_invariant:
        forced = _invariant_strategy(problem, gpu)
    if problem.k and problem.m and problem.n and problem.count:
        p = problem.folded()
        if best := pick(spec_of(p, gpu), sizes_of(p), forced):
            try:
                program = best.bind(p)
            except UnsuitableError:
                return search(problem, gpu, forced)
            scratch = program.scratch_bytes
            is_small = scratch <= ALWAYS_ALLOWED_SCRATCH and p.memory_limit is None
            if is_small or scratch <= p.scratch_limit:
                return Choice(problem, best.strategy, best.call_seconds, (Panel(program),), scratch)
    return search(problem, gpu, forced)


def _invariant_strategy(problem: Problem, gpu: Gpu) -> TunedStrategy:
    """One for each type and card, in all of whose kernels a sum takes the same steps."""
    a, b = problem.a.dtype, problem.b.dtype
    has_one_plane = problem.dtype in HALVES or (problem.is_of_halves and a == b)
    if gpu.capability >= (8, 0) and (has_one_plane or problem.allows_tf32):
        return _UNSPLIT_WGMMA if gpu.capability == (9, 0) else _UNSPLIT_MMA
    return _UNSPLIT_GENERAL


@functools.lru_cache(1024)
def plan(spec: Spec, forced: Strategy | None) -> list[tuple[TunedStrategy, Family]]:
    """The strategies that take a spec."""
    _check_types(spec.a.dtype, spec.b.dtype, spec.out.dtype, spec.dtype)
    families = []
    for strategy in _TUNED if forced is None else [forced]:
        if isinstance(strategy, TunedStrategy):
            with contextlib.suppress(UnsuitableError):
                families.append((strategy, family_of(strategy, spec)))
    return families


@functools.lru_cache(8192)
def pick(spec: Spec, sizes: Sizes, forced: Strategy | None) -> Candidate | None:
    """The cheapest candidate. What could not be cheaper than the best so far is not estimated."""
    least, best = math.inf, None
    multiplications = sizes.m * sizes.n * sizes.k * sizes.matrices >> spec.structure.is_gram
    host, families = host_seconds(spec.gpu.rates, 1), plan(spec, forced)
    bounds = [
        (x.handicap + call_seconds(host, multiplications * x.multiply_seconds), index)
        for index, (_, x) in enumerate(families)
    ]
    for bound, index in sorted(bounds):
        if bound >= least:
            break
        strategy, family = families[index]
        try:
            variants = family.variants(sizes)
        except UnsuitableError:
            continue
        for variant in variants:
            handicap = family.handicap + variant.handicap
            if handicap + multiplications * variant.cost.multiply_seconds >= least:
                continue
            for call, device, splits in variant.estimates(spec, sizes):
                if call + handicap < least:
                    least, best = call + handicap, (device, splits, variant, strategy, handicap)
    return best and Candidate(least, *best, spec)


def kernels_nearby(problem: Problem, gpu: Gpu) -> Iterator[Kernel]:
    """Those of the same spec at other sizes, likeliest first. M is what changes most often."""
    if problem.structure is not ORDINARY:
        return
    p, found = problem.folded(), []
    spec = spec_of(p, gpu)
    for axes, factor in itertools.product(("m", "n", "k", "mn", "mk", "mnk"), _NEARBY_FACTORS):
        m, n, k = (math.ceil(getattr(p, x) * (factor if x in axes else 1)) or 1 for x in "mnk")
        a, b = replace(p.a, rows=m, cols=k), replace(p.b, rows=k, cols=n)
        other = p.over(a, b, replace(p.out, rows=m, cols=n))
        best = pick(spec, sizes_of(other), None)
        if best and best.handicap <= gpu.rates.special_kernel_handicap:  # Else it serves one shape.
            found.append((best, other))
    for best, other in sorted(found, key=lambda pair: pair[0].handicap):
        with contextlib.suppress(UnsuitableError):
            yield from (launch.kernel for launch in best.bind(other).launches)


def search(problem: Problem, gpu: Gpu, forced: Strategy | None) -> Choice[KernelStrategy]:
    """Binds the best of every strategy, in panels where its scratch would pass the limit."""
    if forced is not None and not isinstance(forced, KernelStrategy):
        raise ValueError(f"strategy {forced.name!r} needs host arrays and device='cpu'")
    _check_types(problem.a.dtype, problem.b.dtype, problem.out.dtype, problem.dtype)
    if problem.count * problem.m * problem.n == 0:
        return Choice(problem, forced or strategies.General(), 0.0)
    if problem.k == 0:  # Only zeros to write, which no other strategy need know about.
        forced = strategies.General()
    elif problem.structure.is_invariant:
        forced = _invariant_strategy(problem, gpu)

    def cost(strategy: KernelStrategy) -> Choice[KernelStrategy]:
        if problem.modulus and isinstance(strategy, ClassicStrategy):
            raise UnsuitableError("it takes no modulus")
        if problem.structure.is_indivisible and isinstance(strategy, ClassicStrategy):
            raise UnsuitableError("it takes no groups")
        panels = _in_panels(strategy, problem, gpu)
        seconds = sum(_call_seconds(panel.program, gpu) for panel in panels)
        seconds += panels[0].program.handicap
        scratch = max(panel.program.scratch_bytes for panel in panels)
        return Choice(problem, strategy, seconds, panels, scratch)

    known: list[KernelStrategy] = list(_TUNED)
    if (problem.memory_limit is not None or problem.structure.is_indivisible) and forced is None:
        try:
            return _cheapest(known, cost)
        except ValueError:  # This one needs no scratch at all.
            known = [_UNSPLIT_GENERAL]
    if forced and problem.structure.is_invariant:
        try:
            return cost(forced)
        except UnsuitableError as reason:
            raise ValueError(f"batch_invariant=True cannot run this: {reason}") from None
    return _cheapest(known if forced is None else [forced], cost)


def losers(chosen: Choice[S], searched: Choice[S]) -> list[tuple[str, float | str]]:
    """Every other strategy's estimate, or its refusal."""
    everyone = [(searched.strategy.name, searched.seconds), *searched.others]
    return [verdict for verdict in everyone if verdict[0] != chosen.strategy.name]


def _check_types(*dtypes: DType) -> None:
    for dtype in dtypes:
        if not is_device_dtype(dtype):
            raise TypeError(f"a GPU cannot multiply {dtype}: use device='cpu', or convert it")


@functools.lru_cache(maxsize=256)
def choose_for_list(problem: Problem, gpu: Gpu, forced: ClassicStrategy) -> tuple[Program, ...]:
    """For separately allocated matrices: each program takes the next so many of them."""

    if problem.modulus:
        raise _refusal(forced.name, "it takes no modulus")

    def cover(count: int) -> tuple[Program, ...]:
        a, b, out = (replace(x, batch=(count,)) for x in (problem.a, problem.b, problem.out))
        program = forced._program(replace(problem, a=a, b=b, out=out), gpu, listed=True)
        tables = 0 if program.loop else 3 * 8 * count
        if program.scratch_bytes + tables <= problem.scratch_limit:
            return (program,)
        if count == 1:
            raise _over_limit(problem.scratch_limit)
        return (*cover(count // 2), *cover(count - count // 2))

    try:
        return cover(problem.count)
    except UnsuitableError as reason:
        raise _refusal(forced.name, str(reason)) from None


def _refusal(name: str, why: float | str) -> ValueError:
    return ValueError(f"strategy {name!r} cannot run this: {why}; leave strategy= out")


def _over_limit(limit: int) -> UnsuitableError:
    return UnsuitableError(f"it needs more than the {format_bytes(limit)} of scratch allowed")


def _call_seconds(program: Program, gpu: Gpu) -> float:
    host = host_seconds(gpu.rates, len(program.launches), bool(program.gemm))
    return call_seconds(host, program.seconds)


def _cheapest(candidates: list[S], cost: Callable[[S], Choice[S]]) -> Choice[S]:
    choices: list[Choice[S]] = []
    refusals: list[tuple[str, float | str]] = []
    for strategy in candidates:
        try:
            choices.append(cost(strategy))
        except UnsuitableError as reason:
            refusals.append((strategy.name, str(reason)))
    if not choices:
        raise _refusal(*refusals[0])
    best, *rest = sorted(choices, key=lambda choice: choice.seconds)
    return replace(best, others=(*((c.strategy.name, c.seconds) for c in rest), *refusals))


def _in_panels(strategy: KernelStrategy, problem: Problem, gpu: Gpu) -> tuple[Panel, ...]:
    """The whole problem, or parts of the result whose scratch is each within the limit."""
    arrays, limit = (problem.a, problem.b, problem.out), problem.scratch_limit
    strides = [
        [step * x.dtype.itemsize for step in (*x.batch_strides, x.row_stride, x.col_stride)]
        for x in arrays
    ]

    @functools.cache
    def program(panels: Panels, sizes: Shape) -> Program:
        def part(side: int, x: Matrices) -> Matrices:
            rows, cols = panels.shape(side, sizes)[-2:]
            alignment = alignment_of(x.alignment, *panels.hops(side, strides[side]))
            return replace(x, batch=sizes[:-3], rows=rows, cols=cols, alignment=alignment)

        return strategy._program(problem.over(*itertools.starmap(part, enumerate(arrays))), gpu)

    def scratch(panels: Panels) -> int:
        return max(program(panels, sizes).scratch_bytes for sizes in panels.distinct_sizes())

    weights = problem.a.dtype.itemsize, problem.b.dtype.itemsize, 0
    narrowest = 1 if problem.structure.is_invariant else _NARROWEST_PANEL  # It has no other way.
    panels = Panels.of(problem)
    if not problem.structure.is_indivisible:
        panels = panels.within(limit, scratch, weights, (narrowest, narrowest, math.inf))
    if scratch(panels) > limit:
        raise _over_limit(limit)

    def offset(side: int, starts: Shape) -> int:
        pairs = zip(panels.index(side, starts), strides[side], strict=True)
        return sum((span.start or 0) * stride for span, stride in pairs)

    return tuple(
        Panel(program(panels, sizes), (offset(A, starts), offset(B, starts), offset(OUT, starts)))
        for starts, sizes in panels
    )
