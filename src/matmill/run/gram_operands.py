"""Keeps an array and its transpose in one memory, where they must be copied first."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from matmill.arrays.operations import are_transposes, is_tensor
from matmill.run.operands import Operands


def operands_of(a: Any, b: Any, out: Any) -> Operands:
    outputs = () if out is None else (out,)
    operands = Operands((a, b), outputs)
    may_be_copied = operands.gpu is None or (is_tensor(a) and a.is_neg())
    if not (may_be_copied and are_transposes(a, b)):
        return operands
    # An empty part of `b` gets all its checks, and no copy.
    return _GramOperands((a, b[..., :0]), outputs, is_tensor(a) and a.is_conj() != b.is_conj())


@dataclass
class _GramOperands(Operands):
    is_hermitian: bool

    @contextlib.contextmanager
    def opened(self, stream: Any, *, writes: bool = True) -> Iterator[list[Any]]:
        with super().opened(stream, writes=writes) as (a, _, *rest):
            if not self.is_hermitian:
                yield [a, a.mT, *rest]
            else:  # Only a tensor can be conjugated without a copy.
                assert self.maker
                yield [a, (a if is_tensor(a) else self.maker.from_numpy(a)).mH, *rest]

    def from_numpy(self, result: Any, a: Any, b: Any) -> Any:
        return result if is_tensor(result) else super().from_numpy(result, a, b)
