"""Keeps an array and its transpose in one memory, where they must be copied first."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from matmill.arrays import foreign
from matmill.arrays.numpy_arrays import NUMPY
from matmill.arrays.operations import are_transposes, is_tensor
from matmill.run.operands import Operands


class ProductOperands(Operands):
    """Those of a single product."""

    def __init__(self, a: Any, b: Any, out: Any) -> None:
        super().__init__((a, b), () if out is None else (out,))
        for index, array in enumerate(self.inputs):
            if self.gpu is None and not self._libraries[index]:  # Its export shows where it lies.
                self._arrays[index], self._libraries[index] = foreign.view(array).to_numpy(), NUMPY
        x, y = self._arrays[:2]
        may_be_copied = self.gpu is None or (is_tensor(x) and x.is_neg())
        self._is_gram = may_be_copied and are_transposes(x, y)
        self._is_hermitian = self._is_gram and is_tensor(x) and x.is_conj() != y.is_conj()
        if self._is_gram:  # An empty part gets all the checks, and no copy.
            self._arrays[1] = y[..., :0]

    @contextlib.contextmanager
    def opened(self, stream: Any, *, writes: bool = True) -> Iterator[list[Any]]:
        with super().opened(stream, writes=writes) as (a, b, *rest):
            if self._is_hermitian:  # Only a tensor can be conjugated without a copy.
                assert self.maker
                b = (a if is_tensor(a) else self.maker.from_numpy(a)).mH
            elif self._is_gram:
                b = a.mT
            yield [a, b, *rest]

    def from_numpy(self, result: Any, a: Any, b: Any) -> Any:
        return result if is_tensor(result) else super().from_numpy(result, a, b)
