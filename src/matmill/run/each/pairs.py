"""The products of one `matmul_each` call, sorted into kinds that are each checked once."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, cycle, repeat
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from matmill.arrays import LIBRARIES
from matmill.arrays.base import Signature
from matmill.arrays.numpy_arrays import NUMPY
from matmill.dtypes import is_device_dtype
from matmill.kernels.listed import Member, member_of
from matmill.options import Options, Scalars
from matmill.planner import choose_for_gpu
from matmill.problem import Problem
from matmill.run.job import Request, may_be_gram
from matmill.run.jobs import kernel_device, request_for
from matmill.squares import parts_for_squares
from matmill.strategy import ClassicStrategy

Key = TypeVar("Key", bound=Hashable)
#: Runs products that are planned, and gives their results.
Step: TypeAlias = Callable[[], list[Any]]


@dataclass(frozen=True, eq=False)
class Kind:
    """Products of the same shapes, strides and types, on one device."""

    request: Request
    problem: Problem
    gpu: int | None
    member: Member | None  # Where it can share a launch with other kinds.
    is_listed: bool  # A classic strategy takes them together, by their addresses.
    #: For operands at one address, if the shared launch would let their squares drift.
    as_gram: Kind | None = None

    def is_listed_with(self, scalars: Scalars) -> bool:
        """A single product's job sees to a scalar of zero."""
        return self.is_listed and not self.request.scales_by_zero(scalars)


@functools.lru_cache(1 << 14)
def _kind(a: Signature, b: Signature, out: Signature | None, options: Options) -> Kind:
    request = request_for(a, b, out, options)
    specs, problem, dtypes = (request.a, request.b, request.out), request.problem(), request.dtypes
    plain = all(map(is_device_dtype, dtypes)) and all(x.is_aligned for x in specs)
    plain = plain and not request.is_checked
    member, device = None, kernel_device(a[1], options)
    if plain and request.strategy is None:
        gpu = device.gpu if device else None
        member = member_of(problem, gpu, lambda x: choose_for_gpu(problem, x, None).seconds)
    is_single = plain and problem.count == 1 and problem.multiplications > 0
    is_single = is_single and not any(problem.structure.conjugates)
    is_listed = is_single and isinstance(request.strategy, ClassicStrategy)
    may_drift = member and member.is_one_chain and parts_for_squares(problem.dtype, problem.k) > 1
    may_drift = may_drift and may_be_gram(request)
    alone = Kind(request, problem, a[1], None, is_listed) if may_drift else None
    return Kind(request, problem, a[1], member, is_listed, alone)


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

    def with_grams_alone(self, kinds: list[Kind]) -> list[Kind]:
        are_grams = self.pointers(self.a) == self.pointers(self.b)
        return [(x.as_gram or x) if gram else x for x, gram in zip(kinds, are_grams, strict=True)]

    def kinds_if_plain(self, options: Options) -> list[Kind] | None:
        """None unless the arrays are all plain, and one library's."""
        libraries = set(map(LIBRARIES.get, {*map(type, chain(self.a, self.b, self.out))}))
        if len(libraries) > 1 or not (library := libraries.pop()):
            return None
        a, b, out = map(library.signatures_if_plain, (self.a, self.b, self.out))
        if not (all(a) and all(b) and all(x and not library.is_conjugated(x) for x in out)):
            return None
        if library is not NUMPY and library.gpu(self.a[0]) is None:
            return None  # Other libraries' host arrays are stacked and copied as NumPy's.
        return _kinds(a, b, out, options)

    def kinds(self, options: Options) -> list[Kind]:
        """Of each product. The arrays are plain."""
        a, b, out = (_ask_each(arrays, "signature") for arrays in (self.a, self.b, self.out))
        return _kinds(a, b, out, options)


def _kinds(a: list[Any], b: list[Any], out: list[Any], options: Options) -> list[Kind]:
    kinds: list[Kind] = []
    try:
        if all(x.count(x[0]) == len(x) for x in (a, b, out) if x):  # One look-up serves them all.
            return [_kind(a[0], b[0], out[0] if out else None, options)] * len(a)
        kinds.extend(map(_kind, a, cycle(b), out or repeat(None), repeat(options)))
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"at index {len(kinds)}: {error}") from None
    return kinds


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
