"""What only PyTorch's tensors have: lazy flags, version counts, and subclasses with no memory."""

import numpy as np
import pytest
from support import assert_product, random_operands, to_numpy

import matmill
from matmill.arrays import library_of


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def tensors(torch, device):
    """Two random square tensors."""
    return lambda dtype: [torch.tensor(x, device=device) for x in random_operands(9, 9, 9, dtype)]


def test_the_result_is_a_tensor_on_the_same_device(torch, tensors):
    a, b = tensors("int8")
    result = matmill.matmul(a, b, dtype=torch.int32)
    assert (type(result), result.device) == (torch.Tensor, a.device)
    assert_product(to_numpy(result), to_numpy(a), to_numpy(b), dtype="int32")
    dot = matmill.matmul(a[0], b[0])
    assert type(dot) is torch.Tensor
    assert_product(to_numpy(dot), to_numpy(a[0]), to_numpy(b[0]))


def test_a_cpu_tensor_with_a_numpy_array_gives_a_tensor(torch):
    for pair in ((np.eye(2), torch.eye(2)), (torch.eye(2), [[1, 0], [0, 1]])):
        assert matmill.matmul(*pair).equal(torch.eye(2, dtype=torch.float64))


def test_lazy_conjugates_and_negations_are_resolved(tensors):
    z, w = tensors("complex64")
    # Each follows a plain call of the same layout, whose plan it must not simply reuse.
    for a, b in ((z, w), (z.conj(), w), (z, w.conj()), (z.imag, w.real), (z.conj().imag, w.real)):
        assert_product(to_numpy(matmill.matmul(a, b)), to_numpy(a), to_numpy(b))


def test_a_lazily_conjugated_out(tensors):
    z, w = tensors("complex64")
    for a, b, out in ((z, w, w.clone().conj()), (z.real, w.real, w.clone().conj().imag)):
        old = to_numpy(out).copy()
        assert matmill.matmul(a, b, out, beta=2) is out
        assert_product(to_numpy(out), to_numpy(a), to_numpy(b), old, beta=2)


def test_resolving_a_conjugate_does_not_expand_a_broadcast(tensors):
    z, w = tensors("complex64")
    repeated = z.expand(5, 9, 9).conj()
    assert library_of(repeated).plain(repeated).stride() == (0, 9, 1)
    assert_product(to_numpy(matmill.matmul(repeated, w)), to_numpy(repeated), to_numpy(w))


def test_a_misaligned_out_is_written(torch):
    out = torch.frombuffer(bytearray(17), dtype=torch.float32, offset=1).view(2, 2)
    matmill.matmul(torch.ones(2, 3), torch.ones(3, 2), out)
    assert out.tolist() == [[3, 3], [3, 3]]


def test_out_is_refused_where_a_gradient_would_be_lost(torch, tensors):
    a, b = tensors("float32")
    out, tracked = torch.zeros_like(a), torch.nn.Parameter(a.clone())
    matmill.matmul(a, b, a.clone())
    for arrays in ((tracked, b, out), (a, b.clone().requires_grad_(), out), (a, b, tracked)):
        with pytest.raises(RuntimeError, match=r"out= cannot.*requires a gradient"):
            matmill.matmul(*arrays)
    with pytest.raises(RuntimeError, match="takes no out="):
        matmill.matmul_each([a, tracked], b, [out, out.clone()])
    assert not out.any()
    with torch.no_grad():
        assert matmill.matmul(tracked, b, out).equal(matmill.matmul(a, b))


def test_autograd_notices_that_out_was_overwritten(tensors):
    a, b = tensors("float32")
    saved = b.clone()
    loss = (a.clone().requires_grad_() * saved).sum()
    matmill.matmul(a, b, saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tensors_that_cannot_be_multiplied(torch, device):
    class Wrapper(torch.Tensor):
        """As distributed and quantised tensors are made."""

        @classmethod
        def __torch_dispatch__(cls, *arguments, **keywords):
            raise NotImplementedError

    plain = torch.ones(2, 2, device=device)
    matmill.matmul(plain, plain)
    for tensor, message in (
        (plain.to_sparse(), r"sparse.*to_dense\(\)"),
        (torch.masked.masked_tensor(plain, plain > 0), "would ignore the mask"),
        (plain.to(torch.float8_e5m2), "cannot multiply torch.float8_e5m2"),
        (torch.Tensor._make_wrapper_subclass(Wrapper, (2, 2), device=device), "a plain tensor"),
    ):
        for _ in range(2):  # The second call would find whatever the first had cached.
            with pytest.raises(TypeError, match=message):
                matmill.matmul(tensor, tensor)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_list_is_not_taken_for_an_earlier_one_of_the_same_shapes(torch, tensors):
    z, w = tensors("complex64")
    for second in (w, w.clone(), w.T, w.conj(), w.to(torch.complex128), z, w[:5], w):
        results = matmill.matmul_each([z, second], z)
        assert_product(to_numpy(results[1]), to_numpy(second), to_numpy(z))
    nested = torch.nested.nested_tensor([w.real[0], w.real[1]])
    with pytest.raises(TypeError, match="dense arrays"):
        matmill.matmul_each([z, nested], z)


def test_options_of_numpys_types_pass_through_autograd(torch):
    x = torch.ones(2, 2, requires_grad=True)
    options = {"memory_limit": np.float64(1e9), "precision": np.str_("highest"), "alpha": 2**70}
    matmill.matmul(x, x, **options).sum().backward()
    assert (x.grad == 2.0**72).all()
    with pytest.raises(ValueError, match="unknown strategy"):
        matmill.matmul(x, x, strategy=matmill.strategies.Blas)
