"""Runs launches on the native runtime, and collects what it finds."""

from __future__ import annotations

import ctypes
import itertools
import math
import mmap
import struct
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from matmill.problem import round_up
from matmill.runtime.emulator import abi, jit
from matmill.runtime.emulator.abi import Flag, Kind, Pause, Space
from matmill.runtime.emulator.host_calls import HostCalls, KernelStopped
from matmill.runtime.emulator.translator import Translation
from matmill.runtime.emulator.translator.layout import PARAMETERS_ADDRESS, Static
from matmill.runtime.emulator.translator.ptx import UnsupportedError
from matmill.runtime.emulator.translator.writer import Site

Dim3: TypeAlias = tuple[int, int, int]

_CALLS_IN_A_PAUSE = 8192  # A block that prints each of its terms must not look as if it hung.
_FIELDS = """kernel thread_entry scheduler_entry parameters grid block cluster dynamic_bytes
    shared_bytes local_bytes stack_bytes poison clusters storage regions region_count sites faults
    trace step cluster_index clusters_done fault_count global_bytes lost_races site thread"""
_FAULT_FIELDS = 10


class _Launch(ctypes.Structure):
    """`Launch` in machine.cuh."""

    _fields_ = tuple(
        (name, ctypes.c_int64 * 3 if name in ("grid", "block", "cluster") else ctypes.c_int64)
        for name in _FIELDS.split()
    )


@dataclass(eq=False)
class Buffer:
    """Global or constant memory. With no `bytes`, it is the host's own at the same addresses."""

    name: str
    address: int
    size: int
    space: Space = Space.GLOBAL
    bytes: NDArray[np.uint8] = field(default_factory=lambda: np.zeros(0, np.uint8))
    flags: NDArray[np.uint8] = field(default_factory=lambda: np.zeros(0, np.uint8))

    @classmethod
    def new(cls, name: str, address: int, size: int, space: Space = Space.GLOBAL) -> Self:
        """Of bytes that nothing has written. The runtime reads whole words."""
        storage = [np.zeros(size + 4, np.uint8)[:size] for _ in range(2)]
        return cls(name, address, size, space, *storage)

    @classmethod
    def of(cls, x: Static) -> Buffer:
        buffer = cls.new(x.name, x.address, x.size, x.space)
        buffer.bytes[: len(x.initial)] = np.frombuffer(x.initial, np.uint8)
        buffer.flags[:] = Flag.INITIALISED
        return buffer


#: In place of buffers, for kernels that are trusted with the addresses of NumPy's arrays.
HOST_MEMORY = Buffer("memory", 0, 1 << abi.WINDOW_SHIFT)


@dataclass(frozen=True, eq=False)
class Executable:
    translation: Translation
    address: int

    @property
    def cluster(self) -> Dim3:
        """Its blocks, if the kernel's source fixes them."""
        x, y, z, *_ = *self.translation.directives.get("reqnctapercluster", ()), 1, 1, 1
        return x, y, z

    def unpacked(self, parameters: bytes) -> list[bytes]:
        return [parameters[offset:][:size] for offset, size in self.translation.parameters]


class Grid(NamedTuple):
    """One launch."""

    kernel: Executable
    blocks: Dim3
    threads: Dim3
    dynamic_bytes: int
    arguments: Sequence[bytes]
    cluster: Dim3 = (1, 1, 1)


class Fault(NamedTuple):
    """The first of its kind at a pair of sites. A thread is given with its block."""

    kind: Kind
    site: Site
    other_site: Site | None
    thread: tuple[Dim3, Dim3]
    other_thread: tuple[Dim3, Dim3] | None
    address: int
    size: int
    region: Buffer | Static | None


@dataclass
class Outcome:
    faults: list[Fault]
    has_ended: bool  # Or else it was stopped.
    clusters: int
    clusters_done: int
    global_bytes: int
    lost_races: bool  # It outgrew the record of accesses, and later races went unseen.
    accesses: list[tuple[Site, Buffer | Static]]  # Each site that ran, and what it last reached.
    trace: NDArray[np.int64]  # For each lane of the first warp: sites, addresses and sizes.
    printed: str
    children: list[tuple[str, Dim3, Dim3, int, bytes]]
    stop: tuple[str, Site, tuple[Dim3, Dim3]] | None  # Why, where, and which thread.


#: Told of the clusters done and in all, the running one's number, and the faults so far. It returns
#: the step to the next cluster, which is 1 for them all, or raises KernelStopped.
Pacer: TypeAlias = Callable[[int, int, int, int], int]


def _zeros(size: int) -> NDArray[np.uint8]:
    """Only the pages that are touched take memory. NumPy's own would be huge ones."""
    return np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), np.uint8)


class _Machine(threading.local):
    state = storage = np.zeros(0, np.uint8)

    def prepare(self, storage_bytes: int) -> _Launch:
        if not self.state.size or jit.call_runtime("is_worn", self.state.ctypes.data):
            self.state, self.storage = _zeros(jit.call_runtime("machine_bytes")), _Machine.storage
        if self.storage.size < storage_bytes:
            self.storage = _zeros(storage_bytes)
        self.state[: ctypes.sizeof(_Launch)] = 0
        return _Launch.from_buffer(self.state.data)


_machine = _Machine()


def run(
    grid: Grid,
    buffers: Sequence[Buffer],
    *,
    poison: int = -1,
    traces: bool = False,
    pace: Pacer | None = None,
    only_cluster: int | None = None,
) -> Outcome:
    """Bytes that nothing has written read as `poison`."""
    x = grid.kernel.translation
    threads, blocks = round_up(math.prod(grid.threads), 32), math.prod(grid.cluster)
    if blocks > abi.MOST_BLOCKS or blocks * threads > 16 * abi.MOST_AGENTS:
        raise UnsupportedError(f"a cluster of over {16 * abi.MOST_AGENTS:,} threads")
    packed = bytearray(max((offset + size for offset, size in x.parameters), default=0))
    for (offset, size), argument in zip(x.parameters, grid.arguments, strict=True):
        packed[offset : offset + size] = argument[:size].ljust(size, b"\0")
    parameters = Buffer.new("parameters", PARAMETERS_ADDRESS, len(packed), Space.READ_ONLY)
    parameters.bytes[:], parameters.flags[:] = np.frombuffer(packed, np.uint8), Flag.INITIALISED
    host_calls = HostCalls(x)
    dynamic = x.dynamic._replace(size=grid.dynamic_bytes)
    scratch = [Buffer.of(y) for y in host_calls.regions]
    everything: list[Buffer | Static] = [*buffers, parameters, *scratch, *x.statics, dynamic]
    regions = sorted(everything, key=lambda region: region.address)
    # A site that has not run has the last region, which is empty.
    table = np.array([*map(_described, regions), (0,) * 5], np.uint64)
    sites = np.full((len(x.sites) + 1, 2), (len(regions), 0), np.int64)
    faults = np.zeros((abi.MOST_FAULTS, _FAULT_FIELDS), np.int64)
    trace = np.zeros((32 * traces, abi.TRACE_LENGTH, 3), np.int64)

    shared_bytes = round_up(dynamic.offset + dynamic.size, 64)
    stack_bytes = round_up(x.stack_bytes, 4096) + 64 * 5  # So that stacks share no cache sets.
    each_thread = abi.COPIES_STORAGE + 2 * x.local_bytes + stack_bytes
    launch = _machine.prepare(blocks * (abi.SHARED_STORAGE * shared_bytes + threads * each_thread))
    settings: dict[str, Any] = {
        "kernel": grid.kernel.address,
        "thread_entry": jit.runtime_address("run_thread"),
        "scheduler_entry": jit.runtime_address("run_launch"),
        "parameters": parameters.bytes.ctypes.data,
        "grid": grid.blocks,
        "block": grid.threads,
        "cluster": grid.cluster,
        "dynamic_bytes": grid.dynamic_bytes,
        "shared_bytes": shared_bytes,
        "local_bytes": x.local_bytes,
        "stack_bytes": stack_bytes,
        "poison": poison,
        "clusters": math.prod(grid.blocks) // blocks if only_cluster is None else only_cluster + 1,
        "storage": _machine.storage.ctypes.data,
        "regions": table.ctypes.data,
        "region_count": len(regions),
        "sites": sites.ctypes.data,
        "faults": faults.ctypes.data,
        "trace": trace.ctypes.data if traces else 0,
        "step": 1,
        "cluster_index": only_cluster or 0,
    }
    for name, value in settings.items():
        setattr(launch, name, value)

    stop, is_new, state, calls = None, True, ctypes.addressof(launch), itertools.count()
    try:
        while (pause := jit.call_runtime("resume", state, is_new)) < Pause.STOPPED:
            is_new = False
            if pause == Pause.CALLING:
                host_calls.serve(x.sites[launch.site], launch.thread)
            if pace and (pause != Pause.CALLING or next(calls) % _CALLS_IN_A_PAUSE == 0):
                launch.step = pace(
                    launch.clusters_done, launch.clusters, launch.cluster_index, launch.fault_count
                )
    except KernelStopped as stopped:
        special = struct.unpack("9q", ctypes.string_at(launch.thread, 72))
        stop = str(stopped), x.sites[launch.site], (special[:3], special[6:])

    def decoded(row: list[int]) -> Fault:
        kind, site, other_site, thread, cluster, other, other_cluster, address, size, at = row
        if kind == Kind.TOO_MANY_MBARRIERS:
            raise UnsupportedError(f"over {abi.MOST_AGENTS} warps and mbarriers in a cluster")
        return Fault(
            Kind(kind), x.sites[site], x.sites[other_site] if other_site >= 0 else None,
            _coordinates(grid, thread, cluster),
            _coordinates(grid, other, other_cluster) if other >= 0 else None,
            address % (1 << 64), size, regions[at] if 0 <= at < len(regions) else None,
        )  # fmt: skip

    reached = zip(x.sites, sites[:, 0].tolist(), strict=False)
    return Outcome(
        sorted(map(decoded, faults[: launch.fault_count].tolist()), key=lambda fault: fault.kind),
        pause == Pause.FINISHED, launch.clusters, launch.clusters_done, launch.global_bytes,
        bool(launch.lost_races), [(site, regions[at]) for site, at in reached if at < len(regions)],
        trace, host_calls.printed, host_calls.children, stop,
    )  # fmt: skip


def _described(x: Buffer | Static) -> tuple[int, ...]:
    """`Region` in machine.cuh."""
    if isinstance(x, Static):
        return x.address, x.size, x.space, x.offset, 0
    if not x.bytes.size:
        return x.address, x.size, x.space, x.address, 0
    return x.address, x.size, x.space, x.bytes.ctypes.data, x.flags.ctypes.data


def _coordinates(grid: Grid, thread: int, cluster: int) -> tuple[Dim3, Dim3]:
    def unravelled(index: int, sizes: Sequence[int]) -> Dim3:
        return index % sizes[0], index // sizes[0] % sizes[1], index // (sizes[0] * sizes[1])

    rank, index = divmod(thread, round_up(math.prod(grid.threads), 32))
    clusters = [all_ // each for all_, each in zip(grid.blocks, grid.cluster, strict=True)]
    parts = unravelled(cluster, clusters), grid.cluster, unravelled(rank, grid.cluster)
    x, y, z = (first * each + within for first, each, within in zip(*parts, strict=True))
    return unravelled(index, grid.threads), (x, y, z)
