"""Keeps an array and its transpose in one memory, where they must be copied first."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from matmill.arrays import foreign, library_of
from matmill.arrays.numpy_arrays import address_of
from matmill.arrays.operations import is_tensor
from matmill.run.operands import Operands


def operands_of(a: Any, b: Any, out: Any) -> Operands:
    outputs = () if out is None else (out,)
    operands = Operands((a, b), outputs)
    if operands.gpu is None and library_of(a) is library_of(b) is None:
        x, y = (foreign.view(array).to_numpy() for array in (a, b))
        is_copied_gram = (
            not x.flags.aligned and x.ndim > 1 and _memory(x, True) == _memory(y, False)
        )
        return _GramOperands((a, b), outputs, False) if is_copied_gram else operands
    may_be_copied = operands.gpu is None or (is_tensor(a) and a.is_neg())
    if not (may_be_copied and (memory := _memory(a, True)) and memory == _memory(b, False)):
        return operands
    # An empty part of `b` gets all its checks, and no copy.
    return _GramOperands((a, b[..., :0]), outputs, is_tensor(a) and a.is_conj() != b.is_conj())


def _memory(x: Any, is_transposed: bool) -> tuple[Any, ...] | None:
    """Where a batch of matrices lies, and how it is read but for conjugation."""
    if isinstance(x, np.ndarray):
        start, strides, is_negated = address_of(x), x.strides, False
    elif is_tensor(x) and str(x.layout) == "torch.strided" and not x.is_nested:
        try:
            start, strides, is_negated = x.data_ptr(), x.stride(), x.is_neg()
        except RuntimeError:  # A transform's wrapper.
            return None
    else:
        return None
    axes = list(zip(x.shape, strides, strict=True))
    if is_transposed:
        axes[-2:] = reversed(axes[-2:])
    return (start, axes, is_tensor(x), x.dtype, is_negated) if start and x.ndim > 1 else None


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
