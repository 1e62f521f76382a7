"""The functions that also use an array's own library, on elements that it cannot address."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from support import CPU, CUDA, laid_out, on, poisoned, random_values, to_numpy

import matmill
from matmill.arrays.misaligned import realigned

CALLS = {
    "folded batch": lambda xp, a, **out: xp.einsum("cmk,kn->cmn", a, a[0], **out),
    "permuted": lambda xp, a, **out: xp.einsum("ijk,lkm->limj", a, a, **out),
    "transposed K": lambda xp, a, **out: xp.einsum("ijk,kjl->il", a, a, **out),
    "elementwise": lambda xp, a, **out: xp.einsum("ijk,ijk->ijk", a, a, **out),
    "sum": lambda xp, a, **out: xp.einsum("ijk->ik", a, **out),
    "diagonal": lambda xp, a, **out: xp.einsum("iij->ij", a, **out),
    "first power": lambda xp, a, **out: (np.linalg if xp is np else xp).matrix_power(a, 1, **out),
}


@on(CPU, CUDA)
@pytest.mark.parametrize("dtype", ["int32", "float64"])
@pytest.mark.parametrize("name", CALLS)
def test_misaligned_operands_and_results(target, name, dtype):
    values = random_values((5, 5, 5), "int32", bits=6).astype(dtype)
    call, a = CALLS[name], target.put(laid_out(values, "misaligned"))
    expected = call(np, values)
    out = target.put(laid_out(poisoned(expected.shape, dtype), "misaligned"))
    assert call(matmill, a.array, out=out.array) is out.array
    np.testing.assert_array_equal(out.read(), expected)
    np.testing.assert_array_equal(to_numpy(call(matmill, a.array)), expected)
    a.assert_untouched()


@on(CPU, CUDA)
@pytest.mark.parametrize("name", CALLS)
def test_a_misaligned_broadcast_is_read_but_not_written(target, name):
    values = random_values((1, 5, 5), "int32", bits=6).astype("float64")
    call, values = CALLS[name], np.broadcast_to(laid_out(values, "misaligned"), (5, 5, 5))
    a, expected = target.put(values).array, call(np, values)
    np.testing.assert_array_equal(to_numpy(call(matmill, a)), expected)
    first = laid_out(poisoned(expected[:1].shape, "float64"), "misaligned")
    out = target.put(as_strided(first, expected.shape, (0, *first.strides[1:])))
    with pytest.raises(ValueError, match="out is a broadcast view"):
        call(matmill, a, out=out.array)
    out.assert_untouched()


@on(CUDA)
def test_a_misaligned_broadcast_is_not_expanded(target):
    row = laid_out(np.arange(4.0)[None], "misaligned")
    copy = realigned(target.put(np.broadcast_to(row, (1000, 4))).array)
    assert copy.strides == (0, 8)
    np.testing.assert_array_equal(to_numpy(copy[-1]), np.arange(4.0))
