"""What a check found, as text and as JSON."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Literal

CLEAN, FAULTY, BAD_INPUT, NOT_CHECKED = range(4)


@dataclass(frozen=True)
class Finding:
    """One cause.

    Attributes:
        kind: A fixed word, such as "race" or "out-of-bounds". The other texts may change.
        message: What happens.
        repair: The likely remedy, if there is one.
        file, line, source: Where, and that line's text.
        thread, block: The first that was seen to do it.
    """

    kind: str
    message: str
    repair: str = ""
    severity: Literal["error", "note"] = "error"
    file: str = ""
    line: int | None = None
    source: str = ""
    thread: tuple[int, int, int] | None = None
    block: tuple[int, int, int] | None = None

    @property
    def is_error(self) -> bool:
        return self.severity == "error"

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else self.file
        lines = [f"{place}: {self.severity}: {self.message}"]
        if self.source:
            lines.append(f"{self.line:>5} | {self.source}")
        return "\n".join([*lines, f"        {self.repair}"] if self.repair else lines)


@dataclass(repr=False)
class Report:
    """True where nothing is wrong. Print it to see the rest. Made by `check`.

    Attributes:
        findings: Errors, with the root cause first, and then notes.
        checked: What was taken for the operands, and which launches and sizes ran.
        obstacle: Why it did not compile, or what could not be run.
        output: What the program and its kernels printed.
    """

    findings: list[Finding] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    obstacle: str = ""
    output: str = ""
    _is_bad_input: bool = False

    @property
    def errors(self) -> list[Finding]:
        return [x for x in self.findings if x.is_error]

    @property
    def status(self) -> int:
        """The command's: 0 clean, 1 a fault, 2 bad input, 3 not all of it could be run."""
        if self._is_bad_input:
            return BAD_INPUT
        return FAULTY if self.errors else NOT_CHECKED if self.obstacle else CLEAN

    def __bool__(self) -> bool:
        return self.status == CLEAN

    def __repr__(self) -> str:
        count = len(self.errors)
        verdict = f"{count} error{'s' * (count > 1)}" if count else "no errors"
        last = [self.obstacle] if self.obstacle else []
        last += [verdict] if count or not self.obstacle else []
        return "\n".join([*map(str, self.findings), *self.checked, *last])

    def to_json(self) -> str:
        fields = {k: x for k, x in dataclasses.asdict(self).items() if not k.startswith("_")}
        return json.dumps({"status": self.status, **fields}, indent=2)


class ObstacleError(Exception):
    """The check cannot go on. The message says why."""


class CompileError(ObstacleError):
    """Or other bad input. The message is the compiler's own, where there is one."""


class NoProductError(ObstacleError):
    """A function's parameters describe no product."""
