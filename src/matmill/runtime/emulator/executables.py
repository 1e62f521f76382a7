"""Kernels in PTX as loaded host code, by way of the cache."""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Callable, Sequence

from matmill.runtime.cache import cached
from matmill.runtime.emulator import jit
from matmill.runtime.emulator.machine import Executable
from matmill.runtime.emulator.translator import translate
from matmill.runtime.emulator.translator.layout import Frames
from matmill.runtime.emulator.translator.ptx import Module


def executable(
    recipe: Sequence[str],
    module: Callable[[], Module],
    name: str,
    is_users: Callable[[str], bool] = lambda file: True,
    frames: Frames | None = None,
) -> Executable:
    """`recipe` is all that the other arguments depend on."""
    recipe = (*recipe, name, *jit.recipe())
    prefix = hashlib.sha256("\0".join(recipe).encode()).hexdigest()[:20] + "."

    def build() -> bytes:
        text, translation = translate(module(), name, prefix, is_users, frames)
        return pickle.dumps((jit.object_code(text), translation))

    code, translation = pickle.loads(cached(recipe, build))
    return Executable(translation, jit.load(code, translation.symbol))
