"""A workload's random operands, made on the device."""

from __future__ import annotations

import math
import zlib
from typing import Any

import numpy as np

from matmill.bench.libraries import Holder
from matmill.bench.orders import in_order, stored_shape
from matmill.bench.workloads import Workload
from matmill.dtypes import DType
from matmill.problem import Shape

_TOP_PERCENT = 2.3263  # One normal value in a hundred is larger.


class Operands:
    """`a` and `b` are views of the contiguous arrays in `stored`."""

    def __init__(self, workload: Workload, holder: Holder) -> None:
        self.workload, self.holder = workload, holder
        self.seed = zlib.crc32(workload.name.encode())
        holder.seed(self.seed)
        self.stored = (
            self._random(stored_shape(workload.a_shape, workload.a_order)),
            self._random(stored_shape(workload.b_shape, workload.b_order)),
        )
        self.a = in_order(self.stored[0], workload.a_order)
        self.b = in_order(self.stored[1], workload.b_order)

    def change(self) -> None:
        """New values in place, so that an earlier result left in reused memory is wrong now."""
        smaller = min(self.stored, key=lambda array: math.prod(array.shape))
        self.holder.copy(smaller, self._random(tuple(smaller.shape)))

    def _random(self, shape: Shape) -> Any:
        count, dtype = math.prod(shape), self.workload.dtype
        if self.workload.modulus:
            return self.holder.integers(0, self.workload.modulus, count, dtype).reshape(shape)
        if self.workload.values == "small":
            return self.holder.integers(-100, 101, count, dtype).reshape(shape)
        return full_range(self.holder, count, dtype).reshape(shape)


def full_range(holder: Holder, count: int, dtype: DType) -> Any:
    """Integers of any bits, normal floats, or bools of which 1% are true."""
    if dtype.kind == "b":
        return holder.normal(count, np.dtype(np.float32)) > _TOP_PERCENT
    if dtype.kind == "c":
        return holder.view(holder.normal(2 * count, np.finfo(dtype).dtype), dtype)
    if dtype.kind in "iu":
        size = count * dtype.itemsize
        words = holder.integers(-(2**31), 2**31, math.ceil(size / 4), np.dtype(np.int32))
        return holder.view(holder.view(words, np.dtype(np.uint8))[:size], dtype)
    return holder.normal(count, dtype)
