"""Temporaries from one block of memory. Fresh pages for each would cost more than filling them."""

from __future__ import annotations

import math

import numpy as np

from matmill.cpu.layouts import Array
from matmill.dtypes import DType
from matmill.problem import Shape, round_up

_LINE = 64


class Scratch:
    """Arrays by name: asking for a name again overwrites what it held."""

    def __init__(self, size: int) -> None:
        self._block = np.empty(size, np.uint8)
        self._places: dict[str, slice] = {}
        self._used = 0

    def clear(self) -> None:
        self._places, self._used = {}, 0

    def empty(self, name: str, shape: Shape, dtype: DType) -> Array:
        size = math.prod(shape) * dtype.itemsize
        place = self._places.get(name)
        if place is None or place.stop - place.start < size:
            if self._used + size > self._block.size:
                return np.empty(shape, dtype)
            place = self._places[name] = slice(self._used, self._used + size)
            self._used += round_up(size, _LINE)
        return np.ndarray(shape, dtype, self._block, place.start)

    def like(self, name: str, x: Array, dtype: DType) -> Array:
        """Dense matrices of `x`'s shape, in whichever order is nearer its own."""
        if 0 < abs(x.strides[-2]) < abs(x.strides[-1]):
            return self.empty(name, x.mT.shape, dtype).mT
        return self.empty(name, x.shape, dtype)

    def copy(self, name: str, x: Array, dtype: DType) -> Array:
        copy = self.like(name, x, dtype)
        np.copyto(copy, x, casting="unsafe")
        return copy

    def cast(self, name: str, x: Array, dtype: DType) -> Array:
        return x if x.dtype == dtype else self.copy(name, x, dtype)
