"""A product of host arrays, a panel at a time, by jobs that know nothing of panels."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from matmill.options import Scalars
from matmill.panels import OUT, SIDES, A, B, Index
from matmill.problem import ArraySpec, Shape
from matmill.run import gram, progress, sums
from matmill.run.host_panels import HostPanels
from matmill.run.job import Job, Request, Switching

_WATCHED_SECONDS = 1.0  # A panel takes no longer than this, where someone waits for each.


class Places:
    """Where panels lie while jobs work on them: here, in place.

    Each side has two places, but a result that is summed over a cut K has only one: it is the
    largest panel, and seldom leaves.
    """

    def put(self, side: int, panel: NDArray[Any], *, is_read: bool = True) -> Any:
        """What a job takes for `panel`. It displaces the side's last panel but one."""
        return panel

    def wait(self) -> None:
        """For the jobs that are running, and the panels that were put."""

    def take(self, placed: Any, panel: NDArray[Any]) -> None:
        """Brings back what a finished job has written."""

    def take_diagonal(self, placed: Any, panel: NDArray[Any]) -> NDArray[Any]:
        """Of what a finished job has written, leaving zeros."""
        diagonal = gram.diagonal_of(placed)
        taken, diagonal[...] = diagonal.copy(), 0
        return taken


class PanelJob(Job):
    """Where K is cut, a panel of the result stays in its place while each part is added to it."""

    def __init__(self, cut: HostPanels, make: Callable[[Request], Job]) -> None:
        request = cut.request
        self.request, self.cut, self._make = request, cut, make
        self._dtypes = [cut.dtype(side) for side in SIDES]
        is_scaled = request.has_alpha or request.has_beta
        sum_is_result = request.out.dtype == request.dtype == self._dtypes[OUT] and not is_scaled
        self._writes_out = sum_is_result or not cut.panels.cuts_k
        # All are planned now, so that a refusal comes before anything is written.
        self._jobs = {
            (sizes, is_diagonal, adds): make(self._request(sizes, is_diagonal, adds))
            for sizes, is_diagonal in cut.panels.kinds()
            for adds in range(1 + cut.panels.cuts_k)
        }
        first = next(iter(self._jobs.values())).current
        self.choice, self.device_name = first.choice, first.device_name
        self.parts = cut.panels.count

    def others(self) -> Sequence[tuple[str, float | str]]:
        return next(iter(self._jobs.values())).others()

    def _request(self, sizes: Shape, is_diagonal: bool, adds: int) -> Request:
        panel = self.cut.panel_request(sizes, is_diagonal)
        if not self.cut.panels.cuts_k:
            return panel
        a, b = (
            x if x.dtype == dtype else ArraySpec.dense(x.shape, dtype)
            for x, dtype in zip((panel.a, panel.b), self._dtypes, strict=False)
        )
        out = panel.out if self._writes_out else ArraySpec.dense(panel.out.shape, self._dtypes[OUT])
        return replace(
            panel, a=a, b=b, out=out, dtype=out.dtype, has_alpha=False, has_beta=bool(adds)
        )

    def run(self, a: Any, b: Any, out: Any, scalars: Scalars) -> Any:
        if out is None:
            out = np.empty(self.request.out.shape, self.request.out.dtype)
        elif self.parts > 1 and (np.may_share_memory(out, a) or np.may_share_memory(out, b)):
            # An early panel of the result would spoil a later one's operands.
            old = out.copy() if self.request.has_beta else None
            out[...] = self._into_dense.run(a, b, old, scalars)
            return out
        if out.size:
            self._fill(a, b, out, scalars)
            if self.cut.panels.is_triangle and self.parts > 1:
                gram.mirror(out, self.request.structure.is_hermitian)
        return out

    @functools.cached_property
    def _into_dense(self) -> Job:
        spec = self.request.out
        dense = replace(self.request, out=ArraySpec.dense(spec.shape, spec.dtype))
        return self._sibling(replace(HostPanels.whole(dense), panels=self.cut.panels))

    def _sibling(self, cut: HostPanels) -> Job:
        return PanelJob(cut, self._make)

    def _fill(self, a: Any, b: Any, out: Any, scalars: Scalars) -> None:
        self._multiply(self.cut.views(a, b, out), scalars, Places())

    def _multiply(self, arrays: list[NDArray[Any]], scalars: Scalars, places: Places) -> None:
        cut, summed = self.cut, self._dtypes[OUT]
        held: dict[int, tuple[Index, Any]] = {}

        def operand(side: int, starts: Shape) -> Any:
            index = cut.panels.index(side, starts)
            if side not in held or held[side][0] != index:
                panel = sums.cast(arrays[side][index], self._dtypes[side])
                held[side] = index, places.put(side, panel)
            return held[side][1]

        def deliver(placed: Any, total: NDArray[Any], target: NDArray[Any]) -> None:
            places.take(placed, total)
            squares.move_to(total)
            if total is not target:
                sums.finish(self.request, total, target, scalars)

        squares = gram.Diagonal()
        deliveries: list[Callable[[], None]] = []
        first_scalars = None if cut.panels.cuts_k else scalars
        reads_out = self.request.has_beta and not cut.panels.cuts_k
        with progress.stage("Multiplying", self.parts) as advance:
            # While one job runs, the result before it leaves and the operands after it arrive.
            for starts, sizes in cut.panels:
                is_diagonal = cut.panels.is_diagonal(starts)
                x, y, adds = operand(A, starts), operand(B, starts), starts[-1] > 0
                if not adds:
                    target = arrays[OUT][cut.panels.index(OUT, starts)]
                    total = target if self._writes_out else np.empty(target.shape, summed)
                    placed = places.put(OUT, total, is_read=reads_out)
                places.wait()
                if deliveries and cut.panels.cuts_k:
                    deliveries.pop()()
                if adds and is_diagonal and cut.sums_diagonal:
                    squares.add(places.take_diagonal(placed, total))
                job = self._jobs[sizes, is_diagonal, adds]
                job.run(x, y, placed, (1, 1) if adds else first_scalars)
                if deliveries:
                    deliveries.pop()()
                if starts[-1] + sizes[-1] == cut.panels.sizes[-1]:
                    deliveries.append(functools.partial(deliver, placed, total, target))
                advance()
            places.wait()
            deliveries.pop()()


def within_limit(request: Request, make: Callable[[Request], Job]) -> Job:
    """For a device that reads host arrays in place: one job if that fits, or else panels."""
    cut = None
    if request.memory_limit is not None or request.structure.is_gram:
        cut = HostPanels.whole(request).in_short_sums()
        cut = cut.within(request.memory_limit, _heap_bytes, summing_cost=1)
    job = PanelJob(cut, make) if cut and cut.panels.count > 1 else make(request)
    if job.seconds < _WATCHED_SECONDS:
        return job

    @functools.cache
    def watched() -> Job:
        finer = (cut or HostPanels.whole(request)).sliced(int(job.seconds / _WATCHED_SECONDS) + 1)
        return PanelJob(finer, make) if finer.panels.count > job.parts else job

    return Switching(lambda: watched() if progress.is_watched() else job)


def _heap_bytes(cut: HostPanels) -> int:
    """An operand's cast and the strategy's scratch; for the result, sums and scaling besides."""
    widest = max(sums.sum_dtype(cut.request).itemsize, cut.request.out.dtype.itemsize)
    return 3 * (cut.panel_bytes(A) + cut.panel_bytes(B)) + 6 * cut.panels.elements(OUT) * widest
