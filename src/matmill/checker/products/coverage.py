"""Results that were never written, and the grid that would have written them."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from matmill.checker.building.source import source_of
from matmill.checker.launches import Launch, Run, Runner, cloned, times
from matmill.checker.log import finding
from matmill.checker.products.model import Array, C, Product
from matmill.checker.products.pointers import Pointer
from matmill.checker.report import Finding
from matmill.runtime.emulator.abi import Flag
from matmill.runtime.emulator.machine import Buffer
from matmill.runtime.emulator.translator.ptx import Line

#: Runs a launch afresh, or one block of it, and marks the elements of C that it writes.
Footprint = Callable[[Launch, int | None], Array]

_QUICK_SECONDS = 3  # A launch that may be run again with other grids.


def footprint_of(
    runner: Runner, run: Run, before: list[Buffer], product: Product, out: Pointer
) -> Footprint | None:
    def footprint(launch: Launch, block: int | None) -> Array:
        again = runner.run(launch, cloned(before), only_block=block)
        return product.view(C, out.has(Flag.WRITTEN, again.buffers))

    return footprint if run.seconds < _QUICK_SECONDS else None


def _grid_line(launch: Launch) -> Line | None:
    """Where the grid is worked out, if that is in a variable."""
    if not launch.line:
        return None
    source, number = source_of(launch.line.file), launch.line.number
    text = " ".join(source.code_line(x) for x in (number, number - 1, number + 1))
    variable = re.search(r"<<<\s*([A-Za-z_]\w*)\s*,", text)
    return (variable and source.definition_of(variable[1], number)) or launch.line


def _overlap(launch: Launch, footprint: Footprint) -> str | None:
    """Of the first block and a neighbour."""
    first = footprint(launch, 0)
    for axis, index in ((0, 1), (1, launch.blocks[0])):
        second = footprint(launch, index) if launch.blocks[axis] > 1 else ~first
        if not (first & second).any():
            continue
        steps = np.argwhere(second).min(0) - np.argwhere(first).min(0)
        along, name = int(np.argmax(steps)), f"blockIdx.{'xy'[axis]}"
        size, step = np.ptp(np.nonzero(first)[along]) + 1, steps[along]
        if not step:
            return f"Blocks write the same results: their offset leaves out {name}."
        lines = ("matrices", "rows", "columns")[along]
        why = f"Blocks overlap: each covers {size} {lines}, "
        why += f"but the block's offset, from {name}, moves by only {step}."
        factor = f" It lacks a factor of {size // step}, the {lines} that a thread makes."
        return why if size % step else why + factor
    return None


def _better_grid(launch: Launch, footprint: Footprint) -> str | None:
    x, y, z = launch.blocks
    uses_y = "ctaid.y" in launch.kernel.translation.special
    rounded = "rounded down. Round it up, as in (n + block - 1) / block, "
    rounded += "and guard the edge in the kernel"
    swapped = "x and y are swapped: x must cover what the kernel takes from blockIdx.x"
    tries = {(x + 1, y + uses_y, z): f"The grid is {rounded}."}
    if x != y:
        tries = {(y, x, z): f"The grid's {swapped}."} | tries
        tries.setdefault((y + 1, x + uses_y, z), f"The grid's {swapped}. It is also {rounded}.")
    for grid, why in tries.items():
        if footprint(replace(launch, blocks=grid), None).all():
            return why
    return None


def never_written(
    product: Product,
    written: Array,
    launch: Launch | None,
    footprint: Footprint | None,
    store: Line | None,
) -> Finding:
    """`written` is a batch of matrices. With no `footprint`, no other grid is tried."""
    matrix, i, j = np.argwhere(~written)[0]
    where = f"row {i}, column {j}" + f" of matrix {matrix}" * (product.size.batch > 1)
    count = written.size - int(written.sum())
    message = f"{count:,} of the {written.size:,} results in {product.names[C]} are never written"
    message += f", the first at {where}"
    line = store
    repair = "Check the index of the store, its guard, and that the grid covers the result."
    if launch and footprint:
        if math.prod(launch.blocks) > 1 and (overlap := _overlap(launch, footprint)):
            line, repair = _offset_line(launch) or store, overlap
        elif better := _better_grid(launch, footprint):
            line, repair = _grid_line(launch) or store, better
        message += f", by a grid of {times(launch.blocks)} blocks of {times(launch.threads)}"
    return finding("never-written", line, message, repair)


def _offset_line(launch: Launch) -> Line | None:
    if not (start := launch.kernel.line):
        return None
    source, numbers = source_of(start.file), range(start.number, start.number + 100)
    return next((Line(start.file, x) for x in numbers if "blockIdx" in source.code_line(x)), None)
