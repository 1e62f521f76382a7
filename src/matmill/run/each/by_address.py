"""Separately allocated matrices in shared launches, which find them by their addresses.

They go as `kernels/listed.py` says, unless a classic strategy was asked for.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from matmill.arrays.base import Library
from matmill.kernels.listed import listed_launches
from matmill.options import Scalars
from matmill.planner import choose_for_list
from matmill.problem import round_up
from matmill.run.each.pairs import Kind, Pairs, Step, indices_by
from matmill.run.loops import run_each
from matmill.runtime.program import CALL, Gpu, KernelDevice, Runner
from matmill.strategy import ClassicStrategy, Loop, Program

Addresses: TypeAlias = NDArray[np.int64]  # A row for each product: its a, b and out.


def step(
    pairs: Pairs,
    all_kinds: list[Kind],
    members: Sequence[int],
    device: KernelDevice,
    lead: Library,
    scalars: Scalars,
) -> Step:
    chosen: Any = slice(None) if len(members) == len(all_kinds) else members
    kinds = [all_kinds[index] for index in members]
    gpu = kinds[0].gpu or 0

    def run() -> list[Any]:
        if pairs.out:
            results = [pairs.out[index] for index in members]
            at_out = pairs.pointers(pairs.out)[chosen]
        else:
            allocators = {kind: lead.allocator(kind.request.out, gpu) for kind in set(kinds)}
            results = [allocators[kind]() for kind in kinds]
            at_out = np.fromiter(map(lead.pointer, results), np.int64, len(results))
        at_a, at_b = pairs.pointers(pairs.a)[chosen], pairs.pointers(pairs.b)[chosen]
        queue(np.stack([at_a, at_b, at_out], 1), scalars, lead.current_stream(gpu))
        return results

    queue: Callable[[Addresses, Scalars, int], None]
    if kinds[0].member:
        queue = functools.partial(_queue_listed, kinds, device)
    else:
        batches = _classic_batches(kinds, device, shares_b=len(pairs.b) == 1)
        queue = functools.partial(_queue_classic, batches, device, lead, gpu)
    return run


def _queue_listed(
    kinds: list[Kind], device: KernelDevice, addresses: Addresses, scalars: Scalars, stream: int
) -> None:
    members = [kind.member for kind in kinds if kind.member]
    fields, launch = b"".join([x.fields for x in members]), members[0].launch
    run = device.load(
        list(listed_launches(kinds[0].problem, launch, device.gpu, addresses, fields))
    )
    run(CALL.pack(0, 0, 0, 0, kinds[0].request.pack_scalars(scalars)), stream)


@dataclass(frozen=True)
class _Batch:
    """Products of one kind, by their rows of the addresses."""

    kind: Kind
    rows: Sequence[int]
    program: Program
    run: Runner

    def addresses(self, of_all: Addresses) -> Addresses:
        own = of_all[self.rows]
        return own[:, [1, 0, 2]] if self.program.problem.swapped else own


def _classic_batches(kinds: list[Kind], device: KernelDevice, shares_b: bool) -> list[_Batch]:
    def programs_for(kind: Kind, count: int, gpu: Gpu) -> tuple[Program, ...]:
        p, strategy = kind.problem, kind.request.strategy
        assert isinstance(strategy, ClassicStrategy)
        a, b, out = (
            replace(x, batch=(count,), batch_strides=(int(differs),))
            for x, differs in ((p.a, True), (p.b, not shares_b), (p.out, True))
        )
        return choose_for_list(p.over(a, b, out), gpu, strategy)

    batches = []
    for kind, rows in indices_by(kinds).items():
        programs = programs_for(kind, len(rows), device.gpu)
        if any(program.gemm for program in programs) and not device.start_cublas():
            programs = programs_for(kind, len(rows), device.gpu.without_cublas)
        for program in programs:
            count, runner = program.problem.count, device.load(program.launches, program.gemm)
            batches.append(_Batch(kind, rows[:count], program, runner))
            rows = rows[count:]
    return batches


def _queue_classic(
    batches: list[_Batch],
    device: KernelDevice,
    lead: Library,
    gpu: int,
    addresses: Addresses,
    scalars: Scalars,
    stream: int,
) -> None:
    from matmill.classic.addresses import table_launches

    if loops := [batch.program.loop for batch in batches if batch.program.loop]:
        # One loop for every kind, so that products of different sizes overlap too.
        streams = min(len(addresses), *(loop.streams for loop in loops))
        loop = Loop(streams, max(loop.scratch_bytes for loop in loops))
        scratch = lead.scratch_allocator(max(1, streams * loop.scratch_bytes), gpu)()
        products = (
            (batch.run, a, b, out, batch.kind.request.pack_scalars(scalars))
            for batch in batches
            for a, b, out in batch.addresses(addresses).tolist()
        )
        run_each(device, products, loop, lead.pointer(scratch), stream)
        return
    for batch in batches:
        table, own = batch.addresses(addresses).T, round_up(batch.program.scratch_bytes, 256)
        scratch = lead.scratch_allocator(own + table.nbytes, gpu)()
        start = lead.pointer(scratch)
        a, b, out = (start + own + side * table[0].nbytes for side in range(3))
        device.load(list(table_launches(table.ravel())))(CALL.pack(0, 0, 0, a, b""), stream)
        batch.run(CALL.pack(a, b, out, start, batch.kind.request.pack_scalars(scalars)), stream)
