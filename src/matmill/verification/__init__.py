"""Checks anybody's product against a reference that shares no arithmetic with the strategies."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from matmill.arrays import as_dtype
from matmill.cpu.fork_gate import between_forks
from matmill.dtypes import (
    accumulator,
    check_modulus,
    is_device_dtype,
    is_integer,
    residue_dtype,
    result_dtype,
)
from matmill.problem import Shape, result_shape
from matmill.verification.host import to_host
from matmill.verification.mistakes import Diagnosis, diagnose, likeliest_tf32
from matmill.verification.patterns import find_pattern
from matmill.verification.product import Product
from matmill.verification.reference import Array, Part
from matmill.verification.report import Verification
from matmill.verification.survey import PROBES, Survey

__all__ = ["Verification", "verify"]

_MOST_SHOWN = 5


def verify(
    a: Any,
    b: Any,
    c: Any,
    /,
    *,
    dtype: Any = None,
    modulus: int | None = None,
    strict: bool = True,
) -> Verification:
    """A report that is true where `c` is `a @ b`, and that says what is wrong where it is not.

    Every element is checked, on the CPU. Integers must be exact, and floats within what rounding
    can do to a sum of their own terms.

    Args:
        a, b, c: Arrays of any libraries, on any devices.
        dtype: The type of the arithmetic, as in `matmul`. The type of `c` does not set it.
        modulus: `c` must be the true integer product, reduced to [0, modulus).
        strict: If false, float32 and complex64 operands may have been rounded to TF32 first.
    """
    return _verify(to_host(a), to_host(b), to_host(c), dtype, modulus, strict)


@between_forks
def _verify(
    a: Array, b: Array, c: Array, dtype: Any, modulus: int | None, strict: bool
) -> Verification:
    if modulus is None:
        dtype = result_dtype(a.dtype, b.dtype, None, as_dtype(dtype), "same_kind")
    else:  # Residues are the same in any type that holds them, so `dtype` need only be one.
        modulus = check_modulus(modulus)
        wide = np.dtype(np.int64 if modulus <= 2**63 else np.uint64)
        residue_dtype(a.dtype, b.dtype, wide if dtype is None else as_dtype(dtype), modulus)
        dtype = wide
    for given in (dtype, c.dtype):
        if not is_device_dtype(given):
            raise TypeError(f"verify has no reference for {given}: convert it with astype")
    shape = result_shape(a.shape, b.shape)
    if c.shape != shape:
        fault = f"c has shape {c.shape}, and shapes {a.shape} and {b.shape} give {shape}"
        return Verification(size=math.prod(shape), _fault=fault)

    product = Product.of(a, b, dtype, modulus)
    survey = Survey(product, c.reshape(product.sizes))
    if is_integer(dtype) or not (c.size and product.k):
        return _report(survey, shape, Diagnosis())
    diagnosis = diagnose(survey)
    may_be_tf32 = diagnosis.precision == "TF32" if diagnosis.mistake else survey.wrong.any()
    if may_be_tf32 and not strict and dtype.name in ("float32", "complex64"):
        survey, diagnosis = _as_tf32(a, b, survey) or (survey, diagnosis)
    return _report(survey, shape, diagnosis)


@np.errstate(all="ignore")
def _as_tf32(a: Array, b: Array, survey: Survey) -> tuple[Survey, Diagnosis] | None:
    """The findings for operands that are rounded to TF32, if no element is wrong then."""
    dtype, c = survey.product.dtype, survey.c
    failures = [int(survey.wrong.argmax())]  # These rule out most roundings quickly.
    for left, right in likeliest_tf32(survey):
        product = Product.of(left(a.astype(dtype)), right(b.astype(dtype)), dtype)
        if not all(product.accepts(c, _element(position, c.shape)) for position in failures):
            continue
        again = Survey(product, c)
        if not again.wrong.any():
            return again, Diagnosis("TF32", diagnose(again).mistake)
        failures.append(int(again.wrong.argmax()))
    return None


def _element(position: int, sizes: Shape) -> Part:
    return Part(*np.unravel_index([position], sizes))


def _report(survey: Survey, shape: Shape, diagnosis: Diagnosis) -> Verification:
    size = survey.c.size
    wrong, checked = (int(np.count_nonzero(x)) for x in (survey.wrong, survey.checked))
    fault = None
    if wrong:
        fault = f"{wrong:,} of {checked:,} {'elements' if checked == size else 'checked elements'}"
    elif diagnosis.mistake:
        fault = "rounding could explain each error alone, but not their pattern"
    remarks = [f"checked: {_coverage(survey)}"]
    if diagnosis.precision:
        remarks.append(f"precision: the errors resemble {diagnosis.precision}")
    return Verification(
        size=size,
        checked=checked,
        wrong=wrong,
        mismatches=_mismatches(survey, shape),
        pattern=diagnosis.mistake or (find_pattern(survey) if wrong else None),
        precision=diagnosis.precision,
        miss_chance=2.0**-PROBES if survey.is_probed else 0.0,
        _fault=fault,
        _remarks=tuple(remarks),
    )


def _coverage(survey: Survey) -> str:
    dtype, modulus = survey.product.dtype, survey.product.modulus
    if not is_integer(dtype):
        return f"every element, against what rounding in {accumulator(dtype)} can do to its sum"
    exactly = f"exactly modulo {modulus}" if modulus else f"exactly in {dtype}"
    if not survey.is_probed:
        return f"every element, {exactly}"
    return (
        f"{exactly}, by {PROBES} random probes, which pass a wrong product with a "
        f"chance of at most {2.0**-PROBES:.0e}"
    )


@np.errstate(all="ignore")
def _mismatches(survey: Survey, shape: Shape) -> tuple[tuple[Shape, Any, Any], ...]:
    found = []
    for position in np.flatnonzero(survey.wrong)[:_MOST_SHOWN]:
        true = survey.product.reference(_element(position, survey.c.shape)).true
        index = tuple(map(int, np.unravel_index(position, shape)))
        found.append((index, survey.c.flat[position], true.astype(survey.product.dtype).flat[0]))
    return tuple(found)
