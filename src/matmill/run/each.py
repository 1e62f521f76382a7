"""Many separate products in one call: all are checked before any is written."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from matmill.arrays import LIBRARIES
from matmill.arrays.base import Library
from matmill.arrays.numpy_arrays import NUMPY
from matmill.kernels.grouped import grouped_launches
from matmill.options import Options, Scalars
from matmill.run import find_job, multiply, plan
from matmill.run.jobs import devices_differ, kernel_device
from matmill.run.operands import Operands
from matmill.run.overflow import CheckedJob
from matmill.run.overlaps import with_inputs_safe
from matmill.run.pairs import Kind, Pairs, indices_by
from matmill.runtime.program import CALL, KernelDevice

_FEWEST_STACKED = 8
_LARGEST_STACKED_BYTES = 16 << 10  # Copying a larger host matrix costs more than a call does.
_STACK_BYTES = 16 << 20


def multiply_each(pairs: Pairs, scalars: Scalars, stream: Any, options: Options) -> list[Any]:
    """The results, in order. `pairs` is as the caller gave it, and not empty."""
    if stream is None and (kinds := pairs.kinds_if_plain(options)):
        lead = LIBRARIES[type(pairs.a[0])]
        if len(gpus := {kind.gpu for kind in kinds}) > 1:
            raise devices_differ(gpus)
        results = _run(pairs, kinds, lead, gpus.pop(), scalars, options)
        for out in pairs.out:
            lead.written(out, out)
        return (
            [x if x.ndim else x[()] for x in results]
            if lead is NUMPY and not pairs.out
            else results
        )

    operands = Operands([*pairs.a, *pairs.b], pairs.out)
    operands.check_exact(options)
    if not pairs.out and operands.gpu is not None and operands.maker is None:
        jobs = (plan(*pairs[i], scalars, stream, options) for i in range(len(pairs.a)))
        made = [operands.new_foreign(job.request.out) for job in jobs]
        return multiply_each(Pairs(pairs.a, pairs.b, made), scalars, stream, options)
    with operands.opened(stream) as arrays:
        b_start, out_start = len(pairs.a), len(pairs.a) + len(pairs.b)
        plain = Pairs(arrays[:b_start], arrays[b_start:out_start], arrays[out_start:])
        kinds = plain.kinds(options)
        results = _run(plain, kinds, operands.lead, operands.gpu, scalars, options)
    if pairs.out or operands.lead is not NUMPY:
        return pairs.out or results
    return [operands.from_numpy(result, *pairs[i][:2]) for i, result in enumerate(results)]


def _run(
    pairs: Pairs,
    kinds: list[Kind],
    lead: Library,
    gpu: int | None,
    scalars: Scalars,
    options: Options,
) -> list[Any]:
    device = kernel_device(gpu, options)
    if scalars is not None:
        for kind in set(kinds):
            kind.request.check_scalars(scalars)
    if pairs.out and (safe := with_inputs_safe(pairs, kinds, lead, gpu)):
        return _run(safe, safe.kinds(options), lead, gpu, scalars, options)

    def step(members: Sequence[int]) -> Callable[[], list[Any]]:
        kind = kinds[members[0]]
        if device and kind.launch:
            return lambda: _multiply_grouped(pairs, kinds, members, device, lead, scalars)
        is_listed = kind.is_listed and not kind.request.scales_by_zero(scalars)
        if device and is_listed:
            from matmill.run.listed import listed_step

            return listed_step(pairs, kinds, members, device, lead, scalars)
        if is_listed:  # They must be copied to the GPU anyway.
            plan(*_stacked(pairs, kind, members), scalars, None, options)
            return lambda: _multiply_stacked(pairs, kind, members, scalars, options)
        small = max(kind.request.a.nbytes, kind.request.b.nbytes) <= _LARGEST_STACKED_BYTES
        if kind.launch and small and len(members) >= _FEWEST_STACKED and not pairs.out:
            most = _STACK_BYTES // (kind.request.a.nbytes + kind.request.b.nbytes + 1)
            stacks = [members[start : start + most] for start in range(0, len(members), most)]
            return lambda: [
                result
                for stack in stacks
                for result in _multiply_stacked(pairs, kind, stack, scalars, options)
            ]
        job = find_job(*pairs[members[0]], scalars, options, lead)
        if isinstance(job, CheckedJob):
            for index in members:
                _check_overflow(job, index, pairs, scalars)
            job = job.unchecked
        return lambda: [job.run(*pairs[index], scalars) for index in members]

    shares = indices_by([x.launch or x.is_listed or x for x in kinds] if device else kinds)
    # All are planned first, so that a refusal comes before anything is written.
    steps = [(members, step(members)) for members in shares.values()]
    if len(steps) == 1:
        return steps[0][1]()
    results = [None] * len(kinds)
    for members, run in steps:
        for index, result in zip(members, run(), strict=True):
            results[index] = result
    return results


def _check_overflow(job: CheckedJob, index: int, pairs: Pairs, scalars: Scalars) -> None:
    try:
        job.check(*pairs[index], scalars)
    except OverflowError as error:
        raise OverflowError(f"at index {index}: {error}") from None


def _multiply_stacked(
    pairs: Pairs, kind: Kind, members: Sequence[int], scalars: Scalars, options: Options
) -> list[Any]:
    """Host matrices of one kind, as one batch."""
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


def _multiply_grouped(
    pairs: Pairs,
    kinds: list[Kind],
    members: Sequence[int],
    device: KernelDevice,
    lead: Library,
    scalars: Scalars,
) -> list[Any]:
    """Small matrices of the same types, by the grouped kernel."""
    kinds = [kinds[index] for index in members]
    first, gpu = kinds[0], kinds[0].gpu or 0
    chosen = slice(None) if len(members) == len(pairs.a) else members
    if pairs.out:
        results, at_out = [pairs.out[index] for index in members], pairs.pointers(pairs.out)[chosen]
    else:
        allocators = {kind: lead.allocator(kind.request.out, gpu) for kind in set(kinds)}
        results = [allocators[kind]() for kind in kinds]
        at_out = np.fromiter(map(lead.pointer, results), np.int64, len(results))
    pointers = np.stack(
        [pairs.pointers(pairs.a)[chosen], pairs.pointers(pairs.b)[chosen], at_out], 1
    )
    fields = b"".join([kind.fields for kind in kinds])
    run = device.load(list(grouped_launches(first.problem, device.gpu, pointers, fields)))
    packed = first.request.pack_scalars(scalars)
    run(CALL.pack(0, 0, 0, 0, packed), lead.current_stream(gpu))
    return results
