"""What a product is called with, beside its size: many kernels have a branch for each of these."""

from __future__ import annotations

from enum import Enum

import numpy as np

from matmill.checker.products.model import ALPHA, BETA, A, Array, B, Product


class Mode(Enum):
    """Each has the words that say so in a finding."""

    PLAIN = ""
    GAPS = "with gaps between the rows or the matrices"
    NO_BETA = "with beta = 0"
    NO_ALPHA = "with alpha = 1"
    ADDING = "with alpha = beta = 1"
    UNSCALED = "with alpha = 1 and beta = 0"
    SOME_ZEROS = "with zeros in the operands: single ones, rows, columns and tiles"
    FIRST_ZEROS = "with zeros in the operands' first tiles along K"
    ALL_ZEROS = "with only zeros in the operands"
    HARD = "on values that test the sums"

    @property
    def scalars(self) -> tuple[int, int]:
        """Alpha and beta."""
        return {
            Mode.NO_BETA: (ALPHA, 0),
            Mode.NO_ALPHA: (1, BETA),
            Mode.ADDING: (1, 1),
            Mode.UNSCALED: (1, 0),
            Mode.HARD: (1, 0),
        }.get(self, (ALPHA, BETA))


ZEROS = Mode.SOME_ZEROS, Mode.FIRST_ZEROS, Mode.ALL_ZEROS


def scalings(has_alpha: bool, has_beta: bool) -> list[Mode]:
    modes = [Mode.NO_BETA, Mode.ADDING] * has_beta + [Mode.NO_ALPHA] * has_alpha
    return modes + [Mode.UNSCALED] * (has_alpha and has_beta)


def _largest_tile(length: int) -> int:
    """The greatest power of two below it, which is a whole number of any smaller one."""
    return (1 << (length - 1).bit_length()) // 2


def put_zeros(product: Product, a: Array, b: Array, mode: Mode, seed: int = 0) -> None:
    """Into the operands' memory. The first block meets each pattern, since few others may run."""
    for which, memory in ((A, a), (B, b)):
        matrices = product.view(which, memory)
        lines = matrices if which == A else matrices.swapaxes(1, 2)  # K is last.
        if mode is Mode.ALL_ZEROS:
            lines[:] = 0
        elif mode is Mode.FIRST_ZEROS:
            lines[:, :, : _largest_tile(product.size.k)] = 0
        elif mode is Mode.SOME_ZEROS:
            lines[np.random.default_rng([which, seed]).random(lines.shape) < 0.25] = 0
            # B's lie after A's, or they would hide what is wrongly taken for A's zeros.
            for each in (lines, lines.swapaxes(1, 2)):
                tile = _largest_tile(each.shape[1]) // 2
                each[:, 1 + which :: 7] = each[:, (1 + which) * tile : (2 + which) * tile] = 0
