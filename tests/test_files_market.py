"""Matrix Market: published files with known answers, and the faults that other readers miss."""

import gzip
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import matmill
from matmill.files import market, source

PUBLISHED = Path(__file__).parents[2] / "shared" / "mtx"
published = pytest.mark.skipif(
    not PUBLISHED.is_dir(), reason="the published files are not in ../shared/mtx"
)


@pytest.fixture
def load(tmp_path):
    def load(content, **options):
        path = tmp_path / "a.mtx"
        path.write_text("%%MatrixMarket matrix " + content.replace("|", "\n"))
        return matmill.load(path, **options)

    return load


@published
@pytest.mark.parametrize(
    ("name", "place", "answer"),
    [
        ("matrix_int64", (0, 4), 46116860184273879035),
        ("matrix_uint64", (0, 4), 92233720368547758075),
        ("skew_int64", (0, 2), 2590),
        ("full_symmetric", (0, 0), pytest.approx(1740.0829631174502, rel=1e-14)),
        ("complex", (0, 0), pytest.approx(-0.557478 + 1.97006j)),
        ("array_hermitian", 0, [1576, 1519 - 14j, 1099 - 70j]),
        ("array_skew-symmetric", 0, [-1573, -1452, 968]),
        ("coordinate_hermitian_row", 0, [101, 202, 300 - 30j]),
        (
            "windows_lineendings_nist_ex1_more_freeformat",
            0,
            pytest.approx([1, 1503, 0, -1674, 199.92]),
        ),
    ],
)
def test_published_squares(name, place, answer):
    a = matmill.load(PUBLISHED / f"{name}.mtx").astype(object)
    assert np.asarray((a @ a)[place]).tolist() == answer


@published
def test_published_graphs():
    karate, mesh = (matmill.load(PUBLISHED / f"{name}.mtx") for name in ("karate", "jagmesh7"))
    assert karate.dtype == np.int64
    for graph, trace in ((karate, 270), (mesh, 32170), (mesh - np.diag(mesh.diagonal()), 6 * 2016)):
        assert (matmill.matmul(graph, graph, device="cpu") * graph.T).sum() == trace


@published
def test_a_published_array_is_column_major_gzipped_or_not(tmp_path):
    path, packed = PUBLISHED / "matrix_array_integer_general.mtx", tmp_path / "a.mtx.gz"
    packed.write_bytes(gzip.compress(path.read_bytes()))
    assert (matmill.load(path) @ matmill.load(packed).T)[0].tolist() == [122, 244, 366]


@pytest.mark.parametrize(
    ("content", "dtype", "values"),
    [
        ("array real general|1 2|+1.5|1.5D+03", "float64", [[1.5, 1500]]),
        ("array real general|1 1|1,5", "float64", [[1.5]]),
        (f"array integer general|2 1|1e3|{2**64 - 1}", "uint64", [[1000], [2**64 - 1]]),
        ("array integer symmetric|2 2|1|2|3", "int64", [[1, 2], [2, 3]]),
        ("array real skew-symmetric|2 2|5", "float64", [[0, -5], [5, 0]]),
        ("array complex hermitian|2 2|1 0|2 3|4 0", "complex128", [[1, 2 - 3j], [2 + 3j, 4]]),
        ("coordinate pattern symmetric|2 2 3|1 1|2 1|2 1", "int64", [[1, 1], [1, 0]]),
        ("coordinate integer skew-symmetric|% note||2 2 1|1 2 7", "int64", [[0, 7], [-7, 0]]),
        ("coordinate real general|1 2 0|", "float64", [[0, 0]]),
    ],
)
def test_every_layout_field_and_symmetry(load, content, dtype, values):
    array = load(content)
    assert (array.dtype, array.tolist()) == (dtype, values)


def test_entries_at_one_position_add_up(load):
    with pytest.warns(UserWarning, match="added up"):
        array = load(f"coordinate integer symmetric|2 2 2|2 1 {2**62}|2 1 1")
    assert array.tolist() == [[0, 2**62 + 1], [2**62 + 1, 0]]


def test_the_type_asked_for_must_hold_the_values_but_not_the_indices(load):
    assert load("coordinate real general|1 300 1|1 300 5.0", dtype="int8")[0, 299] == 5
    with pytest.raises(ValueError, match=r"line 4: .* does not fit in int8"):
        load("coordinate integer general|1 2 2|1 1 5|1 2 300", dtype="int8")
    with pytest.raises(ValueError, match="negative does not fit in uint8"):
        load("coordinate pattern skew-symmetric|2 2 1|2 1", dtype="uint8")


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        ("array integer general|1 1|1.9", "line 3, column 1: '1.9' is not an integer"),
        ("array real symmetric|2 2|1|2", "promises 3 entries, but 2 follow"),
        ("array real general|1 1|1|2", "promises 1 entries, but 2 follow"),
        ("array real general|1 1|x", "line 3, column 1: 'x' is not a number$"),
        ("array real upper|1 1|1", "'upper' for general or"),
        ("array real symmetric|1 2|1", "line 2: .* square"),
        ("array real general|-1 2", "line 2: the numbers of rows, columns"),
        ("coordinate real general|2 2 1|1 1", "line 3: .* has 3 numbers, not 2"),
        ("coordinate real general|2 2 2|1 1 1|%|0 1 1", "line 5: this is no position"),
        ("coordinate real general|2 2 1|1 3 1", "line 3: this is no position"),
        ("coordinate real general|2 2 1|1.5 1 1", "line 3: this is no position"),
        ("coordinate real symmetric|2 2 2|2 1 1|1 2 1", "line 4: its mirror image"),
        ("coordinate real skew-symmetric|2 2 1|1 1 1", "line 3: .* diagonal"),
        (f"array integer skew-symmetric|2 2|{-(2**63)}", "line 3: this value's negative"),
        (f"coordinate integer general|1 1 2|1 1 {2**62}|1 1 {2**62}", "line 3: .* add up"),
    ],
)
def test_faults_are_named(load, content, phrase):
    with pytest.raises(ValueError, match=phrase):
        load(content)


@pytest.mark.parametrize(
    ("content", "dtype", "phrase"),
    [
        ("array real general|1 1|4503599627370497.5", "int64", "is not an integer"),
        ("array real general|1 1|1e-400", "int8", "is not an integer"),
        ("array complex general|1 1|1.00000000000000001 0", "int8", "is not an integer"),
        ("array complex general|1 1|1 1", "int8", "is not real"),
        ("coordinate real general|1 1 2|1 1 6e4|1 1 6e4", "float16", "does not fit in float16"),
        ("coordinate real general|1 1 2|1 1 1e308|1 1 1e308", None, "more than float64"),
        ("coordinate integer general|1 1 2|1 1 -100|1 1 -29", "int8", "more than int8"),
    ],
)
def test_every_value_and_total_must_fit_the_type(load, content, dtype, phrase):
    with pytest.raises(ValueError, match=f"line 3.*{phrase}"):
        load(content, dtype=dtype)


@pytest.mark.filterwarnings("ignore:.*added up")
@pytest.mark.parametrize(
    ("content", "dtype", "value"),
    [
        (f"array real general|1 1|{2**53 + 1}.0", "int64", 2**53 + 1),
        (f"array complex general|1 1|{2**53 + 1} 0.0", "uint64", 2**53 + 1),
        ("coordinate real general|1 1 2|1 1 2049|1 1 -2048", "float16", 1),
        ("coordinate real general|1 1 2|1 1 1|1 1 inf", None, np.inf),
        ("coordinate integer general|1 1 2|1 1 -100|1 1 -28", "int8", -128),
    ],
)
def test_no_value_is_rounded_on_its_way_to_the_type(load, content, dtype, value):
    assert load(content, dtype=dtype).tolist() == [[value]]


@pytest.mark.parametrize("side", [10**9, 2**32])
@pytest.mark.parametrize(
    "content", ["array real general|{0} {0}|1", "coordinate real general|{0} {0} 0"]
)
def test_a_dense_size_that_cannot_fit_is_refused(load, content, side):
    with pytest.raises(MemoryError, match=f"a.mtx: a dense {side:,}×{side:,} matrix needs"):
        load(content.format(side))


def test_long_files(load):
    entries = "".join(f"|{i + 1} 2 {i}.5" for i in range(3000))
    array = load("coordinate real general|3000 2 3000" + entries)
    assert array.tolist() == [[0, i + 0.5] for i in range(3000)]


WORDS = ["1", "2"] * 12 + f"0 -1 1.5 1e999 inf nan x 1j % {2**63} {-(2**63)}".split()


@st.composite
def doubtful_files(draw):
    layout, field, symmetry = (
        draw(st.sampled_from(words))
        for words in (market._LAYOUTS, market._FIELDS, market._SYMMETRIES)
    )
    width = 2 * (layout == "coordinate") + {"pattern": 0, "complex": 2}.get(field, 1)
    entry = st.lists(st.sampled_from(WORDS), min_size=width, max_size=width).map(" ".join)
    entries = draw(st.lists(entry, max_size=4))
    sizes = f"2 2 {len(entries)}" if layout == "coordinate" else "2 2"
    return "\n".join([f"%%MatrixMarket matrix {layout} {field} {symmetry}", sizes, *entries])


@pytest.mark.filterwarnings("error::RuntimeWarning")
@settings(max_examples=300)
@given(doubtful_files(), st.sampled_from([None, "bool", "uint8", "int8", "float16", "complex64"]))
def test_any_file_is_a_matrix_or_a_plain_refusal(content, name):
    dtype = np.dtype(name) if name else None
    try:
        array, _ = market.read(source.Source(content.encode(), 0), dtype, None)
    except ValueError as error:
        assert str(error).startswith(("line ", "its "))  # noqa: PT017
    else:
        assert (array.shape, array.dtype) == ((2, 2), dtype or array.dtype)
