"""Finds the roles, the launch and a size at which something multiplies, or comes nearest to it."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from matmill.checker.claims.attempts import Attempt, Callee, attempt
from matmill.checker.claims.conventions import Convention
from matmill.checker.claims.kernels import (
    HUNG,
    SOUND,
    BareKernel,
    first_block,
    given_launches,
    likely_blocks,
)
from matmill.checker.settings import Settings, Size
from matmill.runtime.emulator.abi import Kind
from matmill.runtime.emulator.machine import Buffer

#: Unequal, and whole numbers of ever larger tiles.
WHOLE_TILES = {
    16: Size(32, 64, 48, 3),
    32: Size(64, 128, 96, 3),
    128: Size(256, 128, 384, 2),
    256: Size(512, 256, 768, 2),
}

_TILE = re.compile(r"^(?!.*thread)(.*(tile|block|template)|(.*_)?[BT][MNKSW]$)", re.IGNORECASE)
_OFF_TILES = Size(133, 70, 139, 2)
_MOST_CONVENTIONS, _MOST_BLOCKS = 24, 3
_FEWEST_GUESSES, _MOST_GUESSES, _MOST_MULTIPLICATIONS = 4, 60, 16_000_000  # At each size.
# No other guess would mend these, or they would not have been told from noise.
_CONCLUSIVE = {"last-term", "carried-sum", "diagonal", "elementwise", "wrong-scale"}


class Guess(NamedTuple):
    callee: Callee
    convention: Convention
    attempt: Attempt


def _sizes(settings: Settings, constants: Mapping[str, int]) -> list[Size]:
    """The source's constants hint at its tiles. The last is a square."""
    if settings.sizes:
        return sorted(settings.sizes, key=lambda x: (-len(set(x[:3])), x.multiplications))[:1]
    tiles = [x for name, x in constants.items() if _TILE.search(name)]
    largest = max((x for x in tiles if x in (16, 32, 64, 128, 256)), default=32)
    odd = [Size(2 * x, 4 * x, 3 * x, 3) for x in tiles if 2 < x < 64 and 32 % x][:1]
    whole = [x for tile, x in WHOLE_TILES.items() if min(largest, 32) <= tile <= 4 * largest]
    return [*odd, *whole, Size(2 * largest, 2 * largest, 2 * largest, 2)]


class _Launches:
    """A bare kernel's likeliest launches. Each block is tried alone, on a square, for which the
    order of the sizes need not be known."""

    def __init__(
        self, callee: BareKernel, settings: Settings, constants: Mapping[str, int]
    ) -> None:
        self._callee, self._settings = callee, settings
        stated = settings.block
        self._blocks = [stated] if stated else likely_blocks(callee.kernel, constants)
        self._ranked: dict[object, tuple[list[list[BareKernel]], Iterator[list[BareKernel]]]] = {}
        self.has_sound_block = False
        self.tile = 1  # The shorter side of what the best block writes.

    def of(self, convention: Convention, size: Size, rank: int) -> list[BareKernel]:
        """Those of the block that ranks so."""
        settings, side = self._settings, min(max(size[:3]), 256)
        square = convention.allowed(Size(side, side, side, size.batch))
        blocks = self._best_first(replace(convention, layout=None), square)
        known, rest = self._ranked.setdefault((square, convention.operands), ([], blocks))
        known += itertools.islice(rest, max(0, rank + 1 - len(known)))
        launches = known[rank] if rank < len(known) else []
        if settings.grid and launches:
            return list(given_launches(launches[0], convention, settings))
        blank = list(map(bytes, self._callee.signature.parameter_sizes))
        sizes, distinct = (size, convention.allowed(_OFF_TILES)), dict[object, BareKernel]()
        for x in launches:
            distinct.setdefault(tuple(x.launch(blank, each).blocks for each in sizes), x)
        return list(distinct.values())

    def _best_first(self, convention: Convention, square: Size) -> Iterator[list[BareKernel]]:
        others = []
        for threads in self._blocks:
            callee = replace(self._callee, threads=threads)
            score, side, grids = first_block(callee, convention, square)
            launches = [replace(callee, grid=grid) for grid in grids]
            if score == SOUND:
                self.has_sound_block, self.tile = True, max(self.tile, side)
                yield launches
            else:
                others.append((score, side, launches))
            if score == HUNG:
                break
        others.sort(key=lambda other: other[0], reverse=True)
        for _, side, launches in () if self.has_sound_block else others:
            self.tile = max(self.tile, side)
            yield launches


def _fits(tried: Attempt) -> bool:
    """Whether its sizes and its grid seem to be those that the code expects."""
    faults = (x for run in tried.result.runs for x in run.outcome.faults)
    has_strayed = any(x.kind == Kind.OUT_OF_BOUNDS and isinstance(x.region, Buffer) for x in faults)
    return tried.is_whole and not has_strayed


def _has_many_blocks(guess: Guess) -> bool:
    return any(min(run.launch.blocks[:2]) >= 4 for run in guess.attempt.result.runs)


def _falls_short(guess: Guess) -> bool:
    """Whether its grid covers the size that it was tried at only by chance."""
    size = guess.convention.allowed(_OFF_TILES)
    other = attempt(guess.callee, guess.convention, guess.attempt.result.product, size)
    return not other.passes and not any(x.is_error for x in other.faults)


def _is_conclusive(tried: Attempt, has_no_sound_block: bool) -> bool:
    """Whether no other guess would mend it."""
    kinds = {x.kind for x in (*tried.faults, tried.mistake) if x and x.is_error}
    is_its_own = has_no_sound_block and any(x.is_error for x in tried.faults)
    return "hang" in kinds or (bool(kinds & _CONCLUSIVE or is_its_own) and _fits(tried))


def probe(
    callee: Callee, conventions: list[Convention], settings: Settings, constants: Mapping[str, int]
) -> Guess:
    launches = _Launches(callee, settings, constants) if isinstance(callee, BareKernel) else None
    best: Guess | None = None

    def guesses(size: Size) -> Iterator[Guess]:
        fitting = [x for x in conventions if not settings.sizes or x.allowed(size)[:3] == size[:3]]
        ranks = range(_MOST_BLOCKS if launches else 1)
        pairs = itertools.product(fitting[:_MOST_CONVENTIONS], ranks)
        # The likeliest convention gets every block before the others get any.
        for convention, rank in sorted(pairs, key=lambda pair: (pair[0] != fitting[0]) * pair[1]):
            if best and best.attempt.passes and convention != best.convention:
                continue
            allowed = convention.allowed(size)
            for each in launches.of(convention, allowed, rank) if launches else [callee]:
                yield Guess(each, convention, attempt(each, convention, None, allowed))

    *oblong, square = _sizes(settings, constants)
    for size in (*oblong, square):
        # Larger tiles would explain only accesses out of bounds, or results that are not written.
        is_small = launches.tile * 8 <= size.m if launches else best and _has_many_blocks(best)
        if best and size != square and (_fits(best.attempt) or is_small):
            continue
        affordable = max(_FEWEST_GUESSES, _MOST_MULTIPLICATIONS // math.prod(size[:3]))
        for guess in itertools.islice(guesses(size), min(affordable, _MOST_GUESSES)):
            is_given = not launches or settings.grid
            if guess.attempt.passes and (is_given or not _falls_short(guess)):
                return guess
            if _is_conclusive(guess.attempt, bool(launches and not launches.has_sound_block)):
                return best if best and best.attempt.passes else guess
            if not best or guess.attempt.score > best.attempt.score:
                best = guess
            if launches and launches.tile > size.m and size in oblong[:-1]:
                break
        if best and best.attempt.passes:
            break
    if not best:
        raise ValueError(f"{callee.signature.name} has no parameters for the size {square}")
    return best
