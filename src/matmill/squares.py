"""A Gram product's diagonal is a sum of squares, which drifts in one long chain of floats.

Its typical error is √K / 8 eps. Summed in parts, it is smaller by their number.
"""

from __future__ import annotations

import math

from matmill.dtypes import DType

_LONGEST_CHAIN = 256  # 16 eps is then six times the typical error, or more.
FRESH_SUM = 64  # Terms that most kernels add apart, so that they count once in the chain.
CPU_FRESH_SUM = 256  # The same, in BLAS and in our own kernel.


def parts_for_squares(dtype: DType, k: int, fresh_sum: int = 1) -> int:
    """The fewest parts of K that keep it within 16 eps. Halves round more than they drift."""
    return math.ceil(math.sqrt(k / (fresh_sum * _LONGEST_CHAIN))) if dtype.char in "fdFD" else 1
