"""The rows that follow the table. Each stages a trial with rivals of its own."""

from __future__ import annotations

from typing import Any

from matmill.bench.programs import Products, WholeProgram
from matmill.bench.scenarios import each, exact, files, host, shapes
from matmill.bench.trial import Scenario
from matmill.bench.workloads import Workload
from matmill.dtypes import DEVICE_DTYPES
from matmill.problem import Shape

_CHOICE_SIDES = (4, 64, 256, 1024, 2048, 8192)


def scenarios(on_gpu: bool) -> list[Workload]:
    side = 4096 if on_gpu else 1000
    square = side, side
    modulus, target = (exact.beside_cupy, 2) if on_gpu else (exact.beside_flint, 1.5)
    exact_rows = [
        _row(f"modulus-{side}", modulus, "int32", square, target, modulus=2**31 - 1),
        _row(f"overflow-{side}", exact.overflow, "int32", square, 1 / 1.3, values="small"),
    ]
    if not on_gpu:
        return [*exact_rows, _row("csv-2000", files.load_csv, "float64", (2000, 2000), 1)]
    return [
        _row("each-4x4-shared", each.shared, "float32", (10_000, 4, 4), 2.5, b_shape=(4, 4)),
        _row("each-8-to-200", each.pairs, "float32", (1000, 200, 200), 1.7),
        *exact_rows,
        _row("round-trip-4096", host.round_trip, "int32", square, 2),
        *(
            _row(f"auto-{name}-{n}", host.choice_of_device, dtype, (n, n), 1 / 1.2)
            for name, dtype in (("i32", "int32"), ("f32", "float32"))
            for n in _CHOICE_SIDES
        ),
        _row("limit-16384", host.memory_limit, "int32", (16384, 16384), 1 / 2),
        *_changing_shapes(),
    ]


def _changing_shapes() -> list[Workload]:
    tokens, square, small = (256, 4096), (4096, 4096), (64, 64)
    return [
        _program("first-seen", shapes.transformer, "bfloat16", tokens, square, 2),
        _row(
            "2048-shapes",
            shapes.round_and_round,
            "bfloat16",
            (512, 4096),
            0.7,
            b_shape=square,
            peer="torch",
        ),
        _program(
            "empty-cache", shapes.transformer, "bfloat16", tokens, square, 0.33, starts_empty=True
        ),
        _program("attention", shapes.attention, "bfloat16", (32, 1, 128), (32, 128, 1152), 0.6),
        _program(
            "random-100",
            shapes.random_sides,
            "float32",
            square,
            square,
            None,
            starts_empty=True,
            most_compiling=1 / 3,
        ),
        _program(
            "first-i32",
            shapes.one_product,
            "int32",
            square,
            square,
            2,
            starts_empty=True,
            peer="cupy",
        ),
        _row("parameter", shapes.parameter, "float32", small, 0.9, peer="torch"),
        _row("backward", shapes.backward, "float32", small, 0.5, peer="torch"),
    ]


def _program(
    name: str, products: Products, dtype: str, a: Shape, b: Shape, target: float | None, **rest: Any
) -> WholeProgram:
    element = DEVICE_DTYPES[dtype]
    return WholeProgram(
        "shapes", name, element, element, a, b, min_speedup=target, products=products, **rest
    )


def _row(name: str, stage: Any, dtype: str, shape: Shape, target: float, **rest: Any) -> Scenario:
    """Its family is its stage's module."""
    family, element = stage.__module__.rpartition(".")[2], DEVICE_DTYPES[dtype]
    rest.setdefault("b_shape", shape)
    return Scenario(family, name, element, element, shape, min_speedup=target, stage=stage, **rest)
