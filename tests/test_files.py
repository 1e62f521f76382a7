"""Text is read rightly, or refused with the place and the cause."""

import pickle
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from matmill import files
from matmill.dtypes import DEVICE_DTYPES
from matmill.files import rows, source, text
from matmill.files.cells import DecimalMark
from matmill.files.grid import Margins

MATRIX = [[1.5, -2, 3], [4, 5000, 0.25]]
CSV = "1.5,-2,3\n4,5000,0.25\n"


@pytest.fixture
def load(tmp_path):
    def load(content, name="a.csv", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return files.load(path, **options)

    return load


@pytest.mark.parametrize(
    "content",
    [
        CSV.rstrip(),
        CSV + "\n\n",
        *(CSV.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")),
        *(CSV.replace("\n", end) for end in ("\r\n", "\r", "\r\r\n")),
        *(CSV.replace(",", gap) for gap in ("\t", ";", " ", "   ", ", ", ",\t", " ; ", "|")),
        '"1.5","-2","3"\n"4","5,000","0.25"\n',
        '"1,5",-2,3\n4,5000,"0,25"\n',
        "sep=;\r\n1,5;-2;3\r\n4;5.000;0,25\r\n",
        "1,5\t-2\t3\n4\t5\u00a0000\t0,25\n",
        "1,5 -2,0 3,0\n4,0 5000,0 0,25\n",
        "1,5 -2,0 3,0\n4 5000 0,25\n",
        "1.5D+00 -2.0d0 3\n4 5D3 2.5D-01\n",
        "  +1.5 \N{MINUS SIGN}2 3.\n  4 5E3 .25\n",
    ],
)
def test_ordinary_forms(load, content):
    loaded = load(content)
    assert (loaded.array.tolist(), loaded.notes) == (MATRIX, [])


@pytest.mark.parametrize(
    ("content", "mention"),
    [
        ("x,y,z\n" + CSV, "line 1"),
        ("Größe,y,z\n".encode("cp1252") + CSV.encode(), "line 1"),
        ("Results; final\n\nx1,x2,x3\n" + CSV, "line 3"),
        ('"two\nlines",y,z\n' + CSV, "line 1"),
        ("# 2 by 3\n" + CSV, "start with #"),
        ("1.5,-2,3\n,,\n4,5000,0.25\n", "line 2"),
        (",1.5,-2,3,\n,4,5000,0.25,\n", "empty columns"),
        ("first row,1.5,-2,3\nrow 2,4,5000,0.25\n", "row labels"),
        (",x,y,z\n0,1.5,-2,3\n1,4,5000,0.25\n", "row labels"),
        (",0,1,2\n0,1.5,-2,3\n1,4,5000,0.25\n", "row labels"),
        (",10,20,30\na,1.5,-2,3\nb,4,5000,0.25\n", "line 1"),
        ('"x" "y" "z"\n"3" 1.5 -2 3\n"7" 4 5000 0.25\n', "row labels"),
        (CSV + ",,\n", "empty rows (first: line 3)"),
        ("€ x;y;z\n1,5;-2;3\n4;5\u00a0000;0,25\n".encode("cp1252"), "line 1"),
        ("a 1,5 -2,0 3,0\nb 4,0 5000,0 0,25\n", "row labels"),
    ],
)
def test_what_is_skipped_is_mentioned(load, content, mention):
    loaded = load(content)
    assert loaded.array.tolist() == MATRIX
    assert mention in " ".join(loaded.notes)


@pytest.mark.parametrize(
    ("content", "line", "column", "phrase"),
    [
        ("1,2\n3,#N/A\n", 2, 2, "not a number"),
        ("#N/A,#N/A\n3,4\n", 1, 1, "not a number"),
        ("#DIV/0!,2\n3,4\n", 1, 1, "not a number"),
        ("NA\n1\n", 1, 1, "not a number"),
        ("TRUE,1\nFALSE,0\n", 1, 1, "not a number"),
        ("x,2\n3,4\n", 1, 1, "not a number"),
        ("l0,2,3\n", 1, 1, "not a number"),
        ("1,,3\n4,5,6\n", 1, 2, "empty cell"),
        ("1,2,3\n4,5,\n", 2, 3, "empty cell"),
        (",2\n3,4\n", 1, 1, "empty cell"),
        ("x,y\n1,\n2,\n", 2, 2, "empty cell"),
        ('1\n2\n""\n', 3, 1, "empty cell"),
        ("1,2,3\n4,5\n", 2, 3, "ends at column 2"),
        ("1,5\n2\n", 2, 2, "ends at column 1"),
        ("1,2\n3,4,5\n", 2, 3, "ends at column 3"),
        ("2024-01-02,1\n2024-01-03,2\n", 1, 1, "not a number"),
        ("1;01.02.2024\n", 1, 2, "not a number"),
        ("1,(2)\n", 1, 2, "not a number"),
        ("1,1_0\n", 1, 2, "not a number"),
        ('1,"2\n3"\n', 1, 2, "not a number"),
        ("1,2;\n3,4;\n", 1, 2, "not a number"),
        ("1 234,5\n2 345,5\n", 1, 1, "not a number"),
        ("1;1.234\n2;3\n", 1, 2, "--decimal"),
        ("1\t1,234\n", 1, 2, "--decimal"),
        ("1,5;2.5\n", 1, 2, "another decimal mark"),
        ("1,500\n2,000\n", 2, 2, "take out that comma"),
        (",x,y\n7,1,2\n3,3,4\n", 2, 1, "may be row labels"),
        ("x y\n1 5 6\n2 7 8\n", 2, 1, "may be row labels"),
        (",,a,b\nx,0,1.5,2\nx,1,3.0,4\n", 2, 2, "--skip-columns 2 if so"),
        *((f"1,5;2\n{cell};3\n", 2, 1, "not a number") for cell in ("#NV", "#N/D", "#ДЕЛ/0!")),
        ("1;2\n#¡DIV/0!;3\n".encode("cp1252"), 2, 1, "not a number"),
        pytest.param("price\n" + "12,15\n" * 3000 + "12,05\n", 3002, 2, "that comma", id="long"),
        pytest.param("1,100.5\n" * 3000 + "1,000.5\n", 3001, 2, "that comma", id="long floats"),
        (f"1,{2**64}\n", 1, 2, "does not fit in uint64"),
        (f"-1,{2**63}\n", 1, 2, "does not fit in int64"),
        ("0.5,9007199254740993\n", 1, 2, "would be rounded"),
        ("1,1e999\n", 1, 2, "does not fit in float64"),
    ],
)
def test_a_doubtful_cell_is_refused_with_its_place(load, content, line, column, phrase):
    with pytest.raises(ValueError, match=f"a.csv: line {line}, column {column}: .*{phrase}"):
        load(content)


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        ("", "no numbers"),
        ("x,y\n", "no numbers"),
        ('1,"\n2\n', "line 1: its quotes"),
        ('1,"2"3\n', "line 1: its quotes"),
        (b"\x7fELF\2\1\1\0\0\0", "neither text"),
        (b"MATLAB 5.0 MAT-file", "a MATLAB file"),
        (pickle.dumps([1]), "a pickle"),
        pytest.param("1," + "2" * 200_000, "line 1", id="long"),
    ],
)
def test_other_files_are_refused(load, content, phrase):
    with pytest.raises(ValueError, match=phrase):
        load(content)


def test_the_decimal_option_settles_only_what_is_ambiguous(load):
    assert load("1,234;2", decimal=DecimalMark.COMMA).array.tolist() == [[1.234, 2]]
    assert load("1,234;2", decimal=DecimalMark.POINT).array.tolist() == [[1234, 2]]
    assert load("1.5;2", decimal=DecimalMark.COMMA).array.tolist() == [[1.5, 2]]
    assert load("1,5\n2\n", decimal=DecimalMark.COMMA).array.tolist() == [[1.5], [2]]
    assert load('"a",1\n"b",2\n', decimal=DecimalMark.COMMA).array.tolist() == [[1], [2]]
    with pytest.raises(ValueError, match="not a number"):
        load("1 234,5\n2 345,5\n", decimal=DecimalMark.COMMA)


def test_a_decimal_comma_makes_points_thousands_unless_commas_divide_cells(load):
    def values(content, name="a.csv"):
        return load(content, name, decimal=DecimalMark.COMMA).array.tolist()

    assert values("1.234\t2.345.678\n") == [[1234, 2345678]]
    assert values("1.234,2.345\n") == [[1.234, 2.345]]
    assert values("%%MatrixMarket matrix array real general\n1 1\n1.234\n", "a.mtx") == [[1.234]]


@pytest.mark.parametrize("count", [2, 3000])
def test_a_header_or_the_flag_vouches_for_padded_numbers(load, count):
    body, values = "2024,01,05\n" * count, [[2024, 1, 5]] * count
    assert load("year,month,day\n" + body).array.tolist() == values
    assert load(body, decimal=DecimalMark.POINT).array.tolist() == values


@pytest.mark.parametrize(
    ("content", "options", "values", "mention"),
    [
        ('"x"\n"1" 1.5\n"2" 3\n', {}, [[1.5], [3]], "row labels"),
        ('"V1" "V2"\n"1" 5 6\n', {}, [[5, 6]], "row labels"),
        ('Sums\n"1,000.5",5\n', {}, [[1000.5, 5]], "line 1"),
        ("x y\n7 5 6\n3 7 8\n", {}, [[7, 5, 6], [3, 7, 8]], "--skip-columns 1"),
        ("0\n0.5\n", {}, [[0], [0.5]], "--skip-rows 1"),
        ("a\t7\n\t8\n", {"margins": Margins(columns=1)}, [[7], [8]], "skipped column 1"),
        (",1,2\n1,5,6\n", {"margins": Margins(columns=1)}, [[5, 6]], "skipped line 1"),
        ("1,2\n3,4\n", {"decimal": DecimalMark.COMMA}, [[1.2], [3.4]], "one column"),
        ("1,2\n1E+03\n", {"decimal": DecimalMark.COMMA}, [[1.2], [1000]], "one column"),
    ],
)
def test_a_reading_that_might_surprise_is_mentioned(load, content, options, values, mention):
    loaded = load(content, **options)
    assert loaded.array.tolist() == values
    assert mention in " ".join(loaded.notes)


@pytest.mark.parametrize(
    ("content", "dtype", "values"),
    [
        ("9007199254740993,-9223372036854775808", "int64", [[9007199254740993, -(2**63)]]),
        ("18446744073709551615\n0", "uint64", [[2**64 - 1], [0]]),
        ("inf,-Infinity", "float64", [[np.inf, -np.inf]]),
        ("(1+2j),3-4i,5", "complex128", [[1 + 2j, 3 - 4j, 5]]),
        ("7", "int64", [[7]]),
        ("1,2, 3,4", "int64", [[1, 2, 3, 4]]),
    ],
)
def test_text_keeps_its_type_and_two_dimensions(load, content, dtype, values):
    array = load(content).array
    assert (array.dtype, array.tolist()) == (dtype, values)


@pytest.mark.parametrize(
    ("cell", "dtype"),
    [("300", "int8"), ("-1", "uint8"), ("2", "bool"), ("0.5", "int32"), ("1e5", "float16"),
     ("1j", "float32")],
)  # fmt: skip
def test_a_value_must_fit_the_type_asked_for(load, cell, dtype):
    with pytest.raises(ValueError, match=f"column 2: '{re.escape(cell)}'"):
        load(f"1.0,{cell}", dtype=DEVICE_DTYPES[dtype])


@pytest.mark.parametrize(
    ("content", "margins", "values"),
    [
        ("0,1,2\n1.5,2.0,3.0\n", Margins(rows=1), [[1.5, 2, 3]]),
        ("0,1,2\n1.5,2.0,3.0\n", Margins(rows=0), [[0, 1, 2], [1.5, 2, 3]]),
        ("land,2020,2021\nPeru,1,2\nMali,3,4\n", Margins(rows=1), [[1, 2], [3, 4]]),
        ('"2024" results\n1,2\n', Margins(rows=1), [[1, 2]]),
        (",5,6\n0,1,2\n1,3,4\n", Margins(rows=1), [[1, 2], [3, 4]]),
        ('Title\n""\n1\n2\n', Margins(rows=2), [[1], [2]]),
        (",x,y\n7,1,2\n3,3,4\n", Margins(columns=1), [[1, 2], [3, 4]]),
        (",x,y\n7,1,2\n3,3,4\n", Margins(columns=0), [[7, 1, 2], [3, 3, 4]]),
        ("2024-01-02,1\n2024-01-03,2\n", Margins(columns=1), [[1], [2]]),
    ],
)
def test_the_flag_that_a_refusal_names_settles_it(load, content, margins, values):
    with pytest.raises(ValueError, match="--skip-columns" if margins.rows is None else "-rows"):
        load(content)
    assert load(content, margins=margins).array.tolist() == values


def test_a_column_may_have_empty_lines(load):
    loaded = load("1\n\n2\n  \n3\n")
    assert loaded.array.tolist() == [[1], [2], [3]]
    assert "empty rows (first: line 2)" in loaded.notes[0]


def test_a_first_row_that_counts_is_read_and_mentioned(load):
    loaded = load("0,1,2\n3,4,5\n")
    assert loaded.array.tolist() == [[0, 1, 2], [3, 4, 5]]
    assert "--skip-rows 1" in loaded.notes[0]


def test_an_integer_type_takes_whole_floats_exactly(load):
    array = load("1.000000000000000000e+00,9.007199254740993e15", dtype=np.dtype("int64")).array
    assert array.tolist() == [[1, 2**53 + 1]]


def outcome(content, *options):
    try:
        array, notes = text.read(source.Source(content.encode(), 0), *options)
    except ValueError as error:
        return str(error)
    return array.shape, array.dtype, array.tobytes(), notes


COUNTS = st.sampled_from([None, None, None, 0, 1, 2])
OPTIONS = st.tuples(
    st.sampled_from([None, None, None, *map(np.dtype, ("int8", "uint64", "float32", "float64"))]),
    st.sampled_from([None, None, *DecimalMark]),
    st.builds(Margins, COUNTS, COUNTS),
)


@given(st.text('019,;.\t\n\r" -+deijx#()\0\x85İ', max_size=24), OPTIONS)
def test_any_text_is_a_matrix_or_a_plain_refusal(content, options):
    found = outcome(content, *options)
    assert len(found[0]) == 2 or re.match(
        r"line \d+|there are no numbers|it has \d|this is neither", found
    )


ODD_CELLS = [
    *("-0", "+1", ".5", "1.", "1e3", "1E-3", "1e999", "inf", "-Infinity", "nan", "NA", "null"),
    *("true", "x", "1j", "1_0", "1,5", "1.234", "1.5D0", "05", " 00.5"),
    *("", " ", " 1", "1 2", "1\r2", "1\n", "\n#1", '"1"', '"', "--1", "1e", "[1]", "300"),
    *map(str, (2**53 + 1, 2**63, -(2**63) - 1, 2**64)),
]


@st.composite
def tables(draw):
    """Regular rows, and perhaps something odd in the last of them."""
    delimiter = draw(st.sampled_from([",", ",", ";", "\t", " ", "  ", ", ", "|"]))
    plain = draw(st.sampled_from([["7", "-12", "0"], ["1.5", "-2", "0.0"], ["1,5", "-2"]]))
    width, label = draw(st.integers(1, 3)), draw(st.sampled_from([None, "{}", "r{}", '"r{}"', ""]))
    ending = draw(st.sampled_from(["\n", "\n", "\r\n", "\r\r\n", "\r", delimiter + "\n"]))
    rows = [[draw(st.sampled_from(plain)) for _ in range(width)] for _ in range(9)]
    if label is not None:
        rows = [[label.format(number), *row] for number, row in enumerate(rows)]
    if draw(st.booleans()):
        rows.insert(0, [""] * (label is not None) + ["name"] * width)
    for _ in range(draw(st.integers(0, 2))):
        row = rows[draw(st.integers(-3, -1))]
        row[draw(st.integers(0, len(row) - 1))] = draw(st.sampled_from(ODD_CELLS))
    content = "".join(delimiter.join(row) + ending for row in rows)
    # Among spaces, the first rows and the last may disagree on whether commas divide cells.
    return content if delimiter.strip(" ") else content.replace(",", ".")


@settings(max_examples=200)
@given(tables(), OPTIONS)
def test_where_blocks_and_batches_end_changes_no_reading(content, options):
    at_once = outcome(content, *options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rows, "_FIRST_BLOCK", 3)
        patch.setattr(rows, "_LARGEST_BLOCK", 12)
        in_pieces = outcome(content, *options)
    assert in_pieces == at_once or {type(in_pieces), type(at_once)} == {str}  # Of several faults.


@settings(max_examples=200)
@given(tables(), OPTIONS)
def test_no_shortcut_changes_a_reading(content, options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rows, "_FIRST_BLOCK", 20)
        patch.setattr(rows, "_LARGEST_BLOCK", 20)
        quickly = outcome(content, *options)
        patch.setattr("matmill.files.grid.split_evenly", lambda *_: None)
        patch.setattr("matmill.files.cells._SHORT_CELL", 0)
        assert outcome(content, *options) == quickly


@pytest.mark.parametrize(
    ("header", "row", "encoding"),
    [
        ("", "{0},-2\n", "ascii"),
        ("", "{0}.0 -2.0e0\n", "ascii"),
        ("", "  +{0}.  -2.\n", "ascii"),
        (",x,y\r\n", "{0},{0},-2\r\n", "utf-8-sig"),
        ('"","x","y"\n', '"é{0}",{0},-2\n', "utf-8"),
        ('"x" "y"\n', '"{0}" {0} -2\n', "ascii"),
        ("", "| {0} | -2 |\n", "ascii"),
        ("sep=§\n", "{0}§-2\n", "utf-8"),
        ("Größe\r\n", "Zeile {0};{0},0;-2;\r\n", "utf-16"),
    ],
)
def test_long_ordinary_files(load, header, row, encoding):
    content = (header + "".join(map(row.format, range(20_000)))).encode(encoding)
    assert load(content).array.tolist() == [[number, -2] for number in range(20_000)]


def test_a_fault_deep_in_a_long_file_has_its_place(load):
    with pytest.raises(ValueError, match=r"line 5001, column 2: '#N/A'"):
        load("1.5,2\n" * 5000 + "3,#N/A\n")
