"""Dask arrays in, a lazy Dask array out."""

import os

import numpy as np
import pytest
from support import (
    BFLOAT16,
    CPU,
    EMULATOR,
    STAGED,
    assert_product,
    on,
    random_operands,
    random_values,
)

import matmill

da = pytest.importorskip("dask.array")


def product(a, b, chunks=(4, 3), **options):
    """The operands' chunks do not line up."""
    x, y = (da.from_array(z, size) for z, size in zip((a, b), chunks, strict=True))
    lazy = matmill.matmul(x, y, **options)
    result = np.asarray(lazy.compute(scheduler="synchronous"))
    assert (type(lazy), lazy.shape, lazy.dtype) == (da.Array, result.shape, result.dtype)
    return result


@pytest.mark.parametrize("chunks", [(4, 3), (-1, -1)], ids=["cut", "whole"])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("bool", {}),
        ("int8", {}),
        ("int8", {"dtype": "int32", "alpha": -3}),
        (">i4", {}),
        ("float16", {"alpha": 0.3}),
        ("float32", {"dtype": "float16"}),
        (BFLOAT16, {}),
        ("complex64", {"alpha": 1j}),
    ],
    ids=str,
)
def test_types_do_not_depend_on_chunks(dtype, options, chunks):
    a, b = (x.astype(dtype) for x in random_operands(5, 23, 4, np.dtype(dtype).newbyteorder("=")))
    assert_product(product(a, b, chunks, **options), a, b, **options)


@pytest.mark.parametrize(
    "shapes",
    [
        ((9,), (9,)),
        ((9,), (5, 9, 4)),
        ((5, 1, 2, 6), (4, 6, 2)),
        ((5, 0), (0, 4)),
        ((0, 5), (5,)),
    ],
    ids=str,
)
def test_shapes(shapes):
    a, b = (random_values(shape, "int32") for shape in shapes)
    assert_product(product(a, b), a, b)


@on(CPU, STAGED)
def test_halves_are_summed_in_float32(target):
    a = np.repeat(np.float16([60_000, 1, -60_000]), [8, 3, 8])
    assert product(a, np.ones_like(a), device=target.device) == 3


@pytest.mark.parametrize(("dtype", "m"), [("int8", 127), ("int64", 2**63 - 25), ("bool", 2)])
def test_a_modulus(dtype, m):
    a, b = random_operands(5, 23, 4, dtype)
    result = product(a, b, modulus=m)
    assert result.dtype == dtype
    assert (result == (a.astype(object) @ b.astype(object)) % m).all()


@on(CPU, STAGED)
@pytest.mark.parametrize(("large", "factor"), [(2**60, 1), (2**62 + 12345, -(2**40) - 77)])
def test_a_large_partial_sum_is_no_overflow(target, large, factor):
    a = np.repeat(np.int64([large, 5, -large]), [40, 1, 40])
    b = np.full_like(a, factor)
    assert product(a, b, overflow="raise", alpha=3, device=target.device) == 15 * factor


def test_the_top_of_uint64_fits():
    a = np.uint64([2**63, 0, 0, 0, 2**63 - 1])
    assert product(a, np.ones_like(a), overflow="raise") == 2**64 - 1


@on(CPU, STAGED)
@pytest.mark.parametrize(("dtype", "value"), [("int8", 4), ("int64", 2**30)])
def test_overflow_names_the_element_in_the_whole(target, dtype, value):
    a, b = np.ones((6, 8), dtype), np.ones((8, 5), dtype)
    a[5], b[:, 4] = value, value
    with pytest.raises(OverflowError, match=rf"element \[5, 4\] is {8 * value**2}, .* {dtype};"):
        product(a, b, overflow="raise", device=target.device)


def test_nothing_is_computed_until_asked_and_numpy_mixes_in():
    calls = []
    x = da.ones((4, 4), chunks=2).map_blocks(lambda z: calls.append(1) or z, meta=np.empty((0, 0)))
    lazy = [matmill.matmul([1, 2, 3, 4], x, alpha=alpha) for alpha in (1, 2)]
    assert not calls
    assert [list(z) for z in da.compute(*lazy, scheduler="synchronous")] == [[10] * 4, [20] * 4]


def test_mistakes_are_refused_at_once():
    x = da.ones((4, 4), chunks=2)
    with pytest.raises(TypeError, match="no out= or beta="):
        matmill.matmul(x, x, np.ones((4, 4)), beta=1)
    with pytest.raises(TypeError, match="no stream="):
        matmill.matmul(x, x, stream=0)
    with pytest.raises(ValueError, match=r"shapes \(4, 4\) and \(3, 4\)"):
        matmill.matmul(x, x[1:])
    with pytest.raises(ValueError, match="unknown device"):
        matmill.matmul(x, x, device="tpu")
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        matmill.matmul(x, x[x[0] > 0])


@on(CPU, STAGED)
def test_two_worker_processes_and_one_that_dies(target, tmp_path):
    distributed = pytest.importorskip("distributed")
    a, b = random_operands(30, 50, 20, "int8")
    x, y = da.from_array(a, ((7, 23), (1, 30, 19))), da.from_array(b, ((26, 24), (15, 5)))
    died = tmp_path / "died"

    def die_once(block, block_id=None):
        if block_id == (1, 2) and not died.exists():
            died.touch()
            os._exit(1)
        return block

    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            # Even with no dashboard, the scheduler would serve its status on a fixed port.
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            local_directory=tmp_path,
        ) as cluster,
        distributed.Client(cluster),
    ):
        with pytest.raises(OverflowError, match="does not fit int8"):
            matmill.matmul(x, y, overflow="raise", device=target.device).compute()
        fragile = x.map_blocks(die_once, meta=x._meta)
        assert_product(matmill.matmul(fragile, y, device=target.device).compute(), a, b)
    assert died.exists()


@pytest.mark.parametrize("dtype", ["int32", "float16", "bool"])
def test_sizes_that_dask_does_not_know(dtype):
    a, w = random_operands(11, 6, 6, dtype)
    keep = np.arange(11) % 4 > np.arange(11) % 3
    kept, x = a[keep], da.from_array(a, 3)[da.from_array(keep, 3)]
    assert_product(matmill.matmul(x, w).compute(), kept, w)
    assert_product(matmill.matmul(x, w[0]).compute(), kept, w[0])
    assert_product(matmill.matmul(w, x.T).compute(), w, kept.T)
    assert_product(matmill.matmul(x.T, x).compute(), kept.T, kept)
    assert_product(matmill.matmul(x[:, None], w).compute(), kept[:, None], w)
    assert_product(
        matmill.matmul(x[:, None], x[..., None]).compute(), kept[:, None], kept[..., None]
    )
    assert_product(matmill.multi_dot([x, np.eye(6, dtype=dtype), w]).compute(), kept, w)


def test_unknown_sizes_that_turn_out_wrong_are_errors():
    x = da.full((4, 2, 2), 100, dtype="int8", chunks=2)
    some, others = (
        x[da.from_array(np.array(keep) > 0, 2)] for keep in ([1, 0, 1, 1], [1, 1, 0, 1])
    )
    with pytest.raises(ValueError, match="do not match"):
        matmill.matmul(some, others).compute()
    with pytest.raises(OverflowError, match="is 20000, which does not fit int8"):
        matmill.matmul(some, some, overflow="raise").compute()


@on(EMULATOR, STAGED)
@pytest.mark.parametrize("options", [{}, {"modulus": 2**31 - 1}], ids=str)
def test_blocks_are_multiplied_on_the_device_named(target, options):
    a, b = random_operands(20, 30, 10, "int32")
    true = a.astype(object) @ b.astype(object)
    expected = true % options.get("modulus", 2**32)
    result = product(a, b, (11, 16), device=target.device, strategy="general", **options)
    np.testing.assert_array_equal(result.view(np.uint32), expected)


@pytest.mark.parametrize("chunks", [((0, 1), (3,)), ((1,), (0, 3, 0))])
def test_empty_chunks_beside_an_axis_of_one(chunks):
    row = da.from_array(np.array([[1, 2, 3]]), chunks)
    assert matmill.matmul(row, row.T).compute().tolist() == [[14]]
    assert matmill.matmul(row.T, row).compute().tolist() == [[1, 2, 3], [2, 4, 6], [3, 6, 9]]
