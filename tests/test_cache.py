"""The kernel cache is disposable: whatever is wrong with it, the product is right."""

import os
import threading
import time

import numpy as np
import pytest
from support import EMULATOR, STAGED, on, output_of, python_process

from matmill import DeviceError
from matmill.bench.timing import QUICK, Contender
from matmill.runtime import cache
from matmill.runtime.emulator import open_emulator
from matmill.runtime.program import CALL, Kernel, Launch


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MATMILL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def never():
    raise AssertionError("it was compiled again")


def test_an_entry_is_built_once_for_each_recipe():
    assert cache.cached(["ab", "c"], lambda: b"first") == b"first"
    assert cache.cached(["a", "bc"], lambda: b"second") == b"second"
    assert cache.cached(["ab", "c"], never) == b"first"


def test_a_full_cache_drops_what_was_read_longest_ago(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 2500)
    cache.cached(["old"], lambda: bytes(1000))
    (old,) = folder.iterdir()
    (other := folder / "my.kernel").write_bytes(bytes(5000))
    for path in (old, other):
        os.utime(path, (0, 0))
    for name in ("new", "newest"):
        cache.cached([name], lambda: bytes(1000))
    assert (old.exists(), other.exists()) == (False, True)
    assert cache.cached(["new"], never) == cache.cached(["newest"], never)


@pytest.mark.parametrize(
    "damage",
    [lambda entry: b"", lambda entry: entry[:-1], lambda entry: entry[:-1] + b"?"],
    ids=["empty", "truncated", "altered"],
)
def test_a_damaged_entry_is_replaced(folder, damage):
    cache.cached(["recipe"], lambda: b"binary")
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.cached(["recipe"], lambda: b"rebuilt") == b"rebuilt"
    assert cache.cached(["recipe"], never) == b"rebuilt"


def test_a_sound_entry_under_the_wrong_name_is_refused(folder):
    for name in ("one", "two"):
        cache.cached([name], name.encode)
    first, second = folder.iterdir()
    contents = first.read_bytes(), second.read_bytes()
    first.write_bytes(contents[1])
    second.write_bytes(contents[0])
    assert cache.cached(["one"], lambda: b"rebuilt") == b"rebuilt"


@pytest.mark.emulator
@pytest.mark.usefixtures("fresh_plans")
def test_a_folder_that_cannot_be_written(folder):
    folder.write_text("A file in its place stops root too.")
    open_emulator.cache_clear()
    EMULATOR.check(np.eye(3, dtype=bool), np.eye(3, dtype=bool))


@on(EMULATOR, STAGED)
def test_eight_processes_fill_an_empty_cache_at_once(target, folder):
    script = f"""
        import matmill
        print(matmill.matmul([1, 2], [3, 4], device={target.device!r}, strategy="general"))
    """
    processes = [python_process(script, OPENBLAS_NUM_THREADS="1") for _ in range(8)]
    assert [output_of(process) for process in processes] == ["11"] * 8
    written = {entry: entry.stat().st_ino for entry in folder.iterdir()}
    assert len(written) == 1 + (target == EMULATOR)  # Its runtime is an entry too.
    assert output_of(python_process(script)) == "11"
    assert {entry: entry.stat().st_ino for entry in folder.iterdir()} == written


@pytest.fixture
def kernel(tmp_path):
    """Stores the number in value.cuh."""
    (tmp_path / "value.cuh").write_text("#define VALUE 1\n")
    (tmp_path / "store.cu").write_text(
        '#include "value.cuh"\n'
        "struct Call { int *a, *b, *out; };\n"
        'extern "C" __global__ void store(Call call) { *call.out = VALUE; }\n'
    )
    return Kernel(tmp_path / "store.cu", ())


def stored_by(kernel):
    out = np.zeros(1, np.int32)
    type(open_emulator())().load([Launch(kernel, 1, 1, ())])(
        CALL.pack(0, 0, out.ctypes.data, 0, b""), 0
    )
    return out[0]


@pytest.mark.emulator
def test_a_changed_header_is_compiled_anew(kernel):
    assert stored_by(kernel) == 1
    kernel.source.with_name("value.cuh").write_text("#define VALUE 3\n")
    assert stored_by(kernel) == 3


@pytest.fixture
def nvrtc():
    pytest.importorskip("cuda.bindings.nvrtc")
    from matmill.runtime.cuda import compiler

    return compiler


def test_nvrtc_entries_depend_on_architecture_header_and_version(
    nvrtc, kernel, folder, monkeypatch
):
    binaries = [nvrtc.cubin(kernel, "sm_80"), nvrtc.cubin(kernel, "sm_90a")]
    kernel.source.with_name("value.cuh").write_text("#define VALUE 3\n")
    binaries.append(nvrtc.cubin(kernel, "sm_80"))
    assert len(set(binaries)) == 3
    monkeypatch.setattr(nvrtc, "version", lambda: "99.0")
    nvrtc.cubin(kernel, "sm_80")
    assert len(list(folder.iterdir())) == 4


def test_spare_cores_compile_likely_kernels_and_no_call_waits_for_them(nvrtc, kernel, folder):
    source = kernel.source
    source.write_text('#include "constants"\nstatic_assert(N != 1);\n' + source.read_text())
    process = python_process(f"""
        import pathlib, threading
        from matmill.runtime.cpu import Cpu
        from matmill.runtime.cuda import compiler
        from matmill.runtime.program import Kernel

        source, compile_kernel = pathlib.Path({str(source)!r}), compiler.compile_kernel
        needed, *likely = (Kernel(source, (("N", n),)) for n in range(9))
        may_end, looked, compiled = threading.Event(), threading.Event(), []

        def slowly(kernel, architecture):
            kernel == needed or may_end.wait()
            compiled.append(kernel)
            return compile_kernel(kernel, architecture)

        def nearby():
            try:
                yield from likely
            finally:
                looked.set()

        compiler.this_cpu, compiler.compile_kernel = lambda: Cpu(8), slowly
        compiler.cubins([needed], "sm_80", nearby())
        looked.wait()
        may_end.set()
        compiler.cubins(likely[1:3], "sm_80", ())
        print(compiled.count(likely[1]))
    """)
    assert output_of(process).split() == ["1"]
    assert len(list(folder.iterdir())) == 3  # Of three spare cores, one had the broken kernel.


def test_timing_waits_for_the_kernels_that_are_compiled_ahead(nvrtc, kernel, monkeypatch):
    needed, likely = (Kernel(kernel.source, (("N", n),)) for n in range(2))
    compiled = []

    def slowly(kernel, architecture):
        time.sleep(0.2 * (kernel == likely))
        compiled.append(kernel)

    monkeypatch.setattr(nvrtc, "cubin", slowly)
    monkeypatch.setattr(nvrtc, "_spare_cores", lambda: threading.Semaphore(1))
    Contender(lambda: compiled or nvrtc.cubins([needed], "sm_80", [likely])).go_on(QUICK)
    assert likely in compiled


def test_a_likely_kernel_is_looked_for_once(nvrtc, kernel, monkeypatch):
    """Most sizes nearby share their kernels, and each look slows the calls beside it."""
    looks = []
    monkeypatch.setattr(nvrtc, "is_cached", lambda recipe: looks.append(recipe) or True)
    nvrtc._compile_ahead([kernel] * 5, "sm_80")
    assert len(looks) == 1


def test_a_failed_compile_names_the_line_and_is_not_cached(nvrtc, kernel, folder):
    kernel.source.with_name("value.cuh").write_text("\n#error broken\n")
    with pytest.raises(DeviceError, match=r"(?s)could not compile store.cu.*value.cuh\(2\)"):
        nvrtc.cubin(kernel, "sm_80")
    assert not folder.exists()
