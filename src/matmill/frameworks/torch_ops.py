"""The product as PyTorch operators, with rules for autograd, `torch.compile` and `torch.func`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from matmill import run
from matmill.arrays import torch_private
from matmill.arrays.torch_arrays import needs_gradient
from matmill.arrays.torch_layouts import TORCH_DTYPES, numpy_dtype
from matmill.frameworks import rules
from matmill.frameworks.torch_options import decode, encode
from matmill.options import Options, parse_scalars, with_scaling
from matmill.problem import ArraySpec

_move = torch.movedim  # Its alias `moveaxis` has no rule for vmap.
_ORDINARY = torch.Tensor, torch.nn.Parameter


def _multiply(a: Any, b: Any, out: Any, alpha: Any, beta: Any, options: Options) -> Any:
    scalars = None if alpha == 1 and beta == 0 else parse_scalars(alpha, beta, out)
    return run.multiply(a, b, out, scalars, None, with_scaling(options, scalars))


def _if_plain(a: Any, b: Any, alpha: Any, options: Options) -> Any:
    """By the short way, or NotImplemented. Asking PyTorch first would take as long again."""
    if options.has_alpha or type(alpha) is not int or alpha != 1 or torch.compiler.is_compiling():
        return NotImplemented
    return run.multiply_plain(a, b, None, None, options)


def _run(a: Any, b: Any, alpha: Any, options: str) -> Any:
    return _multiply(detached(a), detached(b), None, alpha, 0, decode(options))


def _run_into(a: Any, b: Any, out: Any, alpha: Any, beta: Any, options: str) -> None:
    _multiply(detached(a), detached(b), out.detach(), alpha, beta, decode(options))


def detached(tensor: Any) -> Any:
    """And of no subclass: the operator lends that to the result."""
    return tensor.detach() if tensor.requires_grad or type(tensor) is not torch.Tensor else tensor


def checked_result(
    tensors: Sequence[Any], alpha: Any, beta: Any, options: str, ragged: str = ""
) -> ArraySpec:
    """For a, b, and the offsets or perhaps out, which have no values."""
    if len(devices := {str(x.device) for x in tensors}) > 1:
        raise ValueError(
            f"the tensors are on different devices ({' and '.join(sorted(devices))}): "
            "move them to one"
        )
    specs = [ArraySpec.dense(tuple(x.shape), numpy_dtype(x.dtype)) for x in tensors]
    # Only the scalars' types matter here, and a symbolic one has no value.
    alpha, beta = ({torch.SymInt: 1, torch.SymFloat: 1.0}.get(type(x), x) for x in (alpha, beta))
    scalars = parse_scalars(alpha, beta, tensors[-1])
    request = rules.checked_request(specs, scalars, with_scaling(decode(options), scalars), ragged)
    if request.is_checked and devices != {"meta"}:  # There, no value can overflow.
        raise rules.cannot_trace_overflow()
    return request.out


def _trace_into(a: Any, b: Any, out: Any, alpha: Any, beta: Any, options: str) -> None:
    checked_result((a, b, out), alpha, beta, options)


def _trace(a: Any, b: Any, alpha: Any, options: str) -> Any:
    spec = checked_result((a, b), alpha, 0, options)
    return a.new_empty(spec.shape, dtype=TORCH_DTYPES[spec.dtype])


def _save(ctx: Any, a: Any, b: Any, alpha: Any, options: Options, output: Any) -> None:
    ctx.call = a.shape, a.dtype, b.shape, b.dtype, alpha, options, output.dtype
    # Each is needed only for the other's gradient, and is otherwise free to be changed or dropped.
    for_a, for_b = ctx.needs_input_grad[:2]
    ctx.save_for_backward(a if for_b else None, b if for_a else None)
    ctx.set_materialize_grads(False)  # Zeros would cost a product, and turn Inf into NaN.


def _save_for_both_modes(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    a, b, alpha, options = inputs
    _save(ctx, a, b, alpha, decode(options), output)
    ctx.save_for_forward(a, b)


def _backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    a, b = (None, None) if gradient is None else ctx.saved_tensors
    a_shape, a_dtype, b_shape, b_dtype, alpha, options, dtype = ctx.call
    options = rules.for_gradients(options, numpy_dtype(dtype))
    if dtype.is_complex:
        a, b = (x if x is None else x.conj() for x in (a, b))
        alpha = alpha.conjugate() if isinstance(alpha, complex) else alpha

    def times(x: Any, y: Any) -> Any:
        result = _if_plain(x, y, alpha, options)
        return product(x, y, alpha, options) if result is NotImplemented else result

    of_a = of_b = None
    if b is not None:
        of_a = cast_gradient(rules.gradient_of_a(_move, times, gradient, a_shape, b, ""), a_dtype)
    if a is not None:
        of_b = cast_gradient(rules.gradient_of_b(_move, times, gradient, a, b_shape, ""), b_dtype)
    return of_a, of_b, None, None


def cast_gradient(gradient: Any, dtype: Any) -> Any:
    if gradient.dtype is dtype:
        return gradient
    return (gradient if dtype.is_complex else gradient.real).to(dtype)


def _tangent(ctx: Any, of_a: Any, of_b: Any, *_: Any) -> Any:
    alpha, options, dtype = ctx.call[-3:]
    return tangent(ctx, of_a, of_b, dtype, lambda x, y: product(x, y, alpha, options))


def tangent(ctx: Any, of_a: Any, of_b: Any, dtype: Any, times: rules.Product) -> Any:
    """Of a product whose operands are the first two saved tensors."""
    if not (dtype.is_floating_point or dtype.is_complex):
        return None
    # PyTorch turns forward mode off here, which would lose the second derivatives of a nested jvp.
    with torch_private.set_forward_mode(torch_private.is_in_jvp()):
        # There is only one level, and a compiled graph enters it without making it the default.
        a, b = (forward_ad.unpack_dual(x, level=0).primal for x in ctx.saved_tensors[:2])
        pairs = [(x, y) for x, y in ((of_a, b), (a, of_b)) if x is not None and y is not None]
        first, *second = (times(x, y) for x, y in pairs)
        return sum(second, first)


def _map(multiply: Any, info: Any, axes: Any, a: Any, b: Any, *rest: Any) -> tuple[Any, int]:
    return rules.mapped(_move, lambda x, y: multiply(x, y, *rest), a, b, axes[:2]), 0


product_into = torch.library.custom_op(
    "matmill::matmul_into",
    _run_into,
    mutates_args=["out"],
    schema="(Tensor a, Tensor b, Tensor(a!) out, Scalar alpha, Scalar beta, str options) -> ()",
)
product_into.register_fake(_trace_into)


class _Eager(torch.autograd.Function):  # type: ignore[misc]
    """For ordinary tensors, with nothing tracing: no operator, and no forward mode."""

    backward = staticmethod(_backward)

    @staticmethod
    def forward(ctx: Any, a: Any, b: Any, alpha: Any, options: Options) -> Any:
        output = _multiply(a, b, None, alpha, 0, options)
        _save(ctx, a, b, alpha, options, output)
        return output


class _Differentiable(torch.autograd.Function):  # type: ignore[misc]
    """The operator's rules for autograd, in both modes."""

    backward = staticmethod(_backward)
    jvp = staticmethod(_tangent)

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        output = _below_autograd(*inputs)
        _save_for_both_modes(ctx, inputs, output)
        return output


class _Transformable(_Differentiable):
    """The same in the form that `torch.func` needs, which takes longer to call."""

    setup_context = staticmethod(_save_for_both_modes)

    @staticmethod
    def forward(a: Any, b: Any, alpha: Any, options: str) -> Any:
        return _operator(a, b, alpha, options)

    @staticmethod
    def vmap(*arguments: Any) -> tuple[Any, int]:
        return _map(recorded_product, *arguments)


def _below_autograd(*inputs: Any) -> Any:
    with torch_private.below_autograd():
        return _operator(*inputs)


def _with_autograd(a: Any, b: Any, alpha: Any, options: str) -> Any:
    if (result := _if_plain(a, b, alpha, decode(options))) is not NotImplemented:
        return result
    if not (needs_gradient(a) or needs_gradient(b)):
        return _below_autograd(a, b, alpha, options)
    if torch_private.is_in_torch_func():
        raise RuntimeError(
            "torch.func cannot differentiate matmill's operator in a recorded graph: "
            "transform the function first and then record it, or use torch.autograd"
        )
    return _Differentiable.apply(a, b, alpha, options)


# `custom_op` has no rule for forward mode, and would give a recorded graph's tangents as zeros.
_NAME = "matmill::matmul"
torch.library.define(
    _NAME,
    "(Tensor a, Tensor b, Scalar alpha, str options) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)
_operator = torch.ops.matmill.matmul.default
torch.library.register_kernel(_NAME, None, _run)
torch.library.register_fake(_NAME, _trace)
torch.library.register_vmap(_NAME, functools.partial(_map, _operator))
torch.library.impl(_NAME, "Autograd", _with_autograd)


def is_transformed() -> bool:
    """Whether forward mode, or one of `torch.func`'s transforms, is at work."""
    return bool(torch_private.is_in_forward_mode() or torch_private.is_in_torch_func())


def transformed_product(a: Any, b: Any, alpha: Any, options: str) -> Any:
    if torch_private.is_only_functionalized():  # It takes operators, but no autograd.Function.
        return _operator(a, b, alpha, options)
    return _Transformable.apply(a, b, alpha, options)


def is_traced() -> bool:
    return torch.compiler.is_compiling() or torch_private.is_recorded()


def recorded_product(a: Any, b: Any, alpha: Any, options: str) -> Any:
    return (transformed_product if is_transformed() else _operator)(a, b, alpha, options)


def product(a: Any, b: Any, alpha: Any, options: Options) -> Any:
    """Through the operator only where more than autograd must see it."""
    if is_traced() or is_transformed() or not (_is_ordinary(a) and _is_ordinary(b)):
        return recorded_product(a, b, alpha, encode(options))
    if (a.requires_grad or b.requires_grad) and torch.is_grad_enabled():
        return _Eager.apply(a, b, alpha, options)
    return _multiply(a, b, None, alpha, 0, options)


def _is_ordinary(tensor: Any) -> bool:
    is_real = type(tensor) in _ORDINARY and not tensor.is_meta
    return is_real and not torch_private.is_batched_gradient(tensor)
