"""Finds the layouts of GPU tensors, quickly where tensors like them have been seen before.

Asking a tensor for its shape, strides, type, device and flags takes a microsecond, which is much
of a small product. torch.compile's guards compare them all in one call, and hold no tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch

from matmill.arrays.torch_checks import has_names, span
from matmill.arrays.torch_private import TensorGuards, dispatch_mode_count

_MOST_LAYOUTS = 1 << 15
_MOST_GUARDED = 1 << 17  # Tensors, at a few hundred bytes each.
_MOST_ALIKE = 4


@dataclass(frozen=True, eq=False, slots=True)
class Layout:
    """Stands for a shape, strides, type and device, and is quicker to hash.

    `span` is the bytes from the first element to the end of the last. Where there are no elements,
    it and `itemsize` are 0, so that any storage is large enough at any offset.
    """

    span: int
    itemsize: int


#: By the first tensor's shape, and the number of tensors if there are several. The newest is first.
SEEN: dict[Hashable, tuple[tuple[Callable[..., bool], list[Layout]], ...]] = {}
_layouts: dict[Hashable, Layout] = {}
_held = 0


def is_recorded() -> bool:
    """Whether a tracer or a dispatch mode must see each operator. Earlier guards then fail."""
    return bool(dispatch_mode_count() or torch.jit.is_tracing())


def are_stored(tensors: Sequence[Any], found: list[Layout]) -> bool:
    """A storage can shrink under its tensor, and no guard notices."""
    for tensor, layout in zip(tensors, found, strict=True):
        end = tensor.storage_offset() * layout.itemsize + layout.span
        if tensor.untyped_storage().nbytes() < end:
            return False
    return True


def layouts(tensors: Sequence[Any]) -> list[Layout] | None:
    """Equal only for tensors that are alike. None unless all are plain, and on GPUs."""
    global _held

    def ask(name: str) -> Iterator[Any]:  # Of every tensor, which keeps the loop out of Python.
        question = getattr(torch.Tensor, name)
        return map(question if callable(question) else attrgetter(name), tensors)

    if any(ask("is_nested")):  # A guard would end the process over one.
        return None
    key = tensors[0].shape if len(tensors) == 1 else (tensors[0].shape, len(tensors))
    alike = SEEN.get(key, ())
    for recognises, found in alike:
        if recognises(*tensors):
            return found
    unusual = (any(ask(name)) for name in ("requires_grad", "is_conj", "is_neg"))
    if not all(ask("is_cuda")) or any(unusual) or any(map(has_names, tensors)):
        return None
    if len(_layouts) > _MOST_LAYOUTS:
        _layouts.clear()
    described = zip(*map(ask, ("shape", "stride", "dtype", "get_device")), strict=True)
    found = [_layouts.get(description) or _new_layout(description) for description in described]
    # Zero tensors and wrappers have no memory. A guard tells them from a tensor that has.
    starts = map(torch.UntypedStorage.data_ptr, ask("untyped_storage"))
    if any(layout.span and not start for layout, start in zip(found, starts, strict=True)):
        return None
    # Guards never pass a list that has a tensor twice.
    if len(set(map(id, tensors))) == len(tensors) <= _MOST_GUARDED // 4:
        _held += len(tensors)
        if _held > _MOST_GUARDED:
            SEEN.clear()
            _held = len(tensors)
        guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        SEEN[key] = (guards.check, found), *alike[: _MOST_ALIKE - 1]
    return found


def _new_layout(description: tuple[Any, ...]) -> Layout:
    shape, strides, dtype, _ = description
    size = span(shape, strides) * dtype.itemsize
    return _layouts.setdefault(description, Layout(size, dtype.itemsize if size else 0))
