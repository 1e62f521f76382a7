"""A progress bar on standard error, once work in panels has gone on for a while."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import Any

from matmill.run.progress import reporting_to

_QUIET_SECONDS = 1.0


@contextlib.contextmanager
def progress_bar() -> Iterator[None]:
    """It listens even with no terminal to draw on: that makes panels short, and Ctrl-C prompt."""
    started = time.monotonic()
    bar: Any = None

    def show(doing: str, done: int, total: int) -> None:
        nonlocal bar
        if bar is None:
            if not sys.stderr.isatty() or time.monotonic() - started < _QUIET_SECONDS:
                return
            from rich.console import Console
            from rich.progress import Progress

            bar = stack.enter_context(Progress(console=Console(stderr=True), transient=True))
            bar.add_task(doing)
        (task,) = bar.task_ids
        (bar.update if done else bar.reset)(task, description=doing, completed=done, total=total)

    with contextlib.ExitStack() as stack, reporting_to(show):
        yield
