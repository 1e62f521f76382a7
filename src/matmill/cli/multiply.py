"""`matmill multiply`, and the options and output that `matmill power` shares."""

from __future__ import annotations

import enum
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from typer import Argument, Option

import matmill
from matmill import files
from matmill.api import MatmulOptions
from matmill.chains import chain_dtype, chain_shape
from matmill.cli import inputs, settings
from matmill.cli.output import note
from matmill.cli.progress import progress_bar
from matmill.dtypes import is_bfloat16
from matmill.files.source import PIPE
from matmill.options import parse_budget
from matmill.problem import Shape, result_shape

_MOST_SHOWN = 1000


class OnOverflow(enum.StrEnum):
    RAISE = "raise"
    WRAP = "wrap"


First = Annotated[
    Path,
    Argument(
        metavar="A",
        help="A .npy, .npz:NAME, .safetensors:NAME, .mtx or CSV-like file, or - for a pipe.",
    ),
]
Output = Annotated[
    Path | None,
    Option("--output", "-o", help="Write the product to this file, of any of those kinds."),
]
Type = Annotated[str | None, Option(help="The type of the arithmetic, such as int32 or float32.")]
Modulus = Annotated[
    int | None,
    Option(metavar="M", min=2, max=2**64 - 1, help="Reduce the true integer result to [0, M)."),
]
Overflow = Annotated[
    OnOverflow, Option(help="Where an integer does not fit its type: stop, or wrap as NumPy does.")
]
Device = Annotated[
    str | None, Option(help="cpu, cuda, cuda:N or emulator; by default, whichever is faster.")
]
Strategy = Annotated[str | None, Option(help=f"Force this strategy: {settings.HELP}.")]
MemoryLimit = Annotated[
    str | None,
    Option(metavar="SIZE", help="Work in panels that need at most this much memory, such as 2GiB."),
]


def multiply(
    a: First,
    others: Annotated[list[Path], Argument(metavar="B...", help="One or more, likewise.")],
    output: Output = None,
    transpose_a: Annotated[bool, Option("--transpose-a", help="Use A's transpose.")] = False,
    transpose_b: Annotated[bool, Option("--transpose-b", help="Use B's transpose.")] = False,
    dtype: Type = None,
    modulus: Modulus = None,
    overflow: Overflow = OnOverflow.RAISE,
    device: Device = None,
    strategy: Strategy = None,
    memory_limit: MemoryLimit = None,
    decimal: inputs.Decimal = None,
    skip_rows: inputs.SkipRows = None,
    skip_columns: inputs.SkipColumns = None,
) -> None:
    """Multiply the matrices in two files, A @ B, or in more, in the cheapest order."""
    options = options_of(dtype, modulus, overflow, device, strategy, memory_limit)
    readings = inputs.readings_of(1 + len(others), decimal, skip_rows, skip_columns)
    wraps = overflow == OnOverflow.WRAP
    arrays = inputs.load_operands((a, *others), options["dtype"], readings, modulus, wraps)
    for index, is_transposed in enumerate((transpose_a, transpose_b)):
        if is_transposed and arrays[index].ndim > 1:
            arrays[index] = arrays[index].mT
    shapes = [x.shape for x in arrays]
    if len(arrays) == 2:  # These alone may be batches.
        deliver(
            lambda **x: matmill.matmul(*arrays, **x), arrays, result_shape(*shapes), options, output
        )
    else:
        deliver(
            lambda **x: matmill.multi_dot(arrays, **x), arrays, chain_shape(shapes), options, output
        )


def options_of(
    dtype: str | None,
    modulus: int | None,
    overflow: OnOverflow,
    device: str | None,
    strategy: str | None,
    memory_limit: str | None,
) -> MatmulOptions:
    return {
        "dtype": inputs.named_dtype(dtype),
        "modulus": modulus,
        "overflow": overflow.value,
        "device": device,
        "strategy": None if strategy is None else settings.parse_strategy(strategy),
        "memory_limit": parse_budget(memory_limit),
    }


def deliver(
    compute: Callable[..., Any],
    operands: list[NDArray[Any]],
    shape: Shape,
    options: MatmulOptions,
    output: Path | None,
) -> None:
    """Shows or saves a result. An output that cannot take it is refused before the work.

    Empties `operands`, which must be the only hold on them: the output may be a mapped one.
    """
    dtypes = [x.dtype for x in operands]
    result = options["dtype"] or chain_dtype(dtypes, options)

    def product(out: NDArray[Any] | None) -> NDArray[Any]:
        with progress_bar():
            values = np.asarray(compute(out=out, **options))
        operands.clear()
        return values

    if output is None and sys.stdout.isatty():
        _show(product(None))
    else:
        files.save_computed(output or PIPE, shape, result, product)


def _show(product: NDArray[Any]) -> None:
    shown = product.astype(np.float32) if is_bfloat16(product.dtype) else product
    print(np.array2string(shown, floatmode="unique", threshold=_MOST_SHOWN))
    if product.size > _MOST_SHOWN:
        note(f"{product.dtype} {product.shape}; for all of it, pass -o FILE or redirect the output")
