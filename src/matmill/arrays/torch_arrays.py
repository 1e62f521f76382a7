"""PyTorch tensors, on the CPU or a GPU."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.autograd import forward_ad

from matmill.arrays.base import Library, out_of_memory
from matmill.arrays.meaning import sparse_error
from matmill.arrays.torch_layouts import SEEN, layouts
from matmill.dtypes import BFLOAT16, DEVICE_DTYPES, DType
from matmill.problem import VECTOR_BYTES, ArraySpec, alignment_of, dense_strides

if torch.__version__ < "2.7":  # PyTorch compares these as versions.
    raise TypeError(
        f"matmill takes tensors from PyTorch 2.7 on, not {torch.__version__}: upgrade it"
    )

_TO_TORCH = {dtype: getattr(torch, name) for name, dtype in DEVICE_DTYPES.items()}
_FROM_TORCH = {theirs: ours for ours, theirs in _TO_TORCH.items()}
# What torch.compile's own code uses: each takes half the time of the public function.
_empty_on_current_gpu = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
_part_of = getattr(torch._C._dynamo.guards, "_reinterpret_tensor", torch.as_strided)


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


def check_has_memory(array: Any) -> None:
    """Refuse a subclass that wraps other tensors. Its own pointer is null."""
    if isinstance(array, torch.masked.MaskedTensor):
        raise TypeError("matmill would ignore the mask of a masked tensor: pass to_tensor(0)")
    if type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(
            f"matmill cannot reach the memory of a {type(array).__name__}: pass a plain tensor"
        )


class TorchLibrary(Library):
    def signature(self, array: Any) -> Hashable | None:
        try:
            if forward_ad._current_level >= 0 and needs_gradient(array):
                return None
            # A wrapper with a null pointer must not find the job of a tensor with memory.
            misalignment = (array.data_ptr() or 0.5) % VECTOR_BYTES
            for recognises, names in SEEN.get(array.shape, ()):  # `layouts`, without calling it.
                if recognises(array):
                    return names[0], misalignment
            is_candidate = array.is_cuda and not array.requires_grad
            return (new[0], misalignment) if is_candidate and (new := layouts([array])) else None
        except RuntimeError:  # It has no strided memory: it is sparse, or torch.func's wrapper.
            return None

    def signatures(self, arrays: Sequence[Any]) -> Iterable[Hashable] | None:
        if forward_ad._current_level >= 0:
            return None
        try:
            pointers = list(map(self.pointer, arrays))
            names = layouts(arrays) if arrays else []
        except RuntimeError:
            return None
        if names is None or (all(pointers) and alignment_of(*pointers) == VECTOR_BYTES):
            return names  # A name alone is quicker to look up.
        return zip(names, [(pointer or 0.5) % VECTOR_BYTES for pointer in pointers], strict=True)

    def plain(self, array: Any) -> Any:
        if array.layout != torch.strided or array.is_nested:
            raise sparse_error(type(array), "to_dense()")
        if needs_gradient(array):
            raise RuntimeError(
                "this tensor requires a gradient, which would be lost here: "
                "pass detach(), or call under torch.no_grad()"
            )
        if not (array.is_conj() or array.is_neg()):
            return array.detach()
        stored = array.detach()[tuple(slice(None if step else 1) for step in array.stride())]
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
    current_stream: Any = staticmethod(getattr(torch._C, "_cuda_getCurrentRawStream", int))

    def allocator(self, spec: ArraySpec, gpu: int) -> Callable[[], Any]:
        shape, dtype, device = spec.shape, _TO_TORCH[spec.dtype], torch.device("cuda", gpu)
        strides, only_gpu = dense_strides(shape), torch.cuda.device_count() == 1

        def allocate() -> Any:
            try:
                if _empty_on_current_gpu and (only_gpu or torch._C._cuda_getDevice() == gpu):
                    return _empty_on_current_gpu(shape, strides, dtype)
                return torch.empty(shape, dtype=dtype, device=device)
            except torch.cuda.OutOfMemoryError:
                raise out_of_memory(spec, f"cuda:{gpu}") from None

        return allocate

    def carve(self, block: Any, specs: Sequence[ArraySpec], starts: Sequence[int]) -> list[Any]:
        shapes, strides = (map(attrgetter(name), specs) for name in ("shape", "element_strides"))
        return list(map(_part_of, repeat(block), shapes, strides, starts))

    def on_stream(self, stream: int, gpu: int) -> Any:
        if stream == 0:
            return torch.cuda.stream(torch.cuda.default_stream(gpu))
        return torch.cuda.stream(torch.cuda.get_stream_from_external(stream, gpu))

    def to_numpy(self, array: Any) -> NDArray[Any]:
        if numpy_dtype(array.dtype) == BFLOAT16:
            return np.asarray(array.view(torch.int16).numpy()).view(BFLOAT16)
        return np.asarray(array.numpy())

    def from_numpy(self, array: NDArray[Any]) -> Any:
        if array.dtype == BFLOAT16:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array.view(array.dtype.name))
