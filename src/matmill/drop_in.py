"""`enable` and `disable`. PyTorch is imported only when they are called."""

from __future__ import annotations

import contextlib
import sys
from dataclasses import dataclass


@dataclass(frozen=True)
class _Enabled(contextlib.AbstractContextManager[None]):
    was_enabled: bool

    def __enter__(self) -> None:
        return None

    def __exit__(self, *error: object) -> None:
        (enable if self.was_enabled else disable)()


def enable() -> contextlib.AbstractContextManager[None]:
    """Makes PyTorch's own products run on matmill, where it refuses them or is clearly slower.

    It holds for every thread, until `disable`. In a `with`, it holds until that ends.
    """
    from matmill.frameworks import torch_drop_in

    return _Enabled(torch_drop_in.switch(on=True))


def disable() -> None:
    """Gives PyTorch its own products back."""
    if switchable := sys.modules.get("matmill.frameworks.torch_drop_in"):
        switchable.switch(on=False)
