"""The functions that also use an array's own library, on elements that it cannot address."""

import numpy as np
import pytest
from support import CPU, CUDA, laid_out, on, poisoned, random_values, to_numpy

import matmill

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
