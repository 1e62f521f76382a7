"""What a strategy hands to a GPU or the emulator: kernels and launches, as plain data."""

from __future__ import annotations

import functools
import struct
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple, Protocol, TypeAlias

from matmill.dtypes import DType
from matmill.runtime.rates import Rates, rates_of

Constant: TypeAlias = bool | int | DType | str  # A type may be given by its name.

# The first parameter of every kernel (`Call` in problem.cuh): the addresses of a, b, out and the
# scratch, then 16 bytes each for alpha, beta and the groups' offsets.
CALL = struct.Struct("4Q48s")
BUFFERS = ("a", "b", "out", "scratch")
LARGEST_CLUSTER = 8  # Of blocks.
LEGACY_STREAM = 1  # The stream that all threads share, which the array libraries call 0.


def int64s(*values: int) -> bytes:
    """A kernel's parameter: a struct of int64."""
    return struct.pack(f"{len(values)}q", *values)


@dataclass(frozen=True, eq=False)
class Gpu:
    """The facts about a card that plans depend on."""

    model: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int  # The most that one block may use.
    l2_bytes: int
    bandwidth: float  # Bytes a second.
    clock: float  # Hertz.
    has_cublas: bool = False
    most_threads: int = 1024  # In a block.
    most_blocks: tuple[int, int] = (2**31 - 1, 65535)  # Along a grid's x, and along its y.
    fitted: Rates | None = None  # Instead of the table's rates.

    @functools.cached_property
    def rates(self) -> Rates:
        return self.fitted or rates_of(self.capability, self.model)

    @functools.cached_property
    def without_cublas(self) -> Gpu:
        return replace(self, has_cublas=False)

    def blocks_fitting(self, shared_bytes: int) -> int:
        """In an SM's shared memory. CUDA keeps 1 KiB of it for each."""
        return (self.shared_bytes + 1024) // (shared_bytes + 1024)

    @property
    def architecture(self) -> str:
        major, minor = self.capability
        return "sm_90a" if self.capability == (9, 0) else f"sm_{major}{minor}"


@dataclass(frozen=True)
class Kernel:
    """A .cu file, whose entry point has the file's name, and its compile-time constants."""

    source: Path
    constants: tuple[tuple[str, Constant], ...]
    is_parent: bool = False  # It launches kernels itself.

    @property
    def name(self) -> str:
        return self.source.stem

    @functools.cached_property
    def key(self) -> str:
        """Equal for equal kernels, and far quicker to look up by."""
        return sys.intern(repr(self))


class TensorMap(NamedTuple):
    """A buffer as TMA sees it. Innermost axis first; strides in bytes."""

    buffer: Literal["a", "b", "out", "scratch"]
    offset: int
    element_bytes: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # Of every axis but the innermost.
    box: tuple[int, ...]


@dataclass(slots=True, unsafe_hash=True)
class Launch:
    """After the Call, a kernel's parameters are packed structs, then tensor maps."""

    kernel: Kernel
    blocks: int  # Along x, as `threads` is.
    threads: int
    structs: tuple[bytes, ...]
    shared_bytes: int = 0
    tensor_maps: tuple[TensorMap, ...] = ()
    blocks_y: int = 1
    threads_y: int = 1
    cluster: int = 1  # Of blocks.

    def __str__(self) -> str:
        blocks, threads = (
            f"{x:,}×{y:,}" if y > 1 else f"{x:,}"
            for x, y in ((self.blocks, self.blocks_y), (self.threads, self.threads_y))
        )
        return f"{self.kernel.name}: {blocks} block{'s' * (blocks != '1')} of {threads} threads"


class GemmOperand(NamedTuple):
    """Row-major matrices in one of BUFFERS, or a table of pointers to them. Strides in elements."""

    buffer: str
    offset: int
    pitch: int
    stride: int
    across: bool  # For A and B: memory runs across K, not along it.
    is_conjugated: bool = False


@dataclass(slots=True, eq=False)
class Gemm:
    """One call of cuBLAS."""

    sizes: tuple[int, int, int, int]  # M, N, K and the number of matrices.
    operands: tuple[GemmOperand, GemmOperand, GemmOperand]
    operand_dtype: DType
    result_dtype: DType
    by_pointers: bool
    allows_tf32: bool
    is_scaled: bool
    workspace: tuple[int, int]  # Its offset in the scratch, and its size.
    triangle: str = ""  # "syrk" or "herk", for only the lower one of a Gram product.
    launches_after: int = 0  # The last so many of its program's. The others come before it.

    @property
    def operations(self) -> tuple[int, int]:
        """On b and on a, as cuBLAS numbers them. It is column-major, so out.T = b.T @ a.T."""
        a, b, _ = self.operands
        return (not b.across) + b.is_conjugated, a.across + a.is_conjugated


# Queues loaded launches, given a packed CALL and a stream.
Runner: TypeAlias = Callable[[bytes, int], None]


class KernelDevice(Hashable, Protocol):
    """A CUDA GPU or the emulator."""

    name: str
    gpu: Gpu

    def load(
        self, launches: Sequence[Launch], gemm: Gemm | None = None, likely: Iterable[Kernel] = ()
    ) -> Runner:
        """Compile whatever is not yet compiled, so that running cannot fail for that reason.

        If it must wait for a compile, spare cores start on the first of the `likely` kernels.
        """

    def start_cublas(self) -> bool:
        """Loads cuBLAS, and says whether that worked."""

    def needs_workspace(self, gemm: Gemm, alignments: tuple[int, int, int]) -> bool:
        """For a, b and out that are so aligned. If not, the workspace's address may be 0."""

    def read(self, pointer: int, size: int, stream: int) -> bytes:
        """Waits for the stream."""

    def is_capturing(self, stream: int) -> bool: ...

    def branch(self, stream: int) -> int:
        """A stream that waits for `stream`'s work so far, and that nothing waits for."""

    def fork(self, stream: int, count: int) -> AbstractContextManager[Sequence[int]]:
        """`count` streams that wait for `stream`'s work so far. On leaving, it waits for theirs."""
