"""Finding a product in a batch of any number of axes."""

from __future__ import annotations

from typing import Any

from matmill.cpu.kernel import RunSizes
from matmill.cpu.kernels.intrinsics import inlined

_FIRST_AXIS = len(RunSizes._fields)


@inlined
def locate(layout: Any, index: int) -> tuple[int, int, int]:
    """The offsets in a, b and out of one product in the batch."""
    at_a = at_b = at_out = 0
    axis = _FIRST_AXIS
    while index:
        index, position = index // layout[axis], index % layout[axis]
        at_a += position * layout[axis + 1]
        at_b += position * layout[axis + 2]
        at_out += position * layout[axis + 3]
        axis += 4
    return at_a, at_b, at_out
