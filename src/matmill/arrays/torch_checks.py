"""Refuses tensors that mean more than their elements, or whose elements are not in memory."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch

from matmill.arrays import torch_private

_MAY_BE_NAMED = hasattr(torch.Tensor, "names")  # PyTorch 2.13 has no named tensors.


def has_names(tensor: Any) -> bool:
    return _MAY_BE_NAMED and tensor.has_names()


def check_no_names(tensor: Any) -> None:
    if has_names(tensor):
        raise TypeError(f"matmill would drop the names {tensor.names}: pass rename(None)")


def keeps_its_class(kind: Any) -> bool:
    """Whether PyTorch's functions give their results this class. `nn.Parameter` is not kept."""
    return (
        kind is not torch.Tensor and kind.__torch_function__ is not torch_private.no_torch_function
    )


def check_meaning(tensor: Any) -> None:
    """A subclass that only lends its class to results passes: an operator does that too."""
    if (kind := type(tensor)) is torch.Tensor:
        return
    if issubclass(kind, torch.masked.MaskedTensor):
        raise TypeError("matmill would ignore the mask of a masked tensor: pass to_tensor(0)")
    if keeps_its_class(kind):
        owner = next(base for base in kind.__mro__ if "__torch_function__" in vars(base))
        if owner is not torch.Tensor:
            raise TypeError(
                f"matmill would ignore what a {kind.__name__} adds to a tensor: "
                "use its own @, or pass a plain tensor, such as as_subclass(torch.Tensor)"
            )


def check_class(tensor: Any) -> None:
    """Refuse a subclass that PyTorch must see. One that wraps other tensors has a null pointer."""
    check_meaning(tensor)
    kind = type(tensor)
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(
            f"matmill cannot reach the memory of a {kind.__name__}: pass a plain tensor"
        )
    if keeps_its_class(kind):
        raise TypeError(
            f"the class {kind.__name__} would be lost here: pass as_subclass(torch.Tensor)"
        )


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Elements from a tensor's first to its last."""
    return 0 if 0 in shape else 1 + sum(map(operator.mul, shape, strides)) - sum(strides)


def check_memory(tensor: Any) -> None:
    """The tensor's own pointer proves nothing: a view adds its offset even to a null one."""
    try:
        storage = tensor.untyped_storage()
        start = storage.data_ptr()
    except RuntimeError:
        raise _wrapper_error() from None
    if elements := span(tensor.shape, tensor.stride()):
        needed = (tensor.storage_offset() + elements) * tensor.itemsize
        if storage.nbytes() < needed:
            raise ValueError(
                f"a tensor of shape {tuple(tensor.shape)} needs {needed:,} bytes, and its storage "
                f"has {storage.nbytes():,}: it was freed or resized, as FSDP does between uses, "
                "so restore it first"
            )
        if not start:
            raise _wrapper_error()


def _wrapper_error() -> TypeError:
    return TypeError(
        "this tensor is a transform's wrapper, with no memory of its own: pass a plain tensor"
    )
