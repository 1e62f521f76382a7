"""What the user has said about a check, read and refused before any work starts."""

from __future__ import annotations

import ast
import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

from matmill.options import parse_budget

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "ceil": math.ceil,
    "floor": math.floor,
    "min": min,
    "max": max,
}
_MOST_ELEMENTS = 1 << 28
_LONGEST_ARITHMETIC = 200  # This bounds its depth, and the size of every number on the way.
_STRAY = re.compile(r"[^\w\s+\-*/%(),.]")
_KERNEL = re.compile(r"[\w:]+\s*(<[\w\s:,<>()*+\-/.]*>)?")


class Size(NamedTuple):
    m: int
    k: int
    n: int
    batch: int = 1

    @property
    def names(self) -> dict[str, int]:
        return {"M": self.m, "K": self.k, "N": self.n, "batch": self.batch}

    @property
    def multiplications(self) -> int:
        return math.prod(self)

    def __str__(self) -> str:
        return f"{self.batch} of " * (self.batch > 1) + f"{self.m}×{self.k}×{self.n}"


@dataclass(frozen=True)
class Settings:
    kernel: str | None = None
    block: tuple[int, int, int] | None = None
    grid: str | None = None
    shared: str | None = None
    sizes: tuple[Size, ...] = ()
    roles: tuple[tuple[str, str], ...] = ()
    layout: tuple[bool, bool, bool] | None = None  # Whether A, B and C are column-major.
    defines: tuple[str, ...] = ()
    includes: tuple[str, ...] = ()
    sources: tuple[str, ...] = ()
    arguments: tuple[str, ...] = ()
    timeout: float = 300
    memory_limit: int = 4 << 30
    uses_gpu: bool = True


def evaluate(text: str, names: Mapping[str, int]) -> list[int]:
    """Arithmetic with commas between. `/` rounds as in C, except inside ceil or floor."""

    def value(node: ast.expr, is_exact: bool = False) -> Any:
        match node:
            case ast.Constant(value=int(number)) if not isinstance(number, bool):
                return Fraction(number)
            case ast.Name(id=name) if name in names:
                return Fraction(names[name])
            case ast.BinOp() if type(node.op) in _OPERATORS:
                sides = value(node.left, is_exact), value(node.right, is_exact)
                result = _OPERATORS[type(node.op)](*sides)
                return Fraction(result if is_exact else int(result))
            case ast.Call(func=ast.Name(id=name)) if name in _FUNCTIONS:
                is_exact |= name in ("ceil", "floor")
                return Fraction(_FUNCTIONS[name](*(value(x, is_exact) for x in node.args)))
        raise SyntaxError(f"{ast.unparse(node)} is unknown")

    try:
        if len(text) > _LONGEST_ARITHMETIC:
            raise SyntaxError(f"it has over {_LONGEST_ARITHMETIC} characters")
        if stray := _STRAY.search(text):
            raise SyntaxError(f"{stray[0]!r} is unknown")
        tree = ast.parse(text.strip(), mode="eval").body
        parts = tree.elts if isinstance(tree, ast.Tuple) and tree.elts else [tree]
        values = [int(value(x)) for x in parts]
        if max(map(abs, values)) >= 2**63:
            raise OverflowError("it does not fit in 64 bits")
    except (SyntaxError, TypeError, ArithmeticError, RecursionError) as error:
        why = "it divides by zero" if isinstance(error, ZeroDivisionError) else error.args[0]
        raise ValueError(
            f"cannot work out {text[:_LONGEST_ARITHMETIC]!r} ({why}): use {', '.join(names)}, "
            "whole numbers, + - * /, ceil, floor, min and max"
        ) from None
    return values


def evaluate_one(text: str, names: Mapping[str, int]) -> int:
    value, *more = evaluate(text, names)
    if more:
        raise ValueError(f"{text!r} should be one number")
    return value


def is_count(text: str) -> bool:
    """Whether it is a positive whole number that 64 bits hold."""
    return bool(re.fullmatch(r"[0-9]{1,18}", text) and int(text))


def _numbers(given: Any, what: str, counts: Sequence[int], example: str) -> list[int]:
    text = "x".join(map(str, given)) if isinstance(given, tuple | list) else str(given)
    parts = [x.strip() for x in re.split("[x×,X]", text)]
    if len(parts) not in counts or not all(map(is_count, parts)):
        raise ValueError(f"the {what} {text!r} is not like {example}")
    return list(map(int, parts))


def _size(given: Any) -> Size:
    example = "64x32x48, which is MxKxN, or 10x4x4x4 for a batch"
    numbers = _numbers(given, "size", (1, 3, 4), example)
    *batch, m, k, n = numbers * 3 if len(numbers) == 1 else numbers
    return within_limit(Size(m, k, n, *batch))


def within_limit(size: Size) -> Size:
    m, k, n, batch = size
    if batch * max(m * k, k * n, m * n) > _MOST_ELEMENTS:
        raise ValueError(
            f"the size {size} is too large: a matrix may have {_MOST_ELEMENTS:,} elements"
        )
    return size


def _layout(given: Any) -> tuple[bool, bool, bool]:
    words = given.split(",") if isinstance(given, str) else list(given)
    orders = [x.strip().lower().removesuffix("-major") for x in words]
    if len(orders) not in (1, 3) or not set(orders) <= {"row", "col", "column"}:
        raise ValueError(
            f"the layout {given!r} is not like row, col, or row,col,row for A, B and C"
        )
    a, b, c = (order != "row" for order in orders * (3 // len(orders)))
    return a, b, c


def _listed(given: Any) -> list[Any]:
    """One thing, or several."""
    if isinstance(given, Mapping):
        return [name if value is None else f"{name}={value}" for name, value in given.items()]
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def parse_settings(
    *,
    kernel: str | None = None,
    block: Any = None,
    grid: Any = None,
    shared: int | str | None = None,
    size: Any = (),
    roles: Any = (),
    layout: Any = None,
    defines: Any = (),
    includes: Any = (),
    sources: Any = (),
    arguments: Any = (),
    timeout: float = Settings.timeout,
    memory_limit: int | str | None = None,
    gpu: bool = True,
) -> Settings:
    sizes = _listed(size)
    is_one_size = isinstance(size, tuple) and sizes and all(isinstance(x, int) for x in sizes)
    pairs = [x.partition("=") for each in _listed(roles) for x in re.split(r",(?=[\w. ]+=)", each)]
    if not all(name.strip() and role.strip() for name, _, role in pairs):
        raise ValueError("a role is a parameter's name and what it is, as in out=C or width=N")
    if kernel is not None and not _KERNEL.fullmatch(kernel.strip()):
        raise ValueError(f"the kernel {kernel!r} is not a name such as gemm or 'gemm<float,32>'")
    for define in (defined := tuple(map(str, _listed(defines)))):
        if not re.fullmatch(r"[A-Za-z_]\w*(=[^\n\r\0]*)?", define):
            raise ValueError(f"the macro {define!r} is not like NAME or NAME=VALUE")
    if not timeout > 0:
        raise ValueError(f"the timeout must be a positive number of seconds, not {timeout}")
    threads = [] if block is None else _numbers(block, "block", (1, 2, 3), "256 or 16x16")
    x, y, z, *_ = *threads, 1, 1, 1
    if grid is not None:
        grid = re.sub(r"(?<=\d)[x×](?=\d)", ",", ",".join(map(str, _listed(grid))))
    return Settings(
        kernel and kernel.strip(),
        None if block is None else (x, y, z),
        grid,
        None if shared is None else str(shared),
        tuple(map(_size, [size] if is_one_size else sizes)),
        tuple((name.strip(), role.strip()) for name, _, role in pairs),
        None if layout is None else _layout(layout),
        defined,
        includes=tuple(map(str, _listed(includes))),
        sources=tuple(map(str, _listed(sources))),
        arguments=tuple(map(str, _listed(arguments))),
        timeout=timeout,
        memory_limit=parse_budget(memory_limit) or Settings.memory_limit,
        uses_gpu=gpu,
    )
