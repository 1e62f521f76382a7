"""The small moduli by which wide 64-bit integers are multiplied: see residues.cuh."""

from __future__ import annotations

import functools
import math
import struct

from matmill.kernels.spec import Sizes

_MODULI = (
    256, 255, 253, 251, 247, 241, 239, 233, 229, 227,
    223, 217, 211, 199, 197, 193, 191, 181, 179, 173,
)  # fmt: skip
_LONGEST_K = 2**32 // 255**2  # A sum of products of residues must not wrap.
_SHORTEST_SIDE = 1024  # Below it, making the residues and rebuilding from them outweighs the gain.

MOST_LIMB_PRODUCTS = 24  # Past this, residues are the cheaper way.


def moduli_for(p: Sizes) -> int:
    """How many the product needs, in two equal rounds; 0 where limbs will always do."""
    if min(p.m, p.n, p.k // 2) < _SHORTEST_SIDE or p.k > _LONGEST_K:
        return 0
    # Beyond the factor of 2 for the sign, a tenth more allows for rounding in the rebuilding.
    return 18 if math.prod(_MODULI[:18]) > 2.2 * p.k * 2**126 else 20


@functools.cache
def moduli_struct(count: int) -> bytes:
    """`SmallModulus` in planes.cuh, for each. An unused table still has one."""
    fields = []
    for p in _MODULI[: count or 1]:
        others = math.prod(_MODULI[: count or 1]) // p
        factors = pow(others, -1, p), 1
        weights = (sum(f * 256**i % p << 8 * i for i in range(8)) for f in factors)
        offsets = (-f * 2**63 % p for f in factors)
        fields += [p, (2**32 - 1) // p, others, *weights, *offsets]
    return struct.pack(f"{len(fields)}Q", *(field % 2**64 for field in fields))
