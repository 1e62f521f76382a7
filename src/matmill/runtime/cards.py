"""Common cards by name, so that a plan can be made for one that is not here."""

from __future__ import annotations

from matmill.runtime.program import Gpu

# The model, capability, multiprocessors, shared KiB, L2 MiB, peak GB/s and boost MHz.
_CARDS = {
    "t4": ("T4", (7, 5), 40, 64, 4, 320, 1590),
    "a100": ("A100 40GB", (8, 0), 108, 163, 40, 1555, 1410),
    "rtx3090": ("RTX 3090", (8, 6), 82, 99, 6, 936, 1695),
    "l4": ("L4", (8, 9), 58, 99, 48, 300, 2040),
    "l40s": ("L40S", (8, 9), 142, 99, 96, 864, 2520),
    "rtx4090": ("RTX 4090", (8, 9), 128, 99, 72, 1008, 2520),
    "h20": ("H20", (9, 0), 78, 227, 60, 4000, 1980),
    "h100": ("H100 SXM", (9, 0), 132, 227, 50, 3352, 1980),
    "h200": ("H200 SXM", (9, 0), 132, 227, 60, 4800, 1980),
    "b200": ("B200", (10, 0), 148, 227, 126, 8000, 1965),
    "b300": ("B300", (10, 3), 148, 227, 126, 8000, 1965),
    "rtx5090": ("RTX 5090", (12, 0), 170, 99, 96, 1792, 2407),
}
NAMES = ", ".join(_CARDS)


def named_card(name: str) -> Gpu:
    if name.lower() not in _CARDS:
        raise ValueError(f"unknown card {name!r}: use one of {NAMES}")
    model, capability, multiprocessors, shared, l2, peak, clock = _CARDS[name.lower()]
    copying = 0.9e9 * peak  # As for a card that is here.
    return Gpu(
        model, capability, multiprocessors, shared << 10, l2 << 20, copying, 1e6 * clock, True
    )
