"""`matmill compare`: what it runs, and that it catches wrong products. Nothing here is timed."""

import csv
import ctypes
import io
import sys
from pathlib import Path

import numpy as np
import pytest

from matmill import DeviceError, cli, strategies
from matmill.bench import timing
from matmill.bench.compare import arenas, winners
from matmill.bench.compare.cases import Case
from matmill.runtime import cuda
from matmill.runtime.emulator.device import Emulator

EMULATED = "--device emulator --dtype int32"
TWO_ON_CPU = "--strategy numpy --strategy blas --dtype int32"


@pytest.fixture
def compare(tmp_path, monkeypatch, capsys, fresh_plans):
    """Gives the status, the rows and the messages."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(timing, "BRIEF", timing.Pace(1, 1e-6, 0, 1))

    def run(line, typed=""):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        status = cli.run(["compare", *line.split()])
        out, err = capsys.readouterr()
        return status, out if sys.stdout.isatty() else list(csv.DictReader(io.StringIO(out))), err

    return run


@pytest.fixture
def small_map(monkeypatch):
    monkeypatch.setattr(winners, "BATCHES", (1, 10, 100))
    monkeypatch.setattr(winners, "SIDES", (2, 4, 16))
    monkeypatch.setattr(winners, "MOST_BYTES", 3 * 4 * 10 * 16 * 16)


def column(rows, name):
    return [row[name] for row in rows]


def set_times(monkeypatch, *seconds):
    """Each measurement makes its call once, and reports the next of these."""
    left = list(seconds)

    def measure(self, call):
        call()
        return left.pop(0) if len(left) > 1 else left[0]

    monkeypatch.setattr(arenas.Arena, "seconds", measure)


def test_the_table_is_ranked_and_saved(compare, monkeypatch):
    set_times(monkeypatch, 2e-3, 1e-3)
    status, rows, _ = compare(f"{TWO_ON_CPU} --strategy general --device cpu --size 5 --csv t.csv")
    assert (status, column(rows, "strategy")) == (0, ["blas", "numpy", "general"])
    assert column(rows, "kernel_us") == ["1000", "2000", ""]
    assert column(rows, "check") == ["ok", "ok", "refuses"]
    assert column(rows, "auto") == ["", "yes", ""]
    assert float(rows[0]["floor_share"]) == pytest.approx(float(rows[0]["floor_us"]) / 1000, 0.01)
    assert compare("--from-csv t.csv")[:2] == (0, rows)


def test_by_default_every_strategy_of_the_device_is_entered(compare):
    status, rows, _ = compare("--device cpu --size 5 --time-limit 0")
    assert (status, rows[0]["auto"]) == (0, "yes")
    assert {"numpy", "blas", "cpu-tiny", "cpu-skinny"} <= set(column(rows, "strategy"))
    assert "skipped" in column(rows, "check")
    assert column(rows, "check").count("ok") == 1


@pytest.mark.parametrize("options", ["--size 9", "--map"])
def test_a_strategy_that_writes_nothing_is_status_1(compare, monkeypatch, small_map, options):
    monkeypatch.setattr(strategies.Blas, "_multiply", lambda *arguments: None)
    set_times(monkeypatch, 1e-3, 1e-6)
    status, rows, err = compare(f"{TWO_ON_CPU} {options}")
    assert (status, rows[0].get("strategy") or rows[0]["winner"]) == (1, "numpy")
    assert "blas, int32" in err


def test_a_failure_is_status_3_and_the_rest_run(compare, monkeypatch):
    def fail(*arguments):
        raise DeviceError("it broke")

    monkeypatch.setattr(strategies.Blas, "_multiply", fail)
    status, rows, err = compare(f"{TWO_ON_CPU} --size 9")
    assert (status, column(rows, "check")) == (3, ["ok", "failed"])
    assert "it broke" in err


def test_files_are_shown(compare):
    Path("a.csv").write_text("1,2\n3,4\n")
    np.save("b.npy", np.asfortranarray([[5, 6], [7, 8]], ">i2"))
    status, _, err = compare("a.csv b.npy --strategy numpy --show")
    assert status == 0
    assert "[[1 2]   @  [[5 6]   =  [[19 22]" in err


def test_fills():
    def made(a, b, fill):
        case = Case.generated(a, b, np.dtype("int8"), fill)
        return case.a.tolist(), case.b.tolist()

    assert made((1, 2, 2), (2, 2), "row,column") == ([[[0, 0], [1, 1]]], [[0, 1], [0, 1]])
    assert made((2,), (2,), "row") == ([0, 0], [0, 1])
    assert made((2,), (2,), "2,-3") == ([2, 2], [-3, -3])
    a, b = made((9,), (9,), "random")
    assert a != b


@pytest.mark.emulator
def test_the_emulator_sweeps_a_setting_and_shows_no_speeds(compare):
    status, rows, _ = compare(
        f"3x5x7 7x6 {EMULATED} --strategy coarsened:tw=4 --sweep block=3,4x2,2048"
    )
    assert (status, column(rows, "check")) == (0, ["ok", "ok", "refuses"])
    assert rows[1]["strategy"] == "coarsened:tw=4,block=4x2"
    assert "1,024" in rows[2]["note"]
    assert not any(row[name] for row in rows for name in row if name.endswith(("_us", "_share")))


@pytest.mark.emulator
def test_a_scheme_on_floats_is_held_to_its_own_bound(compare, monkeypatch):
    a = np.float32([[1e4, 1, 1, 1e-4]] * 4).T
    np.save("a.npy", a)
    np.save("b.npy", a.T * 1.1)
    line = "a.npy b.npy --strategy per-matrix:scheme=strassen --device emulator"
    status, rows, _ = compare(line)
    assert (status, "scheme's rounding bound" in rows[0]["note"]) == (0, True)
    monkeypatch.setattr(Emulator, "load", lambda *launches: lambda *call: None)
    assert compare(line.replace("strassen", "strassen,block=1"))[0] == 1


@pytest.mark.emulator
def test_interactive_asks_again_after_a_typo_or_an_illegal_launch(compare):
    typed = ["ten", "10", "0", "4", "2y2", "2x2", "1", "", "", "2048", "", "7", "q"]
    status, rows, err = compare(f"--interactive {EMULATED}", "\n".join(typed) + "\n")
    assert (status, rows[0]["a_shape"], column(rows, "check")[::2]) == (
        0,
        "10x10",
        ["ok", "refuses"],
    )
    assert rows[0]["strategy"] == "coarsened:tw=4,block=2x2,grid=1"
    assert err.count("is not possible") == 3
    assert "N [10]: TW [4]: block [2x2]: grid [1]: " in err


def test_the_map_skips_what_was_slow_in_a_smaller_cell(compare, monkeypatch, small_map):
    set_times(monkeypatch, 3e-3, 2e-3, 1e-3, 0.2, 1e-3)
    status, cells, err = compare(f"{TWO_ON_CPU} --map --csv map.csv")
    assert (status, len(cells)) == (0, 8)
    assert list(cells[0].values()) == ["int32", "1", "2", "blas", "2000", "numpy", "1.5"]
    assert "in 7 of 8 cells" in err
    runs = csv.DictReader(Path("map.csv").read_text().splitlines())
    ran = [run["a_shape"] for run in runs if run["strategy"] == "blas" and run["kernel_us"]]
    assert ran == ["1x2x2", "1x4x4", "10x2x2", "100x2x2"]


@pytest.mark.parametrize(
    ("options", "phrase"),
    [("--size 4", "automatic"), ("--sweep size=2,3", "3x3 @ 3x3"), ("--map", "×100")],
)
def test_terminals_and_charts(compare, monkeypatch, small_map, options, phrase):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    status, out, err = compare(f"{TWO_ON_CPU} {options} --csv t.csv")
    assert (status, phrase in out + err) == (0, True)
    saved = Path("t.csv")
    saved.write_text(saved.read_text().replace("numpy", "$\\x[b]"))
    status, out, _ = compare("--from-csv t.csv --plot t.svg")
    assert (status, "$\\x[b]" in out, "$\\x[b]" in Path("t.svg").read_text()) == (0, True, True)


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        ("a.csv", "both A and B"),
        ("4x4 4x4 --size 3", "A B does not go with --size"),
        ("4x0 0x4", "nothing to multiply"),
        ("4x4 4x4 --sweep size=2", "does not go with a sweep of size"),
        ("--fill 300 --dtype int8", "a number that int8 holds"),
        ("--sweep size=0", "above 0"),
        ("--sweep size", "a name and its values"),
        ("--sweep tw=2", "has no setting 'tw'"),
        ("--device emulator --map", "no speeds"),
    ],
)
def test_bad_input_leaves_an_earlier_file(compare, line, phrase):
    Path("t.csv").write_text("earlier")
    status, rows, err = compare(f"--device cpu {line} --csv t.csv")
    assert (status, rows, Path("t.csv").read_text()) == (2, [], "earlier")
    assert phrase in err
    assert compare("--from-csv t.csv")[0] == 2


def test_it_is_bad_input_if_no_strategy_can_run(compare):
    status, rows, err = compare("--device emulator --strategy tiled:tile=64")
    assert (status, rows) == (2, [])
    assert "strategy 'tiled:tile=64' cannot run this: emulator cannot launch" in err


class EmulatedGpu(Emulator):
    """The emulator, with a GPU's separate memory."""

    name = "cuda:0"

    def allocate(self, size, stream):
        memory = (ctypes.c_char * size)()
        memory.pointer = ctypes.addressof(memory)
        return memory

    def copy(self, target, source, size, stream):
        ctypes.memmove(target, source, size)

    def synchronize(self, stream):
        pass


@pytest.fixture(
    params=[
        pytest.param("emulated", marks=pytest.mark.emulator),
        pytest.param("real", marks=pytest.mark.gpu),
    ]
)
def gpu(request, monkeypatch):
    if request.param == "emulated":
        stopwatch = pytest.importorskip("matmill.runtime.cuda.stopwatch")
        monkeypatch.setitem(cuda._opened, 0, EmulatedGpu())
        monkeypatch.setattr(stopwatch, "time_on", lambda device, stream, work: work() and 1e-3)
        monkeypatch.setattr(stopwatch, "fill", lambda device, *args: ctypes.memset(*args[:3]))
        monkeypatch.setattr("matmill.runtime.cuda.compiler.cubins", lambda *arguments: [])
        monkeypatch.setattr(
            arenas.Arena, "seconds", lambda self, call: self._time(lambda: [call()])
        )
        monkeypatch.setattr(arenas.LIBRARIES[arenas._Resident], "_scratch", {})


def test_on_a_gpu_transfers_and_the_cpu_are_timed_apart(compare, gpu):
    line = "3x9x300 300x7 --dtype int32 --strategy coarsened --strategy general:splits=2"
    status, rows, err = compare(line)
    assert (status, column(rows, "check")) == (0, ["ok", "ok"]), err
    assert all(float(rows[0][f"{name}_us"]) for name in ("kernel", "upload", "download", "cpu"))


def test_the_map_on_a_gpu(compare, gpu, monkeypatch, small_map):
    monkeypatch.setattr(winners, "SIDES", (4,))
    status, cells, err = compare("--map --dtype int32 --strategy coarsened")
    assert (status, column(cells, "batch")) == (0, ["1", "10", "100"]), err
    assert all(float(cell["auto_over_best"]) >= 1 for cell in cells)


def test_a_csv_from_release_0_1_0_opens_whole(compare):
    saved = Path(__file__).with_name("compare-0.1.0.csv").read_text("utf-8")
    Path("t.csv").write_text(saved, "utf-8")
    assert compare("--from-csv t.csv")[:2] == (0, list(csv.DictReader(io.StringIO(saved))))
