"""Products of one kind, by `matmul`'s own job. Small host matrices are stacked into batches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from matmill.arrays.base import Library
from matmill.options import Options, Scalars
from matmill.run import find_job, multiply, plan
from matmill.run.each.pairs import Kind, Pairs, Step
from matmill.run.overflow import CheckedJob

_FEWEST_STACKED = 8
_LARGEST_STACKED_BYTES = 16 << 10  # Copying a larger host matrix costs more than a call does.
_STACK_BYTES = 16 << 20


def step(
    pairs: Pairs,
    kind: Kind,
    members: Sequence[int],
    lead: Library,
    scalars: Scalars,
    options: Options,
) -> Step:
    sizes = kind.request.a.nbytes, kind.request.b.nbytes
    if kind.is_listed_with(scalars):  # They must be copied to the GPU anyway.
        plan(*_stacked(pairs, kind, members), scalars, None, options)
        return lambda: _multiply_stacked(pairs, kind, members, scalars, options)
    is_many_and_small = len(members) >= _FEWEST_STACKED and max(sizes) <= _LARGEST_STACKED_BYTES
    if kind.member and is_many_and_small and not pairs.out:
        most = _STACK_BYTES // (sum(sizes) + 1)
        stacks = [members[start : start + most] for start in range(0, len(members), most)]
        return lambda: [
            x for stack in stacks for x in _multiply_stacked(pairs, kind, stack, scalars, options)
        ]
    job = find_job(*pairs[members[0]], scalars, options, lead)
    # Only its own addresses say whether a product is a Gram product.
    jobs = {
        index: find_job(*pairs[index], scalars, options, lead) if job.may_be_gram else job
        for index in members
    }
    for index, job in jobs.items():
        if isinstance(job, CheckedJob):
            try:
                job.check(*pairs[index], scalars)
            except OverflowError as error:
                raise OverflowError(f"at index {index}: {error}") from None
            jobs[index] = job.unchecked
    return lambda: [job.run(*pairs[index], scalars) for index, job in jobs.items()]


def _multiply_stacked(
    pairs: Pairs, kind: Kind, members: Sequence[int], scalars: Scalars, options: Options
) -> list[Any]:
    product = multiply(*_stacked(pairs, kind, members), scalars, None, options)
    product = product.reshape(len(members), *kind.request.out.shape)
    if not pairs.out:
        return [product[i, ...].copy() for i in range(len(members))]
    for index, result in zip(members, product, strict=True):
        pairs.out[index][...] = result
    return [pairs.out[index] for index in members]


def _stacked(pairs: Pairs, kind: Kind, members: Sequence[int]) -> tuple[Any, Any, Any]:
    def stack(arrays: list[Any], rows: int, cols: int) -> Any:
        chosen = arrays if len(arrays) == 1 else [arrays[i] for i in members]
        return np.array(chosen).reshape(len(chosen), rows, cols)

    p = kind.problem
    out = stack(pairs.out, p.m, p.n) if pairs.out else None
    return stack(pairs.a, p.m, p.k), stack(pairs.b, p.k, p.n), out
