"""The rows that follow the table. Each stages a trial with rivals of its own."""

from __future__ import annotations

from typing import Any

from matmill.bench.programs import Products, WholeProgram
from matmill.bench.scenarios import cards, drop_in, each, exact, files, formats, host, shapes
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
    layer: Any = {"b_shape": square, "family": "tuned", "peer": "torch"}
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
        *_in_programs(),
        *_formats_and_cards(),
        _row("worst-layer", shapes.worst_layer, "bfloat16", (2048, 4096), 0.9, **layer),
    ]


def _in_programs() -> list[Workload]:
    def row(
        name: str, stage: Any, dtype: str, shape: Shape, target: float, **rest: Any
    ) -> Scenario:
        return _row(name, stage, dtype, shape, target, peer="torch", **rest)

    experts: Any = {"b_shape": (128, 2048, 1536)}
    return [
        row("enabled-i32-4096", drop_in.enabled, "int32", (4096, 4096), 5),
        row("enabled-bf16-64", drop_in.enabled, "bfloat16", (64, 64), 0.6),
        row("enabled-training", drop_in.training, "float32", (8, 1024, 1024), 1),
        row("einsum-elements", drop_in.elements, "float64", (2_000_000, 4, 4), 5),
        row("tensordot-c64", drop_in.permuted, "complex64", (3025, 3025), 1.7),
        row("conjugate-c128", drop_in.conjugate, "complex128", (1_000_000, 32), 0.95),
        row("gram-f64", drop_in.gram, "float64", (8192, 8192), 1.6),
        row("gram-bf16", drop_in.gram, "bfloat16", (8192, 8192), 1.6),
        row("experts-grouped", drop_in.grouped, "bfloat16", (32768, 2048), 0.95, **experts),
        row("experts-each", drop_in.each, "bfloat16", (32768, 2048), 1.3, **experts),
        *(
            row(
                f"invariant-{m}",
                drop_in.invariant,
                "bfloat16",
                (m, 4096),
                0.8,
                b_shape=(4096, 4096),
            )
            for m in (1, 16, 4096)
        ),
    ]


def _formats_and_cards() -> list[Workload]:
    large, square = (16384, 16384), (4096, 4096)
    residues: Any = {"family": "residues", "peer": "torch"}
    return [
        _row("f64-long-tails", formats.long_tails, "float64", (8192, 8192), 0.8, **residues),
        _row(
            "f32-subnormal",
            formats.gaussian_kernel,
            "float32",
            (8192, 8192),
            0.95,
            b_shape=(8192, 2048),
            **residues,
        ),
        _row("bool-16384", formats.beside_int8, "bool", large, 5, family="bits"),
        _row("modulus-2", formats.beside_int8, "int8", large, 4, modulus=2, family="bits"),
        _row("modulus-251", formats.small_modulus, "int32", square, 25, family="bits"),
        _row("cublas-f16-odd", cards.on_cublas, "float16", (4097, 4099), 2.5, b_shape=(4099, 4095)),
        _row("mma-f32-8192", cards.on_mma, "float32", (8192, 8192), 1.2),
        _row("mma-i32-4096", cards.on_mma, "int32", square, 3.6),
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
    """By default its family is its stage's module."""
    family = rest.pop("family", stage.__module__.rpartition(".")[2].replace("_", "-"))
    element = DEVICE_DTYPES[dtype]
    rest.setdefault("b_shape", shape)
    return Scenario(family, name, element, element, shape, min_speedup=target, stage=stage, **rest)
