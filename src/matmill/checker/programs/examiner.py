"""Checks each launch of a whole program, and each product in it."""

from __future__ import annotations

import functools
import re
import time
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from matmill.checker.building.source import Source, source_of
from matmill.checker.claims.conventions import words_of
from matmill.checker.faults import STRAY, findings_of, run_and_judge
from matmill.checker.launches import Launch, Run, Runner, cloned, holding, refusal
from matmill.checker.log import Log, finding, note
from matmill.checker.notes import speed_notes
from matmill.checker.products.coverage import footprint_of, never_written
from matmill.checker.products.mistakes import layout_mistake
from matmill.checker.products.model import ROW_MAJOR, C, Product
from matmill.checker.products.verdicts import Result, speaks_of_other_layouts
from matmill.checker.programs.cublas import Multiplier
from matmill.checker.programs.memory import EVER_WRITTEN, IN_BYTES, Allocation, note_writes
from matmill.checker.programs.recognition import Recognised, idleness, recognise
from matmill.checker.programs.reruns import Reruns, has_partial_sums
from matmill.checker.programs.results import Results, Unwritten
from matmill.checker.programs.runtime import INVALID_CONFIGURATION, Runtime
from matmill.checker.report import Finding
from matmill.checker.settings import Settings
from matmill.runtime.emulator.abi import Flag, Kind
from matmill.runtime.emulator.machine import Buffer

_MOST_EXAMINED = 8  # Different launches of one kernel.
_REPEATING_SECONDS = 1  # After so long, a right product's repeats are left to NumPy.


class ProgramStopped(Exception):  # noqa: N818 (The finding has been made.)
    """A kernel did not end, so there is nothing to go on with."""


@dataclass
class Seen:
    """Launches that differ only in their pointers."""

    first: Launch
    recognised: Recognised | None = None
    is_right: bool = False
    count: int = 0
    seconds: float = 0
    by_numpy: int = 0
    sampled: str = ""

    def __str__(self) -> str:
        what = "not taken for a product, so only its accesses were checked"
        if self.recognised:
            product = self.recognised.result.product
            what = f"{product}, at {product.size}"
        repeats = f", {self.count:,} times" * (self.count > 1)
        shortcut = f"; {self.by_numpy:,} of the repeats were worked out by NumPy"
        return f"{self.first}{repeats}: {what}{self.sampled}{shortcut * bool(self.by_numpy)}"


class Examiner:
    def __init__(self, runtime: Runtime, source: Source, settings: Settings, log: Log) -> None:
        self._runtime, self._source, self._settings, self._log = runtime, source, settings, log
        self._runner = Runner(log, min(Runner.patience, settings.timeout / 15))
        self.seen: dict[object, Seen] = {}
        self._multiplier = Multiplier()
        self._examined = Counter[object]()
        self._results = Results(runtime, log)
        self.is_whole = True  # Whether the program has seen the results that a GPU would give.
        runtime.launcher = self.launch

    def launch(self, launch: Launch) -> int:
        if refused := refusal(launch):
            self._log.add(refused)
            x, y, z = (size or 1 for size in launch.blocks)
            if refusal(launch := replace(launch, blocks=(x, y, z))):
                return INVALID_CONFIGURATION
        memory = self._runtime.memory
        buffers = memory.reachable(launch)
        pattern = replace(launch.given(dict.fromkeys(launch.pointers, 0)), line=None)
        seen = self.seen.setdefault(pattern, Seen(launch))
        seen.count += 1
        if seen.seconds > _REPEATING_SECONDS and self._by_numpy(seen, launch, buffers):
            seen.by_numpy += 1
            return 0
        started = time.monotonic()
        self._run(seen, launch, buffers)
        seen.seconds += time.monotonic() - started
        for buffer in buffers:
            memory.close_to_host(buffer, note_writes(buffer))
        return 0

    def _run(self, seen: Seen, launch: Launch, buffers: list[Buffer]) -> None:
        before, log, errors = cloned(buffers), self._log, self._log.errors
        run, findings = run_and_judge(self._runner, launch, buffers, before)
        log.send("output", run.outcome.printed)
        log.add(*self._with_their_causes(run, findings))
        if not run.outcome.has_ended:
            raise ProgramStopped
        if seen.count == 1 and self._examined[launch.kernel] < _MOST_EXAMINED:
            self._examined[launch.kernel] += 1
            if not any(x.kind.endswith(("pointer", "memory")) for x in findings):
                self._examine(seen, run, before)
            seen.is_right &= log.errors == errors
        if run.is_sampled:
            done, total = run.outcome.clusters_done, run.outcome.clusters
            seen.sampled = f"; it is large, so only {done:,} of its {total:,} blocks ran"
            for x, old in zip(buffers, before, strict=True):
                x.bytes[:] = old.bytes if seen.is_right else x.bytes
            if not self._by_numpy(seen, launch, buffers):
                self.is_whole = False
                for x in (x for x in buffers if (x.flags & Flag.WRITTEN).any()):
                    x.flags |= np.uint8(Flag.INITIALISED | EVER_WRITTEN)
        if run.outcome.lost_races:
            seen.sampled += "; it touches too much memory for every race to be seen"

    def _with_their_causes(self, run: Run, findings: list[Finding]) -> list[Finding]:
        """Memory may be unset because a copy was too short, or had failed."""
        regions = (x.region for x in run.outcome.faults if x.kind == Kind.UNINITIALISED)
        unset = [x for x in regions if isinstance(x, Allocation)]
        if not (unset and any(x.is_error and x.kind == "uninitialised" for x in findings)):
            return findings
        others, short = [x for x in findings if x.kind != "uninitialised"], []
        for x in (x for x in unset if len(x.copies) == 1):
            ((line, size),) = x.copies
            if size < x.size:
                message = f"it copies {size:,} bytes of {x.size:,}, "
                message += f"and {run.launch.kernel.name} reads the rest"
                short.append(finding("bad-copy", line, message, IN_BYTES))
        return [*short, *others] if short or self._log.errors else findings

    def _by_numpy(self, seen: Seen, launch: Launch, buffers: list[Buffer]) -> bool:
        if not (seen.is_right and seen.recognised and len(seen.recognised.fields) == 3):
            return False
        product, pointers = seen.recognised.product_in(launch), seen.recognised.pointers_in(launch)
        for which, x in enumerate(pointers):
            if not holding(buffers, x.address) or len(x.elements(buffers)) < x.length:
                return False
            is_read = which != C or product.beta
            if is_read and not product.view(which, x.has(Flag.INITIALISED, buffers)).all():
                return False
        self._multiplier.write(product, pointers, buffers)
        return True

    def _examine(self, seen: Seen, run: Run, before: list[Buffer]) -> None:
        launch, log = run.launch, self._log
        runner = replace(
            self._runner, patience=self._runner.patience / (4 if run.is_sampled else 1)
        )
        found = seen.recognised = recognise(runner, run, before, self._source.constants)
        if not found:
            log.add(*filter(None, [idleness(run)]), *speed_notes(run) if not run.has_faults else ())
            return
        result, product, pointers = found.result, found.result.product, list(found.result.pointers)
        (again,), written = result.runs, product.view(C, result.values.written)
        faults = list(findings_of(again, False))
        is_whole = bool(result.done().all()) or again.is_sampled
        if again.has_faults and not run.has_faults:  # Constant fills hid them.
            log.add(*(replace(x, message=f"{x.message} (on random values)") for x in faults))
        out = holding(run.buffers, pointers[C].address)
        assert out
        self._results.products[out] = product
        if not (is_whole or any(x.kind in STRAY for x in faults)):
            footprint = footprint_of(runner, run, before, product, pointers[C])
            store = result.line_of(C)
            describe = functools.partial(never_written, product, written, launch, footprint, store)
            self._results.unwritten.append(Unwritten(out, pointers[C], product, describe))
        if found.wrong:
            is_explained = again.has_faults and found.wrong.kind == "wrong-product"
            if not (is_explained or has_partial_sums(again)):
                log.add(found.wrong)
            return
        log.add(*filter(None, [self._doubt(launch, result)]))
        log.add(*Reruns(runner, found, run, before).findings())
        seen.is_right = not again.has_faults and is_whole
        log.add(*speed_notes(run, product.least_bytes) if seen.is_right and not log.errors else ())

    def _doubt(self, launch: Launch, result: Result) -> Finding | None:
        product, layout = result.product, self._settings.layout
        if layout:
            is_as_stated = layout == product.layout
            return None if is_as_stated else result.as_finding(layout_mistake(product, layout))
        is_plain = product.layout == ROW_MAJOR and not speaks_of_other_layouts(self._source.text)
        if is_plain and _is_crossed(launch, product):
            message = "the operands are swapped: it computes B @ A"
            repair = "Pass them in the order of the kernel's parameters."
            return finding("swapped-operands", launch.line, message, repair)
        return result.doubtful_layout(len(set(product.size[:3])) > 1)

    def conclude(self) -> None:
        self._results.settle()
        for seen in list(self.seen.values())[:20]:
            self._log.checked(str(seen))
        if len(self.seen) > 20:
            self._log.checked(f"and {len(self.seen) - 20:,} other launches")
        if self._runtime.has_timed or re.search(r"chrono|clock|gettimeofday", self._source.code):
            message = "the program's own timings mean nothing here: its kernels ran on the CPU"
            self._log.add(note("timings", None, message))


def _is_crossed(launch: Launch, product: Product) -> bool:
    """Whether the host passes its b and its a for the kernel's a and b."""
    if not launch.line or [words_of(x)[:1] for x in product.names[:2]] != [["a"], ["b"]]:
        return False
    source, number = source_of(launch.line.file), launch.line.number
    text = " ".join(source.code_line(number + i) for i in range(3))
    passed = re.search(r">>>\s*\(([^;]*)", text)
    words = (y for x in re.findall(r"\w+", passed[1] if passed else "") for y in words_of(x))
    return [x for x in words if x in ("a", "b")][:2] == ["b", "a"]
