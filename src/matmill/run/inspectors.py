"""What the overflow check needs to know about integer arrays, on the host and on a device."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from matmill.arrays import LIBRARIES
from matmill.arrays.base import Library
from matmill.arrays.numpy_arrays import without_repeats
from matmill.dtypes import DType
from matmill.kernels.walks import copy_launch, extremes_launch, misfit_launch
from matmill.problem import ArraySpec
from matmill.runtime.program import CALL, KernelDevice, Launch

Range: TypeAlias = tuple[int, int]  # The least and the most, both included. It may reach to zero.


class Inspector(Protocol):
    def check_may_wait(self) -> None: ...

    def scan(self, arrays: Sequence[Any], specs: Sequence[ArraySpec]) -> Callable[[], list[Range]]:
        """Starts finding each array's range, and gives a function that waits for them."""

    def widened(self, array: Any, spec: ArraySpec, dtype: DType) -> Any:
        """A dense copy."""

    def first_misfit(self, wrapped: Any, fits: Range, residues: Any, modulus: int) -> int | None:
        """The flat index of a value out of range or, given a modulus, unlike its residue."""

    def element(self, dense: Any, index: int) -> int: ...


class HostInspector:
    def check_may_wait(self) -> None:
        pass

    def scan(self, arrays: Sequence[Any], specs: Sequence[ArraySpec]) -> Callable[[], list[Range]]:
        stored = [without_repeats(array) for array in arrays]
        return lambda: [(int(x.min(initial=0)), int(x.max(initial=0))) for x in stored]

    def widened(self, array: Any, spec: ArraySpec, dtype: DType) -> Any:
        return array.astype(dtype, order="C")

    def first_misfit(self, wrapped: Any, fits: Range, residues: Any, modulus: int) -> int | None:
        wrong = (wrapped < fits[0]) | (wrapped > fits[1])
        if modulus:
            wrong |= wrapped % modulus != residues
        return int(wrong.argmax()) if wrong.any() else None

    def element(self, dense: Any, index: int) -> int:
        return int(dense.flat[index])


class KernelInspector:
    def __init__(self, device: KernelDevice, library: Library, gpu: int) -> None:
        self._device, self._library, self._gpu = device, library, gpu
        self._loaded = functools.cache(lambda launch: device.load([launch]))
        self._prepared = functools.cache(self._prepare_scan)

    def check_may_wait(self) -> None:
        if self._device.is_capturing(self._stream()):
            raise RuntimeError(
                "overflow='raise' waits for the GPU, which a CUDA graph cannot capture: "
                "check once outside the graph, and capture with overflow='wrap'"
            )

    def scan(self, arrays: Sequence[Any], specs: Sequence[ArraySpec]) -> Callable[[], list[Range]]:
        arrays = [
            x if s.is_aligned else self._copy(x, s, s.compacted())
            for x, s in zip(arrays, specs, strict=True)
        ]
        runners, starts, allocate = self._prepared(tuple(specs))
        scratch, stream = allocate(), self._stream()
        words = self._library.pointer(scratch)
        # Backwards, which leaves in the cache what the product reads first.
        for run, array, start in reversed(list(zip(runners, arrays, starts[::2], strict=False))):
            run(CALL.pack(_pointer(array), 0, words + 8 * start, 0, b""), stream)
        side = self._device.branch(stream)  # So that reading does not wait for the product too.

        def ranges() -> list[Range]:
            found = self._device.read(self._library.pointer(scratch), 8 * starts[-1], side)
            reach = np.maximum.reduceat(np.frombuffer(found, np.uint64), starts[:-1]).tolist()
            return [(-below, above) for below, above in zip(reach[::2], reach[1::2], strict=True)]

        return ranges

    def _prepare_scan(
        self, specs: tuple[ArraySpec, ...]
    ) -> tuple[list[Any], list[int], Callable[[], Any]]:
        aligned = (spec if spec.is_aligned else spec.compacted() for spec in specs)
        launches = [extremes_launch(spec, self._device.gpu) for spec in aligned]
        starts = np.cumsum([0, *(launch.blocks for launch in launches for _ in range(2))]).tolist()
        allocate = self._library.scratch_allocator(8 * starts[-1], self._gpu)
        return list(map(self._loaded, launches)), starts, allocate

    def widened(self, array: Any, spec: ArraySpec, dtype: DType) -> Any:
        if not spec.is_aligned:
            array, spec = self._copy(array, spec, spec.compacted()), spec.compacted()
        return self._copy(array, spec, ArraySpec.dense(spec.shape, dtype))

    def _copy(self, array: Any, spec: ArraySpec, target: ArraySpec) -> Any:
        stored = tuple(
            n if step else 1 for n, step in zip(target.shape, target.strides, strict=True)
        )
        copy = self._library.allocator(ArraySpec.dense(stored, target.dtype), self._gpu)()
        self._run(copy_launch(spec, target, self._device.gpu), array, array, copy)
        return copy

    def first_misfit(self, wrapped: Any, fits: Range, residues: Any, modulus: int) -> int | None:
        spec = self._library.describe(wrapped)
        launch = misfit_launch(spec, *fits, modulus, self._device.gpu)
        words = self._library.scratch_allocator(8 * launch.blocks, self._gpu)()
        self._run(launch, wrapped, residues if modulus else wrapped, words)
        found = self._device.read(_pointer(words), 8 * launch.blocks, self._stream())
        from_end = int(np.frombuffer(found, np.uint64).max())
        return math.prod(spec.shape) - from_end if from_end else None

    def element(self, dense: Any, index: int) -> int:
        word = self._device.read(_pointer(dense) + 8 * index, 8, self._stream())
        return int(np.frombuffer(word, self._library.describe(dense).dtype)[0])

    def _run(self, launch: Launch, *arrays: Any) -> None:
        self._loaded(launch)(CALL.pack(*map(_pointer, arrays), 0, b""), self._stream())

    def _stream(self) -> int:
        return self._library.current_stream(self._gpu)


def _pointer(array: Any) -> int:
    return LIBRARIES[type(array)].pointer(array)
