"""Sends a call to the operators when PyTorch must see it: for autograd, a transform or a trace."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from matmill.arrays import library_of, torch_private
from matmill.arrays.numpy_arrays import NUMPY
from matmill.arrays.torch_arrays import TORCH, needs_gradient
from matmill.arrays.torch_checks import check_meaning as check_meaning
from matmill.arrays.torch_checks import keeps_its_class
from matmill.frameworks import torch_groups, torch_ops
from matmill.frameworks.torch_options import encode
from matmill.options import Options, Scalars
from matmill.run.operands import Operands


def is_needed(arrays: Sequence[Any]) -> bool:
    tensors = [x for x in arrays if isinstance(x, torch.Tensor)]
    if torch.is_grad_enabled() and any(map(attrgetter("requires_grad"), tensors)):
        return True
    kinds = set(map(type, tensors))
    return (
        torch_ops.is_traced()
        or torch_ops.is_transformed()
        or torch_private.FakeTensor in kinds
        or any(map(keeps_its_class, kinds))
        or any(map(attrgetter("is_meta"), tensors))
        or any(map(torch_private.is_batched_gradient, tensors))
    )


def multiply(
    a: Any, b: Any, out: Any, scalars: Scalars, stream: Any, options: Options | str
) -> Any:
    """Dynamo gives the options as text, since it cannot trace their parsing."""
    x, y = _as_tensor(a), _as_tensor(b)
    alpha, beta = _python_scalars(scalars, x, y)
    check_stream(stream)
    if out is not None:
        if not isinstance(out, torch.Tensor):
            raise TypeError(f"out must be a tensor here, and not a {type(out).__name__}")
        check_meaning(out)
        if any(map(needs_gradient, (x, y, out))):
            raise RuntimeError(
                "out= cannot be used where a tensor requires a gradient: use the result instead"
            )
    with contextlib.nullcontext() if stream is None else _on_stream(stream, x, y):
        if out is None and not isinstance(options, str):
            return torch_ops.product(x, y, alpha, options)
        text = options if isinstance(options, str) else encode(options)
        if out is None:
            return torch_ops.recorded_product(x, y, alpha, text)
        torch_ops.product_into(x, y, out, alpha, beta, text)
    return out


def multiply_grouped(
    arrays: tuple[Any, Any, Any], out: Any, scalars: Scalars, stream: Any, options: Options | str
) -> Any:
    if out is not None:
        raise RuntimeError(
            "grouped_matmul takes no out= where it is recorded for gradients or traced: "
            "use the result instead"
        )
    check_stream(stream)
    a, b, offsets = [_as_tensor(x) for x in arrays]
    alpha, _ = _python_scalars(scalars, a, b)
    text = options if isinstance(options, str) else encode(options)
    with contextlib.nullcontext() if stream is None else _on_stream(stream, a, b, offsets):
        return torch_groups.product(a, b, offsets, alpha, text, "m")


def check_stream(stream: Any) -> None:
    if stream is not None and (torch_ops.is_traced() or torch_private.is_in_torch_func()):
        raise RuntimeError("stream= cannot be traced or transformed: use torch.cuda.stream()")


def _on_stream(stream: Any, *tensors: Any) -> contextlib.AbstractContextManager[Any]:
    return Operands([x.detach() for x in tensors], ()).opened(stream)


def _as_tensor(array: Any) -> Any:
    if isinstance(array, torch.Tensor):
        check_meaning(array)
        return array
    if library_of(array) is not NUMPY:
        raise TypeError(f"PyTorch cannot record a {type(array).__name__}: make it a tensor first")
    return TORCH.from_numpy(NUMPY.plain(array).copy())


def _python_scalars(scalars: Scalars, a: Any, b: Any) -> tuple[Any, Any]:
    if not scalars:
        return 1, 0
    is_float = any(x.is_floating_point() or x.is_complex() for x in (a, b))
    alpha, beta = (  # An operator's integers have 64 bits.
        float(x) if is_float and isinstance(x, int) and abs(x) >= 2**63 else x
        for x in map(_python_number, scalars)
    )
    return alpha, beta


def _python_number(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    return value if isinstance(value, (int, float, complex)) else float(value)
