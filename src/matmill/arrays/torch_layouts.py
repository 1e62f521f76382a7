"""Names the layouts of GPU tensors, quickly where tensors like them have been seen before.

Asking a tensor for its shape, strides, type, device and flags takes a microsecond, which is much
of a small product. torch.compile's guards compare them all in one call, and hold no tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import torch

_GUARDS = getattr(torch._C._dynamo.guards, "TensorGuards", None)
_MOST_NAMES = 1 << 15
_MOST_GUARDED = 1 << 17  # Tensors, at a few hundred bytes each.
_MOST_ALIKE = 4

#: By the first tensor's shape, and the number of tensors if there are several. The newest is first.
SEEN: dict[Hashable, tuple[tuple[Callable[..., bool], list[object]], ...]] = {}
_names: dict[Hashable, object] = {}  # A name is quicker to hash than a layout.
_held = 0


def layouts(tensors: Sequence[Any]) -> list[object] | None:
    """Equal only for tensors that are alike. None unless all are plain, and on GPUs."""
    global _held

    def ask(name: str) -> Iterator[Any]:  # Of every tensor, which keeps the loop out of Python.
        question = getattr(torch.Tensor, name)
        return map(question if callable(question) else attrgetter(name), tensors)

    if any(ask("is_nested")):  # A guard would end the process over one.
        return None
    key = tensors[0].shape if len(tensors) == 1 else (tensors[0].shape, len(tensors))
    alike = SEEN.get(key, ())
    for recognises, names in alike:
        if recognises(*tensors):
            return names
    unusual = (any(ask(name)) for name in ("requires_grad", "is_conj", "is_neg"))
    if not all(ask("is_cuda")) or any(unusual):
        return None
    if len(_names) > _MOST_NAMES:
        _names.clear()
    described = zip(*map(ask, ("shape", "stride", "dtype", "get_device")), strict=True)
    names = [_names.setdefault(layout, object()) for layout in described]
    # Guards never pass a list that has a tensor twice.
    if _GUARDS and len(set(map(id, tensors))) == len(tensors) <= _MOST_GUARDED // 4:
        _held += len(tensors)
        if _held > _MOST_GUARDED:
            SEEN.clear()
            _held = len(tensors)
        guards = _GUARDS(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        SEEN[key] = (guards.check, names), *alike[: _MOST_ALIKE - 1]
    return names
