"""Products of more than two factors, as sequences of calls of `matmul`."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, Unpack

import numpy as np
from numpy.linalg import LinAlgError

from matmill.api import MatmulOptions, matmul, single_out
from matmill.arrays import as_dtype
from matmill.arrays.copies import can_assign, sum_or_copy
from matmill.arrays.meaning import in_subclass
from matmill.arrays.misaligned import realigned
from matmill.arrays.operations import (
    as_array,
    dtype_of,
    identity,
    is_known,
    is_tensor,
    on_stream,
    ones,
)
from matmill.dtypes import DType, common_dtype, is_integer
from matmill.frameworks import check_meaning
from matmill.planner import find_strategy
from matmill.problem import Shape, broadcast


def matrix_power(a: Any, n: int, *, out: Any = None, **options: Unpack[MatmulOptions]) -> Any:
    """A square matrix, or each in a batch, to the power `n` >= 0. The result is never `a` itself.

    The options are `matmul`'s. `out`, `alpha` and `beta` apply to the last product, and the rest
    to every one. No power above the n-th is formed.
    """
    array = as_array(a, is_checked=options.get("overflow") == "raise")
    power = _power(array, n, single_out(out), options)
    return power if out is not None else in_subclass(power, [a])


def _power(a: Any, n: int, out: Any, options: MatmulOptions) -> Any:
    check_square(tuple(a.shape))
    try:
        n = operator.index(n)
    except TypeError:
        raise TypeError(f"exponent must be an integer, not {type(n).__name__}") from None
    if n < 0:
        raise ValueError(f"the exponent is {n}, and must be at least 0: invert the matrix first")
    if n < 2:
        check_meaning(a)  # No product may see it.
        return _copied(a, out, options) if n else _times_one(a, True, out, options)
    exponents = [n]  # Each is one more than the next, or twice it.
    while (last := exponents[-1]) > 2:
        exponents.append(last - 1 if last % 2 else last // 2)
    power, inner = a, _inner_options(a, out, options)
    for exponent in reversed(exponents[1:]):
        power = _inner_product(f"the power {exponent}", power, a if exponent % 2 else power, inner)
    return matmul(power, a if n % 2 else power, out, **options)


def multi_dot(arrays: Iterable[Any], *, out: Any = None, **options: Unpack[MatmulOptions]) -> Any:
    """The product of two or more matrices, in the order that needs the fewest multiplications.

    The first and the last may be vectors, and any may be a batch. Every product is taken in the
    type of the whole, so integers do not depend on the order. The options are `matrix_power`'s.
    """
    given, out = list(arrays), single_out(out)
    factors = [as_array(x, is_checked=options.get("overflow") == "raise") for x in given]
    shapes = [tuple(x.shape) for x in factors]
    chain_shape(shapes)
    if options.get("dtype") is None and any(x.dtype != factors[0].dtype for x in factors):
        options["dtype"] = chain_dtype([dtype_of(x) for x in factors], options).name
    # A vector's product with a batch would pass for a matrix, so there it becomes one itself.
    is_batched = any(len(shape) > 2 for shape in shapes)
    has_row, has_column = (is_batched and len(shapes[end]) == 1 for end in (0, -1))
    factors[0] = factors[0][None, :] if has_row else factors[0]
    factors[-1] = factors[-1][:, None] if has_column else factors[-1]
    rows, cols = math.prod(shapes[0][-2:-1]), math.prod(shapes[-1][1:][-1:])
    sides = [rows, *(shape[-1] for shape in shapes[:-1]), cols]
    if options.get("batch_invariant") or not is_known(sides):  # Left to right, whatever the sizes.
        cuts = {(0, stop): stop - 1 for stop in range(2, len(factors) + 1)}
    else:
        cuts = _cheapest_cuts(sides, [shape[:-2] for shape in shapes])
    *earlier, (_, last_cut, _) = _steps(cuts, 0, len(factors))
    runs = dict(enumerate(factors))  # Each run's product, by its first factor.
    inner = _inner_options(factors[0], out, options)
    for start, cut, stop in earlier:
        name = f"the product of arrays {start} to {stop - 1}"
        runs[start] = _inner_product(name, runs[start], runs.pop(cut), inner)
    if not (has_row or has_column):
        product = matmul(runs[0], runs[last_cut], out, **options)
        return product if out is not None else in_subclass(product, given)
    added = (..., *(None if x else slice(None) for x in (has_row, has_column)))
    product = matmul(runs[0], runs[last_cut], out if out is None else out[added], **options)
    dropped = (..., *(0 if x else slice(None) for x in (has_row, has_column)))
    return out if out is not None else in_subclass(product[dropped], given)


def check_square(shape: Shape) -> None:
    if len(shape) < 2:
        raise LinAlgError(
            f"{len(shape)}-dimensional array given. Array must be at least two-dimensional"
        )
    if shape[-1] != shape[-2]:
        raise LinAlgError(
            f"Last 2 dimensions of the array must be square, and its shape is {shape}"
        )


def chain_shape(shapes: Sequence[Shape]) -> Shape:
    """The shape of `multi_dot`'s result, or NumPy's error."""
    if len(shapes) < 2:
        raise ValueError("Expecting at least two arrays.")
    for index, shape in enumerate(shapes):
        if len(shape) < 2 and not (len(shape) == 1 and index in (0, len(shapes) - 1)):
            raise LinAlgError(
                f"{len(shape)}-dimensional array given. Array must be at least two-dimensional, "
                f"or a vector at either end, and array {index} has shape {shape}"
            )
    for index, (left, right) in enumerate(itertools.pairwise(shapes)):
        inner = right[-2:][0]
        if left[-1] != inner and not math.isnan(left[-1] + inner):  # Dask may not know.
            raise ValueError(
                f"shapes {left} and {right} not aligned, of arrays {index} and {index + 1}: "
                f"a second shape of {(*right[:-2], left[-1], *right[-2:][1:])} would fit"
            )
    batch: Shape = ()
    for index, shape in enumerate(shapes):
        if (joined := broadcast(batch, shape[:-2])) is None:
            raise ValueError(
                f"operands could not be broadcast together: array {index} has shape {shape}, and "
                f"a batch of {batch} would fit those before it"
            )
        batch = joined
    return batch + shapes[0][-2:-1] + shapes[-1][1:][-1:]


def chain_dtype(dtypes: Sequence[DType], options: MatmulOptions) -> DType:
    is_exact = options.get("modulus") is not None or options.get("overflow") == "raise"
    return common_dtype(dtypes, is_exact)


def _cheapest_cuts(sides: Sequence[int], batches: Sequence[Shape]) -> dict[tuple[int, int], int]:
    """Where to cut each run of factors, the i-th of which is `sides[i]` × `sides[i + 1]`."""
    costs, cuts = {(start, start + 1): 0 for start in range(len(sides) - 1)}, {}
    for length in range(2, len(sides)):
        for start, stop in enumerate(range(length, len(sides))):
            count = math.prod(
                functools.reduce(lambda x, y: broadcast(x, y) or (), batches[start:stop])
            )
            for cut in range(start + 1, stop):
                cost = costs[start, cut] + costs[cut, stop]
                cost += count * sides[start] * sides[cut] * sides[stop]
                # Ties go from left to right, and so do sizes that Dask does not know.
                if not cost > costs.get((start, stop), cost):
                    costs[start, stop], cuts[start, stop] = cost, cut
    return cuts


def _steps(cuts: dict[tuple[int, int], int], start: int, stop: int) -> list[tuple[int, int, int]]:
    """The start, cut and stop of each product, after those that it needs."""
    if stop - start == 1:
        return []
    cut = cuts[start, stop]
    return [*_steps(cuts, start, cut), *_steps(cuts, cut, stop), (start, cut, stop)]


def _inner_options(factor: Any, out: Any, options: MatmulOptions) -> MatmulOptions:
    """An exact result takes the type of `out`, which may be all that is wide enough."""
    inner: MatmulOptions = {**options, "alpha": 1, "beta": 0}
    if options.get("modulus") is not None and hasattr(out, "dtype"):
        inner["dtype"] = dtype_of(out).name
    elif options.get("overflow") == "raise" and hasattr(out, "dtype"):
        own, wide = as_dtype(options.get("dtype")) or dtype_of(factor), dtype_of(out)
        if own.kind in "iu" and wide.kind in "iu" and np.can_cast(own, wide):
            inner["dtype"] = wide.name
    return inner


def _inner_product(name: str, a: Any, b: Any, options: MatmulOptions) -> Any:
    try:
        return matmul(a, b, **options)
    except OverflowError as error:
        error.args = (f"in {name}, on the way to the result: {error}",)
        raise


def _copied(a: Any, out: Any, options: MatmulOptions) -> Any:
    """The first power."""
    if is_tensor(a) and out is None and not options:
        return a.clone()  # torch.compile can trace this much.
    dtype = as_dtype(options.get("dtype")) or dtype_of(a)
    is_scaled = options.get("alpha", 1) != 1 or options.get("beta", 0) != 0
    if is_scaled or is_integer(dtype) or not (out is None or can_assign(out, a)):
        return _times_one(a, False, out, options)
    with on_stream(a, options.get("stream")):
        copy = sum_or_copy(realigned(a), (), dtype)
        _times_one(a, False, out, options)  # For its checks of the options and of out.
        if out is not None:
            out[...] = copy
    return copy if out is None else out


def _times_one(a: Any, as_identity: bool, out: Any, options: MatmulOptions) -> Any:
    """Each element by itself, so that every option holds and an Inf spoils no neighbour."""
    with on_stream(a, options.get("stream")):
        one = ones(a, (1,))
        source = identity(a, tuple(a.shape)) if as_identity else a
        if as_identity and getattr(a, "requires_grad", False):  # Its gradient is zero, not lost.
            source = source.where(one.bool(), a)
    find_strategy(options.get("strategy"))  # It must exist, but need not suit a copy.
    unforced: MatmulOptions = {**options, "strategy": None}
    if unforced.get("precision") == "high":
        unforced["precision"] = "highest"
    return matmul(source[..., None], one, out, **unforced)
