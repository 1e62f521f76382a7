"""What surrounds a kernel strategy: allocation, overlap, misalignment and low memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from matmill.arrays.base import Library
from matmill.kernels.walks import copy_launch
from matmill.options import Scalars
from matmill.planner import choose_for_gpu, kernels_nearby, losers, search
from matmill.problem import ArraySpec, overlap
from matmill.run.job import Job, Request
from matmill.run.loops import over_batch
from matmill.runtime.program import CALL, KernelDevice, Runner
from matmill.strategies import General
from matmill.strategy import Program

_pack_call = CALL.pack


def copy_array(
    device: KernelDevice,
    stream: int,
    source: int,
    source_spec: ArraySpec,
    target: int,
    target_spec: ArraySpec,
) -> None:
    if source_spec.nbytes:
        runner = device.load([copy_launch(source_spec, target_spec, device.gpu)])
        runner(_pack_call(source, 0, target, 0, b""), stream)


class KernelJob(Job):
    """Arrays that the device can reach. `library` allocates; `readers` locate a, b and out."""

    def __init__(
        self,
        request: Request,
        device: KernelDevice,
        gpu: int,
        library: Library,
        readers: tuple[Library, Library, Library],
    ) -> None:
        self.request, self.device_name = request, device.name
        self._device, self._gpu, self._library, self._readers = device, gpu, library, readers
        self._is_aligned = request.a.is_aligned and request.b.is_aligned and request.out.is_aligned
        problem = (request if self._is_aligned else self._on_copies()).problem()
        self._facts = device.gpu
        self.choice = choice = choose_for_gpu(problem, device.gpu, request.strategy)
        self._uses_cublas = bool(choice.panels and choice.panels[0].program.gemm)
        if self._uses_cublas and not device.start_cublas():
            self._facts = device.gpu.without_cublas
            self.choice = choice = choose_for_gpu(problem, self._facts, request.strategy)
        self._pointer_a, self._pointer_b = readers[0].pointer, readers[1].pointer
        self._pointer_out = readers[2].pointer
        self._unscaled = request.pack_scalars(None)
        self._allocate = library.allocator(request.out, gpu)
        scratch = choice.scratch_bytes
        self._allocate_scratch = library.scratch_allocator(scratch, gpu) if scratch else None
        self._steps: list[tuple[Runner, bool, int, int, int]] | None = None
        # Where one program does it all, on the arrays as they are and with no scratch:
        # its runner, and the library's functions that go with it.
        self._direct: tuple[Callable[..., Any], ...] = ()

    def others(self) -> Sequence[tuple[str, float | str]]:
        return losers(self.choice, search(self.choice.problem, self._facts, self.request.strategy))

    def run(self, a: Any, b: Any, out: Any, scalars: Scalars) -> Any:
        at_a, at_b = self._pointer_a(a), self._pointer_b(b)
        if out is None and scalars is None:
            return self.product_at(at_a, at_b)
        if scalars and self._uses_cublas and self.request.scales_by_zero(scalars):
            return self._lean.run(a, b, out, scalars)
        packed = self._unscaled if scalars is None else self.request.pack_scalars(scalars)
        return self.run_at(at_a, at_b, out, packed)

    def product_at(self, at_a: int, at_b: int) -> Any:
        """A small product takes longer to ask for than to do, so it gets the shortest way."""
        if not self._direct:
            return self.run_at(at_a, at_b, None, self._unscaled)
        runner, allocate, pointer, current_stream = self._direct
        out = allocate()
        runner(_pack_call(at_a, at_b, pointer(out), 0, self._unscaled), current_stream(self._gpu))
        return out

    def run_at(self, at_a: int, at_b: int, out: Any, packed: bytes) -> Any:
        """On the operands at these addresses, with the rest of the kernels' Call."""
        if out is None:
            out = self._allocate()
            at_out = self._pointer_out(out)
            direct = self._is_aligned
        else:
            at_out = self._pointer_out(out)
            direct = self._is_aligned and not self._overlaps(at_a, at_b, at_out)
        if direct:
            self._launch(at_a, at_b, at_out, packed)
        elif self.choice.panels:
            self._launch_on_copies(at_a, at_b, at_out, packed)
        return out

    def _launch(self, a: int, b: int, out: int, scalars: bytes) -> None:
        steps, at_scratch = self._steps or self._load(), 0
        if self._allocate_scratch:
            try:
                scratch = self._allocate_scratch()
            except MemoryError:
                if self.request.strategy or self.request.structure.is_invariant:
                    raise
                return self._lean._launch(a, b, out, scalars)
            at_scratch = self._library.pointer(scratch)
        stream = self._library.current_stream(self._gpu)
        for runner, swapped, to_a, to_b, to_out in steps:
            if swapped:
                runner(_pack_call(b + to_b, a + to_a, out + to_out, at_scratch, scalars), stream)
            else:
                runner(_pack_call(a + to_a, b + to_b, out + to_out, at_scratch, scalars), stream)
        return None

    def _load(self) -> list[tuple[Runner, bool, int, int, int]]:
        """On the first run, so that a plan alone compiles nothing."""
        device, steps, runners = self._device, [], {}
        for p, offsets in self.choice.panels:
            if id(p) not in runners:  # Most panels are alike.
                likely = () if self.request.strategy else kernels_nearby(p.problem, self._facts)
                runners[id(p)] = over_batch(device, device.load(p.launches, p.gemm, likely), p)
            steps.append((runners[id(p)], p.problem.swapped, *offsets))
        if mirror := self.choice.mirror(self._facts):
            steps.append((device.load(mirror.launches), mirror.problem.swapped, 0, 0, 0))
        if self._uses_cublas and len(steps) == 1 and not self._needs_scratch(p):
            self._allocate_scratch = None
        if len(steps) == 1 and not (self._allocate_scratch or steps[0][1]):
            current_stream = self._library.current_stream
            self._direct = steps[0][0], self._allocate, self._pointer_out, current_stream
        self._steps = steps
        return steps

    def _needs_scratch(self, program: Program) -> bool:
        """Most of cuBLAS's kernels use no workspace, and allocating one takes 2 µs."""
        p, gemm = program.problem, program.gemm
        if program.launches or program.loop or not gemm:
            return True
        return self._device.needs_workspace(gemm, (p.a.alignment, p.b.alignment, p.out.alignment))

    @functools.cached_property
    def _extents(self) -> list[tuple[int, int]]:
        return [self.request.a.extent, self.request.b.extent, self.request.out.extent]

    @functools.cached_property
    def _lean(self) -> KernelJob:
        """The same product with no scratch at all, and no cuBLAS."""
        return self._sibling(replace(self.request, strategy=General(splits=1)))

    def _sibling(self, request: Request) -> KernelJob:
        return KernelJob(request, self._device, self._gpu, self._library, self._readers)

    def _overlaps(self, a: int, b: int, out: int) -> bool:
        of_a, of_b, of_out = self._extents
        return overlap(a, of_a, out, of_out) or overlap(b, of_b, out, of_out)

    def _on_copies(self) -> Request:
        """The request with a dense stand-in for `out`, and for each misaligned operand."""
        a, b = (x if x.is_aligned else x.compacted() for x in (self.request.a, self.request.b))
        return replace(self.request, a=a, b=b, out=self.request.out.compacted())

    @functools.cached_property
    def _job_on_copies(self) -> KernelJob:
        return self._sibling(self._on_copies())

    def _launch_on_copies(self, a: int, b: int, out: int, scalars: bytes) -> None:
        job, stream = self._job_on_copies, self._library.current_stream(self._gpu)
        copy = functools.partial(copy_array, self._device, stream)
        theirs, ours = self.request, job.request
        held = []

        def stand_in(pointer: int, spec: ArraySpec, dense: ArraySpec, filled: bool = True) -> int:
            held.append(self._library.scratch_allocator(dense.extent[1], self._gpu)())
            if filled:
                copy(pointer, spec, self._library.pointer(held[-1]), dense)
            return self._library.pointer(held[-1])

        a = a if theirs.a.is_aligned else stand_in(a, theirs.a, ours.a)
        b = b if theirs.b.is_aligned else stand_in(b, theirs.b, ours.b)
        result = stand_in(out, theirs.out, ours.out, filled=theirs.has_beta)
        job._launch(a, b, result, scalars)
        copy(result, ours.out, out, theirs.out)
