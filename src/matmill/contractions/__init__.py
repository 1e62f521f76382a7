"""`einsum` and `tensordot`, as sequences of products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

from matmill.api import MatmulOptions, single_out, split_options
from matmill.arrays.misaligned import copy_bytes, is_misaligned, realigned
from matmill.arrays.operations import as_array, is_known, on_stream, shape_of, takes_stream
from matmill.contractions import subscripts as parsing
from matmill.contractions.evaluation import evaluate
from matmill.frameworks import check_meaning
from matmill.options import Given, Options, Scalars, parse_options

# What `split_options` gives where there are none, which would take a tenth of a small call.
_EINSUM_DEFAULTS = split_options(None, {"casting": "safe"})
_TENSORDOT_DEFAULTS = split_options(None, {})


def einsum(
    subscripts: Any,
    /,
    *operands: Any,
    out: Any = None,
    optimize: Any = True,
    **options: Unpack[MatmulOptions],
) -> Any:
    """`numpy.einsum`, for every type and array library. The options are `matmul`'s.

    `out`, `alpha` and `beta` apply to the last product, and the rest to every one. Each is taken
    in the type of the whole, so integers do not depend on the order.

    Args:
        subscripts: As for NumPy, which also takes each operand followed by a list of numbers.
        optimize: The order of the products. True or a name of opt_einsum's chooses one, False goes
            from left to right, and a path from `numpy.einsum_path` is followed.
    """
    text, given = parsing.split_arguments((subscripts, *operands))
    if options and options.get("overflow") != "raise" and options.get("modulus") is None:
        options.setdefault("casting", "safe")  # Those two lose nothing, whatever the types.
    settings = split_options(out, options) if options else _EINSUM_DEFAULTS
    arrays = _as_arrays(given, options)
    return _contract(text, arrays, single_out(out), parsing.hashable(optimize), *settings)


def tensordot(
    a: Any, b: Any, axes: Any = 2, *, out: Any = None, **options: Unpack[MatmulOptions]
) -> Any:
    """`numpy.tensordot`, for every type and array library. The options are `matmul`'s."""
    x, y = _as_arrays((a, b), options)
    text = parsing.for_tensordot(tuple(x.shape), tuple(y.shape), axes)
    settings = split_options(out, options) if options else _TENSORDOT_DEFAULTS
    result = _contract(text, (x, y), single_out(out), True, *settings)
    return np.asarray(result) if isinstance(result, np.generic) else result


def _as_arrays(operands: Sequence[Any], options: MatmulOptions) -> tuple[Any, ...]:
    is_checked = options.get("overflow") == "raise"
    return tuple([as_array(x, is_checked=is_checked) for x in operands])


def _contract(
    text: str,
    arrays: tuple[Any, ...],
    out: Any,
    optimize: Any,
    scalars: Scalars,
    stream: Any,
    given: Given,
) -> Any:
    if not arrays:
        raise ValueError("must specify the einstein sum subscripts string and at least one operand")
    if stream is not None and not all(map(takes_stream, arrays)):
        raise TypeError(
            "stream= cannot be used here with arrays of JAX, Dask or another library that chooses "
            "its own: leave it out"
        )
    with on_stream(arrays[0], stream):
        return contract(text, arrays, out, optimize, scalars, parse_options(given, scalars))


def contract(
    text: str, arrays: Sequence[Any], out: Any, optimize: Any, scalars: Scalars, options: Options
) -> Any:
    for array in arrays:
        check_meaning(array)
    if out is not None and (isinstance(out, np.generic) or not hasattr(out, "shape")):
        raise TypeError(f"return arrays must be of ArrayType, and out is a {type(out).__name__}")
    if is_misaligned(out):
        return copy_bytes(contract(text, arrays, realigned(out), optimize, scalars, options), out)
    arrays = list(map(realigned, arrays))
    shapes = tuple(map(shape_of, arrays))
    sizes = sum(shapes, ())
    if not isinstance(optimize, tuple) and (options.is_invariant or not is_known(sizes)):
        optimize = False  # The cheapest order depends on the sizes.
    path = parsing.path_for(sizes, text, shapes, optimize)
    if out is not None:  # A `numpy.matrix` cannot be reshaped freely.
        evaluate(path, arrays, out.A if isinstance(out, np.matrix) else out, scalars, options)
        return out
    result = evaluate(path, arrays, None, scalars, options)
    return result[()] if type(result) is np.ndarray and not result.ndim else result


def _contract_traced(*arguments: Any) -> Any:
    from matmill.contractions import torch_dynamo

    return torch_dynamo.contract(*arguments)


vars(_contract)["_torchdynamo_inline"] = _contract_traced  # As in `frameworks`.
