"""The emulator as a device, whose memory is the host's."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace

from matmill.errors import DeviceError
from matmill.runtime.emulator import CARD, faults, machine
from matmill.runtime.emulator.abi import TENSOR_MAP
from matmill.runtime.emulator.executables import executable
from matmill.runtime.emulator.machine import HOST_MEMORY, Buffer, Executable, Grid
from matmill.runtime.emulator.translator.ptx import Line, UnsupportedError, parse
from matmill.runtime.program import BUFFERS, CALL, Gemm, Kernel, Launch, Runner, TensorMap

_SWIZZLE_BYTES = 128


class Emulator:
    name, gpu = "emulator", CARD

    def __init__(self) -> None:
        self._executable = functools.cache(self._translate)

    def read(self, pointer: int, size: int, stream: int) -> bytes:
        return ctypes.string_at(pointer, size)

    def is_capturing(self, stream: int) -> bool:
        return False

    def start_cublas(self) -> bool:
        return False

    def needs_workspace(self, gemm: Gemm, alignments: tuple[int, int, int]) -> bool:
        return True

    def branch(self, stream: int) -> int:
        return stream

    def fork(self, stream: int, count: int) -> contextlib.AbstractContextManager[Sequence[int]]:
        return contextlib.nullcontext([stream] * count)  # Every launch has ended when it returns.

    def load(
        self, launches: Sequence[Launch], gemm: Gemm | None = None, likely: Iterable[Kernel] = ()
    ) -> Runner:
        loaded = [self._executable(x.kernel, x.kernel.name) for x in launches]

        def run(call: bytes, stream: int) -> None:
            for kernel, x in zip(loaded, launches, strict=True):
                arguments = [call, *x.structs, *(_encoded(y, call) for y in x.tensor_maps)]
                shape = (x.blocks, x.blocks_y, 1), (x.threads, x.threads_y, 1), x.shared_bytes
                self._run(x.kernel, Grid(kernel, *shape, arguments, (x.cluster, 1, 1)))

        return run

    def _translate(self, kernel: Kernel, name: str) -> Executable:
        from matmill.runtime.cuda import compiler  # It needs the CUDA packages.

        # Nothing is linked here, so a parent needs no linker.
        recipe = compiler.recipe(replace(kernel, is_parent=False), self.gpu.architecture)
        ptx = functools.partial(compiler.compile_to_ptx, recipe[0], kernel.source.name)
        return executable(
            recipe,
            lambda: parse(ptx(self.gpu.architecture, is_relocatable=kernel.is_parent)),
            name,
            is_users=lambda file: not file.endswith(("intrinsics.cuh", "hopper.cuh", ".h")),
        )

    def _run(self, kernel: Kernel, grid: Grid) -> None:
        variables = map(Buffer.of, grid.kernel.translation.variables.values())
        try:
            outcome = machine.run(grid, [HOST_MEMORY, *variables])
        except UnsupportedError as error:
            raise DeviceError(f"the emulator cannot run {error.args[0]}") from None
        for fault in outcome.faults:
            if not fault.kind.may_be_harmless:
                raise DeviceError(f"in {_short(fault.site.line)}, {faults.describe(fault)}")
        if outcome.stop:
            why, site, thread = outcome.stop
            raise DeviceError(f"in {_short(site.line)}, {faults.thread_name(thread)} {why}")
        for name, blocks, threads, shared_bytes, packed in outcome.children:
            child = self._executable(kernel, name)
            self._run(kernel, Grid(child, blocks, threads, shared_bytes, child.unpacked(packed)))


def _short(line: Line | None) -> str:
    return os.path.basename(str(line or "a kernel"))


def _encoded(x: TensorMap, call: bytes) -> bytes:
    address, spare = CALL.unpack(call)[BUFFERS.index(x.buffer)] + x.offset, 5 - len(x.shape)
    strides = x.element_bytes, *x.strides, *[0] * spare
    ones = [1] * spare
    return TENSOR_MAP.pack(address, *strides, *x.shape, *ones, *x.box, *ones, _SWIZZLE_BYTES)
