"""Any `f(a, b)` in Python. It runs in the caller's process, on the caller's own device."""

from __future__ import annotations

import importlib
import inspect
import itertools
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from matmill.arrays import as_dtype
from matmill.checker.claims.attempts import Attempt
from matmill.checker.claims.probing import WHOLE_TILES
from matmill.checker.claims.sweep import Sweep
from matmill.checker.log import Log, finding
from matmill.checker.products.model import A, Array, B, Product, Values, best_fit, random_values
from matmill.checker.products.modes import Mode, put_zeros
from matmill.checker.products.verdicts import Result
from matmill.checker.report import Finding, ObstacleError
from matmill.checker.settings import Size
from matmill.dtypes import FLOAT32, DType, is_device_dtype, is_integer
from matmill.runtime.emulator.translator.ptx import Line
from matmill.verification.host import to_host

LIBRARIES = "numpy", "torch-cuda", "cupy", "torch"


def _sent(array: Array, library: str) -> Any:
    if library == "numpy":
        return array.copy()
    if library == "cupy":
        return importlib.import_module("cupy").asarray(array)
    from matmill.arrays.torch_arrays import TORCH

    return TORCH.from_numpy(array.copy()).to("cuda" if library == "torch-cuda" else "cpu")


def _can_hold(result: DType, operand: DType) -> bool:
    """The width is the function's own choice, but not the loss of fractions."""
    is_real = is_device_dtype(result) and result.kind not in "cb"
    return is_real and (is_integer(operand) or not is_integer(result))


class _Function:
    def __init__(self, function: Callable[[Any, Any], Any], dtype: Any, library: str) -> None:
        self.function, self.dtype, self.library = function, dtype, library
        code = getattr(inspect.unwrap(function), "__code__", None)
        self.line: Line | None = code and Line(code.co_filename, code.co_firstlineno)

    def _operands(self, product: Product, mode: Mode, seed: int) -> list[Array]:
        a, b = (
            random_values(
                product.span(x), product.dtypes, x, product.size.k, mode is Mode.HARD, seed
            )
            for x in (A, B)
        )
        put_zeros(product, a, b, mode, seed)
        return [a.reshape(product.shape(A)), b.reshape(product.shape(B))]

    def attempt(self, size: Size, mode: Mode = Mode.PLAIN, is_brief: bool = False) -> Attempt:
        """Twice on the same arrays, with new values in them for the second call."""
        product = Product(size, ("a", "b", "the result"), (self.dtype,) * 3)
        earlier, operands = (self._operands(product, mode, seed) for seed in (1, 0))
        arrays, faults = [_sent(x, self.library) for x in earlier], list[Finding]()
        got, is_refused = np.zeros((size.m, size.n), self.dtype), False
        try:
            first = self.function(*arrays)
            kept = np.array(to_host(first))
            for array, values in zip(arrays, operands, strict=True):
                array[...] = _sent(values, self.library)
            result = np.array(to_host(self.function(*arrays)))
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            own = [x for x in frames if self.line and x.filename == self.line.file]
            line = Line(own[-1].filename, own[-1].lineno or 0) if own else self.line
            faults.append(finding("exception", line, f"it raises {type(error).__name__}: {error}"))
            is_refused = isinstance(error, AssertionError)
        else:
            if result.shape == got.shape and _can_hold(result.dtype, self.dtype):
                got = result
                faults += self._changed_inputs(arrays, operands)
                faults += self._staleness(operands, first, kept, got, mode is Mode.HARD)
            else:
                returned, wanted = f"{result.dtype} {result.shape}", f"{self.dtype} {got.shape}"
                message = f"it returns {returned}, and the product is {wanted}"
                faults.append(finding("wrong-shape", self.line, message))
        written = np.full(got.size, not faults)
        a, b = (x.ravel() for x in operands)
        outcome = Values(a, b, np.zeros(got.size, got.dtype), got.ravel(), written)
        product = replace(product, dtypes=(self.dtype, self.dtype, got.dtype))
        _, share = best_fit([product], outcome)
        return Attempt(Result(product, outcome, line=self.line), share, faults, None, is_refused)

    def _changed_inputs(self, arrays: list[Any], operands: list[Array]) -> Iterator[Finding]:
        for name, array, values in zip("ab", arrays, operands, strict=True):
            if not np.array_equal(to_host(array), values):
                message = f"it changes its operand {name}"
                yield finding("changed-input", self.line, message, "Work on a copy.")

    def _staleness(
        self, operands: list[Array], first: Any, kept: Array, got: Array, is_hard: bool
    ) -> Iterator[Finding]:
        """`first` is the first call's result, `kept` a copy of it, and `got` the second's."""
        a, b = (x.astype(float) for x in operands)
        is_right = is_hard or np.array_equal(got, (a @ b).astype(got.dtype))
        if not is_right and np.array_equal(got, kept) and len(np.unique(got)) > 1:
            message = "it returns a stale result: that of the values which its operands held before"
            repair = "Do not remember anything by an array's address, identity or shape."
            yield finding("stale-result", self.line, message, repair)
        elif not np.array_equal(to_host(first), kept, equal_nan=got.dtype.kind == "f"):
            message = "a later call overwrites the result of an earlier one"
            yield finding("stale-result", self.line, message, "Allocate the result in each call.")


def check_function(
    function: Callable[[Any, Any], Any],
    sizes: tuple[Size, ...],
    dtype: Any,
    library: str | None,
    log: Log,
) -> None:
    if library not in (None, *LIBRARIES):
        raise ValueError(f"unknown library {library!r}: use one of {', '.join(LIBRARIES)}")
    dtype = FLOAT32 if dtype is None else as_dtype(dtype)
    if not is_device_dtype(dtype) or dtype.kind in "cb":
        raise TypeError(f"check takes integers and real floats, and not {dtype}")
    if any(x.batch > 1 for x in sizes):
        raise ValueError("a Python function is called on single matrices: give sizes as MxKxN")
    usable = [library] if library else [x for x in LIBRARIES if x.partition("-")[0] in sys.modules]
    if not library and "torch-cuda" in usable and not sys.modules["torch"].cuda.is_available():
        usable.remove("torch-cuda")
    usual = *(WHOLE_TILES[x]._replace(batch=1) for x in (32, 128)), Size(128, 128, 128)
    subjects, tries = [_Function(function, dtype, x) for x in usable], []
    # The first library whose arrays it takes is the one that it was written for.
    for size, subject in itertools.product(sizes[:1] or usual, subjects):
        attempt = subject.attempt(size)
        has_run = all(x.kind != "exception" for x in attempt.faults)
        tries.append(((attempt.passes, has_run), subject, size, attempt))
        if attempt.passes:
            break
    (_, has_run), subject, base, attempt = max(tries, key=lambda x: x[0])
    if not has_run and len(subjects) > 1:
        log.add(*attempt.faults)
        why = f"with NumPy's, {attempt.faults[0].message}"
        raise ObstacleError(f"no library's arrays suit it ({why}): pass library= and dtype=")
    log.checked(f"called as f(a, b) on {dtype} arrays of {subject.library}")
    Sweep(log, subject.attempt, lambda size: size._replace(batch=1)).run(base, sizes)
