"""One small product after another, a row of the result at a time."""

from __future__ import annotations

from typing import Any

from matmill.cpu.kernel import LONGEST_SIDE, CpuKernel
from matmill.cpu.kernels.batch import locate
from matmill.cpu.kernels.elements import Function, reader, row_adder, working_type, writer
from matmill.cpu.kernels.intrinsics import sizes_reader, stack_array


def build(kernel: CpuKernel) -> Function:
    working = working_type(kernel.dtype)
    read_a, read_b = reader(kernel.a, kernel.dtype), reader(kernel.b, kernel.dtype)
    write, sizes = writer(kernel.out), sizes_reader(kernel.pinned)
    # Rows padded with zeros to whole vectors need no loop for the remainder.
    n, k = kernel.pinned.n or LONGEST_SIDE, kernel.pinned.k or LONGEST_SIDE
    width = 1 << (n - 1).bit_length()
    add_row = row_adder(kernel.dtype, width)
    new_right, new_sums = stack_array(working, k * width), stack_array(working, width)

    def tiny(a: Any, b: Any, out: Any, layout: Any, start: int, stop: int) -> None:
        s = sizes(layout)
        right, sums = new_right(), new_sums()
        for index in range(k * width):
            right[index] = 0
        while start < stop:
            at_a, at_b, at_out = locate(layout, start)
            run = min(stop - start, s.run - start % s.run)
            start += run
            for item in range(run):
                if item == 0 or s.b_step:
                    for p in range(s.k):
                        for j in range(s.n):
                            right[p * width + j] = read_b(b[at_b + p * s.b_row + j * s.b_col])
                for i in range(s.m):
                    for j in range(width):
                        sums[j] = 0
                    for p in range(s.k):
                        x = read_a(a[at_a + i * s.a_row + p * s.a_col])
                        add_row(sums, x, right, p * width)
                    for j in range(s.n):
                        out[at_out + i * s.out_row + j * s.out_col] = write(sums[j])
                at_a += s.a_step
                at_b += s.b_step
                at_out += s.out_step

    return tiny
