"""`einsum` and `tensordot` against NumPy's, and batches in `multi_dot`."""

import functools

import numpy as np
import opt_einsum
import pytest
from compositions import DEPTH
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    BFLOAT16,
    CPU,
    CUDA,
    EMULATOR,
    TORCH_CPU,
    TORCH_CUDA,
    on,
    random_values,
    to_numpy,
)

import matmill
from matmill.contractions import evaluation, pairs

TYPES = ["bool", "int8", "uint8", "int32", "int64", "float32", "float64", "complex64"]


@st.composite
def contractions(draw, types=TYPES):
    """Subscripts and operands: with diagonals, ellipses, summed-out, broadcast and empty axes."""
    sizes = {x: draw(st.sampled_from([0, 1, 2, 2, 3, 3, 3, 4, 5, 5])) for x in "abcdeXY"}
    spread = draw(st.lists(st.integers(1, 3), max_size=2))
    dtype = draw(st.sampled_from(types))
    terms, operands = [], []
    for seed in range(draw(st.integers(1, 4))):
        labels = draw(st.lists(st.sampled_from(list(sizes)), max_size=4))
        single = draw(st.sampled_from([None] * 12 + list(sizes)))
        axes = [[1 if x == single else sizes[x]] for x in labels]
        if draw(st.integers(0, 3)) == 0:
            at = draw(st.integers(0, len(labels)))
            labels.insert(at, "...")
            axes.insert(at, spread[draw(st.integers(0, 2)) :])
        shape = [n for sides in axes for n in sides]
        order = draw(st.permutations(range(len(shape))))
        kind = draw(st.sampled_from([dtype] * 20 + types))
        stored = random_values([shape[i] for i in order], kind, seed, bits=4)
        terms.append("".join(labels))
        operands.append(stored.transpose(np.argsort(order).astype(int)))
    text = ",".join(terms)
    if draw(st.booleans()):
        kept = draw(st.permutations(sorted(set(text) & set(sizes))))
        kept = kept[: draw(st.integers(0, 4))] + ["..."] * ("..." in text)
        text += "->" + "".join(draw(st.permutations(kept)))
    return text, operands


def assert_like_numpy(result, text, operands):
    expected = np.einsum(text, *operands)
    result = to_numpy(result)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(result, expected)
    else:
        scale = np.einsum(text, *(abs(x.astype(complex)) for x in operands))
        assert (abs(result - expected) <= 32 * np.finfo(expected.dtype).eps * scale).all()


@on(CPU, TORCH_CPU)
@settings(max_examples=400 * DEPTH)
@given(case=contractions(), optimize=st.sampled_from([True, False, "greedy", "optimal"]))
def test_generated_subscripts(target, case, optimize):
    text, operands = case
    arrays = [target.put(x).array for x in operands]
    assert_like_numpy(matmill.einsum(text, *arrays, optimize=optimize), text, operands)


@on(CUDA, TORCH_CUDA)
@settings(max_examples=60 * DEPTH)
@given(case=contractions(["int32", "float32"]))
def test_generated_subscripts_on_a_gpu(target, case):
    text, operands = case
    assert_like_numpy(
        matmill.einsum(text, *(target.put(x).array for x in operands)), text, operands
    )


@settings(max_examples=150 * DEPTH)
@given(case=contractions(["int8", "uint8", "int64"]), modulus=st.sampled_from([2, 101]))
def test_exact_options_hold_for_the_whole(case, modulus):
    text, operands = case
    true = np.asarray(np.einsum(text, *(x.astype(np.int64) for x in operands)))
    np.testing.assert_array_equal(matmill.einsum(text, *operands, modulus=modulus), true % modulus)
    fits = np.iinfo(np.result_type(*operands))
    if ((fits.min <= true) & (true <= fits.max)).all():
        np.testing.assert_array_equal(matmill.einsum(text, *operands, overflow="raise"), true)
    else:
        with pytest.raises(OverflowError) as caught:
            matmill.einsum(text, *operands, overflow="raise")
        assert true[caught.value.position] == caught.value.value


@settings(max_examples=150 * DEPTH)
@given(case=contractions(["int32"]), order=st.sampled_from("CF"))
def test_out_alpha_and_beta(case, order):
    text, operands = case
    product = np.einsum(text, *operands)
    out = np.array(random_values(product.shape, "int64", bits=20), order=order)
    expected = 3 * product - 2 * out
    assert matmill.einsum(text, *operands, out=out, alpha=3, beta=-2) is out
    np.testing.assert_array_equal(out, expected)


def test_a_wider_out_widens_the_arithmetic_as_in_numpy():
    x, out = np.full(3, 100, np.int8), np.zeros((), np.int64)
    assert matmill.einsum("i,i", x, x, out=out) == np.einsum("i,i", x, x, out=out.copy()) == 30000


@pytest.mark.parametrize("dtype", ["float16", BFLOAT16])
def test_a_long_sum_of_halves_is_kept_in_float32(dtype):
    assert (matmill.einsum("ij->j", np.ones((4096, 2), dtype)) == 4096).all()


def test_numpys_other_forms():
    a, b, c = (random_values(x, "int64", bits=8) for x in ((2, 3), (3, 4), (4, 5)))
    np.testing.assert_array_equal(matmill.einsum(a, [0, 1], b, [1, 27], [27, ..., 0]), (a @ b).T)
    np.testing.assert_array_equal(matmill.einsum(a, [30, 1], b, [1, 2]), (a @ b).T)
    for optimize in (
        np.einsum_path("ij,jk,kl", a, b, c)[0],
        ["einsum_path", (0, 1, 2)],
        ("greedy", 99),
    ):
        np.testing.assert_array_equal(
            matmill.einsum("ij, jk, kl", a, b, c, optimize=optimize), a @ b @ c
        )
    assert type(matmill.einsum("i,i", [1, 2], [3, 4])) is np.int64


@pytest.mark.parametrize(
    ("text", "shapes", "options", "kind", "words"),
    [
        ("ij,jk", [(2, 3), (4, 5)], {}, ValueError, r"shape \(3, 5\) would fit"),
        ("ii", [(2, 3)], {}, ValueError, "collapsing index"),
        ("ij,jk", [(2, 3)], {}, ValueError, "operands provided"),
        ("ijk", [(2, 3)], {}, ValueError, "too many subscripts"),
        ("ij->iz", [(2, 3)], {}, ValueError, "never appeared"),
        ("...j->j", [(2, 3)], {}, ValueError, "ellipsis"),
        ("i$", [(2, 3)], {}, ValueError, "invalid subscript"),
        ("ij", [(2, 3)], {"dtype": "float32"}, TypeError, "'safe'"),
        ("ij->i", [(2, 3)], {"out": np.zeros(3)}, ValueError, r"result has shape \(2,\)"),
        ("i,i,i", [(2,)] * 3, {"optimize": "best"}, ValueError, "unknown optimize"),
        ("i,i,i", [(2,)] * 3, {"optimize": [(0, 1)]}, ValueError, "leaves 2 operands"),
    ],
)
def test_bad_input(text, shapes, options, kind, words):
    with pytest.raises(kind, match=words):
        matmill.einsum(text, *map(np.ones, shapes), **options)


def test_an_operand_that_means_more_than_its_numbers_is_refused():
    xarray = pytest.importorskip("xarray")
    for operand in (xarray.DataArray(np.eye(2)), np.ma.array(np.eye(2))):
        with pytest.raises(TypeError, match=r"labels|mask"):
            matmill.einsum("ii", operand)


@pytest.mark.parametrize("axes", [0, 1, 2, ([0, 2], [2, 1]), (-1, 0), ([], [])])
def test_tensordot(axes):
    a, b = random_values((3, 3, 3), "int32"), random_values((3, 3, 3), "int32", 1)
    np.testing.assert_array_equal(matmill.tensordot(a, b, axes), np.tensordot(a, b, axes))


def test_tensordots_errors():
    a = np.ones((2, 3))
    for axes, words in (
        (1, "shape-mismatch"),
        (([0, 0], [0, 0]), "duplicate"),
        (3, "out of range"),
    ):
        with pytest.raises(ValueError, match=words):
            matmill.tensordot(a, a, axes)


@on(CPU, TORCH_CPU)
def test_it_is_a_backend_of_opt_einsum(target):
    text = "bij,jk,kl,lm->mbi"
    operands = [random_values(x, "int32") for x in ((2, 3, 4), (4, 5), (5, 6), (6, 7))]
    result = opt_einsum.contract(text, *(target.put(x).array for x in operands), backend="matmill")
    assert_like_numpy(result, text, operands)


@pytest.mark.parametrize("text", ["ibk,kjb->jbi", "ikb,bkj->bij", "aibk,kj->baij"])
def test_batch_axes_cost_no_copy(text, monkeypatch):
    sizes, seen = {"a": 2, "b": 3, "i": 100, "j": 5, "k": 4}, []
    operands = [
        random_values([sizes[x] for x in y], "int32") for y in text[: text.index("-")].split(",")
    ]
    multiply = evaluation.frameworks.multiply_with
    monkeypatch.setattr(
        evaluation.frameworks, "multiply_with", lambda *x: seen.extend(x[:2]) or multiply(*x)
    )
    assert_like_numpy(matmill.einsum(text, *operands), text, operands)
    assert list(map(np.shares_memory, seen, operands)) == [True, True]


@on(EMULATOR, CUDA)
@pytest.mark.parametrize(("dtype", "outlier"), [("int8", 1), ("complex64", 1), ("complex64", 1e30)])
def test_a_permutation_goes_into_the_packing(target, dtype, outlier, monkeypatch):
    results, nested = [], evaluation.multiply_nested
    monkeypatch.setattr(
        evaluation, "multiply_nested", lambda *x: results.append(nested(*x)) or results[-1]
    )
    side = 23 if target.device == "emulator" else 111
    a, b = random_values((side, 15, 17, 19), dtype), random_values((19, side, 15, 18), dtype, 1)
    a[0, 0, 0, 0] = outlier
    result = matmill.tensordot(
        target.put(a).array, target.put(b).array, ([1, 3], [2, 0]), device=target.device
    )
    assert results[0] is not NotImplemented
    expected = np.tensordot(a.astype(np.result_type(dtype, "i8")), b, ([1, 3], [2, 0])).astype(
        dtype
    )
    np.testing.assert_allclose(to_numpy(result), expected, atol=2e-4 * (dtype != "int8"), rtol=1e-6)


@pytest.mark.parametrize("text", ["bij,bjk,k->bi", "iij,jl->", "ab,cd->dacb", "xij,kxji->k"])
def test_gradients(torch, text):
    shapes = [[3] * len(x) for x in text.partition("->")[0].split(",")]
    operands = [torch.randn(x, dtype=torch.complex128, requires_grad=True) for x in shapes]
    assert torch.autograd.gradcheck(
        functools.partial(matmill.einsum, text), operands, check_forward_ad=True, fast_mode=True
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_it_is_compiled_whole(torch, dynamic):
    def step(einsum, tensordot, a, b):
        return tensordot(einsum("bij,kj->bki", a, b), b, ([1], [0])).sum()

    a, b = torch.randn(2, 3, 4, requires_grad=True), torch.randn(5, 4)
    compiled = torch.compile(
        lambda x, y: step(matmill.einsum, matmill.tensordot, x, y),
        backend="aot_eager",
        fullgraph=True,
        dynamic=dynamic,
    )
    theirs = step(torch.einsum, torch.tensordot, a, b)
    torch.testing.assert_close(*(torch.autograd.grad(x, a) for x in (compiled(a, b), theirs)))


def test_jax_and_dask():
    jax, da = pytest.importorskip("jax"), pytest.importorskip("dask.array")
    text, operands = (
        "iij,kjl,m->lk",
        [random_values(x, "float32") for x in ((3, 3, 4), (2, 4, 5), (6,))],
    )
    lazy = matmill.einsum(text, *(da.from_array(x, 2) for x in operands))
    assert_like_numpy(lazy.compute(), text, operands)
    arrays = [jax.device_put(x, jax.devices("cpu")[0]) for x in operands]
    ours, theirs = (
        jax.jit(jax.grad(lambda *x, f=f: (f(text, *x) ** 2).sum(), (0, 1, 2)))(*arrays)
        for f in (matmill.einsum, jax.numpy.einsum)
    )
    for x, y in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        ("bij,jk,abkl->abil", [(3, 2, 4), (4, 5), (6, 3, 5, 2)]),
        ("i,bij,bjk,k->b", [(3,), (3, 3, 3), (3, 3, 3), (3,)]),
        ("bij,bjk,k->bi", [(3, 3, 3), (3, 3, 3), (3,)]),
    ],
)
def test_multi_dot_takes_batches(text, shapes):
    operands = [random_values(x, "int32", seed) for seed, x in enumerate(shapes)]
    assert_like_numpy(result := matmill.multi_dot(operands), text, operands)
    out = np.zeros_like(result)
    assert matmill.multi_dot(operands, out=out) is out
    np.testing.assert_array_equal(out, result)


@on(*(x.using("mma") for x in (EMULATOR, CUDA)))
def test_a_batch_that_is_innermost_is_packed(target):
    text, operands = (
        "aikb,kjb->abij",
        [random_values(x, "int16") for x in ((2, 20, 70, 19), (70, 9, 19))],
    )
    result = matmill.einsum(text, *(target.put(x).array for x in operands), **target.options)
    assert_like_numpy(result, text, operands)


def test_a_compiled_one_takes_any_size(torch):
    def step(library, x):
        y = library.einsum("bij,jk,k->bki", x, w, w[0])
        return library.tensordot(y, x, ([0, 2], [0, 1])) + library.einsum("bij->j", x)

    w = torch.randn(3, 2)
    compiled = torch.compile(
        lambda x: step(matmill, x), backend="aot_eager", dynamic=True, fullgraph=True
    )
    for size in range(4, 20):  # More than Dynamo would compile again.
        x = torch.randn(size, size + 20, 3)
        torch.testing.assert_close(compiled(x), step(torch, x), atol=1e-2, rtol=1e-4)


@pytest.mark.parametrize("text", ["i,j->", "i,i,j,j->"])
def test_objects_that_are_summed_to_scalars(text):
    for x in (np.array([1, 2**70], object), np.array([3], object)):
        operands = [x] * (text.count(",") + 1)
        assert matmill.einsum(text, *operands) == np.einsum(text, *operands)


def test_each_operand_is_cast_by_itself():
    assert matmill.einsum("i,i", np.ones(2, "i2"), np.ones(2, "u2"), dtype="f4") == 2
    assert matmill.einsum("i,i", np.ones(2, "u8"), np.ones(2, "i8"), overflow="raise") == 2
    with pytest.raises(TypeError, match="ArrayType"):
        matmill.einsum("i,i", [1.0], [1.0], out=np.float64(0))


@pytest.mark.parametrize("text", ["ii", "ij->i", "ij->ji"])
@pytest.mark.parametrize("source", ["float32", "complex64", "complex128"])
@on(CPU, TORCH_CPU)
def test_a_complex_infinity_is_summed_and_copied_as_it_is(target, text, source):
    x = np.array([[np.inf, 0], [1, 2]], source)
    expected, a = np.einsum(text, x.astype(complex)), target.put(x).array
    out = target.put(np.zeros_like(expected)).array
    for options in ({"dtype": "complex128"}, {"out": out}, {"out": out, "device": "cpu"}):
        result = to_numpy(matmill.einsum(text, a, **options))
        assert (result.dtype, result.tolist()) == (expected.dtype, expected.tolist())


@pytest.fixture(params=["numpy", "torch", "jax", "dask", pytest.param("cupy", marks=CUDA.marks)])
def adopt(request):
    """Makes a NumPy array one of each library's."""
    if request.param == "dask":
        return functools.partial(pytest.importorskip("dask.array").from_array, chunks=2)
    name = "jax.numpy" if request.param == "jax" else request.param
    return pytest.importorskip(name).asarray


@pytest.mark.parametrize("is_invariant", [False, True])
@pytest.mark.parametrize("source", ["float32", "complex64"])
def test_no_library_multiplies_a_lone_complex_infinity(adopt, source, is_invariant):
    x = np.arange(45).reshape(3, 3, 5).astype(source)
    x[0, 0, 0] = np.inf
    for text in ("iij", "ijk->j", "ijk->ki", "ijk->", "ijk->kji"):
        result = matmill.einsum(text, adopt(x), dtype="complex64", batch_invariant=is_invariant)
        np.testing.assert_array_equal(to_numpy(result), np.einsum(text, x.astype("F")), strict=True)


def test_a_copy_to_another_type_keeps_a_negative_zero(adopt):
    x = np.array([[-0.0, np.inf], [1, 2]], "float16")
    for dtype in ("float32", "complex64"):
        for result in (
            matmill.einsum("ij", adopt(x), dtype=dtype),
            matmill.matrix_power(adopt(x), 1, dtype=dtype),
        ):
            assert to_numpy(result).tobytes() == x.astype(dtype).tobytes()


@pytest.mark.filterwarnings("ignore:Explicitly requested dtype")
def test_a_copy_that_jax_would_narrow_is_refused():
    jax = pytest.importorskip("jax")
    with jax.enable_x64(False), pytest.raises(TypeError, match="narrow"):
        matmill.einsum("i", jax.numpy.ones(2), dtype="complex128")


@pytest.mark.parametrize("library", ["jax.numpy", "dask.array"])
def test_a_stream_that_would_be_ignored_is_refused(library):
    x = pytest.importorskip(library).ones((2, 2))
    with pytest.raises(TypeError, match="stream="):
        matmill.einsum("ij,jk", x, x, stream=0)
    with pytest.raises(TypeError, match="stream="):
        matmill.tensordot(np.ones((2, 2), x.dtype), x, stream=0)


@on(CPU, TORCH_CPU, CUDA, TORCH_CUDA)
def test_a_lone_complex_sum_is_invariant(target):
    x = random_values((40, 37, 11), "complex64")
    whole, *others = (
        to_numpy(matmill.einsum("bij->b", target.put(part).array, batch_invariant=True))
        for part in (x, x[:1], np.asfortranarray(x))
    )
    assert [y.tobytes() for y in others] == [whole[:1].tobytes(), whole.tobytes()]


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_a_long_lone_sum_is_accurate(dtype):
    x = np.full((50_000, 2), 0.1, dtype)
    for array in (x, pytest.importorskip("dask.array").from_array(x, -1)):
        error = abs(to_numpy(matmill.einsum("ij->j", array)) / (50_000 * x[0]) - 1)
        assert error.max() < 16 * np.finfo(dtype).eps


@settings(max_examples=100 * DEPTH)
@given(case=contractions(["int32", "float32", "complex64"]))
def test_generated_subscripts_on_dask(case):
    da, (text, operands) = pytest.importorskip("dask.array"), case
    lazy = matmill.einsum(text, *(da.from_array(x, 2) for x in operands))
    assert_like_numpy(lazy.compute(scheduler="synchronous"), text, operands)


@pytest.mark.parametrize("text", ["ijk,jkl->il", "ijk,jkl->lki", "ijk,jkl->", "iij,jkl->l"])
@pytest.mark.parametrize("empty", "ijkl")
def test_empty_operands_in_every_library(adopt, text, empty):
    shapes = [[3 * (x != empty) for x in y] for y in text.partition("->")[0].split(",")]
    operands = [np.ones(x, "float32") for x in shapes]
    assert_like_numpy(matmill.einsum(text, *map(adopt, operands)), text, operands)


@on(CPU, TORCH_CPU, CUDA, TORCH_CUDA)
@pytest.mark.parametrize("dtype", ["int32", "float64", "complex64"])
def test_a_sum_is_split_rather_than_a_large_operand_copied(target, dtype, monkeypatch):
    text, seen = "edc,cadb->ab", []
    operands = [random_values(x, dtype) for x in ((2, 12, 40), (40, 35, 12, 66))]
    arrays = [target.put(x).array for x in operands]
    multiply = evaluation.frameworks.multiply_with
    monkeypatch.setattr(
        evaluation.frameworks, "multiply_with", lambda *x: seen.append(x[1].shape) or multiply(*x)
    )
    assert_like_numpy(matmill.einsum(text, *arrays), text, operands)
    assert (12, 35, 40, 66) in seen
    out = target.put(np.zeros((66, 35), dtype)).array
    assert_like_numpy(matmill.einsum(text, *arrays, out=out.T), text, operands)
    assert_like_numpy(-matmill.einsum(text, *arrays, alpha=-1), text, operands)


@settings(max_examples=100 * DEPTH)
@given(
    first=st.permutations("abcde"),
    second=st.permutations("abcf"),
    output=st.sampled_from(["", "de", "fd", "aef", "edf"]),
    dtype=st.sampled_from(["bool", "int8", "float32"]),
)
def test_generated_splits(first, second, output, dtype):
    text = f"{''.join(first)},{''.join(second)},e->{output}"
    sizes = dict(zip("abcdef", (5, 3, 4, 6, 2, 2), strict=True))
    operands = [random_values([sizes[x] for x in y], dtype) for y in (first, second, "e")]
    with pytest.MonkeyPatch.context() as patch:
        for name in ("_FEWEST_SPARED", "_LEAST_SHRINKING", "_SHORTEST_LINE"):
            patch.setattr(pairs, name, 1)
        assert_like_numpy(matmill.einsum(text, *operands, optimize=False), text, operands)


def test_an_objects_own_overflow_error_is_left_as_it_is():
    x, y = np.array([10**400, 1], object), np.array([1.0, 1.0], object)
    for operands in ((x, y), (x, y, y)):
        with pytest.raises(OverflowError, match="too large to convert"):
            matmill.einsum(",".join("i" * len(operands)), *operands, optimize=False)


@on(CPU, TORCH_CPU)
def test_a_transpose_in_place_keeps_a_negative_zero(target):
    x = target.put(np.array([[1, -0.0], [2, 3]])).array
    assert matmill.einsum("ij->ji", x, out=x) is x
    assert repr(x.tolist()) == "[[1.0, 2.0], [-0.0, 3.0]]"


@pytest.mark.filterwarnings("ignore")
def test_tracers_keep_their_sizes_free(torch):
    w, x = torch.randn(4, 3), torch.randn(7, 6, 4)
    traced = torch.jit.trace(lambda y: matmill.einsum("bij,jk->bik", y, w), torch.ones(6, 3, 4))
    torch.testing.assert_close(traced(x), x @ w)

    class Chain(torch.nn.Module):
        def forward(self, y):
            return matmill.multi_dot([y, w, w.T])

    rows = ({0: torch.export.Dim("rows")},)
    exported = torch.export.export(Chain(), (torch.ones(12, 4),), dynamic_shapes=rows)
    torch.testing.assert_close(exported.module()(x[0]), x[0] @ w @ w.T)


@pytest.mark.filterwarnings("ignore")
def test_it_is_linearized(torch):
    w, x = torch.randn(4, 3), torch.randn(5, 4)
    for product in (matmill.matmul, functools.partial(matmill.einsum, "ij,jk")):
        _, linear = torch.func.linearize(lambda y, f=product: f(y, w), torch.ones(5, 4))
        torch.testing.assert_close(linear(x), x @ w)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_out_may_be_a_numpy_matrix():
    out = np.matrix([[0.0, 0]])
    assert matmill.einsum("ij,jk->ik", np.ones((1, 2)), np.ones((2, 2)), out=out) is out
    assert out.tolist() == [[2, 2]]
