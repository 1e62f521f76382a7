"""Generated workloads, which find the cliffs between the tables' rows. A family is a type."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import product
from random import Random

from matmill.bench.orders import STRIDED
from matmill.bench.workloads import Workload, format_shape
from matmill.dtypes import DEVICE_DTYPES

_SIDES = (2, 3, 4, 5, 7, 8, 12, 16, 17, 23, 32, 33, 48, 64, 65, 96, 128, 129, 192, 256, 383, 512)
_SIZE_TYPES = ("int32", "float16", "float32", "float64")
_STRIDED_SIDES = (2, 3, 4, 8, 16, 23, 32)
_STRIDED_TYPES = ("int8", "float16", "float32", "float64")
# Every type, and the common ones more often.
_RANDOM_TYPES = (*DEVICE_DTYPES, *_SIZE_TYPES, "bfloat16", "float32", "int8", "int64")


def square_batches(on_gpu: bool) -> list[Workload]:
    """Batches of square matrices of each side, with the same amount of data in each."""
    total_bytes = (384 if on_gpu else 6) << 20
    workloads = []
    for name in _SIZE_TYPES:
        dtype = DEVICE_DTYPES[name]
        for side in _SIDES:
            shape = (round(total_bytes / (3 * side * side * dtype.itemsize)), side, side)
            workloads.append(Workload(name, f"{name}-{side}x{side}", dtype, dtype, shape, shape))
    return workloads


def strided_batches(on_gpu: bool) -> list[Workload]:
    """Tiny matrices that do not lie densely. On a GPU, each may take twice its floor."""
    operand_bytes, most = (96 << 20, 2) if on_gpu else (2 << 20, None)
    workloads = []
    for name, side, order in product(_STRIDED_TYPES, _STRIDED_SIDES, STRIDED):
        dtype = DEVICE_DTYPES[name]
        shape = (operand_bytes // (side * side * dtype.itemsize), side, side)
        row = Workload(name, f"{name}-{side}x{side}-{order}", dtype, dtype, shape, shape)
        workloads.append(replace(row, a_order=order, b_order=order, max_over_floor=most))
    return workloads


def random_cases(count: int, seed: int, on_gpu: bool) -> list[Workload]:
    """A case depends on the seed and its number alone, so it can be run again by itself."""
    most_bytes, most_work = (1 << 29, 1 << 36) if on_gpu else (1 << 24, 1 << 24)
    cases = []
    for number in range(count):
        random = Random(f"{seed} {number}")
        dtype, batched = random.choice(_RANDOM_TYPES), random.random() < 0.4
        # With the longer limit alone, hardly any case would be large in M, N and K at once.
        longest = random.choice((1 << 13, 1 << 20))
        case = _draw(random, dtype, batched, longest)
        while case.bytes_moved > most_bytes or math.prod(case.sizes) > most_work:
            case = _draw(random, dtype, batched, longest)
        cases.append(replace(case, name=f"{number}-{case.name}"))
    return cases


def _draw(random: Random, type_name: str, batched: bool, longest: int) -> Workload:
    def log_uniform(low: int, high: int) -> int:
        return int(low * (high / low) ** random.random())

    # Sizes that suit vector loads are common in practice, and are where the peers are best.
    step = random.choice((1, 16))
    drawn = [log_uniform(1, longest) for _ in range(3)]
    m, n, k = (size // step * step or size for size in drawn)
    a: tuple[int, ...] = (m, k)
    b: tuple[int, ...] = (k, n)
    if batched:
        count = log_uniform(2, 1 << 23)
        shared = random.choice(("a", "b", None, None))
        a, b = a if shared == "a" else (count, *a), b if shared == "b" else (count, *b)
    elif n == 1:
        b = (k,)
    elif m == 1:
        a = (k,)
    a_order, b_order = (random.choice("CCF") if len(shape) > 1 else "C" for shape in (a, b))
    dtype = DEVICE_DTYPES[type_name]
    widens = type_name == "int8" and random.random() < 0.5
    small = dtype.kind == "i" and random.random() < 0.5
    kind = type_name + ("-to-int32" if widens else "") + ("-small" if small else "")
    name = f"{kind}-{format_shape(a)}{a_order}@{format_shape(b)}{b_order}".replace("C", "")
    out_dtype = DEVICE_DTYPES["int32"] if widens else dtype
    values = "small" if small else "full"
    return Workload(type_name, name, dtype, out_dtype, a, b, values, a_order, b_order)
