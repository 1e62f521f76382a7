"""PyTorch tensors, on the CPU or a GPU."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.autograd import forward_ad

from matmill.arrays import torch_private
from matmill.arrays.base import Library, out_of_memory
from matmill.arrays.foreign import View
from matmill.arrays.meaning import sparse_error
from matmill.arrays.torch_checks import check_memory, check_no_names
from matmill.arrays.torch_layouts import SEEN, are_stored, is_recorded, layouts
from matmill.arrays.torch_private import current_gpu, empty_on_current_gpu, is_in_forward_mode
from matmill.dtypes import BFLOAT16, DEVICE_DTYPES, DType
from matmill.problem import VECTOR_BYTES, ArraySpec, alignment_of, dense_strides

_TO_TORCH = {dtype: getattr(torch, name) for name, dtype in DEVICE_DTYPES.items()}
_FROM_TORCH = {theirs: ours for ours, theirs in _TO_TORCH.items()}


def numpy_dtype(dtype: Any) -> DType:
    if dtype not in _FROM_TORCH:
        raise TypeError(f"matmill cannot multiply {dtype}: use one of {', '.join(DEVICE_DTYPES)}")
    return _FROM_TORCH[dtype]


def torch_dtype(dtype: DType) -> Any:
    return _TO_TORCH[dtype]


def needs_gradient(array: Any) -> bool:
    if array.requires_grad and torch.is_grad_enabled():
        return True
    return forward_ad.unpack_dual(array).tangent is not None


class TorchLibrary(Library):
    def signature(self, array: Any) -> Hashable | None:
        try:
            if is_in_forward_mode() and needs_gradient(array):
                return None
            for recognises, known in SEEN.get(array.shape, ()):  # `layouts`, without calling it.
                if recognises(array):
                    layout = known[0]
                    break
            else:
                if not array.is_cuda or array.requires_grad:
                    return None
                if is_recorded():
                    return object()  # It finds no job, so the call goes where PyTorch sees it.
                if not (new := layouts([array])):
                    return None
                layout = new[0]
            end = array.storage_offset() * layout.itemsize + layout.span
            if array.untyped_storage().nbytes() < end:  # `are_stored`, without calling it.
                return None
            return layout, array.data_ptr() % VECTOR_BYTES
        except RuntimeError:  # It has no strided memory: it is sparse, or torch.func's wrapper.
            return None

    def signatures(self, arrays: Sequence[Any]) -> Iterable[Hashable] | None:
        if is_in_forward_mode() or is_recorded():
            return None
        try:
            pointers = list(map(self.pointer, arrays))
            found = layouts(arrays) if arrays else []
        except RuntimeError:
            return None
        if found is None or not are_stored(arrays, found):
            return None
        if alignment_of(*pointers) == VECTOR_BYTES:
            return found  # A layout alone is quicker to look up.
        return zip(found, [pointer % VECTOR_BYTES for pointer in pointers], strict=True)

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

    def describe(self, array: Any) -> ArraySpec:
        dtype = numpy_dtype(array.dtype)
        strides = tuple(stride * dtype.itemsize for stride in array.stride())
        return ArraySpec(tuple(array.shape), strides, dtype, alignment_of(array.data_ptr()))

    def gpu(self, array: Any) -> int | None:
        if array.device.type not in ("cpu", "cuda"):
            raise ValueError(f"matmill cannot reach a tensor on {array.device}: move it with cpu()")
        index: int | None = array.device.index if array.is_cuda else None
        return index

    # PyTorch's own functions, with no Python frame round them: every call goes through these.
    pointer = staticmethod(torch.Tensor.data_ptr)
    current_stream: Any = staticmethod(torch_private.current_stream)

    def allocator(self, spec: ArraySpec, gpu: int) -> Callable[[], Any]:
        shape, dtype, device = spec.shape, _TO_TORCH[spec.dtype], torch.device("cuda", gpu)
        strides, only_gpu = dense_strides(shape), torch.cuda.device_count() == 1

        def allocate() -> Any:
            try:
                if only_gpu or current_gpu() == gpu:
                    return empty_on_current_gpu(shape, strides, dtype)
                return torch.empty(shape, dtype=dtype, device=device)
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
        if array.dtype == BFLOAT16:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array.view(array.dtype.name))
