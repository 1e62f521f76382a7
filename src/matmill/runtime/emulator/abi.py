"""The numbers that translated kernels, the native runtime and Python agree on."""

from __future__ import annotations

import struct
from enum import IntEnum, IntFlag

from matmill.runtime.program import Constant

WINDOW_SHIFT = 56  # An address's top byte is its `Space`.
WORDS = 144  # Enough for a `wgmma`'s registers.
MOST_AGENTS = 256
MOST_BLOCKS = 16
MOST_FAULTS = 256
MOST_SITES = 1 << 16
TRACE_LENGTH = 2048
SHARED_STORAGE = 8  # Bytes for each byte of shared memory, with its flags and cells.
COPIES_STORAGE = 6144  # For each thread.
TENSOR_MAP = struct.Struct("6Q11I")  # In tensor_map.cuh.

SPECIAL_REGISTERS = (
    *(
        f"{name}.{axis}"
        for pair in ("tid", "ctaid", "clusterid", "cluster_ctaid")
        for name in (pair, "cluster_nctaid" if pair == "cluster_ctaid" else f"n{pair}")
        for axis in "xyz"
    ),
    *("laneid", "warpid", "cluster_ctarank", "cluster_nctarank", "dynamic_smem_size"),
    *("parameters", "poison"),  # These two are the emulator's own.
)

#: A number's bits, its bits of exponent, and whether it is a signed integer, in a byte each.
TYPES = {
    "f16": 0x510,
    "bf16": 0x810,
    "f32": 0x820,
    "f64": 0xB40,
    "tf32": 0x813,
    "b1": 1,
    **{f"u{bits}": bits for bits in (4, 8)},
    **{f"s{bits}": 1 << 16 | bits for bits in (4, 8, 32)},
}
ROUNDINGS = ("rn", "rna", "rz", "rm", "rp")
REDUCTIONS = ("add", "min", "max", "and", "or", "xor")


class Space(IntEnum):
    GLOBAL = 0
    READ_ONLY = 1
    SHARED = 2
    LOCAL = 3

    @property
    def window(self) -> int:
        return self << WINDOW_SHIFT


class Flag(IntFlag):
    """Of one byte."""

    INITIALISED = 1
    READ = 2
    WRITTEN = 4
    ARRIVING = 8  # An asynchronous copy has yet to write it.
    LEAVING = 16  # Or to read it.


class Pause(IntEnum):
    PAUSED = 0
    CALLING = 1
    STOPPED = 2
    FINISHED = 3


class Kind(IntEnum):
    """Of a fault. One may be the cause of those after it."""

    DIVERGENT_BARRIER = 0
    SKIPPED_BARRIER = 1
    EARLY_EXIT = 2
    PARTIAL_WARP = 3
    LANE_NOT_IN_MASK = 4
    UNSET_MBARRIER = 5
    UNSET_TENSOR_MAP = 6
    DEADLOCK = 7
    MISALIGNED = 8
    OUT_OF_BOUNDS = 9
    CONSTANT_WRITTEN = 10
    MISSING_WAIT = 11
    OVERWRITTEN = 12
    RACE = 13
    ABSENT_LANE = 14
    UNINITIALISED = 15
    TOO_MANY_MBARRIERS = 16

    @property
    def may_be_harmless(self) -> bool:
        """Whether it is a fault only if the results depend on it."""
        return self in (Kind.EARLY_EXIT, Kind.ABSENT_LANE, Kind.UNINITIALISED)


def constants() -> tuple[tuple[str, Constant], ...]:
    """All of the above, for the native runtime's source."""
    values = {name: x for name, x in globals().items() if name.isupper() and isinstance(x, int)}
    values["SPECIAL_REGISTERS"] = len(SPECIAL_REGISTERS)
    for names in (SPECIAL_REGISTERS, ROUNDINGS, REDUCTIONS):
        values |= {name.upper().replace(".", "_"): index for index, name in enumerate(names)}
    values |= {name.upper(): code for name, code in TYPES.items()}
    for members in (Space, Flag, Pause, Kind):
        values |= {name: int(member) for name, member in members.__members__.items()}
    return tuple(values.items())
