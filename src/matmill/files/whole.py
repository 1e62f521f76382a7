"""Writing a file so that an interruption, a full disk or another writer loses nothing."""

from __future__ import annotations

import errno
import functools
import os
import shutil
import signal
import stat
import sys
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_ENDINGS = [number for number in signal.Signals if number.name in ("SIGHUP", "SIGTERM")]
_DESCRIPTORS = Path("/proc/self/fd")


def check_writable(path: Path) -> None:
    path.parent.stat()
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file, so it cannot be replaced")
    if path.exists() and not os.access(path, os.W_OK):  # Renaming over it would not ask.
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    with _behind_links(path) as target:
        draft = target.with_name(f".matmill-{os.urandom(8).hex()}")
        try:
            file, handle = _open_draft(draft, 0o600 if target.exists() else 0o666)
            with file:
                yield file
                file.flush()
                os.fsync(file.fileno())
                if target.exists():
                    _copy_access(target, handle)
                if handle != draft:  # Python follows the handle only if it is given a descriptor.
                    os.link(handle, draft, src_dir_fd=file.fileno())
            draft.replace(target)
        finally:
            with suppress(OSError):  # Windows cannot delete a draft that a traceback keeps mapped.
                draft.unlink()


def _open_draft(draft: Path, mode: int) -> tuple[BinaryIO, Path]:
    """The file, and a path to it. Linux leaves it unnamed, so that it ends with the process."""
    if sys.platform == "linux" and _DESCRIPTORS.is_dir():
        with suppress(OSError):  # Network file systems have no such files.
            descriptor = os.open(draft.parent, os.O_TMPFILE | os.O_RDWR, mode)
            return open(descriptor, "r+b"), _DESCRIPTORS / str(descriptor)
    return open(draft, "x+b", opener=functools.partial(os.open, mode=mode)), draft


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keeps out the other threads and processes that would change this file, by any link."""
    from filelock import FileLock

    with _behind_links(path) as target:
        # The file's own name may be too long to add to, and some systems ignore its case.
        lock = target.with_name(f".matmill-{zlib.crc32(os.fsencode(target.name.lower())):x}.lock")
        with FileLock(lock):
            try:
                yield
            finally:
                # Safe only while it is held: FileLock tries again if it has locked a deleted file.
                with suppress(OSError):
                    lock.unlink()


@contextmanager
def exiting_on_signals() -> Iterator[list[int]]:
    """SIGHUP and SIGTERM raise SystemExit, so that drafts are removed. Yields those that came.

    A signal that the program handles or ignores, as under nohup, is left alone.
    """
    caught: list[int] = []

    def leave(number: int, _: object) -> None:
        caught.append(number)
        if len(caught) == 1:  # A closing terminal sends two, and the second would stop the removal.
            raise SystemExit(128 + number)

    may_handle = threading.current_thread() is threading.main_thread()
    fatal = [n for n in _ENDINGS if may_handle and signal.getsignal(n) == signal.SIG_DFL]
    try:
        for number in fatal:
            signal.signal(number, leave)
        yield caught
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def _behind_links(path: Path) -> Iterator[Path]:
    try:
        yield Path(os.path.realpath(path))
    except OSError as error:  # Name the user's file, not the draft or the lock.
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None


def _copy_access(old: Path, new: Path) -> None:
    """The permissions and access list, and the group and owner where the system allows."""
    status = old.stat()
    shutil.copystat(old, new)
    os.utime(new)
    if hasattr(os, "chown"):
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):
                os.chown(new, owner, group)
    if new.stat().st_gid != status.st_gid:  # Another group gets no more than everybody had.
        new.chmod(status.st_mode & (~stat.S_IRWXG | (status.st_mode & stat.S_IRWXO) << 3))
