"""After `enable()`, PyTorch's own products mean what they did, and take more types."""

import concurrent.futures
import copy
import weakref

import pytest
from support import output_of, python_process

import matmill

torch = pytest.importorskip("torch")

from matmill.frameworks import torch_drop_in  # noqa: E402

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
OPERATORS = [
    "__rmatmul__",
    "matmul",
    "mm",
    "bmm",
    "addmm",
    "baddbmm",
    "mv",
    "addmv",
    "dot",
    "vdot",
    "einsum",
    "tensordot",
    "nn.functional.linear",
    "linalg.multi_dot",
]


@pytest.fixture
def taken(monkeypatch):
    """Enables it, and lists the types of the products that matmill runs."""
    types, write = [], torch_drop_in._write
    monkeypatch.setattr(
        torch_drop_in, "_write", lambda a, *x: types.append(a.dtype) or write(a, *x)
    )
    matmill.enable()
    yield types
    matmill.disable()


@pytest.fixture
def eager(taken, monkeypatch):
    """And takes every product that it can, however small."""
    monkeypatch.setattr(torch_drop_in, "_FEWEST_ELEMENTS", 0)
    monkeypatch.setattr(torch_drop_in, "_FEWEST_CPU_MULTIPLICATIONS", 0)
    monkeypatch.setattr(torch_drop_in, "_is_clearly_faster", lambda *x: True)
    return taken


def operator_infos(name):
    from torch.testing._internal.common_methods_invocations import op_db

    return [x for x in op_db if x.name == name]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", OPERATORS)
def test_pytorchs_own_samples(name, device, eager):
    dtypes = [torch.int32, *[torch.float32, torch.complex128] * (device == "cuda")]
    for info, dtype in ((x, y) for x in operator_infos(name) for y in dtypes):
        for made in info.sample_inputs("cpu", dtype if dtype.is_complex else torch.float32):
            sample = made.transform(lambda x, y=dtype: (3 * x).to(y) if torch.is_tensor(x) else x)
            if not (dtype.is_floating_point or dtype.is_complex):
                sample.kwargs |= {
                    x: int(3 * sample.kwargs[x]) for x in {"alpha", "beta"} & {*sample.kwargs}
                }
            moved = sample.transform(lambda x: x.to(device) if torch.is_tensor(x) else x)
            matmill.disable()
            expected = info(sample.input, *sample.args, **sample.kwargs)
            matmill.enable()
            results = [info(moved.input, *moved.args, **moved.kwargs)]
            if info.supports_out:
                results.append(
                    info(moved.input, *moved.args, **moved.kwargs, out=results[0].new_empty(0))
                )
            if info.inplace_variant and moved.input.shape == expected.shape:
                results.append(
                    info.inplace_variant(moved.input.clone(), *moved.args, **moved.kwargs)
                )
            for result in results:
                torch.testing.assert_close(
                    result.cpu(),
                    expected,
                    atol=1e-3,
                    rtol=1e-5 * dtype.is_floating_point,
                    equal_nan=True,
                )
    assert set(eager) == set(dtypes)


@pytest.mark.parametrize("device", DEVICES)
def test_pytorchs_own_errors(device, eager):
    def ones(*shape, dtype=torch.int32):
        return torch.ones(shape, dtype=dtype, device=device)

    calls = [
        lambda: ones(2, 3) @ ones(4, 2),
        lambda: ones(2, 3) @ ones(3, 2, dtype=torch.int64),
        lambda: torch.mm(ones(2, 3), ones(3)),
        lambda: torch.bmm(ones(1, 2, 3), ones(2, 3, 2)),
        lambda: torch.dot(ones(2), ones(3)),
        lambda: torch.addmm(ones(3), ones(2, 3), ones(3, 2)),
        lambda: ones(1, 2).addmm_(ones(2, 3), ones(3, 2)),
        lambda: torch.mm(ones(2, 3), ones(3, 2), out=ones(2, 2, dtype=torch.int64)),
    ]
    for call in calls:
        messages = []
        for switch in (matmill.disable, matmill.enable):
            switch()
            with pytest.raises(RuntimeError) as caught:
                call()
            messages.append(str(caught.value))
        assert messages[0] == messages[1]


@pytest.mark.parametrize("device", DEVICES)
def test_what_pytorch_refuses(device, taken):
    edges = (torch.rand(2, 30, 30) < 0.1).to(device)
    a, counts = edges[0], edges.cpu().long()
    reach = (counts @ counts > 0).to(device)
    assert torch.equal(edges @ edges, reach)
    assert torch.equal(torch.addmm(a, a, a), reach[0] | a)
    assert torch.equal(a @ a[:, 0], reach[0, :, 0])
    assert torch.equal(
        torch.linalg.matrix_power(counts.to(device), 9).cpu(), torch.linalg.matrix_power(counts, 9)
    )
    assert torch.equal(torch.vmap(torch.mm)(edges, edges), reach)
    unsigned = edges.to(torch.uint32)
    assert torch.equal((unsigned @ unsigned).cpu().long(), counts @ counts)
    with concurrent.futures.ThreadPoolExecutor() as threads, torch.inference_mode():
        assert all(torch.equal(x, reach) for x in threads.map(torch.bmm, [edges] * 8, [edges] * 8))
    with pytest.warns(UserWarning, match="resized"):
        assert torch.equal(torch.mm(a, a, out=a.new_ones(3)), reach[0])


def test_an_operand_may_be_the_result(eager):
    a = torch.arange(9).reshape(3, 3)
    expected = a.numpy() @ a.numpy() + 1
    assert (torch.addmm(torch.ones_like(a), a, a, out=a).numpy() == expected).all()


def test_other_tensors_are_left_to_pytorch(eager):
    a = torch.eye(3, dtype=torch.int64)
    assert torch.equal(a.to_sparse() @ a, a)
    assert (a.to("meta") @ a.to("meta")).is_meta
    assert (a.float() @ a.float()).dtype == torch.float32
    assert eager == []


def test_only_enabling_changes_pytorch():
    script = """
        import torch
        before = torch._C._dispatch_dump("aten::mm")
        import matmill

        def state():
            try:
                a @ a
            except RuntimeError:
                return "off" if torch._C._dispatch_dump("aten::mm") == before else "changed"
            return "on"

        a = torch.eye(2, dtype=torch.bool)
        matmill.disable()
        print(state())
        with matmill.enable():
            with matmill.enable():
                print(state())
            print(state())
        print(state())
        matmill.enable(), matmill.enable()
        print(state())
        matmill.disable()
        print(state())
    """
    assert output_of(python_process(script)).split() == ["off", "on", "on", "off", "on", "off"]


@pytest.mark.gpu
def test_floats_are_taken_only_where_that_is_faster(taken):
    small, large = (torch.randn(n, n, device="cuda") for n in (64, 4096))
    small @ small, large.bfloat16() @ large.bfloat16()
    with torch.autocast("cuda"):
        assert (large @ large).dtype == torch.float16
    torch.set_float32_matmul_precision("high")
    try:
        large @ large
    finally:
        torch.set_float32_matmul_precision("highest")
    assert taken == []
    result = large @ large
    assert taken == [torch.float32] * (torch.cuda.get_device_capability() == (9, 0))
    assert matmill.verify(large, large, result)


@pytest.mark.gpu
def test_graphs_and_compiled_code(taken):
    a = torch.randint(-99, 99, (300, 300), device="cuda")
    compiled = torch.compile(lambda x: x @ x + 1, fullgraph=True)
    assert torch.equal(compiled(a).cpu(), a.cpu() @ a.cpu() + 1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = a @ a
    a += 1
    graph.replay()
    assert torch.equal(result.cpu(), a.cpu() @ a.cpu())


@pytest.mark.gpu
def test_a_transformer_agrees(eager):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(
        256, 4, 512, 0, "gelu", batch_first=True, device="cuda"
    )
    tokens = torch.randn(8, 128, 256, device="cuda")

    def step(model):
        (output := model(tokens)).sin().sum().backward()
        return [output, *(x.grad for x in model.parameters())]

    ours = step(copy.deepcopy(layer))
    assert len(eager) >= 11
    matmill.disable()
    torch.testing.assert_close(ours, step(layer), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_parameters_and_subclasses(device):
    script = f"""
        import torch, matmill
        class Kind(torch.Tensor): pass
        matmill.enable()
        for dtype, side in ((torch.int64, 170), (torch.float32, 2048)):
            a = torch.ones(side, side, dtype=dtype, device="{device}")
            weight = torch.nn.Parameter(a, requires_grad=dtype.is_floating_point)
            out = a.new_empty(0).as_subclass(Kind)
            results = a @ weight, a @ a.as_subclass(Kind), torch.mm(a, a, out=out)
            print([(type(x).__name__, bool((x == side).all())) for x in results], len(out) == side)
    """
    line = "[('Tensor', True), ('Kind', True), ('Kind', True)] True"
    assert output_of(python_process(script)).splitlines() == [line] * 2


def test_a_compiled_function_that_falls_back_to_eager_code(taken):
    def walk(x):
        for _ in range(2):
            print(end="")  # A graph break in a loop.
            x = x @ x
        return x

    identity = torch.eye(300, dtype=torch.int32)
    assert torch.equal(torch.compile(walk, backend="eager")(identity), identity)
    assert taken == [torch.int32] * 2


def test_what_pytorch_takes_or_refuses_it_still_does(taken):
    a = torch.ones(170, 170, dtype=torch.int8)
    for scaling in ({"alpha": 300}, {"beta": -129}, {"alpha": 1e30}):
        with pytest.raises(RuntimeError, match="overflow"):
            torch.addmm(a, a, a, **scaling)
    nested = torch.nested.nested_tensor([a[:2, :2].long(), a[:3, :3].long()])
    assert [int(x[0, 0]) for x in torch.bmm(nested, nested).unbind()] == [2, 3]
    x = torch.ones(170, 170, dtype=torch.int64)
    assert (torch.addmm(x[0], x.clone(), x.clone(), out=x) == 171).all()
    assert taken == [torch.int64]


def test_blocks_may_overlap_as_they_do_in_threads():
    x = torch.eye(3, dtype=torch.bool)
    first, second = matmill.enable(), matmill.enable()
    first.__exit__()
    with second:
        assert torch.equal(x @ x, x)
    with pytest.raises(RuntimeError, match="not implemented"):
        x @ x


def test_a_hold_ends_once_and_nothing_keeps_it():
    x, stale = torch.eye(3, dtype=torch.bool), matmill.enable()
    matmill.disable()
    bare = weakref.ref(matmill.enable())
    assert bare() is None
    with matmill.enable(), (spent := matmill.enable()):
        pass
    spent.__exit__(), stale.__exit__()
    assert torch.equal(x @ x, x)
    matmill.disable()
