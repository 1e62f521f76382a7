"""A few rows of a against all of b, which is read once, along whichever way it lies.

Both kernels fill a tile of totals, from lines that they have first made dense and of one type.
For a single row they read four lines of b in place at once, since one alone leaves memory idle.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from matmill.cpu.kernel import BUFFER, TILE_ROWS, CpuKernel, tile_columns
from matmill.cpu.kernels.batch import locate
from matmill.cpu.kernels.elements import Function, adder, reader, working_type, writer
from matmill.cpu.kernels.intrinsics import inlined, sizes_reader, stack_array
from matmill.dtypes import HALVES

inlined(tile_columns)


def build(kernel: CpuKernel) -> Function:
    by_dots = kernel.name == "skinny.dots"
    # Long sums of halves would stall in float32, once each term is below the total's last bit.
    total_type = np.dtype(np.float64) if kernel.dtype in HALVES else working_type(kernel.dtype)
    fill = (_by_dots if by_dots else _by_rows)(kernel, total_type)
    new_totals = stack_array(total_type, BUFFER)
    write, sizes = writer(kernel.out), sizes_reader(kernel.pinned)

    def skinny(a: Any, b: Any, out: Any, layout: Any, start: int, stop: int) -> None:
        s = sizes(layout)
        width = tile_columns(s.m, by_dots)
        down, across = -(-s.m // TILE_ROWS), -(-s.n // width)
        totals = new_totals()
        for tile in range(start, stop):
            at_a, at_b, at_out = locate(layout, tile // (down * across))
            top, left = tile % down * TILE_ROWS, tile // down % across * width
            rows, cols = min(TILE_ROWS, s.m - top), min(width, s.n - left)
            for index in range(rows * cols):
                totals[index] = 0
            fill(totals, rows, cols, a, at_a + top * s.a_row, b, at_b + left * s.b_col, s)
            for i in range(rows):
                at = at_out + (top + i) * s.out_row + left * s.out_col
                for j in range(cols):
                    out[at + j * s.out_col] = write(totals[i * cols + j])

    return skinny


def _by_rows(kernel: CpuKernel, total_type: np.dtype[Any]) -> Function:
    """For a b whose rows are dense: adds a multiple of each to every row of the tile."""
    read_a, read_b = reader(kernel.a, kernel.dtype), reader(kernel.b, kernel.dtype)
    gather_b, add = _gatherer(read_b), adder(kernel.dtype, total_type)
    new_line = stack_array(working_type(kernel.dtype), BUFFER)

    def fill(
        totals: Any, rows: int, cols: int, a: Any, at_a: int, b: Any, at_b: int, s: Any
    ) -> None:
        line = new_line()
        fours = s.k // 4 if rows == 1 and s.b_col == 1 else 0
        for p in range(fours):
            at, at_x = at_b + 4 * p * s.b_row, at_a + 4 * p * s.a_col
            w, x = read_a(a[at_x]), read_a(a[at_x + s.a_col])
            y, z = read_a(a[at_x + 2 * s.a_col]), read_a(a[at_x + 3 * s.a_col])
            for j in range(cols):
                total = add(totals[j], w, read_b(b[at + j]))
                total = add(total, x, read_b(b[at + s.b_row + j]))
                total = add(total, y, read_b(b[at + 2 * s.b_row + j]))
                totals[j] = add(total, z, read_b(b[at + 3 * s.b_row + j]))
        for p in range(4 * fours, s.k):
            gather_b(line, 0, b, at_b + p * s.b_row, s.b_col, cols)
            for i in range(rows):
                x = read_a(a[at_a + i * s.a_row + p * s.a_col])
                for j in range(cols):
                    totals[i * cols + j] = add(totals[i * cols + j], x, line[j])

    return inlined(fill)


def _by_dots(kernel: CpuKernel, total_type: np.dtype[Any]) -> Function:
    """For a b whose columns are dense, or few: dot products, a stretch of K at a time."""
    working = working_type(kernel.dtype)
    add = adder(kernel.dtype, working, in_any_order=True)
    add_total = adder(kernel.dtype, total_type)
    read_b = reader(kernel.b, kernel.dtype)
    gather_a, gather_b = _gatherer(reader(kernel.a, kernel.dtype)), _gatherer(read_b)
    new_lines = stack_array(working, BUFFER)
    zero, one = working.type(0), working.type(1)

    def fill(
        totals: Any, rows: int, cols: int, a: Any, at_a: int, b: Any, at_b: int, s: Any
    ) -> None:
        lines, column = new_lines(), new_lines()
        # Columns that are interleaved share cache lines, which must last from one to the next.
        stretch = BUFFER // max(rows, 1 if s.b_row == 1 else cols) // 64 * 64
        for block in range(-(-s.k // stretch)):  # A range with a step could raise.
            first = block * stretch
            depth = min(stretch, s.k - first)
            for i in range(rows):
                gather_a(lines, i * depth, a, at_a + i * s.a_row + first * s.a_col, s.a_col, depth)
            in_place = rows == 1 and s.b_row == 1  # Used once, so not worth gathering.
            fours = cols // 4 if in_place else 0
            for j in range(fours):
                at, apart = at_b + first + j * s.b_col, fours * s.b_col
                w = x = y = z = zero
                for p in range(depth):
                    w = add(w, lines[p], read_b(b[at + p]))
                    x = add(x, lines[p], read_b(b[at + apart + p]))
                    y = add(y, lines[p], read_b(b[at + 2 * apart + p]))
                    z = add(z, lines[p], read_b(b[at + 3 * apart + p]))
                for i, part in enumerate((w, x, y, z)):
                    totals[j + i * fours] = add_total(totals[j + i * fours], part, one)
            for j in range(4 * fours, cols):
                at = at_b + first * s.b_row + j * s.b_col
                if in_place:
                    dot = zero
                    for p in range(depth):
                        dot = add(dot, lines[p], read_b(b[at + p]))
                    totals[j] = add_total(totals[j], dot, one)
                    continue
                gather_b(column, 0, b, at, s.b_row, depth)
                for i in range(rows):
                    dot = zero
                    for p in range(depth):
                        dot = add(dot, lines[i * depth + p], column[p])
                    totals[i * cols + j] = add_total(totals[i * cols + j], dot, one)

    return inlined(fill)


def _gatherer(read: Function) -> Function:
    def gather(line: Any, first: int, source: Any, at: int, stride: int, length: int) -> None:
        if stride == 1:  # Apart, so that it becomes vector loads.
            for index in range(length):
                line[first + index] = read(source[at + index])
        else:
            for index in range(length):
                line[first + index] = read(source[at + index * stride])

    return inlined(gather)
