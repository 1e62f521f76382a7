"""Barriers, mbarriers, and what the lanes of a warp exchange."""

from __future__ import annotations

from matmill.runtime.emulator.abi import REDUCTIONS
from matmill.runtime.emulator.translator.ptx import Instruction, UnsupportedError
from matmill.runtime.emulator.translator.writer import Writer, rule, space_of


@rule("bar", "barrier")
def _barrier(w: Writer, x: Instruction) -> None:
    site = w.site(x.name)
    if "cluster" in x.modifiers:
        w.runtime("cluster_arrive" if "arrive" in x.modifiers else "cluster_wait", site)
    elif "warp" in x.modifiers:
        w.runtime("sync_warp", site, w.read(x.operands[0], "u32"))
    else:
        reduces = "red" in x.modifiers
        name, *threads = (w.read(y, "u32") for y in (x.operands[1:-1] if reduces else x.operands))
        is_aligned = x.opcode == "bar" or "aligned" in x.modifiers
        vote = w.read(x.operands[-1], "pred") if reduces else 0
        settings = name, threads[0] if threads else 0, "arrive" not in x.modifiers, is_aligned
        votes = w.runtime("sync_block", site, *settings, vote, returns=True)
        if "and" in x.modifiers:
            votes = votes.compare("eq", w.code.load(w.word(0), 64))
        if reduces:
            w.write(x.operands[0], votes.compare("ne", 0) if "or" in x.modifiers else votes)


@rule("mbarrier")
def _mbarrier(w: Writer, x: Instruction) -> None:
    action, has_result = x.modifiers[0], x.operands[0][0] != "["
    where, *rest = x.operands[has_result:]
    site = w.site(x.name, "writes" if action == "init" else "reads")
    address, numbers = w.address(where, space_of(x)), [w.read(y, "u32") for y in rest]
    if action == "init":
        w.runtime("mbarrier_init", site, address, numbers[0])
    elif action in ("test_wait", "try_wait"):
        blocks = action == "try_wait"
        is_over = w.runtime("mbarrier_wait", site, address, numbers[0], blocks, returns=True)
        w.write(x.operands[0], is_over)
    elif action in ("arrive", "arrive_drop", "expect_tx"):
        expects = "expect_tx" in x.modifiers
        count = numbers[0] if numbers and not expects else action != "expect_tx"
        settings = count, numbers[0] if expects else 0, action == "arrive_drop"
        phase = w.runtime("mbarrier_arrive", site, address, *settings, returns=True)
        w.write(x.operands[0] if has_result else "_", phase)
    elif action != "inval":
        raise UnsupportedError


@rule("shfl")
def _shuffle(w: Writer, x: Instruction) -> None:
    value, given, packed, mask = w.sources(x, "b32", "s32", "s32", "b32")
    lane, given, segment = w.read("%laneid", "s32"), given & 31, packed >> 8 & 31
    limit = lane & segment | packed & 31 & ~segment
    source = {
        "up": lambda: lane - given,
        "down": lambda: lane + given,
        "bfly": lambda: lane ^ given,
        "idx": lambda: lane & segment | given & ~segment,
    }[x.among("up", "down", "bfly") or "idx"]()
    is_inside = source.compare("ge" if "up" in x.modifiers else "le", limit)
    source = is_inside.choose(source, lane)
    result = w.runtime("shuffle", w.site(x.name), mask, value, source, returns=True)
    for target, each in zip(x.operands[0].split("|"), (result.to(32), is_inside), strict=False):
        w.write(target, each)


@rule("vote", "match", "elect")
def _vote(w: Writer, x: Instruction) -> None:
    mask, site = w.read(x.operands[-1], "b32"), w.site(x.name)
    if x.opcode == "elect":
        value = wanted = mask.like(0)
    else:
        value = w.read(x.operands[1], "pred" if x.opcode == "vote" else x.modifiers[-1])
        wanted = value.like(1) if x.opcode == "vote" else value
    found = w.runtime("match", site, mask, value, wanted, returns=True)
    is_all, is_any = found.compare("eq", w.code.load(w.word(1), 64)), found.compare("ne", 0)
    if x.opcode == "elect":
        leader = found.intrinsic("cttz", w.code.constant(0, 1))
        results = [leader, leader.compare("eq", w.special("laneid"))]
    elif x.opcode == "match":
        results = [is_all.choose(found, 0), is_all] if "all" in x.modifiers else [found]
    else:
        modes = {"all": is_all, "any": is_any, "uni": is_all | ~is_any, "ballot": found}
        results = [modes[x.among(*modes) or ""]]
    for target, result in zip(x.operands[0].split("|"), results, strict=False):
        w.write(target, result)


@rule("redux")
def _reduce(w: Writer, x: Instruction) -> None:
    value, mask = w.sources(x, x.modifiers[-1], "b32")
    if value.kind == "f":
        raise UnsupportedError
    operation = REDUCTIONS.index(x.among(*REDUCTIONS))
    total = w.runtime("reduce", w.site(x.name), mask, value, operation, returns=True)
    w.write(x.operands[0], total)


@rule("activemask")
def _active_mask(w: Writer, x: Instruction) -> None:
    w.write(x.operands[0], w.runtime("active_mask", w.site(x.name), returns=True))
