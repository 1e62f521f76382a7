"""What `matmill compare` runs: one case, a sweep or the map, each as rounds of CSV rows."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from matmill import strategies
from matmill.bench.compare import winners
from matmill.bench.compare.arenas import Arena
from matmill.bench.compare.cases import Case
from matmill.bench.compare.contest import Contest
from matmill.cli import settings
from matmill.cli.compare_report import Record, records_of, show_matrices
from matmill.cli.output import note
from matmill.dtypes import DEVICE_DTYPES, FLOAT32, DType
from matmill.problem import Shape
from matmill.strategy import CpuStrategy, Strategy

_SIZE, _EMULATOR_SIZE = 512, 32


@dataclass
class Source:
    """Operands that are `given`, or else generated: of these `shapes`, or else square."""

    dtype: DType | None
    fill: str
    size: int | None
    batch: int | None
    shapes: tuple[Shape, Shape] | None = None
    given: Case | None = None

    def case(self) -> Case:
        if self.given:
            return self.given
        square = (*([self.batch] if self.batch else []), *[self.size or _SIZE] * 2)
        dtype = FLOAT32 if self.dtype is None else self.dtype
        return Case.generated(*(self.shapes or (square, square)), dtype, self.fill)


class Session:
    def __init__(
        self, arena: Arena, named: Sequence[Strategy], source: Source, limit: float, show: bool
    ) -> None:
        self.arena, self.source, self._limit, self._show = arena, source, limit, show
        on_cpu = arena.device == "cpu"
        self.strategies = list(named) or [
            x for x in strategies.ALL.values() if isinstance(x, CpuStrategy) == on_cpu
        ]
        source.size = source.size or (_SIZE if arena.is_timed else _EMULATOR_SIZE)

    def once(self) -> Iterator[list[Record]]:
        yield self._round(self.source.case(), self.strategies)

    def sweep(self, text: str) -> Iterator[list[Record]]:
        name, _, listed = text.partition("=")
        values = settings.split(listed)
        if not values:
            raise ValueError(f"--sweep takes a name and its values, as in tw=1,2,4, not {text!r}")
        if name in ("size", "batch"):
            if self.source.given or self.source.shapes:
                raise ValueError(f"A B does not go with a sweep of {name}")
            if not all(re.fullmatch("[1-9][0-9]*", value) for value in values):
                raise ValueError(f"a {name} is a whole number above 0, and these are {listed!r}")
            for value in values:
                changes: dict[str, Any] = {name: int(value)}
                yield self._round(
                    replace(self.source, **changes).case(), self.strategies, name, value
                )
            return
        entrants = [self.with_setting(name, value) for value in values]
        case = self.source.case()
        for value, some in zip(values, entrants, strict=True):
            yield self._round(case, some, name, value)

    def with_setting(self, name: str, value: str) -> list[Strategy]:
        """Those of the strategies that take it."""
        having = [x for x in self.strategies if name in settings.setting_names(x)]
        changed, errors = [], []
        for strategy in having or self.strategies[:1]:
            try:
                changed.append(settings.with_setting(strategy, name, value))
            except ValueError as error:
                errors.append((strategy.name, error))
        if not changed:
            raise errors[0][1]
        for strategy_name, reason in errors:
            note(f"without {strategy_name} ({reason})")
        return changed

    def map(self) -> Iterator[list[Record]]:
        dtype = self.source.dtype
        dtypes = [DEVICE_DTYPES["int32"], FLOAT32] if dtype is None else [dtype]
        for contest in winners.contests(dtypes, self.strategies, self.arena, self._limit):
            yield records_of(contest, "map", "")

    def _round(
        self, case: Case, entrants: Sequence[Strategy], swept: str = "", value: str = ""
    ) -> list[Record]:
        contest = Contest(case, entrants, self.arena, self._limit)
        self.arena.compile_ahead(contest.kernels())
        contest.hold(in_full=True)
        if self._show:
            show_matrices(contest)
        return records_of(contest, swept, value)
