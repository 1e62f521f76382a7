"""Takes a path's steps, in the operands' own library, with `matmul` for each contraction."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from matmill import frameworks
from matmill.arrays.operations import (
    assign,
    cast,
    diagonal,
    dtype_of,
    is_tensor,
    ones,
    reshape,
    shape_of,
    strides_of,
    transpose,
)
from matmill.contractions.pairs import Axes, Pairing, Side, pair
from matmill.contractions.subscripts import Path
from matmill.dtypes import DType, common_dtype, is_integer
from matmill.options import Options, Scalars, with_scaling
from matmill.problem import ArraySpec
from matmill.run.job import make_request
from matmill.run.nested import multiply_nested
from matmill.run.overflow import overflow_error


class Term(NamedTuple):
    array: Any
    labels: str

    @property
    def axes(self) -> Axes:
        return Axes(self.labels, shape_of(self.array), strides_of(self.array))

    def ordered(self, labels: str) -> Any:
        return transpose(self.array, tuple(map(self.labels.index, labels)))


def evaluate(
    path: Path, operands: Sequence[Any], out: Any, scalars: Scalars, options: Options
) -> Any:
    shape = tuple(path.sizes[x] for x in path.output)
    if out is not None and tuple(out.shape) != shape:
        raise ValueError(f"out has shape {tuple(out.shape)}, and the result has shape {shape}")
    types = tuple(map(dtype_of, operands))
    inner, last = _options_for(types, None if out is None else dtype_of(out), options)
    output = "".join(x for x in path.output if path.sizes[x] != 1)
    terms = list(map(_simplified, operands, path.inputs))

    def reduced(term: Term, others: Sequence[Term]) -> Term:
        return _summed(term, output + "".join(x.labels for x in others), inner)

    for positions in path.pairs:
        x, y = (terms[i] for i in positions)
        terms = [term for i, term in enumerate(terms) if i not in positions]
        x = reduced(x, [y, *terms])
        y = reduced(y, [x, *terms])
        if not terms:
            break
        terms.append(_on_the_way(x, y, output + "".join(z.labels for z in terms), inner))
    else:
        (x,) = terms
        sums, is_bare = len(x.labels) > len(output), scalars is None and not last.modulus
        if is_bare and last.dtype and _would_be_spoilt(x.array, out, sums, last):
            result = _own_sum(Term(cast(x.array, last.dtype), x.labels), output)
            return assign(out, reshape(result.ordered(output), shape))
        is_kept = is_bare and out is None and last.dtype == types[0]
        if is_kept and (not sums or _has_sum(x.array, inner)):
            return reshape(reduced(x, []).ordered(output), shape)
        y = _ones_for(x, output)
    target = None if out is None else Term(reshape(out, tuple(n for n in shape if n != 1)), output)
    try:
        result = _contracted(x, y, output, with_scaling(last, scalars), scalars, target)
    except OverflowError as error:
        raise _repositioned(error, pair(x.axes, y.axes, output, last.is_invariant), path) from None
    return reshape(result.ordered(output), shape) if out is None else out


@functools.lru_cache(1024)
def _options_for(
    types: tuple[DType, ...], out: DType | None, options: Options
) -> tuple[Options, Options]:
    """For the contractions on the way, and for the last. All are taken in the type of the whole."""

    is_exact = bool(options.modulus or options.checks_overflow)
    is_widened = out is not None and options.dtype is None and not is_exact  # As NumPy's is.
    common = common_dtype((*types, out) if out is not None and is_widened else types, is_exact)
    into = None if out is None else ArraySpec.dense((), out)
    for each in types:  # For the errors of each one's cast.
        a, b = (ArraySpec.dense((1,), x) for x in (each, common if options.dtype is None else each))
        dtype = make_request(a, b, into, options).dtype
    last = options.cast_to(dtype)
    if options.checks_overflow and dtype.kind in "iu" and not options.modulus:
        # Only the result need fit its type. A term may be negative though an unsigned sum is not.
        is_unsigned = all(x.kind in "bu" for x in types)
        dtype = np.dtype(np.uint64 if is_unsigned else np.int64)
    return with_scaling(options.cast_to(dtype), None), last


def _simplified(array: Any, labels: str) -> Term:
    """With its diagonals taken, and without its axes of one."""
    for label in dict.fromkeys(labels):
        while labels.count(label) > 1:
            first = labels.index(label)
            array = diagonal(array, first, labels.index(label, first + 1))
            labels = labels.replace(label, "", 2) + label
    sizes = {x: size for x, size in zip(labels, array.shape, strict=True) if size != 1}
    return Term(reshape(array, tuple(sizes.values())), "".join(sizes))


def _is_plain_float(array: Any, options: Options) -> bool:
    """Its library's own elementwise product is then right, and has no type to convert to."""
    is_asked = options.device or options.strategy or options.is_invariant
    is_kept = (dtype := dtype_of(array)) == options.dtype
    return is_kept and not (is_asked or is_integer(dtype) or dtype.hasobject)


def _has_sum(array: Any, options: Options) -> bool:
    """NumPy adds along an outer axis one term at a time, in the array's own type."""
    is_accurate = is_tensor(array) or (
        hasattr(array, "sum") and not isinstance(array, np.ndarray) and array.dtype.itemsize > 2
    )
    return (is_accurate or _is_complex_numpy(array)) and _is_plain_float(array, options)


def _is_complex_numpy(array: Any) -> bool:
    """Multiplying it by ones would turn Inf + 0j into Inf + NaN·j."""
    return type(array) is np.ndarray and array.dtype.kind == "c"


def _would_be_spoilt(array: Any, out: Any, sums: bool, options: Options) -> bool:
    """Whether a lone operand may have a -0.0 or a complex Inf, which multiplying would change."""
    is_ours = type(array) is np.ndarray or is_tensor(array)
    is_alike = out is None or (type(out) is type(array) and out.device == array.device)
    kinds = "" if sums and options.is_invariant else "c" if sums else "fc"
    return is_ours and is_alike and np.dtype(options.dtype).kind in kinds


def _own_sum(term: Term, kept: str) -> Term:
    """By its library's `sum`."""
    axes = tuple(i for i, x in enumerate(term.labels) if x not in kept)
    array, labels = term.array, "".join(x for x in term.labels if x in kept)
    if axes and _is_complex_numpy(array):
        with np.errstate(all="ignore"):
            wide = array.sum(axes, np.promote_types(array.dtype, complex))
            return Term(np.asarray(wide, array.dtype), labels)
    return Term(array.sum(axes), labels) if axes else term


def _ones_for(term: Term, kept: str) -> Term:
    summed = "".join(x for x in term.labels if x not in kept)
    return Term(ones(term.array, term.axes.sizes(summed)), summed)


def _summed(term: Term, kept: str, options: Options) -> Term:
    if set(term.labels) <= set(kept):
        return term
    if _has_sum(term.array, options):
        return _own_sum(term, kept)
    return _on_the_way(term, _ones_for(term, kept), kept, options)


def _on_the_way(x: Term, y: Term, kept: str, options: Options) -> Term:
    try:
        return _contracted(x, y, kept, options)
    except OverflowError as error:
        raise OverflowError(
            f"on the way to the result, an element is {vars(error)['value']}, which does not fit "
            f"{options.dtype}: use a modulus, or a float type"
        ) from None


def _contracted(
    x: Term, y: Term, kept: str, options: Options, scalars: Scalars = None, out: Term | None = None
) -> Term:
    pairing = pair(x.axes, y.axes, kept, options.is_invariant)
    if out:
        _multiply_into(x, y, pairing, out, scalars, options)
        return out
    product = NotImplemented
    is_elementwise = not pairing.ranks[1] and type(x.array) is type(y.array)
    if is_elementwise and not scalars and all(_is_plain_float(z.array, options) for z in (x, y)):
        with np.errstate(all="ignore"):
            return Term(_aligned(x, pairing.labels) * _aligned(y, pairing.labels), pairing.labels)
    if (pairing.a.is_copied or pairing.b.is_copied) and not scalars:
        a, b = (
            reshape(transpose(z.array, side.axes), side.nested_shape)
            for z, side in ((x, pairing.a), (y, pairing.b))
        )
        product = multiply_nested(a, b, pairing.ranks, options)
    if product is NotImplemented:
        a, b = _matrices(x.array, pairing.a), _matrices(y.array, pairing.b)
        product = frameworks.multiply_with(a, b, None, scalars, options)
    return Term(reshape(product, pairing.shape), pairing.labels)


def _multiply_into(
    x: Term, y: Term, pairing: Pairing, out: Term, scalars: Scalars, options: Options
) -> None:
    """Straight into it where it can be seen as the product's matrices, and else by a copy."""
    a, b, target = (
        _matrices(x.array, pairing.a),
        _matrices(y.array, pairing.b),
        out.ordered(pairing.labels),
    )
    matrices = reshape(target, pairing.product_shape)
    frameworks.multiply_with(a, b, matrices, scalars, options)
    cut = pairing.batch_rank + pairing.ranks[0]
    sides = pairing.labels[pairing.batch_rank : cut], pairing.labels[cut:]
    is_view = out.axes.strides is not None and all(map(out.axes.is_one_axis, sides))
    if not is_view and 0 not in pairing.shape:
        target[...] = reshape(matrices, pairing.shape)


def _aligned(term: Term, labels: str) -> Any:
    """Ready to be broadcast."""
    sizes = dict(zip(term.labels, term.array.shape, strict=True))
    array = term.ordered("".join(x for x in labels if x in sizes))
    return reshape(array, tuple(sizes.get(x, 1) for x in labels))


def _matrices(array: Any, side: Side) -> Any:
    if side.turned_axes is None:
        return reshape(transpose(array, side.axes), side.shape)
    *batch, rows, cols = side.shape
    turned = reshape(transpose(array, side.turned_axes), (*batch, cols, rows))
    return transpose(turned, (*range(len(batch)), len(batch) + 1, len(batch)))


def _repositioned(error: OverflowError, pairing: Pairing, path: Path) -> OverflowError:
    """From the product's matrices to the result's own axes."""
    position, value, dtype = (vars(error)[x] for x in ("position", "value", "dtype"))
    flat = np.ravel_multi_index(position, pairing.product_shape)
    indices = dict(zip(pairing.labels, np.unravel_index(flat, pairing.shape), strict=True))
    return overflow_error(tuple(int(indices.get(x, 0)) for x in path.output), value, dtype)
