"""A bare kernel as something to call, and the launches that it may have been written for."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from matmill.checker.building.kernels import UserKernel
from matmill.checker.claims.attempts import Called, longest_block, make_operands, readings
from matmill.checker.claims.conventions import Convention
from matmill.checker.faults import run_and_judge
from matmill.checker.launches import HANGS, Launch, Runner, cloned, refusal, times
from matmill.checker.products.model import C, best_fit
from matmill.checker.products.pointers import values_in
from matmill.checker.report import CompileError
from matmill.checker.settings import Settings, Size, evaluate, evaluate_one
from matmill.runtime.emulator import CARD
from matmill.runtime.emulator.abi import Kind
from matmill.runtime.emulator.machine import Buffer, Dim3

SOUND = True, 4, 0  # The score of a block that writes, is right, and has no faults.
HUNG = True, -1, 0

_FIRST_ADDRESS, _APART = 1 << 45, 1 << 36
_OF_BLOCKS = re.compile(r"block|tile|thread|^[BT]S$", re.IGNORECASE)
_USUAL_SIDES = 16, 32, 8, 4
_USUAL_THREADS = 256, 1024, 128, 64, 512, 32
_RECTANGLES = (32, 8), (32, 4), (16, 8), (8, 16), (32, 16), (8, 32), (64, 4), (4, 32)
_SIZES = "M", "K", "N", "batch"
_FAR = 4096  # Blocks along each axis, so that no loop over the grid comes round.


@dataclass
class BareKernel:
    kernel: UserKernel
    runner: Runner
    threads: Dim3 = (1, 1, 1)
    grid: str = "1"
    shared: str | None = None
    names: tuple[tuple[str, str], ...] = ()  # Parameters that the grid may name, with their roles.
    _count: int = 0

    def __post_init__(self) -> None:
        self.signature = self.kernel.signature
        self.kernel.most_dynamic_bytes = CARD.shared_bytes

    def buffer(self, name: str, size: int) -> Buffer:
        self._count = self._count % 64 + 1
        return Buffer.new(name, _FIRST_ADDRESS + self._count * _APART, size)

    def launch(self, arguments: Sequence[bytes], size: Size) -> Launch:
        names = size.names | {name: evaluate_one(role, size.names) for name, role in self.names}
        across, down, deep, *more = *evaluate(self.grid, names), 1, 1
        if len(more) > 2 or min(across, down, deep) < 0:
            raise CompileError(f"the grid {self.grid!r} is not up to three counts of blocks")
        x = self.kernel.translation
        usual = CARD.shared_bytes - x.static_shared_bytes if x.dynamic.name else 0
        shared = evaluate_one(self.shared, names) if self.shared else usual
        if shared < 0:
            raise CompileError(f"the shared memory {self.shared!r} is not a count of bytes")
        return Launch(self.kernel, (across, down, deep), self.threads, shared, tuple(arguments))

    def launches(
        self, arguments: Sequence[bytes], buffers: list[Buffer], size: Size
    ) -> list[Launch]:
        return [self.launch(arguments, size)]

    def call(self, arguments: Sequence[bytes], buffers: list[Buffer], size: Size) -> Called:
        launch = self.launch(arguments, size)
        if refused := refusal(launch):
            return Called(findings=[refused])
        everything = [*buffers, *cloned(self.kernel.build.variables.values())]
        self.runner.longest_block = longest_block(size)
        run, findings = run_and_judge(self.runner, launch, everything, cloned(everything))
        is_refused = bool(findings) and all(x.kind == "assertion" for x in findings)
        return Called([run], findings, is_refused)

    def __str__(self) -> str:
        return f"--block {times(self.threads).replace('×', 'x')} --grid '{self.grid}'"


def likely_blocks(kernel: UserKernel, constants: Mapping[str, int]) -> list[Dim3]:
    """From the source's constants and a template's values, and then from habit."""
    named = sorted(constants, key=lambda name: not _OF_BLOCKS.search(name))
    own = kernel.signature.template_values + [constants[name] for name in named]
    bound, is_flat = kernel.most_threads, "tid.y" not in kernel.translation.special
    if is_flat:
        counts = bound, *(x for x in own if x >= 32), *(x * x for x in own), *_USUAL_THREADS
        shapes = [(count, 1) for count in counts]
    else:
        shapes = [(side, side) for side in (*own, *_USUAL_SIDES)]
        shapes += [*itertools.permutations(dict.fromkeys(own[:4]), 2), *_RECTANGLES]
        # A thread may make several results.
        sides = (tile // each for tile, each in itertools.permutations(own[:5], 2) if each)
        shapes += [(side, side) for side in sides]
        shapes.sort(key=lambda x: math.prod(x) != bound)
    return [(x, y, 1) for x, y in dict.fromkeys(shapes) if 4 <= x * y <= (bound or 1024)]


def first_block(
    callee: BareKernel, convention: Convention, size: Size
) -> tuple[tuple[float, ...], int, list[str]]:
    """How well one block does alone, the shorter side of what it writes, and grids to cover C."""
    operands = make_operands(callee, convention, size)
    launch = replace(callee, grid=f"{_FAR},{_FAR}").launch(operands.arguments, size)
    if refusal(replace(launch, blocks=callee.kernel.executable.cluster)):
        return (False, 0, 0), 1, ["1"]  # It may be too large to run, and a call will say why.
    before, pointers = cloned(operands.buffers), operands.pointers
    callee.runner.longest_block = longest_block(size)
    everything = [*operands.buffers, *cloned(callee.kernel.build.variables.values())]
    run = replace(callee.runner, gives_up=True).run(launch, everything, only_block=0)
    values = values_in(pointers, before, run.buffers)
    product, share = best_fit(readings(operands.product, convention, len(pointers) > 3), values)
    written = (product or operands.product).view(C, values.written)
    # Too large a block strays. A count of other faults would favour one that is too small.
    kinds = {x.kind for x in run.outcome.faults}
    score = bool(written.any()), round(4 * share), -bool(kinds) - (Kind.OUT_OF_BOUNDS in kinds)
    score = HUNG if run.outcome.stop and run.outcome.stop[0] == HANGS else score
    _, rows, cols = (len(np.unique(x)) or 16 for x in np.nonzero(written))
    grids = _grids(callee, rows, cols, int(written.sum()) or 256, size, convention.gives("batch"))
    return score, min(rows, cols), list(dict.fromkeys(grids))


def _grids(
    callee: BareKernel, rows: int, cols: int, count: int, size: Size, is_batched: bool
) -> Iterator[str]:
    special = callee.kernel.translation.special
    used = [axis for axis in "xyz" if f"ctaid.{axis}" in special]
    wide, high, _ = callee.threads
    if len(used) == 1 and count == size.m * size.n < wide * high:  # The block has threads to spare.
        yield f"ceil({'batch*' * is_batched}M*N/{wide * high})"
    if len(used) == 2 and size.n == 1:  # A thread for each element of A.
        yield from (f"ceil(K/{wide}),ceil(M/{high})", f"ceil(M/{wide}),ceil(K/{high})")
    for down, across in ((rows, cols), (cols, rows)):
        m, n = f"ceil(M/{down})", f"ceil(N/{across})"
        whole = f"ceil({'batch*' * is_batched}M*N/{count})"
        if len(used) - is_batched >= 2:
            for parts in ([n, m], [m, n]):
                yield ",".join([*parts, "batch"] if is_batched else parts)
                yield ",".join(["batch", *parts] if is_batched else parts)
                if len(used) == 3 and not is_batched:  # It splits K.
                    yield from (",".join([*parts, f"ceil(K/{x})"]) for x in (wide, 1))
        elif is_batched:
            yield from (whole, "batch", f"{m}*{n},batch", f"batch,{m}*{n}")
            yield f"ceil(M*N/{count}),batch"
        else:
            before = "1," * (used == ["y"])
            along = [m] * (cols == size.n) + [n] * (rows == size.m)
            yield from (before + x for x in (*along, whole, f"{m}*{n}"))


def given_launches(
    callee: BareKernel, convention: Convention, settings: Settings
) -> Iterator[BareKernel]:
    """--grid's names are the sizes. Where the parameters' own differ, it may mean those."""
    own = tuple((x.name, role) for x, role in convention.numbers if role in _SIZES)
    others = tuple((name, role) for name, role in own if name not in _SIZES)
    for names in dict.fromkeys([others, own]):
        yield replace(callee, grid=settings.grid or "1", names=names)
