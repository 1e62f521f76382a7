"""Makes a Gram product of host arrays exactly symmetric or Hermitian."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

_BLOCK = 128  # So that what is transposed stays in the cache.
_above_diagonal = functools.cache(lambda side: ~np.tri(side, dtype=bool))


def mirror(out: NDArray[Any], is_hermitian: bool) -> None:
    """Copies the lower triangle to the upper."""
    is_hermitian = is_hermitian and out.dtype.kind == "c"
    for start in range(0, out.shape[-1], _BLOCK):
        band = slice(start, start + _BLOCK)
        for other in (slice(x, x + _BLOCK) for x in range(0, start + 1, _BLOCK)):
            source = out[..., band, other].mT
            where = _above_diagonal(source.shape[-1]) if other == band else True
            np.copyto(out[..., other, band], source.conj() if is_hermitian else source, where=where)
    if is_hermitian:
        np.einsum("...ii->...i", out).imag = 0
