"""Frameworks that record, trace or defer a product, wrapped round `run`.

A plain array never needs one, so it is multiplied before any is asked.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from matmill import run
from matmill.arrays import LIBRARIES, library_of
from matmill.arrays.meaning import check_is_plain
from matmill.arrays.numpy_arrays import NUMPY
from matmill.options import Given, Options, Scalars, parse_options
from matmill.run import each, grouped, multiply_plain
from matmill.run.each.pairs import Pairs

#: A package, its array class, and the module here that is loaded once such an array appears.
#: That has a `multiply` and a `multiply_grouped` like those of `run`, and an
#: `is_needed(arrays)` if it takes only some calls.
_FRAMEWORKS: list[tuple[str, str, str]] = [
    ("torch", "Tensor", "torch_calls"),
    ("dask.array", "Array", "dask_arrays"),
    ("jax", "Array", "jax_calls"),
]


def multiply(a: Any, b: Any, out: Any, scalars: Scalars, stream: Any, given: Given) -> Any:
    options = parse_options(given, scalars)
    if stream is None:
        result = multiply_plain(a, b, out, scalars, options)
        if result is not NotImplemented:
            return result
    return _multiply_wrapped(a, b, out, scalars, stream, options)


def multiply_with(a: Any, b: Any, out: Any, scalars: Scalars, options: Options) -> Any:
    """The same, for options that are parsed already."""
    result = multiply_plain(a, b, out, scalars, options)
    return (
        _multiply_wrapped(a, b, out, scalars, None, options) if result is NotImplemented else result
    )


def _multiply_wrapped(
    a: Any, b: Any, out: Any, scalars: Scalars, stream: Any, options: Options
) -> Any:
    framework = _framework_for((a, b, out))
    way = framework.multiply if framework else run.multiply_unwrapped
    return way(a, b, out, scalars, stream, options)


def multiply_grouped(
    arrays: tuple[Any, Any, Any], out: Any, scalars: Scalars, stream: Any, given: Given
) -> Any:
    way = (_framework_for((*arrays, out)) or grouped).multiply_grouped
    return way(arrays, out, scalars, stream, parse_options(given, scalars))


def check_meaning(array: Any) -> None:
    """Refuses what `multiply` would, for an array that other operations must touch first."""
    if type(array) not in LIBRARIES:
        framework = _framework_for((array,))
        if framework and hasattr(framework, "check_meaning"):
            framework.check_meaning(array)
        elif not framework and library_of(array) is NUMPY:
            check_is_plain(type(array))


def multiply_each(pairs: Pairs, scalars: Scalars, stream: Any, given: Given) -> list[Any]:
    if not _framework_for([*pairs.a, *pairs.b, *pairs.out]):
        options = parse_options(given, scalars)
        return each.multiply_each(pairs, scalars, stream, options) if pairs.a else []
    if pairs.out and not all(getattr(out, "is_meta", False) for out in pairs.out):
        raise RuntimeError(
            "matmul_each takes no out= where products are recorded for gradients, traced or "
            "deferred: use the results instead"
        )
    return [multiply(*pairs[index], scalars, stream, given) for index in range(len(pairs.a))]


def _framework_for(arrays: Sequence[Any]) -> ModuleType | None:
    one_of_each_type = dict(zip(map(type, arrays), arrays, strict=True)).values()
    for package, class_name, name in _FRAMEWORKS:
        kind = getattr(sys.modules.get(package), class_name, None)
        if kind and any(isinstance(array, kind) for array in one_of_each_type):
            module = _load(name)
            if not hasattr(module, "is_needed") or module.is_needed(arrays):
                return module
    return None


@functools.cache
def _load(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")


def _traced_by_dynamo(arrays: Sequence[Any]) -> ModuleType:
    from matmill.frameworks import torch_dynamo  # Dynamo runs an import for real.

    return torch_dynamo


def _multiply_traced(a: Any, b: Any, out: Any, *settings: Any) -> Any:
    return _traced_by_dynamo(()).multiply(a, b, out, *settings)


def _multiply_grouped_traced(*arguments: Any) -> Any:
    return _traced_by_dynamo(()).multiply_grouped(*arguments)


# torch.compile traces these stand-ins instead, and so never sees a cache. Asking whether it is
# at work would cost every call, and its public decorators would have to import it first.
vars(multiply)["_torchdynamo_inline"] = _multiply_traced
vars(multiply_grouped)["_torchdynamo_inline"] = _multiply_grouped_traced
vars(_framework_for)["_torchdynamo_inline"] = _traced_by_dynamo
