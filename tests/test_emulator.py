"""The emulator gives a GPU's bits, and finds the races in our own kernels."""

import functools
import hashlib
import json
import os
import re
import struct

import numpy as np
import pytest
from checking import KERNELS
from support import CUDA, EMULATOR, random_operands

import matmill
from matmill.run.jobs import job_for
from matmill.runtime.emulator import open_emulator
from matmill.strategies import Wgmma

pytestmark = pytest.mark.emulator

NAMES = ["integers", "floats", "warps", "mma", "wmma", "wgmma"]
RECORDED = KERNELS / "instructions.json"  # Digests of what an H200 wrote.
# By a generator of our own, since NumPy may change its streams.
WORDS = np.frombuffer(hashlib.shake_128(b"matmill").digest(4 * 8192), np.uint32)


@functools.cache
def compiled(architecture):
    """For debugging, unless it is for an architecture."""
    from matmill.checker.building import compilers, source
    from matmill.checker.settings import Settings

    arguments = source.Source(str(KERNELS / "instructions.cu")), Settings()
    if architecture:
        return compilers.with_nvrtc(*arguments, architecture)
    return compilers.with_nvrtc_apart(*arguments)


def emulated(name, architecture):
    from matmill.runtime.emulator import executables, machine
    from matmill.runtime.emulator.translator.layout import module_variables
    from matmill.runtime.emulator.translator.ptx import parse

    ptx, out = compiled(architecture).ptx, np.zeros((128, 256), np.uint32)
    kernel = executables.executable([ptx], lambda: parse(ptx), name)
    arguments = [struct.pack("Q", x.ctypes.data) for x in (WORDS, out)]
    variables = map(machine.Buffer.of, module_variables(parse(ptx)).values())
    outcome = machine.run(
        machine.Grid(kernel, (1, 1, 1), (128, 1, 1), 0, arguments),
        [machine.HOST_MEMORY, *variables],
    )
    assert outcome.has_ended
    assert [x for x in outcome.faults if not x.kind.may_be_harmless] == []
    return out


def digest(out):
    return hashlib.sha256(out.tobytes()).hexdigest()[:16]


@pytest.mark.parametrize("architecture", [None, "sm_90a"], ids=["debugging", "optimised"])
@pytest.mark.parametrize("name", NAMES)
def test_instructions_give_the_bits_that_a_gpu_gave(name, architecture):
    assert digest(emulated(name, architecture)) == json.loads(RECORDED.read_text())[name]


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_instructions_give_this_gpus_bits(name, cupy):
    """With MATMILL_RECORD set, it records them."""
    from matmill.runtime.cuda import open_gpu

    if open_gpu(0).gpu.architecture != "sm_90a":
        pytest.skip("the kernels are for Hopper")
    arrays = cupy.asarray(WORDS), cupy.zeros((128, 256), np.uint32)
    arguments = [struct.pack("Q", x.data.ptr) for x in arrays]
    open_gpu(0).load_foreign(compiled("sm_90a").cubin, name, (1, 1, 1), (128, 1, 1), 0, arguments)()
    out = arrays[1].get()
    if os.environ.get("MATMILL_RECORD"):
        RECORDED.write_text(
            json.dumps(json.loads(RECORDED.read_text()) | {name: digest(out)}, indent=2) + "\n"
        )
    assert np.flatnonzero((emulated(name, "sm_90a") != out).any(0)).tolist() == []


@pytest.mark.gpu
@pytest.mark.parametrize(
    "strategy", ["general", "fused", "mma", Wgmma(tile=(128, 128), cluster=(2, 1))], ids=str
)
@pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
def test_our_kernels_give_this_gpus_bits(strategy, dtype):
    a, b = random_operands(200, 150, 130, dtype)
    np.testing.assert_array_equal(*(x.using(strategy).multiply(a, b) for x in (EMULATOR, CUDA)))


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("      shared.empty[stage].wait(phase ^ 1);\n", "", "race with|for ever"),
        ("      shared.full[stage].wait(phase);\n      multiply", "multiply",
            "copy on line|for ever"),
        ("      wgmma_wait<1>();\n", "", "before the wait for this wgmma"),
        ("arrive_expect_tx(a.bytes()", "arrive_expect_tx(16 + a.bytes()", "waits here for ever"),
        ("if (TMA_STORE && lane == 0) tma_store_wait_read<1>();", "",
            "before the asynchronous copy"),
        ("fence_proxy_async();\n      __syncwarp();", "fence_proxy_async();",
            "race with|before the"),
        ("  fence_mbarrier_init_and_sync<CLUSTER>();", "", "never initialised|race with"),
    ],
    ids=["empty", "full", "wgmma", "bytes", "store", "warp", "cluster"],
)  # fmt: skip
@pytest.mark.usefixtures("fresh_plans")
def test_a_wait_that_is_taken_out_of_our_main_kernel_is_missed(old, new, words, monkeypatch):
    from matmill.runtime.cuda import compiler

    def broken(*arguments, original=compiler.translation_unit):
        text = original(*arguments)
        assert old in text
        return text.replace(old, new)

    target = EMULATOR.using(Wgmma(tile=(128, 256), cluster=(2, 1), splits=1))
    a, b = random_operands(256, 512, 256, "float16")
    target.check(a, b)
    monkeypatch.setattr(compiler, "translation_unit", broken)
    for cache in (open_emulator, job_for):
        cache.cache_clear()
    try:
        with pytest.raises(
            matmill.DeviceError, match=re.compile(rf"in \w+\.cuh?:\d+, .*({words})")
        ):
            target.multiply(a, b)
    finally:
        open_emulator.cache_clear()
