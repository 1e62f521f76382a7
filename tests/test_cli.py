"""The command: its results, its two output streams and its exit statuses."""

import csv
import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import matmill
from matmill import cli
from matmill.cli import demo, output


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs in a folder with a.csv (2×2) and b.csv (2×1); gives the status, output and messages."""
    monkeypatch.chdir(tmp_path)
    Path("a.csv").write_text("1,2\n3,4\n")
    Path("b.csv").write_text("100\n50\n")
    return lambda *arguments: (cli.run(arguments), *capsys.readouterr())


def test_the_product_is_plain_csv(command):
    assert command("multiply", "a.csv", "b.csv") == (0, "200\n500\n", "")


def test_notes_stay_off_standard_output(command):
    Path("a.csv").write_text("x,y\n1,2\n")
    status, out, err = command("multiply", "a.csv", "b.csv")
    assert (status, out, err) == (0, "200\n", "a.csv: skipped line 1, a title or header\n")


def test_the_output_may_be_an_input(command):
    np.save("batch.npy", np.ones((3, 2, 2), np.float32))
    assert command("multiply", "batch.npy", "batch.npy", "-o", "batch.npy") == (0, "", "")
    np.testing.assert_array_equal(np.load("batch.npy"), np.full((3, 2, 2), 2, "f4"), strict=True)


def test_either_operand_may_be_transposed(command):
    assert command("multiply", "a.csv", "b.csv", "--transpose-a")[1] == "250\n400\n"
    assert command("multiply", "a.csv", "a.csv", "--transpose-b")[1] == "5,11\n11,25\n"
    np.savez("m.npz", batch=np.arange(12).reshape(2, 2, 3), vector=[1, 10])
    both = ("--transpose-a", "--transpose-b")
    assert command("multiply", "m.npz:batch", "m.npz:vector", *both)[1] == "30,41,52\n96,107,118\n"


def test_both_operands_may_be_one_pipe(command, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"x,y\n1,2\n3,4\n")))
    status, out, err = command("multiply", "-", "-", "-o", "-")
    assert (status, out) == (0, "7,10\n15,22\n")
    assert err == "standard input: skipped line 1, a title or header\n"


def test_a_pipe_cannot_be_both_an_operand_and_the_product(command):
    status, _, err = command("verify", "-", "b.csv", "-")
    assert (status, "save one to a file" in err) == (2, True)


@pytest.mark.parametrize(("stream", "name"), [("stdin", "input: it"), ("stdout", "output")])
def test_a_closed_stream_is_named(command, stream, name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["matmill", "multiply", "-", "b.csv"])
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)
    with monkeypatch.context() as closed:
        closed.setattr(sys, stream, None)
        with pytest.raises(SystemExit, match="2"):
            cli.main()
    assert f"standard {name} is closed" in capsys.readouterr().err


def test_rows_and_columns_are_skipped_in_each_file_apart(command):
    Path("a.csv").write_text("9,9\n1,2\n")
    Path("b.csv").write_text("9,100\n9,50\n")
    flags = ("--skip-rows", "1,0", "--skip-columns", "0,1")
    assert command("multiply", "a.csv", "b.csv", *flags)[:2] == (0, "200\n")


def test_dtype_sets_the_arithmetic(command):
    narrow = "multiply", "a.csv", "b.csv", "--dtype", "int8"
    assert command(*narrow, "--overflow", "wrap")[:2] == (0, "-56\n-12\n")
    status, out, err = command(*narrow)
    assert (status, out) == (2, "")
    assert "does not fit int8" in err
    assert command("multiply", "a.csv", "b.csv", "--dtype", "bfloat16")[1] == "200.0\n500.0\n"


def test_the_largest_integers_stay_exact(command):
    Path("a.csv").write_text(f"{2**64 - 1},0\n")
    Path("b.csv").write_text("1\n0\n")
    assert command("multiply", "a.csv", "b.csv")[:2] == (0, f"{2**64 - 1}\n")


@pytest.mark.emulator
def test_device_and_strategy(command):
    options = ("--device", "emulator", "--strategy", "general")
    assert command("multiply", "a.csv", "b.csv", *options) == (0, "200\n500\n", "")


@pytest.mark.parametrize(
    ("arguments", "status", "phrase"),
    [
        ("multiply b.csv a.csv", 2, "(2, 1)"),
        ("multiply a.csv gone.csv", 2, "gone.csv: No such file"),
        ("multiply a.csv .", 2, "directory"),
        ("multiply a.csv", 2, "Missing argument"),
        ("multiply a.csv b.csv --dtype int3", 2, "unknown type 'int3'"),
        ("multiply a.csv b.csv --skip-rows 1,2,3", 2, "each of the 2 files"),
        ("multiply a.csv b.csv --skip-columns 2", 2, "leaves none"),
        ("multiply a.csv b.csv --device tpu", 2, "unknown device 'tpu'"),
        ("multiply a.csv b.csv --strategy magic", 2, "unknown strategy 'magic'"),
        ("multiply a.csv b.csv -o c.xlsx", 2, "ends in one of .npy"),
        ("multiply a.csv b.csv -o gone/c.csv", 2, "gone: No such file"),
        ("multiply batch.npy b.csv", 2, "a .npy file"),
        ("multiply batch.npy b.csv -o c.csv", 2, "a .npy file"),
        ("multiply a.csv b.csv --device cuda:99", 3, "matmill: "),
        ("divide", 2, "No such command"),
    ],
)
def test_failures_are_one_message_and_a_status(command, arguments, status, phrase):
    np.save("batch.npy", np.ones((3, 2, 2)))
    found, out, err = command(*arguments.split())
    assert (found, out, len(err.splitlines())) == (status, "", 1)
    assert phrase in err
    assert sorted(os.listdir()) == ["a.csv", "b.csv", "batch.npy"]


@pytest.mark.parametrize(
    ("failure", "status"), [(MemoryError(), 3), (KeyError("bug"), 3), (KeyboardInterrupt(), 130)]
)
def test_nothing_escapes_as_a_traceback(command, monkeypatch, failure, status):
    def fail(*arrays, **options):
        raise failure

    monkeypatch.setattr(matmill, "matmul", fail)
    assert command("multiply", "a.csv", "b.csv")[:2] == (status, "")


@pytest.mark.parametrize("arguments", [["a.csv", "{}"], ["a.csv", "b.csv", "{}"], ["--{}"]])
def test_users_text_cannot_drive_the_terminal(command, arguments):
    _, _, err = command("multiply", *(word.format("\x1b[2J[red]x") for word in arguments))
    assert "\x1b" not in err
    assert "[2J[red]x" in err


def test_tables_on_a_terminal_show_text_as_it_is(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    output.print_table(["title"], [["[/red]:smile:\x1b[2J"]])
    assert r"[/red]:smile:\x1b[2J" in capsys.readouterr().out


def test_a_terminal_gets_aligned_numbers(command, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert command("multiply", "a.csv", "a.csv")[1] == "[[ 7 10]\n [15 22]]\n"


def test_info_says_why_there_is_no_gpu(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    status, out, _ = command("info")
    items = dict(csv.reader(out.splitlines()))
    assert (status, items["matmill"], items["numpy"]) == (0, matmill.__version__, np.__version__)
    assert "not usable: the CUDA packages are not installed" in items["cuda"]


@pytest.mark.gpu
def test_info_and_the_demo_find_the_gpu(command):
    assert "multiprocessors" in command("info")[1]
    status, out, _ = command("demo")
    assert status == 0
    assert "10000x10000: 2s @ 3s,cuda:0" in out


@pytest.mark.parametrize(("offset", "status", "check"), [(0, 0, "ok"), (1, 1, "wrong")])
def test_the_demo_checks_its_products(command, monkeypatch, offset, status, check):
    right = matmill.matmul
    monkeypatch.setattr(matmill, "matmul", lambda *a, **options: right(*a, **options) + offset)
    monkeypatch.setattr(demo, "_SIDE", 50)
    found, out, _ = command("demo", "--device", "cpu")
    assert found == status
    assert [row["check"] for row in csv.DictReader(out.splitlines())] == [check] * 5


def test_a_small_product_loads_nothing_heavy(command):
    words = [sys.executable, "-X", "importtime", "-m", "matmill", "multiply", "a.csv", "b.csv"]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.stdout == "200\n500\n"
    assert "numpy" in loaded
    assert not loaded & {"ml_dtypes", "filelock", "safetensors"}
    assert not loaded & {"rich", "numba", "torch", "cuda.bindings", "matplotlib", "matmill.bench"}
