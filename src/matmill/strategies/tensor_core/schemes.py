"""How each type is cut into planes for tensor cores: the Python side of scheme.cuh."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from matmill.dtypes import DEVICE_DTYPES, FLOAT32, HALVES, DType, is_integer
from matmill.problem import Problem
from matmill.strategies.base import UnsuitableError
from matmill.strategies.tensor_core.residues import MOST_LIMB_PRODUCTS, moduli_for

STEP_BYTES = 128  # As in planes.cuh.
LONGEST_RAW_BOOL = 2**32 // 255**2  # A true byte may be 255, and the sum must not wrap to false.


@dataclass(frozen=True)
class Scheme:
    packed: DType
    planes: tuple[int, int]  # The most that A and B can need.
    ready: tuple[bool, bool]  # Whether each one's elements are already its only plane.
    products: tuple[int, int] = (1, 1)  # Pairs multiplied, for the easiest and the hardest values.
    surveyed: bool = False
    spills: bool = False
    parts: int = 1
    promoted: bool = False
    tf32: bool = False
    moduli: int = 0  # For wide values, which are then multiplied by residues.

    @property
    def step(self) -> int:
        """Elements of K in one step of a main loop."""
        return STEP_BYTES // self.packed.itemsize // self.parts


def scheme_for(problem: Problem) -> Scheme:
    if is_integer(problem.dtype):
        return _limbs(problem)
    result, a, b = problem.dtype, problem.a.dtype, problem.b.dtype
    if result in HALVES:
        return Scheme(result, (1, 1), (a == result, b == result))
    if result == FLOAT32 and a == b and a in HALVES:
        return Scheme(a, (1, 1), (True, True), promoted=not problem.allows_tf32)
    if result not in (FLOAT32, np.complex64):
        raise UnsuitableError(f"it does not multiply {result}")
    parts = 2 if result.kind == "c" else 1
    if problem.allows_tf32:
        return Scheme(FLOAT32, (1, 1), (False, False), parts=parts, tf32=True)
    bfloat16 = DEVICE_DTYPES["bfloat16"]
    return Scheme(
        bfloat16, (3, 3), (False, False), (6, 6), surveyed=True, parts=parts, promoted=True
    )


def _limbs(problem: Problem) -> Scheme:
    result = np.dtype(np.int64) if problem.modulus else problem.dtype

    def limbs(dtype: DType) -> int:
        return min(dtype.itemsize, result.itemsize) if is_integer(dtype) else result.itemsize

    def ready(dtype: DType) -> bool:
        if "b" in (dtype.kind, result.kind):
            return dtype == result and problem.k <= LONGEST_RAW_BOOL
        return dtype.itemsize == 1

    a, b = limbs(problem.a.dtype), limbs(problem.b.dtype)
    pairs = sum(
        bool(problem.modulus) or i + j < result.itemsize for i in range(a) for j in range(b)
    )
    moduli = moduli_for(problem, pairs)
    return Scheme(
        packed=np.dtype(np.uint8),
        planes=(moduli // 2,) * 2 if moduli else (a, b),
        ready=(ready(problem.a.dtype), ready(problem.b.dtype)),
        products=(1, MOST_LIMB_PRODUCTS if moduli else pairs),
        moduli=moduli,
        surveyed=pairs > 1,
        spills=result.itemsize == 8,
    )
