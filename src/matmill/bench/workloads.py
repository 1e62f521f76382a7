"""What the benchmark multiplies: descriptions of products, and the two tables of them."""

from __future__ import annotations

import csv
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from matmill.bench.orders import touched_bytes
from matmill.dtypes import DEVICE_DTYPES, DType
from matmill.problem import Shape


@dataclass(frozen=True)
class Workload:
    """Each operand is a vector, a matrix, or a batch of matrices along one axis."""

    family: str
    name: str
    dtype: DType
    out_dtype: DType
    a_shape: Shape
    b_shape: Shape
    values: str = "full"  # Or "small": signed integers within ±100.
    a_order: str = "C"  # See orders.py.
    b_order: str = "C"
    min_speedup: float | None = None
    max_over_floor: float | None = None
    modulus: int | None = None  # With one, the values are residues.
    most_compiling: float | None = None  # A target: the share of its calls that compile a kernel.
    peer: str = ""  # A library that it cannot run without.

    @property
    def widened(self) -> DType | None:
        """The `dtype=` that the product needs, if any."""
        return None if self.out_dtype == self.dtype else self.out_dtype

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """The number of products, then M, N and K."""
        a, b = self.a_shape, self.b_shape
        m, n = a[-2] if len(a) > 1 else 1, b[-1] if len(b) > 1 else 1
        return math.prod(a[:-2] or b[:-2]), m, n, a[-1]

    @property
    def out_shape(self) -> Shape:
        a, b = self.a_shape, self.b_shape
        return (a[:-2] or b[:-2]) + a[-2:-1] + (b[-1:] if len(b) > 1 else ())

    @property
    def bytes_moved(self) -> int:
        """Both operands and the result, once."""
        operands = (self.a_shape, self.a_order), (self.b_shape, self.b_order)
        read = sum(touched_bytes(*operand, self.dtype.itemsize) for operand in operands)
        return read + math.prod(self.out_shape) * self.out_dtype.itemsize


def format_shape(shape: Shape) -> str:
    return "x".join(map(str, shape))


def table(on_gpu: bool) -> list[Workload]:
    path = Path(__file__).with_name("workloads.csv" if on_gpu else "workloads-cpu.csv")
    rows = csv.DictReader(path.read_text(encoding="utf-8").splitlines())
    return [
        Workload(
            family=row["family"],
            name=row["name"],
            dtype=DEVICE_DTYPES[row["dtype"]],
            out_dtype=DEVICE_DTYPES[row["out_dtype"]],
            a_shape=tuple(map(int, row["a_shape"].split("x"))),
            b_shape=tuple(map(int, row["b_shape"].split("x"))),
            values=row["values"],
            a_order=row["a_order"],
            min_speedup=float(row["min_speedup"]) if row["min_speedup"] else None,
            max_over_floor=float(row["max_over_floor"]) if row["max_over_floor"] else None,
        )
        for row in rows
    ]


def select(workloads: list[Workload], patterns: Sequence[str]) -> list[Workload]:
    """Those whose family or name matches any of the globs; with no globs, all."""

    def matches(workload: Workload, pattern: str) -> bool:
        return fnmatchcase(workload.family, pattern) or fnmatchcase(workload.name, pattern)

    for pattern in patterns:
        if not any(matches(workload, pattern) for workload in workloads):
            families = ", ".join(dict.fromkeys(workload.family for workload in workloads))
            raise ValueError(
                f"no row matches {pattern!r}: give a family ({families}), "
                f"a name such as {workloads[0].name}, or a glob"
            )
    return [w for w in workloads if not patterns or any(matches(w, p) for p in patterns)]
