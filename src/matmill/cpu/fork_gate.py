"""Keeps a fork out of BLAS.

OpenBLAS stops its threads before a fork. If one of ours is in a product just then, both processes
hang. So a fork waits for the calls that are running, and new ones wait for the fork.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_gate = threading.RLock()
_inside: list[int] = []  # The threads that are past the gate.


def between_forks(function: Callable[P, T]) -> Callable[P, T]:
    """The function must wait for no lock, and call no other such function."""

    def gated(*arguments: P.args, **keywords: P.kwargs) -> T:
        thread = threading.get_ident()
        try:
            with _gate:
                _inside.append(thread)
            return function(*arguments, **keywords)
        finally:
            if thread in _inside:
                _inside.remove(thread)

    return gated


def _close() -> None:
    _gate.acquire()
    while set(_inside) - {threading.get_ident()}:
        time.sleep(1e-3)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_close, after_in_parent=_gate.release, after_in_child=_gate.release)
