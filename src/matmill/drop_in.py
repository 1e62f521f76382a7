"""`enable` and `disable`. PyTorch is imported only when they are called."""

from __future__ import annotations

import contextlib
import threading

_lock = threading.Lock()
_holds = 0  # It is on while there is any, since blocks in threads may overlap.
_generation = 0  # `disable` starts a new one, and so ends every hold.


class _Hold(contextlib.AbstractContextManager[None]):
    def __init__(self) -> None:
        self._generation: int | None = _generation

    def __enter__(self) -> None:
        return None

    def __exit__(self, *error: object) -> None:
        with _lock:
            if self._generation == _generation:
                self._generation = None
                _set_holds(_holds - 1)


def enable() -> contextlib.AbstractContextManager[None]:
    """Makes PyTorch's own products run on matmill, where it refuses them or is clearly slower.

    It holds for every thread, until `disable`. In a `with`, it holds until that ends.
    """
    with _lock:
        _set_holds(_holds + 1)
        return _Hold()


def disable() -> None:
    """Gives PyTorch its own products back."""
    global _generation
    with _lock:
        _generation += 1
        _set_holds(0)


def _set_holds(count: int) -> None:
    global _holds
    if count or _holds:
        from matmill.frameworks import torch_drop_in

        torch_drop_in.switch(on=count > 0)
    _holds = count
