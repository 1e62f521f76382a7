"""The classic strategies on separate matrices, streams and managed memory, and from the device."""

import contextlib
import ctypes
import dataclasses
import sys
import types

import numpy as np
import pytest
from support import (
    CLASSIC,
    CUDA,
    EMULATOR,
    H100,
    STAGED,
    TORCH_CUDA,
    assert_product,
    dense_problem,
    laid_out,
    on,
    poisoned,
    product_shape,
    random_values,
    to_numpy,
)

import matmill
from matmill import planner
from matmill.classic import dynamic
from matmill.problem import Problem
from matmill.runtime.emulator import CARD
from matmill.runtime.emulator.device import Emulator
from matmill.runtime.program import BUFFERS, CALL
from matmill.strategies import Composite, General, HostLoop, PerElement, Streams

KERNELS = [name for name in CLASSIC if name != "batched"]
ON_CUBLAS = ["host-loop", "streams", "batched"]


def matrices(count, shape, dtype="float32", layout="rows", seed=0):
    return [laid_out(random_values(shape, dtype, seed + i), layout) for i in range(count)]


def check_each(target, a, b, old=None, **options):
    """`b` is a list, or one operand for all. With `old`, results are written over copies of it."""
    shared = isinstance(b, np.ndarray)
    x = [target.put(values).array for values in a]
    y = target.put(b).array if shared else [target.put(values).array for values in b]
    placed = [target.put(values) for values in old or ()]
    out = [place.array for place in placed] or None
    results = matmill.matmul_each(x, y, out, **target.options, **options)
    results = [place.read() for place in placed] or list(map(to_numpy, results))
    for i, result in enumerate(results):
        assert_product(result, a[i], b if shared else b[i], old and old[i], **options)
    assert len(results) == len(a)


@pytest.fixture
def queued(monkeypatch, fresh_plans):
    """What the emulator is asked to run, as if it had streams, and a cuBLAS for float32."""
    record, load = [], Emulator.load

    def recording(device, launches, gemm=None, likely=()):
        run = load(device, launches)

        def recorded(call, stream):
            names = [launch.kernel.name for launch in launches] + ["cublas"] * bool(gemm)
            scratch = CALL.unpack(call)[3]
            record.extend(types.SimpleNamespace(name=x, stream=stream, at=scratch) for x in names)
            run(call, stream)
            if gemm:
                pretend_cublas(gemm, call)

        return recorded

    def fork(device, stream, count):
        return contextlib.nullcontext(range(1, count + 1))

    monkeypatch.setattr(Emulator, "load", recording)
    monkeypatch.setattr(Emulator, "fork", fork)
    monkeypatch.setattr(Emulator, "start_cublas", lambda device: True)
    monkeypatch.setattr(Emulator, "gpu", dataclasses.replace(CARD, has_cublas=True))
    return record


def pretend_cublas(gemm, call):
    *addresses, scalars = CALL.unpack(call)
    alpha, beta = np.frombuffer(scalars, np.float32)[:8:4] if gemm.is_scaled else (1, 0)
    m, n, k, count = gemm.sizes

    def lines(x, index, shape):
        start = addresses[BUFFERS.index(x.buffer)] + x.offset
        if gemm.by_pointers:
            start = ctypes.c_uint64.from_address(start + 8 * index).value
        memory = (ctypes.c_float * (1 << 20)).from_address(start + 4 * index * x.stride)
        strides = (4, 4 * x.pitch) if x.across else (4 * x.pitch, 4)
        return np.ndarray(shape, np.float32, memory, strides=strides)

    for i in range(count):
        a, b, out = map(lines, gemm.operands, [i] * 3, [(m, k), (n, k), (m, n)])
        out[...] = alpha * (a @ b.T) + (beta * out if beta else 0)


@on(*(place.using(name) for place in (EMULATOR, CUDA) for name in KERNELS), CUDA.using("batched"))
def test_separate_matrices(target):
    a, b = matrices(10, (3, 5)), random_values((5, 4), "float32", 99)
    check_each(target, a, b)
    check_each(target, a[:1], b)
    check_each(target, a, matrices(10, (5, 4), layout="columns", seed=10))


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("per-element", ["addresses", "per_element"]),
        ("per-matrix", ["addresses", "per_matrix"]),
        ("composite", ["addresses", "composite", "composite"]),
        ("dynamic", ["addresses", "dynamic", "dynamic"]),
        ("batched", ["addresses", "cublas"]),
        ("host-loop", ["cublas"] * 10),
    ],
)
def test_separate_matrices_run_as_that_strategy(name, expected, queued):
    check_each(EMULATOR.using(name), matrices(10, (3, 5)), random_values((5, 4), "float32", 99))
    assert [launch.name for launch in queued] == expected


@on(*(place.using(name) for place in (EMULATOR, CUDA) for name in ON_CUBLAS))
@pytest.mark.parametrize("layout", ["odd", "padded-columns"])
def test_cublas_on_each_layout_with_alpha_and_beta(target, layout, request):
    if target.device == "emulator":
        request.getfixturevalue("queued")
    a, old = matrices(5, (3, 7), layout=layout), matrices(5, (3, 6), layout=layout, seed=5)
    b = random_values((7, 6), "float32", 99)
    check_each(target, a, b, old, alpha=2, beta=-1)
    target.check(laid_out(np.stack(a), layout), b, laid_out(np.stack(old), layout), beta=0.5)


@pytest.mark.emulator
@pytest.mark.usefixtures("queued")
@pytest.mark.parametrize(
    ("spoil", "why"),
    [
        (lambda x: x[:, 1:5], "multiple of 16 bytes"),
        (lambda x: x[:, ::2], "whole rows or columns"),
        (lambda x: x[:, :4].astype("float16"), "operands to be float32"),
    ],
)
def test_separate_matrices_that_cublas_would_misread_are_refused(spoil, why):
    a, b = list(map(spoil, matrices(2, (3, 8)))), random_values((4, 4), "float32")
    with pytest.raises(ValueError, match=why):
        matmill.matmul_each(a, b, device="emulator", strategy="batched")


@on(CUDA.using("batched"))
@pytest.mark.parametrize("dtype", ["float16", "float64", "complex64"])
def test_other_floats_in_one_batched_call(target, dtype):
    check_each(target, matrices(7, (9, 8), dtype), random_values((8, 5), dtype, 99))


@on(EMULATOR, CUDA, TORCH_CUDA, STAGED)
@pytest.mark.parametrize("strategy", [PerElement(block=3), Streams(3, "per-element")], ids=str)
def test_differing_sizes_with_alpha_and_beta(target, strategy):
    shapes = [(3, 5), (20, 5), (3, 5), (5,), (0, 5), (2, 4, 5), (3, 5)]
    a = [random_values(shape, "int32", i) for i, shape in enumerate(shapes)]
    b = random_values((5, 6), "int32", 99)
    old = [laid_out(random_values(product_shape(x, b), "int32", 7), "stepped") for x in a]
    check_each(target.using(strategy), a, b, old, alpha=-3, beta=5)


@on(EMULATOR.using("per-element"), CUDA.using("per-element"), EMULATOR.using("host-loop"))
@pytest.mark.parametrize("shift", [0, 1])
def test_outputs_may_be_the_inputs(target, shift):
    values = matrices(4, (6, 6))
    a, b = [target.put(x).array for x in values], target.put(values[0]).array
    out = a[shift:] + a[:shift]
    matmill.matmul_each(a, b, out, **target.options)
    for result, x in zip(out, values, strict=True):
        assert_product(to_numpy(result), x, values[0])


@on(EMULATOR.using("per-element"), CUDA.using("per-element"))
def test_more_addresses_than_one_launch_carries(target):
    a, b = random_values((1100, 2, 2), "float32"), random_values((2, 2), "float32", 1)
    results = matmill.matmul_each(list(target.put(a).array), target.put(b).array, **target.options)
    assert_product(np.stack(list(map(to_numpy, results))), a, b)


@pytest.mark.emulator
def test_a_list_is_halved_until_its_scratch_fits(queued, monkeypatch):
    monkeypatch.setattr(Problem, "scratch_limit", 1300)
    check_each(EMULATOR.using("composite"), matrices(9, (8, 5)), matrices(9, (5, 4), seed=9))
    assert [launch.name for launch in queued].count("addresses") == 3


@on(EMULATOR, CUDA, STAGED)
def test_a_refusal_comes_before_anything_is_written(target):
    a, b = matrices(1, (3, 5)) + matrices(1, (9, 5)), random_values((5, 4), "float32")
    placed = [target.put(poisoned(product_shape(x, b), "float32")) for x in a]
    x, y = [target.put(values).array for values in a], target.put(b).array
    with pytest.raises(ValueError, match="'per-matrix' cannot run this"):
        matmill.matmul_each(x, y, [p.array for p in placed], **target.using("per-matrix").options)
    for place in placed:
        place.assert_untouched()


@pytest.mark.emulator
@pytest.mark.parametrize("separately", [False, True])
def test_streams_take_turns_each_with_its_own_scratch(separately, queued):
    target = EMULATOR.using(Streams(3, Composite()))
    a, b = matrices(7, (8, 5)), random_values((5, 4), "float32", 99)
    check_each(target, a, b) if separately else target.check(np.stack(a), b)
    assert [launch.stream for launch in queued[::2]] == [1, 2, 3, 1, 2, 3, 1]
    starts = sorted(at for _, at in {(launch.stream, launch.at) for launch in queued})
    assert len(starts) == 3
    assert min(np.diff(starts)) >= a[0].nbytes + b.nbytes


@pytest.mark.parametrize(("asked", "given"), [(1, 1), (4, 4), (32, 32), (128, 64)])
def test_cublas_workspaces_share_the_scratch_limit(asked, given):
    problem = dense_problem((200, 8, 8), (200, 8, 8), "float32")
    ((program, _),) = planner.choose_for_gpu(problem, H100, Streams(asked)).panels
    assert program.loop.streams == given
    assert sum(program.gemm.workspace) <= program.loop.scratch_bytes
    assert given * program.loop.scratch_bytes == program.scratch_bytes <= 64 << 20


@on(EMULATOR, CUDA)
@pytest.mark.parametrize("strategy", [HostLoop(General(96, 2)), Streams(5, "atomic")], ids=str)
def test_a_loop_over_broadcast_axes_into_a_transposed_result(target, strategy):
    a, b = random_values((3, 1, 9, 40), "int32"), random_values((4, 40, 7), "int32", 1)
    out = laid_out(poisoned((3, 4, 9, 7), "int32"), "columns")
    target.using(strategy).check(laid_out(a, "reversed"), b, out)


@on(EMULATOR.using("dynamic"), CUDA.using("dynamic"))
@pytest.mark.usefixtures("fresh_plans")
@pytest.mark.parametrize("per_parent", [dynamic._MATRICES_PER_PARENT, 9999], ids=["within", "past"])
def test_more_children_than_may_be_pending(target, per_parent, monkeypatch):
    monkeypatch.setattr(dynamic, "_MATRICES_PER_PARENT", per_parent)
    target.check(random_values((2100, 2, 3), "int32"), random_values((2100, 3, 2), "int32", 1))


@on(CUDA)
def test_the_next_kernel_waits_for_the_children(target):
    a, b = random_values((3, 40, 3000), "int32"), random_values((3, 3000, 40), "int32", 1)
    x, y = target.put(a).array, target.put(b).array
    matmill.matmul(x[:, :, :40], x[:, :, :40], strategy="per-element")  # Loads the kernel.
    c = matmill.matmul(x, y, strategy="dynamic")
    assert_product(to_numpy(matmill.matmul(c, c, strategy="per-element")), a @ b, a @ b)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["per-element", "dynamic", *ON_CUBLAS])
def test_separate_matrices_in_a_graph(name, torch):
    def values(seed):
        return matrices(9, (20, 20), seed=seed)

    x = [torch.tensor(matrix, device="cuda") for matrix in values(0)]
    matmill.matmul_each(x[1:], x[0], strategy=name)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = matmill.matmul_each(x[1:], x[0], strategy=name)
    b, *a = values(9)
    for tensor, matrix in zip(x, (b, *a), strict=True):
        tensor.copy_(torch.tensor(matrix))
    graph.replay()
    for result, matrix in zip(results, a, strict=True):
        assert_product(to_numpy(result), matrix, b)


@pytest.mark.gpu
def test_side_streams_wait_for_the_caller_and_it_for_them(torch):
    a, b = random_values((8, 64, 2000), "float32"), random_values((8, 2000, 64), "float32", 1)
    source, y = torch.tensor(a, device="cuda"), torch.tensor(b, device="cuda")
    x, slowly = torch.zeros_like(source), Streams(4, PerElement(block=128, grid=1))
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        matmill.matmul(x, y, strategy=slowly).clone()  # Loading would outlast the sleep.
        torch.cuda._sleep(10**8)
        x.copy_(source)
        result = matmill.matmul(x, y, strategy=slowly).clone()
        assert not torch.cuda.current_stream().query(), "the call waited for the GPU"
    torch.cuda.synchronize()
    assert_product(to_numpy(result), a, b)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [None, "per-element", "atomic", "dynamic", *ON_CUBLAS])
def test_managed_memory(name, cupy):
    def managed(values):
        memory = cupy.cuda.malloc_managed(values.nbytes)
        ctypes.memmove(memory.ptr, values.ctypes.data, values.nbytes)  # The host writes it.
        return cupy.ndarray(values.shape, values.dtype, memory)

    a, b = random_values((3, 9, 7), "float32"), random_values((7, 5), "float32", 1)
    x, y, out = managed(a), managed(b), managed(poisoned((3, 9, 5), "float32"))
    matmill.matmul(x, y, out, strategy=name)
    assert_product(out.get(), a, b)
    assert_product(cupy.stack(matmill.matmul_each(list(x), y, strategy=name)).get(), a, b)
    for protocol in (("__cuda_array_interface__",), ("__dlpack__", "__dlpack_device__")):
        foreign = types.SimpleNamespace(**{key: getattr(x, key) for key in protocol})
        assert_product(matmill.matmul(foreign, y, strategy=name).get(), a, b)


@on(EMULATOR.using("dynamic"))
def test_the_emulator_needs_no_linker(target, monkeypatch, fresh_plans):
    monkeypatch.setitem(sys.modules, "matmill.runtime.cuda.linker", None)
    target.check(*(random_values((2, 3, 3), "uint16", seed) for seed in (0, 1)))
