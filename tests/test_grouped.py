"""`grouped_matmul`, and large members of `matmul_each`, which share its kernels."""

import numpy as np
import pytest
from support import (
    BFLOAT16,
    CPU,
    CUDA,
    EMULATOR,
    STAGED,
    TORCH_CPU,
    TORCH_CUDA,
    assert_product,
    laid_out,
    on,
    poisoned,
    product_dtype,
    random_operands,
    random_values,
    to_numpy,
)

import matmill
from matmill.options import DEFAULTS
from matmill.run import grouped
from matmill.run.each import by_address
from matmill.strategies import Fused, General, Mma, Wgmma

SIZES = [0, 131, 1, 0, 0, 17, 64, 200, 0]
ENDS = np.cumsum(SIZES)
KERNELS = [General(splits=2), Fused(), Mma(), Wgmma(), Wgmma(tile=(128, 64), cluster=(1, 2))]


def operands(dtype, k=72, n=88):
    return random_values((ENDS[-1], k), dtype), random_values((len(ENDS), k, n), dtype, 1)


def multiply(target, a, b, offsets, out=None, **options):
    """Within guard bands."""
    out = poisoned((len(a), b.shape[-1]), product_dtype(a, b)) if out is None else out
    *placed, result = map(target.put, (a, b, offsets, out))
    arrays = [x.array for x in placed]
    assert target.call(matmill.grouped_matmul, *arrays, result.array, **options) is result.array
    for x in placed:
        x.assert_untouched()
    return result.read()


def assert_groups(result, a, b, ends, out=None, **options):
    for group, rows in enumerate(map(slice, [0, *ends], ends)):
        assert_product(
            result[rows], a[rows], b[group], out if out is None else out[rows], **options
        )


@on(*(x.using(y) for x in (EMULATOR, CUDA) for y in KERNELS))
@pytest.mark.parametrize("dtype", ["int8", BFLOAT16])
def test_every_kernel(target, dtype):
    a, b = operands(dtype)
    assert_groups(multiply(target, a, b, ENDS.astype(np.int32)), a, b, ENDS)


@on(CPU, TORCH_CPU, CUDA, STAGED, CUDA.using("wgmma"))
@pytest.mark.parametrize(
    "dtype", ["bool", "int32", "int64", "float16", "float32", "float64", "complex64"]
)
def test_every_type(target, dtype):
    a, b = operands(dtype, 301, 45)
    assert_groups(multiply(target, a, b, ENDS), a, b, ENDS)


@on(CPU, CUDA, EMULATOR)
@pytest.mark.parametrize("layout", ["columns", "odd"])
def test_layouts_and_scaling(target, layout):
    a, b, old = (
        laid_out(x, layout)
        for x in (*operands("float16"), random_values((ENDS[-1], 88), "float16"))
    )
    result = multiply(target, a, b, laid_out(ENDS, "stepped"), old, alpha=2, beta=-1)
    assert_groups(result, a, b, ENDS, old, alpha=2, beta=-1)


@on(CPU, CUDA)
def test_exact_options(target):
    a, b = operands("int16")
    true = np.concatenate(
        [x.astype(np.int64) @ y for x, y in zip(np.split(a, ENDS), b, strict=False)]
    )
    np.testing.assert_array_equal(multiply(target, a, b, ENDS, modulus=1009), true % 1009)
    wide = multiply(target, a, b, ENDS, poisoned(true.shape, "int64"), overflow="raise")
    np.testing.assert_array_equal(wide, true)
    with pytest.raises(OverflowError) as caught:
        multiply(target, a, b, ENDS, overflow="raise")
    assert true[caught.value.position] == caught.value.value


@on(*(x.using(y) for x in (EMULATOR, CUDA) for y in KERNELS[:4]))
def test_bad_offsets_on_a_device_are_clamped(target, monkeypatch):
    monkeypatch.setattr(grouped, "check_offsets", lambda *x: None)  # The emulator's are the host's.
    a, b = operands("int8")
    for offsets in (
        [-5, 40, 20, 41, -(2**31), 300, 7, 0, 0],
        [9, 2**31 - 1, 50, 0, 0, 0, 0, 0, 999],
    ):
        result = multiply(target, a, b, np.array(offsets, np.int32))
        ends = np.maximum.accumulate(np.clip(offsets, 0, len(a)))
        assert_groups(result, a, b, ends)
        assert not result[ends[-1] :].any()


@pytest.mark.parametrize(
    ("shapes", "offsets", "kind", "words"),
    [
        (((5, 3), (2, 3, 4)), [3, 2], ValueError, r"offsets\[1\] is 2, and must be from 3 to 5"),
        (((5, 3), (2, 3, 4)), [-1, 5], ValueError, r"offsets\[0\] is -1"),
        (((5, 3), (2, 3, 4)), [2, 6], ValueError, r"offsets\[1\] is 6"),
        (((5, 3), (2, 3, 4)), [2, 3], ValueError, "cumulative sum"),
        (((5, 3), (2, 3, 4)), [0, 2, 5], ValueError, r"needs shape \(2,\)"),
        (((5, 3), (2, 3, 4)), [2.0, 5.0], TypeError, "must be integers"),
        (((5, 3), (2, 4, 4)), [2, 5], ValueError, r"\(2, 3, 4\) would fit"),
        (((5, 3), (3, 4)), [5], ValueError, "groups×K×N"),
        (((5, 3), (0, 3, 4)), [], ValueError, "no group"),
    ],
)
def test_bad_input(shapes, offsets, kind, words):
    with pytest.raises(kind, match=words):
        matmill.grouped_matmul(*map(np.ones, shapes), offsets)


@on(CPU, CUDA, EMULATOR)
def test_empty_sizes(target):
    for rows, k, n, groups in ((0, 3, 4, 2), (0, 3, 4, 0), (5, 0, 4, 2), (5, 3, 0, 2)):
        a, b = np.ones((rows, k), np.int32), np.ones((groups, k, n), np.int32)
        result = multiply(target, a, b, np.full(groups, rows))
        np.testing.assert_array_equal(result, np.zeros((rows, n)))


@on(*(x.using(y) for x in (EMULATOR, CUDA) for y in (General(splits=3), Fused(), Fused(splits=3))))
@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_groups_along_k(target, layout):
    """As the gradient of b has them."""
    a, b = (laid_out(x, layout) for x in random_operands(40, ENDS[-1] + 3, 24, "float16"))
    a[:, ENDS[-1] :] = b[ENDS[-1] :] = np.nan
    arrays = [target.put(x).array for x in (a[:, : ENDS[-1]], b[: ENDS[-1]], ENDS)]
    options = DEFAULTS._replace(device=target.device, strategy=target.strategy)
    result = to_numpy(grouped.multiply_grouped(arrays, None, None, None, options, "k"))
    for group, rows in enumerate(map(slice, [0, *ENDS], ENDS)):
        assert_product(result[group], a[:, rows], b[rows])


@on(TORCH_CPU, TORCH_CUDA)
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_gradients(target, dtype, torch):
    a, b = (
        target.put(random_values(x, dtype)).array.clone().requires_grad_()
        for x in ((6, 3), (3, 3, 2))
    )
    offsets = torch.tensor([2, 2, 6], device=a.device)

    def product(x, y):
        return matmill.grouped_matmul(x, y, offsets, alpha=1.5 + (2j if a.is_complex() else 0))

    assert torch.autograd.gradcheck(product, (a, b), check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(product, (a, b), fast_mode=True)
    compiled = torch.compile(product, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(
        *(torch.autograd.grad(f(a, b).real.sum(), (a, b)) for f in (compiled, product))
    )


@pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_jax(platform):
    jax = pytest.importorskip("jax")
    a, b, ends, sizes = jax.device_put(
        (*operands("float32", 5, 4), ENDS.astype("i4"), np.int32(SIZES)), jax.devices(platform)[0]
    )
    ours, theirs = (
        jax.jit(
            jax.vmap(jax.grad(lambda x, y, f=f, z=z: (f(x, y, z) ** 2).sum(), (0, 1)), (0, None))
        )(a[None], b)
        for f, z in (
            (matmill.grouped_matmul, ends),
            (
                lambda x, y, _: jax.numpy.einsum(
                    "rk,rkn->rn", x, y[np.repeat(range(9), SIZES)], precision="highest"
                ),
                sizes,
            ),
        )
    )
    for x, y in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-3)
    if platform == "cpu":
        with pytest.raises(ValueError, match="offsets"):
            matmill.grouped_matmul(a, b, sizes)
        traced = jax.jit(lambda x: matmill.grouped_matmul(x, b, ENDS.tolist()))(a)
        np.testing.assert_array_equal(matmill.grouped_matmul(a, b, ENDS.astype("i8")), traced)


@pytest.mark.gpu
def test_a_graph_is_replayed_on_new_offsets(torch):
    a, b = operands(BFLOAT16, 512, 256)
    x, y, offsets = (TORCH_CUDA.put(z).array for z in (a, b, ENDS))
    matmill.grouped_matmul(x, y, offsets)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = matmill.grouped_matmul(x, y, offsets)
    ends = np.cumsum(SIZES[::-1])
    offsets.copy_(torch.tensor(ends))
    graph.replay()
    assert_groups(to_numpy(result), a, b, ends)


@on(EMULATOR, CUDA, TORCH_CUDA)
@pytest.mark.parametrize("dtype", ["int8", "float16"])
def test_large_members_of_a_list_share_a_launch(target, dtype, monkeypatch):
    launches, listed = [], by_address.listed_launches
    monkeypatch.setattr(
        by_address, "listed_launches", lambda *x: launches.extend(listed(*x)) or launches
    )
    pairs = [random_operands(m, 2081 + 2 * m, 67, dtype, m) for m in (33, 150, 1, 64, 70)]
    a, b = ([target.put(x).array for x in side] for side in zip(*pairs, strict=True))
    for result, pair in zip(matmill.matmul_each(a, b, device=target.device), pairs, strict=True):
        assert_product(to_numpy(result), *pair)
    assert [x.kernel.name for x in launches] == ["fused"]


def test_it_is_mapped_under_forward_mode_and_over_nothing(torch):
    a, b, ends = torch.randn(5, 3), torch.randn(3, 3, 2), torch.tensor([2, 2, 5])

    def ours(x):
        return matmill.grouped_matmul(x, b, ends)

    def theirs(x):
        return torch.cat([x[:2] @ b[0], x[2:] @ b[2]])

    hessians = (torch.func.hessian(lambda x, f=f: f(x).square().sum())(a) for f in (ours, theirs))
    torch.testing.assert_close(*hessians)
    assert torch.func.vmap(ours)(a.expand(0, 5, 3)).shape == (0, 5, 2)


@on(EMULATOR, CUDA)
def test_offsets_within_out_are_refused(target):
    a, b, out = (target.put(np.full(x, 2)).array for x in ((2, 2), (2, 2, 2), (2, 2)))
    with pytest.raises(ValueError, match="would overwrite offsets"):
        target.call(matmill.grouped_matmul, a, b, out[0], out)


@pytest.mark.parametrize("device", ["cpu", pytest.param("emulator", marks=pytest.mark.emulator)])
def test_gradients_when_invariant_or_mapped_over_nothing(torch, device):
    a, ends = torch.ones(9, 8, dtype=torch.bfloat16), torch.tensor([4, 9])
    b = torch.ones(2, 8, 4, dtype=torch.bfloat16, requires_grad=True)

    def product(x):
        return matmill.grouped_matmul(x, b, ends, batch_invariant=True, device=device)

    assert torch.autograd.grad(product(a).sum(), b)[0][:, 0, 0].tolist() == [4, 5]
    assert not torch.autograd.grad(torch.vmap(product)(a.expand(0, 9, 8)).sum(), b)[0].any()
