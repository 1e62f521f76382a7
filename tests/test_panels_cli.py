"""`--memory-limit`, results written through a mapping, the progress bar and Ctrl-C."""

import errno
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from support import BFLOAT16, assert_product, random_operands

from matmill import cli, files
from matmill.cli import progress
from matmill.run.in_panels import Places

ARGUMENTS = ["multiply", "a.npy", "b.npy", "-o", "c.npy", "--memory-limit", "64KiB"]


@pytest.fixture(autouse=True)
def operands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(files, "LEAST_MAPPED_BYTES", 1)
    a, b = random_operands(90, 70, 80, "int32", bits=8)
    np.save("a.npy", a)
    np.save("b.npy", np.asfortranarray(b))
    Path("c.npy").write_text("old")
    return a, b


def assert_nothing_changed():
    assert sorted(os.listdir()) == ["a.npy", "b.npy", "c.npy"]
    assert Path("c.npy").read_text() == "old"


def test_the_result_is_written_in_place(operands, monkeypatch, capsys):
    monkeypatch.delattr(files, "save")
    assert (cli.run(ARGUMENTS), *capsys.readouterr()) == (0, "", "")
    assert_product(np.load("c.npy"), *operands)


def test_bfloat16_is_rounded_and_stored_as_float32(operands):
    assert cli.run([*ARGUMENTS, "--dtype", "bfloat16"]) == 0
    expected = np.matmul(*operands).astype(BFLOAT16).astype("f4")
    np.testing.assert_array_equal(np.load("c.npy"), expected, strict=True)


def test_a_terminal_gets_a_progress_bar(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    assert cli.run(ARGUMENTS) == 0
    out, err = capsys.readouterr()
    assert (out, "Multiplying" in err, "100%" in err) == ("", True, True)


def test_ctrl_c_leaves_the_old_file(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Places, "take", interrupt)
    assert cli.run(ARGUMENTS) == 130
    assert_nothing_changed()


def test_a_full_disk_is_found_before_the_work(monkeypatch, capsys):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", refuse, raising=False)
    assert cli.run(ARGUMENTS) == 3
    assert "c.npy: No space left" in capsys.readouterr().err
    assert_nothing_changed()


def test_a_bad_limit_is_bad_input(capsys):
    assert cli.run([*ARGUMENTS[:-1], "lots"]) == 2
    assert "'2GiB'" in capsys.readouterr().err
