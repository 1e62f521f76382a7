"""How fast cards multiply, for estimates.

The strategies' costs in clocks were fitted to their times on an H100, over the shapes of
`matmill bench --random` and `--sizes`. They are right to about 20%.
"""

from __future__ import annotations

from matmill.devices.program import Gpu
from matmill.dtypes import HALVES, DType, accumulator
from matmill.problem import Problem

_FULL_FLOAT64 = ((8, 0), (9, 0), (10, 0))  # Other cards have two float64 units to an SM.


def overlapped(*times: float) -> float:
    """Of things that happen together: the longest, and more where another comes close to it."""
    return float(sum(time**3 for time in times) ** (1 / 3))


def bytes_in_turn(p: Problem, gpu: Gpu) -> int:
    """What goes to and from memory where the matrices are taken one after another.

    A broadcast operand that outgrows the cache is read again for each of them.
    """
    operands = (
        x.stored_bytes
        * (p.count // x.distinct if x.stored_bytes / x.distinct > gpu.l2_bytes else 1)
        for x in (p.a, p.b)
    )
    return sum(operands) + p.out.stored_bytes


def multiplies_per_clock(dtype: DType, gpu: Gpu) -> float:
    """An SM's multiply-adds on ordinary cores."""
    single = 64 if gpu.capability <= (8, 0) else 128
    double = single / 2 if gpu.capability in _FULL_FLOAT64 else 2
    return {
        "uint32": 64,
        "uint64": 21,
        "void256": 4,
        "float32": single,
        "float64": double,
        "complex64": single / 4,
        "complex128": double / 4,
    }[accumulator(dtype).name]


def tensor_bytes_per_clock(gpu: Gpu) -> int:
    """An SM's int8 multiply-adds a clock on tensor cores; a type n bytes wide gets 1/n of it."""
    return {(8, 0): 2048, (9, 0): 4096, (10, 0): 4096}.get(gpu.capability, 1024)


def cublas_rate(dtype: DType, gpu: Gpu, allows_tf32: bool) -> float:
    """Multiply-adds a second on large aligned products."""
    if dtype in HALVES or (allows_tf32 and gpu.capability >= (8, 0)):
        peak = tensor_bytes_per_clock(gpu) * gpu.multiprocessors * gpu.clock / dtype.itemsize
        return 0.75 * peak / (2 if dtype.kind == "c" else 1)
    return (0.75 if _doubles_on_tensor_cores(dtype, gpu) else 0.68) * unsplit_peak_rate(dtype, gpu)


def unsplit_peak_rate(dtype: DType, gpu: Gpu) -> float:
    """Multiply-adds a second, with no cutting into limbs or pieces."""
    each_clock = multiplies_per_clock(dtype, gpu) * (1 + _doubles_on_tensor_cores(dtype, gpu))
    return each_clock * gpu.multiprocessors * gpu.clock


def _doubles_on_tensor_cores(dtype: DType, gpu: Gpu) -> bool:
    return dtype.name in ("float64", "complex128") and gpu.capability in ((8, 0), (9, 0))
