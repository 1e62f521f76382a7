"""What matmill needs from an array library."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from matmill.errors import format_bytes
from matmill.problem import ArraySpec


class Library(ABC):
    """Describes and allocates one library's arrays. `gpu` is a CUDA index, or None on the host."""

    @abstractmethod
    def signature(self, array: Any) -> Hashable | None:
        """All that a plan depends on, cheaply; None where the array needs `plain` first.

        It must never equal that of another library's array.
        """

    def signatures(self, arrays: Sequence[Any]) -> Iterable[Hashable] | None:
        """Of many arrays at once; None where any needs `plain` first."""
        found = list(map(self.signature, arrays))
        return found if all(found) else None

    def plain(self, array: Any) -> Any:
        """The array, or a copy, whose memory holds just what `describe` says."""
        return array

    def written(self, out: Any, target: Any) -> None:  # noqa: B027 (most need nothing)
        """Finish a write to `target`, which is `plain(out)`."""

    @abstractmethod
    def describe(self, array: Any) -> ArraySpec: ...

    @abstractmethod
    def gpu(self, array: Any) -> int | None: ...

    @abstractmethod
    def pointer(self, array: Any) -> int: ...

    @abstractmethod
    def allocator(self, spec: ArraySpec, gpu: int) -> Callable[[], Any]:
        """Makes dense arrays, ordered on the current stream. They raise `out_of_memory`."""

    def scratch_allocator(self, size: int, gpu: int) -> Callable[[], Any]:
        """Makes bytes that are dropped while the work that uses them is still queued."""
        return self.allocator(ArraySpec.dense((size,), np.dtype(np.uint8)), gpu)

    @abstractmethod
    def current_stream(self, gpu: int) -> int: ...

    @abstractmethod
    def on_stream(self, stream: int, gpu: int) -> AbstractContextManager[Any]:
        """Makes `stream` the current one."""

    def to_numpy(self, array: Any) -> NDArray[Any]:
        """A view of a plain host array."""
        raise NotImplementedError

    def from_numpy(self, array: NDArray[Any]) -> Any:
        raise NotImplementedError


def out_of_memory(spec: ArraySpec, place: str) -> MemoryError:
    return MemoryError(
        f"{place} has no room for {format_bytes(spec.nbytes)} (shape {spec.shape}, {spec.dtype}): "
        "free some memory, or multiply in parts"
    )
