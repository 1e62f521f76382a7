"""A call's options as the text that PyTorch's operators take: graphs can hold it, and save it."""

from __future__ import annotations

import ast
import dataclasses
import functools
import numbers
import operator
from typing import Any

import numpy as np
import torch

from matmill import strategies
from matmill.options import KEYWORDS, Given, Options, parse_options


def encode_given(given: Given) -> str:
    """Of `matmul`'s keywords. Dynamo traces this, and so compiles again when one changes."""
    values = _dtype_name(given[0]), *given[1:]
    return repr({name: _literal(value) for name, value in zip(KEYWORDS, values, strict=True)})


def encode(options: Options) -> str:
    overflow = "raise" if options.checks_overflow else "wrap"
    precision = "high" if options.allows_tf32 else "highest"
    arithmetic = options.dtype, options.casting, options.modulus or None, overflow, precision
    way = options.device, options.strategy, options.memory_limit, options.is_invariant
    return encode_given(arithmetic + way)


@functools.lru_cache(1024)
def decode(text: str) -> Options:
    given = {"batch_invariant": False} | ast.literal_eval(text)  # A saved graph may not name it.
    return parse_options(tuple(_value(given[name]) for name in KEYWORDS), None)


def _dtype_name(dtype: Any) -> str | None:
    if isinstance(dtype, torch.dtype):
        return str(dtype).removeprefix("torch.")
    return dtype if dtype is None or isinstance(dtype, str) else np.dtype(dtype).name


def _literal(value: Any) -> Any:
    if isinstance(value, strategies.Strategy):
        names = [field.name for field in dataclasses.fields(value)]
        return [value.name, {name: _literal(getattr(value, name)) for name in names}]
    if isinstance(value, tuple):
        return tuple(map(_literal, value))
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return operator.index(value)
    value = value.item() if isinstance(value, np.generic) else value
    return value if value is None or isinstance(value, (bool, float, str)) else str(value)


def _value(literal: Any) -> Any:
    if not isinstance(literal, list):
        return literal
    name, settings = literal
    return type(strategies.ALL[name])(**{key: _value(x) for key, x in settings.items()})
