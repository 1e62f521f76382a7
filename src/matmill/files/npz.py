"""NumPy's .npz format: a zip archive of .npy files."""

from __future__ import annotations

import errno
import lzma
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from numpy.typing import NDArray

from matmill.files import names, npy

# RuntimeError is zipfile's for a password, or a compression that it lacks.
_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError)


def names_in(path: str) -> list[str]:
    with _opened(path) as archive:
        members = archive.namelist()
    found = [member.removesuffix(".npy") for member in members if member.endswith(".npy")]
    if members and not found:
        raise ValueError("this is a zip archive but no .npz file: save a spreadsheet as CSV")
    return found


def read(path: str, name: str | None) -> NDArray[Any]:
    found = names_in(path)
    if name is None and {"format", "shape", "data"} <= set(found):
        raise ValueError("this is a SciPy sparse matrix: save it with scipy.io.mmwrite instead")
    member = names.to_read(name, found) + ".npy"
    with _opened(path) as archive, archive.open(member) as stream:
        return npy.read(stream, archive.getinfo(member).file_size)


def write(file: IO[bytes], array: NDArray[Any], name: str, old: str | None) -> None:
    """With every other array of the archive `old`."""
    with zipfile.ZipFile(file, "w") as archive:
        if old:
            _copy_others(old, archive, f"{name}.npy")
        with archive.open(f"{name}.npy", "w", force_zip64=True) as stream:
            npy.write(stream, array)


def _copy_others(path: str, target: zipfile.ZipFile, replaced: str) -> None:
    with _opened(path) as archive:
        for member in archive.infolist():
            if member.filename != replaced:
                with archive.open(member) as old, target.open(member, "w", force_zip64=True) as new:
                    shutil.copyfileobj(old, new)


@contextmanager
def _opened(path: str) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (*_DAMAGE, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.EINVAL:  # A seek before the start.
            raise
        raise ValueError(f"this is no .npz file, or is damaged ({str(error)[:200]})") from None
