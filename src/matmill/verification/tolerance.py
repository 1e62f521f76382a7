"""Judges floats: all of them against a narrow tolerance, and the doubtful ones term by term."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from matmill.dtypes import DType, accumulator
from matmill.verification.reference import PROMISED_EPS, Array, Reference, finfo, slices_of_k
from matmill.verification.sums import Sums

_LEAST_EPS = 4  # For each term's own error, and the wandering of a sum whose signs are random.
_TERMS_AT_ONCE = 1 << 17
_WITNESSES = 16
_DRIFT_SPREAD = 32  # Elements differ in how they drift, by their data and by how K is split.


@np.errstate(all="ignore")
def rounding_explains(rows: Array, columns: Array, found: Array, dtype: DType) -> Array:
    """Which of the products of each row with each column are right. All three are 3-D."""
    # BLAS is fast. Its own error in float64 can raise a doubt, but `Sums` then settles it.
    reference = Reference(rows, columns, dtype, wide=np.result_type(accumulator(dtype), float))
    if not np.isfinite(reference.scale).all():
        reference = Reference(rows, columns, dtype)
    k, eps = rows.shape[-1] * (2 if dtype.kind == "c" else 1), finfo(accumulator(dtype)).eps
    right = reference.accepts(found, PROMISED_EPS + 2 * k)  # No order of summing does worse.
    excess = np.where(right & np.isfinite(found), reference.excess(found), 0)
    is_off = excess > 0
    if not is_off.any():
        return right
    right &= ~(is_off & _is_exact(rows, columns, reference.scale, dtype))
    usual = _LEAST_EPS * eps * reference.scale + math.sqrt(k) * eps * np.abs(reference.true)
    doubts = np.where(right & (excess > usual), excess / usual, 0)
    if doubts.any():
        witnesses = _Witnesses(rows, columns, np.abs(found - reference.true), dtype)
        right &= _settle(rows, columns, found, doubts, dtype, witnesses)
    return right


def _is_exact(rows: Array, columns: Array, scale: Array, dtype: DType) -> Array:
    """Where every partial sum, in any order, is a whole number of units that the sums can hold."""
    bits = finfo(accumulator(dtype)).nmant + 1
    (row_units, row_tops), (column_units, column_tops) = (
        _units(lines, dtype, bits) for lines in (rows, columns)
    )
    units = row_units * column_units.mT
    # Products by pieces, such as three of TF32, lose the last two bits of a term.
    are_terms_short = row_tops * column_tops.mT <= units * 2.0 ** (bits - 2)
    room = 2.0 ** (bits - 1 if dtype.kind == "c" else bits)
    return np.asarray(are_terms_short & (scale < units * room))


def _units(lines: Array, dtype: DType, bits: int) -> tuple[Array, Array]:
    """The largest power of two that divides each line, and the line's largest size.

    The first is 0 where the line's values span more than `bits` bits.
    """
    own = accumulator(dtype)
    sizes = [
        np.abs(x.astype(own)).max(axis=-1, keepdims=True, initial=0)
        for x in slices_of_k(lines, dtype)
    ]
    tops = np.max(sizes, axis=0).astype(float)
    finest = np.ldexp(1.0, np.frexp(tops)[1] - bits)
    used, is_whole = np.zeros(tops.shape, np.int64), np.ones(tops.shape, bool)
    for x in slices_of_k(lines, dtype):
        for values in (x.real, x.imag) if dtype.kind == "c" else (x,):
            counts = (values / finest).astype(np.int64)
            is_whole &= (counts * finest == values).all(axis=-1, keepdims=True)
            used |= np.bitwise_or.reduce(counts, axis=-1, keepdims=True)
        if not is_whole.any():
            break
    return finest * (used & -used) * is_whole, tops


class _Witnesses:
    """Some elements at random, which show whether the machine truncates.

    One that truncates does so throughout, so drift is no excuse for a lone error.
    """

    def __init__(self, rows: Array, columns: Array, errors: Array, dtype: DType) -> None:
        chosen = np.random.default_rng(0).choice(errors.size, min(errors.size, _WITNESSES), False)
        drifts = [sums.drifts for _, sums in _sums(rows, columns, chosen, dtype)]
        self._drifts = np.concatenate(drifts, -1)[:, None]
        self._shares = np.nan_to_num(errors.flat[chosen] / self._drifts, nan=1)

    def shares_of(self, drifts: Array) -> Array:
        """How much of these drifts is believable, by the witnesses that could drift as far."""
        is_peer = self._drifts * _DRIFT_SPREAD >= drifts[..., None]
        # The two largest may be wrong themselves.
        shown = np.sort(self._shares * is_peer)[..., -3:][..., 0]
        return np.where(is_peer.sum(-1) < _WITNESSES / 2, 1, np.minimum(_DRIFT_SPREAD * shown, 1))


def _settle(
    rows: Array, columns: Array, found: Array, doubts: Array, dtype: DType, witnesses: _Witnesses
) -> Array:
    """Examines the most doubtful element of each row and of each column.

    Any other is right if rounding explains a more doubtful one in its row or its column.
    """
    worst = [(doubts.argmax(axis, keepdims=True), axis) for axis in (1, 2)]
    is_examined = np.zeros(doubts.shape, bool)
    for where, axis in worst:
        np.put_along_axis(is_examined, where, True, axis)
    is_examined &= doubts > 0
    right = doubts == 0
    for chosen, sums in _sums(rows, columns, np.flatnonzero(is_examined), dtype):
        right.flat[chosen] = sums.explain(found.flat[chosen], witnesses.shares_of(sums.drifts))
    in_column, in_row = (np.take_along_axis(right, where, axis) for where, axis in worst)
    return np.asarray(right | ~is_examined & (in_column | in_row))


def _sums(
    rows: Array, columns: Array, positions: Array, dtype: DType
) -> Iterator[tuple[Array, Sums]]:
    """The elements at these flat positions, a few at a time."""
    each = max(1, _TERMS_AT_ONCE // rows.shape[-1])
    for start in range(0, len(positions), each):
        chosen = positions[start : start + each]
        matrix, i, j = np.unravel_index(chosen, (*rows.shape[:2], columns.shape[1]))
        yield chosen, Sums(rows[matrix, i], columns[matrix, j], dtype)
