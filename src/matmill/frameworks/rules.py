"""The result, gradients and batching of a product, in terms that PyTorch and JAX share.

`product` multiplies two of the framework's arrays, and `move` is its `moveaxis`. A grouped
`product` also takes its `ragged` axis, which is otherwise empty.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from matmill.dtypes import DType
from matmill.options import Options, Scalars
from matmill.problem import ArraySpec, Shape, result_shape
from matmill.run.grouped import grouped_request
from matmill.run.job import Request, make_request

Product: TypeAlias = Callable[..., Any]
Move: TypeAlias = Callable[[Any, Any, Any], Any]


def checked_request(
    specs: Sequence[ArraySpec], scalars: Scalars, options: Options, ragged: str = ""
) -> Request:
    """For a, b, and the offsets or perhaps out, with no memory yet. It raises what a call would."""
    a, b, *rest = specs
    if ragged:
        request = grouped_request(a, b, rest[0], None, options, ragged)
    else:
        request = make_request(a, b, rest[0] if rest else None, options)
    if scalars is not None:
        request.check_scalars(scalars)
    return request


def cannot_trace_overflow() -> RuntimeError:
    return RuntimeError(
        "overflow='raise' reads values, and a traced function has none: "
        "check once outside it, and trace with overflow='wrap'"
    )


@functools.lru_cache(256)
def for_gradients(options: Options, dtype: DType) -> Options:
    """Their arithmetic is the product's, but their shapes may not suit its strategy."""
    return options.cast_to(dtype)._replace(strategy=None)


def gradient_of_a(
    move: Move, product: Product, gradient: Any, shape: Shape, b: Any, ragged: str
) -> Any:
    """`gradient @ b.T`, in a's shape. `gradient` is that of `a @ b`."""
    if ragged:
        return product(gradient, b.mT, "m") if ragged == "m" else product(b, gradient.mT, "m").mT
    if len(shape) == b.ndim == 2:  # A reshape costs as much as a small product.
        return product(gradient, b.mT)
    gradient = _with_vector_axes(gradient, len(shape), b.ndim)
    b = b[:, None] if b.ndim == 1 else b
    return _summed_product(move, product, gradient, b.mT, shape[:-2]).reshape(shape)


def gradient_of_b(
    move: Move, product: Product, gradient: Any, a: Any, shape: Shape, ragged: str
) -> Any:
    """`a.T @ gradient`, in b's shape."""
    if ragged:
        return product(a.mT, gradient, "k" if ragged == "m" else "m")
    if len(shape) == a.ndim == 2:
        return product(a.mT, gradient)
    gradient = _with_vector_axes(gradient, a.ndim, len(shape))
    a = a[None] if a.ndim == 1 else a
    return _summed_product(move, product, a.mT, gradient, shape[:-2]).reshape(shape)


def _with_vector_axes(result: Any, a_rank: int, b_rank: int) -> Any:
    """Puts back the axes of one that a product drops for 1-D operands."""
    result = result[..., None] if b_rank == 1 else result
    return result[..., None, :] if a_rank == 1 else result


def _summed_product(move: Move, product: Product, x: Any, y: Any, batch: Shape) -> Any:
    """`x @ y`, summed over the axes along which `batch` was broadcast.

    Those axes become part of K, so the sum is rounded once and its terms are never stored.
    """
    rank = max(x.ndim, y.ndim) - 2
    x, y = (z.reshape(_padded(z.shape, rank + 2)) for z in (x, y))
    summed = [i for i, n in enumerate(_padded(batch, rank)) if n == 1 and x.shape[i] != 1]
    if not summed:
        return product(x, y)
    kept, k = rank - len(summed), math.prod([x.shape[i] for i in (*summed, -1)])
    x = move(x, summed, list(range(kept + 1, rank + 1)))
    y = move(y, summed, list(range(kept, rank)))
    return product(x.reshape(*x.shape[: kept + 1], k), y.reshape(*y.shape[:kept], k, y.shape[-1]))


def mapped(move: Move, product: Product, a: Any, b: Any, axes: Sequence[int | None]) -> Any:
    """`vmap` as one product. `axes` are the operands' mapped ones; the result's is its first."""
    a, b = (
        x[None] if axis is None else move(x, axis, 0) for x, axis in zip((a, b), axes, strict=True)
    )
    result_shape(tuple(a.shape[1:]), tuple(b.shape[1:]))  # Its errors name the caller's shapes.
    a_is_vector, b_is_vector = a.ndim == 2, b.ndim == 2
    b = b[..., None] if b_is_vector else b
    rank = max(a.ndim, b.ndim) - 1
    result = product(*(x.reshape(x.shape[0], *_padded(x.shape[1:], rank)) for x in (a, b)))
    result = result.squeeze(-2) if a_is_vector else result
    return result.squeeze(-1) if b_is_vector else result


def _padded(shape: Sequence[int], rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + tuple(shape)
