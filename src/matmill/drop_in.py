"""`enable` and `disable`. PyTorch is imported only when they are called."""

from __future__ import annotations

import contextlib
import sys
import threading

_lock = threading.Lock()
_holds: set[_Hold] = set()  # It is on while there is any, since blocks in threads may overlap.


class _Hold(contextlib.AbstractContextManager[None]):
    def __enter__(self) -> None:
        return None

    def __exit__(self, *error: object) -> None:
        with _lock:
            _holds.discard(self)
            _switch()


def enable() -> contextlib.AbstractContextManager[None]:
    """Makes PyTorch's own products run on matmill, where it refuses them or is clearly slower.

    It holds for every thread, until `disable`. In a `with`, it holds until that ends.
    """
    from matmill.frameworks import torch_drop_in

    with _lock:
        torch_drop_in.switch(on=True)
        _holds.add(hold := _Hold())
    return hold


def disable() -> None:
    """Gives PyTorch its own products back."""
    with _lock:
        _holds.clear()
        _switch()


def _switch() -> None:
    if switchable := sys.modules.get("matmill.frameworks.torch_drop_in"):
        switchable.switch(on=bool(_holds))
