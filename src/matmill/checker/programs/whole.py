"""Builds a program and runs it to its end."""

from __future__ import annotations

import contextlib
import itertools
from pathlib import Path

from matmill.checker.building.compilers import DeviceCode, is_users, with_nvcc
from matmill.checker.building.kernels import Build
from matmill.checker.building.source import Source, source_of
from matmill.checker.log import Log, finding
from matmill.checker.programs.crashes import USUAL_STACK_BYTES, crash, large_stack
from matmill.checker.programs.examiner import Examiner, ProgramStopped, Seen
from matmill.checker.programs.process import Process, link
from matmill.checker.programs.runtime import Runtime
from matmill.checker.report import ObstacleError
from matmill.checker.settings import Settings

_folders = itertools.count()


def build_with_nvcc(
    source: Source, settings: Settings, folder: Path, epilogue: str = ""
) -> tuple[Build, Path]:
    """With the host's object file."""

    def compiled(architecture: str | None = None) -> tuple[DeviceCode, Path]:
        return with_nvcc(source, settings, folder / f"unit{next(_folders)}", epilogue, architecture)

    code, host = compiled()
    return Build(code, lambda architecture: compiled(architecture)[0], settings.memory_limit), host


def build_program(
    source: Source, settings: Settings, folder: Path, epilogue: str = ""
) -> tuple[list[Build], Path]:
    units = [build_with_nvcc(source, settings, folder, epilogue)]
    units += [build_with_nvcc(source_of(x), settings, folder) for x in settings.sources]
    builds, objects = zip(*units, strict=True)
    return list(builds), link(objects, folder, may_lack=bool(epilogue))


def name_unlaunched(builds: list[Build], log: Log) -> None:
    kernels = [x for build in builds for x in build.kernels.values()]
    own = {x.name for x in kernels if x.line and is_users(x.line.file)}
    if names := sorted(own - {x.name for x in kernels if x.is_launched}):
        log.checked(f"not checked, since nothing launched them: {', '.join(names)}")


def check_program(source: Source, settings: Settings, folder: Path, log: Log) -> list[Seen]:
    """Returns its different launches."""
    builds, program = build_program(source, settings, folder)
    process = Process(program, settings, log)
    runtime = Runtime(process, builds, settings.memory_limit, log)
    examiner, top, is_deep = Examiner(runtime, source, settings, log), 0, False
    try:
        with contextlib.suppress(ConnectionError):
            while request := process.next_request():
                top = max(top, request.stack)
                if not is_deep and (is_deep := 0 < request.stack < top - USUAL_STACK_BYTES):
                    log.add(large_stack(top - request.stack, process.line_of(request.frames)))
                runtime.serve(request)
        status, report = process.end()
    except ProgramStopped:
        return []
    finally:
        process.kill()
        examiner.conclude()
    if crashed := crash(process, runtime.memory, status, report):
        log.add(crashed)
    if not examiner.seen and not log.errors:
        why = f"the program ended with status {status}, and launched no kernel"
        raise ObstacleError(f"{why}: its arguments go after --")
    name_unlaunched(builds, log)
    if status and not log.errors and examiner.is_whole:
        message = f"the program ends with status {status}, though no launch was at fault"
        repair = "Look at its host code: what it passes, and what it compares with."
        log.add(finding("exit-status", None, message, repair))
    if not examiner.is_whole:
        why = "the program went on with a sample of its results"
        log.checked(f"{why}, so its own verdict means nothing")
    return list(examiner.seen.values())
