"""How far rounding can move a sum, given its very terms.

An addition errs by up to an ulp of its result, so all depends on the sizes of the partial sums,
and on whether the errors cancel or pile up.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from matmill.dtypes import DType, accumulator
from matmill.verification.reference import PROMISED_EPS, Array, Reference, finfo, ulp

_WALK = 4  # One addition's error has a standard deviation of 0.29 ulp, or 0.58 if it is cut.
_GRIDS = 5  # Most additions happen within this many powers of two of the largest partial sum.
_STAGES = 8  # Places along K at which the sums of lanes are looked at.


class Sums:
    """The dot products of each row with the column of the same index. Both are 2-D."""

    def __init__(self, rows: Array, columns: Array, dtype: DType) -> None:
        self._reference = Reference(rows[:, None], columns[:, None], dtype)
        self._dtype = accumulator(dtype)
        # In units near |A| @ |B|, neither the terms nor their squares leave float64's range.
        self._exponents = np.frexp(self._reference.scale[:, 0])[1]
        wide = self._reference.true.dtype
        x, y = (lines.astype(dtype).astype(wide) for lines in (rows, columns))
        if dtype.kind == "c":  # Each part of a row's element makes a term of its own.
            x, y = np.stack([x.real, 1j * x.imag], -1).reshape(len(x), -1), y.repeat(2, -1)
        terms = x * y * np.ldexp(np.ones((), wide).real, -self._exponents)
        self._terms = terms.astype(complex if dtype.kind == "c" else float, copy=False)
        sums = self._terms.cumsum(-1)
        losses = _possible_losses(self._terms, ulp(np.abs(sums), self._dtype))
        self._drifts = np.abs([np.vecdot(losses, np.sign(cut)) for cut in (sums, self._terms)])

    @property
    def drifts(self) -> Array:
        """What cutting each sum, and what cutting each term, would lose at most, in order of k."""
        return np.asarray(np.ldexp(self._drifts, self._exponents[:, 0]))

    def explain(self, found: Array, shares: Array) -> Array:
        """Whether some order of summing could give each result, with these shares of `drifts`."""
        excess = self._reference.excess(found[:, None, None])[:, 0]
        # The terms have errors of their own, more so if they are made from pieces.
        own = PROMISED_EPS * finfo(self._dtype).eps * np.linalg.norm(self._terms, axis=-1)
        excess = np.ldexp(excess, -self._exponents)[:, 0] - own
        right = excess <= 0
        for partial_sums in (_forward, _backward, _interleaved):
            left = np.flatnonzero(~right)
            if left.size:
                right[left] = self._covers(left, partial_sums, excess[left], shares[:, left])
        return np.asarray(right)

    def _covers(
        self, which: Array, partial_sums: Callable[[Array], Array], excess: Array, shares: Array
    ) -> Array:
        """Whether these elements' additions, in one order, can err by `excess`."""
        terms, of_terms = self._terms[which], shares[1] * self._drifts[1, which]
        sizes = partial_sums(terms)
        ulps = ulp(sizes, self._dtype) * (terms != 0)
        excess = excess - _WALK * np.linalg.norm(ulps, axis=-1)
        covered = excess <= 0
        # Neither of the errors that pile up passes an ulp an addition, in each complex part.
        left = np.flatnonzero(~covered & (excess <= 2 * ulps.sum(-1)))
        drift = _drift(terms[left], sizes[left], ulps[left], shares[0, left], of_terms[left])
        covered[left] = excess[left] <= drift
        left = left[~covered[left]]
        covered[left] = excess[left] <= _bias(terms[left], ulps[left])
        return np.asarray(covered)


# The sizes of the partial sums beside each term, in the orders that programs use.


def _forward(terms: Array) -> Array:
    return np.asarray(np.abs(terms.cumsum(-1)))


def _backward(terms: Array) -> Array:
    return _forward(terms[:, ::-1])[:, ::-1]


def _interleaved(terms: Array) -> Array:
    """Parts of K, a shuffle, or threads that take every so many terms."""
    growths = np.abs(terms.sum(-1)), _growth_in_lanes(terms, 1), _growth_in_lanes(terms, 3)
    progress = np.abs(terms).cumsum(-1)
    steady = np.max(growths, axis=0)[:, None] * progress / progress[:, -1:]
    return np.asarray(steady + 2 * np.linalg.norm(terms, axis=-1, keepdims=True))


def _growth_in_lanes(terms: Array, fewest: int) -> Array:
    """How far the sums of lanes outgrow random ones, as they do where each meets only one sign.

    The lanes number `fewest` times any power of two.
    """
    count, k = terms.shape
    lanes, growth = fewest << (k // (_STAGES * fewest)).bit_length(), np.zeros(count)
    padded = np.zeros((count, _STAGES * lanes), terms.dtype)
    padded[:, :k] = terms
    stages = padded.reshape(count, _STAGES, lanes)
    sums, squares = stages.cumsum(1), (np.abs(stages) ** 2).sum(1)
    while lanes > fewest:
        lanes //= 2
        sums, squares = (x[..., :lanes] + x[..., lanes:] for x in (sums, squares))
        beyond = np.abs(sums).max(1) - 3 * np.sqrt(squares)
        growth = np.maximum(growth, np.maximum(beyond, 0).sum(-1))
    return growth


# The errors that pile up.


def _bias(terms: Array, ulps: Array) -> Array:
    """Rounding to nearest errs the same way each time on terms that repeat or are tiny."""
    parts, worst = _parts(terms), np.zeros(len(terms))
    sizes, signs = np.abs(parts), np.sign(parts)
    for step in range(_GRIDS):
        grid = ulps.max(-1) / 2**step
        counts = sizes / grid[:, None]
        losses = counts - np.floor(counts + 0.5)
        # The larger of these two is the positive terms' loss plus the negative terms'.
        piled = np.maximum(np.abs(losses.sum(-1)), np.abs(np.vecdot(losses, signs)))
        worst = np.maximum(worst, piled.sum(0) * grid)
    return np.asarray(np.minimum(worst, len(parts) ** 0.5 * ulps.sum(-1) / 2))


def _drift(terms: Array, sizes: Array, ulps: Array, share: Array, of_terms: Array) -> Array:
    """Tensor cores cut each term to the sum's last place, and then the sum of four or more.

    The terms lose `of_terms` in order of k. Where the sums grow, other orders can lose more.
    """
    most = len(_parts(terms)) ** 0.5 * _possible_losses(terms, ulps).sum(-1)
    growth = sizes.max(-1) / np.abs(terms).sum(-1)
    return np.asarray(np.minimum(share * (0.5 + 2 * growth) * most + of_terms, most))


def _possible_losses(terms: Array, ulps: Array) -> Array:
    """An ulp for each term that has bits below it."""
    counts = terms / ulps
    return np.asarray(ulps * (counts != np.rint(counts)))


def _parts(terms: Array) -> Array:
    return np.stack([terms.real, terms.imag]) if terms.dtype.kind == "c" else terms[None]
