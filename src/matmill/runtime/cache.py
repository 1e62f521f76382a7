"""Compiled kernels on disk. The cache is disposable: whatever is wrong with it costs a compile."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

_DIGEST_BYTES = 32
_ENTRY = re.compile(r"[0-9a-f]{40}\.kernel")  # The folder may be one that holds other files.
MOST_BYTES = 512 << 20  # About ten thousand kernels.


def cache_folder() -> Path:
    if chosen := os.environ.get("MATMILL_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "matmill"


def cached(recipe: Sequence[str], build: Callable[[], bytes]) -> bytes:
    """What `build` returns. `recipe` is all that it depends on: source, compiler and options."""
    key, path = _entry(recipe)
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        binary = entry[_DIGEST_BYTES:]
        if entry[:_DIGEST_BYTES] == _digest(key, binary):
            return binary
    binary = build()
    with contextlib.suppress(OSError):
        _write_whole(path, _digest(key, binary) + binary)
        _evict(path.parent)
    return binary


def is_cached(recipe: Sequence[str]) -> bool:
    return os.path.exists(_entry(recipe)[1])


def _entry(recipe: Sequence[str]) -> tuple[bytes, Path]:
    key = hashlib.sha256("\0".join(recipe).encode()).digest()
    return key, cache_folder() / f"{key.hex()[:40]}.kernel"


def _digest(key: bytes, binary: bytes) -> bytes:
    # The key is part of it, so that a sound entry under the wrong name is refused too.
    return hashlib.sha256(key + binary).digest()


def _write_whole(path: Path, content: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(content)
        draft.replace(path)


def _evict(folder: Path) -> None:
    """The entries that were read longest ago, as far as they are over the limit."""
    entries = [(x.stat(), x.path) for x in os.scandir(folder) if _ENTRY.fullmatch(x.name)]
    excess = sum(status.st_size for status, _ in entries) - MOST_BYTES
    for status, path in sorted(entries, key=lambda entry: entry[0].st_atime):
        if excess <= 0:
            break
        os.remove(path)
        excess -= status.st_size
