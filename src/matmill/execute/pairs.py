"""The products of one `matmul_each` call, sorted into kinds that are each checked once."""

from __future__ import annotations

import numbers
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import cycle, repeat
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from matmill.arrays import LIBRARIES
from matmill.arrays.base import Library
from matmill.dtypes import is_device_dtype
from matmill.execute.job import Request
from matmill.execute.jobs import Options, check_hashable, make_request
from matmill.execute.operands import check_writable, devices_differ
from matmill.problem import ArraySpec, Problem
from matmill.strategies.base import ClassicStrategy
from matmill.strategies.cuda.grouped import entry_fields

Key = TypeVar("Key", bound=Hashable)

_MOST_KINDS = 1 << 14


@dataclass(frozen=True, eq=False)
class Kind:
    """Products of the same shapes, strides and types, on one device."""

    request: Request
    problem: Problem
    gpu: int | None
    fields: bytes  # For the grouped kernel; empty where that does not suit them.
    launch: str  # Kinds with the same can share a launch; empty with `fields`.
    out: ArraySpec
    is_listed: bool  # A classic strategy takes them together, by their addresses.


_KNOWN: dict[Hashable, dict[Hashable, Kind]] = {}


def _ask_each(arrays: Sequence[Any], question: str) -> list[Any]:
    """One of `Library`'s methods, on every array."""
    types = set(map(type, arrays))
    if len(types) == 1:
        return list(map(getattr(LIBRARIES[types.pop()], question), arrays))
    return [getattr(LIBRARIES[type(array)], question)(array) for array in arrays]


@dataclass
class Pairs:
    """`b` has one array for each of `a`, or one for all. `out` is empty if it was not given."""

    a: list[Any]
    b: list[Any]
    out: list[Any]

    @classmethod
    def of(cls, a_list: Iterable[Any], b: Any, out: Sequence[Any] | None) -> Pairs:
        if out is not None and not isinstance(out, (list, tuple)):
            raise TypeError(
                f"out must be a list with an array for each product, not a {type(out).__name__}"
            )
        a, pairwise = list(a_list), isinstance(b, (list, tuple)) and not _is_written_out(b)
        for name, others in (("b", b if pairwise else None), ("out", out)):
            if others is not None and len(others) != len(a):
                raise ValueError(f"there are {len(a)} first operands, and {len(others)} in {name}")
        return cls(a, list(b) if pairwise else [b], list(out or ()))

    def __getitem__(self, index: int) -> tuple[Any, Any, Any]:
        return self.a[index], self.b[index % len(self.b)], self.out[index] if self.out else None

    def pointers(self, arrays: list[Any]) -> NDArray[np.int64]:
        return np.broadcast_to(np.array(_ask_each(arrays, "pointer"), np.int64), len(self.a))

    def kinds_if_plain(self, library: Library, options: Options) -> list[Kind] | None:
        """For arrays that are all one library's."""
        a, b, out = map(library.signatures, (self.a, self.b, self.out))
        return None if a is None or b is None or out is None else self._kinds(a, b, out, options)

    def kinds(self, options: Options) -> list[Kind]:
        """Of each product. The arrays are plain."""
        a, b, out = (_ask_each(arrays, "signature") for arrays in (self.a, self.b, self.out))
        return self._kinds(a, b, out, options)

    def _kinds(
        self,
        a: Iterable[Hashable],
        b: Iterable[Hashable],
        out: Iterable[Hashable],
        options: Options,
    ) -> list[Kind]:
        if sum(map(len, list(_KNOWN.values()))) > _MOST_KINDS:
            _KNOWN.clear()
        check_hashable(options)
        known = _KNOWN.setdefault(options, {})
        keys = zip(
            a, cycle(b) if len(self.b) == 1 else b, out if self.out else repeat(None), strict=False
        )
        return [
            known.get(key) or known.setdefault(key, self._check(index, options))
            for index, key in enumerate(keys)
        ]

    def _check(self, index: int, options: Options) -> Kind:
        a, b, out = self[index]
        try:
            gpus = set(_ask_each([x for x in (a, b, out) if x is not None], "gpu")) - {None}
            if len(gpus) > 1:
                raise devices_differ(gpus)
            request = make_request(a, b, out, options)
            if out is not None:
                check_writable(out, out)
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"at index {index}: {error}") from None
        specs, problem = (request.a, request.b, request.out), request.problem()
        dtypes = request.dtypes
        plain = all(map(is_device_dtype, dtypes)) and all(x.is_aligned for x in specs)
        fields = (
            entry_fields(problem)
            if plain and request.strategy is None and not request.is_checked
            else b""
        )
        launch = " ".join(dtype.name for dtype in dtypes) if fields else ""
        is_single = plain and problem.count == 1 and problem.multiplications > 0
        is_classic = isinstance(request.strategy, ClassicStrategy)
        is_listed = is_single and is_classic and not request.is_checked
        gpu = next(iter(gpus), None)
        return Kind(request, problem, gpu, fields, launch, request.out, is_listed)


def indices_by(keys: Sequence[Key]) -> dict[Key, Sequence[int]]:
    if len(set(keys)) == 1:
        return {keys[0]: range(len(keys))}
    indices: dict[Key, list[int]] = {}
    for index, key in enumerate(keys):
        indices.setdefault(key, []).append(index)
    return dict(indices)


def _is_written_out(items: Sequence[Any]) -> bool:
    """Whether a list is one vector or matrix of numbers, rather than a list of operands."""
    first = items[0] if items else None
    if isinstance(first, (list, tuple)) and first:
        first = first[0]
    return isinstance(first, (numbers.Number, np.generic))
