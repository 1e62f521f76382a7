"""The bytes to read, whether they are in a file, a pipe or gzip."""

from __future__ import annotations

import gzip
import io
import os
import stat
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from matmill.errors import format_bytes
from matmill.files import limits

PIPE = "-"
_STEP = 1 << 20


@dataclass(frozen=True)
class Source:
    start: bytes  # All of it, unless it is a large regular file.
    size: int
    path: str | None = None  # A regular file that holds just this, if there is one.

    def open(self) -> BinaryIO:
        is_on_disk = self.path is not None and len(self.start) < self.size
        return open(str(self.path), "rb") if is_on_disk else io.BytesIO(self.start)

    @contextmanager
    def on_disk(self) -> Iterator[str]:
        if self.path is not None:
            yield self.path
            return
        with tempfile.TemporaryDirectory(prefix="matmill-") as folder:
            copy = Path(folder, "copy")
            copy.write_bytes(self.start)
            yield str(copy)


def read(path: str) -> Source:
    if path == PIPE and sys.stdin is None:
        raise ValueError("it is closed: pipe a matrix in, or name a file")
    source = _drain(sys.stdin.buffer) if path == PIPE else _read_file(path)
    return _expand(source) if source.start.startswith(b"\x1f\x8b") else source


def _read_file(path: str) -> Source:
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            return _drain(file)
        start = file.read(_STEP if status.st_size > _STEP else -1)
        return Source(start, max(status.st_size, len(start)), path)


def _drain(pipe: BinaryIO) -> Source:
    gathered = io.BytesIO()
    while piece := pipe.read(_STEP):
        _append(gathered, piece)
    return Source(gathered.getvalue(), gathered.tell())


def _expand(source: Source) -> Source:
    gathered = io.BytesIO()
    try:
        with source.open() as packed, gzip.GzipFile(fileobj=packed, mode="rb") as file:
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
    return Source(gathered.getvalue(), gathered.tell())


def _append(gathered: io.BytesIO, piece: bytes) -> None:
    limits.check_fits(2 * (gathered.tell() + len(piece)), "reading it, with room for its numbers,")
    gathered.write(piece)
