"""PyTorch tensors, on the CPU or a GPU."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.autograd import forward_ad

from matmill.arrays import torch_private
from matmill.arrays.base import Library, Signature, SignaturePair, out_of_memory
from matmill.arrays.foreign import View
from matmill.arrays.meaning import sparse_error
from matmill.arrays.torch_checks import check_memory, check_no_names
from matmill.arrays.torch_layouts import (
    TORCH_DTYPES,
    gpu_of,
    layout_of,
    learn_layout,
    remember,
    seen_with,
)
from matmill.arrays.torch_private import (
    empty_on_current_gpu,
    is_in_forward_mode,
    is_watched,
)
from matmill.dtypes import BFLOAT16
from matmill.problem import VECTOR_BYTES, ArraySpec, alignment_of, dense_strides

_is_nested = operator.attrgetter("is_nested")  # A guard would end the process over such a tensor.
_gpu_count = functools.cache(torch.cuda.device_count)


def needs_gradient(array: Any) -> bool:
    if array.requires_grad and torch.is_grad_enabled():
        return True
    has_tangents = is_in_forward_mode() and torch_private.are_tangents_carried()
    return has_tangents and forward_ad.unpack_dual(array).tangent is not None


class TorchLibrary(Library):
    def signature(self, array: Any) -> Signature:
        layout = layout_of(array)
        return self, layout.gpu, True, layout, array.data_ptr() % VECTOR_BYTES

    def signature_if_plain(self, array: Any) -> Signature | None:
        try:
            if (array.requires_grad and torch.is_grad_enabled()) or is_watched():
                return None
            for recognises, known in (alike := seen_with(array.shape)):
                if recognises(array):
                    layout = known
                    break
            else:
                if not (new := learn_layout(array, alike)):
                    return None
                layout = new
            misalignment, itemsize = array.data_ptr() % VECTOR_BYTES, layout.itemsize
            # A storage can shrink under its tensor, and no guard notices.
            end = array.storage_offset() * itemsize + layout.span
            if misalignment % itemsize or len(array.untyped_storage()) < end:
                return None
        except RuntimeError:  # It has no strided memory: it is nested, or torch.func's wrapper.
            return None
        return self, layout.gpu, True, layout, misalignment

    def pair_if_plain(self, a: Any, b: Any) -> SignaturePair:
        """Aligned tensors that meet again share a guard, which saves a tenth of a small product.

        The checks that no guard makes are written out: a function for them loses half of that.
        """
        if a is b or is_watched():  # A guard refuses one tensor twice.
            return super().pair_if_plain(a, b)
        try:
            for recognises, (x, y, of_a, of_b, has_gradients) in (
                alike := seen_with(a.shape, b.shape)
            ):
                if (
                    recognises(a, b)
                    and not (has_gradients and torch.is_grad_enabled())
                    and not ((at_a := a.data_ptr()) | (at_b := b.data_ptr())) % VECTOR_BYTES
                    and len(a.untyped_storage()) >= a.storage_offset() * of_a.itemsize + of_a.span
                    and len(b.untyped_storage()) >= b.storage_offset() * of_b.itemsize + of_b.span
                ):
                    return x, y, at_a, at_b
        except RuntimeError:
            return None, None, 0, 0
        x, y, _, _ = pair = super().pair_if_plain(a, b)
        if x and y and x[4] == y[4] == 0:
            remember(alike, (x, y, x[3], y[3], a.requires_grad or b.requires_grad), a, b)
        return pair

    def signatures_if_plain(self, arrays: Sequence[Any]) -> list[Signature | None]:
        """Most lists have one layout, whose guard then spares each tensor the other questions."""
        first = self.signature_if_plain(arrays[0]) if arrays else None
        if first is None or arrays[0].requires_grad or any(map(_is_nested, arrays)):
            return super().signatures_if_plain(arrays)
        layout, misalignment = first[3:]
        is_alike = next((x for x, _ in seen_with(arrays[0].shape) if x(arrays[0])), None)
        return [
            first
            if is_alike
            and is_alike(x)
            and x.data_ptr() % VECTOR_BYTES == misalignment
            and len(x.untyped_storage()) >= x.storage_offset() * layout.itemsize + layout.span
            else self.signature_if_plain(x)
            for x in arrays
        ]

    def spec(self, signature: Signature) -> ArraySpec:
        spec: ArraySpec = signature[3].spec
        return replace(spec, alignment=alignment_of(signature[4])) if signature[4] else spec

    def is_conjugated(self, signature: Signature) -> bool:
        return bool(signature[3].spec.is_conjugated)

    def plain(self, array: Any) -> Any:
        if array.layout != torch.strided or array.is_nested:
            raise sparse_error(type(array), "to_dense()")
        if needs_gradient(array):
            raise RuntimeError(
                "this tensor requires a gradient, which would be lost here: "
                "pass detach(), or call under torch.no_grad()"
            )
        check_no_names(array)
        array = array.detach()
        if torch_private.is_zero_tensor(array):  # As some gradients are. It stores nothing.
            return torch.zeros(array.shape, dtype=array.dtype, device=array.device)
        check_memory(array)
        if not (array.is_conj() or array.is_neg()):
            return array
        stored = array[tuple(slice(None if step else 1) for step in array.stride())]
        return stored.resolve_conj().resolve_neg().expand(array.shape)

    def written(self, out: Any, target: Any) -> None:
        if target is not out and target.data_ptr() != out.data_ptr():
            out.detach().copy_(target)
        else:  # So that autograd notices, if it saved the old values.
            torch.autograd.graph.increment_version(out)

    def gpu(self, array: Any) -> int | None:
        return gpu_of(array.device)

    # PyTorch's own functions, with no Python frame round them: every call goes through these.
    pointer = staticmethod(torch.Tensor.data_ptr)
    current_stream: Any = staticmethod(torch_private.current_stream)

    def allocator(self, spec: ArraySpec, gpu: int) -> Callable[[], Any]:
        shape, dtype = spec.shape, TORCH_DTYPES[spec.dtype]
        strides, only_gpu = dense_strides(shape), _gpu_count() == 1

        def allocate() -> Any:
            try:
                if only_gpu or torch.cuda.current_device() == gpu:
                    return empty_on_current_gpu(shape, strides, dtype)
                return torch.empty(shape, dtype=dtype, device=f"cuda:{gpu}")
            except torch.cuda.OutOfMemoryError:
                raise out_of_memory(spec, f"cuda:{gpu}") from None

        return allocate

    def on_stream(self, stream: int, gpu: int) -> Any:
        if stream == 0:
            return torch.cuda.stream(torch.cuda.default_stream(gpu))
        return torch.cuda.stream(torch.cuda.get_stream_from_external(stream, gpu))

    def to_numpy(self, array: Any) -> NDArray[Any]:
        # Its own `numpy` would forbid resizing the storage, for good.
        return View(array.data_ptr(), self.describe(array), array).to_numpy()

    def from_numpy(self, array: NDArray[Any]) -> Any:
        dtype = array.dtype
        if dtype == BFLOAT16:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        # PyTorch refuses `ulonglong`, though it is the same as uint64.
        return torch.from_numpy(array.view(dtype.name) if dtype.char in "qQ" else array)


TORCH = TorchLibrary()
