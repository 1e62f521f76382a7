"""`matmill power`"""

from __future__ import annotations

from typing import Annotated

from typer import Argument

import matmill
from matmill.chains import check_square
from matmill.cli import inputs, multiply


def power(
    a: multiply.First,
    n: Annotated[int, Argument(metavar="N", min=0, help="The exponent: 0 or more, of any size.")],
    output: multiply.Output = None,
    dtype: multiply.Type = None,
    modulus: multiply.Modulus = None,
    overflow: multiply.Overflow = multiply.OnOverflow.RAISE,
    device: multiply.Device = None,
    strategy: multiply.Strategy = None,
    memory_limit: multiply.MemoryLimit = None,
    decimal: inputs.Decimal = None,
    skip_rows: inputs.SkipRows = None,
    skip_columns: inputs.SkipColumns = None,
) -> None:
    """Raise a square matrix, or each in a batch, to the power N."""
    options = multiply.options_of(dtype, modulus, overflow, device, strategy, memory_limit)
    readings = inputs.readings_of(1, decimal, skip_rows, skip_columns)
    wraps = overflow == multiply.OnOverflow.WRAP
    arrays = inputs.load_operands([a], options["dtype"], readings, modulus, wraps)
    shape = arrays[0].shape
    check_square(shape)
    multiply.deliver(
        lambda **x: matmill.matrix_power(arrays[0], n, **x), arrays, shape, options, output
    )
