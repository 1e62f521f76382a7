"""`load` and `save`: every format and source, the limits, and output that is whole."""

import errno
import gzip
import io
import os
import signal
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest
import safetensors.numpy
from support import output_of, python_process

import matmill
from matmill.dtypes import DEVICE_DTYPES
from matmill.files import limits, npy, source

MATRIX = np.arange(1, 7).reshape(2, 3)
ARCHIVES = ["m.npz", "m.safetensors"]
NAMES = ["m.npy", *ARCHIVES, "m.mtx", "m.csv", "m.tsv", "m.txt", "m.npy.gz", "m.mtx.gz", "M.CSV.GZ"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def load(folder):
    def load(content, name, **options):
        (folder / name).write_bytes(content)
        return matmill.load(name, **options)

    return load


def saved(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def claiming(shape):
    stream = io.BytesIO()
    header = {"descr": "<f8", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream, header)
    return stream.getvalue() + bytes(8)


def zipped(members):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return stream.getvalue()


@pytest.mark.parametrize("dtype", DEVICE_DTYPES.values(), ids=str)
def test_output_reads_back_to_the_same_bits(dtype):
    array = np.frombuffer(np.random.default_rng(0).bytes(1600), np.uint8)
    array = (array > 127 if dtype.kind == "b" else array.view(dtype).copy()).reshape(10, -1)
    if dtype.kind not in "biu":
        with np.errstate(invalid="ignore"):
            array[np.isnan(array)] = np.nan  # Text has one NaN.
        array[0, :5] = [0.1 + 0.2, -0.0, np.inf, -np.inf, np.nan]
    elif dtype == np.uint64:
        array[0, 0] = 2**64 - 1
    for name in set(NAMES) - ({"m.safetensors"} if dtype == np.complex128 else set()):
        matmill.save(name, array.T)
        for back in (matmill.load(name).astype(dtype), matmill.load(name, dtype=dtype)):
            assert (name, back.shape, back.tobytes()) == (name, array.T.shape, array.T.tobytes())


def test_long_text_reads_back_to_the_same_bits():
    array = np.random.default_rng(0).integers(-(2**63), 2**63, (100, 200))
    floats = array.view(np.float64)
    for values in (array, np.where(np.isfinite(floats), floats, 5e-324)):
        matmill.save("m.csv", values)
        assert matmill.load("m.csv").tobytes() == values.tobytes()


@pytest.mark.parametrize("name", ["m.npy", *ARCHIVES])
def test_binary_formats_keep_any_shape_and_order(name):
    batch = np.arange(24).reshape(2, 3, 4)
    for array in (batch, np.asfortranarray(batch), batch[0, 0], batch[:0], batch[0, 0, 0]):
        matmill.save(name, array)
        np.testing.assert_array_equal(matmill.load(name), array, strict=True)


def test_a_big_endian_npy_file(load):
    assert load(saved(MATRIX.astype(">i2")), "m.npy").tolist() == MATRIX.tolist()


def test_a_npy_file_is_mapped_on_request_and_changes_stay_out_of_it():
    np.lib.format.open_memmap("m.npy", "w+", "f8", (2048, 2048), fortran_order=True)[1, 2] = 5
    tracemalloc.start()
    array = matmill.load("m.npy", mmap=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (array[1, 2], peak < array.nbytes / 8) == (5, True)
    array[1, 2] = 6
    assert np.load("m.npy", mmap_mode="r")[1, 2] == 5


@pytest.mark.parametrize("name", NAMES)
def test_every_format_comes_through_a_pipe(folder, monkeypatch, name):
    matmill.save(name, MATRIX)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO((folder / name).read_bytes())))
    assert matmill.load("-").tolist() == MATRIX.tolist()


def test_a_pipe_with_a_path():
    reading, writing = os.pipe()
    os.write(writing, saved(MATRIX))
    os.close(writing)
    assert matmill.load(f"/dev/fd/{reading}").tolist() == MATRIX.tolist()
    os.close(reading)


@pytest.mark.parametrize("name", ARCHIVES)
def test_an_archive_keeps_its_other_arrays(name):
    for member, values in (("a", MATRIX), ("layer/b:0", MATRIX.T), ("a", -MATRIX)):
        matmill.save(f"{name}:{member}", values)
    with pytest.raises(ValueError, match="name one after a colon"):
        matmill.save(name, MATRIX)
    with pytest.raises(ValueError, match=r"holds .*'a'.*: name one"):
        matmill.load(name)
    with pytest.raises(ValueError, match="no array 'c', only"):
        matmill.load(f"{name}:c")
    arrays = dict(np.load(name)) if name == "m.npz" else safetensors.numpy.load_file(name)
    assert arrays["a"].tolist() == (-MATRIX).tolist()
    assert matmill.load(f"{name}:layer/b:0").tolist() == MATRIX.T.tolist()


def test_safetensors_keep_their_metadata():
    safetensors.numpy.save_file({"a": MATRIX}, "m.safetensors", {"format": "pt"})
    matmill.save("m.safetensors:b", MATRIX)
    assert safetensors.safe_open("m.safetensors", "numpy").metadata() == {"format": "pt"}


def test_the_parsers_load_on_need_and_know_bfloat16():
    matmill.save("m.safetensors", MATRIX.astype(DEVICE_DTYPES["bfloat16"]))
    script = f"""
        import sys, matmill
        print("matmill.files" in sys.modules)
        print(matmill.load({os.path.abspath("m.safetensors")!r}).dtype)
    """
    assert output_of(python_process(script)) == "False\nbfloat16"


BAD_FILES = [
    ("m.npy", claiming((10**9, 10**9)), "cut short"),
    ("m.npy", claiming((2**32, 2**32)), "cut short"),
    ("m.npy", claiming((-1, -1)), "cut short"),
    ("m.npy", saved(np.ones(4)) + bytes(8), "damaged"),
    ("m.npy", saved(np.ones(4)).replace(b"}", b"("), "damaged"),
    ("m.npy", saved(np.array([1, None])), "pickled"),
    ("m.npy", saved(np.array(["1"])), "not numbers"),
    ("m.npy", b"1,2\n", "no .npy file"),
    ("m.npz", zipped({"a.npy": claiming((10**9, 10**9))}), "cut short"),
    ("m.npz", zipped({"a.npy": saved(np.array([1, None]))}), "pickled"),
    ("m.npz", zipped(dict.fromkeys(["format.npy", "shape.npy", "data.npy"], b"")), "sparse"),
    ("m.npz", zipped({}), "no arrays"),
    ("m.xlsx", zipped({"xl/workbook.xml": b""}), "save a spreadsheet as CSV"),
    ("m.safetensors", b"\xff" * 8 + b"{}", "damaged"),
    ("m.mtx", b"2 2 1\n1 1 5\n", "starts with %%MatrixMarket"),
    ("m.csv.gz", gzip.compress(b"1,2\n" * 9)[:-9], "cut short"),
]


@pytest.mark.parametrize(("name", "content", "phrase"), BAD_FILES, ids=range(len(BAD_FILES)))
def test_a_bad_file_is_refused(load, name, content, phrase):
    with pytest.raises(ValueError, match=f"{name}: .*{phrase}"):
        load(content, name)


@pytest.mark.parametrize("name", ["m.npy", *ARCHIVES, "m.mtx.gz"])
def test_damage_anywhere_gives_an_array_or_a_refusal(folder, load, name):
    matmill.save(name, MATRIX)
    content = (folder / name).read_bytes()
    for place, byte in enumerate(content):
        with pytest.raises(ValueError, match=name):
            load(content[:place], name)
        for flipped in (byte ^ 1, byte ^ 0x80):
            try:
                assert (
                    load(content[:place] + bytes([flipped]) + content[place + 1 :], name).size == 6
                )
            except ValueError as error:
                assert str(error).startswith(name)  # noqa: PT017


@pytest.mark.parametrize("name", [*ARCHIVES, "m.csv", "m.csv.gz", "m.mtx"])
def test_what_cannot_fit_in_memory_is_refused(monkeypatch, name):
    matmill.save(name, np.ones((100, 100)))
    monkeypatch.setattr(limits, "memory", lambda: 50_000)
    with pytest.raises(MemoryError, match=rf"{name}: .* needs .* and there is 48\.83 KiB"):
        matmill.load(name)


def test_the_limit_on_a_line(load, monkeypatch):
    monkeypatch.setattr(limits, "LONGEST_LINE", 5)
    assert load(b"1,2,3\n4,5,6\r7,8,9", "m.csv").shape == (3, 3)
    with pytest.raises(ValueError, match="a line of over 5 bytes"):
        load(b"1,2,3\n4,5,66\n", "m.csv")


def test_the_limit_on_expansion(load, monkeypatch):
    content = gzip.compress(saved(np.zeros(1 << 20)))
    assert not load(content, "m.npy.gz").any()
    monkeypatch.setattr(limits, "FREE_EXPANSION", source._STEP)
    with pytest.raises(ValueError, match="expands over 500 times"):
        load(content, "m.npy.gz")


def test_notes_are_warnings_and_messages_name_keywords(load):
    with pytest.warns(UserWarning, match="m.csv: skipped line 1") as caught:
        assert load(b"9,9\n1,2\n", "m.csv", skip_rows=1).tolist() == [[1, 2]]
    assert caught[0].filename == __file__
    with pytest.raises(ValueError, match="pass decimal='point' or decimal='comma'"):
        load(b"1;1.234", "m.csv")
    assert matmill.load("m.csv", decimal="comma").tolist() == [[1, 1234]]


@pytest.mark.parametrize(("value", "dtype"), [(300, "int8"), (0.5, "int64"), (1j, "float32")])
def test_a_binary_file_must_fit_the_type_asked_for(load, value, dtype):
    with pytest.raises(ValueError, match=f"{value} does not fit in {dtype}"):
        load(saved([1, value]), "m.npy", dtype=dtype)


@pytest.mark.parametrize(
    ("name", "array", "error"),
    [
        ("m.csv", np.array([2**70]), TypeError),
        ("m.npy", np.ma.masked_equal([1, 2], 1), TypeError),
        ("m.mtx", np.ones((2, 2, 2)), ValueError),
        ("m.safetensors", np.array([1j]), ValueError),
        ("m.npz.gz", MATRIX, ValueError),
    ],
)
def test_what_a_format_would_lose_is_refused(name, array, error):
    with pytest.raises(error):
        matmill.save(name, array)
    assert not os.listdir()


@pytest.mark.parametrize("name", ["m.npy", "m.npy.gz", "m.npz"])
@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space")])
def test_a_failed_write_leaves_the_old_file(monkeypatch, name, failure):
    def write(file, array):
        file.write(b"half")
        file.flush()
        raise failure

    matmill.save(name, MATRIX)
    monkeypatch.setattr(npy, "write", write)
    with pytest.raises(type(failure)):
        matmill.save(name, np.ones(3))
    assert (os.listdir(), matmill.load(name).tolist()) == ([name], MATRIX.tolist())


def test_a_kill_while_writing_leaves_the_old_file(folder):
    matmill.save("m.csv", [1])
    script = f"""
        import os, signal, matmill
        os.fsync = lambda file: os.kill(os.getpid(), signal.SIGKILL)
        matmill.save({str(folder / "m.csv")!r}, [2])
    """
    process = python_process(script)
    process.communicate()
    assert (process.returncode, (folder / "m.csv").read_text()) == (-signal.SIGKILL, "1\n")


def test_a_terminated_command_leaves_no_draft(folder):
    matmill.save("m.csv", [1])
    script = """
        import os, signal, sys
        from matmill.cli import main
        os.fsync = lambda file: signal.raise_signal(signal.SIGTERM)
        sys.argv[1:] = "power m.csv 2 --dtype float32 -o m.csv".split()
        main()
    """
    process = python_process(script)
    assert (process.communicate(), process.returncode) == (("", ""), 143)
    assert [path.read_text() for path in folder.iterdir()] == ["1\n"]


def test_replacing_keeps_links_and_permissions(folder):
    target, link = folder / "c.csv", folder / "link.csv"
    target.touch(0o600)
    link.symlink_to(target)
    matmill.save(link, [1, 2])
    assert (target.read_text(), target.stat().st_mode & 0o777) == ("1\n2\n", 0o600)


def test_a_name_that_safetensors_reserves_is_refused_and_nothing_is_lost():
    matmill.save("m.safetensors:a", MATRIX)
    with pytest.raises(ValueError, match="__metadata__"):
        matmill.save("m.safetensors:__metadata__", MATRIX)
    assert (matmill.load("m.safetensors") == MATRIX).all()


def test_arrays_may_have_the_names_that_scipy_uses():
    for name in ("format", "shape", "data", "other"):
        matmill.save(f"m.npz:{name}", MATRIX)
    assert (matmill.load("m.npz:data") == MATRIX).all()


def test_a_stored_float_is_exact_however_large():
    np.save("m.npy", [2.0**60, -(2.0**63)])
    assert matmill.load("m.npy", dtype="int64").tolist() == [2**60, -(2**63)]
    np.save("m.npy", [2.0**63])
    with pytest.raises(ValueError, match="does not fit"):
        matmill.load("m.npy", dtype="int64")
