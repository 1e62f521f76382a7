"""`matrix_power` and `multi_dot`."""

import itertools

import numpy as np
import pytest
from numpy.linalg import LinAlgError
from support import BFLOAT16, CPU, CUDA, TORCH_CPU, TORCH_CUDA, on, random_values, to_numpy

import matmill
from matmill import chains

libraries = on(CPU, TORCH_CPU, CUDA, TORCH_CUDA)
FIBONACCI = np.array([[1, 1], [1, 0]])


def true_power(a, n):
    return np.array([np.linalg.matrix_power(x, n) for x in a.astype(object)])


@pytest.fixture
def steps(monkeypatch):
    """The shapes of the two operands of every product taken."""
    taken = []

    def recording(a, b, *rest, **options):
        taken.append((a.shape, b.shape))
        return matmill.matmul(a, b, *rest, **options)

    monkeypatch.setattr(chains, "matmul", recording)
    return taken


@libraries
@pytest.mark.parametrize("n", [0, 1, 2, 3, 6, 13])
def test_powers_of_a_batch_are_new_arrays_of_the_same_library(target, n):
    values = random_values((3, 4, 4), "int32")
    a = target.put(values)
    wrapped = matmill.matrix_power(a.array, n)
    assert (type(wrapped), wrapped.device) == (type(a.array), a.array.device)
    np.testing.assert_array_equal(to_numpy(wrapped), np.linalg.matrix_power(values, n), strict=True)
    wrapped[0] = 7
    assert (to_numpy(wrapped)[1:] != 7).all()
    a.assert_untouched()
    residues = to_numpy(matmill.matrix_power(a.array, n, modulus=2**61 - 1, dtype="int64"))
    assert (residues == true_power(values, n) % (2**61 - 1)).all()


@pytest.mark.parametrize("n", [0, 1, 2, 5])
def test_out_alpha_and_beta_apply_to_the_last_step(n):
    a = random_values((2, 3, 3), "int64", bits=6)
    expected = 3 * true_power(a, n) - 2 * a
    assert matmill.matrix_power(a, n, out=a, alpha=3, beta=-2) is a
    assert (a == expected).all()


def test_out_may_be_all_that_holds_a_residue():
    a, out = random_values((2, 3, 3), "int8"), np.empty((2, 3, 3), "int32")
    assert (matmill.matrix_power(a, 9, out=out, modulus=10007) == true_power(a, 9) % 10007).all()


@libraries
@pytest.mark.parametrize("dtype", ["bool", "uint64", BFLOAT16, "complex64"], ids=str)
def test_the_powers_0_and_1_keep_any_type(target, dtype):
    if target is CUDA and dtype == BFLOAT16:
        pytest.skip("CuPy's bfloat16 depends on its version")
    values = random_values((3, 3), dtype)
    for n, expected in enumerate((np.eye(3, dtype=dtype), values)):
        result = to_numpy(matmill.matrix_power(target.put(values).array, n))
        assert (result.dtype, result.tobytes()) == (expected.dtype, expected.tobytes())


def test_the_powers_0_and_1_spread_no_infinity():
    a = [[np.inf, 1.0], [2.0, np.nan]]
    np.testing.assert_array_equal(matmill.matrix_power(a, 0), np.eye(2))
    np.testing.assert_array_equal(matmill.matrix_power(a, 1), a)


@pytest.mark.parametrize("shape", [(0, 0), (0, 2, 2)])
@pytest.mark.parametrize("n", [0, 1, 3])
def test_empty_powers(shape, n):
    assert matmill.matrix_power(np.ones(shape), n).shape == shape


def test_bool_powers_give_reachability():
    path = np.eye(300, dtype=bool) | np.eye(300, k=1, dtype=bool)
    within_256 = np.triu(np.tri(300, k=256, dtype=bool))
    np.testing.assert_array_equal(matmill.matrix_power(path, 256), within_256, strict=True)


def test_a_power_takes_one_product_for_each_bit_and_each_set_bit(steps):
    matmill.matrix_power(FIBONACCI, 0b1001011)
    assert len(steps) == 6 + 3


def test_overflow_judges_each_power_up_to_the_last():
    assert matmill.matrix_power(FIBONACCI, 91, overflow="raise")[0, 0] == 7540113804746346429
    with pytest.raises(OverflowError, match=r"^element \[0, 0\] is 12200160415121876738,"):
        matmill.matrix_power(FIBONACCI, 92, overflow="raise")
    with pytest.raises(OverflowError, match=r"^in the power 128, on the way .*\[0, 0\]"):
        matmill.matrix_power(FIBONACCI, 256, overflow="raise")
    with pytest.raises(OverflowError, match=r"^element \[1, 0\] is 300, .* int8"):
        matmill.matrix_power([[1, 2], [300, 4]], 1, dtype="int8", overflow="raise")


@pytest.mark.parametrize(
    ("shape", "n", "error", "phrase"),
    [
        ((3,), 2, LinAlgError, "must be at least two-dimensional"),
        ((2, 3), 0, LinAlgError, r"must be square, and its shape is \(2, 3\)"),
        ((2, 2), 2.0, TypeError, "exponent must be an integer"),
        ((2, 2), -1, ValueError, "at least 0"),
    ],
)
def test_what_has_no_power_is_refused(shape, n, error, phrase):
    with pytest.raises(error, match=phrase):
        matmill.matrix_power(np.ones(shape), n)


@pytest.mark.parametrize("n", [0, 1, 3])
@pytest.mark.parametrize("option", ["strategy", "precision", "overflow", "colour"])
def test_every_power_checks_its_options(n, option):
    with pytest.raises((ValueError, TypeError), match=option):
        matmill.matrix_power(FIBONACCI, n, **{option: "red"})


@libraries
@pytest.mark.parametrize("first", [(4,), (3, 4)])
@pytest.mark.parametrize("last", [(5,), (5, 2)])
def test_a_chain_may_have_a_vector_at_either_end(target, first, last):
    shapes = first, (4, 9), (9, 1), (1, 5), last
    values = [random_values(shape, "int64", seed) for seed, shape in enumerate(shapes)]
    result = matmill.multi_dot(target.put(x).array for x in values)
    np.testing.assert_array_equal(to_numpy(result), np.linalg.multi_dot(values), strict=True)


def test_a_chain_goes_in_the_cheapest_order(steps):
    sides = [30, 35, 15, 5, 10, 20, 25]
    matmill.multi_dot(map(np.ones, itertools.pairwise(sides)))
    assert sum(m * k * n for (m, k), (_, n) in steps) == 15125
    steps.clear()
    matmill.multi_dot([np.ones((9, 9)), np.ones((9, 9)), np.ones(9)])
    assert steps == [((9, 9), (9,))] * 2


def test_every_step_has_the_type_of_the_whole():
    small, truth = np.full((2, 2), 100, "int8"), np.ones((2, 2), bool)
    assert matmill.multi_dot([small, small, [[1, 0], [0, 1]]])[0, 0] == 20000
    assert matmill.multi_dot([truth, truth, small], dtype="int16")[0, 0] == 400
    residues = matmill.multi_dot([-small, small, np.full((2, 2), 2**63, "uint64")], modulus=1009)
    assert (residues.dtype, residues[0, 0]) == (np.int64, -40000 * 2**63 % 1009)


def test_a_chain_scales_once_and_may_overwrite_a_factor():
    a, b, c = (random_values((3, 3), "int64", seed) for seed in range(3))
    expected = 5 * (a @ b @ c) + 2 * a
    assert matmill.multi_dot([a, b, c], out=a, alpha=5, beta=2) is a
    assert (a == expected).all()


def test_an_overflow_on_the_way_names_its_factors():
    with pytest.raises(OverflowError, match="in the product of arrays 0 to 1, "):
        matmill.multi_dot([[[2**40]], [[2**40]], [[0]]], overflow="raise")


@pytest.mark.parametrize(
    ("shapes", "error", "phrase"),
    [
        ([(2, 2)], ValueError, "at least two arrays"),
        ([(2, 2), (2,), (2, 2)], LinAlgError, "1-dimensional array given.* array 1"),
        ([(2, 2, 2), (3, 2, 2)], ValueError, "could not be broadcast"),
        ([(2, 2), (2, 3), (4, 5)], ValueError, r"not aligned, of arrays 1 and 2.*\(3, 5\) would"),
    ],
)
def test_what_is_no_chain_is_refused(shapes, error, phrase):
    with pytest.raises(error, match=phrase):
        matmill.multi_dot(map(np.ones, shapes))


def test_gradients_flow_through_chains(torch):
    a = torch.tensor(random_values((2, 2), "float64"), requires_grad=True)

    def chain(x):
        return matmill.multi_dot([matmill.matrix_power(x, 1), matmill.matrix_power(x, 3), x[0]])

    assert torch.autograd.gradcheck(chain, a)


def test_the_type_that_an_overflow_names_can_be_asked_for():
    step, options = [[1, 1], [1, 0]], {"overflow": "raise", "dtype": "uint64"}
    assert matmill.matrix_power(step, 92, **options)[0, 0] == 12200160415121876738
    assert matmill.matmul([-(2**62), -1], [-3, 5], **options) == 3 * 2**62 - 5
    with pytest.raises(OverflowError, match="is -1, "):
        matmill.matmul([-1], [1], **options)


@pytest.mark.filterwarnings("ignore:The PyTorch API of MaskedTensors")
@pytest.mark.parametrize("n", [0, 1])
def test_the_powers_0_and_1_refuse_what_means_more_than_its_numbers(torch, n):
    lengths = pytest.importorskip("pint").Quantity(np.eye(2), "m")
    for a in (lengths, torch.masked.masked_tensor(torch.eye(2), torch.eye(2) > 0)):
        with pytest.raises(TypeError, match=r"units|mask"):
            matmill.matrix_power(a, n)


def test_the_powers_0_and_1_are_compiled_whole(torch):
    def total(a):
        return sum(matmill.matrix_power(a, n, precision="high") for n in (0, 1))

    a = torch.ones(2, 2)
    assert torch.compile(total, backend="aot_eager", fullgraph=True)(a).equal(a + torch.eye(2))


def test_a_wider_out_widens_every_checked_step():
    a, out = FIBONACCI.astype(np.int8), np.empty((2, 2), np.int64)
    assert matmill.matrix_power(a, 40, out=out, overflow="raise")[0, 1] == 102334155
    assert matmill.multi_dot([a] * 30, out=out, overflow="raise")[0, 1] == 832040


def test_the_type_of_a_chain_does_not_depend_on_its_order():
    for order in itertools.permutations(["int8", "uint8", "float16"]):
        assert matmill.multi_dot([np.ones((2, 2), x) for x in order]).dtype == np.result_type(
            *order
        )


def test_the_first_power_keeps_every_bit():
    a = np.array([[complex(np.inf, 0), -0.0], [2, 3]])
    assert matmill.matrix_power(a, 1).tobytes() == a.tobytes()


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_the_power_0_has_a_gradient_of_zero(torch, dtype):
    a = torch.full((3, 2, 2), torch.inf, dtype=getattr(torch, dtype), requires_grad=True)
    total = matmill.matrix_power(a, 0).sum().real
    total.backward()
    assert (total.item(), a.grad.any().item()) == (6, False)


@libraries
@pytest.mark.parametrize("has_out", [False, True])
def test_the_first_power_keeps_every_bit_whatever_the_options(target, has_out):
    values = np.array([[complex(np.inf, 0), complex(-0.0, -0.0)], [1, 2j]])
    a = target.put(values).array
    result = matmill.matrix_power(a, 1, out=a if has_out else None, overflow="raise")
    assert to_numpy(result).tobytes() == values.tobytes()
    assert (result is a) == has_out
    with pytest.raises(ValueError, match="precision"):
        matmill.matrix_power(a, 1, precision="low")


def test_a_chain_takes_out_as_a_tuple_of_one():
    out = np.empty((2, 2), np.int64)
    assert matmill.matrix_power(FIBONACCI.astype(np.int8), 20, out=(out,), modulus=10**6) is out
    assert out[0, 1] == 6765
