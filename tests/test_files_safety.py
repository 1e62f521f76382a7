"""No data is lost to a mapping, another writer, a signal or a report."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import python_process

import matmill
from matmill import cli, files
from matmill.files import limits

MATRIX = np.arange(4.0).reshape(2, 2)
ARCHIVES = ["all.npz", "all.safetensors"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("row", [[2**63 + 1, -1], [2**53 + 1, 0.5], [np.int64(2**53 + 1), 1j]])
def test_an_integer_in_a_list_is_not_rounded(row):
    with pytest.raises(ValueError, match=f"{row[0]} would be rounded"):
        matmill.save("a.npy", [row])
    matmill.save("a.npy", [[2**63, np.inf, 1e300, row[1]]])
    assert np.load("a.npy").tolist() == [[2**63, np.inf, 1e300, row[1]]]


def test_a_large_array_can_be_saved_over_its_own_file():
    np.save("a.npy", np.ones((1500, 1500)))
    a = matmill.load("a.npy")
    assert a.flags.owndata  # Or the next line would end in a bus error.
    np.save("a.npy", a)
    assert (np.load("a.npy") == 1).all()
    np.save("a.npy", np.zeros((1500, 1500)))
    assert (a == 1).all()


@pytest.mark.parametrize("name", ["a.npy", "a.npy.gz", *ARCHIVES, "a.mtx", "a.csv"])
def test_every_format_gives_an_array_that_owns_its_data(name):
    for array, dtype in ((MATRIX, None), (MATRIX.T, None), (MATRIX.T, "int8")):
        matmill.save(name, array)
        loaded = matmill.load(name, dtype=dtype)
        assert (loaded.flags.owndata, loaded.flags.writeable) == (True, True)
        assert loaded.tolist() == matmill.load(name, mmap=True).tolist() == array.tolist()


def test_only_a_mapping_may_be_larger_than_memory(monkeypatch):
    np.save("a.npy", np.ones((100, 100)))
    monkeypatch.setattr(limits, "memory", lambda: 50_000)
    with pytest.raises(MemoryError, match="mmap=True"):
        matmill.load("a.npy")
    assert matmill.load("a.npy", True).sum() == 10_000


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3, 4)])
def test_any_shape_can_be_mapped(shape):
    np.save("a.npy", np.ones(shape))
    assert matmill.load("a.npy", mmap=True).tolist() == np.ones(shape).tolist()


@pytest.mark.parametrize("name", ARCHIVES)
def test_threads_all_get_into_one_archive_by_any_link(folder, name):
    os.mkdir("other")
    os.symlink(folder / name, link := f"other/link-{name}")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda i: matmill.save(f"{(name, link)[i % 2]}:x{i}", MATRIX + i), range(8)))
    assert [matmill.load(f"{name}:x{i}")[0, 0] for i in range(8)] == list(range(8))
    assert sorted(os.listdir()) == [name, "other"]


def test_processes_all_get_into_one_archive(folder):
    script = """
        import sys, time, os
        from matmill import save
        os.fsync = lambda file: time.sleep(0.02)  # So that the writers overlap.
        os.chdir({folder!r})
        open("ready{first}", "w").close()
        while sum(name.startswith("ready") for name in os.listdir()) < 3:
            time.sleep(0.01)
        for i in range({first}, 9, 3):
            for name in {names}:
                save(f"{{name}}:x{{i}}", [i])
    """
    scripts = [script.format(folder=str(folder), first=i, names=ARCHIVES) for i in range(3)]
    for process in list(map(python_process, scripts)):
        assert process.communicate() == ("", "")
    for name in ARCHIVES:
        assert [matmill.load(f"{name}:x{i}")[0] for i in range(9)] == list(range(9))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_file_keeps_its_owner_and_group(monkeypatch):
    matmill.save("a.csv", [1])
    os.chown("a.csv", 1234, 5678)
    os.chmod("a.csv", 0o664)
    os.utime("a.csv", (0, 0))
    matmill.save("a.csv", [2])
    status = os.stat("a.csv")
    assert (status.st_uid, status.st_gid, status.st_mode & 0o777) == (1234, 5678, 0o664)
    assert status.st_mtime > 0

    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "chown", refuse)
    matmill.save("a.csv", [3])
    assert (Path("a.csv").read_text(), os.stat("a.csv").st_mode & 0o777) == ("3\n", 0o644)


COMMAND = "sys.argv[1:] = 'power a.npz 2 -o a.npz'.split(); matmill.cli.main()"


@pytest.mark.parametrize(
    ("work", "status", "value"),
    [
        (COMMAND, 128 + signal.SIGHUP, 3),
        (f"signal.signal(signal.SIGHUP, signal.SIG_IGN); {COMMAND}", 0, 9),
        ("matmill.save('a.npz', [[9.0]])", -signal.SIGHUP, 3),
    ],
    ids=["command", "nohup", "library"],
)
@pytest.mark.parametrize("flags", ["os.O_TMPFILE", "os.O_DIRECTORY"], ids=["unnamed", "named"])
@pytest.mark.skipif(sys.platform != "linux", reason="needs O_TMPFILE")
def test_a_hangup_leaves_no_draft_or_lock(folder, work, status, value, flags):
    matmill.save("a.npz", [[3.0]])
    script = f"""
        import os, signal, sys, matmill.cli
        os.chdir({str(folder)!r})
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        os.fsync = lambda file: signal.raise_signal(signal.SIGHUP)
        os.O_TMPFILE = {flags}  # The second fails, as on a network file system.
        {work}
    """
    process = python_process(script)
    assert (process.communicate(), process.returncode) == (("", ""), status)
    assert (os.listdir(), matmill.load("a.npz").item()) == (["a.npz"], value)


@pytest.mark.skipif(sys.platform != "linux", reason="needs O_TMPFILE")
@pytest.mark.parametrize("name", ["SIGHUP", "SIGKILL"])
def test_a_signal_that_no_handler_sees_leaves_no_draft(folder, name):
    try:
        os.close(os.open(folder, os.O_TMPFILE | os.O_RDWR))
    except OSError:
        pytest.skip("this file system has no unnamed files")
    matmill.save("a.npy", [[3.0]])
    process = python_process(f"""
        import os, signal, threading, matmill
        os.chdir({str(folder)!r})
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        os.fsync = lambda file: signal.raise_signal(signal.{name})
        threading.Thread(target=matmill.save, args=("a.npy", [[9.0]])).start()
    """)
    assert (process.communicate(), process.returncode) == (("", ""), -getattr(signal, name))
    assert (os.listdir(), matmill.load("a.npy").item()) == (["a.npy"], 3)


def test_saving_leaves_the_signals_as_they_were():
    before = signal.getsignal(signal.SIGTERM)
    matmill.save("a.npz", MATRIX)
    assert signal.getsignal(signal.SIGTERM) == before


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("least_mapped", [1, 100])  # The second maps the operand alone.
@pytest.mark.parametrize(
    ("arguments", "power"),
    [
        ("multiply a.npy a.npy", 2),
        ("multiply a.npy a.npy --transpose-a --memory-limit 1MiB", 2),
        ("multiply a.npy a.npy a.npy", 3),
        ("power a.npy 1", 1),
        ("power a.npy 3", 3),
    ],
)
def test_nothing_is_renamed_while_it_is_mapped(folder, monkeypatch, least_mapped, arguments, power):
    def replace(draft, target):
        renamed.append(str(folder) in Path("/proc/self/maps").read_text())
        os.rename(draft, target)

    renamed, a = [], MATRIX + MATRIX.T
    np.save("a.npy", a)
    monkeypatch.setattr(files, "LEAST_MAPPED_BYTES", least_mapped)
    monkeypatch.setattr(Path, "replace", replace)
    assert cli.run([*arguments.split(), "-o", "a.npy", "--device", "cpu"]) == 0
    assert (renamed, np.load("a.npy").tolist()) == (
        [False],
        np.linalg.matrix_power(a, power).tolist(),
    )


@pytest.mark.parametrize(
    "arguments",
    [
        "compare a.csv b.npz:x --csv a.csv",
        "compare a.csv b.npz:x --csv ./b.npz",
        "compare a.csv b.npz:x --csv hard.csv",
        "compare a.csv b.npz:x --plot soft.svg",
        "compare soft.svg b.npz:x --csv a.csv",
        "compare - b.npz:x --csv a.csv",
        "compare --size 2 --csv new.svg --plot new.svg",
        "compare --from-csv a.csv --plot soft.svg",
        "bench --from-csv a.csv --plot soft.svg",
        "bench --sizes --csv new.svg --plot new.svg",
    ],
)
def test_no_report_overwrites_an_input(folder, monkeypatch, capsys, arguments):
    matmill.save("a.csv", MATRIX)
    matmill.save("b.npz:x", MATRIX)
    os.link("a.csv", "hard.csv")
    os.symlink("a.csv", "soft.svg")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with open("a.csv") as redirected:
        monkeypatch.setattr(sys, "stdin", redirected)
        assert cli.run(arguments.split()) == 2
    assert "would overwrite" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
