"""Gives each of a kernel's variables an address, far enough from the others to tell an overrun."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from matmill.problem import round_up
from matmill.runtime.emulator.abi import WINDOW_SHIFT, Space
from matmill.runtime.emulator.translator.ptx import (
    Function,
    Module,
    UnsupportedError,
    Variable,
    bits_of,
    literal_bits,
)

#: The offset, size and name of each variable in a function's frame, by the function's name.
Frames: TypeAlias = Mapping[str, Sequence[tuple[int, int, str]]]

PARAMETERS_ADDRESS = Space.READ_ONLY.window
_GLOBAL_VARIABLES = len(Space) << WINDOW_SHIFT
# In an initial value. A byte of one is written as its mask, as in 0xFF00(generic(name)+4).
_ADDRESS = re.compile(r"(?:(0x\w+)\()?(?:generic\()?([A-Za-z_$][\w$]*)\)?(\+\d+)?\)?")
_APART = 1 << 32
_SHARED_APART = 1 << 20  # Its addresses have 28 bits.
_RESERVED_SHARED = 1024
#: What CUDA keeps of a block's shared memory. Cooperative groups use it.
RESERVED = Variable("%reserved_smem_offset", "shared", "b8", _RESERVED_SHARED, 16, "", False)


class Static(NamedTuple):
    """A variable. `offset` is its place in a block's or a thread's storage."""

    name: str
    space: Space
    address: int
    size: int
    offset: int = 0
    initial: bytes = b""


def module_variables(module: Module) -> dict[str, Static]:
    """Those in global and constant memory, which all its kernels share."""
    addresses = {
        name: (_GLOBAL_VARIABLES if x.space == "global" else PARAMETERS_ADDRESS) + index * _APART
        for index, (name, x) in enumerate(module.variables.items(), 1)
        if x.space != "shared"
    }

    def initial(x: Variable) -> bytes:
        size, values = bits_of(x.type) // 8, []
        for item in x.initial.replace(" ", "").split(",") if x.initial else ():
            if found := _ADDRESS.fullmatch(item):
                mask, address = int(found[1] or "0x1", 16), addresses.get(found[2], 0)
                values.append((address + int(found[3] or 0)) // (mask & -mask) % (1 << 8 * size))
            else:
                values.append(literal_bits(item, x.type))
        return b"".join(value.to_bytes(size, "little") for value in values)

    return {
        name: Static(name, space, addresses[name], x.size, initial=initial(x))
        for name, x in module.variables.items()
        if name in addresses
        for space in [Space.GLOBAL if x.space == "global" else Space.READ_ONLY]
    }


def parameter_offsets(kernel: Function) -> dict[str, tuple[int, int]]:
    """With their sizes."""
    places, end = {}, 0
    for x in kernel.parameters:
        places[x.name] = (offset := round_up(end, x.alignment)), x.size
        end = offset + x.size
    return places


class Layout:
    """Shared and local memory. Nothing recurses, so each function's frame has a fixed place."""

    def __init__(self, shared: Sequence[Variable], frames: Frames, is_packed: bool) -> None:
        """wgmma's descriptors hold 18 bits of an address, so for that shared memory `is_packed`."""
        self.statics: list[Static] = []
        self.shared_bytes = self.local_bytes = 0
        self.shared_addresses: dict[str, int] = {}
        self._frames, self._placed = frames, dict[str, list[Static]]()
        if len(shared) >= 255:
            raise UnsupportedError("over 254 shared variables")

        def place(alignment: int) -> int:
            self.shared_bytes = round_up(self.shared_bytes, max(alignment, 4))
            apart = (len(self.statics) + 1) * _SHARED_APART
            return _RESERVED_SHARED + self.shared_bytes if is_packed else apart

        for x in shared:
            if not x.is_extern:
                address = self.shared_addresses[x.name] = place(x.alignment)
                where = Space.SHARED.window + address
                self.statics.append(Static(x.name, Space.SHARED, where, x.size, self.shared_bytes))
                self.shared_bytes += x.size
        dynamic = [x for x in shared if x.is_extern]
        address = place(max([16, *(x.alignment for x in dynamic)]))
        self.shared_addresses |= {x.name: address for x in dynamic}
        name, where = dynamic[0].name if dynamic else "", Space.SHARED.window + address
        #: Its size is the launch's.
        self.dynamic = Static(name, Space.SHARED, where, 0, self.shared_bytes)

    def local_address(self, function: str, variable: Variable, offset: int = 0) -> int:
        """Of a byte in a local variable. A frame is cut into the source's own variables."""
        if (key := f"{function} {variable.name}") not in self._placed:
            named = self._frames.get(function, ()) if "depot" in variable.name else ()
            self._placed[key] = self._cut(variable.size, sorted(named))
        pieces = self._placed[key]
        at = pieces[0].offset + offset
        piece = next(x for x in reversed(pieces) if x.offset <= at or x is pieces[0])
        return piece.address + at - piece.offset

    def _cut(self, size: int, named: Sequence[tuple[int, int, str]]) -> list[Static]:
        start, end, pieces = self.local_bytes, 0, []
        self.local_bytes += round_up(size, 16)
        for offset, length, name in [*named, (size, 0, "")]:
            # What lies between are the compiler's temporaries.
            for first, count, title in ((end, offset - end, ""), (offset, length, name)):
                if count > 0 and first >= end:
                    address = Space.LOCAL.window + (len(self.statics) + 1) * _APART + first
                    pieces.append(Static(title, Space.LOCAL, address, count, start + first))
                    self.statics.append(pieces[-1])
                    end = first + count
        return pieces
