"""Gradients, `torch.func`, `torch.compile` and CUDA graphs, each against PyTorch's own matmul."""

import functools
import runpy
import warnings
from pathlib import Path

import numpy as np
import pytest
from support import output_of, python_process

import matmill
from matmill.options import Options
from matmill.strategies import General

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")

SHAPES = [
    ((2, 3), (3, 4)),
    ((3,), (3,)),
    ((3,), (2, 3, 2)),
    ((2, 2, 3), (3,)),
    ((2, 1, 2, 3), (3, 3, 1)),
    ((2, 1, 2, 1, 2), (1, 2, 1, 2, 2)),
    ((0, 2, 3), (3, 2)),
    ((2, 2, 0), (0, 3)),
]


@pytest.fixture
def tracked(torch):
    """Makes random tensors that require gradients."""
    torch.manual_seed(0)

    def make(*shapes, dtype="float64", device="cpu"):
        kind = getattr(torch, dtype)
        return [torch.randn(x, dtype=kind, device=device, requires_grad=True) for x in shapes]

    return make


@pytest.fixture
def compiled(torch):
    torch.compiler.reset()
    return functools.partial(torch.compile, fullgraph=True, backend="aot_eager")


@pytest.fixture
def assert_same(torch):
    """Of two functions' results, and their gradients."""

    def outcome(function, inputs):
        result = function(*inputs)
        weights = torch.arange(result.numel(), device=result.device).reshape(result.shape).cos()
        weights = weights * (1 + 2j) if result.is_complex() else weights
        return result, torch.autograd.grad(result, inputs, weights.to(result.dtype))

    return lambda ours, theirs, inputs: torch.testing.assert_close(
        outcome(ours, inputs), outcome(theirs, inputs)
    )


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_gradients_of_every_rank_and_broadcast(torch, tracked, assert_same, shapes):
    assert_same(matmill.matmul, torch.matmul, tracked(*shapes, dtype="complex128"))


@pytest.mark.parametrize(
    ("first", "second", "alpha"),
    [
        ("float64", "float64", -2),
        ("complex128", "complex128", 1 + 2j),
        ("float64", "complex128", 3j),
    ],
)
def test_gradcheck_in_both_modes_and_twice(torch, tracked, first, second, alpha):
    inputs = tracked((2, 1, 2), dtype=first) + tracked((2, 2), dtype=second)
    product = functools.partial(matmill.matmul, alpha=alpha)
    assert torch.autograd.gradcheck(product, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(product, inputs, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize(
    ("given", "dtype"), [("bfloat16", "float32"), ("float32", "float64"), ("float32", "complex64")]
)
def test_gradients_pass_through_dtype(torch, tracked, assert_same, given, dtype):
    dtype = getattr(torch, dtype)
    assert_same(
        lambda a, b: matmill.matmul(a, b, dtype=dtype, alpha=np.float32(2)),
        lambda a, b: 2 * (a.to(dtype) @ b.to(dtype)),
        tracked((2, 3, 4), (4, 2), dtype=given),
    )


def test_a_shared_operands_gradient_is_rounded_once(torch):
    a = torch.tensor([[[2048], [1]], [[-2048], [0]]], dtype=torch.float16)
    b = torch.ones(1, 1, dtype=torch.float16, requires_grad=True)
    matmill.matmul(a, b).sum().backward()
    assert b.grad.item() == 1


def test_the_other_operand_may_be_integers_or_no_tensor(torch, tracked, assert_same):
    counts = np.arange(6).reshape(3, 2)
    for b in (counts, counts.tolist(), torch.tensor(counts)):
        ours = functools.partial(lambda a, b: matmill.matmul(a, b), b=b)
        assert_same(ours, lambda a: a @ torch.tensor(counts).double(), tracked((2, 3)))


def test_matmul_each_keeps_gradients(torch, tracked, assert_same, compiled):
    def ours(a, b):
        return torch.cat(matmill.matmul_each([a.detach(), a[:1]], b, alpha=2))

    for function in (ours, compiled(ours)):
        inputs = tracked((2, 3), (3, 4))
        assert_same(function, lambda a, b: 2 * torch.cat([a.detach(), a[:1]]) @ b, inputs)


@pytest.mark.parametrize("shapes", SHAPES[:5], ids=str)
def test_vmap_over_either_operand_or_both(torch, tracked, assert_same, shapes):
    for axes in ((0, None), (None, -1), (-1, 0)):
        mapped = [{None: x, 0: (5, *x), -1: (*x, 5)}[i] for x, i in zip(shapes, axes, strict=True)]
        assert_same(
            *(torch.vmap(f, axes) for f in (matmill.matmul, torch.matmul)), tracked(*mapped)
        )


def test_vmap_does_not_take_a_scalar_for_a_vector(torch):
    with pytest.raises(ValueError, match="does not have enough dimensions"):
        torch.vmap(matmill.matmul)(torch.ones(3), torch.ones(3, 3))


@pytest.mark.parametrize("outer", ["jacfwd", "jacrev"])
@pytest.mark.parametrize("inner", ["jacfwd", "jacrev"])
def test_second_derivatives_by_torch_func(torch, tracked, outer, inner):
    def hessian(product):
        first = getattr(torch.func, inner)(lambda x: product(x, x.mT).sin().sum())
        return getattr(torch.func, outer)(first)(a)

    (a,) = tracked((2, 3))
    torch.testing.assert_close(hessian(matmill.matmul), hessian(torch.matmul))


def test_a_recorded_graph_never_loses_a_derivative(torch, tracked):
    from torch.fx.experimental.proxy_tensor import make_fx

    class Square(torch.nn.Module):
        def forward(self, x):
            return matmill.matmul(x, x)

    (x,) = tracked((2, 2))
    for graph in (make_fx(Square())(x), torch.export.export(Square(), (x,)).module()):
        assert torch.autograd.gradcheck(graph, x, check_forward_ad=True)
        with pytest.raises(RuntimeError, match="transform the function first"):
            torch.func.jvp(graph, (x,), (x,))


def test_the_first_call_of_all_may_be_compiled(torch):
    script = """
        import matmill, torch
        square = torch.compile(lambda x: matmill.matmul(x, x), fullgraph=True, backend="aot_eager")
        x = torch.full((2, 2), 3.0, requires_grad=True)
        square(x).sum().backward()
        matmill.matmul(x.detach(), x.detach())
        with torch.compiler.set_stance("fail_on_recompile"):
            print(square(x)[0, 0].item(), x.grad[0, 0].item())
    """
    assert output_of(python_process(script)) == "18.0 12.0"


def test_one_compilation_serves_every_size(torch, tracked, assert_same, compiled):
    product = compiled(matmill.matmul, dynamic=True)
    assert_same(product, torch.matmul, tracked((2, 3, 4), (4, 5)))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(product, torch.matmul, tracked((6, 7, 8), (8, 9)))


def test_a_compiled_call_follows_its_options(torch, compiled):
    a, out = torch.arange(4, dtype=torch.int8).reshape(2, 2) + 100, torch.ones(2, 2).int()
    product = compiled(lambda m, s: matmill.matmul(a, a, out, modulus=m, alpha=s, beta=1))
    for modulus, alpha in ((1009, 2), (1013, 3), (1013, 4)):
        expected = (alpha * a.int() @ a.int() + out) % modulus
        assert product(modulus, alpha) is out
        assert out.equal(expected)


def test_a_strategys_settings_reach_the_operator(torch):
    from matmill.frameworks.torch_options import decode, encode

    options = Options(strategy=matmill.strategies.HostLoop(inner=General(splits=2)))
    assert decode(encode(options)) == options


def test_a_node_of_a_graph_that_the_first_release_exported(torch):
    options = (
        "{'dtype': None, 'casting': 'same_kind', 'modulus': 7, 'overflow': 'wrap', "
        "'precision': 'highest', 'device': None, 'strategy': None, 'memory_limit': None}"
    )
    a = torch.arange(6).reshape(2, 3)
    matmill.matmul(a.to("meta"), a.T.to("meta"))  # It registers the operator.
    assert torch.ops.matmill.matmul(a, a.T, 2, options).equal(2 * a @ a.T % 7)


def test_a_compiled_function_may_plan(torch):
    planned = torch.compile(lambda x: matmill.plan(x, x)(), backend="eager")
    with warnings.catch_warnings(action="ignore"):  # Dynamo says what it cannot trace.
        assert planned(torch.ones(2, 2)).tolist() == [[2, 2], [2, 2]]


def test_transforms_can_be_compiled(torch, tracked, compiled):
    def per_row(product):
        return torch.vmap(torch.func.grad(lambda row: product(row, b).sin().sum()))

    a, b = tracked((2, 3), (3, 4))
    torch.testing.assert_close(compiled(per_row(matmill.matmul))(a), per_row(torch.matmul)(a))


def test_an_overflow_check_is_not_traced(torch, compiled):
    a = torch.ones(2, 2, dtype=torch.int32)
    with pytest.raises(RuntimeError, match="overflow='raise' reads values"):
        compiled(lambda: matmill.matmul(a, a, overflow="raise"))()


def test_the_example_learns(torch, capsys):
    runpy.run_path(Path(__file__).parent.parent / "examples" / "train.py", run_name="__main__")
    assert float(capsys.readouterr().out.partition("%")[0]) > 95


@pytest.mark.gpu
def test_on_a_gpu_after_a_plain_call_of_the_same_layout(torch, tracked, assert_same, compiled):
    inputs = tracked((3, 8, 8), (8, 8), device="cuda")
    plain = [x.detach() for x in inputs]
    matmill.matmul(*plain), matmill.matmul(plain[0][0], plain[1])
    for wrap in (lambda f: f, lambda f: torch.vmap(f, (0, None)), compiled):
        assert_same(wrap(matmill.matmul), torch.matmul, inputs)
    expected = torch.func.jvp(torch.matmul, (*plain,), (*plain,))
    for product in (matmill.matmul, torch.vmap(matmill.matmul, (0, None))):
        torch.testing.assert_close(torch.func.jvp(product, (*plain,), (*plain,)), expected)


@pytest.mark.gpu
def test_a_graph_of_both_passes_is_replayed_on_new_values(torch, tracked):
    def step(product):
        result = product(a, b)
        return result.detach(), torch.autograd.grad(result.sin().sum(), (a, b))

    a, b = tracked((3, 8, 8), (8, 8), device="cuda")
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        step(matmill.matmul)
    with torch.cuda.graph(graph, stream=side):
        ours = step(matmill.matmul)
    a.detach().normal_()
    graph.replay()
    torch.testing.assert_close(ours, step(torch.matmul))
