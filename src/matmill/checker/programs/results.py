"""What becomes of a program's products: whether they are written whole, and copied back whole."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from matmill.checker.log import Log, finding
from matmill.checker.products.model import A, B, C, Product
from matmill.checker.products.verdicts import Pointer
from matmill.checker.programs.memory import EVER_WRITTEN
from matmill.checker.programs.runtime import Runtime
from matmill.checker.report import Finding
from matmill.runtime.emulator.machine import Buffer


class Results:
    def __init__(self, runtime: Runtime, log: Log) -> None:
        self._runtime, self._log = runtime, log
        self.products: dict[Buffer, Product] = {}
        #: A later launch may write what one has left out, so its finding waits until it is sure.
        self.unwritten: list[tuple[Buffer, Pointer, Product, Callable[[], Finding]]] = []
        runtime.on_read = self._on_read

    def _on_read(self, buffer: Buffer, part: slice) -> None:
        self.settle(buffer, part)
        product, size = self.products.get(buffer), part.stop
        if not product or part.start or min(product.size[:3]) == 1:
            return
        a, b, c = (product.span(x) * product.dtypes[x].itemsize for x in (A, B, C))
        # A corner may be all that is wanted, but these sizes are mistakes.
        if size < c and size in (a, b, product.span(C)):
            message = f"it copies {size:,} of the result's {c:,} bytes"
            repair = "Sizes are in bytes: copy the result's count times sizeof."
            self._log.add(finding("bad-copy", self._runtime.line, message, repair))

    def settle(self, buffer: Buffer | None = None, part: slice = slice(0, 0)) -> None:
        """With no buffer, or no part of it, this is the last chance."""
        for entry in [x for x in self.unwritten if buffer in (None, x[0])]:
            out, pointer, product, describe = entry
            missing = np.zeros(pointer.length, bool)
            product.view(C, missing)[:] = ~product.view(C, pointer.has(EVER_WRITTEN, [out]))
            offsets = (
                pointer.address - out.address + np.flatnonzero(missing) * pointer.dtype.itemsize
            )
            if (
                not part.stop
                or not len(offsets)
                or ((offsets >= part.start) & (offsets < part.stop)).any()
            ):
                self.unwritten.remove(entry)
                self._log.add(*[describe()] if len(offsets) else [])
