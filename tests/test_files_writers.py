"""Text as other programs write it, and the same reading whatever a file's length."""

import itertools
import re
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from matmill import files
from matmill.files import text
from matmill.files.grid import Margins
from matmill.files.source import Source

INT64 = np.dtype(np.int64)
REAL = np.array([[1.5, -2, 300], [-0.25, 5, 0]])
COMPLEX = REAL + 1j * REAL[::-1]


def read(content, dtype=None, decimal=None):
    content = content if isinstance(content, bytes) else content.encode()
    return text.read(Source(content, len(content)), dtype, decimal, Margins())


@pytest.fixture
def through_savetxt(tmp_path):
    def through_savetxt(array, dtype=None, **options):
        np.savetxt(tmp_path / "a.txt", array, **options)
        return files.load(tmp_path / "a.txt", dtype).array

    return through_savetxt


@pytest.mark.parametrize("delimiter", [*" ,;\t|:&/~", ", ", " & ", "::", "||", " | ", "    "])
def test_savetxt_with_any_delimiter_and_format(through_savetxt, delimiter):
    formats = ["%.18e", "%.2f", "%10.4f", "%-10.4f", "%+.2f", "% .2f", "%.4E", "%s", "%08.2f"]
    for array, fmt, count in itertools.product((REAL, COMPLEX), formats, (1, 40)):
        array = np.tile(array, (count, 1))
        assert through_savetxt(array, fmt=fmt, delimiter=delimiter).tolist() == array.tolist(), fmt


@pytest.mark.parametrize("delimiter", ["x", "_", ",,", "\t\t", "#", "$"])
def test_savetxts_own_format_vouches_for_a_doubtful_delimiter(through_savetxt, delimiter):
    assert through_savetxt(REAL, delimiter=delimiter).tolist() == REAL.tolist()


@pytest.mark.parametrize("comments", ["# ", "#", "% ", "// ", ""])
@pytest.mark.parametrize("delimiter", " ,\t")
def test_savetxt_with_a_header_and_a_footer(through_savetxt, comments, delimiter):
    header, footer = ("3 by 2\n1,2,3", "4 5 6") if comments else ("My data\na b c", "The end")
    options = {"header": header, "footer": footer, "comments": comments, "delimiter": delimiter}
    assert through_savetxt(REAL, **options).tolist() == REAL.tolist()


@pytest.mark.parametrize("delimiter", " ,")
def test_savetxt_with_any_values(through_savetxt, delimiter):
    odd = np.array([np.nan, np.inf, -np.inf, -0.0, 5e-324, 1.7976931348623157e308, 2.0**60])
    pairs = np.stack(np.meshgrid(odd, odd), axis=-1).view(complex)[..., 0]
    for array in (odd, odd[None], np.full((2, 3), np.nan), pairs, pairs[0], pairs[:1]):
        back = through_savetxt(array, delimiter=delimiter)
        assert back.tobytes() == array.tobytes()
        assert back.shape == (len(array), array.size // len(array))
    whole = np.array([[0, -7, 10**14 + 1], [2**53, -(2**63), 2**62]])
    for fmt in ("%.18e", "%d", "%25d", "%.1f", "%022d"):
        assert (
            through_savetxt(whole, INT64, fmt=fmt, delimiter=delimiter).tolist() == whole.tolist()
        )


@pytest.mark.parametrize("before", [1, 5000])
@pytest.mark.parametrize(
    ("cell", "dtype", "phrase"),
    [
        ("4503599627370497.5", "int64", "not an integer"),
        ("1.0000000000000000001", "int8", "not an integer"),
        ("1.0e-400", "int64", "not an integer"),
        ("1e99999999999999999999", "int64", "not an integer"),
        ("9223372036854775808.0", "int64", "does not fit"),
        ("-1", "uint64", "does not fit"),
        ("1e39", "float32", "does not fit"),
        ("1+1e999j", None, "does not fit"),
        ("9007199254740993", None, "would be rounded"),
        ("½", None, "not a number"),
        ("²", "int64", "not a number"),
        ("", None, "empty cell"),
    ],
)
def test_a_fault_is_found_at_any_depth(before, cell, dtype, phrase):
    with pytest.raises(ValueError, match=f"line {before + 1}, column 2: .*{phrase}"):
        read("1.0,2.0\n" * before + f"3,{cell}\n", dtype and np.dtype(dtype))


@pytest.mark.parametrize("before", [2, 5000])
@pytest.mark.parametrize(
    ("row", "last", "first_values", "last_values", "dtype"),
    [
        ("-0,2", "0.5,3", [-0.0, 2], [0.5, 3], "float64"),
        ("1,2", f"{2**64 - 1},3", [1, 2], [2**64 - 1, 3], "uint64"),
        (f"-1,{2**64}", "0.5,3", [-1, 2.0**64], [0.5, 3], "float64"),
        ("1,2", "1j,3", [1, 2], [1j, 3], "complex128"),
        ("1.234\t2", "0,5\t3", [1234, 2], [0.5, 3], "float64"),
        ("1.234;2", "0.5;3", [1.234, 2], [0.5, 3], "float64"),
        ("1.234;2", "1'000;3", [1.234, 2], [1000, 3], "float64"),
        ("1.5,2.5", "12,05", [1.5, 2.5], [12, 5], "float64"),
        ("12,05", "07,08", [12, 5], [7, 8], "int64"),
        ("% up,1,2", "% down,3,4", [1, 2], [3, 4], "int64"),
    ],
)
def test_the_last_row_may_settle_how_all_are_read(
    before, row, last, first_values, last_values, dtype
):
    array, _ = read(f"{row}\n" * before + last)
    expected = np.array([first_values] * before + [last_values], dtype)
    assert (array.dtype, array.tobytes()) == (dtype, expected.tobytes())


@pytest.mark.parametrize("before", [2, 5000])
@pytest.mark.parametrize(
    ("row", "last"),
    [("a,1,2", "7,1,2"), ("a,1,2", "b"), (",1,2", "7,1,2"), ("1,2,", "1,2,3"), ("1,2", "end\n3,4")],
)
def test_every_row_keeps_to_the_layout(before, row, last):
    with pytest.raises(ValueError, match=r"line \d+, column \d"):
        read(f"{row}\n" * before + last)


@settings(max_examples=100)
@given(
    st.from_regex(r"[ \t]{0,17}-?[0159]{1,18}\.0{0,18}[059]?(e[-+]?0?[012]?[0-9])?", fullmatch=True)
)
def test_an_integer_type_takes_exactly_the_integers(cell):
    number = Decimal(cell)
    if number == number.to_integral_value() and abs(number) < 2**63:
        assert read(f"sep=,\nx,y\n1,{cell}", INT64)[0].tolist() == [[1, int(number)]]
    else:
        with pytest.raises(ValueError, match=r"not an integer|does not fit"):
            read(f"sep=,\nx,y\n1,{cell}", INT64)


@pytest.mark.parametrize(
    "content",
    [
        '"1","2"\n1.5,2.5\n3.5,4.5\n',
        'Title\n"10";"20"\n1,5;2,5\n3,5;4,5\n',
        '"","1","2"\n"1",1.5,2.5\n"2",3.5,4.5\n',
        '"1" "2"\n"1" 1.5 2.5\n"2" 3.5 4.5\n',
    ],
)
def test_quoted_numbers_above_bare_ones_are_a_header(content):
    array, notes = read(content)
    assert array.tolist() == [[1.5, 2.5], [3.5, 4.5]]
    assert "a title or header" in notes[0]


def test_quotes_that_a_number_needs_make_no_header():
    assert read('"1,000.5","2,000.5"\n3,4\n')[0].tolist() == [[1000.5, 2000.5], [3, 4]]


@pytest.mark.parametrize(
    "content", ["1 000\n2 050\n", "Net price\n1 000\n2 050\n", "1 234 567\n2 345 000.5\n"]
)
def test_spaces_that_may_mark_thousands_are_refused(content):
    with pytest.raises(ValueError, match="such as 1 000: take out that space, or pass --decimal"):
        read(content)
    assert read(content, decimal="point")[0][:, 0].tolist() == [1, 2]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_a_no_break_space_marks_thousands(encoding):
    assert read("1\u00a0000\n2\u00a0050\n".encode(encoding))[0].tolist() == [[1000], [2050]]


@pytest.mark.parametrize(
    ("word", "encoding"),
    [("Имя", "cp1251"), ("名前", "shift_jis"), ("名称", "gbk"), ("€é", "cp1252")],
)
def test_headers_and_labels_in_legacy_encodings(word, encoding):
    content = f"{word};{word}\n{word};1,5\n{word};2\n".encode(encoding)
    assert read(content)[0].tolist() == [[1.5], [2]]


@pytest.mark.parametrize("cell", ["12:30", "12:30:05", "1/2", "2024/01/02", "2^10", "5% 6", "3x4"])
def test_one_value_is_not_taken_for_a_row(cell):
    with pytest.raises(ValueError, match="is not a number"):
        read(f"{cell}\n{cell}\n")


def test_a_long_preamble_does_not_hide_the_delimiter():
    assert read("Run 5, probe 7\n" * 200 + "1;2\n")[0].tolist() == [[1, 2]]


def test_a_quoted_label_may_cross_the_end_of_a_block():
    assert read('"two\nlines",1,2\n' * 3000)[0].tolist() == [[1, 2]] * 3000


def octave(kind, body):
    return f"# Created by Octave 9.2.0\n# name: A\n# type: {kind}\n{body}\n\n\n".replace("|", "\n")


@pytest.mark.parametrize(
    ("kind", "body", "values"),
    [
        ("matrix", "# rows: 2|# columns: 2| 1 2.5| 3 4", [[1, 2.5], [3, 4]]),
        ("float matrix", "# rows: 1|# columns: 2| 1 Inf", [[1, np.inf]]),
        ("scalar", "5", [[5]]),
    ],
)
def test_octaves_full_matrices(kind, body, values):
    assert read(octave(kind, body))[0].tolist() == values


@pytest.mark.parametrize(
    ("kind", "body", "cause"),
    [
        ("diagonal matrix", "# rows: 2|# columns: 2|5|7", "'diagonal matrix'"),
        ("sparse matrix", "# nnz: 1|# rows: 2|# columns: 2|1 1 5", "'sparse matrix'"),
        ("double_range", "# base, limit, increment|1 5 1", "'double_range'"),
        ("permutation matrix", "# size: 2|# orient: c|2|1", "'permutation matrix'"),
        ("complex matrix", "# rows: 1|# columns: 1| (1,2)", "'complex matrix'"),
        ("int32 matrix", "# ndims: 2| 2 1|  1|  2", "'int32 matrix'"),
        ("matrix", "# ndims: 3| 1 1 2| 1| 2", "over two dimensions"),
        ("scalar", "5|||# name: B|# type: scalar|7", "several variables"),
        ("matrix", "# rows: 3|# columns: 2| 1 2| 3 4", "says (3, 2), but (2, 2)"),
    ],
)
def test_octaves_other_text_is_refused_with_the_cause(kind, body, cause):
    with pytest.raises(ValueError, match=re.escape(cause)):
        read(octave(kind, body))
