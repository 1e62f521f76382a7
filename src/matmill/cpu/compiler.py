"""Kernels as machine code: compiled by Numba or its LLVM once for each machine, then loaded.

Numba's own cache needs Numba imported to be read, and is safe neither from damage nor from two
processes writing at once. So the object code goes into the cache that GPU kernels use.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import os
import threading
from collections.abc import Callable
from importlib import resources
from typing import Any, TypeAlias

from matmill.cpu.kernel import CpuKernel
from matmill.cpu.lanes import INSTRUCTION_SETS, InstructionSet
from matmill.dtypes import FLOAT16
from matmill.errors import DeviceError
from matmill.runtime.cache import cached

#: Takes the addresses of a, b, out and the layout, and a range of work. It releases the GIL.
Entry: TypeAlias = Callable[[int, int, int, int, int, int], None]

_PROTOTYPE = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4, ctypes.c_int64, ctypes.c_int64)
_SYMBOL = "matmill_kernel"
_PACKAGE = "matmill.cpu"
_KERNEL_INPUTS = ("compiler.py", "kernel.py", "lanes.py")  # Beside the kernels themselves.

_loaded: dict[CpuKernel, tuple[Entry, Any]] = {}  # With the engine that owns each one's code.
_lock = threading.Lock()

if hasattr(os, "register_at_fork"):  # A child must not inherit a half-finished compile.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def load(kernel: CpuKernel) -> Entry:
    if kernel not in _loaded:
        with _lock:
            if kernel not in _loaded:
                try:
                    _loaded[kernel] = _link(kernel)
                except Exception as error:  # A broken Numba fails in many ways.
                    raise DeviceError(
                        f"Numba could not build a CPU kernel ({error}): "
                        "run `pip install --upgrade numba`, or use another strategy"
                    ) from error
    return _loaded[kernel][0]


@functools.cache
def instruction_sets_here() -> list[InstructionSet]:
    """The best first."""
    with _lock:
        from llvmlite import binding as llvm

        features = {name for name, is_there in llvm.get_host_cpu_features().items() if is_there}
    return [x for x in INSTRUCTION_SETS.values() if x.features <= features]


def _link(kernel: CpuKernel) -> tuple[Entry, Any]:
    import llvmlite
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
    features = _masked(llvm.get_host_cpu_features(), kernel.instructions).flatten()
    if FLOAT16 in (kernel.a, kernel.b, kernel.out) and not _converts_float16(triple, features):
        raise RuntimeError("this CPU has no float16 instructions")
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu, features, 3, jit=True)
    recipe = (repr(kernel), llvmlite.__version__, triple, cpu, features, *_sources())
    code = cached(
        recipe, lambda: (_compile_vectors if kernel.instructions else _compile)(kernel, machine)
    )
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return _PROTOTYPE(engine.get_function_address(_SYMBOL)), engine


def _masked(features: Any, instructions: str) -> Any:
    """Without the wider vectors and the dot products that an instruction set lacks."""
    if instructions and (isa := INSTRUCTION_SETS[instructions]).name != "avx512-vnni":
        for name in features:
            is_wider = name.startswith(("avx512", "avx10")) and isa.vector_bytes < 64
            is_newer = "vnni" in name or name in ("avx2", "fma")
            features[name] &= name in isa.features or not (is_wider or is_newer)
    return features


def _converts_float16(triple: str, features: str) -> bool:
    """Elsewhere LLVM calls a library for that, which Python may lack."""
    return "+f16c" in features or triple.startswith(("aarch64", "arm64"))


@functools.cache
def _sources() -> list[str]:
    folder = resources.files(_PACKAGE)
    files = [*(folder / name for name in _KERNEL_INPUTS), *(folder / "kernels").iterdir()]
    return sorted(file.read_text("utf-8") for file in files if file.name.endswith(".py"))


def _source_of(kernel: CpuKernel) -> Any:
    return importlib.import_module(f"{_PACKAGE}.kernels.{kernel.name.partition('.')[0]}")


def _compile_vectors(kernel: CpuKernel, machine: Any) -> bytes:
    from llvmlite import binding as llvm

    from matmill.cpu.kernels.builder import Builder

    code = Builder(_SYMBOL)
    _source_of(kernel).write(code, kernel)
    code.ret_void()
    # Windows grows a stack only a page at a time.
    text = str(code.module).replace("\n{\n", ' "probe-stack"="inline-asm"\n{\n', 1)
    module, passes = llvm.parse_assembly(text), llvm.create_new_module_pass_manager()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    passes.add_sroa_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(1)))
    return bytes(machine.emit_object(module))


def _compile(kernel: CpuKernel, machine: Any) -> bytes:
    import numba
    from llvmlite import binding as llvm

    from matmill.cpu.kernels.elements import stored_type

    elements = [numba.from_dtype(stored_type(t)) for t in (kernel.a, kernel.b, kernel.out)]
    pointers = map(numba.types.CPointer, (*elements, numba.int64))
    source = _source_of(kernel)
    signature = numba.void(*pointers, numba.int64, numba.int64)
    compiled = numba.cfunc(signature, error_model="numpy", forceinline=True)(source.build(kernel))

    module = llvm.parse_assembly(compiled.inspect_llvm())
    for part in module.functions:
        if part.name == compiled.native_name:
            part.name = _SYMBOL
        elif not part.is_declaration:
            part.linkage = "internal"
    # Numba leaves off the pass that makes vectors of unrolled loops, which pinned sizes need.
    # Other kernels need only the wrapper's dead error handling removed.
    tuning = llvm.create_pipeline_tuning_options(speed_level=3 if kernel.pinned.n else 1)
    tuning.slp_vectorization = True
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    for part in module.functions:  # LLVM would abort the process on failing to link one.
        if part.is_declaration and not part.name.startswith("llvm."):
            raise RuntimeError(f"it calls {part.name}")
    return bytes(machine.emit_object(module))
