"""Seeded random cases. A case follows from its number, the seed and the device.

Compiling is what costs, so cases come in families: one draw of types, layouts, options and
strategy, with as many shapes as can be found that need no further kernel.
"""

import contextlib
import dataclasses
import functools
import importlib.util
import math
import random
import traceback

import numpy as np
from support import CLASSIC, STAGED, Refused, product_dtype

import matmill
from matmill.cpu.compiled import CompiledStrategy
from matmill.cpu.lanes import INSTRUCTION_SETS
from matmill.dtypes import DEVICE_DTYPES, HALVES, is_integer
from matmill.strategy import CpuStrategy
from stress import functions, say
from stress.products import Product, Trial

FAMILIES = 250
_SHAPES = 40  # In each family.
_QUEUED = 32  # Cases between waits, which are dear while processes take turns on a GPU.
_MOST_REPORTS = 3  # From one family.
_MOST_MULTIPLICATIONS = 6_000_000  # The reference is what takes the time.
_MOST_ELEMENTS = 40_000
_LONGEST_GPU_SECONDS = 5e-4

_LAYOUTS = ("rows", "rows", "columns", "padded", "padded", "padded-columns", "odd", "stepped")
_LAYOUTS += ("reversed", "batch-last", "misaligned")
_TYPES = (*DEVICE_DTYPES, "int8", "int32", "int32", "int64", "float16", "float32")
_DIMS = (None, 1, 3, 33, 100, 1024, (1, 2), (5, 3), (32, 32))
_SETTINGS = {
    ("general", "tile"): (None, 16, 32, 40, 48, 64, 66, 72, 96, 128, (128, 24), (24, 128)),
    ("mma", "tile"): (None, 64, 128, 256),
    ("fused", "tile"): (None, (80, 72), (64, 64), (48, 48), (16, 32), (128, 16), (32, 256)),
    ("wgmma", "tile"): (None, (128, 256), (128, 128), (128, 96), (128, 64), (64, 128), (64, 64)),
    ("tiled", "tile"): (None, 1, 5, 16, 32),
    "cluster": (None, (1, 1), (2, 1), (1, 2)),
    "splits": (None, 1, 1, 2, 3, 40),
    "residues": (None, None, True),
    "instructions": (None, *INSTRUCTION_SETS),
    "block": _DIMS,
    "grid": _DIMS,
    "tw": (None, 1, 3, 9, 100),
    "streams": (None, 1, 2, 5),
    "inner": (None, "general", "skinny", "mma", "wgmma", "tiled"),
    "scheme": (None, "plain", "strassen", "winograd", "rosowski"),
}

_EDGES = (*range(1, 140, 3), *(n + d for n in (16, 32, 48, 64, 96, 128, 256) for d in (-1, 0, 1)))
_FEW = (1, 1, 2, 2, 3, 3, 4, 4, 5, 7, 8, 9, 16)
_LONG = (*_EDGES, *range(200, 5000, 67), 511, 512, 513, 1024, 2048, 4096, 4097)
_MANY = (*range(30, 700, 13), 255, 256, 257, 2049)
# What the batch's last axis, M, K and N are drawn from.
_KINDS = (
    *[((1, 2, 3), _EDGES, _EDGES, _EDGES)] * 4,
    ((1, 2, 3), _FEW, _LONG, _EDGES),
    ((1, 2, 3), _LONG, _EDGES, _FEW),
    ((1, 2, 3), _FEW, _LONG, _FEW),
    ((1, 2, 3), _EDGES, (0, *_FEW), _LONG),
    ((1, 2), range(1, 70), range(512, 1100), range(1, 40)),
    ((1,), range(129, 150), range(256, 266), _EDGES),
    (_MANY, _FEW, _FEW, _FEW),
    (range(2, 40), range(1, 33), range(1, 33), range(1, 33)),
)
_FUNCTIONS = (*[functions.Matmul] * 8, *functions.PLANNED, *functions.OTHERS)


@dataclasses.dataclass(frozen=True)
class Family:
    target: object
    product: Product
    axes: str
    kind: tuple
    sizes: tuple

    def of_size(self, sizes, rng):
        """With new numbers in its options too."""
        named = dict(zip("cmkn", sizes, strict=True))
        a, b = (tuple(int(named.get(axis, axis)) for axis in x) for x in self.axes.split())
        options = {
            key: value(rng) if callable(value) else value
            for key, value in self.product.options.items()
        }
        return dataclasses.replace(self.product, a_shape=a, b_shape=b, options=options)

    def kernels(self, sizes):
        """Those that its plan needs; None where it is refused, or too large."""
        product = self.of_size(sizes, random.Random(0))
        (m, k), n = (1, *product.a_shape)[-2:], (*product.b_shape[:0:-1], 1)[0]
        count = math.prod(np.broadcast_shapes(product.a_shape[:-2], product.b_shape[:-2]))
        if (
            count * m * k * n > _MOST_MULTIPLICATIONS
            or count * max(m * k, k * n, m * n) > _MOST_ELEMENTS
        ):
            return None
        try:
            choice = Trial(self.target, product, 0).plan()._job.choice
        except Refused:
            return None
        if self.target.device == "cuda" and choice.seconds > _LONGEST_GPU_SECONDS:
            return None
        if isinstance(choice.strategy, CompiledStrategy) and choice.problem.multiplications:
            return {choice.strategy._work(choice.problem).kernel}
        return {launch.kernel for panel in choice.panels for launch in panel.program.launches}

    def draw(self, rng):
        """A product that needs no kernel that the first did not."""
        # The others run more kernels than their plans show.
        hidden = {"overflow", "memory_limit"} & {*self.product.options}
        if self.product.function in functions.PLANNED and not hidden:
            for _ in range(8):
                sizes = [_near(rng, *pair) for pair in zip(self.sizes, self.kind, strict=True)]
                if (kernels := self.kernels(sizes)) is not None and kernels <= self._first_kernels:
                    return self.of_size(sizes, rng)
        return self.of_size(self.sizes, rng)

    def is_taken(self):
        if not self.sizes[2] or self.kernels(self.sizes) is None:
            return False
        try:
            Trial(self.target, self.of_size(self.sizes, random.Random(0)), 0).run()
        except Refused:
            return False
        return True

    @functools.cached_property
    def _first_kernels(self):
        return self.kernels(self.sizes)


def _near(rng, size, choices):
    """Often the same, or as well aligned, since kernels depend on that."""
    other = rng.choice(choices)
    return rng.choice((size, other, other // 16 * 16 + size % 16 or size))


def draw_family(place, rng):
    on_cpu = place.device == "cpu"
    names = [x for x, s in matmill.strategies.ALL.items() if isinstance(s, CpuStrategy) == on_cpu]
    names += [x for x in (None, None, *names) if x not in (*CLASSIC, "cublas")] * 4
    while True:  # Until the device has the hardware for one.
        name, function = rng.choice(names), rng.choice(_FUNCTIONS)
        conjugates = function is functions.Hermitian or rng.random() < 0.15
        if name in CLASSIC and function not in (*functions.PLANNED, functions.Each):
            continue
        if conjugates and not importlib.util.find_spec("torch"):
            continue
        for _ in range(50):
            target = STAGED if place.device == "cuda" and rng.random() < 0.04 else place
            if conjugates:
                library = "torch-cuda" if target.library == "cupy" else "torch-cpu"
                target = dataclasses.replace(target, library=library)
            target = target.using(name and _draw_strategy(name, rng))
            types = ("complex64", "complex128") if conjugates else _TYPES
            types = ("float16", "bfloat16") if name == "small" and not conjugates else types
            product, kind = _draw_product(rng, function, types, not name), rng.choice(_KINDS)
            if conjugates:
                flags = rng.random() < 0.5, rng.random() < 0.5
                product = dataclasses.replace(product, conjugates=flags)
            axes = rng.choice(function.axes)
            family = Family(target, product, axes, kind, tuple(map(rng.choice, kind)))
            if family.is_taken():
                return family


def _draw_strategy(name, rng):
    default = matmill.strategies.ALL[name]
    fields = (field.name for field in dataclasses.fields(default))
    choices = {key: _SETTINGS.get((name, key)) or _SETTINGS.get(key, [None]) for key in fields}
    return dataclasses.replace(default, **{key: rng.choice(x) for key, x in choices.items()})


def _draw_product(rng, function, types, is_automatic):
    """With no shapes yet, and with a function of `rng` for each option that is a number."""
    a = rng.choice(types)
    b = a if function.has_one_operand or rng.random() < 0.7 else rng.choice(types)
    result, options = product_dtype(np.empty(0, a), np.empty(0, b)), {}
    if rng.random() < 0.15:
        result = options["dtype"] = _draw_cast(rng, result, "safe")
    elif issubclass(function, functions.Einsum | functions.Tensordot):  # A wider `out` widens it.
        options["dtype"] = result
    if is_automatic and rng.random() < 0.2:
        options |= rng.choice(({"batch_invariant": True}, {"memory_limit": "256KiB"}))
    out = result if rng.random() < 0.7 else _draw_cast(rng, result, "same_kind")
    has_out, special = rng.random() < 0.7, rng.random()
    if result.kind in "iu" and out.kind in "iu" and special < 0.25:
        result = options["dtype"] = out
        most = min(np.iinfo(out).max + 1, 2**64 - 1)
        options["modulus"] = lambda rng: _draw_modulus(rng, min(most, 2**63 - 1))
        if most >= 2**63 and rng.random() < 0.3:  # Not every strategy takes one so large.
            options["modulus"] = rng.choice((most, rng.randint(2**63, most)))
    elif result.kind in "iu" and out.kind in "iu" and special < 0.35:
        options["overflow"] = "raise"
    elif a == b and result.name in ("float32", "complex64") and a == result and special < 0.2:
        options["precision"] = "high"
    scalars = {"i": (-1, 2, -3, 2**31, 2**63 + 5), "c": (-1, 1j, 0.5 - 2j)}
    scalars = scalars.get(result.kind.replace("u", "i"), (-1, 0.3, 2, -1.5))
    for key in ("alpha", "beta")[: 1 + has_out]:
        if result.kind != "b" and rng.random() < 0.3:
            options[key] = lambda rng: rng.choice(scalars)
    a, b = (f"{dtype} {rng.choice((*_LAYOUTS, 'broadcast'))}" for dtype in (a, b))
    out = f"{out} {rng.choice(_LAYOUTS)}" if has_out else None
    return Product((), (), a, b, out, options, function)


def _draw_modulus(rng, most):
    top = min(most, 2 ** rng.randint(1, most.bit_length()))
    return rng.choice((2, most, top, rng.randint(2, top)))


def _draw_cast(rng, source, casting):
    # ml_dtypes' own rules for bfloat16 are looser than a float's.
    like = {x: np.dtype(np.float16) if x in HALVES else x for x in DEVICE_DTYPES.values()}
    wanted = [x for x in like if np.can_cast(like[source], like[x], casting)]
    alike = [x for x in wanted if is_integer(x) == is_integer(source)]
    return rng.choice(wanted + alike * 2)


def check_family(place, seed, numbers):
    """The cases with these numbers, which are all of one family. Returns how many failed."""
    family = draw_family(place, random.Random(f"{seed} family {numbers[0] % FAMILIES}"))
    product_of = functools.cache(lambda index: family.draw(random.Random(f"{seed} shape {index}")))
    failed = []

    @contextlib.contextmanager
    def reporting(number):
        try:
            yield
        except (Exception, Refused) as error:
            failed.append(number)
            if len(failed) <= _MOST_REPORTS:
                product, frames = product_of(number % (FAMILIES * _SHAPES)), error.__traceback__
                where = traceback.extract_tb(frames)[-1]
                say(
                    f"FAILED --seed {seed} --case {number}: {product}\n"
                    f"  {family.target}, {family.target.strategy}\n"
                    f"  {where.name}:{where.lineno}: {' '.join(repr(error).split())[:400]}"
                )
            if isinstance(error, matmill.DeviceError):  # The GPU may be of no more use.
                raise

    for first in range(0, len(numbers), _QUEUED):
        queued = {}
        for number in numbers[first : first + _QUEUED]:
            with reporting(number):
                product = product_of(number % (FAMILIES * _SHAPES))
                queued[number] = Trial(family.target, product, f"{seed} values {number}").run()
        for number, trial in queued.items():
            with reporting(number):
                trial.check()
    return len(failed)
