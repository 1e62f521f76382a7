"""Checks one CUDA file: as a program, or its host functions, or its bare kernels."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from matmill.checker import on_gpu
from matmill.checker.building.compilers import can_build_host_code, with_nvrtc, with_nvrtc_apart
from matmill.checker.building.kernels import Build, UserKernel
from matmill.checker.building.source import Source, source_of
from matmill.checker.claims.attempts import Callee, make_operands
from matmill.checker.claims.checking import check_claim
from matmill.checker.claims.kernels import BareKernel
from matmill.checker.claims.probing import Guess
from matmill.checker.launches import Launch, Runner, holding
from matmill.checker.log import Log
from matmill.checker.products.model import C, Product
from matmill.checker.products.verdicts import Pointer, Result
from matmill.checker.report import CompileError, NoProductError, ObstacleError
from matmill.checker.settings import Settings, Size, is_count
from matmill.errors import DeviceError
from matmill.runtime.emulator.abi import Flag
from matmill.runtime.emulator.machine import Buffer

_TIMED = Size(2048, 2048, 2048, 8)


def check_file(path: str, settings: Settings, folder: Path, log: Log) -> None:
    source = source_of(path)
    wants_a_kernel = bool(settings.block or settings.grid or settings.shared)
    if source.has_main and not (
        settings.kernel or settings.sizes or settings.roles or wants_a_kernel
    ):
        return _check_program(source, settings, folder, log)
    if settings.kernel:
        is_host = _base_name(settings.kernel) in [x.name for x in source.host_functions]
        names = [settings.kernel] * is_host
    else:
        launchers = [
            x.name for x in source.launchers if x.name != "main" and "template" not in x.head
        ]
        names = (
            list(dict.fromkeys(launchers)) if not wants_a_kernel and can_build_host_code() else []
        )
    if names:
        from matmill.checker.programs.host_functions import host_functions

        callees: Iterable[Callee] = host_functions(source, names, settings, folder, log)
    else:
        kernels = _chosen(_build(source, settings, folder), settings.kernel)
        callees = (BareKernel(x, Runner(log), shared=settings.shared) for x in kernels)
    return _check_each(callees, source, settings, log)


def _check_program(source: Source, settings: Settings, folder: Path, log: Log) -> None:
    if os.name != "posix":
        raise ObstacleError(
            "a whole program can be checked only on Linux: name a kernel with --kernel"
        )
    from matmill.checker.programs.whole import check_program

    right = [x for x in check_program(source, settings, folder, log) if x.is_right and x.recognised]
    if log.errors or not (right and settings.uses_gpu and on_gpu.usable_gpu()):
        return
    for seen in {x.first.kernel: x for x in right}.values():
        assert seen.recognised
        result = seen.recognised.result
        (run,) = result.runs
        result.pointers[C].elements(run.buffers)[:] = result.values.before
        _time(run.launch, run.buffers, result.product, result.pointers, result, log)


def _base_name(name: str) -> str:
    return name.partition("<")[0].rpartition(":")[2].strip()


def _build(source: Source, settings: Settings, folder: Path) -> Build:
    for_debugging = with_nvrtc_apart if settings.uses_gpu and on_gpu.usable_gpu() else with_nvrtc
    try:
        optimised = functools.partial(with_nvrtc, source, settings)
        return Build(for_debugging(source, settings), optimised, settings.memory_limit)
    except CompileError:
        if not can_build_host_code():
            raise
    # It may need more of the host's headers than NVRTC has. If not, nvcc says what is wrong.
    from matmill.checker.programs.whole import build_with_nvcc

    instance = (
        f"void* matmill_instance = (void*){settings.kernel};"
        if "<" in (settings.kernel or "")
        else " "
    )
    return build_with_nvcc(source, settings, folder, instance)[0]


def _chosen(build: Build, name: str | None) -> list[UserKernel]:
    kernels = list(build.kernels.values())
    if not kernels:
        raise CompileError(
            "it has no kernel to run: name a template's instance, as in --kernel 'gemm<float,32>'"
        )
    if not name:
        return kernels
    alike = [x for x in kernels if _base_name(x.name) == _base_name(name)]
    if not alike:
        raise CompileError(
            f"it has no kernel or function {name}: it has {', '.join(x.name for x in kernels)}"
        )
    return [x for x in alike if re.sub(r"\s", "", x.name) == re.sub(r"\s", "", name)] or alike


def _check_each(callees: Iterable[Callee], source: Source, settings: Settings, log: Log) -> None:
    """Helpers beside a product are passed over, with a word."""
    obstacles, count = [], 0
    for callee in callees:
        count += 1
        values = re.findall(r"\b\d+", callee.signature.name)
        constants = source.constants | {
            f"template value {i}": int(x) for i, x in enumerate(values) if int(x)
        }
        constants |= {
            name: int(x)
            for name, _, x in (y.partition("=") for y in settings.defines)
            if is_count(x)
        }
        try:
            right = check_claim(callee, constants, settings, log)
        except NoProductError as error:
            obstacles.append(str(error))
            continue
        if right and settings.uses_gpu and on_gpu.usable_gpu():
            _time_claim(right, settings, log)
    if len(obstacles) == count:
        raise ObstacleError(obstacles[0])
    for reason in obstacles:
        log.checked(f"not checked: {reason}")


def _time_claim(guess: Guess, settings: Settings, log: Log) -> None:
    (callee, convention, first), known = guess, guess.attempt.result.product
    size = max(settings.sizes, key=lambda x: x.multiplications, default=convention.allowed(_TIMED))
    operands = make_operands(callee, replace(convention, layout=known.layout), size)
    launches = callee.launches(operands.arguments, operands.buffers, size)
    if len(launches) == 1:
        product = replace(operands.product, beta=known.beta, shared=known.shared)
        _time(launches[0], operands.buffers, product, operands.pointers, first.result, log)
    else:
        log.checked(f"not timed on the GPU: it makes {len(launches)} launches")


def _time(
    launch: Launch,
    buffers: list[Buffer],
    product: Product,
    pointers: Sequence[Pointer],
    result: Result,
    log: Log,
) -> None:
    is_apart = any(
        (x.flags & Flag.READ).any()
        for x in result.runs[0].buffers
        if x.name in launch.kernel.build.variables
    )
    if is_apart or not all(holding(buffers, x) for x in launch.pointers.values() if x):
        log.checked("not timed on the GPU: it uses memory beside its operands")
        return
    try:
        on_gpu.time_on_gpu(launch, [x for x in buffers if x.size], product, pointers, result, log)
    except (DeviceError, CompileError, MemoryError) as error:
        log.checked(f"not timed on the GPU: {str(error).splitlines()[0]}")
