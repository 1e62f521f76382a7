"""How the skinny kernels cut up the result. Shared by them and by the code that runs them."""

from __future__ import annotations

BUFFER = 4096  # Elements in each of a kernel's local arrays, which should stay in the L1 cache.
TILE_ROWS = 16
DOTS_COLUMNS = 32


def tile_columns(rows: int, by_dots: bool) -> int:
    return DOTS_COLUMNS if by_dots else BUFFER // min(rows, TILE_ROWS) // 16 * 16
