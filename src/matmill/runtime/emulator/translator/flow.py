"""Which of a function's registers live across blocks, and which may be read before they are set."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from matmill.runtime.emulator.translator.ptx import NAME, Function, Instruction

# Their first operand is no destination.
_WITHOUT_RESULT = ("bra", "brx", "call", "nanosleep", "setmaxnreg", "branchtargets")
_ENDINGS = ("bra", "brx", "ret", "exit")


@dataclass
class _Block:
    following: list[str] = field(default_factory=list)
    defined: set[str] = field(default_factory=set)
    needed: set[str] = field(default_factory=set)  # Read before this block sets them.


def registers_of(function: Function, x: Instruction) -> tuple[list[str], list[str]]:
    """Those that an instruction sets, and those that it reads."""
    is_barrier = x.opcode in ("bar", "barrier") and "red" not in x.modifiers
    has_result = x.operands and x.operands[0][0] != "[" and not is_barrier
    count = int(bool(has_result) and x.opcode not in _WITHOUT_RESULT)
    results, sources = (
        [name for name in NAME.findall(",".join(texts)) if name in function.registers]
        for texts in (x.operands[:count], [*x.operands[count:], x.guard or ""])
    )
    return results, sources + results if x.opcode == "wgmma" else sources


class Flow:
    def __init__(self, function: Function) -> None:
        self._function = function
        block = _Block()
        self._blocks = {"": block}
        self._moves: list[tuple[str, str]] = []
        settings = Counter[str]()
        for index, x in enumerate(function.body):
            label = x if isinstance(x, str) else None
            if isinstance(x, Instruction):
                results, sources = registers_of(function, x)
                block.needed.update(name for name in sources if name not in block.defined)
                settings.update(results * (2 if x.guard else 1))
                block.defined.update(() if x.guard else results)
                if x.opcode == "mov":
                    self._moves += [(result, source) for result in results for source in sources]
                if x.opcode in ("bra", "branchtargets"):
                    block.following += x.operands
                label = str(index) if x.opcode in _ENDINGS else None
            if label:
                if isinstance(x, str) or x.guard:
                    block.following.append(label)
                block = self._blocks[label] = _Block()
        crossing = set().union(*(x.needed for x in self._blocks.values()))
        #: The registers that need a place in memory. The rest are set once, and used nearby.
        self.stored = crossing | {name for name, count in settings.items() if count > 1}

    def perhaps_unset(self) -> set[str]:
        """Registers that some path reads before it sets them, and those that they are moved to."""
        live = {label: set(block.needed) for label, block in self._blocks.items()}
        has_changed = True
        while has_changed:
            has_changed = False
            for label, block in reversed(self._blocks.items()):
                before = len(live[label])
                for following in block.following:
                    live[label] |= live[following] - block.defined
                has_changed |= len(live[label]) > before
        unset = live[""]
        while more := {result for result, source in self._moves if source in unset} - unset:
            unset |= more
        return unset
