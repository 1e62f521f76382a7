"""From a strategy's arrays to their problem, and from a rearranged problem back to views."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any, TypeAlias

from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from matmill.dtypes import DType
from matmill.problem import ArraySpec, Matrices, Problem, Shape, pose

Array: TypeAlias = NDArray[Any]


def problem_of(a: Array, b: Array, dtype: DType, out: Array) -> Problem:
    return _posed(
        (a.shape, a.strides, a.dtype),
        (b.shape, b.strides, b.dtype),
        (out.shape, out.strides, out.dtype),
        dtype,
    )


_Layout: TypeAlias = tuple[Shape, Shape, DType]


@functools.lru_cache(maxsize=1024)
def _posed(a: _Layout, b: _Layout, out: _Layout, dtype: DType) -> Problem:
    return Problem(*pose(ArraySpec(*a), ArraySpec(*b), ArraySpec(*out)), dtype)


def views(problem: Problem, a: Array, b: Array, out: Array) -> tuple[Array, Array, Array]:
    """The arrays as `problem` sees them. A broadcast batch axis has one position."""
    first, second = (b, a) if problem.swapped else (a, b)
    return _view(first, problem.a), _view(second, problem.b), _view(out, problem.out)


def _view(array: Array, x: Matrices) -> Array:
    batch = (size if step else 1 for size, step in zip(x.batch, x.batch_strides, strict=True))
    strides = [step * array.itemsize for step in (*x.batch_strides, x.row_stride, x.col_stride)]
    return as_strided(array, (*batch, x.rows, x.cols), strides)


def folded(problem: Problem) -> Problem:
    """The same work in fewer, larger products: a batch that shares an operand becomes rows."""
    problem = _fold_rows(_fold_rows(problem).transposed())
    return problem if problem.out.is_row_major else problem.transposed()


def _fold_rows(problem: Problem) -> Problem:
    for axis in reversed(range(len(problem.batch))):
        a, b, out = problem.a, problem.b, problem.out
        follows_on = all(x.batch_strides[axis] == x.rows * x.row_stride for x in (a, out))
        if problem.batch[axis] > 1 and not b.batch_strides[axis] and (follows_on or a.rows == 1):
            a, out = _axis_into_rows(a, axis), _axis_into_rows(out, axis)
            problem = replace(problem, a=a, b=_without_axis(b, axis), out=out)
    return problem


def _axis_into_rows(x: Matrices, axis: int) -> Matrices:
    stride = x.row_stride if x.rows > 1 else x.batch_strides[axis]
    return replace(_without_axis(x, axis), rows=x.rows * x.batch[axis], row_stride=stride)


def _without_axis(x: Matrices, axis: int) -> Matrices:
    batch, strides = list(x.batch), list(x.batch_strides)
    batch[axis], strides[axis] = 1, 0
    return replace(x, batch=tuple(batch), batch_strides=tuple(strides))
