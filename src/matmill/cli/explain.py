"""`matmill explain`"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from matmill.api import Plan
from matmill.arrays.numpy_arrays import NUMPY
from matmill.cli import settings
from matmill.cli.inputs import (
    Decimal,
    SkipColumns,
    SkipRows,
    as_shapes,
    choose_device,
    load_operands,
    named_dtype,
    readings_of,
)
from matmill.dtypes import FLOAT32
from matmill.errors import format_bytes, format_seconds
from matmill.options import Options, Scalars
from matmill.planner import choose_for_gpu, losers, search
from matmill.problem import ArraySpec, Problem
from matmill.run.job import Job, Request, make_request
from matmill.run.on_cpu import CpuJob
from matmill.runtime import cards, gpu_index
from matmill.runtime.cpu import Cpu, this_cpu
from matmill.runtime.cuda import open_gpu
from matmill.runtime.program import Gpu


def explain(
    a: Annotated[str, Argument(metavar="A", help="A file, or a shape such as 1000x4x4.")],
    b: Annotated[str, Argument(metavar="B", help="Likewise.")],
    dtype: Annotated[
        str | None, Option(help="The type of the arithmetic; for shapes, float32 by default.")
    ] = None,
    device: Annotated[
        str | None, Option(help="cpu, cuda, cuda:N or emulator; by default a GPU, if usable.")
    ] = None,
    card: Annotated[
        str | None, Option(help=f"Plan for this card, with no GPU needed: {cards.NAMES}.")
    ] = None,
    strategy: Annotated[str | None, Option(help=f"Force this strategy: {settings.HELP}.")] = None,
    decimal: Decimal = None,
    skip_rows: SkipRows = None,
    skip_columns: SkipColumns = None,
) -> None:
    """Show how A @ B would be multiplied and why, without running it."""
    if card and device:
        raise ValueError("give --card or --device, not both")
    requested = named_dtype(dtype)
    forced = None if strategy is None else settings.parse_strategy(strategy)
    if shapes := as_shapes(a, b):
        x, y = (
            ArraySpec.dense(shape, FLOAT32 if requested is None else requested) for shape in shapes
        )
    else:
        readings = readings_of(2, decimal, skip_rows, skip_columns)
        arrays = load_operands((Path(a), Path(b)), requested, readings)
        x, y = (NUMPY.describe(NUMPY.plain(array)) for array in arrays)
    facts = (
        cards.named_card(card)
        if card
        else _facts(choose_device(device, [forced] if forced else []))
    )

    def job(is_forced: bool) -> Job:
        options = Options(dtype=requested, strategy=forced if is_forced else None)
        request = make_request(x, y, None, options)
        return CpuJob(request) if isinstance(facts, Cpu) else _PaperJob(request, facts)

    chosen = job(is_forced=True)
    problem = chosen.choice.problem
    lines = [repr(Plan(chosen, (None, None, None))), *_floors(problem, facts)]
    if forced:
        own = job(is_forced=False).choice
        lines.append(
            f"the planner's choice: {own.strategy.name}, about {format_seconds(own.seconds)}"
        )
    missed = getattr(forced, "_missed", None)
    if missed and problem.multiplications:
        lines.append(
            f"with no grid-stride loop it would miss {missed(problem, facts) or 'nothing'}"
        )
    print(*lines, sep="\n")


class _PaperJob(Job):
    """Planned from a card's facts alone."""

    def __init__(self, request: Request, gpu: Gpu) -> None:
        self.request, self.device_name = request, gpu.model
        self.choice, self._gpu = choose_for_gpu(request.problem(), gpu, request.strategy), gpu

    def others(self) -> list[tuple[str, float | str]]:
        return losers(self.choice, search(self.choice.problem, self._gpu, self.request.strategy))

    def run(self, a: Any, b: Any, out: Any, scalars: Scalars) -> Any:
        raise NotImplementedError


def _facts(device: str) -> Gpu | Cpu:
    from matmill.runtime.emulator import CARD

    if device == "cpu":
        return this_cpu()
    return CARD if device == "emulator" else open_gpu(gpu_index(device)).gpu


def _floors(problem: Problem, facts: Gpu | Cpu) -> Iterator[str]:
    from matmill.floors import floors

    small, full = (floors(problem, facts, full_range=hard) for hard in (False, True))
    size = format_bytes(problem.stored_bytes)
    yield f"memory floor: {format_seconds(full.memory)}, to move {size}"
    work = f"{format_seconds(full.arithmetic)}, for {problem.multiplications:,} multiply-adds"
    easier = f" ({format_seconds(small.arithmetic)} for 8-bit values)" if small != full else ""
    yield f"arithmetic floor: {work}{easier}"
