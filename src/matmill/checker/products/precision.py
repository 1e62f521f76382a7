"""Finds sums that are kept in too narrow a type, from a result on hard values."""

from __future__ import annotations

import itertools

import numpy as np

from matmill.checker.products.mistakes import Mistake
from matmill.checker.products.model import A, Array, C, Product, Sample, Values, some_of
from matmill.dtypes import FLOAT32, HALVES, DType, is_integer
from matmill.verification.reference import finfo

_SAMPLE_TERMS = 1 << 19


def _summed_in(sample: Sample, dtype: DType, rounds_terms: bool) -> Array:
    """In order, as a plain loop does it."""
    total = np.zeros(len(sample.got), dtype)
    for term in sample.terms.T:
        rounded = term.astype(dtype).astype(term.dtype) if rounds_terms else term
        total = (total.astype(term.dtype) + rounded).astype(dtype)
    return total.astype(sample.product.wide)


def _is_off(x: Sample) -> Array:
    """Halves may be multiplied in half, and anything else is summed as closely as float32 is."""
    product, true = x.product, x.terms.sum(1)
    operand, result = product.dtypes[A], product.dtypes[C]
    rounding = 1 if is_integer(result) else float(finfo(result).eps) * abs(true)
    is_double = operand == np.float64 and result.itemsize == 8
    eps = float(finfo(operand if is_double else FLOAT32).eps)
    allowed = eps * (4 + product.size.k**0.5) * abs(x.terms).sum(1) + rounding
    if operand in HALVES:
        allowed += 2 * float(finfo(operand).eps) * np.sqrt((x.terms**2).sum(1))
    error = abs(x.got.astype(float) - product.alpha * true - product.beta * x.before.astype(float))
    return np.asarray(~(error <= allowed * max(1, abs(product.alpha)) + rounding))  # Or is NaN.


@np.errstate(all="ignore")
def lost_precision(product: Product, values: Values) -> Mistake | None:
    count = max(16, min(256, _SAMPLE_TERMS // product.size.k))
    x = Sample(product, values, some_of(values.written, count))
    operand, true = product.dtypes[A], x.terms.sum(1)
    if not len(true):
        return None
    if product.wide.kind == "i":
        wrong, narrower = ~x.matches(true), ["float32", "float64", "int32", "int16", "int8"]
    else:
        wrong, narrower = _is_off(x), [*["float32"] * (operand.itemsize == 8), "int32"]
    dtypes = [operand] * (operand in HALVES) + [np.dtype(name) for name in narrower]
    for dtype, rounds_terms in itertools.product(dtypes, (True, False)):
        if not wrong.any() and (dtype not in HALVES or x.share_of() > 0.7):
            continue
        if x.share_of(_summed_in(x, dtype, rounds_terms)) > 0.9:
            return _narrow_sum(product, dtype)
    if not wrong.any():
        return None
    errors = abs(x.got.astype(float) - product.finished(true, x.before).astype(float))
    if product.wide.kind == "i" and (errors < 1e-4 * abs(true)).all():
        return _narrow_sum(product, FLOAT32)
    typical = np.sqrt(np.nanmean(errors**2) / np.mean(true.astype(float) ** 2))
    if operand in HALVES and typical < 0.1:
        return _narrow_sum(product, operand)
    off = f"off by {typical:.1g} of a typical result"
    message = f"it is right on small whole numbers, but {off} on others"
    return Mistake("precision", message, "Some value passes through a narrower type.")


def _narrow_sum(product: Product, dtype: DType) -> Mistake:
    if dtype in HALVES:
        message = f"halves are summed in half ({dtype}), which loses digits as K grows"
        wanted = "a float"
    elif product.wide.kind == "f":
        loss = "drops their fractions" if is_integer(dtype) else "loses half of their digits"
        message = f"{product.dtypes[A]} values are summed in {dtype}, which {loss}"
        wanted = "their own type"
    elif is_integer(dtype):
        message, wanted = f"the sums overflow {dtype}", f"the result's type, {product.dtypes[C]}"
    else:
        name, bits = ("float", 24) if dtype == FLOAT32 else ("double", 53)
        message = f"integers are summed in a {name}, which rounds past 2^{bits}"
        wanted = "an integer"
    return Mistake("narrow-sum", message, f"Keep the sum in {wanted}.", "accumulator")
