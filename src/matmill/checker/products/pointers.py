"""A product's operands in the emulator's buffers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from matmill.checker.launches import holding
from matmill.checker.products.model import A, Array, B, C, Values, random_values
from matmill.dtypes import DType
from matmill.runtime.emulator.abi import Flag
from matmill.runtime.emulator.machine import Buffer


class Pointer(NamedTuple):
    """It serves for any clone of its buffer."""

    address: int
    dtype: DType
    length: int

    def _span(self, buffers: Sequence[Buffer]) -> tuple[Buffer, slice]:
        buffer = holding(buffers, self.address)
        assert buffer
        start = self.address - buffer.address
        return buffer, slice(start, start + self.length * self.dtype.itemsize)

    def elements(self, buffers: Sequence[Buffer]) -> Array:
        buffer, part = self._span(buffers)
        return buffer.bytes[part].view(self.dtype)

    def flags(self, buffers: Sequence[Buffer]) -> Array:
        """A row for each element."""
        buffer, part = self._span(buffers)
        return buffer.flags[part].reshape(-1, self.dtype.itemsize)

    def has(self, flag: int, buffers: Sequence[Buffer]) -> Array:
        return np.asarray(self.flags(buffers)[:, 0] & flag > 0)


def fill(pointers: Sequence[Pointer], buffers: Sequence[Buffer], k: int, is_hard: bool) -> None:
    """With random values. Inputs past A, B and C, such as a bias, get zeros."""
    dtypes = tuple(x.dtype for x in pointers[:3])
    for which, x in reversed(list(enumerate(pointers))):  # The others may be the same memory.
        is_random = which < C or (which == C and not is_hard)
        values = random_values(x.length, dtypes, which, k, is_hard, 0) if is_random else 0
        x.elements(buffers)[:], x.flags(buffers)[:] = values, Flag.INITIALISED


def values_in(pointers: Sequence[Pointer], before: list[Buffer], after: list[Buffer]) -> Values:
    a, b, old = (pointers[which].elements(before) for which in (A, B, C))
    return Values(a, b, old, pointers[C].elements(after), pointers[C].has(Flag.WRITTEN, after))
