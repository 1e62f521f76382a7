"""Runs a kernel that has passed on the real GPU, and times it beside matmill and the floor."""

from __future__ import annotations

import functools
from dataclasses import replace

import numpy as np

import matmill
from matmill.checker.claims.attempts import make_operands
from matmill.checker.claims.probing import Guess
from matmill.checker.launches import Launch, holding
from matmill.checker.log import Log
from matmill.checker.products.model import A, B, C, Values
from matmill.checker.products.verdicts import Result
from matmill.checker.report import CompileError
from matmill.checker.settings import Settings, Size
from matmill.errors import DeviceError, format_seconds
from matmill.floors import floors
from matmill.options import DEFAULTS
from matmill.problem import ArraySpec
from matmill.run.job import make_request
from matmill.runtime.cuda import current_gpu, open_gpu
from matmill.runtime.emulator.abi import Flag
from matmill.runtime.emulator.machine import Buffer

_TIMED = Size(2048, 2048, 2048, 8)


def _usable_gpu() -> str | None:
    try:
        return open_gpu(current_gpu()).name
    except DeviceError:
        return None


def is_wanted(settings: Settings) -> bool:
    return settings.uses_gpu and bool(_usable_gpu())


def time_again(result: Result, log: Log) -> None:
    """A program's launch, at its own size."""
    (run,) = result.runs
    result.pointers[C].elements(run.buffers)[:] = result.values.before
    _try_to_time(run.launch, run.buffers, result, log)


def time_claim(guess: Guess, settings: Settings, log: Log) -> None:
    (callee, convention, first), known = guess, guess.attempt.result.product
    size = max(settings.sizes, key=lambda x: x.multiplications, default=convention.allowed(_TIMED))
    operands = make_operands(callee, replace(convention, layout=known.layout), size)
    launches = callee.launches(operands.arguments, operands.buffers, size)
    if len(launches) == 1:
        product = replace(operands.product, beta=known.beta, shared=known.shared)
        result = replace(first.result, product=product, pointers=operands.pointers)
        _try_to_time(launches[0], operands.buffers, result, log)
    else:
        log.checked(f"not timed on the GPU: it makes {len(launches)} launches")


def _try_to_time(launch: Launch, buffers: list[Buffer], result: Result, log: Log) -> None:
    """`result` has the product that the buffers hold, and earlier runs, which know the lines."""
    variables = (x for x in result.runs[0].buffers if x.name in launch.kernel.build.variables)
    is_apart = any((x.flags & Flag.READ).any() for x in variables)
    if is_apart or not all(holding(buffers, x) for x in launch.pointers.values() if x):
        log.checked("not timed on the GPU: it uses memory beside its operands")
        return
    try:
        _time(launch, [x for x in buffers if x.size], result, log)
    except (DeviceError, CompileError, MemoryError) as error:
        log.checked(f"not timed on the GPU: {str(error).splitlines()[0]}")


def _time(launch: Launch, buffers: list[Buffer], result: Result, log: Log) -> None:
    from matmill.bench.compare.arenas import GpuArena

    arena, product, pointers = GpuArena(_usable_gpu() or ""), result.product, result.pointers
    device, kernel = open_gpu(current_gpu()), launch.kernel
    resident = {x.address: arena.room_for(x.bytes) for x in buffers}
    for x in buffers:
        arena.write(resident[x.address], x.bytes)

    def moved(address: int) -> int:
        buffer = holding(buffers, address)
        return resident[buffer.address].pointer + address - buffer.address if buffer else address

    arguments = launch.given({x: moved(at) for x, at in launch.pointers.items()}).arguments
    cubin = kernel.build.optimised(device.gpu.architecture).cubin
    queue = device.load_foreign(
        cubin, kernel.symbol, launch.blocks, launch.threads, launch.shared_bytes, arguments
    )
    queue()
    a, b, before = (x.elements(buffers) for x in pointers[:3])
    after = np.empty_like(before)
    arena.read(replace(resident[buffers[0].address], pointer=moved(pointers[C].address)), 0, after)
    values = Values(a, b, before, after, np.ones(len(after), bool))
    if (lost := replace(result, values=values).lost_precision()) and lost.is_error:
        message = f"on the {arena.model}, its result is wrong at {product.size}"
        log.add(replace(lost, kind="wrong-on-gpu", message=message, repair=""))
        return
    theirs = arena.seconds(queue)

    views = [product.view(which, x) for which, x in enumerate((a, b, before))]
    specs = [ArraySpec(x.shape, x.strides, x.dtype) for x in views]
    arrays = [
        replace(resident[buffers[0].address], pointer=moved(x.address), spec=spec)
        for x, spec in zip(pointers, specs, strict=False)
    ]
    dtype, scalars = product.dtypes[C], {"alpha": product.alpha, "beta": product.beta}
    options = {"dtype": dtype, "casting": "unsafe", **scalars}
    ours = arena.seconds(functools.partial(matmill.matmul, *arrays, **options))  # type: ignore[arg-type]
    problem = make_request(specs[A], specs[B], specs[C], DEFAULTS.cast_to(dtype)).problem()
    least = max(floors(problem, device.gpu, full_range=False))
    log.checked(
        f"on the {arena.model}, at {product.size}: {kernel.name} is right, and takes "
        f"{format_seconds(theirs)}; matmill takes {format_seconds(ours)}, and the floor is "
        f"{format_seconds(least)}"
    )
