"""Each kernel in the configurations that only large or unusual products reach by themselves."""

import dataclasses
import itertools

import numpy as np
import pytest
from support import (
    BFLOAT16,
    CUDA,
    EMULATOR,
    H100,
    dense_problem,
    laid_out,
    on,
    random_operands,
    random_values,
)

import matmill
from matmill.arrays.numpy_arrays import NUMPY
from matmill.kernels import launches, tiny
from matmill.kernels.general import block_tiles
from matmill.kernels.tensor_core import schemes
from matmill.options import DEFAULTS
from matmill.planner import choose_for_gpu
from matmill.run.job import make_request
from matmill.runtime.cuda import open_gpu
from matmill.runtime.emulator import open_emulator
from matmill.runtime.program import CALL
from matmill.strategies import Cublas, Fused, General, Mma, Outer, Skinny, Small, Tiny, Wgmma

kernels = on(EMULATOR, CUDA)
HOPPER_SHAPES = [
    Wgmma((128, 256), (2, 1), 1),
    Wgmma((128, 256), (1, 2), 2),
    Wgmma((128, 128), (1, 1), 1),
    Wgmma((128, 64), (2, 1), 3),
    Wgmma((64, 128), (1, 1), 1),
    Wgmma((64, 64), (1, 2), 1),
]


@kernels
@pytest.mark.parametrize(
    ("dtype", "side"),
    [
        (dtype, t.side)
        for dtype in ("float32", "int64", "complex128")
        for t in block_tiles(np.dtype(dtype))
    ],
)
def test_every_general_tile(target, dtype, side):
    a, b = random_operands(side + 4, 44, side + 4, dtype)
    target.using(General(side, 1)).check(a, laid_out(b, "odd") if side % 16 else b)


@kernels
@pytest.mark.parametrize(
    ("tile", "layout", "splits"),
    [
        ((128, 24), "columns", 3),
        ((128, 24), "stepped", 1),
        ((24, 128), "rows", 1),
        ((24, 128), "odd", 2),
        ((128, 24), "odd", 1),
        ((24, 128), "reversed", 2),
    ],
)
def test_every_oblong_general_tile(target, tile, layout, splits):
    a, b = random_operands(tile[0] + 8, 300, tile[1] + 4, "float32")
    target.using(General(tile, splits)).check(laid_out(a, layout), laid_out(b, layout))


@kernels
@pytest.mark.parametrize("dtype", ["bool", "int64", "float16", "complex128"])
@pytest.mark.parametrize(
    ("strategy", "is_clustered"),
    [
        (General(16, 3), True),
        (General(32, 8), True),
        (General(32, 9), False),
        (General(64, 8), True),
        (Fused((32, 32), 7), True),
        (Skinny(2), True),
    ],
    ids=str,
)
def test_few_splits_are_added_in_a_cluster_and_more_in_a_launch(
    target, dtype, strategy, is_clustered
):
    a, b = random_values((2, 35, 861), dtype), random_values((861, 18), dtype, 1)
    first = choose_for_gpu(dense_problem(a.shape, b.shape, dtype), H100, strategy).panels[0].program
    assert [x.cluster > 1 for x in first.launches] == ([True] if is_clustered else [False, False])
    scalars = {} if dtype == "bool" else {"alpha": 2, "beta": -3}
    out = random_values((2, 35, 18), dtype, 2)
    target.using(strategy).check(a, b, out, **scalars)


@kernels
@pytest.mark.parametrize("dtype", ["int64", "complex64"])
@pytest.mark.parametrize(("splits", "lanes"), [(16, 1), (17, 2), (67, 8), (531, 32)])
def test_many_splits_are_shared_among_threads(target, dtype, splits, lanes):
    a, b = random_operands(7, 16 * splits - 3, 43, dtype)
    strategy = General(16, splits)
    (panel,) = choose_for_gpu(dense_problem(a.shape, b.shape, dtype), H100, strategy).panels
    assert panel.program.launches[-1].threads_y == lanes
    target.using(strategy).check(a, b)


@kernels
@pytest.mark.parametrize("dtype", ["bool", "int8", "float16"])
@pytest.mark.parametrize(
    "strategy",
    [Wgmma((64, 64), (1, 1), 7), Wgmma((64, 128), (1, 1), 3), Wgmma((128, 128), (1, 1), 2)],
    ids=str,
)
def test_wgmma_adds_splits_in_a_cluster(target, dtype, strategy):
    a, b = random_values((2, 135, 2100), dtype), random_values((2100, 70), dtype, 1)
    (panel,) = choose_for_gpu(dense_problem(a.shape, b.shape, dtype), H100, strategy).panels
    assert panel.program.launches[-1].cluster > 1
    scalars = {} if dtype == "bool" else {"alpha": 2, "beta": -3}
    target.using(strategy).check(a, b, random_values((2, 135, 70), dtype, 2), **scalars)
    target.using(strategy).check(a, b)


@kernels
@pytest.mark.parametrize("dtype", ["bool", "int8", "float16"])
@pytest.mark.parametrize(
    ("cluster", "splits"),
    [((1, 1), 1), ((1, 1), 5), ((1, 1), 9), ((2, 1), 1), ((1, 2), 2)],
    ids=str,
)
def test_wgmma_on_96_columns(target, dtype, cluster, splits):
    """They are no whole number of TMA's boxes, of either halves or bytes."""
    a, b = random_values((2, 135, 1152), dtype), random_values((1152, 208), dtype, 1)
    target, b = target.using(Wgmma((128, 96), cluster, splits)), laid_out(b, "columns")
    target.check(a, b)
    if splits == 1 and dtype != "bool":
        target.check(a, b, random_values((2, 135, 208), dtype, 2), alpha=2, beta=-3)
        target.check(a, b, dtype="int32" if dtype == "int8" else "float32")


@pytest.mark.parametrize("dtype", ["float16", "float32", "complex64", "int32"])
def test_96_columns_refuse_what_they_cannot_load_or_store(dtype):
    with pytest.raises(ValueError, match="96 columns need"):
        choose_for_gpu(dense_problem((256, 256), (256, 256), dtype), H100, Wgmma((128, 96)))


@kernels
@pytest.mark.parametrize("strategy", [General(16, 5), Skinny(3)], ids=str)
def test_a_cluster_adds_sums_that_are_not_yet_reduced(target, strategy):
    a, b = random_operands(5, 3001, 18, "int64")
    modulus = 2**63 - 25
    np.testing.assert_array_equal(
        target.using(strategy).multiply(a, b, modulus=modulus),
        a.astype(object) @ b.astype(object) % modulus,
    )


@pytest.mark.parametrize(("tiles", "cluster"), [(15, 7), (16, 1)])
def test_clusters_are_used_only_where_the_card_holds_them_at_once(tiles, cluster):
    """With a block on each SM, an H100 holds 15 clusters of seven, though it has 132 SMs."""
    problem = dense_problem((tiles, 64, 448), (tiles, 448, 64), "int32")
    (panel,) = choose_for_gpu(problem, H100, General(64, 7)).panels
    assert panel.program.launches[0].cluster == cluster


def test_a_launch_takes_the_clusters_that_its_estimate_counted_on():
    """The estimate is for 48 products, whose clusters fill the card more evenly than 43 do."""
    problem = dense_problem((43, 1, 704), (43, 704, 12), "float32")
    (panel,) = choose_for_gpu(problem, H100, General(16, 6)).panels
    assert [x.cluster for x in panel.program.launches] == [6]


@kernels
@pytest.mark.parametrize(
    ("dtype", "m", "k", "n"),
    [
        ("bool", 2, 14099, 301),
        ("int8", 2, 14099, 301),
        ("int8", 2, 30001, 40),
        *(
            (dtype, *shape)
            for dtype in ("float16", "float32", "int64", "complex128")
            for shape in ((1, 7505, 126), (3, 9001, 61), (128, 6938, 1))
        ),
    ],
)
def test_narrow_tiles_spread_a_small_result_over_clusters(target, dtype, m, k, n):
    a, b = random_operands(m, k, n, dtype)
    a = laid_out(a, "columns" if m > n else "rows")
    problem = make_request(NUMPY.describe(a), NUMPY.describe(b), None, DEFAULTS).problem()
    (launch,) = choose_for_gpu(problem, H100, Skinny()).panels[0].program.launches
    assert launch.blocks > launch.cluster > 1
    target.using(Skinny()).check(a, b)


@kernels
def test_tiny_keeps_a_block_within_one_tall_matrix(target):
    """Its estimate says so, and otherwise B would be loaded for every few rows."""
    a, b = random_values((3, 2052, 9), "float64"), random_values((3, 9, 12), "float64", 1)
    (panel,) = choose_for_gpu(dense_problem(a.shape, b.shape, "float64"), H100, Tiny()).panels
    assert not dict(panel.program.launches[0].kernel.constants)["CROSSES_AXES"]
    target.using(Tiny()).check(a, b)


@kernels
@pytest.mark.parametrize(
    "strategy", [Wgmma((64, 64), splits=2), Wgmma((64, 64), (2, 1), 2), Mma(64, splits=2)], ids=str
)
@pytest.mark.parametrize("layouts", list(itertools.product(("rows", "odd"), repeat=2)), ids=str)
def test_partial_sums_have_room_whichever_operands_are_packed(target, strategy, layouts):
    """They lie in the scratch, unless a cluster adds them. One that multicasts cannot."""
    target.using(strategy).check(*map(laid_out, random_operands(24, 256, 16, "float16"), layouts))


@kernels
@pytest.mark.parametrize("cluster", [(1, 1), (2, 1), (1, 2)], ids=str)
@pytest.mark.parametrize("layouts", [("rows", "columns"), ("columns", "rows")], ids=str)
def test_lines_that_wgmma_does_not_load_reach_no_sum(target, cluster, layouts):
    """An edge falls in either block's share of a multicast, or a block has no lines at all."""
    for m, n in [(136, 104), (104, 136), (232, 24), (24, 232)]:
        a, b = map(laid_out, random_operands(m, 128, n, "float16"), layouts)
        target.using(Wgmma((128, 128), cluster, 1)).check(a, b)


@on(CUDA)
@pytest.mark.parametrize("strategy", HOPPER_SHAPES, ids=lambda s: f"{s.tile}{s.cluster}")
@pytest.mark.parametrize(
    ("dtype", "layouts"),
    [
        ("int16", ("rows", "odd")),
        ("int64", ("columns", "rows")),
        (BFLOAT16, ("padded-columns", "padded")),
        ("float16", ("padded", "padded-columns")),
        ("complex64", ("rows", "rows")),
    ],
    ids=str,
)
def test_every_hopper_tile_and_cluster(target, strategy, dtype, layouts):
    for m, k, n in [(300, 700, 520), (229, 136, 488), (13, 200, 21)]:
        a, b = random_values((3, m, k), dtype), random_values((k, n), dtype, 1)
        target.using(strategy).check(*map(laid_out, (a, b), layouts))


@kernels
@pytest.mark.parametrize(
    ("dtype", "strategy"),
    [
        ("int8", Wgmma((128, 256), (1, 1), 1)),
        ("float16", Wgmma((128, 256), (1, 1), 1)),
        ("int32", Wgmma((64, 128), (1, 1), 1)),
        ("complex64", Wgmma((128, 256), (1, 1), 1)),
        ("int8", Mma(128, 1)),
        ("complex64", Mma(64, 1)),
    ],
    ids=str,
)
def test_tensor_cores_store_rows_that_start_anywhere_in_a_sector(target, dtype, strategy):
    for m, n in [(21, 301), (75, 37)]:
        a, b = random_values((2, m, 48), dtype), random_values((2, 48, n), dtype, 1)
        for layout in ("rows", "odd"):
            out = laid_out(random_values((2, m, n), dtype, 2), layout)
            target.using(strategy).check(a, b, out)


@on(CUDA)
@pytest.mark.parametrize("strategy", [Wgmma(), Cublas(), Fused()], ids=lambda s: s.name)
@pytest.mark.parametrize("a_layout", ["rows", "columns"])
@pytest.mark.parametrize("b_layout", ["rows", "columns"])
@pytest.mark.parametrize(
    ("dtype", "wide"), [("float16", "float32"), (BFLOAT16, BFLOAT16), ("int8", "int32")], ids=str
)
def test_every_storage_order_batched_and_scaled(target, strategy, a_layout, b_layout, dtype, wide):
    a = laid_out(random_values((2, 1, 144, 208), dtype), a_layout)
    b = laid_out(random_values((3, 208, 272), dtype, 1), b_layout)
    out = random_values((2, 3, 144, 272), wide, 2)
    target.using(strategy).check(a, b, out, dtype=wide, alpha=2, beta=-3)


@on(CUDA)
@pytest.mark.parametrize("dtype", ["int32", BFLOAT16, "float32"], ids=str)
def test_blocks_that_take_many_tiles(target, dtype):
    a, b = random_values((700, 70, 136), dtype), random_values((700, 136, 72), dtype, 1)
    target.using(Wgmma()).check(a, b)


@on(EMULATOR.using(Mma()), CUDA.using(Mma()), CUDA.using(Wgmma()))
@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("corner", [-128, 255, -129, 256, 65535, -(2**23), 2**31 - 1, -(2**31)])
def test_packing_in_two_passes_finds_one_wide_value(
    target, dtype, corner, monkeypatch, fresh_plans
):
    device = open_emulator() if target.device == "emulator" else open_gpu(0)
    monkeypatch.setattr(device, "gpu", dataclasses.replace(device.gpu, l2_bytes=0))
    a, b = random_operands(70, 150, 40, dtype, bits=7)
    for x in (a, b):
        x[-1, -1] = corner
        target.check(a, b)
        target.check(abs(a), b)


@pytest.fixture
def residues_at_any_size(monkeypatch, fresh_plans):
    monkeypatch.setattr(schemes, "_SHORTEST_RESIDUE_SIDE", 1)


by_residues = on(
    EMULATOR.using(Mma(64, 1)), CUDA.using(Mma(128, 2)), *map(CUDA.using, HOPPER_SHAPES[::5])
)


@by_residues
@pytest.mark.parametrize("bits", [7, 40, 48, 64])
def test_wide_integers_go_by_residues_and_narrow_ones_by_limbs(target, bits, residues_at_any_size):
    a, b = (
        random_values((3, 130, 150), "int64", 0, bits),
        random_values((150, 70), "int64", 1, bits),
    )
    assert (
        str(target.call(matmill.plan, target.put(a).array, target.put(b).array)).count("mma: ") == 2
    )
    target.check(a, b, random_values((3, 130, 70), "int64"), alpha=3, beta=-1)


@on(EMULATOR.using(Mma(64, 1)), CUDA.using(Wgmma(splits=1)))
@pytest.mark.parametrize("k", [10_000, 11_000, 66_051])
def test_residues_cover_the_largest_sums(target, k, residues_at_any_size):
    if target.device == "emulator" and k > 11_000:
        pytest.skip("too slow in the emulator")
    a = np.repeat([[-(2**63)], [2**63 - 1], [-1 - 2**62]], k, axis=1)
    target.check(a, a.T)


@kernels
@pytest.mark.parametrize(
    ("a_shape", "b_shape", "dtype", "layout"),
    [
        ((300, 32, 32), (300, 32, 32), "float32", "columns"),
        ((999, 16, 16), (999, 16, 16), "float16", "rows"),
        ((99, 23, 23), (99, 23, 23), "float64", "odd"),
        ((5000, 3, 3), (5000, 3, 3), "int8", "rows"),
        ((3000, 4, 4), (3000, 4, 4), "int32", "batch-last"),
        ((3, 2500, 6), (3, 6, 1), "complex64", "rows"),
        ((7, 1, 2, 5), (9, 5, 3), "int32", "rows"),
        ((3, 3), (3, 5001), "float32", "rows"),
        ((301, 23, 23), (301, 23, 23), "int8", "odd"),
        ((301, 6, 12), (301, 12, 5), "int8", "rows"),
        ((301, 9, 8), (301, 8, 8), "uint8", "columns"),
        ((301, 7, 5), (301, 5, 9), "float16", "stepped"),
        ((301, 23, 23), (301, 23, 23), "int8", "rows"),
        ((301, 23, 21), (301, 21, 19), "uint8", "columns"),
        ((301, 15, 14), (14, 31), "int8", "rows"),
        ((300, 7, 6), (300, 6, 5), "int8", "batch-last"),
        ((300, 8, 8), (300, 8, 8), "int8", "batch-last"),
        ((300, 22, 17), (300, 17, 23), "int8", "batch-last"),
        ((301, 22, 23), (301, 23, 21), "uint8", "batch-last"),
        ((300, 32, 32), (300, 32, 32), "int8", "batch-last"),
        ((101, 40, 39), (101, 39, 40), "int8", "batch-last"),
        ((301, 20, 21), (301, 21, 20), "float32", "batch-last"),
        ((300, 4, 4), (300, 4, 4), "float16", "batch-last"),
        ((301, 23, 23), (301, 23, 23), "float16", "odd"),
        ((302, 23, 23), (302, 23, 23), "float16", "batch-last"),
        ((301, 17, 6), (301, 6, 3), "int16", "batch-last"),
        ((5, 61, 3, 3), (5, 61, 3, 3), "int8", "padded"),
    ],
)
def test_tiny_layouts(target, a_shape, b_shape, dtype, layout):
    a, b = random_values(a_shape, dtype), random_values(b_shape, dtype, 1)
    target.using(Tiny()).check(laid_out(a, layout), laid_out(b, layout))


@kernels
@pytest.mark.parametrize(("side", "dtype"), [(3, "int8"), (16, "int8"), (8, "float16")])
def test_tiny_reads_an_unaligned_dense_batch_by_words(target, side, dtype):
    flat = random_values((1 + 1001 * side * side,), dtype)
    a, b = flat[1:].reshape(-1, side, side), flat[:-1].reshape(-1, side, side)
    target.using(Tiny()).check(a, b)
    target.using(Tiny()).check(b, a)


@kernels
@pytest.mark.usefixtures("fresh_plans")
@pytest.mark.parametrize(
    ("dtype", "a_shape", "b_shape"),
    [
        ("float16", (49, 1, 141), (49, 141, 6)),
        ("int8", (150, 2, 101), (101, 3)),
        ("uint8", (45, 5), (151, 5, 3)),
    ],
)
def test_tiny_takes_longer_sides_in_a_large_batch(target, dtype, a_shape, b_shape, monkeypatch):
    monkeypatch.setattr(tiny, "_LEAST_BATCH_BYTES", 0)
    target.using(Tiny()).check(random_values(a_shape, dtype), random_values(b_shape, dtype, 1))


@kernels
@pytest.mark.parametrize(("first", "second"), [("int8", "uint8"), ("uint8", "int8")])
def test_tiny_keeps_the_signs_of_bytes_taken_four_at_a_time(target, first, second):
    a, b = random_values((99, 5, 8), first), random_values((99, 8, 6), second)
    target.using(Tiny()).check(a, b, dtype="int32")


@kernels
@pytest.mark.parametrize(
    ("sizes", "dtype", "layouts"),
    [
        ((1, 1, 8), "float16", "rows rows"),
        ((3, 5, 9), BFLOAT16, "columns columns"),
        ((17, 23, 31), "float16", "rows columns"),
        ((33, 16, 46), BFLOAT16, "columns rows"),
        ((97, 67, 101), "float16", "rows rows"),
        ((129, 129, 129), "float16", "rows rows"),
        ((9, 601, 17), "float16", "rows columns"),
    ],
)
def test_small_takes_runs_from_any_address(target, sizes, dtype, layouts):
    """The NaNs lie just past other rows and matrices, where whole vectors and tiles read."""
    (m, k, n), small = sizes, target.using(Small())
    values = [random_values((9, *x), dtype, i) for i, x in enumerate(((m, k), (k, n), (m, n)))]
    a, b, out = map(laid_out, values, (*layouts.split(), "rows"))
    a[1::3, 0, 0] = b[2::3, 0, 0] = np.nan
    for first in range(8 if m < 64 else 2):
        count = 9 - max(first, 5)
        small.check(a[first:][:count], b[first * 3 % 5 :][:count], out[first:][:count], alpha=-2)


@kernels
def test_small_gives_a_block_many_groups(target):
    count = 1501 if target.device == "emulator" else 100_001
    a, b = random_values((count, 5, 7), "float16"), random_values((count, 7, 11), "float16", 1)
    target.using(Small()).check(a, b)


@pytest.mark.parametrize("layout", ["padded", "odd", "reversed", "batch-last"])
@pytest.mark.parametrize("which", range(3))
def test_small_refuses_a_batch_that_is_not_one_run(layout, which):
    arrays = [random_values((3, 9, 9), "float16") for _ in range(3)]
    assert EMULATOR.using(Small()).accepts(*arrays)
    arrays[which] = laid_out(arrays[which], layout)
    assert not EMULATOR.using(Small()).accepts(*arrays)


@kernels
@pytest.mark.parametrize("dtype", ["int8", "float16", "int32", "complex128"])
@pytest.mark.parametrize("layout", ["rows", "odd"])
def test_outer_stores_rows_of_any_length(target, dtype, layout):
    for m, n in [(1, 1), (2, 7), (1, 1001), (700, 3), (157, 237), (300, 518), (45, 1024)]:
        a, b = random_values((3, m, 3), dtype), random_values((3, 3, n), dtype, 1)
        out = laid_out(random_values((3, m, n), dtype, 2), layout)
        target.using(Outer()).check(a, b, out, beta=2)


@kernels
@pytest.mark.parametrize(
    ("dtype", "k"), [("int8", 1), ("float16", 4), ("float32", 2), ("int32", 8), ("bfloat16", 7)]
)
def test_outer_runs_on_into_the_next_row_from_any_address(target, dtype, k):
    for m, n in [(1, 9), (3, 9), (33, 15), (601, 63), (70, 1001)]:  # Matrices start anywhere.
        a, b = random_values((9, m, k), dtype), random_values((9, k, n), dtype, 1)
        target.using(Outer()).check(a, b)


@kernels
@pytest.mark.parametrize("layout", ["padded", "padded-columns", "odd"])
@pytest.mark.parametrize(
    ("m", "k", "n"), [(7, 70001, 1), (1001, 1003, 1), (8, 9001, 8), (301, 1, 403), (13, 300, 1501)]
)
def test_skinny_shapes(target, m, k, n, layout):
    a, b = random_operands(m, k, n, "int32")
    target.using(Skinny()).check(laid_out(a, layout), laid_out(b, layout))


@kernels
@pytest.mark.parametrize("dtype", ["int8", "float16"])
@pytest.mark.parametrize(("a_shape", "b_shape"), [((70, 1001), (1001,)), ((131,), (131, 1003))])
def test_skinny_reads_unaligned_narrow_elements_by_words(target, dtype, a_shape, b_shape):
    a, b = random_values(a_shape, dtype), random_values(b_shape, dtype, 1)
    target.using(Skinny()).check(laid_out(a, "odd"), laid_out(b, "odd"))


@on(CUDA)
def test_a_broadcast_over_several_axes_is_never_expanded(target, cupy):
    a, b = (
        cupy.random.rand(4096, 256, 1, 100, dtype="f"),
        cupy.random.rand(256, 100, 100, dtype="f"),
    )
    plan = target.call(matmill.plan, a, b)
    assert plan.scratch_bytes <= 64 << 20
    expected = a[-1].get().astype("d") @ b.get().astype("d")
    np.testing.assert_allclose(plan()[-1].get(), expected, rtol=2e-6)


@pytest.mark.parametrize(
    "make",
    [
        lambda: General(tile=8),
        lambda: Fused(tile=(1, 1)),
        lambda: Mma(tile=32),
        lambda: Wgmma(tile=(1, 1)),
        lambda: Skinny(splits=0),
    ],
)
def test_an_impossible_setting_names_the_possible_ones(make):
    with pytest.raises(ValueError, match="is not possible: use "):
        make()


@on(CUDA.using("cublas"))
@pytest.mark.parametrize("dtype", ["float16", "complex128"])
@pytest.mark.parametrize("layout", ["columns", "odd"])
def test_cublas_takes_a_batch_that_shares_b_as_one_tall_matrix(target, dtype, layout):
    a, b = laid_out(random_values((301, 3, 515), dtype), layout), random_values((515, 259), dtype)
    plan = target.call(matmill.plan, target.put(a).array, target.put(b).array)
    assert plan._job.choice.panels[0].program.gemm.sizes == (903, 259, 515, 1)
    target.check(a, b, random_values((301, 3, 259), dtype, 2), alpha=2, beta=-1)


@pytest.mark.emulator
@pytest.mark.parametrize("dtype", ["float16", "float64", "complex64", "complex128"])
def test_what_cublas_cannot_read_is_packed_unchanged(dtype):
    a, b = laid_out(random_values((9, 20), dtype), "stepped"), random_values((20, 7), dtype)
    problem = make_request(NUMPY.describe(a), NUMPY.describe(b), None, DEFAULTS).problem()
    program = choose_for_gpu(problem, H100, Cublas()).panels[0].program
    scratch = np.zeros(program.scratch_bytes, np.uint8)
    call = CALL.pack(a.ctypes.data, b.ctypes.data, 0, scratch.ctypes.data, b"")
    open_emulator().load(program.launches)(call, 0)
    packed = program.gemm.operands[0]
    strides = packed.pitch * a.itemsize, a.itemsize
    assert (np.ndarray(a.shape, dtype, scratch, packed.offset, strides) == a).all()


@on(EMULATOR.using(General(64, 1)), CUDA.using(General(64, 1)))
def test_a_block_takes_tile_after_tile_where_the_grid_is_too_small(
    target, monkeypatch, fresh_plans
):
    monkeypatch.setattr(launches, "MOST_BLOCKS", 2)
    target.check(random_values((130, 40), "int32"), random_values((40, 131), "int32", 1))


@kernels
@pytest.mark.parametrize("splits", [1, 3])
def test_skinny_takes_a_batch_first_where_it_shares_the_large_operand(target, splits):
    a, b = random_values((700, 300), "int32"), random_values((5, 300, 2), "int32", 1)
    target.using(Skinny(splits)).check(a, b)
    target.using(Skinny(splits)).check(b.mT, a.T)


@kernels
@pytest.mark.parametrize("b_dtype", ["int8", "uint8"])
@pytest.mark.parametrize(("m", "n"), [(2, 1), (1, 2), (2, 2), (2, 4), (6, 2)])
@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_a_pair_of_bytes_is_not_taken_for_one_factor(target, layout, m, n, b_dtype):
    """NVRTC makes a dp2a of a sum of two, and would feed it the 16-bit words that hold them."""
    a, b = random_values((70, m, 2), "int8"), random_values((2, n), b_dtype, 1)
    target.using(Tiny()).check(laid_out(a, layout), b, dtype="int32")


@kernels
@pytest.mark.parametrize("strategy", [Tiny(), Skinny(), Outer()], ids=str)
def test_bytes_that_are_cast_to_bool_do_not_cancel(target, strategy):
    a, b = random_values((70, 4, 4), "int8", bits=2), random_values((70, 4, 4), "int8", 1, bits=2)
    target.using(strategy).check(a, b, dtype="bool", casting="unsafe")
