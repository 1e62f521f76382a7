"""Any `f(a, b)` in Python. It runs in the caller's process, on the caller's own device."""

from __future__ import annotations

import importlib
import inspect
import sys
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np

from matmill.arrays import as_dtype
from matmill.checker.claims.attempts import Attempt
from matmill.checker.claims.probing import WHOLE_TILES
from matmill.checker.claims.sweep import Sweep
from matmill.checker.log import Log, finding
from matmill.checker.products.model import A, Array, B, Product, Values, best_fit, random_values
from matmill.checker.products.verdicts import Result
from matmill.checker.report import Finding, ObstacleError
from matmill.checker.settings import Size
from matmill.dtypes import FLOAT32, is_device_dtype
from matmill.runtime.emulator.translator.ptx import Line
from matmill.verification.host import to_host

LIBRARIES = "numpy", "torch-cuda", "cupy", "torch"


def definition_of(function: Any) -> Line | None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code and Line(code.co_filename, code.co_firstlineno)


def _sent(array: Array, library: str) -> Any:
    if library == "numpy":
        return array.copy()
    if library == "cupy":
        return importlib.import_module("cupy").asarray(array)
    from matmill.arrays.torch_arrays import TORCH

    return TORCH.from_numpy(array.copy()).to("cuda" if library == "torch-cuda" else "cpu")


class _Function:
    def __init__(self, function: Callable[[Any, Any], Any], dtype: Any, library: str) -> None:
        self.function, self.dtype, self.library = function, dtype, library
        self.line = definition_of(function)

    def _operands(self, size: Size, is_hard: bool, seed: int) -> list[Array]:
        shapes, dtypes = ((size.m, size.k), (size.k, size.n)), (self.dtype,) * 3
        return [
            random_values(x * y, dtypes, i, size.k, is_hard, seed).reshape(x, y)
            for i, (x, y) in enumerate(shapes)
        ]

    def attempt(self, size: Size, *, is_hard: bool = False, is_brief: bool = False) -> Attempt:
        """Twice on the same arrays, with new values in them for the second call."""
        earlier, operands = (self._operands(size, is_hard, seed) for seed in (1, 0))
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
            own = [
                Line(x.filename, x.lineno or 0)
                for x in frames
                if self.line and x.filename == self.line.file
            ]
            faults.append(
                finding(
                    "exception",
                    own[-1] if own else self.line,
                    f"it raises {type(error).__name__}: {error}",
                )
            )
            is_refused = isinstance(error, AssertionError)
        else:
            if (
                result.shape == got.shape
                and is_device_dtype(result.dtype)
                and result.dtype.kind != "c"
            ):
                got = result
                faults += self._side_effects(arrays, operands, first, kept, got, is_hard)
            else:
                message = (
                    f"it returns {result.dtype} {result.shape}, and the product has shape "
                    f"{got.shape}"
                )
                faults.append(finding("wrong-shape", self.line, message))
        written = np.full(got.size, not faults)
        a, b = (x.ravel() for x in operands)
        outcome = Values(a, b, np.zeros(got.size, got.dtype), got.ravel(), written)
        product = Product(size, ("a", "b", "the result"), (self.dtype, self.dtype, got.dtype))
        return Attempt(
            Result(product, outcome, line=self.line),
            best_fit([product], outcome)[1],
            faults,
            None,
            is_refused,
        )

    def _side_effects(
        self,
        arrays: list[Any],
        operands: list[Array],
        first: Any,
        kept: Array,
        got: Array,
        is_hard: bool,
    ) -> list[Finding]:
        problems = [
            ("changed-input", f"it changes its operand {'ab'[which]}", "Work on a copy.")
            for which in (A, B)
            if not np.array_equal(to_host(arrays[which]), operands[which])
        ]
        is_right = is_hard or np.array_equal(
            got, (operands[A].astype(float) @ operands[B].astype(float)).astype(got.dtype)
        )
        if not is_right and np.array_equal(got, kept) and len(np.unique(got)) > 1:
            repair = "Do not remember anything by an array's address, identity or shape."
            problems.append(
                (
                    "stale-result",
                    "it returns a stale result: that of the values which its operands held before",
                    repair,
                )
            )
        elif not np.array_equal(to_host(first), kept, equal_nan=got.dtype.kind == "f"):
            problems.append(
                (
                    "stale-result",
                    "a later call overwrites the result of an earlier one",
                    "Allocate the result in each call.",
                )
            )
        return [finding(kind, self.line, message, repair) for kind, message, repair in problems]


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
    bases = sizes[:1] or [
        *(x._replace(batch=1) for x in map(WHOLE_TILES.__getitem__, (32, 128))),
        Size(128, 128, 128),
    ]
    subjects = [_Function(function, dtype, x) for x in usable]
    # The first library whose arrays it takes is the one that it was written for.
    tries = [(x, size) for size in bases for x in subjects]
    scored = []
    for subject, size in tries:
        attempt = subject.attempt(size)
        scored.append(
            ((attempt.passes, all(x.kind != "exception" for x in attempt.faults)), subject, size)
        )
        if attempt.passes:
            break
    (_, has_run), subject, base = max(scored, key=lambda x: x[0])
    if not has_run and not library and len(subjects) > 1:
        error = subject.attempt(base).faults[0].message
        log.add(*subject.attempt(base).faults)
        raise ObstacleError(
            f"no library's arrays suit it (with NumPy's, {error}): pass library= and dtype="
        )
    log.checked(f"called as f(a, b) on {dtype} arrays of {subject.library}")
    Sweep(log, subject.attempt, lambda size: size._replace(batch=1)).run(base, sizes)
