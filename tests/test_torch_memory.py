"""Tensors with no memory behind them, or with a meaning of their own, never reach a kernel."""

import functools
import runpy

import pytest

import matmill
from matmill.arrays import library_of

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*torch.jit")


@pytest.fixture(
    params=[
        pytest.param(("cpu", None), id="cpu"),
        pytest.param(("cpu", "emulator"), id="emulator", marks=pytest.mark.emulator),
        pytest.param(("cuda", None), id="cuda", marks=pytest.mark.gpu),
    ]
)
def place(request):
    """Where the tensors are, and `device=`."""
    return request.param


@pytest.fixture
def ones(place):
    return lambda *shape: torch.ones(shape or (4, 4), device=place[0])


@pytest.fixture
def products(place, ones):
    """The ways in for a 4×4 operand. Each has run, and left its plan for a tensor like it."""
    matmul = functools.partial(matmill.matmul, device=place[1])
    each = functools.partial(matmill.matmul_each, device=place[1])
    calls = [
        lambda x: matmul(x, ones()),
        lambda x: matmul(ones(), x),
        lambda x: matmul(x, x, ones()),
        lambda x: each([ones(), x], ones())[1],
        lambda x: each([x, x], x, [ones(), ones()])[1],
    ]
    for call in calls:
        assert (call(ones()) == 4).all()
    return calls


def resized(tensor, size):
    tensor.untyped_storage().resize_(size)
    return tensor


def short_of_memory(ones):
    views = [(ones(), 0), (ones(), 63), (ones(5, 4)[1:], 0), (ones(5, 4)[1:], 64)]
    return [resized(*x) for x in views]


def zero_tensors(ones):
    x = ones(5, 4).requires_grad_()
    (gradient,) = torch.autograd.grad(x.sgn().sum(), x)
    assert not gradient.data_ptr()
    return [gradient[:4], gradient[1:]]  # The second's pointer is 16.


def test_a_zero_tensor_is_zeros(ones, products):
    for zeros in zero_tensors(ones):
        for product in products:
            assert product(zeros).equal(0 * ones())
        assert matmill.matmul(zeros, ones() * torch.inf).isnan().all()
        with pytest.raises(RuntimeError, match="immutable"):
            matmill.matmul(ones(), ones(), zeros)


def test_the_gradient_of_sgn_passes_through(place, ones, products):
    a, b = ones().requires_grad_(), ones().requires_grad_()
    matmill.matmul(a, b, device=place[1]).sgn().sum().backward()
    assert a.grad.equal(0 * ones())
    assert b.grad.equal(0 * ones())


def test_a_storage_that_is_too_small_is_refused(place, ones, products):
    as_out = [
        lambda x: matmill.matmul(ones(), ones(), x, device=place[1]),
        lambda x: matmill.matmul_each([ones(), ones()], ones(), [ones(), x], device=place[1]),
        lambda x: matmill.matmul(x, ones().requires_grad_(), device=place[1]),
    ]
    for call in as_out:
        call(ones())
    for tensor in short_of_memory(ones):
        for call in products + as_out:
            with pytest.raises(ValueError, match=r"needs \d+ bytes, and its storage has"):
                call(tensor)


def test_a_storage_that_is_freed_before_the_backward_pass(ones):
    for shape in ((4, 4), (2, 4, 4)):
        a, b = ones(*shape).mT, ones().requires_grad_()
        loss = matmill.matmul(a, b).sum()
        resized(a, 0)
        with pytest.raises((ValueError, RuntimeError), match="storage"):  # PyTorch may see first.
            loss.backward()


def test_a_lazy_conjugate_whose_storage_was_freed(place, ones):
    a, b = ones().cfloat().conj().requires_grad_(), ones().cfloat()
    resized(a.detach(), 0)
    for product in (matmill.matmul, torch.vmap(matmill.matmul, (0, None))):
        with pytest.raises((ValueError, RuntimeError), match="storage"):  # PyTorch may see first.
            product(a, b, device=place[1])


def test_operands_can_still_be_freed(ones, products):
    tensor = ones()
    products[0](tensor)
    assert not resized(tensor, 0).untyped_storage().nbytes()


def test_a_restored_storage_and_an_empty_tensor_are_taken(ones, products):
    tensor = resized(resized(ones(), 0), 64).fill_(1)
    assert all((product(tensor) == 4).all() for product in products)
    empty = resized(ones(5, 4)[1:, :0], 0)
    assert matmill.matmul(empty, ones(0, 4)).equal(0 * ones())


def test_a_functional_wrapper(ones, products):
    for product in products:
        with pytest.raises(TypeError, match="no memory of its own"):
            product(torch._to_functional_tensor(ones()))
    for wrap in (torch.func.functionalize, lambda f: torch.vmap(torch.func.functionalize(f))):
        assert wrap(lambda x: matmill.matmul(x.clone().add_(1), ones()))(ones()).equal(8 * ones())


def test_a_tracer_sees_a_call_that_has_run_before(ones, products):
    from torch.fx.experimental.proxy_tensor import make_fx

    for product in (products[0], products[3]):
        for traced in (make_fx(product)(ones()), torch.jit.trace(product, ones())):
            assert traced(2 * ones()).equal(8 * ones())


def test_the_short_way_takes_only_tensors_with_memory():
    """It finds a plan by the signature, and then reads pointers unchecked."""
    from torch.utils.flop_counter import FlopCounterMode

    def ones(*shape):
        return torch.ones(shape or (4, 4))

    signature = library_of(ones()).signature_if_plain
    unfit = [*short_of_memory(ones), *zero_tensors(ones), torch._to_functional_tensor(ones())]
    unfit += [ones().refine_names("i", "j")] if hasattr(torch.Tensor, "names") else []
    unfit += [
        ones().requires_grad_(),
        ones().cfloat().conj().imag,
        ones().to_sparse(),
        ones().to("meta"),
    ]
    for _ in ("unseen", "seen"):
        assert [signature(tensor) for tensor in unfit] == [None] * len(unfit)
        assert signature(ones()) == signature(ones(5, 4)[1:]) is not None
        in_a_list = library_of(ones()).signatures_if_plain([ones(), *unfit, ones()])
        assert in_a_list == [signature(ones()), *[None] * len(unfit), signature(ones())]
        with torch.no_grad():
            assert signature(torch.nn.Parameter(ones())) == signature(ones())
        assert signature(ones().cfloat().conj()) != signature(ones().cfloat())
    with FlopCounterMode(display=False):
        assert signature(ones()) is None


@pytest.mark.parametrize("kind", ["meta", "fake"])
def test_tensors_without_values_get_such_a_result(kind):
    def make(*shape, **settings):
        if kind == "meta":
            return torch.empty(shape, device="meta", **settings)
        return mode.from_tensor(torch.empty(shape, **settings))

    def assert_is(result, *shape, dtype=torch.float32):
        assert (type(result), result.device) == (type(a), a.device)
        assert (result.shape, result.dtype) == (shape, dtype)

    mode = torch._subclasses.FakeTensorMode()
    a, b, out, tracked = make(2, 3), make(3, 3), make(2, 3), make(3, requires_grad=True)
    assert_is(matmill.matmul(a, b, dtype="float64", alpha=2), 2, 3, dtype=torch.float64)
    assert matmill.matmul(a, b, out, beta=1) is out
    assert_is(matmill.matmul_each([b, a], b)[1], 2, 3)
    assert_is(matmill.multi_dot([a, b, make(3)]), 2)
    assert_is(torch.autograd.grad(matmill.matmul(a, tracked).sum(), tracked)[0], 3)
    for exponent in (0, 1, 5) if kind == "meta" else (1, 5):
        assert_is(matmill.matrix_power(b, exponent), 3, 3)
    with pytest.raises(ValueError, match="mismatch in its core dimension"):
        matmill.matmul(a, a)


def test_meta_tensors_take_every_option():
    a, out = torch.empty(2, 3, 3, dtype=torch.int8, device="meta")
    assert matmill.matmul_each([a], a, [out], overflow="raise")[0] is out
    assert matmill.matrix_power(a, 1, out=out, modulus=7) is out
    for arrays in ((a, torch.ones(3, 3)), (a, a, torch.ones(3, 3))):
        with pytest.raises(ValueError, match=r"different devices \(cpu and meta\)"):
            matmill.matmul(*arrays)


class Tagged(torch.Tensor):
    """PyTorch's functions give their results this class."""


class InMetres(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        assert function is not torch.matmul, "the result would be in square metres"
        return super().__torch_function__(function, types, args, kwargs)


def test_a_subclass_is_kept_or_refused(ones, products):
    for product in (*products[:2], products[3]):
        for is_tracked in (False, True):
            tagged = product(ones().as_subclass(Tagged).requires_grad_(is_tracked))
            plain = product(torch.nn.Parameter(ones(), is_tracked))
            assert (type(tagged), type(plain)) == (Tagged, torch.Tensor)
            assert tagged.tolist() == plain.tolist() == [[4] * 4] * 4
            with pytest.raises(TypeError, match=r"InMetres.*as_subclass\(torch.Tensor\)"):
                product(ones().as_subclass(InMetres).requires_grad_(is_tracked))
    out = ones().as_subclass(Tagged)
    assert (matmill.matmul(ones(), ones(), out) == 4).all()
    with pytest.raises(TypeError, match="InMetres"):
        matmill.matmul(ones(), ones(), ones().as_subclass(InMetres))


@pytest.mark.skipif(not hasattr(torch.Tensor, "names"), reason="this PyTorch has no named tensors")
def test_named_tensors_are_refused(ones, products):
    for product in (*products[:2], products[3]):
        for is_tracked in (False, True):
            with pytest.raises((TypeError, RuntimeError), match=r"rename\(None\)"):
                product(ones().refine_names("i", "j").requires_grad_(is_tracked))


def test_a_missing_private_name_is_an_error(monkeypatch):
    from matmill.arrays import torch_private

    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.delattr(torch._C, "_cuda_getCurrentRawStream", raising=False)
    with pytest.raises(RuntimeError, match=r"needs torch._C._cuda_getCurrentRawStream.*upgrade"):
        runpy.run_path(torch_private.__file__)


def test_a_pair_that_was_seen_is_checked_again(place, ones):
    """Its guard knows nothing of addresses, or of whether gradients are on."""
    matmul = functools.partial(matmill.matmul, device=place[1])
    x, w = ones(), ones().requires_grad_()
    for _ in range(2):
        with torch.no_grad():
            assert not matmul(x, w).requires_grad
        assert matmul(x, w).requires_grad
    flat, strategy = ones(64 * 64 + 4).half(), None if place == ("cpu", None) else "fused"
    for start in (0, 0, 1, 4):
        shifted = flat[start : start + 64 * 64].view(64, 64)
        assert (matmul(shifted, ones(64, 64).half(), strategy=strategy) == 64).all()
