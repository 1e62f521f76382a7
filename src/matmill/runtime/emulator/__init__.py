"""Runs the GPU's own PTX on the CPU, and checks each access: for checking and learning, not speed.

Importing this loads neither NVRTC nor LLVM; opening the emulator does.
"""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING

from matmill.errors import DeviceError
from matmill.runtime.program import Gpu

if TYPE_CHECKING:
    from matmill.runtime.emulator.device import Emulator

# A small Hopper card, so that modest products already take several waves of blocks.
CARD = Gpu("emulator", (9, 0), 4, 227 << 10, 1 << 20, 5e10, 1e9)
INSTALL = "in matmill's source folder, run pip install -e '.[check]'"


def require_nvrtc() -> str:
    """Its version."""
    try:
        from matmill.runtime.cuda import compiler

        return compiler.version()
    except (ImportError, DeviceError):
        remedy = INSTALL
        if sys.platform == "darwin":
            remedy = "NVIDIA has none for macOS, so use a Linux container (Arm will do)"
        raise DeviceError(f"the emulator needs NVRTC, NVIDIA's compiler: {remedy}") from None


@functools.cache
def open_emulator() -> Emulator:
    require_nvrtc()
    from matmill.runtime.emulator.device import Emulator

    return Emulator()
