"""How each type is cut into planes for tensor cores: the Python side of the formats."""

from __future__ import annotations

import functools
from typing import NamedTuple

from matmill.dtypes import FLOAT32, HALVES, DType, is_integer
from matmill.kernels.spec import Schedule, Sizes, Spec
from matmill.kernels.tensor_core import residues
from matmill.kernels.tensor_core.residues import MOST_LIMB_PRODUCTS, Moduli
from matmill.problem import MOST_SCRATCH, ceil_div, round_up
from matmill.strategy import UnsuitableError

STEP_BYTES = 128  # As in planes.cuh.
LONGEST_RAW_BOOL = 2**32 // 255**2  # A true byte may be 255, and the sum must not wrap to false.

_SHORTEST_RESIDUE_SIDE = 1024  # Below it, making residues of integers outweighs the gain.
_SHORTEST_BITS_K = 512  # Half a step.
_SLOW_FLOAT64_LANES = 8


def typical(easiest: float, hardest: float) -> float:
    """Values are unknown. Nearer the hardest than the easiest, a plan suits both."""
    return float(easiest**0.2 * hardest**0.8)


class Scheme(NamedTuple):
    packed: str  # The planes' type. By name, since bfloat16 is slow to import.
    packed_bytes: int
    planes: tuple[int, int]  # The most that A and B can need at once.
    ready: tuple[bool, bool]  # Whether each one's elements are already its only plane.
    products: tuple[int, int] = (1, 1)  # Pairs multiplied, for the easiest and the hardest values.
    surveyed: bool = False
    spills: bool = False
    parts: int = 1
    promoted: bool = False
    tf32: bool = False
    per_packed: int = 1  # 8, for bits.
    k_multiple: int = 1  # Packing fills each line with zeros up to one.
    moduli: Moduli = Moduli()  # For wide integers, and for floats by residues.
    rounds: int = 1

    @property
    def name(self) -> str:
        """Among a spec's schemes."""
        return " by residues" if self.is_guarded else " by bits" if self.per_packed > 1 else ""

    @property
    def step(self) -> int:
        """Elements of K in one step of a main loop."""
        return STEP_BYTES * self.per_packed // self.packed_bytes // self.parts

    def line_values(self, k: int) -> int:
        """The packed values in a line."""
        return round_up(k, self.k_multiple) * self.parts // self.per_packed

    @property
    def typical_products(self) -> float:
        return typical(*self.products)

    @property
    def is_one_product(self) -> bool:
        """Of real planes, whatever the values."""
        return self.products[1] == self.parts == 1

    @property
    def each_round(self) -> int:
        return ceil_div(self.moduli.planes, self.rounds)

    @property
    def is_guarded(self) -> bool:
        """Floats by residues."""
        return not self.moduli.is_exact

    @property
    def may_refuse(self) -> bool:
        """Whether a plain kernel must follow, for the cells that it leaves."""
        return self.is_guarded or (self.surveyed and self.packed_bytes > 1)

    def lanes(self, int8: float, half: float) -> float:
        """An SM's bytes of K in a clock, given its multiply-adds of those two types."""
        return int8 if self.packed_bytes == 1 else 2 * half


def schemes_for(spec: Spec, sizes: Sizes, by_residues: bool | None = None) -> list[Scheme]:
    """Those that are worth an estimate at these sizes. `by_residues` is for floats."""
    if is_integer(spec.dtype):
        return _for_integers(spec, sizes)
    schemes = [] if by_residues or spec.dtype.char in "dD" else [_in_pieces(spec)]
    is_whole = spec.dtype.char in "fFdD" and not spec.allows_tf32 and not spec.structure.ragged
    if is_whole and by_residues is not False and sizes.k <= residues.LONGEST_K:
        schemes += [_by_residues(spec, sizes)] * (
            by_residues or not any(x.ready[0] for x in schemes)
        )
    capability = spec.gpu.capability
    if not (
        schemes := [x for x in schemes if capability >= (8, 0) or x.packed in ("uint8", "float16")]
    ):
        raise UnsuitableError(
            f"it has no way to multiply {spec.dtype} on this card, with these sizes and options"
        )
    return schemes


@functools.lru_cache(1024)
def _in_pieces(spec: Spec) -> Scheme:
    result, a, b = spec.dtype, spec.a.dtype, spec.b.dtype
    if result in HALVES:
        return Scheme(result.name, 2, (1, 1), (a == result, b == result))
    if result == FLOAT32 and a == b and a in HALVES:
        return Scheme(a.name, 2, (1, 1), (True, True), promoted=not spec.allows_tf32)
    parts = 2 if result.kind == "c" else 1
    if spec.allows_tf32:
        return Scheme("float32", 4, (1, 1), (False, False), parts=parts, tf32=True)
    return Scheme(
        "bfloat16", 2, (3, 3), (False, False), (6, 6), surveyed=True, parts=parts, promoted=True
    )


def scheme_after(spec: Spec, scheme: Scheme) -> Scheme | None:
    """For the cells that a guard refuses, where one is quicker than a plain kernel."""
    rates = spec.gpu.rates
    has_pieces = scheme.is_guarded and spec.dtype.char in "fF" and spec.gpu.capability >= (8, 0)
    return (
        _in_pieces(spec)
        if has_pieces and rates.half_tensor_lanes > 6 * rates.float32_lanes
        else None
    )


def _by_residues(spec: Spec, sizes: Sizes) -> Scheme:
    # Where a refusal costs many times the product, more values should pass.
    is_costly = (
        spec.dtype.char in "dD" and spec.gpu.rates.float64_tensor_lanes < _SLOW_FLOAT64_LANES
    )
    moduli = _moduli_for(spec.dtype, sizes.k, 2 * is_costly)
    m, n, k, count, a_count, b_count = sizes
    elements = k * (a_count * m + b_count * n)
    limit = min(1.5 * spec.dtype.itemsize * (elements + count * m * n), MOST_SCRATCH)
    stashed = min(count * m * n, spec.gpu.multiprocessors * 128 * 256)
    packed = elements / (1 + (spec.schedule == Schedule.TRIANGLE and spec.dtype.kind == "f"))
    rounds = 1 if moduli.planes * (packed + stashed) <= limit else 2
    planes, products = ceil_div(moduli.planes, rounds), moduli.planes + 1  # With the guard's.
    return Scheme(
        "uint8", 1, (planes,) * 2, (False,) * 2, (products,) * 2, moduli=moduli, rounds=rounds
    )


_moduli_for = functools.lru_cache(1024)(residues.for_floats)


def _for_integers(spec: Spec, sizes: Sizes) -> list[Scheme]:
    scheme, (a, b, _) = _limbs(spec), (x.dtype for x in spec[:3])
    if sizes.k > LONGEST_RAW_BOOL and spec.dtype.kind == "b":
        scheme = scheme._replace(ready=(False, False))
    is_wide = scheme.products[1] > MOST_LIMB_PRODUCTS and not spec.is_modular
    is_large = min(sizes.m, sizes.n, sizes.k // 2) >= _SHORTEST_RESIDUE_SIDE
    if is_wide and is_large and sizes.k <= residues.LONGEST_K:
        moduli, products = residues.for_integers(sizes.k), (1, MOST_LIMB_PRODUCTS)
        planes = (moduli.planes // 2,) * 2
        return [scheme._replace(planes=planes, products=products, moduli=moduli, rounds=2)]
    if spec.is_modular:
        are_bits = spec.modulus_bytes == 0
    else:
        are_bits = a.kind == b.kind == "b" or (
            spec.dtype.kind == "b" and is_integer(a) and is_integer(b)
        )
    # Blackwell has no 1-bit tensor cores.
    if are_bits and sizes.k >= _SHORTEST_BITS_K and (8, 0) <= spec.gpu.capability < (10, 0):
        return [scheme, _BITS]
    return [scheme]


_BITS = Scheme("uint8", 1, (1, 1), (False, False), per_packed=8, k_multiple=32)


def limb_pairs(a_limbs: int, b_limbs: int, reach: int) -> int:
    """Those whose weight is within `reach` bytes."""
    return sum(i + j < reach for i in range(a_limbs) for j in range(b_limbs))


@functools.lru_cache(1024)
def _limbs(spec: Spec) -> Scheme:
    result = spec.dtype
    size = 8 if spec.is_modular else result.itemsize

    def limbs(dtype: DType) -> int:
        """With a modulus, an operand is reduced first."""
        most = max(spec.modulus_bytes, 1) if spec.is_modular else size
        return min(dtype.itemsize, most) if is_integer(dtype) else size

    def ready(dtype: DType) -> bool:
        if dtype.kind == "b" or (result.kind == "b" and not spec.is_modular):
            return dtype == result and not spec.is_modular
        return dtype.itemsize == 1

    a, b = limbs(spec.a.dtype), limbs(spec.b.dtype)
    pairs = a * b if spec.is_modular else limb_pairs(a, b, size)
    readiness = ready(spec.a.dtype), ready(spec.b.dtype)
    return Scheme("uint8", 1, (a, b), readiness, (1, pairs), surveyed=pairs > 1, spills=size == 8)
