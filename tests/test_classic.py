"""The classic kernels: any legal launch is right, and any other is refused."""

import dataclasses
import re

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import (
    CLASSIC,
    CUDA,
    EMULATOR,
    H100,
    assert_product,
    dense_problem,
    on,
    output_of,
    poisoned,
    product_shape,
    python_process,
    random_operands,
    random_values,
)

import matmill
from matmill import strategies
from matmill.planner import choose_for_gpu
from matmill.runtime import emulator
from matmill.runtime.program import CALL
from matmill.strategies import Atomic, Coarsened, Composite, PerElement, PerMatrix, Tiled

WITH_A_GRID = [name for name in CLASSIC if hasattr(strategies.ALL[name], "grid")]
WITH_A_BLOCK = [name for name in CLASSIC if hasattr(strategies.ALL[name], "block")]


def dims(sizes, sides):
    return st.none() | sizes | st.tuples(sizes) | st.tuples(sides, sides)


LEGAL = {
    "block": dims(st.sampled_from([1, 2, 3, 100, 1024]) | st.integers(1, 70), st.integers(1, 32)),
    "grid": dims(st.sampled_from([1, 2, 3, 100]), st.integers(1, 5)),
    "tile": st.none() | st.integers(1, 32),
    "tw": st.sampled_from([None, 1, 3, 5, 9, 100]),
}
SIDES = st.integers(1, 21)


def launches_of(name):
    default = strategies.ALL[name]
    drawn = {key: values for key, values in LEGAL.items() if hasattr(default, key)}
    return st.builds(type(default), **drawn)


def shapes_for(name):
    """The count, M, K and N. Each shape of a per-matrix product is a kernel of its own."""
    if name == "per-matrix":
        return st.tuples(st.integers(1, 300), st.just(2), st.just(5), st.just(3))
    return st.tuples(st.integers(1, 3), SIDES, SIDES, SIDES)


def batch(count, m, k, n, dtype="int32"):
    return random_values((count, m, k), dtype), random_values((count, k, n), dtype, 1)


@on(EMULATOR, CUDA)
@pytest.mark.parametrize("name", sorted({*WITH_A_GRID, *WITH_A_BLOCK}))
def test_any_legal_launch_is_right(target, name):
    @settings(max_examples=30)
    @given(launches_of(name), shapes_for(name))
    def run(strategy, shape):
        a, b = batch(*shape)
        out = target.put(random_values(product_shape(a, b), "int32", 2))
        old, x, y = out.read(), target.put(a).array, target.put(b).array
        # With beta, an element made twice is wrong too.
        matmill.matmul(x, y, out.array, beta=3, device=target.device, strategy=strategy)
        assert_product(out.read(), a, b, old, beta=3)

    run()


TOO_MANY = st.integers(1025, 2**40) | st.integers(-3, 0)
ILLEGAL_BLOCKS = TOO_MANY | st.sampled_from([(33, 32), (2, 1024), (4, 0), (-4, -4)])
ILLEGAL_GRIDS = st.sampled_from([0, -1, 2**31, 2**32 + 1, (1, 65536), (0, 4), (4, 0), (-1, -1)])


def illegal(names, setting, values, limit):
    return st.tuples(st.sampled_from(names), st.just(setting), values, st.just(limit))


@on(EMULATOR, CUDA)
def test_an_illegal_launch_is_refused_with_the_limit(target):
    a, b = (target.put(x).array for x in batch(3, 4, 4, 4))
    out = target.put(poisoned((3, 4, 4), "int32"))

    @settings(max_examples=100)
    @given(
        illegal(WITH_A_BLOCK, "block", ILLEGAL_BLOCKS, "1 to 1,024")
        | illegal(WITH_A_GRID, "grid", ILLEGAL_GRIDS, "2,147,483,647 along x and 1 to 65,535")
        | illegal(["tiled"], "tile", st.integers(33, 999) | st.integers(-3, 0), "1 to 1,024")
    )
    @example(("per-element", "block", 2048, "2,048 threads"))
    @example(("tiled", "tile", 200, r"320,000 bytes of shared memory a block \(the limit is \d"))
    def run(case):
        name, setting, value, limit = case
        strategy = dataclasses.replace(strategies.ALL[name], **{setting: value})
        with pytest.raises(ValueError, match=limit):
            matmill.matmul(a, b, out.array, device=target.device, strategy=strategy)
        out.assert_untouched()

    run()


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("per-element", "block", (2, 2, 2)),
        ("per-element", "grid", "4"),
        ("dynamic", "block", 2.0),
        ("tiled", "tile", (4, 4)),
        ("coarsened", "tw", 0),
        ("per-matrix", "scheme", "fast"),
        ("composite", "layout", "diagonal"),
        ("streams", "streams", 0),
        ("streams", "inner", "host-loop"),
        ("host-loop", "inner", "numpy"),
        ("host-loop", "inner", "no-such"),
    ],
)
def test_a_malformed_setting_is_named(name, setting, value):
    with pytest.raises(ValueError, match=f"^{setting}=.* is not possible: use"):
        dataclasses.replace(strategies.ALL[name], **{setting: value})


@pytest.mark.emulator
@pytest.mark.parametrize("name", WITH_A_GRID)
def test_the_missed_elements_are_those_that_a_kernel_with_no_loop_misses(name, monkeypatch):
    from matmill.runtime.cuda import compiler

    def with_no_loops(*arguments, original=compiler.translation_unit):
        strides = r"\+= (threads_[xy]\(\)|\w+_in_grid\(\)|gridDim\.[xy])"
        return re.sub(strides, "+= 1ll << 60", original(*arguments))

    monkeypatch.setattr(compiler, "translation_unit", with_no_loops)
    device = type(emulator.open_emulator())()

    @settings(max_examples=40)
    @given(launches_of(name), shapes_for(name))
    def run(strategy, shape):
        count, m, k, n = shape
        a, b = np.ones((count, m, k), np.int32), np.ones((count, k, n), np.int32)
        out, scratch = np.zeros((count, m, n), np.int32), np.zeros(count * m * n, np.int32)
        problem = dense_problem(a.shape, b.shape, "int32")
        program = strategy._program(problem, device.gpu)
        arrays = (b, a, out, scratch) if program.problem.swapped else (a, b, out, scratch)
        device.load(program.launches)(CALL.pack(*(x.ctypes.data for x in arrays), b""), 0)
        missed, said = np.argwhere(out != k), strategy._missed(problem, device.gpu)
        if not len(missed):
            assert said is None
            return
        assert said.startswith(f"{len(missed):,} of {out.size:,} elements: ")
        if place := re.search(r"row (\d+), column (\d+)(?: of matrix (\d+))?", said):
            row, col, matrix = (int(x or 0) for x in place.groups())
            assert missed[0].tolist() == [matrix, row, col]

    run()


def test_a_square_grid_that_is_too_small_misses_the_last_rows_and_columns():
    problem = dense_problem((100, 7), (7, 100), "int32")
    assert Coarsened(tw=3, block=(8, 4), grid=(2, 2))._missed(problem, H100) == (
        "8,848 of 10,000 elements: every column from 48 on, and every row from row 24 on"
    )


def test_another_block_grid_or_tile_compiles_nothing_new():
    problem = dense_problem((50, 60), (60, 70), "float32")
    for first, second in (
        (PerElement(1, 1), PerElement((32, 32), (3, 5))),
        (Tiled(5), Tiled(32, 7)),
        (Coarsened(4, 3), Coarsened(50, (8, 8))),
    ):
        (x,), (y,) = (strategy._program(problem, H100).launches for strategy in (first, second))
        assert x.kernel == y.kernel
        assert x.threads != y.threads


@pytest.mark.parametrize("name", WITH_A_GRID)
def test_the_estimate_knows_that_one_block_is_slow(name):
    problem, default = dense_problem((10**6, 4, 4), (10**6, 4, 4), "int32"), strategies.ALL[name]
    whole_card = choose_for_gpu(problem, H100, default).seconds
    assert whole_card > problem.stored_bytes / H100.bandwidth
    assert choose_for_gpu(problem, H100, dataclasses.replace(default, grid=1)).seconds > (
        20 * whole_card
    )


@on(EMULATOR, CUDA)
@pytest.mark.parametrize("scheme", ["strassen", "winograd", "rosowski"])
def test_schemes_are_exact_for_integers_and_round_differently_for_floats(target, scheme):
    target = target.using(PerMatrix(scheme))
    target.check(*batch(50, 4, 4, 4, "int64"))
    a, b = batch(50, 4, 4, 4, "complex64")
    result = target.multiply(a, b)
    np.testing.assert_allclose(result, a @ b, atol=1e-4)
    assert (result != target.using(PerMatrix()).multiply(a, b)).any()


@pytest.mark.parametrize(
    ("strategy", "shape", "why"),
    [
        (PerMatrix("strassen"), (9, 3, 3), "for 4×4 matrices only"),
        (PerMatrix(), (9, 9, 9), "sides of at most 8"),
        (Composite("block-diagonal"), (1000, 4, 4), "take 122.1 MiB, and 64 MiB of scratch"),
        (strategies.Batched(), (9, 4, 4), "only floats"),
    ],
)
def test_what_a_strategy_cannot_do_is_said(strategy, shape, why):
    with pytest.raises(ValueError, match=why):
        choose_for_gpu(dense_problem(shape, shape, "int32"), H100, strategy)


@on(EMULATOR, CUDA)
@pytest.mark.parametrize(("b_shape", "copies"), [((10, 4, 4), 100), ((4, 4), 1)])
def test_ten_matrices_as_one_block_diagonal(target, b_shape, copies):
    target = target.using(Composite("block-diagonal"))
    a, b = random_values((10, 4, 4), "float32"), random_values(b_shape, "float32", 1)
    a[3, 1, 2] = np.inf  # A zero block times this would be NaN.
    target.check(a, b)
    plan = target.call(matmill.plan, target.put(a).array, target.put(b).array)
    assert plan.scratch_bytes == 4 * (40 * 40 + 16 * copies)


@on(EMULATOR, CUDA)
def test_atomic_sums_keep_subnormals(target):
    x, y = np.float32([2**-100, 2**-100]), np.float32([2**-49, 2**-48])
    assert target.using(Atomic()).dot(x, y) == 3 * 2**-149


@on(EMULATOR, CUDA)
def test_one_kernel_takes_more_shared_memory_than_at_first(target):
    for tile in (2, 32, 3):
        target.using(Tiled(tile)).check(*random_operands(33, 35, 37, "complex128"))


def test_the_planner_never_chooses_one_and_loads_none():
    script = """
        import sys, numpy as np, matmill
        from matmill import planner, problem
        from matmill.runtime.program import Gpu

        matmill.matmul_each([np.eye(2)], np.eye(2))
        x = problem.ArraySpec.dense((9, 4, 4), np.dtype("int32"))
        gpu = Gpu("T4", (7, 5), 40, 64 << 10, 4 << 20, 3e11, 1.59e9)
        planner.choose_for_gpu(problem.Problem(*problem.pose(x, x, x), x.dtype), gpu, None)
        assert "tiled" in list(matmill.strategies.ALL)
        print([name for name in sys.modules if ".classic" in name])
    """
    assert output_of(python_process(script)) == "[]"


def test_each_is_found_by_its_name_and_by_its_class():
    assert len(CLASSIC) == 12
    for name in CLASSIC:
        kind = type(strategies.ALL[name])
        assert kind.name == name
        assert kind.__name__ in strategies.__all__
        assert getattr(strategies, kind.__name__) is kind


@pytest.mark.parametrize(("dtype", "architecture"), [("complex64", "sm_90a"), ("int64", "sm_75")])
def test_each_kernel_compiles_for_a_gpu(dtype, architecture):
    pytest.importorskip("cuda.bindings")
    from matmill.classic.addresses import table_launches
    from matmill.runtime.cuda import compiler

    problem, launches = dense_problem((9, 4, 4), (9, 4, 4), dtype), [*table_launches(np.arange(3))]
    for name in sorted({*WITH_A_GRID, *WITH_A_BLOCK, "composite"}):
        launches += strategies.ALL[name]._program(problem, H100, dtype == "int64").launches
    for kernel in {launch.kernel for launch in launches}:
        binary = compiler.cubin(kernel, architecture)
        assert kernel.name.encode() in binary
        # A parent is linked: it has the device runtime's code, and not just calls of it.
        assert (b".text.__cudaCDP2LaunchDeviceV2" in binary) == kernel.is_parent
