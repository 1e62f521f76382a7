"""A classic strategy on separately allocated matrices, which it finds by their addresses."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from matmill.arrays.base import Library
from matmill.classic.addresses import table_launches
from matmill.options import Scalars
from matmill.planner import choose_for_list
from matmill.problem import round_up
from matmill.run.loops import run_each
from matmill.run.pairs import Kind, Pairs, indices_by
from matmill.runtime.program import CALL, Gpu, KernelDevice, Runner
from matmill.strategy import ClassicStrategy, Loop, Program


@dataclass(frozen=True)
class _Batch:
    """Products of one kind, by their places in the call."""

    kind: Kind
    members: Sequence[int]
    program: Program
    run: Runner


def listed_step(
    pairs: Pairs,
    kinds: list[Kind],
    members: Sequence[int],
    device: KernelDevice,
    lead: Library,
    scalars: Scalars,
) -> Callable[[], list[Any]]:
    """Plans and compiles now. What it returns runs them, and gives the results of `members`."""
    batches = []
    for kind, places in indices_by([kinds[index] for index in members]).items():
        alike = [members[place] for place in places]
        programs = _programs(pairs, kind, len(alike), device.gpu)
        if any(program.gemm for program in programs) and not device.start_cublas():
            programs = _programs(pairs, kind, len(alike), device.gpu.without_cublas)
        for program in programs:
            count, runner = program.problem.count, device.load(program.launches, program.gemm)
            batches.append(_Batch(kind, alike[:count], program, runner))
            alike = alike[count:]
    return functools.partial(_run, pairs, batches, members, device, lead, scalars)


def _programs(pairs: Pairs, kind: Kind, count: int, gpu: Gpu) -> tuple[Program, ...]:
    p, strategy = kind.problem, kind.request.strategy
    assert isinstance(strategy, ClassicStrategy)
    a, b, out = (
        replace(x, batch=(count,), batch_strides=(int(differs),))
        for x, differs in ((p.a, True), (p.b, len(pairs.b) > 1), (p.out, True))
    )
    return choose_for_list(replace(p, a=a, b=b, out=out), gpu, strategy)


def _run(
    pairs: Pairs,
    batches: list[_Batch],
    members: Sequence[int],
    device: KernelDevice,
    lead: Library,
    scalars: Scalars,
) -> list[Any]:
    gpu = batches[0].kind.gpu or 0
    stream = lead.current_stream(gpu)
    addresses = np.zeros((3, len(pairs.a)), np.int64)
    addresses[:2] = pairs.pointers(pairs.a), pairs.pointers(pairs.b)
    results = dict(enumerate(pairs.out))
    if pairs.out:
        addresses[2] = pairs.pointers(pairs.out)
    else:
        for batch in batches:
            allocate = lead.allocator(batch.kind.request.out, gpu)
            for index in batch.members:
                results[index] = allocate()
                addresses[2, index] = lead.pointer(results[index])

    def tables(batch: _Batch) -> Any:
        return addresses[:, batch.members][[1, 0, 2] if batch.program.problem.swapped else ...]

    def packed(batch: _Batch) -> bytes:
        return batch.kind.request.pack_scalars(scalars)

    if loops := [batch.program.loop for batch in batches if batch.program.loop]:
        # One loop for every kind, so that products of different sizes overlap too.
        streams = min(len(members), *(loop.streams for loop in loops))
        loop = Loop(streams, max(loop.scratch_bytes for loop in loops))
        scratch = lead.scratch_allocator(max(1, streams * loop.scratch_bytes), gpu)()
        products = (
            (batch.run, a, b, out, packed(batch))
            for batch in batches
            for a, b, out in tables(batch).T.tolist()
        )
        run_each(device, products, loop, lead.pointer(scratch), stream)
    else:
        for batch in batches:
            table, own = tables(batch), round_up(batch.program.scratch_bytes, 256)
            scratch = lead.scratch_allocator(own + table.nbytes, gpu)()
            start = lead.pointer(scratch)
            a, b, out = (start + own + side * table[0].nbytes for side in range(3))
            device.load(list(table_launches(table.ravel())))(CALL.pack(0, 0, 0, a, b""), stream)
            batch.run(CALL.pack(a, b, out, start, packed(batch)), stream)
    return [results[index] for index in members]
