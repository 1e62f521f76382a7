"""`matmul_each`: separately allocated matrices."""

import numpy as np
import pytest
from support import (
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
    product_shape,
    random_values,
    to_numpy,
)

import matmill

everywhere = on(CPU, EMULATOR, CUDA, STAGED, TORCH_CPU, TORCH_CUDA)


def ragged(count, dtype, longest=70):
    sizes = np.random.default_rng(count).integers(1, longest, (count, 3)).tolist()
    a = [random_values((m, k), dtype, i) for i, (m, k, _) in enumerate(sizes)]
    return a, [random_values((k, n), dtype, count + i) for i, (_, k, n) in enumerate(sizes)]


def arrays(target, values):
    return [target.put(x).array for x in values]


def check(target, a, b, **options):
    shared = isinstance(b, np.ndarray)
    given = target.put(b).array if shared else arrays(target, b)
    results = matmill.matmul_each(arrays(target, a), given, **{**target.options, **options})
    assert type(results) is list
    options.pop("strategy", None)
    for result, x, y in zip(results, a, [b] * len(a) if shared else b, strict=True):
        assert_product(to_numpy(result), x, y, **options)


@everywhere
@pytest.mark.parametrize("dtype", ["int64", "float32"])
def test_pairs_of_differing_sizes(target, dtype):
    check(target, *ragged(12, dtype))


@everywhere
@pytest.mark.parametrize("count", [1, 10, 508, 509, 1100])
def test_one_shared_matrix(target, count):
    a = list(random_values((count, 4, 4), "int32"))
    check(target, a, random_values((4, 4), "int32", 1))


@everywhere
def test_vectors_batches_empties_and_mixed_types_in_one_list(target):
    shapes = [((5,), (5,)), ((3, 5), (5,)), ((2, 3, 5), (5, 4)), ((0, 5), (5, 2)), ((3, 0), (0, 2))]
    shapes += [((2, 3000), (3000, 2)), *[((5,), (5,))] * 9]
    a = [random_values(x, "int32", i) for i, (x, _) in enumerate(shapes)]
    b = [random_values(y, "int64" if i == 1 else "int32", i) for i, (_, y) in enumerate(shapes)]
    check(target, a, b)


@on(CPU, EMULATOR, CUDA)
def test_any_strides_with_alpha_and_beta_inside_guard_bands(target):
    layouts = ["rows", "columns", "odd", "reversed", "stepped", "misaligned"]
    a, b = (
        [laid_out(x, how) for x, how in zip(side, layouts, strict=True)]
        for side in ragged(6, "int32")
    )
    old = [
        laid_out(random_values(product_shape(x, y), "int32"), how)
        for x, y, how in zip(a, b, layouts[::-1], strict=True)
    ]
    placed = [target.put(x) for x in old]
    out = [x.array for x in placed]
    options = {"alpha": -3, "beta": 5}
    assert (
        matmill.matmul_each(arrays(target, a), arrays(target, b), out, **options, **target.options)
        is out
    )
    for result, x, y, before in zip(placed, a, b, old, strict=True):
        assert_product(result.read(), x, y, before, **options)


@on(EMULATOR, CUDA)
def test_a_forced_strategy_runs_each_product(target):
    check(target, *ragged(3, "int8"), strategy="mma", dtype="int32")


@on(CPU, EMULATOR, CUDA, TORCH_CUDA)
@pytest.mark.parametrize("side", [4, 70])
@pytest.mark.parametrize("shift", [0, 1])
def test_outputs_may_be_the_inputs(target, side, shift):
    values = list(random_values((5, side, side), "int32"))
    a = arrays(target, values)
    out = a[shift:] + a[:shift]
    matmill.matmul_each(a, a[2], out, **target.options)
    for result, x in zip(out, values, strict=True):
        assert_product(to_numpy(result), x, values[2])


@everywhere
def test_a_misfit_is_named_before_anything_is_written(target):
    a, b = ragged(5, "int32")
    placed = [target.put(poisoned(product_shape(x, y), "int32")) for x, y in zip(a, b, strict=True)]
    a[3], b[3] = np.ones((2, 3), "int32"), np.ones((4, 5), "int32")
    with pytest.raises(ValueError, match=r"at index 3: .*shapes \(2, 3\) and \(4, 5\)"):
        matmill.matmul_each(
            arrays(target, a), arrays(target, b), [x.array for x in placed], **target.options
        )
    for out in placed:
        out.assert_untouched()


def test_empty_lists_give_an_empty_list():
    assert matmill.matmul_each([], []) == matmill.matmul_each((), np.eye(2)) == []


def test_nested_lists_of_numbers_are_one_shared_operand():
    swap = [[0, 1], [1, 0]]
    assert [x.tolist() for x in matmill.matmul_each([[1, 2], [3, 4]], swap)] == [[2, 1], [4, 3]]
    pairwise = matmill.matmul_each([[1, 2], [3, 4]], [swap, [[1, 0], [0, 1]]])
    assert [x.tolist() for x in pairwise] == [[2, 1], [3, 4]]


def test_lists_that_do_not_match_are_refused():
    eye = np.eye(2)
    with pytest.raises(ValueError, match="2 first operands, and 1 in b"):
        matmill.matmul_each([eye, eye], [eye])
    with pytest.raises(ValueError, match="2 first operands, and 3 in out"):
        matmill.matmul_each([eye, eye], eye, [eye] * 3)
    with pytest.raises(ValueError, match="share their memory"):
        matmill.matmul_each([eye, eye], eye, [np.empty((2, 2))] * 2)
    with pytest.raises(ValueError, match="needs out="):
        matmill.matmul_each([eye], eye, beta=1)


@pytest.mark.gpu
def test_lists_that_mix_devices_are_refused(torch):
    here, there = torch.eye(2), torch.eye(2, device="cuda")
    with pytest.raises(ValueError, match=r"different devices \(cuda:0 and the CPU\)"):
        matmill.matmul_each([there, here], there)


@pytest.mark.gpu
def test_a_captured_graph_keeps_its_own_tables(torch):
    def draw(count):
        return [torch.randint(-9, 9, (4 + i % 3, 4), device="cuda") for i in range(count)]

    a, b = draw(700), draw(1)[0]
    matmill.matmul_each(a, b)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = matmill.matmul_each(a, b)
    matmill.matmul_each(draw(700), b)
    for x in (*a, b):
        x.add_(3)
    graph.replay()
    for x, result in zip(a, results, strict=True):
        assert_product(to_numpy(result), to_numpy(x), to_numpy(b))


def test_outs_may_interleave_but_not_overlap():
    a, room = np.array([[1, 2], [3, 4]]), np.zeros((3, 4), int)
    matmill.matmul_each([a, 2 * a], a, [room[:2, :2], room[:2, 2:]])
    assert room[0].tolist() == [7, 10, 14, 20]
    room = np.zeros((3, 2), int)
    with pytest.raises(ValueError, match="share their memory"):
        matmill.matmul_each([a, 2 * a], a, [room[:2], room[1:]])


@everywhere
def test_each_result_has_storage_of_its_own(target):
    a = arrays(target, random_values((20, 4, 4), "int32"))
    for result in matmill.matmul_each(a, a[0], **target.options):
        if hasattr(result, "untyped_storage"):
            assert result.untyped_storage().nbytes() == result.nbytes
        else:
            assert result.base is None
