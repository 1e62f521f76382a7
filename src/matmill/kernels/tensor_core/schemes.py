"""How each type is cut into planes for tensor cores: the Python side of the formats."""

from __future__ import annotations

from typing import NamedTuple

from matmill.dtypes import FLOAT32, HALVES, DType, is_integer
from matmill.kernels.spec import Sizes, Spec
from matmill.kernels.tensor_core.residues import MOST_LIMB_PRODUCTS, moduli_for
from matmill.strategy import UnsuitableError

STEP_BYTES = 128  # As in planes.cuh.
LONGEST_RAW_BOOL = 2**32 // 255**2  # A true byte may be 255, and the sum must not wrap to false.


def typical(easiest: float, hardest: float) -> float:
    """Values are unknown. Nearer the hardest than the easiest, a plan suits both."""
    return float(easiest**0.2 * hardest**0.8)


class Scheme(NamedTuple):
    packed: str  # The planes' type. By name, since bfloat16 is slow to import.
    packed_bytes: int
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
        return STEP_BYTES // self.packed_bytes // self.parts

    @property
    def typical_products(self) -> float:
        return typical(*self.products)

    def at(self, spec: Spec, sizes: Sizes) -> Scheme:
        """The usual scheme, or the one that these sizes call for instead."""
        if sizes.k > LONGEST_RAW_BOOL and spec.dtype.kind == "b":
            return self._replace(ready=(False, False))
        is_wide = self.products[1] > MOST_LIMB_PRODUCTS and not spec.is_modular
        if is_wide and (moduli := moduli_for(sizes)):
            planes = moduli // 2, moduli // 2
            return self._replace(planes=planes, products=(1, MOST_LIMB_PRODUCTS), moduli=moduli)
        return self


def scheme_for(spec: Spec) -> Scheme:
    if is_integer(spec.dtype):
        return _limbs(spec)
    result, a, b = spec.dtype, spec.a.dtype, spec.b.dtype
    if result in HALVES:
        return Scheme(result.name, 2, (1, 1), (a == result, b == result))
    if result == FLOAT32 and a == b and a in HALVES:
        return Scheme(a.name, 2, (1, 1), (True, True), promoted=not spec.allows_tf32)
    if result.char not in "fF":
        raise UnsuitableError(f"it does not multiply {result}")
    parts = 2 if result.kind == "c" else 1
    if spec.allows_tf32:
        return Scheme("float32", 4, (1, 1), (False, False), parts=parts, tf32=True)
    return Scheme(
        "bfloat16", 2, (3, 3), (False, False), (6, 6), surveyed=True, parts=parts, promoted=True
    )


def limb_pairs(a_limbs: int, b_limbs: int, reach: int) -> int:
    """Those whose weight is within `reach` bytes."""
    return sum(i + j < reach for i in range(a_limbs) for j in range(b_limbs))


def _limbs(spec: Spec) -> Scheme:
    result = spec.dtype
    size = 8 if spec.is_modular else result.itemsize

    def limbs(dtype: DType) -> int:
        return min(dtype.itemsize, size) if is_integer(dtype) else size

    def ready(dtype: DType) -> bool:
        if dtype.kind == "b" or (result.kind == "b" and not spec.is_modular):
            return dtype == result and not spec.is_modular
        return dtype.itemsize == 1

    a, b = limbs(spec.a.dtype), limbs(spec.b.dtype)
    pairs = a * b if spec.is_modular else limb_pairs(a, b, size)
    readiness = ready(spec.a.dtype), ready(spec.b.dtype)
    return Scheme("uint8", 1, (a, b), readiness, (1, pairs), surveyed=pairs > 1, spills=size == 8)
