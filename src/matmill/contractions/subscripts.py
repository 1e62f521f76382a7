"""From einsum's subscripts and shapes to a sequence of contractions, by opt_einsum."""

from __future__ import annotations

import operator
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from matmill.arrays.operations import cached_if_known
from matmill.problem import Shape

_LETTERS = string.ascii_uppercase + string.ascii_lowercase


class Input(NamedTuple):
    """How an operand loses its repeated labels, and its axes of one. A label is one character."""

    diagonals: tuple[tuple[int, int], ...]  # Each pair of axes becomes the last axis.
    shape: Shape | None  # After that, if it had any axis of one.
    labels: str


class Path(NamedTuple):
    inputs: tuple[Input, ...]
    #: Each takes the operands at two positions from the list, and appends their contraction.
    #: That keeps these labels.
    steps: tuple[tuple[int, int, str], ...]
    labels: str  # Of the result.
    shape: Shape
    output: str  # The same two, without the axes of one.
    output_shape: Shape


def split_arguments(arguments: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """The subscripts and the operands, from either of NumPy's two forms."""
    if isinstance(arguments[0], (str, bytes)):
        text = arguments[0]
        return text.decode() if isinstance(text, bytes) else text, arguments[1:]
    if len(arguments) < 2:
        raise ValueError("must provide at least an operand and a subscripts list to einsum")
    inputs = ",".join(map(_spelt, arguments[1::2]))
    has_output = len(arguments) % 2
    return inputs + (f"->{_spelt(arguments[-1])}" if has_output else ""), arguments[:-1:2]


def _spelt(labels: Any) -> str:
    numbers = [x if x is Ellipsis else operator.index(x) for x in labels]
    if not all(x is Ellipsis or 0 <= x < len(_LETTERS) for x in numbers):
        raise ValueError("subscript is not within the valid range [0, 52)")
    return "".join("..." if x is Ellipsis else _LETTERS[x] for x in numbers)


def for_tensordot(a: Shape, b: Shape, axes: Any) -> str:
    if _is_several(axes):
        first, second = ([operator.index(i) for i in (x if _is_several(x) else [x])] for x in axes)
    else:
        count = operator.index(axes)
        first, second = list(range(-count, 0)), list(range(count))
    if len(a) + len(b) > len(_LETTERS):
        raise ValueError(f"tensordot takes up to {len(_LETTERS)} axes in all")
    left, right = list(_LETTERS[: len(a)]), list(_LETTERS[len(a) :][: len(b)])
    for name, shape, chosen in (("a", a, first), ("b", b, second)):
        if any(not -len(shape) <= axis < len(shape) for axis in chosen):
            raise np.exceptions.AxisError(
                f"axes {chosen} are out of range for {name}, of shape {shape}"
            )
        if len({axis % len(shape) for axis in chosen}) < len(chosen):
            raise ValueError(
                f"duplicate axes are not allowed in tensordot, and {name} has {chosen}"
            )
    if (wanted := [a[i] for i in first]) != (given := [b[j] for j in second]):
        raise ValueError(
            f"shape-mismatch for sum: axes {first} of shape {a} have sizes {wanted}, and axes "
            f"{second} of shape {b} have {given}: they must be the same"
        )
    for i, j in zip(first, second, strict=True):
        right[j] = left[i]
    kept = [x for x in left + right if (x in left) != (x in right)]
    return f"{''.join(left)},{''.join(right)}->{''.join(kept)}"


def _is_several(x: Any) -> bool:
    return hasattr(x, "__iter__") and getattr(x, "ndim", 1) > 0


def hashable(optimize: Any) -> Any:
    """NumPy's `optimize`: a bool, a name, a name with a memory limit, or a path."""
    if not isinstance(optimize, (list, tuple)):
        return optimize
    if len(optimize) == 2 and isinstance(optimize[0], str) and np.isscalar(optimize[1]):
        return optimize[0]  # Every contraction is of a pair, whatever its size.
    return tuple(tuple(step) for step in optimize if step != "einsum_path")


@cached_if_known
def path_for(subscripts: str, shapes: tuple[Shape, ...], optimize: Any) -> Path:
    import opt_einsum

    np.einsum(subscripts, *(np.zeros((1,) * len(x)) for x in shapes))  # For its errors.
    stand_ins = [np.broadcast_to(0, (1,) * len(x)) for x in shapes]
    joined, output, _ = opt_einsum.parser.parse_einsum_input([subscripts, *stand_ins])
    inputs = tuple(joined.split(","))
    sizes = _sizes(inputs, shapes)
    steps: Sequence[Sequence[int]] = [range(len(shapes))]
    if isinstance(optimize, tuple):
        steps = optimize
    elif optimize and len(shapes) > 2:
        labels = ["".join(dict.fromkeys(x)) for x in inputs]
        known = [[sizes[x] if sizes[x] >= 1 else 1 for x in term] for term in labels]
        equation, way = f"{','.join(labels)}->{output}", "auto" if optimize is True else optimize
        try:
            steps = opt_einsum.contract_path(equation, *known, shapes=True, optimize=way)[0]
        except KeyError as error:
            raise ValueError(f"unknown optimize={optimize!r}: {error.args[0]}") from None
    terms, result = tuple(map(_input, inputs, shapes)), tuple(sizes[x] for x in output)
    kept = "".join(x for x in output if sizes[x] != 1)
    pairs = _pairs(steps, [x.labels for x in terms], kept)
    return Path(terms, pairs, output, result, kept, tuple(sizes[x] for x in kept))


def _input(labels: str, shape: Shape) -> Input:
    sizes, diagonals = dict(zip(labels, shape, strict=True)), []
    for label in sizes:
        while labels.count(label) > 1:
            first = labels.index(label)
            diagonals.append((first, labels.index(label, first + 1)))
            labels = labels.replace(label, "", 2) + label
    kept = "".join(x for x in labels if sizes[x] != 1)
    return Input(
        tuple(diagonals), None if kept == labels else tuple(map(sizes.__getitem__, kept)), kept
    )


def _sizes(inputs: Sequence[str], shapes: Sequence[Shape]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for number, (labels, shape) in enumerate(zip(inputs, shapes, strict=True)):
        for label, size in zip(labels, shape, strict=True):
            if size != (first := shape[labels.index(label)]):
                raise ValueError(
                    f"dimensions in operand {number} for collapsing index {label!r} don't match "
                    f"({first} != {size})"
                )
            sizes[label] = size if sizes.get(label, 1) == 1 else sizes[label]
        fitting = tuple(
            size if size == 1 else sizes[x] for x, size in zip(labels, shape, strict=True)
        )
        if fitting != shape:
            raise ValueError(
                f"operands could not be broadcast together with shapes "
                f"{' '.join(map(str, shapes))}: for operand {number}, shape {fitting} would fit"
            )
    return sizes


def _pairs(
    steps: Sequence[Sequence[int]], inputs: Sequence[str], output: str
) -> tuple[tuple[int, int, str], ...]:
    """A step of a path may take any number of operands. They then go from left to right."""
    theirs, ours, pairs = list(range(len(inputs))), dict(enumerate(inputs)), []
    for step in steps:
        if not step or len(set(step)) < len(step) or not set(step) <= set(range(len(theirs))):
            raise ValueError(f"the path's step {tuple(step)} does not fit {len(theirs)} operands")
        first, *others = chosen = [theirs[i] for i in sorted(step)]
        for other in others:
            positions = list(ours).index(first), list(ours).index(other)
            labels = ours.pop(first) + ours.pop(other)
            pairs.append((*positions, output + "".join(ours.values())))
            ours[first] = labels
        theirs = [*(x for x in theirs if x not in chosen), first]
    if len(theirs) > 1:
        raise ValueError(f"Invalid einsum_path is specified: it leaves {len(theirs)} operands")
    return tuple(pairs)
