"""LLVM IR to host code, by llvmlite, and the native runtime that such code calls."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import platform
import threading
from pathlib import Path
from typing import Any

from llvmlite import binding as llvm

from matmill.errors import DeviceError
from matmill.runtime.cache import cached
from matmill.runtime.emulator import abi
from matmill.runtime.emulator.translator import translate_runtime
from matmill.runtime.emulator.translator.ptx import parse
from matmill.runtime.emulator.translator.writer import RUNTIME_PREFIX
from matmill.runtime.program import Kernel
from matmill.runtime.source import translation_unit

# Saves where to come back to, swaps stack pointers, and goes where the new stack says. All other
# registers are declared lost, so LLVM saves those that the system's convention asks for.
_X86 = (
    "pushq %rbp; leaq 1f(%rip), %rax; pushq %rax; movq %rsp, (%rsi); movq %rdx, %rsp;"
    "popq %rax; movq %rdi, %rcx; jmpq *%rax; 1: popq %rbp",
    ("rdi", "rsi", "rdx"),
    ("rax", "rbx", "rcx", *(f"r{i}" for i in range(8, 16)), *(f"xmm{i}" for i in range(16))),
)
_ARM = (
    "adr x3, 1f; stp x29, x30, [sp, #-16]!; str x3, [sp, #-16]!; mov x3, sp; str x3, [x1];"
    "mov sp, x2; ldr x3, [sp], #16; br x3; 1: ldp x29, x30, [sp], #16",
    ("x0", "x1", "x2"),
    (*(f"x{i}" for i in range(3, 29)), *(f"d{i}" for i in range(32))),
)
_SWITCHES = {"x86_64": _X86, "amd64": _X86, "aarch64": _ARM}
_PROVIDED = """
define void @"{prefix}switch_stack"(i64 %argument, i64 %save, i64 %resume) noinline #0 {{
  call {{i64, i64, i64}} asm sideeffect "{assembly}", "{constraints}"
    (i64 %argument, i64 %save, i64 %resume)
  ret void
}}
define void @"{prefix}call_kernel"(i64 %kernel, i64 %thread) #0 {{
  %function = inttoptr i64 %kernel to ptr
  call void %function(i64 %thread)
  ret void
}}
"""

_loading = threading.Lock()


@functools.cache
def recipe() -> tuple[str, ...]:
    """All that host code depends on, beside its PTX."""
    folder = Path(__file__).parent
    sources = b"".join(map(Path.read_bytes, sorted(folder.rglob("*.py"))))
    host = llvm.get_process_triple(), llvm.get_host_cpu_features().flatten()
    return hashlib.sha256(sources).hexdigest(), str(llvm.llvm_version_info), *host


def _target(level: int) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), opt=level, jit=True
    )


def object_code(text: str, *, optimises: bool = False) -> bytes:
    """A kernel is not optimised: that would take longer than most launches do."""
    target = _target(int(optimises))
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = target.triple, str(target.target_data)
    if optimises:
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options(1)))
    return bytes(target.emit_object(module))


def switch_ir(processor: str) -> str:
    if processor.lower() not in _SWITCHES:
        raise DeviceError(f"the emulator runs on x86-64 and 64-bit Arm, and not on {processor}")
    assembly, given, lost = _SWITCHES[processor.lower()]
    constraints = [*(f"={{{x}}}" for x in given), *"012", *(f"~{{{x}}}" for x in (*lost, "memory"))]
    return _PROVIDED.format(
        prefix=RUNTIME_PREFIX, assembly=assembly, constraints=",".join(constraints)
    )


@functools.cache
def _engine() -> Any:
    """With the runtime in it."""
    from matmill.runtime.cuda import compiler

    kernel = Kernel(Path(__file__).with_name("native") / "scheduler.cu", abi.constants())
    source = translation_unit(kernel)

    def build() -> bytes:
        ptx = compiler.compile_to_ptx(source, kernel.source.name, "sm_80", is_relocatable=True)
        text = translate_runtime(parse(ptx), ["switch_stack", "call_kernel"])
        return object_code(text + switch_ir(platform.machine()), optimises=True)

    code = cached((source, compiler.version(), *recipe()), build)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly("", llvm.create_context()), _target(0))
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


def load(code: bytes, symbol: str) -> int:
    """The address of a function in some object code, which stays loaded."""
    with _loading:
        if not _engine().get_function_address(symbol):
            _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
            _engine().finalize_object()
        return int(_engine().get_function_address(symbol))


@functools.cache
def runtime_address(name: str) -> int:
    with _loading:
        return int(_engine().get_function_address(RUNTIME_PREFIX + name))


def call_runtime(name: str, *arguments: int) -> int:
    signature = ctypes.CFUNCTYPE(ctypes.c_uint64, *[ctypes.c_uint64] * len(arguments))
    return int(signature(runtime_address(name))(*arguments))
