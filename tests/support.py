"""Runs NumPy operands on any device and strategy, inside guard bands, against a reference."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import matmill
from matmill.options import DEFAULTS
from matmill.problem import ArraySpec
from matmill.run.job import make_request
from matmill.runtime.program import Gpu
from matmill.strategy import ClassicStrategy, CpuStrategy, Strategy

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
H100 = Gpu("H100", (9, 0), 132, 227 << 10, 50 << 20, 3e12, 1.98e9, has_cublas=True)

#: Raised where a target cannot take a problem. Uncaught, it skips the test.
Refused = pytest.skip.Exception

CLASSIC = [name for name, x in matmill.strategies.ALL.items() if isinstance(x, ClassicStrategy)]

_LONGEST_CLASSIC_SECONDS = 0.03  # On huge shapes some would take minutes.
_POISON = 0xFF  # NaN in every float type, and neither of the two bytes that a bool result holds.
_GUARD_BYTES = 4096
_MODEST_SHAPES = (
    ((35, 70), (70, 33)),
    ((3, 70), (70, 33)),
    ((67, 3, 4), (67, 4, 3)),
    ((2, 35, 70), (2, 70, 33)),
)


# Operands


def random_values(shape, dtype, seed=0, bits=None):
    """Normal floats, sparse bools, or integers over the whole range (or `bits` of it)."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":  # Sparse enough for a product to hold both truths.
        return np.asarray(rng.random(shape) < 0.8 / math.sqrt(max((1, *shape))))
    if dtype.kind in "iu":
        span = 2 ** min(bits or 64, 8 * dtype.itemsize)
        low = -span // 2 if dtype.kind == "i" else 0
        return rng.integers(low, low + span, shape, dtype)
    values = rng.standard_normal(shape)
    if dtype.kind == "c":
        values = values + 1j * rng.standard_normal(shape)
    return np.asarray(values).astype(dtype)


def random_operands(m, k, n, dtype, seed=0, bits=None):
    a = random_values((m, k), dtype, seed, bits)
    return a, random_values((k, n), dtype, seed + 1, bits)


def poisoned(shape, dtype):
    dtype = np.dtype(dtype)
    return np.full(math.prod(shape) * dtype.itemsize, _POISON, np.uint8).view(dtype).reshape(shape)


def laid_out(values, layout):
    """The same values, with other strides and alignment.

    rows, columns: dense. padded, padded-columns: each line starts on a multiple of 16 bytes.
    odd: odd row and batch strides, one element past an aligned address. stepped: every other
    element. reversed: negative strides. batch-last: the batch is innermost. misaligned: no
    element lies on a multiple of its size.
    """
    size, axes = values.itemsize, list(range(values.ndim))
    if layout.endswith("columns"):
        axes[-2:] = axes[-2:][::-1]
    elif layout == "batch-last":
        axes = axes[-2:] + axes[:-2]
    else:
        assert layout in ("rows", "padded", "odd", "stepped", "reversed", "misaligned")
    strides, step = [0] * values.ndim, 2 * size if layout == "stepped" else size
    for axis in reversed(axes):
        strides[axis] = -step if layout == "reversed" else step
        step *= max(values.shape[axis], 1)
        if layout.startswith("padded"):
            step += -step % 16
        elif layout == "odd":
            step = (step // size + 1 | 1) * size
        elif layout == "misaligned":
            step += 1
    misalignment = {"odd": size, "misaligned": 1}.get(layout, 0)
    return _guarded(values, strides, misalignment)[2]


def _guarded(values, strides, misalignment):
    """Poisoned bytes, and the offset and view at which they hold `values`."""
    reaches = [max(n - 1, 0) * stride for n, stride in zip(values.shape, strides, strict=True)]
    below = -sum(reach for reach in reaches if reach < 0)
    offset = _GUARD_BYTES + below + -below % 16 + misalignment
    size = offset + sum(reaches) + below + values.itemsize + _GUARD_BYTES
    spare = np.full(size + 16, _POISON, np.uint8)
    memory = spare[-spare.ctypes.data % 16 :][:size]
    view = np.ndarray(values.shape, values.dtype, memory, offset, strides)
    _bits(view)[...] = _bits(values)
    return memory, offset, view


def _bits(array):
    return array.view(f"V{array.itemsize}")


# Targets


class Placed:
    """A copy of a NumPy array on a target, with its strides and misalignment, amid poison."""

    def __init__(self, values, library):
        self._before, offset, view = _guarded(values, values.strides, values.ctypes.data % 16)
        self._layout = values.shape, values.dtype
        self._position = offset, values.strides
        if library == "numpy":
            self._memory, self.array, self._before = self._before, view, self._before.copy()
            self.array.flags.writeable = values.flags.writeable
            return
        if not values.dtype.isnative:
            raise Refused("only NumPy has big-endian arrays")
        if library == "cupy":
            cupy = pytest.importorskip("cupy")
            self._memory = cupy.asarray(self._before)
            self.array = cupy.ndarray(*self._layout, self._memory.data + offset, values.strides)
            return
        torch, size = pytest.importorskip("torch"), values.itemsize
        if any(step < 0 or step % size for step in (offset, *values.strides)):
            raise Refused("PyTorch has no negative or misaligned strides")
        self._memory = torch.tensor(self._before, device=library.removeprefix("torch-"))
        self.array = self._memory.new_empty(0, dtype=getattr(torch, values.dtype.name))
        steps = [step // size for step in values.strides]
        self.array.set_(self._memory.untyped_storage(), offset // size, values.shape, steps)

    def assert_untouched(self):
        assert np.array_equal(to_numpy(self._memory), self._before), "an operand was written to"

    def read(self):
        """Its values now. Fails if any byte round or between them has changed."""
        after = to_numpy(self._memory).copy()
        view = np.ndarray(*self._layout, after, *self._position)
        values = _bits(view).copy().view(view.dtype)
        _bits(view)[...] = _bits(np.ndarray(*self._layout, self._before, *self._position))
        assert np.array_equal(after, self._before), "memory outside out was written to"
        return values


def to_numpy(array):
    if hasattr(array, "detach"):
        import torch

        tensor = array.detach().cpu().resolve_conj().resolve_neg()
        if tensor.dtype == torch.bfloat16:
            return tensor.view(torch.int16).numpy().view(BFLOAT16)
        return tensor.numpy()
    return array.get() if hasattr(array, "get") else np.asarray(array)


@dataclasses.dataclass(frozen=True)
class Target:
    """A device, a strategy (None for the planner's choice), and whose arrays go in."""

    device: str
    strategy: str | Strategy | None = None
    library: str = "numpy"  # Or "cupy", "torch-cpu" or "torch-cuda".

    def __str__(self):
        name = getattr(self.strategy, "name", self.strategy) or "auto"
        return f"{self.device}-{name}-{self.library.partition('-')[0]}"

    @property
    def options(self):
        return {"device": self.device, "strategy": self.strategy}

    @property
    def marks(self):
        return {"cuda": [pytest.mark.gpu], "emulator": [pytest.mark.emulator]}.get(self.device, [])

    def using(self, strategy):
        return dataclasses.replace(self, strategy=strategy)

    def unsplit(self):
        """With all of K in one accumulator, where the strategy has a setting for that."""
        strategy = matmill.strategies.ALL.get(self.strategy)
        has_splits = hasattr(strategy, "splits")
        return self.using(dataclasses.replace(strategy, splits=1)) if has_splits else self

    def put(self, values):
        return Placed(np.asarray(values), self.library)

    def call(self, function, *arrays, **options):
        """`matmill.matmul` or `matmill.plan`, on arrays that are already there."""
        try:
            if self.device == "cuda" and self.strategy in CLASSIC and type(arrays[0]) is not list:
                plan = matmill.plan(*arrays, **self.options, **options)
                if plan._job.choice.seconds > _LONGEST_CLASSIC_SECONDS:
                    raise Refused(f"strategy {self.strategy!r} would be slow on this")
            return function(*arrays, **self.options, **options)
        except ValueError as error:
            name = getattr(self.strategy, "name", self.strategy)
            if not str(error).startswith(f"strategy {name!r} cannot run this"):
                raise
        raise self._refusal()

    def accepts(self, a, b, out=None, **options):
        """Whether it takes this problem. Compiles nothing."""
        try:
            arrays = [self.put(x).array for x in (a, b, out) if x is not None]
            self.call(matmill.plan, *arrays, **options)
        except Refused:
            return False
        return True

    def multiply(self, a, b, out=None, *, fresh=False, **options):
        """The product in NumPy, once the guard bands and the operands are seen to be untouched.

        It is written to a copy of `out`, or to a poisoned array, or (`fresh`) to one that matmill
        allocates.
        """
        placed = [self.put(a), self.put(b)]
        arrays = [x.array for x in placed]
        if fresh:
            made = self.call(matmill.matmul, *arrays, **options)
            assert isinstance(made, type(arrays[0]) if made.ndim else type(arrays[0]) | np.generic)
            result = to_numpy(made)
        else:
            if out is None:
                out = poisoned(product_shape(a, b), product_dtype(a, b, options.get("dtype")))
            target = self.put(out)
            assert self.call(matmill.matmul, *arrays, target.array, **options) is target.array
            result = target.read()
        for operand in placed:
            operand.assert_untouched()
        return result

    def check(self, a, b, out=None, *, fresh=False, **options):
        """`multiply`, then `assert_product`. Returns the product."""
        result = self.multiply(a, b, out, fresh=fresh, **options)
        options.pop("casting", None)
        assert_product(result, a, b, out, **options)
        return result

    def operands(self, dtype, seed=0, bits=None):
        """Random operands, of the largest of a few modest shapes that the target takes."""
        for a_shape, b_shape in _MODEST_SHAPES:
            a = random_values(a_shape, dtype, seed, bits)
            b = random_values(b_shape, dtype, seed + 1, bits)
            if self.accepts(a, b):
                return a, b
        raise self._refusal()

    def any_operands(self, seed=0, bits=None):
        """`operands`, of int32 or else of a float type."""
        for dtype in ("int32", "float32"):
            with contextlib.suppress(Refused):
                return self.operands(dtype, seed, bits)
        return self.operands("float16", seed)

    def dot(self, x, y, out_dtype=None, **options):
        """x·y as a Python number, from the last corner of a product that the target takes."""
        x, y = np.asarray(x), np.asarray(y)
        for (*batch, m, k), (*_, n) in _MODEST_SHAPES:
            k = max(k, len(x))
            a, b = np.zeros((*batch, m, k), x.dtype), np.zeros((*batch, k, n), y.dtype)
            _bits(a)[..., -1, -len(x) :], _bits(b)[..., -len(y) :, -1] = _bits(x), _bits(y)
            out = poisoned((*batch, m, n), out_dtype or product_dtype(a, b, options.get("dtype")))
            with contextlib.suppress(Refused):
                return self.multiply(a, b, out, **options).flat[-1].item()
        raise self._refusal()

    def _refusal(self):
        name = getattr(self.strategy, "name", self.strategy)
        return Refused(f"strategy {name!r} does not take this kind of problem on {self.device}")


CPU, EMULATOR, CUDA = Target("cpu"), Target("emulator"), Target("cuda", library="cupy")
TORCH_CPU, TORCH_CUDA = Target("cpu", library="torch-cpu"), Target("cuda", library="torch-cuda")
STAGED = Target("cuda")

#: The planner's choice on each device, then every strategy on each device of its kind.
TARGETS = [CPU, EMULATOR, CUDA] + [
    place.using(name)
    for name, strategy in matmill.strategies.ALL.items()
    for place in ([CPU] if isinstance(strategy, CpuStrategy) else [EMULATOR, CUDA])
]


def params(targets):
    """Targets as marked parameters."""
    return [pytest.param(target, id=str(target), marks=target.marks) for target in targets]


def on(*targets):
    """Runs a test on these targets instead of on all."""
    return pytest.mark.parametrize("target", params(targets))


# The reference


def product_shape(a, b):
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return batch + a.shape[-2:-1] + (b.shape[-1:] if b.ndim > 1 else ())


def product_dtype(a, b, dtype=None):
    if dtype is not None:
        return np.dtype(dtype)
    if a.dtype == b.dtype == BFLOAT16:
        return BFLOAT16
    return np.matmul(np.zeros(1, a.dtype), np.zeros(1, b.dtype)).dtype


def assert_product(result, a, b, out=None, *, dtype=None, alpha=1, beta=0, epsilons=16):
    """Integers exactly; floats within the contract's bound. `out` is as it was before the call."""
    dtype = product_dtype(a, b, dtype)
    assert result.shape == (product_shape(a, b) if out is None else out.shape)
    assert result.dtype == (dtype if out is None else out.dtype)
    with np.errstate(all="ignore"):
        a, b = a.astype(dtype), b.astype(dtype)
        if dtype.kind in "biu":
            # Signed numbers wrap into uint64, whose products are right modulo 2**64.
            product = np.asarray(a.astype(np.uint64) @ b.astype(np.uint64)).astype(dtype)
            if result.dtype.kind in "biu":
                expected = product.astype(np.uint64) * np.uint64(int(alpha) % 2**64)
                if beta:
                    expected = expected + out.astype(np.uint64) * np.uint64(int(beta) % 2**64)
                expected = np.broadcast_to(expected, result.shape).astype(result.dtype)
                np.testing.assert_array_equal(result, expected)
                assert result.dtype.kind != "b" or (result.view(np.uint8) <= 1).all()
                return
            product, error = _widened(product), 0
        else:
            a, b = _widened(a), _widened(b)
            product = a @ b
            error = epsilons * min(_eps(dtype), _eps(np.float32)) * (abs(a) @ abs(b))
            if result.dtype != dtype:
                error = error + _rounding(product, dtype)
        terms = [product if alpha == 1 else alpha * product]
        terms += [beta * _widened(out)] if beta else []
        expected, error = sum(terms), abs(alpha) * error
        if alpha != 1 or beta:
            error = error + 4 * min(_eps(result.dtype), _eps(np.float32)) * sum(map(abs, terms))
        farthest = np.asarray(expected + np.sign(expected) * error).astype(result.dtype)
        error = error + _rounding(abs(expected) + error, result.dtype)
        got, rounded = _widened(result), _widened(np.asarray(expected).astype(result.dtype))
        right = np.isfinite(expected) & (abs(got - expected) <= error)
        if got.dtype.kind == "c":  # An infinite real part leaves the other to its own rounding.
            is_near = abs(got.imag - np.imag(expected)) <= 4 * _eps("f") * abs(np.imag(expected))
            right |= np.isinf(got.real) & (got.real == rounded.real) & is_near
        right |= np.isinf(got) & (got == _widened(farthest))  # An allowed error may overflow.
        right |= (got == rounded) | (np.isnan(got) & np.isnan(expected))
    if not right.all():
        at = tuple(np.argwhere(~right)[0].tolist())
        wanted, allowed = (np.broadcast_to(x, got.shape)[at] for x in (expected, error))
        raise AssertionError(
            f"{(~right).sum()} of {got.size} elements are wrong: at {at}, {got[at]} is not "
            f"within {allowed:.3g} of {wanted}"
        )


def _widened(array):
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _eps(dtype):
    return float(ml_dtypes.finfo(np.dtype(dtype).newbyteorder("=")).eps)


def _rounding(values, dtype):
    smallest = float(ml_dtypes.finfo(dtype.newbyteorder("=")).smallest_subnormal)
    return (_eps(dtype) * abs(values) + smallest) / 2


# Plans, machines and processes


def dense_problem(a_shape, b_shape, dtype):
    """A problem for the planner, with no arrays behind it."""
    a, b = (ArraySpec.dense(shape, np.dtype(dtype)) for shape in (a_shape, b_shape))
    return make_request(a, b, None, DEFAULTS).problem()


@functools.cache
def why_no_gpu():
    """None where there is one. It is only counted, so that a fault in opening it fails tests."""
    from matmill.runtime.cuda import require_packages

    try:
        require_packages()
        from matmill.runtime.cuda.device import gpu_count

        return None if gpu_count() else "no GPU was found"
    except matmill.DeviceError as error:
        return str(error).partition(":")[0]


def python_process(script, **environment):
    """Starts a fresh interpreter on this copy of matmill."""
    folders = [str(Path(matmill.__file__).parents[1]), os.environ.get("PYTHONPATH")]
    path = os.pathsep.join(filter(None, folders))
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(script)],
        env={**os.environ, "PYTHONPATH": path, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    """What it printed. Fails if it fails or hangs."""
    with process:
        try:
            output, errors = process.communicate(timeout=300)
        finally:
            process.kill()
    assert process.returncode == 0, errors
    return output.strip()
