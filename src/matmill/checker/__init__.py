"""Finds the fault in the user's own CUDA kernel, with no GPU."""

from __future__ import annotations

import codecs
import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from matmill.checker.report import ObstacleError, Report
from matmill.checker.settings import Settings, parse_settings

_MOST_OUTPUT = 1 << 20
# Causes come before what they may have caused. Other kinds lie between, in the order of finding.
_FIRST = "host-stack", "bad-call", "bad-copy", "illegal-launch", "host-pointer", "never-written"
_LAST = "narrow-sum", "host-crash", "exit-status"


def check(
    subject: str | os.PathLike[str] | Callable[[Any, Any], Any], /, **settings: Any
) -> Report:
    """A report that is true where nothing is wrong with a CUDA file, or with a function `f(a, b)`.

    A file is a whole program, a bare kernel, or a host function that launches one. It is compiled
    and run on the CPU, in another process. That is no sandbox.

    Args:
        size: Only these sizes, each as "MxKxN" or (M, K, N).
        kernel: The kernel or host function to check, such as "gemm<float,32>".
        block, grid, shared: Its launch, such as "16x16", "ceil(N/16),ceil(M/16)" and 2048.
        roles: What parameters are, such as {"out": "C", "width": "N"}.
        layout: "row", "col", or one for each of A, B and C.
        defines, includes, sources: Macros, folders of headers, and the program's other files.
        arguments, input: The program's arguments, and its standard input as text.
        timeout, memory_limit: Seconds, and bytes or text such as "2GiB".
        gpu: If false, a kernel is not also run and timed on a GPU.
        dtype, library: For a function: its operands' type, and whose arrays they are: "numpy",
            "torch", "torch-cuda" or "cupy".
    """
    if not callable(subject):
        text = settings.pop("input", "")
        with tempfile.TemporaryFile() as file:
            file.write(text.encode())
            file.seek(0)
            return check_file(os.fspath(subject), parse_settings(**settings), stdin=file)
    # These load the emulator, which for a file only the worker needs.
    from matmill.checker.claims.python_functions import check_function
    from matmill.checker.log import Log

    if unknown := settings.keys() - {"size", "dtype", "library"}:
        takes = "a function takes size, dtype and library"
        raise TypeError(f"{min(unknown)}= is for a CUDA file: {takes}")
    report, sizes = Report(), parse_settings(size=settings.get("size", ())).sizes
    log = Log(getattr(subject, "__name__", "the function"), lambda *event: _record(report, *event))
    try:
        check_function(subject, sizes, settings.get("dtype"), settings.get("library"), log)
    except ObstacleError as error:
        report.obstacle = f"not checked: {error}"
    return report


def check_file(
    path: str,
    settings: Settings,
    *,
    stdin: Any = None,
    watch: Callable[[str, Any], None] | None = None,
) -> Report:
    """`watch` is told of the program's output, and of progress, as they come."""
    for each in (path, *settings.sources):
        start = Path(each).read_bytes()[:4096]
        if b"\0" in start and not start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise ValueError(f"{each} is not text: name the .cu file")
        if '"' in (whole := os.path.abspath(each)):
            raise ValueError(f"{whole}: NVIDIA's assembler takes no path with a double quote in it")
    for each in settings.includes:
        os.listdir(each)  # A compiler would pass over a folder that is not there.
    report, is_done = Report(), False
    paths = os.pathsep.join(filter(None, sys.path))
    with tempfile.TemporaryDirectory(prefix="matmill-") as folder:
        Path(folder, "request").write_bytes(pickle.dumps((path, settings)))
        with Path(folder, "errors").open("w+b") as errors, subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__name__}.worker", folder],
            stdin=stdin, stdout=subprocess.PIPE, stderr=errors, start_new_session=True,
            env={**os.environ, "PYTHONPATH": paths, "TMPDIR": folder},
        ) as worker:  # fmt: skip
            timer = threading.Timer(min(settings.timeout, threading.TIMEOUT_MAX), _end, [worker])
            timer.start()
            try:
                assert worker.stdout
                with contextlib.suppress(EOFError, pickle.UnpicklingError):
                    while not (is_done := (event := pickle.load(worker.stdout))[0] == "done"):
                        _record(report, *event)
                        if watch:
                            watch(*event)
                is_late = timer.finished.wait(0 if is_done else 0.1)
            finally:
                timer.cancel()
                _end(worker)
            errors.seek(0)
            last_words = errors.read().decode(errors="replace").strip()[-2000:]
    if not is_done:
        why = f"the checker has failed; please report it:\n{last_words}"
        if is_late:
            seconds = f"{settings.timeout:g} s"
            why = f"it has not ended after {seconds}: use smaller sizes, or raise --timeout"
        report.obstacle = f"{path}: not checked to the end: {why}"
    return report


def _end(worker: subprocess.Popen[bytes]) -> None:
    """With its compilers and the user's program."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(worker.pid, signal.SIGKILL) if hasattr(os, "killpg") else worker.kill()


def _record(report: Report, name: str, value: Any) -> None:
    if name == "findings":
        report.findings.append(value)
        ranks = {kind: rank for rank, kind in enumerate((*_FIRST, "", *_LAST))}
        report.findings.sort(key=lambda x: (not x.is_error, ranks.get(x.kind, ranks[""])))
    elif name == "checked":
        report.checked.append(value)
    elif name == "output":
        report.output = (report.output + value)[-_MOST_OUTPUT:]
    elif name != "progress":
        report.obstacle, report._is_bad_input = value, name == "bad input"
