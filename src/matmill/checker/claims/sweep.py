"""Tries a product at the sizes that expose faults, and says for which it is right."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from matmill.checker.claims.attempts import Attempt, Attempter
from matmill.checker.claims.branches import briefly, errors_in, errors_on_zeros, told
from matmill.checker.faults import STRAY
from matmill.checker.log import Log, note
from matmill.checker.notes import speed_notes
from matmill.checker.products.model import C
from matmill.checker.products.modes import Mode
from matmill.checker.report import Finding
from matmill.checker.settings import Size

# Smaller than a block, off every tile, and with each size the longest in turn.
_AWKWARD = (
    Size(37, 19, 45, 2),
    Size(45, 67, 19, 3),
    Size(70, 33, 35, 2),
    Size(5, 3, 2, 3),
    Size(2, 3, 5),
    Size(1, 1, 1),
)
_LONG_K = 2048
_TALL_AND_WIDE = Size(1030, 3, 2), Size(2, 3, 1030)  # Past the threads of any block.
_QUICK = 1 << 20  # Multiplications.
_SMALL = 1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129


def _shortfall(attempt: Attempt) -> str:
    runs = attempt.result.runs
    if any(x.is_sampled for x in runs):
        return " (a sample of its blocks)"
    return " (too large for every race to be seen)" * any(x.outcome.lost_races for x in runs)


@dataclass
class Sweep:
    """`allowed` gives the nearest size that the code's parameters can describe."""

    log: Log
    attempter: Attempter
    allowed: Callable[[Size], Size]
    modes: Sequence[Mode] = ()  # Those that its parameters add to the ones for any product.
    is_launch_guessed: bool = False
    tried: dict[Size, Attempt] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._errors = self.log.errors  # Those of other kernels.

    def at(self, size: Size) -> Attempt:
        if (size := self.allowed(size)) not in self.tried:
            self.tried[size] = self.attempter(size)
        return self.tried[size]

    def fails(self, size: Size) -> bool:
        return not (self.at(size).passes or self.at(size).is_refused)

    def run(self, base: Size, asked: tuple[Size, ...]) -> Size | None:
        """Returns a size at which it is right. `base` is the likeliest to be one."""
        if asked:
            sizes = list(asked)
        elif self.at(base).passes:
            beyond = Size(base.m + 3, min(base.k, 64) + 5, base.n + 7, base.batch)
            sizes = [base, *_AWKWARD]
            sizes += [beyond] * (not any(map(self.fails, sizes)))
        else:
            sizes = [base]
        sizes = list(dict.fromkeys(map(self.allowed, sizes)))
        right = next((x for x in sizes if self.at(x).passes), None)
        failing = [x for x in sizes if self.fails(x)]
        if failing and right and not asked:
            right = self._least_right(right)
            self.log.add(self._only_some_sizes(right, failing))
        elif failing or not right:
            size = (failing or sizes)[0]
            self.log.add(*told(self.at(size).errors(), size))
        if right:
            sizes += self._harder(right, is_free=not asked, is_whole_tiles=bool(failing))
        self._conclude(sizes)
        return right

    def _harder(self, right: Size, is_free: bool, is_whole_tiles: bool) -> list[Size]:
        """The other modes, and each size made long in turn. Returns the new sizes."""
        errors = {mode: errors_in(self.attempter, right, mode) for mode in self.modes}
        self.log.add(*(x for each in errors.values() for x in each))
        self.log.add(*errors_on_zeros(self.attempter, right))
        start = right if is_whole_tiles else Size(9, 0, 11)
        long = self.allowed(start._replace(k=_LONG_K, batch=1))
        is_affordable = is_free and long.k == _LONG_K and long.multiplications < 1 << 24
        sizes = [long] * is_affordable
        # A block that is only our guess may be meant to grow with the matrix.
        if is_free and not (is_whole_tiles or self.is_launch_guessed):
            sizes += [x for x in _TALL_AND_WIDE if self.allowed(x) == x]
        for size in () if is_whole_tiles else filter(self.fails, sizes):
            self.log.add(*told(self.at(size).errors(), size))
        # A fault in the branch that the hard values take would be blamed on a narrow type.
        if not any(errors[x] for x in errors if x.scalars != Mode.PLAIN.scalars):
            self._test_sums(long if is_affordable and self.at(long).passes else right)
        attempt = self.at(right)
        self.log.add(*attempt.faults)
        for run in attempt.result.runs if self.log.errors == self._errors else ():
            self.log.add(*speed_notes(run, attempt.result.product.least_bytes))
        return sizes

    def _test_sums(self, size: Size) -> None:
        hard = briefly(self.attempter, size, Mode.HARD, lambda x: x.result.lost_precision())
        if not hard.is_refused:
            self.log.add(*told((x for x in hard.faults if x.is_error), size, Mode.HARD.value))
        self.log.add(*told(filter(None, [hard.result.lost_precision()]), size))

    def _conclude(self, sizes: list[Size]) -> None:
        for size in sizes:
            attempt = self.at(size)
            if attempt.is_refused and any(self.at(x).passes for x in sizes):
                why = attempt.faults[0].message if attempt.faults else "it exits"
                message = f"it refuses some sizes, such as {size}: {why}"
                self.log.add(note("refused-size", attempt.result.line_of(C), message))
        listed = ", ".join(f"{x}{_shortfall(self.at(x))}" for x in sizes)
        self.log.checked(f"sizes that ran, as M×K×N: {listed}")

    def _only_some_sizes(self, right: Size, failing: list[Size]) -> Finding:
        """One finding, though many accesses may fail."""
        telling = next((x for x in failing if self.at(x).mistake), failing[0])
        first = next(self.at(telling).errors())
        scope = self._scope(right, failing)
        repair = first.repair
        if "tiles" in scope and first.kind in (*STRAY, "never-written"):
            size = "x".join(map(str, right[:3]))
            repair = f"Guard the edges, or check only some sizes: --size {size}."
        smallest = f"the smallest size found to fail is {self._shrunk(failing)}"
        repair = f"It is right {scope}, and {smallest}. {repair}"
        return replace(first, message=f"{first.message} (at {telling})", repair=repair)

    def _scope(self, right: Size, failing: list[Size]) -> str:
        side = min(failing[0][:3])
        for axes in ("kn", "mk", "mn", "mkn"):
            equalised = [x._replace(**dict.fromkeys(axes, side)) for x in failing[:2]]
            if not any(map(self.fails, equalised)) and self.allowed(equalised[0]) != failing[0]:
                equal = " = ".join(axes.upper())
                return "only on squares" if axes == "mkn" else f"only where {equal}"
        twice = 2 * right.m
        oblong = [right._replace(**{x: twice}) for x in "mkn"]
        takes_oblongs = self.allowed(oblong[0]) != self.allowed(Size(twice, twice, twice))
        if len(set(right[:3])) == 1 and takes_oblongs and any(map(self.fails, oblong)):
            return "only on squares of whole tiles"
        tiles = {axis.upper(): self._tile(right, axis) for axis in "mkn"}
        if parts := [f"{axis} is a multiple of {tile}" for axis, tile in tiles.items() if tile > 1]:
            return f"only on whole tiles, where {' and '.join(parts)}"
        return f"at {right}, but not at every size"

    def _least_right(self, size: Size) -> Size:
        """Further tries are quicker there. A kernel with large tiles takes a second for a few."""
        for axis in "nmk":
            while size.multiplications > _QUICK and (length := getattr(size, axis)) > 1:
                smaller = size._replace(**{axis: length // (2 if length % 3 else 3)})
                if self.allowed(smaller) != smaller or not self.at(smaller).passes:
                    break
                size = smaller
        return size

    def _tile(self, right: Size, axis: str) -> int:
        """The least power of two by which a size may grow."""
        size: int = getattr(right, axis)
        low, high = -1, (size & -size).bit_length() - 1
        while high - low > 1:
            middle = (low + high) // 2
            grown = right._replace(**{axis: size + (1 << middle)})
            low, high = (low, middle) if self.at(grown).passes else (middle, high)
        return 1 << high

    def _shrunk(self, failing: list[Size]) -> Size:
        size = min(failing, key=lambda x: x.multiplications)
        for axis in ("batch", *"mknmkn"):
            lengths = [x for x in _SMALL if x < getattr(size, axis)]
            smaller = [self.allowed(size._replace(**{axis: x})) for x in lengths]
            size = next((x for x in smaller if self.fails(x)), size)
        return size
