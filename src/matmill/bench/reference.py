"""Checks a sample of a result that stays on the device, against what matmill promises."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from matmill.bench.operands import Operands
from matmill.verification import reference
from matmill.verification.reference import PROMISED_EPS, Part


class Reference:
    """Where sampled rows meet sampled columns of sampled matrices, the first and last of each."""

    def __init__(self, operands: Operands) -> None:
        self._workload, self._holder = operands.workload, operands.holder
        count, m, n, k = self._workload.sizes
        self._part = part = Part.sample((count, m, n), k, operands.seed)

        def lines(operand: Any, wanted: NDArray[Any]) -> NDArray[Any]:
            batch = part.matrices if operand.ndim == 3 else np.zeros(1, np.intp)
            return self._fetch(operand[(None,) * (3 - operand.ndim)], np.ix_(batch, wanted))

        b = operands.b.swapaxes(-1, -2) if operands.b.ndim > 1 else operands.b
        rows, columns = lines(operands.a, part.rows), lines(b, part.columns)
        dtype, modulus = self._workload.out_dtype, self._workload.modulus
        self._reference = reference.Reference(rows, columns, dtype, modulus)

    def fault(self, result: Any, allowed_eps: float = PROMISED_EPS) -> str | None:
        """What is wrong with a result, if anything is."""
        shape, dtype = tuple(result.shape), self._holder.dtype_of(result)
        if (shape, dtype) != (self._workload.out_shape, self._workload.out_dtype):
            return f"the result is {dtype} {shape}"
        found = self._sample(result)
        right = self._reference.accepts(found, allowed_eps)
        return self._reference.fault(found, self._part, right)

    def error(self, result: Any) -> float:
        """Of floats: the largest |error| / (|A| @ |B|), in eps of the accumulator."""
        return float(self._reference.errors(self._sample(result)).max())

    def _sample(self, result: Any) -> NDArray[Any]:
        return self._fetch(result.reshape(self._workload.sizes[:3]), np.ix_(*self._part))

    def _fetch(self, array: Any, index: tuple[NDArray[Any], ...]) -> NDArray[Any]:
        holder = self._holder
        return holder.to_host(holder.bits(array)[index]).view(holder.dtype_of(array))
