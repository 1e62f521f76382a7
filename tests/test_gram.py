"""Products of a matrix and its own transpose, and operands that are conjugated as they are read."""

import dataclasses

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
    random_operands,
    random_values,
    to_numpy,
)

import matmill
from matmill.strategies import Fused, General, Mma, Wgmma

EMULATED = dataclasses.replace(TORCH_CPU, device="emulator")
SQUARE_TILES = [General(tile=48), Fused(tile=(64, 64)), Mma(tile=64), Wgmma(tile=(64, 128))]


def check_gram(target, x, conjugates=(False, False), **options):
    placed = target.put(x)
    a, b = (
        y.conj() if flag else y
        for y, flag in zip(
            (
                placed.array.mT if hasattr(placed.array, "mT") else placed.array.swapaxes(-1, -2),
                placed.array,
            ),
            conjugates,
            strict=True,
        )
    )
    out = target.put(
        poisoned((*x.shape[:-2], x.shape[-1], x.shape[-1]), options.get("dtype", x.dtype))
    )
    target.call(matmill.matmul, a, b, out.array, **options)
    result = out.read()
    placed.assert_untouched()
    options.pop("memory_limit", None)
    assert_product(result, to_numpy(a), to_numpy(b), **options)
    np.testing.assert_array_equal(
        result, result.mT.conj() if conjugates[0] != conjugates[1] else result.mT
    )
    return target.call(matmill.plan, a, b, **options)


@on(*(x.using(y) for x in (EMULATOR, CUDA) for y in SQUARE_TILES))
@pytest.mark.parametrize("dtype", ["int16", "float32"])
def test_only_one_triangle_is_multiplied(target, dtype):
    assert "mirror" in repr(check_gram(target, random_values((2, 260, 300), dtype)))


@on(EMULATOR.using(Wgmma(tile=(128, 256), cluster=(2, 1), splits=2)))
def test_clusters_and_splits(target):
    check_gram(target, random_values((256, 520), BFLOAT16))


@on(CPU, CPU.using("cpu-packed"), CUDA, STAGED)
@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "int64", "float16", "float32", "float64", "complex64"]
)
@pytest.mark.parametrize("shape", [(600, 333), (5000, 9), (70, 40, 65), (3, 130)])
def test_every_type_is_symmetric(target, dtype, shape):
    check_gram(target, random_values(shape, dtype))


@on(CPU, EMULATOR, STAGED)
def test_in_panels(target):
    check_gram(target, random_values((70, 200), "float32"), alpha=0.3, memory_limit=300_000)


@on(TORCH_CUDA, TORCH_CUDA.using("cublas"))
@pytest.mark.parametrize("layout", ["rows", "columns", "stepped"])
@pytest.mark.parametrize(
    ("dtype", "conjugates"),
    [(BFLOAT16, (0, 0)), ("float32", (0, 0)), ("float64", (0, 0))]
    + [("complex128", x) for x in ((0, 0), (0, 1), (1, 0), (1, 1))],
)
def test_large_ones(target, layout, dtype, conjugates):
    check_gram(target, laid_out(random_values((300, 2056), dtype), layout), conjugates, alpha=2)


@on(
    TORCH_CPU,
    *(x.using(y) for x in (EMULATED, TORCH_CUDA) for y in ("general", "fused", "wgmma", "skinny")),
)
def test_hermitian(target):
    check_gram(target, random_values((260, 140), "complex64"), (True, False))


@on(TORCH_CPU, TORCH_CUDA)
def test_what_is_not_symmetric_is_not_mirrored(target):
    x, old = random_values((40, 30), "complex64"), random_values((30, 30), "complex64", 1)
    a = target.put(x).array
    assert_product(to_numpy(matmill.matmul(a.mH, a, alpha=1j)), x.T.conj(), x, alpha=1j)
    assert_product(
        to_numpy(matmill.matmul(a.mT, a, target.put(old).array, beta=1)), x.T, x, old, beta=1
    )
    assert_product(to_numpy(matmill.matmul(a[1:].mT, a[:-1])), x[1:].T, x[:-1])


def assert_squares_hold(result, x, is_hermitian=False):
    """On the diagonal of x @ x.T. One chain of 4,000 squares is typically 8 eps out."""
    wide = np.ascontiguousarray(x, np.result_type(x, np.longdouble))
    true = (wide * (wide.conj() if is_hermitian else wide)).sum(-1)
    error = abs(np.diagonal(to_numpy(result), 0, -2, -1) - true) / (abs(wide) ** 2).sum(-1)
    assert np.sqrt(np.mean(error**2)) <= 3 * np.finfo(x.dtype).eps
    assert error.max() <= 16 * np.finfo(x.dtype).eps


@on(CUDA, CUDA.using("cublas"), STAGED)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("layout", ["rows", "columns"])
@pytest.mark.parametrize(
    "shape",
    [(40, 74, 5227), (3, 3, 3000), (20, 200000), (130, 30000), (700, 8000), (2100, 4000)],
    ids=str,
)
def test_the_diagonal_does_not_drift(target, dtype, layout, shape):
    x = laid_out(random_values(shape, dtype), layout)
    a = target.put(x).array
    assert_squares_hold(target.call(matmill.matmul, a, a.swapaxes(-1, -2)), x)


@on(*(x.using(Fused((32, 32), 1)) for x in (EMULATED, TORCH_CUDA)), TORCH_CUDA.using("cublas"))
@pytest.mark.parametrize(
    ("dtype", "layout"), [("float64", "columns"), ("float64", "odd"), ("complex128", "columns")]
)
def test_one_chain_has_its_diagonal_summed_again(target, dtype, layout):
    x = laid_out(random_values((2, 19, 4001), dtype), layout)
    a = target.put(x).array
    assert "summed again" in repr(target.call(matmill.plan, a, a.mH))
    result = target.call(matmill.matmul, a, a.mH, alpha=-2)
    assert result.equal(result.mH)
    assert_product(to_numpy(result), x, x.mT.conj(), alpha=-2)
    assert_squares_hold(result / -2, x, is_hermitian=True)


@on(CPU, CPU.using("cpu-packed"), CUDA, CUDA.using("cublas"))
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_diagonal_of_millions_of_squares(target, dtype):
    x = random_values((2_000_000, 8), dtype).T
    a = target.put(x).array
    assert_squares_hold(target.call(matmill.matmul, a, a.T), x)


@on(STAGED, STAGED.using("cublas"))
@pytest.mark.parametrize("shape", [(1500, 4000), (40, 74, 5227)], ids=str)
def test_the_diagonal_does_not_drift_in_panels(target, shape):
    x = random_values(shape, "float64")
    assert_squares_hold(target.call(matmill.matmul, x, x.mT, memory_limit=x.nbytes), x)


@on(STAGED, STAGED.using("cublas"))
def test_long_parts_lose_no_small_squares(target):
    x = random_values((2, 4_000_000, 20), "float32").mT
    assert_squares_hold(target.call(matmill.matmul, x, x.mT, memory_limit=x.nbytes // 2), x)


@on(*(x.using(Fused((32, 32), 1)) for x in (EMULATOR, STAGED)))
@pytest.mark.parametrize("limit", [None, 16 << 20])
def test_each_part_of_a_cut_k_has_its_diagonal_summed_again(target, limit):
    x = random_values((2, 17, 70_000), "float64")
    assert_squares_hold(target.call(matmill.matmul, x, x.mT, memory_limit=limit), x)


@on(CPU, STAGED)
def test_thousands_of_parts_do_not_drift(target):
    x = random_values((24, 400_000), "float32")
    assert target.call(matmill.plan, x, x.T, memory_limit=1 << 16)._job.current.parts > 2000
    assert_squares_hold(target.call(matmill.matmul, x, x.T, memory_limit=1 << 16), x)


@on(*(x.using(Fused((32, 32), 9)) for x in (EMULATOR, CUDA)))
@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_blocks_share_the_diagonal_of_a_few_long_rows(target, layout):
    x = laid_out(random_values((2, 17, 33_001), "float64"), layout)
    a = target.put(x).array
    job = target.call(matmill.plan, a, a.swapaxes(1, 2))._job.current
    sources = [launch.kernel.source.stem for launch in job.choice.mirror(job._facts).launches]
    assert sources == ["diagonal", "combine", "mirror"]
    assert_squares_hold(target.call(matmill.matmul, a, a.swapaxes(1, 2), alpha=2) / 2, x)


@on(CPU, EMULATOR, STAGED)
@pytest.mark.parametrize("dtype", ["int16", "float16", "float32", "complex128"])
@pytest.mark.parametrize("layout", ["rows", "columns", "reversed"])
def test_a_triangle_of_panels(target, dtype, layout):
    x = random_values((2, 191, 90), dtype)
    x[0, 3, 5] = np.inf if x.dtype.kind == "f" else 0
    out = laid_out(poisoned((2, 191, 191), dtype), layout)
    cuts = target.call(
        matmill.plan, x, x.mT, out, memory_limit=1 << 16
    )._job.current.cut.panels.cuts
    assert min(cuts) > 1
    target.call(matmill.matmul, x, x.mT, out, memory_limit=1 << 16)
    assert_product(out, x, x.mT)
    np.testing.assert_array_equal(out, out.mT)


@on(TORCH_CPU, EMULATED)
def test_a_hermitian_triangle_of_panels(target):
    check_gram(target, random_values((150, 131), "complex64"), (True, False), memory_limit=1 << 16)


@on(CPU, CPU.using("cpu-packed"), *(EMULATOR.using(x) for x in SQUARE_TILES), STAGED)
@pytest.mark.parametrize("dtype", ["int16", "float32"])
def test_each_part_of_a_cut_k_is_a_gram_product(target, dtype):
    x = random_values((2400, 130), dtype)
    check_gram(target, x, alpha=3, memory_limit=x.nbytes * 3)
    job = target.call(matmill.plan, x.T, x, alpha=3, memory_limit=x.nbytes * 3)._job
    assert job.cut.panels.cuts_k
    assert job.choice.problem.structure.is_gram


@on(CUDA)
def test_the_diagonals_of_a_list_do_not_drift(target):
    x = random_values((40, 130, 4000), "float64")
    matrices = list(target.put(x).array)
    partners = matrices[:20] + matrices[:20]  # So only the first half are Gram products.
    results = np.stack(list(map(to_numpy, matmill.matmul_each(matrices, [a.T for a in partners]))))
    assert_squares_hold(results[:20], x[:20])
    assert_product(results[20:], x[20:], x[:20].mT)


def is_gram(*arrays, **options):
    return matmill.plan(*arrays, **options)._job.request.structure.is_gram


@on(CPU, EMULATOR)
@pytest.mark.parametrize("form", ["misaligned", "big-endian"])
def test_operands_that_must_be_copied_are_copied_once(target, form):
    values = random_values((2, 70, 37), "float32")
    x = values.astype(">f4") if form == "big-endian" else laid_out(values, form)
    assert is_gram(x.mT, x, **target.options)
    assert_product(result := matmill.matmul(x.mT, x, **target.options), values.mT, values)
    np.testing.assert_array_equal(result, result.mT)
    assert_product(matmill.matmul(x[0].T, x[1], **target.options), values[0].T, values[1])
    with pytest.raises(TypeError, match="mask"):
        matmill.matmul(x.mT, np.ma.array(x))


@on(TORCH_CPU, TORCH_CUDA)
def test_lazy_views_and_streams(target):
    z = target.put(random_values((70, 37), "complex64")).array
    negated = z.conj().imag
    for a, b in ((z.mH, z), (z, z.mH), (z.mH, z.conj()), (negated.mT, negated)):
        for out in (None, (a @ b).zero_().conj()):
            assert is_gram(a, b, out, stream=0)
            result = matmill.matmul(a, b, out, stream=0)
            assert_product(to_numpy(result), to_numpy(a), to_numpy(b))
            assert result.equal(result.mH if a.is_conj() != b.is_conj() else result.mT)
    assert_product(
        to_numpy(matmill.matmul(negated.mT, z.imag)), to_numpy(negated).T, to_numpy(z.imag)
    )


def test_each_product_of_a_list_has_its_own_addresses():
    x, y = (random_values((90, 80), "float32", seed) for seed in (0, 1))
    for result, b in zip(matmill.matmul_each([x.T, x.T], [x, y]), (x, y), strict=True):
        assert_product(result, x.T, b)


def test_objects_need_not_commute():
    class Word(str):
        def __mul__(self, other):
            return self + other

    x = np.array([[Word("a"), Word("b")]], dtype=object)
    assert matmill.matmul(x.T, x).tolist() == [["aa", "ab"], ["ba", "bb"]]


@on(
    TORCH_CPU,
    *(EMULATED.using(x) for x in ("general", "skinny", "tiny", "outer", "fused", "wgmma", "tiled")),
    *(TORCH_CUDA.using(x) for x, y in matmill.strategies.ALL.items() if hasattr(y, "_program")),
)
def test_conjugates_are_read_in_place(target):
    is_emulated = target.device == "emulator"
    cases = [((True, False), "rows"), ((False, True), "columns"), ((True, True), "rows")]
    for conjugates, layout in cases[:2] if is_emulated else cases:
        a, b = random_operands(20, 3 if target.strategy == "outer" else 19, 18, "complex64")
        a[0, 0] = 1e-38 if target.strategy == "fused" and layout == "rows" else 1
        arrays = [target.put(laid_out(x, layout)).array for x in (a, b)]
        x, y = (z.conj() if flag else z for z, flag in zip(arrays, conjugates, strict=True))
        out = target.put(laid_out(poisoned((20, 18), "complex64"), layout))
        target.call(matmill.matmul, x, y, out.array)
        assert_product(out.read(), to_numpy(x), to_numpy(y))


@on(
    TORCH_CPU,
    *(EMULATED.using(x) for x in ("tiny", "skinny", "row-per-thread", "host-loop")),
    *(TORCH_CUDA.using(x) for x in (None, "tiny", "skinny", "row-per-thread", "host-loop")),
)
@pytest.mark.parametrize("sizes", [(5, 4, 70), (70, 4, 5), (1, 4, 70)], ids=str)
def test_a_conjugate_stays_with_its_operand_when_they_change_places(target, sizes):
    a, b = random_operands(*sizes, "complex64")
    x, y = (target.put(z).array for z in (a, b))
    assert_product(to_numpy(target.call(matmill.matmul, x.conj(), y)), a.conj(), b)


@pytest.mark.gpu
def test_a_conjugate_takes_no_memory(torch):
    a, b = torch.randn(2, 1 << 20, 8, dtype=torch.complex128, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for stream in (None, torch.cuda.current_stream()):
        torch.testing.assert_close(matmill.matmul(a.mH, b, stream=stream), a.mH @ b)
    assert torch.cuda.max_memory_allocated() - before < a.nbytes
    results = matmill.matmul_each([a[:9].mH, a[:9].mT], b[:9])
    torch.testing.assert_close(results, [a[:9].mH @ b[:9], a[:9].mT @ b[:9]])


@on(CPU, EMULATOR, CUDA)
def test_a_triangle_with_a_modulus_or_an_overflow_check(target):
    x = random_values((130, 260), "int64", bits=12)
    x[0, 0] = 2**30  # Its bound passes 64 bits, though its product does not.
    a, true = target.put(x).array, x @ x.T
    for options, expected in (({"modulus": 1009}, true % 1009), ({"overflow": "raise"}, true)):
        result = target.call(matmill.matmul, a, a.T, **options)
        np.testing.assert_array_equal(to_numpy(result), expected)


def test_a_hermitian_product_into_objects(torch):
    x = torch.tensor([[1 + 2j, 3 - 1j], [2j, 4]])
    result = matmill.matmul(x.mH, x, out=np.empty((2, 2), object))
    assert result.tolist() == (x.mH @ x).tolist()


@on(TORCH_CPU, TORCH_CUDA)
def test_tensors_that_meet_again_are_a_gram_product_only_at_one_address(target):
    x, y = (random_values((300, 260), "float32", seed) for seed in (0, 1))
    a, b = target.put(x).array, target.put(y).array
    for _ in range(3):
        assert_product(to_numpy(matmill.matmul(a.mT, b)), x.T, y)
        assert_product(to_numpy(matmill.matmul(a.mT, b, alpha=2)), x.T, y, alpha=2)
        assert_product(result := to_numpy(matmill.matmul(a.mT, a)), x.T, x)
        np.testing.assert_array_equal(result, result.T)
