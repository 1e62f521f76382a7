"""`matmill power`, `multiply` with many files, `--modulus` and `--overflow`."""

from pathlib import Path

import numpy as np
import pytest

from matmill import cli


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs in a folder with f.csv (2×2) and v.csv (2×1); gives the status, output and messages."""
    monkeypatch.chdir(tmp_path)
    Path("f.csv").write_text("1,1\n1,0\n")
    Path("v.csv").write_text("100\n50\n")
    return lambda line: (cli.run(line.split()), *capsys.readouterr())


@pytest.mark.parametrize(
    ("line", "printed"),
    [
        ("power f.csv 0", "1,0\n0,1\n"),
        ("power f.csv 10", "89,55\n55,34\n"),
        ("power f.csv 12 --dtype int8 --overflow wrap", "-23,-112\n-112,89\n"),
        (
            f"power f.csv {10**18} --modulus 1000000007",
            "680057396,209783453\n209783453,470273943\n",
        ),
        ("multiply f.csv f.csv f.csv v.csv", "400\n250\n"),
        ("multiply v.csv f.csv v.csv --transpose-a", "20000\n"),
        ("multiply f.csv v.csv --modulus 7", "3\n2\n"),
        ("multiply f.csv v.csv --dtype int8 --overflow wrap", "-106\n100\n"),
    ],
)
def test_results(command, line, printed):
    assert command(line) == (0, printed, "")


def test_a_batch_of_powers_goes_to_a_file(command):
    np.save("batch.npy", np.full((3, 2, 2), 2, "int16"))
    assert command("power batch.npy 3 -o cubes.npy") == (0, "", "")
    np.testing.assert_array_equal(np.load("cubes.npy"), np.full((3, 2, 2), 32, "i2"), strict=True)


def test_uint64_stays_exact_beside_text(command):
    Path("big.csv").write_text(f"{2**63 + 1}\n1\n")
    assert command("multiply f.csv f.csv big.csv --skip-rows 1,0,0")[1] == f"{2**63 + 2}\n"
    Path("minus.csv").write_text("-1,0\n")
    expected = f"{-(2**63 + 1) % 1009}\n"
    assert command("multiply minus.csv big.csv --modulus 1009") == (0, expected, "")


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        (
            "multiply f.csv v.csv --dtype int8",
            "[0, 0] is 150, which does not fit int8; int16 would hold it: pass --dtype int16, or",
        ),
        ("power f.csv 256", "in the power 128, on the way"),
        ("power f.csv 100", "pass --modulus M or --dtype float64, or --overflow wrap"),
        ("power f.csv 2 --dtype int8 --modulus 1000", "use int16, through --dtype"),
        (
            "power f.csv 2 --dtype float32 --modulus 7",
            "--modulus is for integers, and not float32\n",
        ),
        ("power f.csv 2 --modulus 1", "--modulus"),
        ("power f.csv 2 --overflow saturate", "--overflow"),
        ("power v.csv 2", "must be square"),
        ("power f.csv -- -1", "'N'"),
        ("multiply f.csv v.csv f.csv", "not aligned, of arrays 1 and 2"),
        ("multiply f.csv", "Missing argument"),
    ],
)
def test_bad_input_writes_nothing(command, line, phrase):
    name, _, rest = line.partition(" ")
    status, out, err = command(f"{name} -o result.npy {rest}")
    assert (status, out, Path("result.npy").exists()) == (2, "", False)
    assert phrase in err


def test_each_file_may_have_its_own_decimal_mark(command):
    Path("c.csv").write_text("1,250;2\n")
    assert command("multiply c.csv f.csv --decimal comma,point") == (0, "3.25,1.25\n", "")
    assert command("multiply c.csv f.csv --decimal comma,dot")[0] == 2


@pytest.mark.parametrize("stored", ["int8", ">i8"])
def test_signed_files_wrap_into_an_unsigned_type(command, stored):
    np.save("s.npy", np.array([[-1, 0], [2, -3]], stored))
    assert command("multiply s.npy f.csv --dtype uint16 --overflow wrap -o o.npy")[0] == 0
    assert np.load("o.npy").tolist() == [[65535, 65535], [65535, 2]]
    assert command("verify s.npy f.csv o.npy --dtype uint16")[0] == 0
    assert command("multiply s.npy f.csv --dtype uint16")[0] == 2


@pytest.mark.parametrize(
    ("cell", "dtype"), [(-1, "uint64"), (2**64 - 1, "uint8"), (300.0, "int16")]
)
def test_with_a_modulus_text_need_not_fit_the_type(command, cell, dtype):
    Path("x.csv").write_text(f"{cell}\n")
    printed = f"{int(cell) ** 3 % 251}\n"
    assert command(f"power x.csv 3 --modulus 251 --dtype {dtype}") == (0, printed, "")


@pytest.mark.parametrize("number", [2**53 + 1, -(2**63) + 1, 2**64 - 1])
def test_with_a_modulus_whole_floats_are_read_exactly(command, number):
    Path("x.csv").write_text(f"{number}.0\n")
    assert command("power x.csv 1 --modulus 1000 --dtype int16") == (0, f"{number % 1000}\n", "")


@pytest.mark.parametrize("cell", ["4503599627370497.5", "1e-400"])
def test_with_a_modulus_no_fraction_is_rounded(command, cell):
    Path("x.csv").write_text(cell)
    status, out, err = command("power x.csv 1 --modulus 1000 --dtype int64")
    assert (status, out) == (2, "")
    assert f"line 1, column 1: '{cell}' is not an integer" in err


def test_a_named_type_brings_no_note_about_uint64(command):
    np.save("u.npy", np.ones((1, 2), np.uint64))
    np.save("s.npy", np.ones((2, 1), np.int64))
    assert command("multiply u.npy s.npy --dtype int64") == (0, "2\n", "")


def test_uint64_with_a_signed_type_is_not_rounded(command):
    np.save("a.npy", np.uint64([[2**62 + 1]]))
    np.save("b.npy", np.int64([[-1]]))
    assert command("multiply a.npy b.npy") == (0, f"{-(2**62) - 1}\n", "")
