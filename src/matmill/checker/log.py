"""Where a check puts what it finds, as it finds it."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any

from matmill.checker.building.source import source_of
from matmill.checker.report import Finding
from matmill.runtime.emulator.translator.ptx import Line

#: Is sent the name of a field of `Report`, or "progress", and a value.
Send = Callable[[str, Any], None]


def finding(kind: str, line: Line | None, message: str, repair: str = "", **more: Any) -> Finding:
    if line is None:
        return Finding(kind, message, repair, **more)
    return Finding(kind, message, repair, file=line.file, line=line.number, **more)


note = functools.partial(finding, severity="note")


class Log:
    """It keeps the first finding of each kind on each line. `subject` is named where no line is."""

    def __init__(self, subject: str, send: Send) -> None:
        self._subject, self.send = subject, send
        self._seen: set[tuple[Any, ...]] = set()
        self.errors = 0

    def add(self, *findings: Finding) -> None:
        for x in findings:
            if (key := (x.kind, x.file, x.line, x.severity)) in self._seen:
                continue
            self._seen.add(key)
            self.errors += x.is_error
            text = source_of(x.file).line(x.line) if x.line and os.path.isfile(x.file) else ""
            self.send("findings", dataclasses.replace(x, file=self.shown(x.file), source=text))

    def shown(self, file: str) -> str:
        """As the user wrote it, or else from the current folder where that is shorter."""
        if not file or os.path.realpath(file) == os.path.realpath(self._subject):
            return self._subject
        return min(os.path.relpath(file), os.path.normpath(file), key=len)

    def checked(self, text: str) -> None:
        self.send("checked", text)
