"""Calls a product that is right on plain values in other modes, for the faults in its branches."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from matmill.checker.claims.attempts import Attempt, Attempter
from matmill.checker.products.coverage import never_written
from matmill.checker.products.model import C
from matmill.checker.products.modes import ZEROS, Mode
from matmill.checker.report import Finding
from matmill.checker.settings import Size

_SKIPS = (
    "It is right where no element is zero, so look at the code that tests for zeros. "
    "A skip must still move on to the next terms, reach every barrier, and write the result."
)


def told(findings: Iterable[Finding], size: Size, words: str = "") -> list[Finding]:
    """With the call that brought them out."""
    where = f"{size}, {words}" if words else size
    return [replace(x, message=f"{x.message} (at {where})") for x in findings]


def briefly(
    attempter: Attempter, size: Size, mode: Mode, seems_wrong: Callable[[Attempt], object]
) -> Attempt:
    """A few blocks show a mode's faults. But part of a split K looks like one too."""
    attempt = attempter(size, mode, is_brief=True)
    is_sampled = any(run.is_sampled for run in attempt.result.runs)
    if is_sampled and (seems_wrong(attempt) or not attempt.done.any()):
        return attempter(size, mode)
    return attempt


def errors_in(attempter: Attempter, size: Size, mode: Mode) -> list[Finding]:
    errors = _of_zeros if mode in ZEROS else Attempt.errors
    attempt = briefly(attempter, size, mode, lambda x: not x.is_refused and any(errors(x)))
    return [] if attempt.is_refused else told(errors(attempt), size, mode.value)


def errors_on_zeros(attempter: Attempter, size: Size) -> list[Finding]:
    """Those of the first pattern that has any: the others would tell the same fault again."""
    return next(filter(None, (errors_in(attempter, size, mode) for mode in ZEROS)), [])


def _of_zeros(attempt: Attempt) -> Iterator[Finding]:
    """No mistake is named and no grid blamed: sums of zeros fit many, and the grid was right."""
    result, errors = attempt.result, [x for x in attempt.faults if x.is_error]
    if not (errors or (attempt.is_whole and attempt.done.any())):  # A sample must write some.
        errors = [never_written(result.product, attempt.done, None, None, result.line_of(C))]
    if not errors and attempt.wrong.any():
        errors = [result.wrong_product(attempt.wrong)]
    return (replace(x, repair=_SKIPS) for x in errors)
