"""Checks one CUDA file: as a program, or its host functions, or its bare kernels."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable
from pathlib import Path

from matmill.checker import on_gpu
from matmill.checker.building.compilers import can_build_host_code, with_nvrtc, with_nvrtc_apart
from matmill.checker.building.kernels import Build, UserKernel
from matmill.checker.building.source import Source, base_name, source_of
from matmill.checker.claims.attempts import Callee
from matmill.checker.claims.checking import check_claim
from matmill.checker.claims.kernels import BareKernel
from matmill.checker.launches import Runner
from matmill.checker.log import Log
from matmill.checker.report import CompileError, NoProductError, ObstacleError
from matmill.checker.settings import Settings, is_count


def check_source(path: str, settings: Settings, folder: Path, log: Log) -> None:
    source = source_of(path)
    wants_a_kernel = bool(settings.block or settings.grid or settings.shared)
    wants_a_claim = wants_a_kernel or settings.kernel or settings.sizes or settings.roles
    if source.has_main and not wants_a_claim:
        return _check_program(source, settings, folder, log)
    names = []
    if settings.kernel:
        is_host = base_name(settings.kernel) in [x.name for x in source.host_functions]
        names = [settings.kernel] * is_host
    elif not wants_a_kernel and can_build_host_code():
        launchers = (x for x in source.launchers if x.name != "main" and "template" not in x.head)
        names = list(dict.fromkeys(x.name for x in launchers))
    if names:
        from matmill.checker.programs.host_functions import host_functions

        callees: Iterable[Callee] = host_functions(source, names, settings, folder, log)
    else:
        kernels = _chosen(_build(source, settings, folder), settings.kernel)
        callees = (BareKernel(x, Runner(log), shared=settings.shared) for x in kernels)
    return _check_each(callees, source, settings, log)


def _check_program(source: Source, settings: Settings, folder: Path, log: Log) -> None:
    if os.name != "posix":
        remedy = "name a kernel with --kernel"
        raise ObstacleError(f"a whole program can be checked only on Linux: {remedy}")
    from matmill.checker.programs.whole import check_program

    right = [x for x in check_program(source, settings, folder, log) if x.is_right and x.recognised]
    if right and not log.errors and on_gpu.is_wanted(settings):
        for seen in {x.first.kernel: x for x in right}.values():
            assert seen.recognised
            on_gpu.time_again(seen.recognised.result, log)


def _build(source: Source, settings: Settings, folder: Path) -> Build:
    for_debugging = with_nvrtc_apart if on_gpu.is_wanted(settings) else with_nvrtc
    try:
        optimised = functools.partial(with_nvrtc, source, settings)
        return Build(for_debugging(source, settings), optimised, settings.memory_limit)
    except CompileError:
        if not can_build_host_code():
            raise
    # It may need more of the host's headers than NVRTC has. If not, nvcc says what is wrong.
    from matmill.checker.programs.whole import build_with_nvcc

    is_template = "<" in (settings.kernel or "")
    instance = f"void* matmill_instance = (void*){settings.kernel};" if is_template else " "
    return build_with_nvcc(source, settings, folder, instance)[0]


def _chosen(build: Build, name: str | None) -> list[UserKernel]:
    kernels = list(build.kernels.values())
    if not kernels:
        remedy = "name a template's instance, as in --kernel 'gemm<float,32>'"
        raise CompileError(f"it has no kernel to run: {remedy}")
    if not name:
        return kernels
    alike = [x for x in kernels if base_name(x.name) == base_name(name)]
    if not alike:
        names = ", ".join(x.name for x in kernels)
        raise CompileError(f"it has no kernel or function {name}: it has {names}")
    return [x for x in alike if re.sub(r"\s", "", x.name) == re.sub(r"\s", "", name)] or alike


def _check_each(callees: Iterable[Callee], source: Source, settings: Settings, log: Log) -> None:
    """Helpers beside a product are passed over, with a word."""
    defines = (x.partition("=") for x in settings.defines)
    defined = {name: int(value) for name, _, value in defines if is_count(value)}
    obstacles, count = [], 0
    for callee in callees:
        count += 1
        values = enumerate(callee.signature.template_values)
        constants = source.constants | {f"template value {i}": x for i, x in values if x} | defined
        try:
            right = check_claim(callee, constants, settings, log)
        except NoProductError as error:
            obstacles.append(str(error))
            continue
        if right and on_gpu.is_wanted(settings):
            on_gpu.time_claim(right, settings, log)
    if len(obstacles) == count:
        raise ObstacleError(obstacles[0])
    for reason in obstacles:
        log.checked(f"not checked: {reason}")
