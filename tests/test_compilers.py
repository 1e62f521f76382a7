"""Kernels from other releases of NVRTC, run on this GPU.

Name their libraries in MATMILL_TEST_NVRTC, as in PATH. `pip install --target` gets one.
"""

import ctypes
import os
from pathlib import Path

import pytest
from conftest import forget_plans
from support import BFLOAT16, CUDA, on, random_operands, random_values

from matmill.strategies import Mma, Wgmma

LIBRARIES = [Path(x) for x in os.environ.get("MATMILL_TEST_NVRTC", "").split(os.pathsep) if x]


@pytest.fixture(params=LIBRARIES, ids=lambda x: x.name)
def compiled(request, monkeypatch, fresh_plans):
    """The kernels that it has compiled. The bindings load only one NVRTC, hence ctypes."""
    from matmill.runtime.cuda import compiler, open_gpu

    for builtins in request.param.parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(builtins)
    nvrtc, names = ctypes.CDLL(request.param), []

    def cubin(kernel, architecture):
        source = compiler.recipe(kernel, architecture)[0].encode()
        program, size = ctypes.c_void_p(), ctypes.c_size_t()
        assert not nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"k.cu", 0, None, None)
        options = [x.encode() for x in (*compiler._OPTIONS, f"-arch={architecture}")]
        array = (ctypes.c_char_p * len(options))(*options)
        assert not nvrtc.nvrtcCompileProgram(program, len(options), array)
        assert not nvrtc.nvrtcGetCUBINSize(program, ctypes.byref(size))
        binary = ctypes.create_string_buffer(size.value)
        assert not nvrtc.nvrtcGetCUBIN(program, binary)
        names.append(kernel.name)
        return binary.raw

    monkeypatch.setattr(compiler, "cubin", cubin)
    monkeypatch.setattr(compiler, "_compile_ahead", lambda *_: None)
    monkeypatch.setattr(open_gpu(0), "_kernels", {})
    monkeypatch.setattr(open_gpu(0), "_functions", {})
    forget_plans()
    return names


@on(CUDA)
@pytest.mark.parametrize(
    ("strategy", "dtype"),
    [
        *[("wgmma", x) for x in ("bool", "int32", BFLOAT16, "float32")],
        *[("mma", x) for x in ("int64", "float16")],
        (Wgmma(residues=True), "complex128"),
        (Mma(residues=True), "float64"),
        ("fused", "float32"),
        ("general", "int16"),
    ],
    ids=str,
)
def test_large_products(target, compiled, strategy, dtype):
    target.using(strategy).check(*random_operands(300, 700, 260, dtype))
    assert compiled


@on(CUDA)
@pytest.mark.parametrize("shapes", [((999, 4, 4), (999, 4, 4)), ((3000, 2000), (2000,))], ids=str)
def test_small_matrices_and_vectors(target, compiled, shapes):
    target.check(*(random_values(x, "float32") for x in shapes))
    assert compiled
