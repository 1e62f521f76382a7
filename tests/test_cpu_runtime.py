"""When kernels are compiled, and that caches, threads and forks never spoil a product."""

from __future__ import annotations

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import matmill
from matmill.runtime.cpu import share_out

PRELUDE = """
import os, sys
import numpy as np
import matmill

a = np.arange(50_000 * 9, dtype=np.int32).reshape(-1, 3, 3)

def check(**options):
    assert (matmill.matmul(a, a, device="cpu", **options) == a @ a).all()
"""


def start(script: str, cache: Path) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(script)],
        env={**os.environ, "MATMILL_CACHE_DIR": str(cache)},
        stdout=subprocess.PIPE,
        text=True,
    )


def output(process: subprocess.Popen[str]) -> str:
    try:
        text = process.communicate(timeout=120)[0]
    finally:
        process.kill()
    assert process.returncode == 0
    return text.strip()


def test_repeated_calls_earn_a_kernel_and_one_call_does_not(tmp_path: Path) -> None:
    script = """
        for _ in range(100):
            matmill.plan(a, a, device="cpu")
        check()
        print("llvmlite" in sys.modules)
        for _ in range(100):
            check()
        print(matmill.plan(a, a, device="cpu").strategy)
    """
    assert output(start(script, tmp_path)).split() == ["False", "cpu-tiny"]


def test_one_huge_call_earns_a_kernel() -> None:
    a = np.broadcast_to(np.ones((5, 5), np.int32), (10**8, 5, 5))
    assert matmill.plan(a, a, device="cpu").strategy == "cpu-tiny"


def test_the_cache_spares_numba_and_survives_races_and_damage(tmp_path: Path) -> None:
    script = "check(strategy='cpu-tiny'); print('numba' in sys.modules)"
    racers = [start(script, tmp_path) for _ in range(3)]
    assert "True" in [output(racer) for racer in racers]
    assert output(start(script, tmp_path)) == "False"
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-100])
    assert output(start(script, tmp_path)) == "True"


def test_without_numba_only_a_named_strategy_fails(tmp_path: Path) -> None:
    script = """
        sys.modules["numba"] = None
        for _ in range(100):
            check()
        print(matmill.plan(a, a, device="cpu"))
        try:
            check(strategy="cpu-tiny")
        except matmill.DeviceError as error:
            print("refused:", error)
    """
    text = output(start(script, tmp_path))
    assert "not cpu-tiny: Numba could not build" in text
    assert "refused: Numba could not build" in text


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_forks_and_exit_handlers_with_an_unwritable_cache(tmp_path: Path) -> None:
    script = """
        import atexit, threading
        a = np.tile(a, (10, 1, 1))
        check(strategy="cpu-tiny")
        threads = threading.active_count()
        if os.fork() == 0:
            check(strategy="cpu-tiny", dtype="int32")
            a = a[:, :2, :2]
            check(strategy="cpu-tiny")
            os._exit(0 if (threading.active_count() > 1) == (threads > 1) else 1)
        print(os.wait()[1])
        atexit.register(lambda: print(check(strategy="cpu-tiny")))
    """
    (tmp_path / "file").touch()
    assert output(start(script, tmp_path / "file" / "cache")).split() == ["0", "None"]


def test_many_threads_at_once() -> None:
    def multiply(seed: int) -> None:
        a = np.random.default_rng(seed).integers(-999, 999, (100_000, 2, 2))
        assert_array_equal(matmill.matmul(a, a, strategy="cpu-tiny"), a @ a)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(multiply, range(32)))


@pytest.mark.parametrize("count", [1, 2, 63, 1000])
def test_shared_work_is_done_exactly_once(count: int) -> None:
    done: list[int] = []
    share_out(lambda start, stop: done.extend(range(start, stop)), count, 4)
    assert sorted(done) == list(range(count))


def test_a_failed_part_is_raised() -> None:
    def work(start: int, stop: int) -> None:
        if start <= 50 < stop:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        share_out(work, 100, 4)


def test_floats_keep_their_bits_however_often_they_are_multiplied(tmp_path: Path) -> None:
    script = """
        for shape, dtype in (((20_000, 4, 4), "F"), ((300, 300, 8), "e"), ((10**5, 3, 3), "f")):
            x = np.random.default_rng(0).standard_normal(shape).astype(dtype)
            x = x * (1 + 1j) ** 0.5 if dtype == "F" else x
            y = x[:, : shape[-1]]
            results = {matmill.matmul(x, y, device="cpu").tobytes() for _ in range(30)}
            print(len(results), "llvmlite" in sys.modules)
    """
    lines = output(start(script, tmp_path)).splitlines()
    assert (lines[0], lines[1][0], lines[2]) == ("1 False", "1", "1 True")
