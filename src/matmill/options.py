"""A call's options, checked once, as one frozen value."""

from __future__ import annotations

import functools
import math
import numbers
import re
from collections.abc import Hashable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from matmill.arrays import as_dtype
from matmill.dtypes import Casting, DType, check_modulus
from matmill.errors import format_bytes
from matmill.planner import find_strategy
from matmill.runtime import check_name
from matmill.strategies import Strategy

Scalars: TypeAlias = tuple[Any, Any] | None  # alpha and beta, or None for 1 and 0.
Given: TypeAlias = tuple[Any, ...]  # A value for each of the KEYWORDS, as the caller gave it.

LEAST_BUDGET = 64 << 10  # Less is a mistake of units, and would make for millions of panels.

_UNSCALED = False, False
_USUAL = "same_kind", "wrap", "highest"
_TEXT = re.compile(r"\s*([0-9]+\.?[0-9]*|\.[0-9]+)\s*(?:([kmgt])(i?)b?|b?)\s*")


class Options(NamedTuple):
    """All that a plan depends on. The values of alpha and beta, and the stream, are no part."""

    dtype: DType | None = None
    dtype_number: int = -1  # NumPy holds float64 equal to None, and `long` to `longlong`.
    casting: Casting = "same_kind"
    modulus: int = 0
    checks_overflow: bool = False
    allows_tf32: bool = False
    device: str | None = None
    strategy: Strategy | None = None
    memory_limit: int | None = None
    is_invariant: bool = False
    is_gram: bool = False  # No keyword: the operands' addresses have shown it.
    has_alpha: bool = False
    has_beta: bool = False

    def cast_to(self, dtype: DType) -> Options:
        """For a part of a call whose own rule of casting has been applied."""
        return self._replace(dtype=dtype, dtype_number=dtype.num, casting="unsafe")


DEFAULTS = Options()
KEYWORDS = (
    "dtype",
    "casting",
    "modulus",
    "overflow",
    "precision",
    "device",
    "strategy",
    "memory_limit",
    "batch_invariant",
)


def parse_options(given: Given, scalars: Scalars) -> Options:
    dtype, casting, modulus, overflow, precision, device, strategy, limit, invariant = given
    has_no_others = scalars is dtype is modulus is device is strategy is limit is None
    if has_no_others and invariant is False and (casting, overflow, precision) == _USUAL:
        return DEFAULTS
    try:
        return _parse(*given) if scalars is None else with_scaling(_parse(*given), scalars)
    except TypeError:
        for name, value in zip(KEYWORDS, given, strict=True):
            if not isinstance(value, Hashable):
                raise TypeError(
                    f"{name}= cannot be a {type(value).__name__}: pass one plain value"
                ) from None
        raise


@functools.lru_cache(1024, typed=True)
def _parse(
    dtype: Any,
    casting: Casting,
    modulus: Any,
    overflow: str,
    precision: str,
    device: Any,
    strategy: Any,
    memory_limit: Any,
    batch_invariant: Any,
) -> Options:
    if not isinstance(batch_invariant, (bool, np.bool_)):
        raise TypeError(f"batch_invariant must be True or False, not {batch_invariant!r}")
    if overflow not in ("wrap", "raise"):
        raise ValueError(f"unknown overflow {overflow!r}: use 'wrap' or 'raise'")
    if precision not in ("highest", "high"):
        raise ValueError(f"unknown precision {precision!r}: use 'highest', or 'high' to allow TF32")
    np.can_cast(bool, bool, casting)  # Any rule will do, but it must be one.
    dtype = as_dtype(dtype)
    return Options(
        dtype,
        -1 if dtype is None else dtype.num,
        casting,
        0 if modulus is None else check_modulus(modulus),
        overflow == "raise",
        precision == "high",
        None if device is None else check_name(device),
        find_strategy(strategy),
        parse_budget(memory_limit),
        bool(batch_invariant),
    )


def with_scaling(options: Options, scalars: Scalars) -> Options:
    has_alpha, has_beta = (bool(scalars[0] != 1), bool(scalars[1] != 0)) if scalars else _UNSCALED
    if has_alpha is options.has_alpha and has_beta is options.has_beta:
        return options
    return Options._make((*options[:-2], has_alpha, has_beta))


def parse_scalars(alpha: Any, beta: Any, out: Any) -> Scalars:
    for name, value in (("alpha", alpha), ("beta", beta)):
        if not isinstance(value, (numbers.Number, np.generic)) or isinstance(value, np.flexible):
            raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    # PyTorch 2.7 cannot trace `bool` of a symbolic number.
    has_alpha, has_beta = not alpha == 1, not beta == 0  # noqa: SIM201
    if has_beta and out is None:
        raise ValueError("beta scales what out already holds, so it needs out=")
    return (alpha if has_alpha else 1, beta if has_beta else 0) if has_alpha or has_beta else None


def parse_budget(given: Any) -> int | None:
    """In bytes. As in Dask, GB and G are powers of 1000, and GiB and Gi are powers of 1024."""
    if given is None:
        return None
    if isinstance(given, numbers.Real):
        size = float(given)
    elif not isinstance(given, str):
        raise TypeError(f"a memory limit is a number of bytes or text, not {type(given).__name__}")
    elif found := _TEXT.fullmatch(given.lower()):
        number, prefix, is_binary = found.groups()
        power = "kmgt".index(prefix) + 1 if prefix else 0
        size = float(number) * (1024 if is_binary else 1000) ** power
    else:
        size = math.nan
    if not LEAST_BUDGET <= size < math.inf:
        raise ValueError(
            f"the memory limit {given!r} is not a size of {format_bytes(LEAST_BUDGET)} or more: "
            "give bytes, or text such as '2GiB' or '500MB'"
        )
    return int(size)
