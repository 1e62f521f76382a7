"""What each thread of skinny.cu holds, and how the threads lie along M, N, K and the batch."""

from __future__ import annotations

from matmill.kernels.launches import power_of_two_from
from matmill.kernels.spec import Layout, Spec
from matmill.problem import VECTOR_BYTES, ceil_div, round_up

THREADS = 256

_SUM_REGISTERS = 64
_LONG_K = 256  # Past it, more loads in flight gain more than the block that they displace.
_LOAD_REGISTERS = {False: 64, True: 80}  # By whether K is long.
_LONGEST_SIDE = 1 << 17  # Longer ones are laid out alike.


def shape_class(size: int) -> int:
    """All that the layout depends on: three significant bits of a short side, and one of a long."""
    grain = 1 << max(0, (size - 1).bit_length() - (3 if size <= 512 else 0))
    return min(_LONGEST_SIDE, size + -size % grain)


class RegisterTile:
    """A thread's share of one operand, of `lines` by `depth`: `Runs` in the kernel."""

    def __init__(self, x: Layout, all_lines: int, k: int, lines: int, depth: int) -> None:
        self.lines, self.depth, self.along_k = lines, depth, x.by_rows
        self.width = _width(x, all_lines, k, depth if x.by_rows else lines)
        self.is_unaligned = self.width > x.vector_width(self.width)
        self.run = 1 if x.by_rows else self.width
        loads = lines * depth // self.width
        self.registers = loads * (ceil_div(self.width * x.dtype.itemsize, 4) + self.is_unaligned)
        self.instructions = self.registers if self.is_unaligned else loads
        self._tiles = ceil_div(all_lines, lines)
        self.lanes_wanted = power_of_two_from(self._tiles)

    @property
    def lanes_to_coalesce(self) -> int:
        """A warp, or less of one where that leaves clearly fewer lanes idle at the edge."""
        best = min((32, 16, 8), key=lambda lanes: round_up(self._tiles, lanes) * (1 + 1 / lanes))
        return min(best, self.lanes_wanted)


class ThreadLayout:
    """At most `abreast` lanes lie along the long side, if memory runs that way."""

    def __init__(self, spec: Spec, m: int, n: int, k: int, is_tall: bool, abreast: int) -> None:
        # The layout follows the long side; the short one is held whole if it can be.
        long, short = ("m", "n") if (is_tall and k > min(n, 4)) or n == 1 else ("n", "m")
        operands = {"m": (spec.a, m), "n": (spec.b, n)}
        tiles = _register_tiles(spec, k, *operands[long], *operands[short])
        sides = dict(zip((long, short), tiles, strict=True))
        self.a, self.b = a, b = sides["m"], sides["n"]
        most = min(8, max(1, _LOAD_REGISTERS[k > _LONG_K] // (a.registers + b.registers)))
        self.in_flight = min(1 << most.bit_length() - 1, power_of_two_from(ceil_div(k, a.depth)))
        #: From the axis that takes the lowest bits of a thread's index.
        self.lanes = _lanes(sides, long, short, k, k <= min(m, n), self.in_flight, abreast)
        self.sum_registers = a.lines * b.lines * spec.sum_dtype.itemsize // 4
        registers = self.sum_registers + self.in_flight * (a.registers + b.registers) + 32
        self.blocks_per_sm = max(1, min(4, 65536 // THREADS // registers))

    def bits(self, axis: str) -> tuple[int, int]:
        """Of a thread's index, for one axis: the first, and how many."""
        first = 0
        for name, lanes in self.lanes.items():
            if name == axis:
                break
            first += lanes.bit_length() - 1
        return first, self.lanes[axis].bit_length() - 1

    def lanes_in_a_warp(self, axis: str) -> int:
        first, count = self.bits(axis)
        return 1 << max(0, min(count, 5 - first))


def _width(x: Layout, lines: int, k: int, most: int) -> int:
    """Elements in one load. One at a time, narrow ones could not keep up with memory."""
    size = x.dtype.itemsize
    is_long = min(k, k if x.by_rows else lines) >= 64
    # The kernel keeps unaligned loads within the array by taking care at the end of K.
    if size < 4 <= most * size and is_long and x.alignment and (x.by_rows or x.is_pitched):
        return min(most, VECTOR_BYTES // size)
    return x.vector_width(most)


def _register_tiles(
    spec: Spec, k: int, long: Layout, long_side: int, short: Layout, short_side: int
) -> tuple[RegisterTile, RegisterTile]:
    most_sums = _SUM_REGISTERS * 4 // spec.sum_dtype.itemsize
    if long.by_rows:
        depth, run = _width(long, long_side, k, VECTOR_BYTES), 4
    else:
        run = max(4, _width(long, long_side, k, VECTOR_BYTES))
        depth = _width(short, short_side, k, 4) if short.by_rows else 1
        depth = max(depth, spec.terms_at_once)
    long_lines = min(run, power_of_two_from(long_side))
    # Where both are short, lanes share the result, which leaves registers for loads.
    most = 4 if long_side <= 32 or k <= 4 else 16
    short_lines = min(most, power_of_two_from(short_side), max(1, most_sums // long_lines))
    while True:
        first = RegisterTile(long, long_side, k, long_lines, depth)
        second = RegisterTile(short, short_side, k, short_lines, depth)
        if depth == 1 or (depth <= k and first.registers + second.registers <= 80):
            return first, second
        depth //= 2


def _lanes(
    sides: dict[str, RegisterTile],
    long: str,
    short: str,
    k: int,
    mostly_stores: bool,
    in_flight: int,
    abreast: int,
) -> dict[str, int]:
    """Shares out a block's threads, first where that makes their accesses coalesce."""
    along_k = sides[long].along_k
    steps = ceil_div(k, sides[long].depth)
    # A lane should load enough to repay adding it to the others, but short rows must be coalesced.
    k_wanted = power_of_two_from(steps // (4 * in_flight))
    k_least = min(8, power_of_two_from(steps)) if along_k else 1
    order = (short, "k", long) if along_k else (short, long, "k")
    lanes = dict.fromkeys((*(("n", "m", "k") if mostly_stores else order), "batch"), 1)
    wishes = (
        ("n", sides["n"].lanes_to_coalesce if mostly_stores else 1),
        ("m", sides["m"].lanes_wanted if mostly_stores else 1),
        (short, min(4, sides[short].lanes_wanted)),
        ("k", 1 if mostly_stores else k_least),
        (long, 1 if along_k else min(abreast, sides[long].lanes_to_coalesce)),
        ("k", k_wanted),
        (long, sides[long].lanes_wanted),
        (short, sides[short].lanes_wanted),
        ("batch", THREADS),
    )
    free = THREADS
    for axis, wanted in wishes:
        if (more := min(wanted // lanes[axis], free)) > 1:
            lanes[axis] *= more
            free //= more
    return lanes
