"""Takes a path's steps, in the operands' own library, with `matmul` for each contraction."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from matmill import frameworks
from matmill.arrays.copies import can_assign, has_accurate_sum, sum_or_copy
from matmill.arrays.operations import (
    diagonal,
    dtype_of,
    is_broadcast,
    is_known,
    ones,
    reshape,
    shape_of,
    strides_of,
    transpose,
)
from matmill.contractions.pairs import Axes, Pairing, Side, pair
from matmill.contractions.subscripts import Input, Path
from matmill.dtypes import HALVES, DType, common_dtype, is_integer
from matmill.options import Options, Scalars, with_scaling
from matmill.problem import ArraySpec
from matmill.run.job import broadcast_out, make_request
from matmill.run.nested import multiply_nested
from matmill.run.overflow import overflow_error


class Term(NamedTuple):
    array: Any
    labels: str

    @property
    def axes(self) -> Axes:
        array, labels = self
        if is_known(shape := tuple(array.shape)) or is_known(shape := shape_of(array)):
            return Axes(labels, shape, strides_of(array))
        return Axes(labels, shape, None)

    def ordered(self, labels: str) -> Any:
        if labels == self.labels:
            return self.array
        return transpose(self.array, tuple(map(self.labels.index, labels)))

    def without(self, labels: str) -> str:
        return "".join([x for x in self.labels if x not in labels])


class Arithmetic(NamedTuple):
    """Every contraction is taken in the type of the whole."""

    dtype: DType  # Of the result.
    inner: Options  # For the contractions on the way.
    last: Options
    may_split: bool  # Whether a sum may be stored in parts, which are then added.


def evaluate(
    path: Path, operands: Sequence[Any], out: Any, scalars: Scalars, options: Options
) -> Any:
    if out is not None and tuple(out.shape) != path.shape:
        raise ValueError(f"out has shape {tuple(out.shape)}, and the result has shape {path.shape}")
    if out is not None and is_broadcast(out):  # A reshaped copy would hide that from the product.
        raise broadcast_out()
    dtype, inner, last, may_split = _arithmetic(
        tuple(map(dtype_of, operands)), None if out is None else dtype_of(out), options
    )
    terms, output = list(map(_term, operands, path.inputs)), path.output
    target = None if out is None else Term(reshape(out, path.output_shape), output)
    for first, second, kept in path.steps:
        x = _summed(terms[first], kept + terms[second].labels, inner)
        y = _summed(terms[second], kept + x.labels, inner)
        terms = [term for term in terms if term is not terms[first] and term is not terms[second]]
        pairing = _paired(x, y, kept, inner, may_split)
        if not (terms or pairing.is_split):
            break
        terms.append(_on_the_way(x, y, pairing, inner))
    else:
        (x,) = terms
        if scalars is None and not last.modulus:
            if out is None and not x.without(output) and dtype_of(x.array) == dtype:
                return reshape(x.ordered(output), path.shape)  # A view, as NumPy gives.
            if result := _without_product(x, output, last, out):
                if target is None:
                    return reshape(result.ordered(output), path.shape)
                target.array[...] = result.ordered(output)
                return out
        y = _ones_for(x, output)
        pairing = _paired(x, y, output, last)
    try:
        if target:
            _multiply_into(x, y, pairing, target, scalars, last)
            return out
        return reshape(_contracted(x, y, pairing, scalars, last).ordered(output), path.shape)
    except OverflowError as error:
        raise _repositioned(error, pairing, path) from None


@functools.lru_cache(1024)
def _arithmetic(types: tuple[DType, ...], out: DType | None, options: Options) -> Arithmetic:
    is_exact = bool(options.modulus or options.checks_overflow)
    is_widened = out is not None and options.dtype is None and not is_exact  # As NumPy's is.
    common = common_dtype((*types, out) if out is not None and is_widened else types, is_exact)
    into = None if out is None else ArraySpec.dense((), out)
    for each in types:  # For the errors of each one's cast.
        a, b = (ArraySpec.dense((1,), x) for x in (each, common if options.dtype is None else each))
        dtype = inner = make_request(a, b, into, options).dtype
    if options.checks_overflow and dtype.kind in "iu" and not options.modulus:
        # Only the result need fit its type. A term may be negative though an unsigned sum is not.
        inner = np.dtype(np.uint64 if all(x.kind in "bu" for x in types) else np.int64)
    is_fixed = options.checks_overflow or options.is_invariant or options.strategy
    return Arithmetic(
        dtype,
        with_scaling(options.cast_to(inner), None),
        options.cast_to(dtype),
        may_split=not (is_fixed or dtype in HALVES or dtype.hasobject),
    )


def _term(array: Any, given: Input) -> Term:
    for first, second in given.diagonals:
        array = diagonal(array, first, second)
    return Term(array if given.shape is None else reshape(array, given.shape), given.labels)


def _paired(x: Term, y: Term, kept: str, options: Options, may_split: bool = False) -> Pairing:
    a, b = x.axes, y.axes
    return pair(a.shape + b.shape, a, b, kept, options.is_invariant, may_split)


def _summed(term: Term, kept: str, options: Options) -> Term:
    if not term.labels.strip(kept):  # The quickest test that all are kept.
        return term
    if result := _without_product(term, kept, options):
        return result
    y = _ones_for(term, kept)
    return _on_the_way(term, y, _paired(term, y, kept, options), options)


def _without_product(term: Term, kept: str, options: Options, out: Any = None) -> Term | None:
    """Its sum or its copy, where a product with ones could spoil it, or would only be slower."""
    array, summed, dtype = term.array, term.without(kept), np.dtype(options.dtype)
    if summed and dtype.kind != "c":
        is_better = has_accurate_sum(array) and _is_plain_float(array, options)
    else:
        is_better = not is_integer(dtype)
    if not (is_better and (out is None or can_assign(out, array))):
        return None
    axes = list(map(term.labels.index, sorted(summed)))  # An order that no stride changes.
    return Term(sum_or_copy(array, axes, dtype, options.is_invariant), term.without(summed))


def _is_plain_float(array: Any, options: Options) -> bool:
    """Its library's own elementwise product is then right, and has no type to convert to."""
    if options.device or options.strategy or options.is_invariant:
        return False
    return (dtype := dtype_of(array)) == options.dtype and dtype.kind not in "biuO"


def _ones_for(term: Term, kept: str) -> Term:
    summed = term.without(kept)
    return Term(ones(term.array, term.axes.sizes(summed)), summed)


def _on_the_way(x: Term, y: Term, pairing: Pairing, options: Options) -> Term:
    try:
        return _contracted(x, y, pairing, None, options)
    except OverflowError as error:
        if "value" not in vars(error):  # An object's own.
            raise
        raise OverflowError(
            f"on the way to the result, an element is {vars(error)['value']}, which does not fit "
            f"{options.dtype}: use a modulus, or a float type"
        ) from None


def _contracted(x: Term, y: Term, pairing: Pairing, scalars: Scalars, options: Options) -> Term:
    is_elementwise = not (pairing.ranks[1] or scalars) and type(x.array) is type(y.array)
    if is_elementwise and _is_plain_float(x.array, options) and _is_plain_float(y.array, options):
        with np.errstate(all="ignore"):
            return Term(_aligned(x, pairing) * _aligned(y, pairing), pairing.labels)
    product = NotImplemented
    if (pairing.a.is_copied or pairing.b.is_copied) and not scalars:
        a = reshape(x.ordered(pairing.a.labels), pairing.a.nested_shape)
        b = reshape(y.ordered(pairing.b.labels), pairing.b.nested_shape)
        product = multiply_nested(a, b, pairing.ranks, options)
    if product is NotImplemented:
        a, b = _matrices(x, pairing.a), _matrices(y, pairing.b)
        product = frameworks.multiply_with(a, b, None, scalars, options)
    return Term(reshape(product, pairing.shape), pairing.labels)


def _multiply_into(
    x: Term, y: Term, pairing: Pairing, out: Term, scalars: Scalars, options: Options
) -> None:
    """Straight into it where it can be seen as the product's matrices, and else by a copy."""
    a, b, target = _matrices(x, pairing.a), _matrices(y, pairing.b), out.ordered(pairing.labels)
    matrices = reshape(target, pairing.product_shape)
    frameworks.multiply_with(a, b, matrices, scalars, options)
    axes = out.axes
    is_view = axes.strides is not None and all(map(axes.is_one_axis, pairing.sides))
    if not is_view and 0 not in pairing.shape:
        target[...] = reshape(matrices, pairing.shape)


def _aligned(term: Term, pairing: Pairing) -> Any:
    """Ready to be broadcast."""
    own, axes = term.labels, zip(pairing.labels, pairing.shape, strict=True)
    array = term.ordered("".join([x for x in pairing.labels if x in own]))
    return reshape(array, tuple([size if x in own else 1 for x, size in axes]))


def _matrices(term: Term, side: Side) -> Any:
    if side.turned_labels is None:
        return reshape(term.ordered(side.labels), side.shape)
    *batch, rows, cols = side.shape
    turned = reshape(term.ordered(side.turned_labels), (*batch, cols, rows))
    return transpose(turned, (*range(len(batch)), len(batch) + 1, len(batch)))


def _repositioned(error: OverflowError, pairing: Pairing, path: Path) -> OverflowError:
    """From the product's matrices to the result's own axes."""
    if vars(error).get("position") is None:  # An object's own.
        return error
    position, value, dtype = (vars(error)[x] for x in ("position", "value", "dtype"))
    flat = np.ravel_multi_index(position, pairing.product_shape)
    indices = dict(zip(pairing.labels, np.unravel_index(flat, pairing.shape), strict=True))
    return overflow_error(tuple(int(indices.get(x, 0)) for x in path.labels), value, dtype)
