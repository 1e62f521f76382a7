"""Findings about a product's values, on the lines that are likeliest to be at fault."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from matmill.checker.building.source import source_of
from matmill.checker.launches import Run
from matmill.checker.log import finding, note
from matmill.checker.products.mistakes import Mistake, layout_mistake, name_mistake
from matmill.checker.products.model import ROW_MAJOR, A, Array, B, C, Product, Values
from matmill.checker.products.pointers import Pointer
from matmill.checker.products.precision import lost_precision
from matmill.checker.report import Finding
from matmill.dtypes import HALVES
from matmill.runtime.emulator.abi import Flag
from matmill.runtime.emulator.translator.ptx import Line

# Signs of the line that multiplies and adds: a product, of two elements, and a sum.
_SUMS = [re.compile(x) for x in (r"\*|fma|mma", r"[\])]\s*\*\s*[\w.]+\s*[\[(]|fma|mma", r"\+=.*\*")]
_OTHER_LAYOUTS = re.compile(
    r"col(umn)?[-_ ]?major|transpos|fortran|idx2c|\b[ab]_?t\b|_[nt][nt]\b", re.IGNORECASE
)
_DENIAL = re.compile(r"(\b(not?|non|never|without|than|instead of)|n't)[ \t-]+(\w+ )?\S+", re.I)
_LONG_FOR_HALVES = 512  # A shorter sum in half loses only about one digit.
_TENSOR_CORES = {"mma", "wmma", "wgmma"}


def speaks_of_other_layouts(text: str) -> bool:
    return bool(_OTHER_LAYOUTS.search(_DENIAL.sub("", text)))


@dataclass
class Result:
    """What some runs, or a Python function, made of a product's operands."""

    product: Product
    values: Values
    runs: Sequence[Run] = ()
    pointers: Sequence[Pointer] = ()
    line: Line | None = None  # To name where nothing has run.

    def wrong(self) -> Array:
        """Marks the written positions of C's memory that hold something else."""
        product, values = self.product, self.values
        wrong = values.written & (values.after != values.before)  # In the gaps between lines.
        differs = product.view(C, values.after) != product.expected(values)
        product.view(C, wrong)[:] = differs & product.view(C, values.written)
        return np.asarray(wrong)

    def done(self) -> Array:
        """Marks the results that were written, or need not be, since there is nothing to add."""
        product, values = self.product, self.values
        written = product.view(C, values.written)
        if written.all():
            return written
        sums, before = product.sums(values.a, values.b), product.view(C, values.before)
        return np.asarray(written | ((sums == 0) & (product.finished(sums, before) == before)))

    def line_of(self, place: str | int) -> Line | None:
        if not self.runs:
            return self.line
        run = max(self.runs, key=lambda x: x.outcome.global_bytes)
        accesses = [(site, region) for site, region in run.outcome.accesses if site.line]
        if isinstance(place, int):
            address, is_read = self.pointers[place].address, place != C
            sites = (x for x, at in accesses if 0 <= address - at.address < at.size)
            lines = (x.line for x in sites if (x.verb == "reads") == is_read)
            return next(lines, run.launch.kernel.line)
        reading = (site.line for site, _ in accesses if site.line and site.verb != "writes")
        texts = {x: source_of(x.file).code_line(x.number) for x in reading}
        likeness = {x: sum(bool(y.search(text)) for y in _SUMS) for x, text in texts.items()}
        line = max(likeness, key=likeness.__getitem__, default=None)
        target = line and re.search(r"(\w+)\s*(?:\[[^=;]*\])?\s*\+?=[^=;]*;\W*$", texts[line])
        if place == "accumulator" and line and target:
            return source_of(line.file).definition_of(target[1], line.number) or line
        return line

    def has_sum_of_products(self) -> bool:
        """Whether a line that ran reads like one."""
        line = self.line_of("sum")
        text = source_of(line.file).code_line(line.number) if line else ""
        return all(x.search(text) for x in _SUMS)

    def as_finding(self, mistake: Mistake) -> Finding:
        return finding(mistake.kind, self.line_of(mistake.place), mistake.message, mistake.repair)

    def named_mistake(self, wrong: Array) -> Finding | None:
        if not (mistake := name_mistake(self.product, self.values, wrong)):
            return None
        return self.as_finding(mistake._replace(message=mistake.message + self._unread()))

    def wrong_product(self, wrong: Array) -> Finding:
        """For a mistake that has no name."""
        product, marked = self.product, self.product.view(C, wrong)
        if not marked.any():
            message = f"it writes {product.names[C]}[{wrong.argmax()}], which is outside the matrix"
            repair = "Index it by its leading dimension."
            return finding("wrong-stride", self.line_of(C), message, repair)
        at = tuple(np.argwhere(marked)[0])
        got, true = product.view(C, self.values.after)[at], product.expected(self.values)[at]
        message = (
            f"{marked.sum():,} of {marked.size:,} results are wrong on random values: "
            f"row {at[1]}, column {at[2]} is {got}, not {true}{self._unread()}"
        )
        repair = "Check the indices of both operands, and the loop's bounds."
        return finding("wrong-product", self.line_of("sum"), message, repair)

    def _unread(self) -> str:
        """Worth saying only if every result was written."""
        if len(self.runs) != 1 or not self.product.view(C, self.values.written).all():
            return ""
        for which in (A, B):
            read = self.pointers[which].has(Flag.READ, self.runs[0].buffers)
            marked = self.product.view(which, read)[: 1 if self.product.shared[which] else None]
            if 0 < (count := marked.size - int(marked.sum())) < marked.size:
                name = self.product.names[which]
                return f"; {count:,} of the {marked.size:,} elements of {name} are never read"
        return ""

    def doubtful_layout(self, sizes_agree: bool) -> Finding | None:
        """Where the sizes cannot tell a layout from a mistake, only the source's words can."""
        product, line = self.product, self.line_of(C)
        if product.layout == ROW_MAJOR or 1 in product.shape(C):
            return None
        is_usual = sizes_agree and product.layout != (False, False, True)
        mistake = layout_mistake(product, ROW_MAJOR)
        if is_usual or (line and speaks_of_other_layouts(source_of(line.file).text)):
            message = f"it is taken for {product}; if all three are row-major, {mistake.message}"
            return note("layout", self.line_of(mistake.place), message, mistake.repair)
        return self.as_finding(mistake)

    def lost_precision(self) -> Finding | None:
        """For a result on hard values. On tensor cores, less precision is a choice."""
        if not (mistake := lost_precision(self.product, self.values)):
            return None
        opcodes = set().union(*(x.launch.kernel.translation.opcodes for x in self.runs))
        is_chosen = opcodes & _TENSOR_CORES and self.product.wide.kind == "f"
        is_slight = self.product.dtypes[A] in HALVES and self.product.size.k < _LONG_FOR_HALVES
        is_note = is_chosen or (is_slight and "in half" in mistake.message)
        return replace(self.as_finding(mistake), severity="note" if is_note else "error")
