"""The grouped product as a PyTorch operator, with its rules for autograd."""

from __future__ import annotations

from typing import Any

import torch

from matmill.arrays import torch_private
from matmill.arrays.torch_layouts import TORCH_DTYPES, numpy_dtype
from matmill.frameworks import rules
from matmill.frameworks.torch_ops import cast_gradient, checked_result, detached, tangent
from matmill.frameworks.torch_options import decode, encode
from matmill.options import parse_scalars, with_scaling
from matmill.run import grouped


def _run(a: Any, b: Any, offsets: Any, alpha: Any, options: str, ragged: str) -> Any:
    scalars = parse_scalars(alpha, 0, None)
    arrays = detached(a), detached(b), detached(offsets)
    scaled = with_scaling(decode(options), scalars)
    return grouped.multiply_grouped(arrays, None, scalars, None, scaled, ragged)


_operator = torch.library.custom_op(
    "matmill::grouped_matmul",
    _run,
    mutates_args=(),
    schema="(Tensor a, Tensor b, Tensor offsets, Scalar alpha, str options, str ragged) -> Tensor",
)


def _trace(a: Any, b: Any, offsets: Any, alpha: Any, options: str, ragged: str) -> Any:
    spec = checked_result((a, b, offsets), alpha, 0, options, ragged)
    return a.new_empty(spec.shape, dtype=TORCH_DTYPES[spec.dtype])


class _Differentiable(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(a: Any, b: Any, offsets: Any, alpha: Any, options: str, ragged: str) -> Any:
        return _operator(a, b, offsets, alpha, options, ragged)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.settings = *inputs[3:], output.dtype
        ctx.save_for_backward(*inputs[:3])
        ctx.save_for_forward(*inputs[:3])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        (a, b, offsets), (alpha, options, ragged, dtype) = ctx.saved_tensors, ctx.settings
        options = encode(rules.for_gradients(decode(options), numpy_dtype(dtype)))
        alpha = alpha.conjugate() if isinstance(alpha, complex) else alpha

        def times(x: Any, y: Any, axis: str) -> Any:
            return product(x, y, offsets, alpha, options, axis)

        of_a = of_b = None
        if gradient is not None and ctx.needs_input_grad[0]:
            of_a = rules.gradient_of_a(torch.movedim, times, gradient, a.shape, b.conj(), ragged)
            of_a = cast_gradient(of_a, a.dtype)
        if gradient is not None and ctx.needs_input_grad[1]:
            of_b = rules.gradient_of_b(torch.movedim, times, gradient, a.conj(), b.shape, ragged)
            of_b = cast_gradient(of_b, b.dtype)
        return of_a, of_b, None, None, None, None

    @staticmethod
    def vmap(info: Any, axes: Any, *arguments: Any) -> tuple[Any, int]:
        """A launch for each member, since each may have offsets of its own."""
        arrays = [
            x.expand(info.batch_size, *x.shape) if axis is None else x.movedim(axis, 0)
            for x, axis in zip(arguments[:3], axes, strict=False)
        ]
        if not info.batch_size:
            one = _trace(*(x.new_empty(x.shape[1:]) for x in arrays), *arguments[3:])
            nothing = (arrays[0].sum() + arrays[1].sum()).to(one.dtype)  # It carries gradients.
            return nothing.expand(0, *one.shape).clone(), 0
        return torch.stack([product(*x, *arguments[3:]) for x in zip(*arrays, strict=True)]), 0

    @staticmethod
    def jvp(ctx: Any, of_a: Any, of_b: Any, *_: Any) -> Any:
        offsets, (*settings, dtype) = ctx.saved_tensors[2], ctx.settings
        return tangent(ctx, of_a, of_b, dtype, lambda x, y: product(x, y, offsets, *settings))


def product(a: Any, b: Any, offsets: Any, alpha: Any, options: str, ragged: str) -> Any:
    if torch_private.is_only_functionalized():  # It takes operators, but no autograd.Function.
        return _operator(a, b, offsets, alpha, options, ragged)
    return _Differentiable.apply(a, b, offsets, alpha, options, ragged)


_operator.register_fake(_trace)
_operator.register_autograd(_Differentiable.backward, setup_context=_Differentiable.setup_context)
