"""What becomes of a program's products: whether they are written whole, and copied back whole."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from matmill.checker.log import Log, finding
from matmill.checker.products.model import A, B, C, Product
from matmill.checker.products.pointers import Pointer
from matmill.checker.programs.memory import EVER_WRITTEN
from matmill.checker.programs.runtime import Runtime
from matmill.checker.report import Finding
from matmill.runtime.emulator.machine import Buffer


class Unwritten(NamedTuple):
    """A later launch may write what one has left out, so its finding waits until it is sure."""

    buffer: Buffer
    pointer: Pointer
    product: Product
    describe: Callable[[], Finding]


class Results:
    def __init__(self, runtime: Runtime, log: Log) -> None:
        self._runtime, self._log = runtime, log
        self.products: dict[Buffer, Product] = {}
        self.unwritten: list[Unwritten] = []
        runtime.on_read = self._on_read

    def _on_read(self, buffer: Buffer, part: slice) -> None:
        self.settle(buffer, part)
        product, size = self.products.get(buffer), part.stop
        if not product or part.start or min(product.size[:3]) == 1:
            return
        a, b, c = map(product.span_bytes, (A, B, C))
        # A corner may be all that is wanted, but these sizes are mistakes.
        if size < c and size in (a, b, product.span(C)):
            message = f"it copies {size:,} of the result's {c:,} bytes"
            repair = "Sizes are in bytes: copy the result's count times sizeof."
            self._log.add(finding("bad-copy", self._runtime.line, message, repair))

    def settle(self, buffer: Buffer | None = None, part: slice = slice(0, 0)) -> None:
        """With no buffer, or no part of it, this is the last chance."""
        for entry in [x for x in self.unwritten if buffer in (None, x.buffer)]:
            out, pointer, product, describe = entry
            missing = np.zeros(pointer.length, bool)
            product.view(C, missing)[:] = ~product.view(C, pointer.has(EVER_WRITTEN, [out]))
            start = pointer.address - out.address
            offsets = start + np.flatnonzero(missing) * pointer.dtype.itemsize
            is_copied = ((offsets >= part.start) & (offsets < part.stop)).any()
            if is_copied or not part.stop or not len(offsets):
                self.unwritten.remove(entry)
                self._log.add(*[describe()] if len(offsets) else [])
