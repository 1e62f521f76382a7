"""`overflow="raise"`: an error exactly when a true result does not fit its type.

Usually the operands' types, or a scan of their ranges, prove that all do. Otherwise the product
is taken modulo 2**64. That is the true value if it also agrees with the product modulo enough
other numbers to cover the largest value possible, by the Chinese remainder theorem.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from matmill.dtypes import DType, narrowest_holding
from matmill.options import LEAST_BUDGET, Scalars
from matmill.panels import OUT
from matmill.problem import ArraySpec, Shape
from matmill.run import progress
from matmill.run.host_panels import HostPanels
from matmill.run.inspectors import Inspector, Range
from matmill.run.job import Job, Make, Request

_BYTES_PER_ELEMENT = 40  # The wrapped value, a residue, the old value, and their comparison.
_MOST_BYTES = 4 << 30


class CheckedJob(Job):
    """`make` builds other jobs for the same operands, and a result of the lead library's.

    Host arrays are judged `in_panels`, since the result may be too large to hold again in 64 bits.
    Each panel has all of K, so no partial sum raises an alarm.
    """

    def __init__(
        self, unchecked: Job, make: Make, inspector: Inspector, *, in_panels: bool = False
    ) -> None:
        self.request = request = unchecked.request
        self.unchecked, self._make, self._inspector = unchecked, make, inspector
        self._judge = self._check_panels if in_panels else self._check_elements
        self._fits = _range_of(request.dtype)
        self._specs = (request.a, request.b, request.out)[: 2 + request.has_beta]
        self._type_ranges = [_range_of(spec.dtype) for spec in self._specs]
        self._wide_job = functools.cache(self._make_wide_job)

    @property
    def current(self) -> Job:
        return self.unchecked.current

    def run(self, a: Any, b: Any, out: Any, scalars: Scalars) -> Any:
        if out is None:  # Nothing can be spoiled, so the product need not wait for the verdict.
            return self.check(a, b, None, scalars, lambda: self.unchecked.run(a, b, None, scalars))
        self.check(a, b, out, scalars)
        return self.unchecked.run(a, b, out, scalars)

    def check(
        self,
        a: Any,
        b: Any,
        out: Any,
        scalars: Scalars,
        meanwhile: Callable[[], Any] = lambda: None,
    ) -> Any:
        """Raises OverflowError, or returns what `meanwhile` does. It writes to no array."""
        self._inspector.check_may_wait()
        if not self.request.out.nbytes or self._is_safe(self._bounds(self._type_ranges, scalars)):
            return meanwhile()
        filled = [i for i, spec in enumerate(self._specs) if spec.nbytes]
        arrays, specs = [(a, b, out)[i] for i in filled], [self._specs[i] for i in filled]
        scanned = self._inspector.scan(arrays, specs)
        result = meanwhile()
        ranges = dict(zip(filled, scanned(), strict=True))
        bounds = self._bounds([ranges.get(i, (0, 0)) for i in range(len(self._specs))], scalars)
        if not self._is_safe(bounds):
            self._judge(a, b, out, scalars, bounds)
        return result

    def _bounds(self, ranges: list[Range], scalars: Scalars) -> Range:
        alpha, beta = map(int, scalars or (1, 0))
        k = self.request.a.shape[-1]
        products = [alpha * k * x * y for x in ranges[0] for y in ranges[1]]
        kept = [beta * x for x in ranges[2]] if self.request.has_beta else [0]
        return min(products) + min(kept), max(products) + max(kept)

    def _is_safe(self, bounds: Range) -> bool:
        return self._fits[0] <= bounds[0] and bounds[1] <= self._fits[1]

    def _check_panels(self, a: Any, b: Any, out: Any, scalars: Scalars, bounds: Range) -> None:
        limit = self.request.memory_limit
        half = limit and max(limit // 2, LEAST_BUDGET)  # The other is for the products.
        cut = HostPanels.whole(replace(self.request, memory_limit=half, strategy=None)).within(
            half or _MOST_BYTES, lambda x: x.panels.elements(OUT) * _BYTES_PER_ELEMENT, None
        )
        if cut.panels.count == 1 and limit is None:
            return self._check_elements(a, b, out, scalars, bounds)

        @functools.cache
        def job(sizes: Shape) -> CheckedJob:
            return CheckedJob(self._make(cut.panel_request(sizes)), self._make, self._inspector)

        arrays = cut.views(*(a, b, out)[: 2 + self.request.has_beta])
        with progress.stage("Checking for overflow", cut.panels.count) as advance:
            for starts, sizes in cut.panels:
                x, y, *old = (z[cut.panels.index(side, starts)] for side, z in enumerate(arrays))
                try:
                    job(sizes).check(x, y, old[0] if old else None, scalars)
                except OverflowError as error:
                    position, value = vars(error)["position"], vars(error)["value"]
                    raise overflow_in_panel(self.request, starts, position, value) from None
                advance()
        return None

    def _check_elements(self, a: Any, b: Any, out: Any, scalars: Scalars, bounds: Range) -> None:
        product = functools.partial(self._wide, a=a, b=b, out=out, scalars=scalars)
        moduli = _moduli_to_cover(bounds, _range_of(self._wide_dtype))
        wrapped = product(0)
        for modulus in moduli or [0]:
            index = self._inspector.first_misfit(
                wrapped, self._fits, modulus and product(modulus), modulus
            )
            if index is not None:
                break
        else:
            return
        value, period = self._inspector.element(wrapped, index), 2**64
        for modulus in moduli:
            residue = self._inspector.element(product(modulus), index)
            value += period * ((residue - value) * pow(period, -1, modulus) % modulus)
            period *= modulus
        value = bounds[0] + (value - bounds[0]) % period
        position = tuple(map(int, np.unravel_index(index, self.request.out.shape)))
        raise overflow_error(position, value, self.request.dtype)

    @property
    def _wide_dtype(self) -> DType:
        return np.dtype(np.uint64 if self.request.dtype == np.uint64 else np.int64)

    def _wide(self, modulus: int, a: Any, b: Any, out: Any, scalars: Scalars) -> Any:
        """The result in 64 bits: modulo `modulus`, or wrapped where that is 0."""
        old = (
            self._inspector.widened(out, self.request.out, self._wide_dtype)
            if self.request.has_beta
            else None
        )
        return self._wide_job(modulus).run(a, b, old, scalars)

    def _make_wide_job(self, modulus: int) -> Job:
        out = ArraySpec.dense(self.request.out.shape, self._wide_dtype)
        return self._make(
            replace(self.request, out=out, dtype=out.dtype, modulus=modulus, strategy=None)
        )


def overflow_error(position: tuple[int, ...] | None, value: int, dtype: DType) -> OverflowError:
    """It carries its `position`, `value` and `dtype`, for a caller that multiplies in parts."""
    wider = narrowest_holding(value)
    remedy = (
        f"{wider} would hold it: pass dtype='{wider}', and an out of that type or none"
        if wider
        else "no integer type holds it: use a modulus, or a float type"
    )
    unplaced = "an element" if position is None else "the result"
    where = f"element {list(position)}" if position else unplaced
    error = OverflowError(f"{where} is {value}, which does not fit {dtype}; {remedy}")
    vars(error).update(position=position, value=value, dtype=dtype)
    return error


def overflow_in_panel(
    request: Request, starts: Shape, position: Shape, value: int
) -> OverflowError:
    """In the whole result's coordinates. A panel has rows and columns even where that has not."""
    *batch, row, col = (start + offset for start, offset in zip(starts, position, strict=False))
    has_rows, has_cols = (len(x.shape) > 1 for x in (request.a, request.b))
    return overflow_error((*batch, *[row] * has_rows, *[col] * has_cols), value, request.dtype)


def _range_of(dtype: DType) -> Range:
    return (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def _moduli_to_cover(bounds: Range, wrapped: Range) -> list[int]:
    """Odd and coprime. With 2**64, they tell apart all numbers in either range."""
    span = max(bounds[1], wrapped[1]) - min(bounds[0], wrapped[0])
    moduli: list[int] = []
    candidate = 2**62 - 1
    while math.prod(moduli) << 64 <= span:
        if math.gcd(candidate, math.prod(moduli)) == 1:
            moduli.append(candidate)
        candidate -= 2
    return moduli
