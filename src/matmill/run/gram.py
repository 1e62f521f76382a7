"""What a Gram product of host arrays needs after its panels: its diagonal, and its symmetry."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

_BLOCK = 128  # So that what is transposed stays in the cache.
_above_diagonal = functools.cache(lambda side: ~np.tri(side, dtype=bool))


def diagonal_of(matrices: NDArray[Any]) -> NDArray[Any]:
    """A view that can be written."""
    return np.asarray(np.einsum("...ii->...i", matrices))


class Diagonal:
    """The sums of squares from the parts of K, added in pairs, since a chain of them drifts.

    Each is taken out of the result before the next part is added, since kernels may overwrite it.
    """

    def __init__(self) -> None:
        self._sums: dict[int, NDArray[Any]] = {}  # By the number of parts in each.

    @np.errstate(all="ignore")
    def add(self, squares: NDArray[Any], parts: int = 1) -> None:
        if parts in self._sums:
            self.add(squares + self._sums.pop(parts), 2 * parts)
        else:
            self._sums[parts] = squares

    @np.errstate(all="ignore")
    def move_to(self, out: NDArray[Any]) -> None:
        while self._sums:
            diagonal_of(out)[...] += self._sums.popitem()[1]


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
        diagonal_of(out).imag = 0
