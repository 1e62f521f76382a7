"""Every strategy on every device against NumPy, over shapes, types, layouts and options.

Each mix of types, layouts and options compiles a kernel, so those come from a list, and shapes
and values are drawn. MATMILL_TEST_DEPTH=10 draws ten times as many.
"""

import contextlib
import dataclasses
import itertools
import os

import pytest
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st
from support import (
    CPU,
    H100,
    STAGED,
    TARGETS,
    TORCH_CPU,
    TORCH_CUDA,
    Refused,
    dense_problem,
    laid_out,
    on,
    poisoned,
    product_shape,
    random_values,
)

import matmill
from matmill import planner
from matmill.cpu.compiled import CompiledStrategy
from matmill.dtypes import DEVICE_DTYPES
from matmill.runtime.cpu import Cpu
from matmill.runtime.cuda import open_gpu
from matmill.runtime.emulator import CARD
from matmill.strategy import CpuStrategy

DEPTH = int(os.environ.get("MATMILL_TEST_DEPTH", "1"))


@dataclasses.dataclass(frozen=True)
class Case:
    """Each array is a type and a layout. With no `out`, matmill allocates the result."""

    a: str
    b: str
    out: str | None = None
    options: dict = dataclasses.field(default_factory=dict)

    def __str__(self):
        return ",".join(filter(None, (self.a, self.b, self.out, *self.options))).replace(" ", "-")

    def arrays(self, a_shape, b_shape, bits=None, salt=0):
        a = _array(self.a, a_shape, salt, bits)
        b = _array(self.b, b_shape, salt + 1, bits)
        if self.out is None:
            return a, b, None
        shape, (dtype, layout) = product_shape(a, b), self.out.split()
        if "beta" in self.options:
            return a, b, _array(self.out, shape, salt + 2, None)
        return a, b, laid_out(poisoned(shape, dtype), layout)


def _array(description, shape, salt, bits):
    dtype, layout = description.split()
    return laid_out(random_values(shape, dtype, salt, bits), layout)


CASES = [
    Case("bool rows", "bool columns"),
    Case("int8 padded", "int8 padded-columns", "int32 padded", {"dtype": "int32"}),
    Case("uint8 odd", "int8 odd", "int64 odd", {"alpha": -3, "beta": 2**40}),
    Case("uint16 columns", "bool stepped", "uint16 columns"),
    Case("int32 rows", "int32 rows"),
    Case("int32 reversed", "uint32 batch-last", "int64 reversed", {"alpha": 2**63 + 5}),
    Case("uint64 padded-columns", "uint64 padded", "uint64 stepped", {"beta": -1}),
    Case("int64 rows", "int16 columns", "float32 rows", {"dtype": "int16"}),
    Case("float16 padded", "float16 padded", "float16 padded", {"alpha": 0.3, "beta": -1.5}),
    Case("bfloat16 odd", "bfloat16 columns"),
    Case("bfloat16 columns", "bfloat16 rows"),
    Case("float32 rows", "float32 rows"),
    Case("float32 columns", "float16 reversed", "float64 padded-columns", {"alpha": 1 / 3}),
    Case("float64 stepped", "int64 odd", "float64 odd"),
    Case("complex64 padded", "complex64 columns", "complex64 rows", {"alpha": 1j, "beta": 2 - 1j}),
    Case("complex128 batch-last", "float32 rows"),
]

# The first of every list is drawn first, so it is one worth a kernel of its own.
_EDGES = st.sampled_from([129, 65, 33, 17, 16, 31, 32, 63, 64, 127, 128]) | st.integers(1, 130)
_FEW = st.sampled_from([3, 1, 2, 4, 5, 8])
_LONG = st.sampled_from([257, 255, 256, 513]) | st.integers(1, 600)
_BATCHES = st.sampled_from(
    [((), ()), ((2,), (2,)), ((3,), ()), ((), (2,)), ((1,), (2,)), ((2, 1), (3,))]
)
_LARGE_BATCHES = st.sampled_from(
    [((67,), (67,)), ((130,), ()), ((), (33,)), ((5, 1), (7,)), ((2, 1, 3), (4, 1))]
)

# Batches, M, K and N of each kind of product, after one example of it.
KINDS = {
    ((129, 129), (129, 129)): st.tuples(_BATCHES, _EDGES, _EDGES, _EDGES),
    ((3, 257), (257, 129)): st.tuples(_BATCHES, _FEW, _LONG, _EDGES),
    ((257, 129), (129, 3)): st.tuples(_BATCHES, _LONG, _EDGES, _FEW),
    ((67, 3, 3), (67, 3, 3)): st.tuples(_LARGE_BATCHES, _FEW, _FEW, _FEW),
    ((3, 65, 65), (3, 65, 65)): st.tuples(st.just(((3,), (3,))), _EDGES, _EDGES, _EDGES),
}


def check_drawn_shapes(target, case, count):
    """Draws only the kinds of product that the target takes, so that few are refused."""
    kinds = [
        kind
        for example, kind in KINDS.items()
        if target.accepts(*case.arrays(*example), **case.options)
    ]
    if not kinds:
        raise Refused(f"{target} does not take this mix of types, layouts and options")
    checked = []

    @seed(str(case))  # Alike for every target, so that they share kernels.
    @settings(max_examples=count * DEPTH, phases=[Phase.generate])  # Shrinking compiles.
    @given(st.one_of(kinds), st.sampled_from([None, 1, 7, 8, 9, 17, 33]), st.integers(0, 999))
    def run(shapes, bits, salt):
        (a_batch, b_batch), m, k, n = shapes
        a, b, out = case.arrays((*a_batch, m, k), (*b_batch, k, n), bits, salt)
        with contextlib.suppress(Refused):
            checked.append(target.check(a, b, out, fresh=out is None, **case.options))

    run()
    assert checked


@on(*TARGETS, TORCH_CPU, TORCH_CUDA, STAGED)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_types_layouts_and_options(target, case):
    compiles = isinstance(matmill.strategies.ALL.get(target.strategy), CompiledStrategy)
    counts = {"cpu": 3 if compiles else 12, "cuda": 3, "emulator": 2}
    check_drawn_shapes(target, case, counts[target.device])


@pytest.mark.parametrize("dtype", ["int16", "float32"])
def test_tile_edges(target, dtype):
    """Padded lines keep the width of loads the same, so that many shapes share a kernel."""
    case = Case(f"{dtype} padded", f"{dtype} padded", f"{dtype} padded")
    check_drawn_shapes(target, case, {"cpu": 40, "cuda": 12, "emulator": 10}[target.device])


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [((7,), (7,)), ((7,), (2, 7, 5)), ((2, 5, 7), (7,)), ((5, 1), (1, 6))],
    ids=["dot", "vector-first", "vector-second", "outer"],
)
def test_vectors(target, a_shape, b_shape):
    a, b, out = Case("int32 odd", "int32 odd", "int32 odd").arrays(a_shape, b_shape)
    target.check(a, b, out)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [((0, 4), (4, 3)), ((3, 4), (4, 0)), ((0, 3, 4), (4, 2)), ((2, 1, 3, 4), (0, 4, 2))],
    ids=str,
)
def test_empty_results(target, a_shape, b_shape):
    a, b = random_values(a_shape, "int32"), random_values(b_shape, "int32")
    target.check(a, b)
    target.check(a, b, fresh=True)


def test_the_same_call_gives_the_same_bits(target):
    if target.strategy == "atomic":
        pytest.skip("the contract excepts it")
    case = Case("float32 rows", "float32 rows")
    taken = [arrays for shapes in KINDS if target.accepts(*(arrays := case.arrays(*shapes)))]
    if not taken:
        raise Refused(f"{target} takes no floats")
    assert target.multiply(*taken[0]).tobytes() == target.multiply(*taken[0]).tobytes()


@on(CPU)
@pytest.mark.parametrize("first", DEVICE_DTYPES)
def test_every_pair_of_types(target, first):
    for second in DEVICE_DTYPES:
        a, b = random_values((5, 9), first), random_values((9, 6), second, seed=1)
        target.check(a, b, fresh=True)


def planned_problems(name, gpu):
    """The kinds of product, in each type, that a strategy takes on the CPU or on this card."""
    strategy, taken = matmill.strategies.ALL[name], []
    for dtype, shapes in itertools.product(DEVICE_DTYPES, KINDS):
        problem = dense_problem(*shapes, dtype)
        with contextlib.suppress(ValueError):
            if isinstance(strategy, CpuStrategy):
                taken.append(planner.search_for_cpu(problem, Cpu(8), strategy))
            else:
                taken.append(planner.choose_for_gpu(problem, gpu, strategy))
    return taken


@pytest.mark.parametrize("name", matmill.strategies.ALL)
def test_no_strategy_passes_by_refusing_everything(name):
    assert planned_problems(name, H100), "add a kind of product that it takes"


@on(*(target for target in TARGETS if target.strategy))
def test_each_strategy_runs_on_the_devices_that_suit_it(target):
    for case in CASES:
        for shapes in KINDS:
            a, b, out = case.arrays(*shapes)
            if target.accepts(a, b, out, **case.options):
                target.check(a, b, out, fresh=out is None, **case.options)
                return
    # Only a want of hardware excuses it.
    assert target.device != "cpu"
    gpu = open_gpu(0).gpu if target.device == "cuda" else CARD
    assert not planned_problems(target.strategy, gpu)
    pytest.skip(f"strategy {target.strategy!r} needs other hardware than {gpu.model}")
