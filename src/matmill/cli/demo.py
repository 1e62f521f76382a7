"""`matmill demo`"""

from __future__ import annotations

import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer
from numpy.typing import NDArray

import matmill
from matmill.cli.inputs import choose_device
from matmill.cli.output import exit_for, note, print_table, side_by_side
from matmill.errors import format_seconds

_SIDE, _EMULATOR_SIDE, _GPU_SIDE = 1000, 100, 10_000


class Example(NamedTuple):
    name: str
    a: NDArray[Any]
    b: NDArray[Any]
    product: NDArray[Any]


def demo(
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda, cuda:N or emulator; by default, the faster.")
    ] = None,
) -> None:
    """Multiply and check some examples, timed beside NumPy."""
    examples = [*small_examples(), _constants(_EMULATOR_SIDE if device == "emulator" else _SIDE)]
    first = examples[0]
    shown = matmill.matmul(first.a, first.b, device=device)
    note(side_by_side(first.a, "@", first.b, "=", shown) + "\n")
    rows = [_run(example, device) for example in examples]
    if (gpu := choose_device(device)).startswith("cuda"):
        try:
            rows.append(_run(_constants(_GPU_SIDE), gpu))
        except MemoryError as error:
            note(f"left out the largest example: {error}")
    print_table(("example", "device", "strategy", "matmill", "numpy", "check"), rows)
    exit_for([row[-1] for row in rows])


def small_examples() -> Iterator[Example]:
    a = np.array([[1, 2, 3], [4, 5, 6], [6, 8, 9], [10, 11, 12], [13, 14, 15]], float)
    b = np.array([[1, 2], [3, 4], [5, 6]], float)
    product = np.array([[22, 28], [49, 64], [75, 98], [103, 136], [130, 172]], float)
    yield Example("float64 5x3 @ 3x2", a, b, product)
    yield Example("the same in column-major", np.asfortranarray(a), np.asfortranarray(b), product)
    rows = np.array([[1, 1, 1], [2, 2, 2], [3, 3, 3]])
    yield Example("int64 3x3 @ vector", rows, np.array([1, 2, 3]), np.array([6, 12, 18]))
    batch = np.arange(160, dtype=np.int32).reshape(10, 4, 4)
    shared = np.arange(-8, 8, dtype=np.int32).reshape(4, 4)
    yield Example("ten int32 4x4 @ one 4x4", batch, shared, np.einsum("bik,kj", batch, shared))


def _constants(side: int) -> Example:
    twos, threes = (np.full((side, side), value, np.int32) for value in (2, 3))
    product = np.broadcast_to(np.int32(6 * side), (side, side))
    return Example(f"int32 {side}x{side}: 2s @ 3s", twos, threes, product)


def _run(example: Example, device: str | None) -> tuple[str, ...]:
    name, a, b, product = example
    multiply = partial(matmill.matmul, a, b, device=device)
    multiply()  # Compiles whatever it needs.
    ours = _time(multiply)
    is_right = np.array_equal(multiply(), product)
    plan = matmill.plan(a, b, device=device)
    # NumPy would take a good part of an hour over the largest.
    numpy = _time(partial(np.matmul, a, b)) if len(a) <= _SIDE else "not run"
    return name, plan.device, plan.strategy, ours, numpy, "ok" if is_right else "wrong"


def _time(call: Callable[[], Any]) -> str:
    """The best of a few calls, or of one if it is slow."""
    times = [timeit.timeit(call, number=1)]
    while len(times) < 5 and sum(times) < 0.3:
        times.append(timeit.timeit(call, number=1))
    return format_seconds(min(times))
