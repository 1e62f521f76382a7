"""Type rules: NumPy's, extended to bfloat16, alpha and beta.

ml_dtypes is imported only once bfloat16 is asked for. Its release 0.7.0 takes half a second to
load: it registers thousands of promotion rules, and NumPy compares each with all before it.
"""

from __future__ import annotations

import functools
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]
Casting: TypeAlias = Literal["no", "equiv", "safe", "same_kind", "unsafe"]

FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
WIDE: DType = np.dtype("V32")  # Exact sums, for a modulus: `Wide` in modular.cuh.

_NAMES = (
    "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 "
    "float16 bfloat16 float32 float64 complex64 complex128"
)
_BUILT_IN = {name: np.dtype(name) for name in _NAMES.split() if name != "bfloat16"}


class _DeviceDTypes(Mapping[str, DType]):
    def __getitem__(self, name: str) -> DType:
        if name != "bfloat16":
            return _BUILT_IN[name]
        import ml_dtypes

        bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
        return bfloat16

    def __iter__(self) -> Iterator[str]:
        return iter(_NAMES.split())

    def __len__(self) -> int:
        return len(_NAMES.split())


class _Halves:
    def __contains__(self, dtype: DType) -> bool:
        return dtype.itemsize == 2 and (dtype == FLOAT16 or is_bfloat16(dtype))


# Every device multiplies these. Object and long double arrays are left to NumPy.
DEVICE_DTYPES = _DeviceDTypes()
HALVES = _Halves()


def __getattr__(name: str) -> DType:
    if name != "BFLOAT16":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return DEVICE_DTYPES["bfloat16"]


def is_bfloat16(dtype: DType) -> bool:
    return dtype.type.__name__ == "bfloat16"


def is_device_dtype(dtype: DType) -> bool:
    """Unlike a search of `DEVICE_DTYPES.values()`, this does not load ml_dtypes."""
    return is_bfloat16(dtype) or dtype in _BUILT_IN.values()


def is_integer(dtype: DType) -> bool:
    """True for bool too: both are multiplied exactly."""
    return dtype.kind in "biu"


def accumulator(dtype: DType) -> DType:
    """The type that sums are kept in. Integers are unsigned there, so that they wrap."""
    if is_integer(dtype):
        return np.dtype(np.uint64 if dtype.itemsize == 8 else np.uint32)
    return FLOAT32 if dtype in HALVES else dtype


def result_dtype(
    a: DType, b: DType, out: DType | None, requested: DType | None, casting: Casting
) -> DType:
    """The type of the arithmetic, or NumPy's error where there is none."""
    for given in (a, b, out, requested):
        if given is not None and given.kind not in "biufcO" and not is_bfloat16(given):
            raise TypeError(
                f"ufunc 'matmul' did not contain a loop for {given}: convert it with astype to "
                f"one of {', '.join(DEVICE_DTYPES)}"
            )
    if requested is None and is_bfloat16(a) and is_bfloat16(b):
        requested = a
    if requested is not None and requested in HALVES and any(map(is_bfloat16, (a, b, requested))):
        _check_cast("input 0", a, requested, casting)
        _check_cast("input 1", b, requested, casting)
        result = requested
    else:
        signature = (None, None, requested)
        result = np.matmul.resolve_dtypes((a, b, None), signature=signature, casting=casting)[2]
    if out is not None:
        _check_cast("output", result, out, casting)
    return result


def common_dtype(dtypes: Sequence[DType], is_exact: bool) -> DType:
    """Of several factors. Where the result `is_exact`, uint64 with a signed type gives int64."""
    floats_first = sorted(dtypes, key=is_integer)  # Else the type would depend on the order.
    common = functools.reduce(
        lambda x, y: result_dtype(x, y, None, None, "same_kind"), floats_first
    )
    is_rounded = all(map(is_integer, dtypes)) and not is_integer(common)
    return np.dtype(np.int64) if is_exact and is_rounded else common


def _check_cast(what: str, source: DType, target: DType, casting: Casting) -> None:
    # ml_dtypes gives bfloat16 no kind; to a user it is a float like float16.
    by_kind = [FLOAT16 if t in HALVES and casting == "same_kind" else t for t in (source, target)]
    if not np.can_cast(by_kind[0], by_kind[1], casting):
        raise TypeError(
            f"Cannot cast ufunc 'matmul' {what} from {source!r} to {target!r} with casting rule "
            f"{casting!r}: use a type that holds it, or casting='unsafe'"
        )


def check_modulus(modulus: Any) -> int:
    if not isinstance(modulus, numbers.Integral):
        raise TypeError(f"modulus must be an integer, not {type(modulus).__name__}")
    if not 2 <= int(modulus) < 2**64:
        raise ValueError(f"modulus={modulus} is out of range: it must be from 2 to 2**64 - 1")
    return int(modulus)


def residue_dtype(a: DType, b: DType, given: DType | None, modulus: int) -> DType:
    """The type of a product's residues: the one given, or else NumPy's for the operands."""
    for dtype in (a, b, a if given is None else given):
        if not is_integer(dtype):
            raise TypeError(f"modulus= is for integers, and not {dtype}: convert it with astype")
    dtype = np.promote_types(a, b) if given is None else given
    dtype = dtype if is_integer(dtype) else np.dtype(np.int64)  # From uint64 with a signed type.
    dtype = np.dtype(np.uint64) if given is None and modulus > 2**63 else dtype
    if modulus - 1 > (1 if dtype.kind == "b" else np.iinfo(dtype).max):
        raise ValueError(
            f"{dtype} is too narrow for residues modulo {modulus}: "
            f"use {narrowest_holding(modulus - 1)}, through dtype= or out="
        )
    return dtype


def narrowest_holding(value: int) -> str | None:
    names = ("int8", "int16", "int32", "int64", "uint64")
    return next((x for x in names if np.iinfo(x).min <= value <= np.iinfo(x).max), None)


def scaling_dtype(result: DType, out: DType) -> DType:
    """The type in which `alpha * product + beta * out` is worked out: it holds both."""
    if is_integer(result) and is_integer(out):
        return out if out.itemsize > result.itemsize else result
    return np.promote_types(*(FLOAT32 if t in HALVES else t for t in (result, out)))


def check_scalar(name: str, value: Any, result: DType) -> None:
    """Refuse an alpha or beta that a result of this type cannot be scaled by."""
    if result.kind == "b":
        raise TypeError(f"a bool result takes no {name}: pass dtype='int32' to count instead")
    if is_integer(result) and not isinstance(value, numbers.Integral):
        raise TypeError(
            f"{name}={value!r} is not an integer, and the result is {result}: "
            "pass an integer, or a float dtype="
        )
    if result.kind not in "cO" and np.iscomplexobj(value):
        raise TypeError(
            f"{name}={value!r} is complex, and the result is {result}: pass a complex dtype="
        )


def as_scalar(value: Any, dtype: DType) -> Any:
    """alpha or beta as a NumPy scalar. Integers wrap, as the product does."""
    if is_integer(dtype):
        return np.uint64(int(value) % 2**64).astype(dtype)
    return dtype.type(value)
