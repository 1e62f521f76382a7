"""What matmill needs from an array library."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from matmill.errors import format_bytes
from matmill.problem import ArraySpec

_BYTE = np.dtype(np.uint8)

#: All of an array that a plan depends on, as a tuple that is quick to make and to hash: its
#: library, its GPU, whether it is writable, and then what that library's `spec` needs.
Signature: TypeAlias = tuple[Any, ...]
#: Two arrays' signatures, and their addresses if one library had both at hand: else zeros.
SignaturePair: TypeAlias = tuple[Signature | None, Signature | None, int, int]


class Library(ABC):
    """Describes and allocates one library's arrays. `gpu` is a CUDA index, or None on the host."""

    @abstractmethod
    def signature(self, array: Any) -> Signature:
        """Of a plain array."""

    def signature_if_plain(self, array: Any) -> Signature | None:
        """None where the array needs `plain` first, or a framework must see the product."""
        return self.signature(array)

    def pair_if_plain(self, a: Any, b: Any) -> SignaturePair:
        return self.signature_if_plain(a), self.signature_if_plain(b), 0, 0

    def signatures_if_plain(self, arrays: Sequence[Any]) -> list[Signature | None]:
        return list(map(self.signature_if_plain, arrays))

    @abstractmethod
    def spec(self, signature: Signature) -> ArraySpec: ...

    def is_conjugated(self, signature: Signature) -> bool:
        return False

    def describe(self, array: Any) -> ArraySpec:
        return self.spec(self.signature(array))

    def plain(self, array: Any) -> Any:
        """The array, or a copy, whose memory holds just what `describe` says."""
        return array

    def written(self, out: Any, target: Any) -> None:  # noqa: B027 (most need nothing)
        """Finish a write to `target`, which is `plain(out)`."""

    @abstractmethod
    def gpu(self, array: Any) -> int | None: ...

    @abstractmethod
    def pointer(self, array: Any) -> int: ...

    @abstractmethod
    def allocator(self, spec: ArraySpec, gpu: int) -> Callable[[], Any]:
        """Makes dense arrays, ordered on the current stream. They raise `out_of_memory`."""

    def scratch_allocator(self, size: int, gpu: int) -> Callable[[], Any]:
        """Makes bytes that are dropped while the work that uses them is still queued."""
        return self.allocator(ArraySpec((size,), (1,), _BYTE), gpu)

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
