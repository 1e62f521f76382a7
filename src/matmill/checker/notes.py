"""What slows a right kernel down, from the accesses of its first warp."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from matmill.checker.launches import Run
from matmill.checker.log import note
from matmill.checker.report import Finding
from matmill.errors import format_bytes
from matmill.problem import SECTOR_BYTES
from matmill.runtime.emulator.abi import WINDOW_SHIFT, Space

_BANKS, _BANK_BYTES = 32, 4
_REQUESTS_A_SITE = 8
_NEGLIGIBLE_BYTES = 64 << 10
_WASTEFUL = 2.5  # Sectors over the least. An unaligned row may take twice as many.


def _requests(run: Run) -> Iterator[tuple[int, int, dict[int, int]]]:
    """A site, its size, and each lane's address. The lanes' nth visits to it go together."""
    requests: dict[tuple[int, int, int], dict[int, int]] = defaultdict(dict)
    for lane, rows in enumerate(run.outcome.trace):
        visits: dict[int, int] = defaultdict(int)
        for site, address, size in rows[rows[:, 2] > 0].tolist():
            visits[site] += 1
            if visits[site] <= _REQUESTS_A_SITE:
                requests[site, size, visits[site]][lane] = address
    return ((site, size, lanes) for (site, size, _), lanes in requests.items())


def _conflicts(size: int, lanes: dict[int, int]) -> int:
    """The most words in one bank. Wide accesses go half or a quarter of a warp at a time."""
    at_once, words = 32 * _BANK_BYTES // max(size, _BANK_BYTES), defaultdict(set)
    for lane, address in lanes.items():
        word = address // _BANK_BYTES
        words[lane // at_once, word % _BANKS].add(word)
    return max(map(len, words.values()))


def speed_notes(run: Run, least_bytes: int | None = None) -> Iterator[Finding]:
    sites, ways, sectors = run.launch.kernel.translation.sites, defaultdict(list), defaultdict(list)
    for site, size, lanes in _requests(run):
        space = min(lanes.values()) >> WINDOW_SHIFT & 3
        if space == Space.SHARED:
            ways[site].append(_conflicts(size, lanes))
        elif space == Space.GLOBAL:
            least = -(-len(set(lanes.values())) * size // SECTOR_BYTES)
            sectors[site].append((len({x // SECTOR_BYTES for x in lanes.values()}), least))
    for site, counts in sectors.items():
        used, least = np.median(counts, axis=0)
        if used > max(_WASTEFUL * least, 4):
            what = f"{used:.0f} sectors of 32 bytes, where {least:.0f} would do"
            message = f"uncoalesced: a warp {sites[site].verb} {what}"
            repair = "Let neighbouring threadIdx.x take neighbouring addresses."
            yield note("uncoalesced", sites[site].line, message, repair)
    for site, each in ways.items():
        if (most := int(np.median(each))) > 1:
            what = f"{most} words in one bank of shared memory"
            message = f"{most}-way bank conflict: a warp {sites[site].verb} {what}"
            yield note("bank-conflict", sites[site].line, message, "Pad the rows, or swizzle them.")
    moved = run.outcome.global_bytes * run.outcome.clusters // run.outcome.clusters_done
    if least_bytes and moved > max(2 * least_bytes, _NEGLIGIBLE_BYTES):
        message = (
            f"{run.launch.kernel.name} reads and writes {format_bytes(moved)} of global memory, "
            f"{moved / least_bytes:.3g} times the {format_bytes(least_bytes)} that the "
            "matrices hold"
        )
        yield note("traffic", run.launch.kernel.line, message)
