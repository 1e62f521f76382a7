"""From a strategy's arrays to their problem, and from a rearranged problem back to views."""

from __future__ import annotations

import functools
from typing import Any, TypeAlias

from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from matmill.dtypes import DType
from matmill.problem import ArraySpec, Matrices, Problem, Shape, pose

Array: TypeAlias = NDArray[Any]


def problem_of(a: Array, b: Array, dtype: DType, out: Array, modulus: int = 0) -> Problem:
    return _posed(
        (a.shape, a.strides, a.dtype),
        (b.shape, b.strides, b.dtype),
        (out.shape, out.strides, out.dtype),
        dtype,
        modulus,
    )


_Layout: TypeAlias = tuple[Shape, Shape, DType]


@functools.lru_cache(maxsize=1024)
def _posed(a: _Layout, b: _Layout, out: _Layout, dtype: DType, modulus: int) -> Problem:
    return Problem(*pose(ArraySpec(*a), ArraySpec(*b), ArraySpec(*out)), dtype, modulus=modulus)


def views(problem: Problem, a: Array, b: Array, out: Array) -> tuple[Array, Array, Array]:
    """The arrays as `problem` sees them. A broadcast batch axis has one position."""
    first, second = (b, a) if problem.swapped else (a, b)
    return _view(first, problem.a), _view(second, problem.b), _view(out, problem.out)


def _view(array: Array, x: Matrices) -> Array:
    batch = (size if step else 1 for size, step in zip(x.batch, x.batch_strides, strict=True))
    strides = [step * array.itemsize for step in (*x.batch_strides, x.row_stride, x.col_stride)]
    return as_strided(array, (*batch, x.rows, x.cols), strides)
