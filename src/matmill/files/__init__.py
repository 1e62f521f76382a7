"""Matrices in files: picks the format, and names the file in every message."""

from __future__ import annotations

import gc
import gzip
import importlib
import math
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, cast

import numpy as np
from numpy.typing import NDArray

from matmill.dtypes import DType
from matmill.files import limits, market, names, npy, source, text
from matmill.files.cells import DecimalMark
from matmill.files.grid import Margins
from matmill.files.whole import check_writable, exiting_on_signals, locked, replacing

_ARCHIVES = {".npz": "npz", ".safetensors": "tensors"}  # Their modules, which load slowly.
_DELIMITERS = {".csv": ",", ".tsv": "\t", ".txt": " "}
_OUTPUTS = (".npy", *_ARCHIVES, ".mtx", *_DELIMITERS)
LEAST_MAPPED_BYTES = 16 << 20  # Less is not worth needing a file system that can map it.

# Some of these would otherwise pass for text with a title.
_OTHER_FORMATS = {
    **{bytes([0x80, protocol]): "a pickle" for protocol in range(2, 6)},
    b"BZh9": "compressed with bzip2",
    b"\xfd7zXZ": "compressed with xz",
    b"\x89HDF": "an HDF5 file",
    b"MATLAB 5.0 MAT": "a MATLAB file",
    b"PAR1": "a Parquet file",
    b"\xd0\xcf\x11\xe0": "an old Excel file",
}


@dataclass(frozen=True)
class Loaded:
    array: NDArray[Any]
    is_text: bool = False
    notes: list[str] = field(default_factory=list)  # What was skipped.


def load(
    given: str | os.PathLike[str],
    dtype: DType | None = None,
    decimal: DecimalMark | None = None,
    margins: Margins | None = None,
    mapped_from: float = math.inf,
    read: Callable[[str], source.Source] = source.read,
) -> Loaded:
    """The options say how to read text. A .npy file of `mapped_from` bytes or more is mapped.

    To load a pipe twice, pass a `read` that remembers it.
    """
    path, name = names.split(given)
    label = "standard input" if path == source.PIPE else path
    with _naming(label):
        found = read(path)
        suffix = _suffix_by_content(found.start) or _suffix(path)
        if suffix in _ARCHIVES:
            with found.on_disk() as stored:
                return Loaded(_archive_module(suffix).read(stored, name))
        if name is not None:
            raise ValueError(f"this is no .npz or .safetensors file, so it has no array {name!r}")
        if suffix == ".npy":
            if found.path and found.size >= mapped_from:
                return Loaded(npy.map_file(found.path))
            with found.open() as stream:
                size = stream.seek(0, os.SEEK_END)  # Of what was opened, if the file was replaced.
                stream.seek(0)
                return Loaded(npy.read(stream, size))
        limits.check_fits(found.size, "reading it as text")
        if suffix == ".mtx" or market.banner_of(found):
            array, notes = market.read(found, dtype, decimal)
        else:
            array, notes = text.read(found, dtype, decimal, margins or Margins())
    return Loaded(array, is_text=True, notes=[f"{label}: {note}" for note in notes])


def check_savable(
    given: str | os.PathLike[str], shape: tuple[int, ...], dtype: DType | None = None
) -> None:
    """Raises what `save` would, so that a caller can find out before long work."""
    path, name = names.split(given)
    suffix = _suffix(path)
    if path == source.PIPE and name is None:
        text.check_shape(shape)
        return
    with _naming(path):
        if suffix not in _OUTPUTS or (suffix in _ARCHIVES and _is_gzipped(path)):
            raise ValueError(f"an output's name ends in one of {', '.join(_OUTPUTS)}")
        if suffix in _DELIMITERS or (suffix == ".mtx" and len(shape) > 2):
            text.check_shape(shape)
        check_writable(Path(path))
        if suffix in _ARCHIVES:
            with _cleaning_up(), locked(Path(path)):
                place = _place_in_archive(path, name)
                if suffix == ".safetensors":
                    _archive_module(suffix).check_savable(dtype, *place)


def save(given: str | os.PathLike[str], array: NDArray[Any]) -> None:
    """The file appears whole or not at all."""
    check_savable(given, array.shape, array.dtype)
    path, name = names.split(given)
    if path == source.PIPE:
        sys.stdout.writelines(text.lines(array))
        return
    suffix = _suffix(path)
    turn = locked(Path(path)) if suffix in _ARCHIVES else nullcontext()
    with _naming(path), _cleaning_up(), turn, replacing(Path(path)) as draft:
        packer = gzip.GzipFile("", "wb", 6, draft, mtime=0) if _is_gzipped(path) else None
        with cast(IO[bytes], packer) if packer else nullcontext(draft) as file:
            if suffix in _ARCHIVES:
                _archive_module(suffix).write(file, array, *_place_in_archive(path, name))
            elif suffix == ".npy":
                npy.write(file, array)
            elif suffix == ".mtx":
                file.writelines(map(str.encode, market.lines(array)))
            else:
                file.writelines(map(str.encode, text.lines(array, _DELIMITERS[suffix])))


def save_computed(
    given: str | os.PathLike[str],
    shape: tuple[int, ...],
    dtype: DType,
    compute: Callable[[NDArray[Any] | None], Any],
) -> None:
    """`save(given, compute(None))`, but a large .npy is mapped and handed to `compute` to fill.

    Windows cannot replace or rename a mapped file, so `compute` must let go of its own maps.
    """
    check_savable(given, shape, dtype)
    path, _ = names.split(given)
    if not path.lower().endswith(".npy") or math.prod(shape) * dtype.itemsize < LEAST_MAPPED_BYTES:
        product = np.asarray(compute(None))
        if path != source.PIPE:
            gc.collect()  # A cycle may still hold a map.
        save(given, product)
        return
    with _cleaning_up(), replacing(Path(path)) as draft:
        array = npy.map_draft(draft, shape, dtype)
        compute(array)
        array.flush()
        del array
        gc.collect()


def is_same_file(given: str | os.PathLike[str], other: Path) -> bool:
    """Whether writing to `other` would change `given`, which need not exist yet."""
    path, _ = names.split(given)
    try:
        status = os.fstat(sys.stdin.fileno()) if path == source.PIPE else os.stat(path)
        return os.path.samestat(status, other.stat())
    except (OSError, AttributeError):  # No such file, or no standard input.
        return path != source.PIPE and os.path.realpath(path) == os.path.realpath(other)


def _suffix_by_content(start: bytes) -> str | None:
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        return ".npy"
    if start[4:9] == b"\0\0\0\0{":  # The length of a header, and the header's first byte.
        return ".safetensors"
    if start.startswith(b"PK\x03\x04"):
        return ".npz"
    for magic, kind in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise ValueError(f"this is {kind}: save it as .npy or .csv")
    return None


def _suffix(path: str) -> str:
    return Path(path.lower().removesuffix(".gz")).suffix


def _is_gzipped(path: str) -> bool:
    return path.lower().endswith(".gz")


def _archive_module(suffix: str) -> Any:
    return importlib.import_module(f"{__name__}.{_ARCHIVES[suffix]}")


def _place_in_archive(path: str, name: str | None) -> tuple[str, str | None]:
    """The name to write under, and the archive whose other arrays are to be kept."""
    old = path if os.path.exists(path) and os.path.getsize(path) else None
    present = _archive_module(_suffix(path)).names_in(old) if old else []
    return names.to_write(name, present), old


@contextmanager
def _cleaning_up() -> Iterator[None]:
    """A signal that would end the program still does, but only once drafts and locks are gone."""
    caught: list[int] = []
    try:
        with exiting_on_signals() as caught:
            yield
    finally:
        if caught:
            signal.raise_signal(caught[0])


@contextmanager
def _naming(label: str) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        problem = f"this {error.encoding} text is cut short or damaged ({error.reason})"
        raise ValueError(f"{label}: {problem}") from None
    except ValueError as error:
        raise ValueError(f"{label}: {error}") from None
    except MemoryError as error:
        raise MemoryError(f"{label}: {str(error) or 'out of memory'}") from None
