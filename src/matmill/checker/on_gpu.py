"""Runs a kernel that has passed on the real GPU, and times it beside matmill and the floor."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

import matmill
from matmill.checker.launches import Launch, holding
from matmill.checker.log import Log
from matmill.checker.products.model import A, B, C, Product, Values
from matmill.checker.products.verdicts import Pointer, Result
from matmill.errors import DeviceError, format_seconds
from matmill.floors import floors
from matmill.options import DEFAULTS
from matmill.problem import ArraySpec
from matmill.run.job import make_request
from matmill.runtime.cuda import current_gpu, open_gpu
from matmill.runtime.emulator.machine import Buffer


def usable_gpu() -> str | None:
    try:
        return open_gpu(current_gpu()).name
    except DeviceError:
        return None


def time_on_gpu(
    launch: Launch,
    buffers: Sequence[Buffer],
    product: Product,
    pointers: Sequence[Pointer],
    run: Result,
    log: Log,
) -> None:
    """`buffers` hold the operands. `run` is an earlier one, which knows the kernel's lines."""
    from matmill.bench.compare.arenas import GpuArena

    arena = GpuArena(usable_gpu() or "")
    device, kernel = open_gpu(current_gpu()), launch.kernel
    resident = {x.address: arena.room_for(x.bytes) for x in buffers}
    for x in buffers:
        arena.write(resident[x.address], x.bytes)

    def moved(address: int) -> int:
        buffer = holding(buffers, address)
        return resident[buffer.address].pointer + address - buffer.address if buffer else address

    arguments = launch.given(
        {x: moved(address) for x, address in launch.pointers.items()}
    ).arguments
    cubin = kernel.build.optimised(device.gpu.architecture).cubin
    queue = device.load_foreign(
        cubin, kernel.symbol, launch.blocks, launch.threads, launch.shared_bytes, arguments
    )
    queue()
    a, b, before = (x.elements(buffers) for x in pointers[:3])
    after = np.empty_like(before)
    arena.read(replace(resident[buffers[0].address], pointer=moved(pointers[C].address)), 0, after)
    values = Values(a, b, before, after, np.ones(len(after), bool))
    if (lost := replace(run, product=product, values=values).lost_precision()) and lost.is_error:
        log.add(
            replace(
                lost,
                kind="wrong-on-gpu",
                message=f"on the {arena.model}, its result is wrong at {product.size}",
                repair="",
            )
        )
        return
    theirs = arena.seconds(queue)

    views = [product.view(which, x) for which, x in enumerate((a, b, before))]
    specs = [ArraySpec(x.shape, x.strides, x.dtype) for x in views]
    arrays = [
        replace(resident[buffers[0].address], pointer=moved(x.address), spec=spec)
        for x, spec in zip(pointers, specs, strict=False)
    ]
    scalars = {
        "alpha": product.alpha,
        "beta": product.beta,
        "dtype": product.dtypes[C],
        "casting": "unsafe",
    }
    ours = arena.seconds(functools.partial(matmill.matmul, *arrays, **scalars))  # type: ignore[arg-type]
    problem = make_request(
        specs[A], specs[B], specs[C], DEFAULTS.cast_to(product.dtypes[C])
    ).problem()
    least = max(floors(problem, device.gpu, full_range=False))
    log.checked(
        f"on the {arena.model}, at {product.size}: {kernel.name} is right, and takes "
        f"{format_seconds(theirs)}; "
        f"matmill takes {format_seconds(ours)}, and the floor is {format_seconds(least)}"
    )
