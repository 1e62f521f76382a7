"""What is too large to read. Each limit is checked before the memory is taken."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from pathlib import Path

from matmill.errors import format_bytes

LONGEST_LINE = 256 << 20
BYTES_A_CHARACTER = 40  # While a line is split into cells, as Python objects.

# Zeros really do shrink a thousandfold, so only a file that is also large is judged by its ratio.
FREE_EXPANSION = 256 << 20
LARGEST_RATIO = 500

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@functools.cache
def memory() -> int:
    """The machine's, or its container's if that is less."""
    sizes = [sys.maxsize]
    if hasattr(os, "sysconf"):
        sizes.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # No such file, or it says "max".
            sizes.append(int(Path(path).read_text()))
    return min(sizes)


def check_fits(size: int, what: str) -> None:
    if size > memory():
        raise MemoryError(
            f"{what} needs {format_bytes(size)} of memory, and there is {format_bytes(memory())}"
        )
