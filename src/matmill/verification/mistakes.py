"""Mistakes that touch every element a little: operands rounded first, or a term lost or repeated.

In a long sum each of these can be as small as rounding could be. But rounding would not follow
the mistake's own errors from one element to the next, so a sample is compared with those.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from matmill.dtypes import FLOAT32, HALVES, accumulator
from matmill.verification.product import Product
from matmill.verification.reference import Array, Part, finfo, ulp
from matmill.verification.survey import Survey

_SAMPLE_SIDE = 16
_SAMPLE_WORK = 1 << 24
_CHANCE = 1e-7  # That the errors of a right product fit some mistake.
_CLOSE_FIT = 10
_NOISE = 1e-6  # Errors that differ by less than this share are all alike.
_LONGEST_TAIL = 256
_ALIKE = 4  # Orders of summing differ in their errors by about this factor.


def _shortened(values: Array, bits: int, ties: str | None) -> Array:
    """float32 values with `bits` bits of fraction. `ties` is "even", "away", or None to cut."""
    if values.dtype.kind == "c":
        pairs = np.ascontiguousarray(values, np.complex64).view(np.float32)
        return _shortened(pairs, bits, ties).view(np.complex64)
    words, dropped = values.astype(np.float32).view(np.uint32), 23 - bits
    if ties:
        half = 1 << (dropped - 1)
        words += half if ties == "away" else half - 1 + ((words >> dropped) & 1)
    return np.where(np.isfinite(values), (words >> dropped << dropped).view(np.float32), values)


Rounding = Callable[[Array], Array]

# The ways in which hardware and libraries bring float32 to TF32.
_TF32_ROUNDINGS: list[Rounding] = [
    partial(_shortened, bits=10, ties=ties) for ties in ("away", "even", None)
]
_ROUNDINGS: dict[str, list[Rounding]] = {
    "TF32": _TF32_ROUNDINGS,
    "bfloat16": [partial(_shortened, bits=7, ties=ties) for ties in ("even", None)],
}


class Diagnosis(NamedTuple):
    precision: str | None = None  # What the errors resemble.
    mistake: str | None = None  # In words, if they follow one beyond doubt.


class _Suspect(NamedTuple):
    """A mistake, as the rows and the columns that it multiplies in place of the true ones."""

    words: str
    rows: Array
    columns: Array
    precision: str | None = None


@np.errstate(all="ignore")
def diagnose(survey: Survey) -> Diagnosis:
    """Of a product of floats."""
    product = survey.product
    own = Diagnosis(finfo(accumulator(product.dtype)).dtype.name)
    if product.k > _SAMPLE_WORK // 8:  # Too few elements could be sampled to tell anything.
        return Diagnosis() if survey.wrong.any() else own
    sample = _Sample(product, survey.c)
    is_right = not survey.wrong[np.ix_(*sample.part)].any()
    if is_right and sample.is_nearly_exact:
        return own
    suspects = itertools.chain(sample.roundings(), sample.miscounts())
    best = min(suspects, key=sample.misfit)
    if sample.follows(best):
        return Diagnosis(best.precision, best.words)
    return own if is_right else Diagnosis(sample.resemblance())


@np.errstate(all="ignore")
def likeliest_tf32(survey: Survey) -> list[tuple[Rounding, Rounding]]:
    """The roundings of A and of B that fit best. A sample may not tell them apart."""
    return _Sample(survey.product, survey.c).best_of(_TF32_ROUNDINGS)


class _Sample:
    """Some elements' errors, each as a share of its |A| @ |B|."""

    def __init__(self, product: Product, c: Array) -> None:
        self.part = Part.sample(product.sizes, product.k, most=_SAMPLE_SIDE, work=_SAMPLE_WORK)
        self._dtype, self._found = product.dtype, c[np.ix_(*self.part)]
        wide = np.result_type(accumulator(self._dtype), float)
        self._rows, self._columns = (
            np.nan_to_num(x.astype(self._dtype).astype(wide), posinf=0, neginf=0)
            for x in product.lines(self.part)
        )
        reference = product.reference(self.part)
        self._true = reference.true.astype(wide)
        errors = (self._found - reference.true).astype(complex)
        weights = (1 / reference.scale).astype(float)
        self._weights = np.where(np.isfinite(errors * weights), weights, 0)
        self._errors = self._weighted(errors if wide.kind == "c" else errors.real)
        # Drift is much the same share of each |A| @ |B|, or of each result. So is the mean of many
        # a mistake, which makes those parts of the errors no evidence.
        self._drifts: list[Array] = []
        for drift in (self._weights > 0, self._weighted(self._true)):
            rest = self._without_drift(drift)
            if _norm(rest) > _NOISE:
                self._drifts.append(rest / _norm(rest))
        self.is_nearly_exact = not (reference.excess(self._found) > 0).any()

    def roundings(self) -> Iterator[_Suspect]:
        x, y = self._rows, self._columns
        for name, roundings in _ROUNDINGS.items():
            for rounding in roundings:
                short_x, short_y = (rounding(lines).astype(lines.dtype) for lines in (x, y))
                yield _Suspect(f"the operands were rounded to {name}", short_x, short_y, name)
                yield _Suspect(f"A was rounded to {name}", short_x, y, name)
                yield _Suspect(f"B was rounded to {name}", x, short_y, name)

    def best_of(self, roundings: list[Rounding]) -> list[tuple[Rounding, Rounding]]:
        misfits = {
            (left, right): self.misfit(_Suspect("", left(self._rows), right(self._columns)))
            for left, right in itertools.product(roundings, repeat=2)
        }
        most = 1.5 * min(misfits.values()) + _NOISE * _norm(self._errors)
        return sorted((pair for pair in misfits if misfits[pair] <= most), key=misfits.__getitem__)

    def miscounts(self) -> Iterator[_Suspect]:
        """The likeliest single term to be left out or doubled, and the likeliest lost tail."""
        x, y, k = self._rows, self._columns, self._rows.shape[-1]

        def along(direction: Array, x: Array, y: Array) -> Array:
            return np.asarray((x * (direction @ y)).sum((0, 1)))

        def counted(where: slice, times: int) -> Array:
            rows = x.copy()
            rows[..., where] *= times
            return np.asarray(rows)

        errors = self._without_drift(self._errors)
        overlaps = along(errors.conj() * self._weights, x, y).real
        squares = along(self._weights**2, np.abs(x) ** 2, np.abs(y) ** 2)
        for drift in self._drifts:
            squares -= np.abs(along(drift.conj() * self._weights, x, y)) ** 2
        at = int(np.nan_to_num(2 * np.abs(overlaps) - squares, nan=-np.inf).argmax())
        times, verb = (2, "is added twice") if overlaps[at] > 0 else (0, "is left out")
        yield _Suspect(f"the term k = {at} {verb}", counted(slice(at, at + 1), times), y)
        if k > 2:
            last = np.s_[..., : -min(k, _LONGEST_TAIL + 1) : -1]
            tails = np.moveaxis((x[last][:, :, None] * y[last][:, None]).cumsum(-1), -1, 0)
            misfits = np.abs(self._without_drift(self._errors + self._weighted(tails))) ** 2
            lost = 2 + int(misfits.sum((1, 2, 3))[1:].argmin())
            yield _Suspect(f"the last {lost} terms are left out", counted(np.s_[-lost:], 0), y)

    def misfit(self, suspect: _Suspect) -> float:
        """The size of the errors that a mistake leaves unexplained."""
        return _norm(self._without_drift(self._left_by(suspect)))

    def follows(self, suspect: _Suspect) -> bool:
        """Whether the errors fit a mistake too well for chance."""
        errors = self._without_drift(self._errors)
        size, misfit = _norm(errors), self.misfit(suspect)
        is_plausible = _norm(self._left_by(suspect)) < 2 * _norm(self._errors)
        if not (is_plausible and misfit < size and size > _NOISE * _norm(self._errors)):
            return False
        # In ordered data, one term says much about the partial sums, and so about their drift.
        if not suspect.precision and misfit > size / _CLOSE_FIT:
            return False
        # Errors that repeat, or are dwarfed by others, are no further evidence.
        shares = np.abs(errors) / size
        distinct = np.unique(np.rint(16 * shares * shares.size**0.5)).size
        evidence = min(distinct, 2 / np.sum(shares**4)) - len(self._drifts)
        tried = 32 if suspect.precision else 3 * self._rows.shape[-1]
        chance = tried * (misfit / size) ** evidence
        return bool(chance < _CHANCE) and not self._could_be_rounding(suspect)

    def resemblance(self) -> str | None:
        """The lower precision whose errors are of this size."""
        observed = _norm(self._errors)
        for suspect in self.roundings():
            if _ALIKE * _norm(self._left_by(suspect)) < observed:
                return suspect.precision
        if self._dtype not in HALVES and finfo(self._dtype).bits < 64:
            return None
        single = np.dtype(np.complex64) if self._dtype.kind == "c" else FLOAT32
        short = self._dtype if self._dtype in HALVES else single
        # Sums in that type lie between one rounding and a plain loop over K.
        terms = self._rows[:, :, None] * self._columns[:, None]
        least, most = (
            _norm(self._weighted(result - self._true))
            for result in (self._true.astype(short), terms.astype(short).cumsum(-1, short)[..., -1])
        )
        return finfo(short).dtype.name if least / _ALIKE < observed < most * _ALIKE else None

    def _could_be_rounding(self, suspect: _Suspect) -> bool:
        """Whether a sum loses the same bits by itself, as it does a term that is tiny beside it."""
        matrix, i, j = np.unravel_index(
            np.argsort(-np.abs(self._errors), None)[:8], self._true.shape
        )
        terms = self._rows[matrix, i] * self._columns[matrix, j]
        changes = suspect.rows[matrix, i] * suspect.columns[matrix, j] - terms
        largest = np.abs(terms.cumsum(-1)).max(-1) + np.abs(terms).max(-1)
        grid = 4 * ulp(largest, accumulator(self._dtype))[:, None]
        counts, changes = terms / grid, changes / grid
        return bool(4 * abs(np.vdot(changes, np.rint(counts) - counts)) > _norm(changes) ** 2)

    def _left_by(self, suspect: _Suspect) -> Array:
        # By differences, or this would have rounding errors like those of the product itself.
        change = (suspect.rows - self._rows) @ suspect.columns.mT
        if suspect.columns is not self._columns:
            change += self._rows @ (suspect.columns - self._columns).mT
        return np.asarray(self._errors - self._weighted(change))

    def _weighted(self, values: Array) -> Array:
        return np.where(self._weights > 0, values * self._weights, 0)

    def _without_drift(self, errors: Array) -> Array:
        for drift in self._drifts:
            errors = errors - drift * (errors * drift.conj()).sum((-3, -2, -1), keepdims=True)
        return errors


def _norm(values: Array) -> float:
    return float(np.linalg.norm(values))
