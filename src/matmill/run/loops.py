"""Runs a program once for each matrix, on one stream or on several."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Iterable, Iterator

from matmill.runtime.program import CALL, KernelDevice, Runner
from matmill.strategy import Loop, Program

# A loaded program, the addresses of its a, b and out, and its packed scalars.
Product = tuple[Runner, int, int, int, bytes]


def run_each(
    device: KernelDevice, products: Iterable[Product], loop: Loop, scratch: int, stream: int
) -> None:
    """The streams take turns, each with its own part of the scratch."""
    one = contextlib.nullcontext([stream])
    with device.fork(stream, loop.streams) if loop.streams > 1 else one as streams:
        turns = itertools.cycle(enumerate(streams))
        for (run, a, b, out, scalars), (index, side) in zip(products, turns, strict=False):
            run(CALL.pack(a, b, out, scratch + index * loop.scratch_bytes, scalars), side)


def over_batch(device: KernelDevice, run_one: Runner, program: Program) -> Runner:
    """What runs the whole of a program, given what runs its launches once."""
    if program.loop is None:
        return run_one
    p = program.problem
    loop = Loop(min(program.loop.streams, p.count), program.loop.scratch_bytes)
    strides = [[step * x.dtype.itemsize for step in x.batch_strides] for x in (p.a, p.b, p.out)]

    def products(starts: list[int], scalars: bytes) -> Iterator[Product]:
        for index in itertools.product(*map(range, p.batch)):
            a, b, out = (
                start + sum(map(operator.mul, index, steps))
                for start, steps in zip(starts, strides, strict=True)
            )
            yield run_one, a, b, out, scalars

    def run(call: bytes, stream: int) -> None:
        *starts, scratch, scalars = CALL.unpack(call)
        run_each(device, products(starts, scalars), loop, scratch, stream)

    return run
