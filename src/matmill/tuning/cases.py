"""The products that are timed, and the file that holds their timings."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import random
from pathlib import Path
from typing import Any, NamedTuple

from matmill import strategies
from matmill.dtypes import DEVICE_DTYPES
from matmill.kernels.tuned import Candidate, TunedStrategy, candidates
from matmill.options import DEFAULTS
from matmill.problem import ArraySpec, Problem
from matmill.run.job import make_request
from matmill.runtime.program import Gpu
from matmill.strategy import UnsuitableError

_TYPES = ("float16",) * 4 + ("float32",) * 4 + ("int32", "int8", "float64") * 2
_RARE_TYPES = ("bool", "int16", "int64", "int64", "complex64", "complex64", "complex128")
_MOST_BYTES = 1 << 30


class Case(NamedTuple):
    dtype: str
    matrices: int
    m: int
    k: int
    n: int
    orders: str = "CC"  # Of A and B. F is column-major.
    shares_b: bool = False
    shares_a: bool = False

    def arrays(self) -> tuple[ArraySpec, ArraySpec]:
        dtype = DEVICE_DTYPES[self.dtype]

        def array(count: int, rows: int, cols: int, order: str) -> ArraySpec:
            steps = (cols, 1) if order == "C" else (1, rows)
            strides = tuple(step * dtype.itemsize for step in (rows * cols, *steps))
            return ArraySpec((count, rows, cols), strides, dtype)

        a = array(1 if self.shares_a else self.matrices, self.m, self.k, self.orders[0])
        return a, array(1 if self.shares_b else self.matrices, self.k, self.n, self.orders[1])

    def problem(self) -> Problem:
        return _problem(self)

    def candidates(self, gpu: Gpu, strategy: str | None = None) -> dict[str, Candidate]:
        """Of one strategy or of all, by the names that they are recorded under."""
        p, found = self.problem(), list[Candidate]()
        for x in strategies.AUTOMATIC:
            if isinstance(x, TunedStrategy) and strategy in (None, x.name):
                try:
                    found += candidates(x, p, gpu)
                except UnsuitableError:
                    continue
        return {name_of(candidate): candidate for candidate in found}


@functools.cache
def _problem(case: Case) -> Problem:
    return make_request(*case.arrays(), None, DEFAULTS).problem().folded()


def name_of(candidate: Candidate) -> str:
    return f"{candidate.strategy.name} {candidate.variant.name}/{candidate.splits}"


def draw_cases(count: int, seed: int) -> list[Case]:
    """Single products, batches, skinny shapes and a language model's, in few enough layouts."""
    draw, cases = random.Random(seed), list[Case]()

    def side(least: int, most: int, is_aligned: bool) -> int:
        size = round(math.exp(draw.uniform(math.log(least), math.log(most))))
        return size if size < 16 else size // 16 * 16 if is_aligned else size | 1

    while len(cases) < count:
        dtype = draw.choice(_TYPES if draw.random() < 0.8 else _RARE_TYPES)
        is_common = dtype in ("float16", "float32")
        orders = draw.choice(("CC", "CC", "CF", "FC")) if is_common else "CC"
        is_aligned, kind, matrices = draw.random() < 0.6, draw.random(), 1
        sides = [(32, 8192)] * 3
        if kind < 0.1:
            dtype, orders, is_aligned = "float16", "CF", True
            sides = [(1, 2048), (1024, 16384), (1024, 16384)]
        elif kind < 0.35:
            sides = [(1, 32), draw.choice([(1, 32), (32, 8192)]), (1024, 1 << 22)]
            draw.shuffle(sides)
        elif kind < 0.65:
            matrices = side(4, 1 << 20, False)
            sides = [draw.choice([(2, 40), (24, 160), (24, 160), (100, 600)])] * 3
        m, k, n = (side(*span, is_aligned) for span in sides)
        case = Case(dtype, matrices, m, k, n, orders, matrices > 1 and draw.random() < 0.1)
        p = case.problem()
        if 1 << 20 <= p.stored_bytes <= _MOST_BYTES and p.multiplications <= 1 << 37:
            cases.append(case)
    return cases


@dataclasses.dataclass
class Timings:
    """In seconds: the host's for a call, and the device's for each candidate of each case."""

    gpu: Gpu
    host: list[tuple[int, bool, float]]  # By launches, and whether cuBLAS is called.
    device: dict[Case, dict[str, float]]

    @classmethod
    def load(cls, path: Path) -> Timings:
        head, *rows = map(json.loads, path.read_text("utf-8").splitlines())
        facts: Any = {k: tuple(x) if isinstance(x, list) else x for k, x in head["gpu"].items()}
        device = {Case(*case): {k: us / 1e6 for k, us in times.items()} for case, times in rows}
        return cls(Gpu(**facts), [(n, cublas, us / 1e6) for n, cublas, us in head["host"]], device)

    def save(self, path: Path) -> None:
        """As lines of JSON, in microseconds."""
        host = [(n, cublas, round(1e6 * seconds, 2)) for n, cublas, seconds in self.host]
        lines: list[object] = [{"gpu": dataclasses.asdict(self.gpu), "host": host}]
        for case, times in self.device.items():
            lines.append((case, {k: float(f"{1e6 * x:.4g}") for k, x in times.items()}))
        text = (json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
        path.write_text("".join(text), "utf-8")
