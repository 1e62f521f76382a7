"""Operands that are more than their numbers: each keeps its meaning, or is refused."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

# The ways in which a class gives a product a meaning of its own.
_HOOKS = ("__array_ufunc__", "__array_wrap__", "__matmul__", "__rmatmul__")


def check_is_plain(kind: type, base: type = np.ndarray, *, is_foreign: bool = False) -> None:
    """Refuses a type whose product is not that of `base`, its library's own array."""
    if hasattr(kind, "nnz"):
        raise sparse_error(kind, "toarray()")
    if hasattr(kind, "mask") and hasattr(kind, "filled"):
        raise TypeError("matmill would ignore the mask of a masked array: pass filled(0)")
    if issubclass(kind, base):
        usual = np.memmap if issubclass(kind, np.memmap) else base
        is_own = any(getattr(kind, x, None) is not getattr(usual, x, None) for x in _HOOKS)
    elif is_foreign or hasattr(kind, "__dlpack__"):
        # Array libraries define @ too. It is those that wrap an array that take over ufuncs.
        takes_ufuncs = getattr(kind, "__array_ufunc__", None) is not None
        is_own = takes_ufuncs and not hasattr(kind, "__array_namespace__")
    else:
        is_own = not issubclass(kind, np.generic) and any(hasattr(kind, x) for x in _HOOKS)
    if is_own:
        raise TypeError(
            f"a {kind.__name__} has a product of its own, and matmill would drop its labels, units "
            "or field: use its own @, or pass its bare numbers, as numpy.asarray gives them"
        )


def sparse_error(kind: type, remedy: str) -> TypeError:
    return TypeError(
        f"matmill multiplies dense arrays, and this {kind.__name__} is sparse: "
        f"convert it with {remedy}, or use its own @"
    )


def leaf_types(array: Any) -> Iterator[type]:
    """The types of what nested lists hold, or else the array's own."""
    if not isinstance(array, list | tuple):
        yield type(array)
    elif any(issubclass(kind, list | tuple) for kind in set(map(type, array))):
        for item in array:
            yield from leaf_types(item)
    else:
        yield from set(map(type, array))


def check_integers_kept(array: Any) -> None:
    """NumPy reads a list as floats if it has integers both below 2**63 and from there on."""
    if not isinstance(array, list | tuple) or np.asarray(array).dtype.kind != "f":
        return
    if (kinds := set(leaf_types(array))) and all(issubclass(x, numbers.Integral) for x in kinds):
        raise TypeError(
            "NumPy would round this list of integers to float64, as some are 2**63 or more: "
            "pass an array of uint64, or of dtype=object"
        )


def in_subclass(result: Any, operands: Sequence[Any]) -> Any:
    """A NumPy result in its operands' subclass, such as `numpy.matrix`, by NumPy's rule."""
    arrays = [x for x in operands if isinstance(x, np.ndarray)]
    lead = max(
        arrays, key=lambda x: (x.__array_priority__, type(x) is not np.ndarray), default=None
    )
    if lead is None or type(lead) is np.ndarray or not isinstance(result, np.ndarray | np.generic):
        return result
    return lead.__array_wrap__(np.asarray(result), None, not result.ndim)
