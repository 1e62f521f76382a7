"""The benchmark's method, and that its check catches wrong products. Nothing here is timed."""

import csv
import dataclasses
import importlib.util
import io
import math
import subprocess
import sys

import numpy as np
import pytest

import matmill
from matmill import cli
from matmill.bench import libraries, machine, scenarios, sweeps, timing, workloads
from matmill.bench.measure import measure
from matmill.bench.operands import Operands
from matmill.bench.reference import Reference
from matmill.bench.results import Result
from matmill.dtypes import DEVICE_DTYPES

BRIEF = timing.Pace(bursts=2, burst_seconds=1e-5, patience=0)
NUMPY = libraries.NumPy(None)


def workload(dtype="int32", a=(3, 20, 30), b=(3, 30, 10), **rest):
    dtype = DEVICE_DTYPES[dtype]
    return workloads.Workload("family", "name", dtype, dtype, a, b, **rest)


def shrunk(row):
    a, b = (tuple(x if x <= 32 else 40 + x % 9 for x in s) for s in (row.a_shape, row.b_shape))
    return dataclasses.replace(row, a_shape=a, b_shape=b)


def cpu(holder=NUMPY, **peers):
    return machine.Machine(None, holder, peers, {}, copy_rate=1e10)


@pytest.fixture
def bench(monkeypatch, capsys):
    """Runs the command on small tables; gives its status, its rows and its messages."""
    table, batches, others = workloads.table, sweeps.square_batches, scenarios.scenarios
    monkeypatch.setattr(workloads, "table", lambda on_gpu: list(map(shrunk, table(on_gpu))))
    monkeypatch.setattr(sweeps, "square_batches", lambda gpu: list(map(shrunk, batches(gpu))))
    monkeypatch.setattr(scenarios, "scenarios", lambda gpu: list(map(shrunk, others(gpu))))
    monkeypatch.setattr(machine, "_copy_rate", lambda holder, gpu: 1e10)
    monkeypatch.setattr(timing, "THOROUGH", BRIEF)
    monkeypatch.setattr(timing, "QUICK", BRIEF)

    def run(*arguments, device="cpu"):
        status = cli.run(["bench", "--device", device, *map(str, arguments)])
        out, err = capsys.readouterr()
        return status, list(csv.DictReader(io.StringIO(out))), err

    return run


def test_the_cpu_table_runs_and_is_saved(bench, tmp_path):
    status, rows, _ = bench("--csv", tmp_path / "all.csv")
    assert status == 0
    expected = [*workloads.table(False), *scenarios.scenarios(False)]
    assert [row["name"] for row in rows] == [row.name for row in expected]
    assert [row["best_peer"] for row in rows[-2:]] == ["overflow=wrap", "loadtxt"]
    assert {row["check"] for row in rows} == {"ok"}
    saved = next(csv.DictReader((tmp_path / "all.csv").read_text().splitlines()))
    assert saved["strategy"] in matmill.strategies.ALL
    assert f"numpy {np.__version__}" in saved["versions"]
    speedup = float(saved[f"{saved['best_peer']}_us"]) / float(saved["matmill_us"])
    assert float(saved["speedup"]) == pytest.approx(speedup, rel=0.01)


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_the_gpu_table_runs(bench, library):
    pytest.importorskip(library)
    status, rows, err = bench("--library", library, "--peers", library, "*gemv*", device="cuda")
    assert status == 0, err
    assert {row["check"] for row in rows} == {"ok"}


@pytest.mark.parametrize("name", ["each-4x4-shared", "each-8-to-200"])
def test_the_lists_are_checked(name, monkeypatch):
    pytest.importorskip("torch")
    torch = libraries.Torch(None)
    (row,) = map(shrunk, workloads.select(scenarios.scenarios(True), [name]))
    result = measure(row, cpu(torch, torch=torch), BRIEF, None)
    assert (result.check, result.best_peer) == ("ok", "torch")
    right = matmill.matmul_each
    monkeypatch.setattr(matmill, "matmul_each", lambda *x, **y: right(*x, **y)[::-1])
    assert measure(row, cpu(torch, torch=torch), BRIEF, None).check == "wrong"


def test_a_product_that_ignores_its_modulus_is_caught(bench, monkeypatch):
    monkeypatch.setattr(matmill, "matmul", lambda a, b, **options: a @ b % options["modulus"])
    assert bench("modulus-*")[0] == 1


def test_rows_are_picked_by_family_or_name(bench):
    _, rows, _ = bench("skinny", "f32-?x?", "--peers", "none")
    assert [row["name"] for row in rows] == ["f32-3x3", "f32-4x4", "i64-gram"]
    assert "numpy_us" not in rows[0]
    assert rows[0]["met"] == ""


@pytest.mark.parametrize(
    ("arguments", "status", "phrase"),
    [
        (["nothing"], 2, "no row matches 'nothing'"),
        (["--strategy", "magic"], 2, "unknown strategy"),
        (["--peers", "torch,blas"], 2, "unknown library 'blas'"),
        (["--peers", "cupy"], 3, "only on a GPU"),
        (["--device", "emulator"], 2, "--device cpu"),
        (["--seed", "1"], 2, "--seed needs --random"),
        (["--plot", "chart.png"], 2, "--plot needs --sizes"),
        (["--random", "3", "--sizes"], 2, "--random goes with"),
    ],
)
def test_bad_options(bench, arguments, status, phrase):
    found, rows, err = bench(*arguments)
    assert (found, rows) == (status, [])
    assert phrase in err


def test_a_gpu_with_no_array_library_says_what_to_install(monkeypatch):
    for name in ("torch", "cupy"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(matmill.DeviceError, match="pip install torch"):
        machine.open_machine(0, None, [])


def test_a_wrong_product_is_status_1(bench, monkeypatch):
    monkeypatch.setattr(matmill, "matmul", lambda a, b, **options: a @ b + 1)
    status, rows, err = bench("i32-gemv")
    assert (status, rows[0]["check"], rows[0]["met"]) == (1, "wrong", "no")
    assert "sampled elements are wrong" in err


def test_a_failing_row_is_status_3_and_the_rest_run(bench, monkeypatch):
    def multiply(a, b, **options):
        if a.dtype == np.int32:
            raise MemoryError("no room")
        return a @ b

    monkeypatch.setattr(matmill, "matmul", multiply)
    status, rows, err = bench("vector")
    assert (status, [row["check"] for row in rows]) == (3, ["failed", "ok"])
    assert "no room" in err


def test_a_remembered_result_is_caught(monkeypatch):
    kept = {}
    monkeypatch.setattr(matmill, "matmul", lambda a, b, **options: kept.setdefault(0, a @ b))
    assert measure(workload(), cpu(), BRIEF, None).check == "wrong"


def test_every_gpu_row_and_type_runs_on_torch_tensors():
    pytest.importorskip("torch")
    torch = libraries.Torch(None)
    rows = [*map(shrunk, workloads.table(True)), *map(workload, DEVICE_DTYPES)]
    results = [measure(row, cpu(torch, torch=torch, numpy=NUMPY), BRIEF, None) for row in rows]
    assert [(r.workload, r.note) for r in results if r.check != "ok" or r.note] == []
    by_name = {result.workload.name: result for result in results}
    assert list(by_name["bool-4096"].refusals) == ["torch"]
    assert list(by_name["i8-8192"].peer_seconds) == ["torch", "numpy"]
    assert 0 < by_name["f32-1000"].peer_error < 16


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
def test_jax_is_a_peer_at_full_width():
    # In a process of its own, since it turns on JAX's 64-bit types.
    command = ["bench", "--device", "cpu", "--sizes", "float64-33x33", "--peers", "jax"]
    out = subprocess.check_output([sys.executable, "-m", "matmill", *command], text=True)
    (row,) = csv.DictReader(io.StringIO(out))
    assert float(row["jax_us"]) > 0
    assert 0 < float(row["peer_error_eps"]) < 16


@pytest.mark.parametrize("dtype", DEVICE_DTYPES)
@pytest.mark.parametrize("corner", [0, -1])
def test_the_sample_includes_the_corners(dtype, corner):
    operands = Operands(workload(dtype, (70, 90, 8), (8, 80), a_order="F"), NUMPY)
    reference = Reference(operands)
    product = (operands.a @ operands.b).astype(dtype)
    assert reference.fault(product) is None
    product[corner, corner, corner] = not product[corner, corner, corner]
    assert reference.fault(product).startswith("1 of")


def test_the_float_check_refuses_tf32_nan_and_other_types():
    operands = Operands(workload("float32", (64, 512), (512, 64)), NUMPY)
    reference = Reference(operands)
    tf32 = ((operands.a.view(np.int32) + 0x1000) & ~0x1FFF).view(np.float32)
    assert reference.fault(tf32 @ operands.b)
    assert reference.error(tf32 @ operands.b) > 16 > reference.error(operands.a @ operands.b)
    assert reference.fault(np.full((64, 64), np.nan, np.float32))
    assert reference.fault(operands.a.astype(np.float64) @ operands.b)


def test_operands_have_the_values_and_order_asked_for():
    def drawn(dtype, **rest):
        return Operands(workload(dtype, (300, 200), (200,), **rest), NUMPY).a

    small = drawn("int64", values="small", a_order="F")
    assert (small.min(), small.max(), small.shape) == (-100, 100, (300, 200))
    assert small.flags.f_contiguous
    assert drawn("int64").min() < -(2**62) < 2**62 < drawn("int64").max()
    assert 0.008 < drawn("bool").mean() < 0.012


@pytest.mark.parametrize(
    ("seconds", "peers", "met"),
    [(1.0, {"a": 9, "b": 2}, True), (1.1, {"a": 9, "b": 2}, False), (1.3, {"a": 9}, False),
     (1.0, {}, None), (1.3, {}, False)],
)  # fmt: skip
def test_a_target_is_met_against_the_best_peer_and_the_floor(seconds, peers, met):
    row = workload(min_speedup=2, max_over_floor=1.2)
    assert Result(row, 1.0, "ok", seconds=seconds, peer_seconds=peers).met is met


def test_behind_is_over_five_percent():
    def behind(ours):
        return Result(workload(), 1, seconds=ours, peer_seconds={"a": 10e-6}).is_behind

    assert (behind(10.4e-6), behind(10.6e-6)) == (False, True)


def test_bursts_interleave_and_slow_peers_are_called_little(monkeypatch):
    log, clock, queued = [], [0.0], [0.0]
    monkeypatch.setattr(timing, "perf_counter", lambda: clock[0])

    def contender(name, seconds):
        def call():
            log.append(name)
            queued[0] += seconds

        def wait(result):
            clock[0] += queued[0]
            queued[0] = 0

        return timing.Contender(call, wait)

    times = {"ours": 1e-3, "near": 2e-3, "far": 0.05, "glacial": 6.0}
    ours, *peers = (contender(*pair) for pair in times.items())
    timing.race(ours, peers, timing.THOROUGH)
    assert [c.seconds for c in (ours, *peers)] == pytest.approx(list(times.values()))
    assert (log.count("far"), log.count("glacial")) == (3, 1)
    assert log.count("ours") > 100
    assert "near" in log[40:-40]


def test_random_cases_repeat_and_stay_in_bounds():
    cases = sweeps.random_cases(300, 5, on_gpu=True)
    assert cases[:20] == sweeps.random_cases(20, 5, True) != sweeps.random_cases(20, 6, True)
    assert all(c.bytes_moved <= 2**29 and math.prod(c.sizes) <= 2**36 for c in cases)
    assert {case.family for case in cases} == set(DEVICE_DTYPES)
    assert {(len(case.a_shape), len(case.b_shape)) for case in cases} == {
        (1, 2), (2, 1), (2, 2), (2, 3), (3, 2), (3, 3)
    }  # fmt: skip


def test_random_lists_the_worst_first(bench, monkeypatch, tmp_path):
    monkeypatch.setattr(Result, "is_behind", property(lambda result: "F" in result.workload.name))
    status, rows, _ = bench("--random", 12, "--seed", 3, "--csv", tmp_path / "all.csv")
    saved = list(csv.DictReader((tmp_path / "all.csv").read_text().splitlines()))
    assert (status, [row["check"] for row in saved]) == (0, ["ok"] * 12)
    assert {row["name"] for row in rows} == {row["name"] for row in saved if "F" in row["name"]}
    speedups = [float(row["speedup"]) for row in rows]
    assert len(speedups) > 1
    assert speedups == sorted(speedups)


def test_strided_rows_count_the_sectors_that_they_touch():
    rows = {w.name: w for w in sweeps.strided_batches(on_gpu=True)}
    names = ("4x4-unaligned", "4x4-stepped", "4x4-alternate", "2x2-alternate")
    assert [rows[f"float32-{name}"].bytes_moved / (96 << 20) for name in names] == [3, 5, 3, 5]


def test_strided_rows_run(bench):
    status, rows, _ = bench("--strided", "float64-23x23-*")
    assert (status, [row["check"] for row in rows]) == (0, ["ok"] * 5)


def test_sizes_hold_the_data_constant():
    batches = sweeps.square_batches(on_gpu=True)
    assert {2, 33, 512} <= {row.a_shape[-1] for row in batches}
    assert all(row.bytes_moved == pytest.approx(384 << 20, rel=0.01) for row in batches)


def test_the_chart_can_be_drawn_again_from_the_csv(bench, tmp_path):
    pytest.importorskip("matplotlib")
    saved, first, again = tmp_path / "sizes.csv", tmp_path / "1.png", tmp_path / "2.png"
    assert bench("--sizes", "*32-?x?", "--csv", saved, "--plot", first)[0] == 0
    assert bench("--from-csv", saved, "--plot", again)[0] == 0
    assert first.read_bytes() == again.read_bytes()
    saved.write_text("1,2\n3,4\n")
    assert bench("--from-csv", saved, "--plot", again)[0] == 2


@pytest.mark.parametrize(
    "name",
    [
        "2048-shapes",
        "attention",
        "worst-layer",
        "parameter",
        "backward",
        "f64-long-tails",
        "f32-subnormal",
    ],
)
def test_the_programs_beside_pytorch_run(name):
    pytest.importorskip("torch")
    torch = libraries.Torch(None)
    (row,) = map(shrunk, workloads.select(scenarios.scenarios(True), [name]))
    result = measure(row, cpu(torch, torch=torch), BRIEF, None)
    assert (result.check, result.best_peer) == ("ok", "torch"), result.note
    assert measure(row, cpu(), BRIEF, None).check == "refuses"


@pytest.mark.parametrize("name", ["2048-shapes", "parameter", "f64-long-tails"])
def test_a_program_with_a_wrong_product_is_caught(name, monkeypatch):
    pytest.importorskip("torch")
    torch = libraries.Torch(None)
    (row,) = map(shrunk, workloads.select(scenarios.scenarios(True), [name]))
    monkeypatch.setattr(matmill, "matmul", lambda a, b: 2 * a @ b)
    assert measure(row, cpu(torch, torch=torch), BRIEF, None).check == "wrong"
