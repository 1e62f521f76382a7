"""Compiled kernels on disk. The cache is disposable: whatever is wrong with it costs a compile."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

_DIGEST_BYTES = 32


def cache_folder() -> Path:
    if chosen := os.environ.get("MATMILL_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "matmill"


def cached(recipe: Sequence[str], build: Callable[[], bytes]) -> bytes:
    """What `build` returns. `recipe` is all that it depends on: source, compiler and options."""
    key = hashlib.sha256("\0".join(recipe).encode()).digest()
    path = cache_folder() / f"{key.hex()[:40]}.kernel"
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        binary = entry[_DIGEST_BYTES:]
        if entry[:_DIGEST_BYTES] == _digest(key, binary):
            return binary
    binary = build()
    with contextlib.suppress(OSError):
        _write_whole(path, _digest(key, binary) + binary)
    return binary


def _digest(key: bytes, binary: bytes) -> bytes:
    # The key is part of it, so that a sound entry under the wrong name is refused too.
    return hashlib.sha256(key + binary).digest()


def _write_whole(path: Path, content: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(content)
        draft.replace(path)
