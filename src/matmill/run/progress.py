"""Tells whoever is listening how far work in panels has come."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TypeAlias

Listener: TypeAlias = Callable[[str, int, int], None]  # What is going on, panels done, and in all.

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextlib.contextmanager
def reporting_to(listener: Listener | None) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def report(doing: str, done: int, total: int) -> None:
    if listener := _listener.get():
        listener(doing, done, total)


def is_watched() -> bool:
    return _listener.get() is not None


@contextlib.contextmanager
def stage(doing: str, total: int) -> Iterator[Callable[[], None]]:
    """Gives a function to call after each panel. Stages inside this one are not reported."""
    listener = _listener.get()
    if listener is None or total == 1:
        yield lambda: None
        return
    done = itertools.count(1)
    listener(doing, 0, total)
    with reporting_to(None):
        yield lambda: listener(doing, next(done), total)
