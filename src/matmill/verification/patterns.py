"""What the wrong elements have in common, which often names the mistake."""

from __future__ import annotations

import itertools
from dataclasses import replace

import numpy as np

from matmill.dtypes import DEVICE_DTYPES, is_integer
from matmill.verification.product import Product
from matmill.verification.reference import Array, Part
from matmill.verification.survey import Survey

_NEARLY_ALL = 0.9  # A wrong method gets a few elements right by chance.


def find_pattern(survey: Survey) -> str | None:
    matrix = int(survey.wrong.any(axis=(1, 2)).argmax())
    whole = survey.product
    one = Product.of(*whole.operands(matrix), whole.dtype, whole.modulus)
    c = survey.c[matrix : matrix + 1]
    part = Part.sample(one.sizes, one.k, most=32)
    place, value = _last_lines(survey), _one_value(survey)
    is_widespread = not value and not one.accepts(c, part)
    if is_widespread and (mistake := _other_type(one, c, part) or _other_order(one, c, part)):
        return mistake
    return "; ".join(filter(None, (place, value))) or None


def _other_type(product: Product, c: Array, part: Part) -> str | None:
    """Such as a wider C, which does not by itself widen the arithmetic."""
    dtype = product.dtype
    if product.modulus or not is_integer(dtype):
        return None
    for other in dict.fromkeys([c.dtype, DEVICE_DTYPES["int32"]]):
        if other.kind in "iuf" and replace(product, dtype=other).accepts(c, part):
            return f"it looks like the product in {other}, not {dtype}: set dtype to check that"
    return None


def _other_order(product: Product, c: Array, part: Part) -> str | None:
    def readings(x: Array) -> list[Array]:
        """As it is, and with its memory taken for the other order, each way round."""
        return [x, x.reshape(x.shape[::-1]).T, x.T.reshape(x.shape)]

    choices = [readings(x) for x in (*product.operands(0), c[0])]
    for picks in sorted(itertools.product(range(3), repeat=3), key=np.count_nonzero)[1:]:
        x, y, z = (options[pick] for options, pick in zip(choices, picks, strict=True))
        if Product.of(x, y, product.dtype, product.modulus).accepts(z[None], part):
            names = " and ".join(name for name, pick in zip("ABC", picks, strict=True) if pick)
            swapped = ", or this is B @ A" if all(picks) and x.shape == y.shape else ""
            return f"row- and column-major are confused in {names}{swapped}"
    return None


def _last_lines(survey: Survey) -> str | None:
    # A zero that is right may still never have been written.
    telling = survey.wrong | (survey.checked & (survey.c != 0))
    starts = []
    for others in ((1, 2), (0, 2), (0, 1)):
        wrong, known = survey.wrong.sum(axis=others), telling.sum(axis=others)
        sound = np.flatnonzero(wrong < _NEARLY_ALL * known)
        starts.append(sound[-1] + 1 if sound.size else len(wrong))
    if survey.wrong[tuple(slice(start) for start in starts)].any():
        return None
    names = (("matrix", "matrices"), ("row", "rows"), ("column", "columns"))
    places = [
        f"the last {one}" if size - start == 1 else f"the last {size - start} {many}"
        for (one, many), size, start in zip(names, survey.c.shape, starts, strict=True)
        if start < size
    ]
    return f"only in {' and '.join(places)}"


@np.errstate(all="ignore")
def _one_value(survey: Survey) -> str | None:
    values = survey.c[survey.wrong]
    first = values[0]
    is_blank = first == 0 or first != first
    if survey.c.dtype.kind == "b" or not (is_blank or len(values) > 2):
        return None
    if not (values == first if first == first else values != values).all():
        return None
    return f"every wrong element is {first}, as if never written"
