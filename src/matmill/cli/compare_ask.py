"""`matmill compare --interactive`"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from functools import partial

from matmill.cli import settings
from matmill.cli.compare_report import show_table
from matmill.cli.compare_run import Session
from matmill.cli.output import exit_for, note

_ASKED = {"tw": "TW", "tile": "tile", "block": "block", "grid": "grid"}


def converse(session: Session) -> None:
    session.source.case()  # A bad --fill is no typo that asking again could mend.
    note("Enter keeps the value shown, and q ends. A block or grid is 256, 16x16 or auto.")
    checks = []
    while _ask_all(session):
        try:
            (latest,) = session.once()
        except (MemoryError, ValueError) as error:
            note(f"that N is too large ({error})")
            continue
        show_table(latest)
        sys.stdout.flush()
        checks += [record["check"] for record in latest]
    exit_for(checks)


def _ask_all(session: Session) -> bool:
    """False once the user has had enough."""

    def set_size(text: str) -> None:
        if not re.fullmatch("[1-9][0-9]*", text):
            raise ValueError(f"N={text!r} is not possible: use a whole number above 0")
        session.source.size = int(text)

    def set_setting(name: str, text: str) -> None:
        session.strategies = [
            settings.with_setting(x, name, text) if name in settings.setting_names(x) else x
            for x in session.strategies
        ]

    if not _ask("N", str(session.source.size), set_size):
        return False
    for name, label in _ASKED.items():
        values = [getattr(x, name) for x in session.strategies if name in settings.setting_names(x)]
        if values and not _ask(label, settings.format_value(values[0]), partial(set_setting, name)):
            return False
    return True


def _ask(label: str, current: str, take: Callable[[str], None]) -> bool:
    while True:
        print(f"{label} [{current}]: ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line:
            note("")
        if not line or line.strip() in ("q", "quit"):
            return False
        try:
            if line.strip():
                take(line.strip())
        except ValueError as error:
            note(str(error))
        else:
            return True
