"""Finds sums that are kept in too narrow a type, from a result on hard values."""

from __future__ import annotations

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
        total = (
            total.astype(term.dtype)
            + (term.astype(dtype).astype(term.dtype) if rounds_terms else term)
        ).astype(dtype)
    return total.astype(sample.product.wide)


@np.errstate(all="ignore")
def lost_precision(product: Product, values: Values) -> Mistake | None:
    count = max(16, min(256, _SAMPLE_TERMS // product.size.k))
    x = Sample(product, values, some_of(values.written, count))
    operand, result, true = product.dtypes[A], product.dtypes[C], x.terms.sum(1)
    if not len(true):
        return None
    if product.wide.kind == "i":
        wrong = ~x.matches(true)
    else:
        # Halves may be multiplied in half, and anything else is summed as closely as float32 is.
        rounding = sum(
            float(finfo(y).eps) * abs(true) if not is_integer(y) else 1 for y in [result]
        )
        eps = float(
            finfo(
                FLOAT32
                if min(operand.itemsize, result.itemsize) < 8 or is_integer(operand)
                else operand
            ).eps
        )
        allowed = eps * (4 + product.size.k**0.5) * abs(x.terms).sum(1) + rounding
        if operand in HALVES:
            allowed += 2 * float(finfo(operand).eps) * np.sqrt((x.terms**2).sum(1))
        exact = product.alpha * true + product.beta * x.before.astype(float)
        wrong = ~(
            abs(x.got.astype(float) - exact) <= allowed * max(1, abs(product.alpha)) + rounding
        )
    narrower = {
        "i": [
            FLOAT32,
            np.dtype(np.float64),
            np.dtype(np.int32),
            np.dtype(np.int16),
            np.dtype(np.int8),
        ],
        "f": [operand] * (operand in HALVES)
        + [FLOAT32] * (operand.itemsize == 8)
        + [np.dtype(np.int32)],
    }[product.wide.kind]
    for dtype, rounds_terms in ((y, z) for y in narrower for z in (True, False)):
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
    message = (
        f"it is right on small whole numbers, but off by {typical:.1g} of a typical result on "
        "others"
    )
    return Mistake("precision", message, "Some value passes through a narrower type.", "sum")


def _narrow_sum(product: Product, dtype: DType) -> Mistake:
    if dtype in HALVES:
        message, wanted = (
            f"halves are summed in half ({dtype}), which loses digits as K grows",
            "a float",
        )
    elif product.wide.kind == "f":
        loss = "drops their fractions" if is_integer(dtype) else "loses half of their digits"
        message, wanted = (
            f"{product.dtypes[A]} values are summed in {dtype}, which {loss}",
            "their own type",
        )
    elif is_integer(dtype):
        message, wanted = f"the sums overflow {dtype}", f"the result's type, {product.dtypes[C]}"
    else:
        bits = finfo(dtype).nmant + 1
        message, wanted = (
            f"integers are summed in a {'float' if bits == 24 else 'double'}, which rounds "
            f"past 2^{bits}",
            "an integer",
        )
    return Mistake("narrow-sum", message, f"Keep the sum in {wanted}.", "accumulator")
