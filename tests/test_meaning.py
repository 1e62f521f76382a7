"""An operand keeps its meaning, or is refused with the remedy."""

import array
from fractions import Fraction

import numpy as np
import pytest

import matmill

pytestmark = pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")

EYE = np.eye(2, dtype=int)
CALLS = {
    "first": lambda x: matmill.matmul(x, EYE),
    "second": lambda x: matmill.matmul(EYE, x),
    "in-a-list": lambda x: matmill.matmul([[x], [x]], EYE),
    "each": lambda x: matmill.matmul_each([EYE, x], EYE)[1],
    "power": lambda x: matmill.matrix_power(x, 3),
    "first-power": lambda x: matmill.matrix_power(x, 1),
    "chain": lambda x: matmill.multi_dot([EYE, x, EYE]),
    "plan": lambda x: matmill.plan(x, EYE),
    "verify": lambda x: matmill.verify(x, EYE, EYE),
}


class Field(np.ndarray):
    """As galois and astropy do it."""

    def __array_ufunc__(self, *arguments, **keywords):
        return NotImplemented


class Wrapping(np.ndarray):
    """As older libraries of units do it."""

    def __array_wrap__(self, *arguments):
        return self


class Operator:
    """As SymPy's matrices do it."""

    shape, dtype = EYE.shape, EYE.dtype

    def __array__(self, dtype=None, copy=None):
        return EYE

    def __matmul__(self, other):
        return NotImplemented


class Labelled:
    """As pint does it, round an array that is reached through DLPack."""

    def __getattr__(self, name):
        if name.startswith("__array_"):
            raise AttributeError(name)
        return getattr(EYE, name)

    def __array_ufunc__(self, *arguments, **keywords):
        return NotImplemented


class Noted(np.ndarray):
    def __array_finalize__(self, source):
        self.note = getattr(source, "note", None)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    "operand",
    [EYE.view(Field), EYE.view(Wrapping), Operator(), Labelled()],
    ids=["ufunc", "wrap", "operator", "forwarding"],
)
def test_a_product_of_its_own_is_refused(call, operand):
    with pytest.raises(TypeError, match=rf"a {type(operand).__name__} has a product of its own.*@"):
        CALLS[call](operand)


def test_so_is_such_an_out():
    out = np.zeros((2, 2), int)
    with pytest.raises(TypeError, match="product of its own"):
        matmill.matmul(EYE, EYE, out.view(Field))
    assert not out.any()


@pytest.mark.parametrize("columns", [["x", "y"], ["nnz", "mask"]])
def test_labels_are_never_dropped(columns):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame([[1, 2], [3, 4]], columns=columns)
    series = pandas.Series([100, 1], columns[::-1])
    for a, b in ((frame, series), (frame.to_numpy(), series), (frame, [1, 100])):
        with pytest.raises(TypeError, match="drop its labels"):
            matmill.matmul(a, b)
    assert matmill.matmul(np.asarray(frame), np.asarray(series[columns])).tolist() == [201, 403]


def test_a_mask_inside_a_list_is_refused():
    with pytest.raises(TypeError, match="mask"):
        matmill.matmul([np.ma.masked_equal([1, 2], 1)], EYE)


@pytest.mark.parametrize("call", ["first", "second", "each", "power", "first-power", "chain"])
def test_a_subclass_comes_back_as_in_numpy(call):
    assert type(CALLS[call](np.matrix(EYE))) is np.matrix
    noted = EYE.view(Noted)
    noted.note = "metres"
    assert CALLS[call](noted).note == "metres"


def test_mixed_subclasses_follow_numpys_priority(tmp_path):
    mapped = np.memmap(tmp_path / "map", int, "w+", shape=(2, 2))
    kinds = [EYE, EYE[0], np.matrix(EYE), EYE.view(Noted), EYE[0].view(Noted), mapped, [1, 2]]
    for a in kinds:
        for b in kinds:
            ours, theirs = matmill.matmul(a, b), np.matmul(a, b)
            assert (type(ours), ours.shape) == (type(theirs), theirs.shape), (a, b)


def test_plain_containers_are_still_taken():
    assert matmill.matmul(array.array("i", [1, 2]), range(3, 5)) == 11
    assert matmill.matmul([np.int8(2), Fraction(1, 2)], (np.float32(1), 4)) == 4


def test_uint64_with_a_signed_type_is_exact_or_an_error():
    large, one = np.uint64([[2**63 + 1]]), np.int64([[1]])
    for call in (matmill.matmul, lambda *x, **options: matmill.multi_dot([*x, one], **options)):
        with pytest.raises(OverflowError, match="9223372036854775809, which does not fit int64"):
            call(large, one, overflow="raise")
        assert call(large - 2, -one, overflow="raise").tolist() == [[1 - 2**63]]
    assert matmill.matmul(large, one, overflow="raise", dtype="uint64").item() == 2**63 + 1
    assert matmill.matmul(large, one, np.uint64([[0]]), overflow="raise").item() == 2**63 + 1
    assert matmill.matmul(large, one).dtype == np.float64  # NumPy's meaning, as the default is.


def test_a_list_that_numpy_would_round_is_refused_where_the_true_answer_is_asked_for():
    rounded = [[2**63 + 1, 1], [0, 1]]
    for call in (matmill.matmul, lambda *x, **options: matmill.multi_dot(x, **options)):
        with pytest.raises(TypeError, match="round this list of integers"):
            call(rounded, EYE, overflow="raise")
