"""The bytes to read, whether they are in a file, a pipe or gzip."""

from __future__ import annotations

import gzip
import io
import mmap
import os
import stat
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TypeAlias

from matmill.errors import format_bytes
from matmill.files import limits

Content: TypeAlias = bytes | mmap.mmap

PIPE = "-"
_SMALLEST_MAPPED = 16 << 20
_STEP = 1 << 20


@dataclass(frozen=True)
class Source:
    content: Content
    path: str | None = None  # A regular file that holds just this, if there is one.

    @contextmanager
    def on_disk(self) -> Iterator[str]:
        if self.path is not None:
            yield self.path
            return
        with tempfile.TemporaryDirectory(prefix="matmill-") as folder:
            copy = Path(folder, "copy")
            copy.write_bytes(self.content)
            yield str(copy)


def read(path: str) -> Source:
    if path == PIPE and sys.stdin is None:
        raise ValueError("it is closed: pipe a matrix in, or name a file")
    source = Source(_drain(sys.stdin.buffer)) if path == PIPE else _read_file(path)
    return Source(_expand(source.content)) if source.content[:2] == b"\x1f\x8b" else source


def _read_file(path: str) -> Source:
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            return Source(_drain(file))
        if status.st_size < _SMALLEST_MAPPED:
            return Source(file.read(), path)
        # The system grants a private, writable map only if it could hold a copy.
        access = mmap.ACCESS_COPY if status.st_size <= limits.memory() // 2 else mmap.ACCESS_READ
        return Source(mmap.mmap(file.fileno(), 0, access=access), path)


def _drain(pipe: BinaryIO) -> bytes:
    gathered = io.BytesIO()
    while piece := pipe.read(_STEP):
        _append(gathered, piece)
    return gathered.getvalue()


def _expand(content: Content) -> bytes:
    packed, gathered = io.BytesIO(content) if isinstance(content, bytes) else content, io.BytesIO()
    try:
        with gzip.GzipFile(fileobj=packed, mode="rb") as file:
            while piece := file.read(_STEP):
                _append(gathered, piece)
                allowed = max(limits.FREE_EXPANSION, limits.LARGEST_RATIO * packed.tell())
                if gathered.tell() > allowed:
                    raise ValueError(
                        f"it expands over {limits.LARGEST_RATIO} times, to more than "
                        f"{format_bytes(allowed)}: if you trust it, gunzip it first"
                    )
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"this gzip file is cut short or damaged ({error})") from None
    return gathered.getvalue()


def _append(gathered: io.BytesIO, piece: bytes) -> None:
    limits.check_fits(2 * (gathered.tell() + len(piece)), "reading it, with room for its numbers,")
    gathered.write(piece)
