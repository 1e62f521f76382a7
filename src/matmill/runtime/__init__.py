"""Where products run: the CPU, CUDA GPUs and the emulator. Knows no strategy."""

from __future__ import annotations

import re

from matmill.runtime.cuda import current_gpu


def check_name(name: object) -> str:
    """A device as users give it (a string or a torch.device), as its name."""
    text = str(name)
    if not re.fullmatch(r"cpu|emulator|cuda(:[0-9]{1,4})?", text):
        raise ValueError(f"unknown device {name!r}: use 'cpu', 'cuda', 'cuda:1' or 'emulator'")
    return text


def gpu_index(name: str) -> int:
    """Of a checked name that starts with "cuda"."""
    return current_gpu() if name == "cuda" else int(name.partition(":")[2])
