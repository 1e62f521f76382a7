"""Dask arrays: a lazy product of blocks, each by matmill on its worker, and a tree of sums."""

from __future__ import annotations

import functools
import math
from typing import Any

import dask.array as da

from matmill.arrays.numpy_arrays import NUMPY
from matmill.frameworks.dask_blocks import BlockProduct
from matmill.frameworks.rules import checked_request
from matmill.options import Options, Scalars
from matmill.problem import ArraySpec, Shape

_ANY_SIZE = 2**40  # So that sums are kept in a type that suits any K.


def multiply(a: Any, b: Any, out: Any, scalars: Scalars, stream: Any, options: Options) -> Any:
    if out is not None:
        raise TypeError("Dask arrays take no out= or beta=: the result is a new, lazy array")
    if stream is not None:
        raise TypeError("Dask arrays take no stream=: each worker has streams of its own")
    a, b = _as_dask(a), _as_dask(b)
    shapes = zip(_with_stand_ins(a.shape, b.shape), (a, b), strict=True)
    specs = [ArraySpec.dense(shape, x.dtype.newbyteorder("=")) for shape, x in shapes]
    request = checked_request(specs, scalars, options)
    has_rows, has_cols = a.ndim > 1, b.ndim > 1
    a, b = a if has_rows else a[None], b if has_cols else b[:, None]
    blocks = BlockProduct(
        request,
        alpha=scalars[0] if scalars else 1,
        options=options,
        cuts_k=max(a.numblocks[-1], b.numblocks[-2]) > 1,
        unknown_axes=tuple(
            axis
            for axis in range(-min(a.ndim, b.ndim), -2)
            if math.isnan(a.shape[axis]) and math.isnan(b.shape[axis])
        ),
    )
    result = _graph(a, b, blocks)
    return result[..., slice(None) if has_rows else 0, slice(None) if has_cols else 0]


def _as_dask(x: Any) -> Any:
    array = x if isinstance(x, da.Array) else da.from_array(NUMPY.plain(x))
    # An empty chunk would keep an axis of one from being broadcast.
    known = {axis: sizes for axis, sizes in enumerate(array.chunks) if not math.isnan(sum(sizes))}
    return array.rechunk({axis: tuple(filter(None, x)) or (0,) for axis, x in known.items()})


def _with_stand_ins(a: Shape, b: Shape) -> list[Shape]:
    """Shapes to check the call by. After `x[mask]`, Dask has NaN for a size."""
    inner = [(a[-1], b[-min(2, len(b))])] if a and b else []
    batch = [pair for pair in zip(a[-3::-1], b[-3::-1], strict=False) if 1 not in pair]
    if any(math.isnan(x) != math.isnan(y) for x, y in inner + batch):
        raise ValueError(
            f"shapes {a} and {b} pair an unknown size with a known one: "
            "call compute_chunk_sizes() on the Dask array"
        )
    return [tuple(_ANY_SIZE if math.isnan(n) else n for n in shape) for shape in (a, b)]


def _graph(a: Any, b: Any, blocks: BlockProduct) -> Any:
    rank = max(a.ndim, b.ndim)
    *batch, m, n, k = range(rank + 1)
    like = functools.partial(da.utils.meta_from_array, a, dtype=blocks.request.dtype)
    # K stays, as an axis with one position for each chunk.
    terms = da.blockwise(
        blocks.term, (*batch, m, n, k),
        a, (*batch[rank - a.ndim :], m, k),
        b, (*batch[rank - b.ndim :], k, n),
        adjust_chunks={k: 1}, meta=like(rank + 1), token="matmill-term",
    )  # fmt: skip
    totals = da.reduction(
        terms, _unchanged, blocks.add, axis=-1, keepdims=True, concatenate=False,
        dtype=terms.dtype, meta=like(rank + 1), name="matmill-sum",
    )  # fmt: skip
    return totals.map_blocks(blocks.finish, drop_axis=rank, meta=like(rank))


def _unchanged(term: Any, **_: Any) -> Any:
    return term


def multiply_grouped(*arguments: Any) -> Any:
    raise TypeError("grouped_matmul takes no Dask arrays: compute them, or call it in map_blocks")
