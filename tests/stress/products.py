"""A product described in words, its random values, and the judgement of its result."""

import dataclasses
import random

import numpy as np
from support import (
    assert_product,
    laid_out,
    poisoned,
    product_dtype,
    product_shape,
    random_values,
    to_numpy,
)

import matmill
from matmill.dtypes import HALVES, is_integer
from matmill.strategy import ClassicStrategy
from stress.functions import Each, Gram, Grouped, Matmul

_BITS = (None, None, 1, 2, 4, 7, 8, 9, 15, 16, 17, 24, 25, 31, 32, 33, 48, 63)
_WIDE_EXPONENTS = ("bfloat16", "float32", "float64", "complex64", "complex128")


@dataclasses.dataclass(frozen=True)
class Product:
    """Each array is a type and a layout. With no `out`, matmill allocates the result."""

    a_shape: tuple
    b_shape: tuple
    a: str
    b: str
    out: str | None = None
    options: dict = dataclasses.field(default_factory=dict)
    function: type = Matmul
    conjugates: tuple = (False, False)  # In PyTorch, where a conjugate is a view.

    def __str__(self):
        call, out = self.function.__name__, f" -> {self.out}" if self.out else ""
        call += f" conjugating {self.conjugates}" * any(self.conjugates)
        return f"{call} {self.a} {self.a_shape} @ {self.b} {self.b_shape}{out} {self.options}"

    def arrays(self, seed):
        """a, b and out, for each product of the call."""
        rng = random.Random(seed)
        return [self._arrays(rng, part) for part in range(1, 4 if self.function is Each else 2)]

    def _arrays(self, rng, part):
        shapes = [tuple(-(-n // part) for n in shape) for shape in (self.a_shape, self.b_shape)]
        (a_type, a_layout), (b_type, b_layout) = self.a.split(), self.b.split()
        result = product_dtype(np.empty(0, a_type), np.empty(0, b_type), self.options.get("dtype"))
        a, b = (_values(rng, *pair, result) for pair in zip(shapes, (a_type, b_type), strict=True))
        if self.options.get("precision") == "high":  # Values that TF32 holds.
            a, b = (x.real.astype(np.float16).astype(x.dtype) for x in (a, b))
        elif {a_type, b_type, result.name} <= {*_WIDE_EXPONENTS} and rng.random() < 0.1:
            scale = 2.0 ** (40 if self.function.has_one_operand else 112)
            a, b = (a / scale).astype(a_type), (b * scale).astype(b_type)
        a, b = _laid_out(a, a_layout), _laid_out(b, b_layout)
        if self.out is None:
            return a, b, None
        shape = product_shape(a, b[0] if self.function is Grouped else b)
        dtype, layout = self.out.split()
        if "beta" in self.options:
            old = random_values(shape, dtype, rng.getrandbits(32), rng.choice(_BITS))
            return a, b, laid_out(old, layout)
        return a, b, laid_out(poisoned(shape, dtype), layout)


def _values(rng, shape, dtype, result):
    """Random, or with the extremes and the lone outliers that fool a scan."""
    bits = 3 if result in HALVES else rng.choice(_BITS)  # Halves would overflow.
    values, style = random_values(shape, dtype, rng.getrandbits(32), bits), rng.random()
    if not values.size:
        return values
    somewhere = rng.choice((0, -1, rng.randrange(values.size)))
    if values.dtype.kind in "iu" and is_integer(result):
        limits = np.iinfo(dtype)
        extreme = rng.choice((limits.min, limits.max, min(limits.max, 255), limits.max // 2 + 1))
        if style < 0.1:
            values[...] = extreme
        elif style < 0.3:
            values.flat[somewhere] = extreme
    elif not is_integer(values.dtype) and result.kind != "c" and style < 0.1:
        values.flat[somewhere] = rng.choice((np.inf, -np.inf, np.nan))
    return values


def _laid_out(values, layout):
    if layout == "broadcast":
        return np.broadcast_to(laid_out(values[:1], "rows"), values.shape)
    return laid_out(values, layout)


class Trial:
    """One call, in steps, so that many can be queued before the first is waited for."""

    def __init__(self, target, product, seed):
        self._target, self._product = target, product
        self._values = product.arrays(seed)
        self._placed = [[x if x is None else target.put(x) for x in xs] for xs in self._values]
        self._function = product.function(random.Random(f"{seed} call"))
        self._made = self._overflow = None

    def _arrays(self):
        placed = self._placed
        return [(*self._conjugated(a.array, b.array), out and out.array) for a, b, out in placed]

    def _conjugated(self, *operands):
        flags = self._product.conjugates
        return [x.conj() if flag else x for x, flag in zip(operands, flags, strict=True)]

    def plan(self):
        a, b, out = self._arrays()[0]
        operands = self._function.operands(a, b[0] if self._product.function is Grouped else b)
        return self._target.call(matmill.plan, *operands, out, **self._product.options)

    def run(self):
        call, options = self._target.call, self._product.options
        try:
            if self._product.function is Each:
                a, b, out = map(list, zip(*self._arrays(), strict=True))
                self._made = call(matmill.matmul_each, a, b, self._product.out and out, **options)
            else:
                self._made = [self._function.call(self._target, *self._arrays()[0], **options)]
        except OverflowError as error:
            self._overflow = error
        return self

    def check_surroundings(self):
        for a, b, out in self._placed:
            a.assert_untouched()
            b.assert_untouched()
            if out:
                out.read()

    def check(self):
        self.check_surroundings()
        options, products = self._product.options, [self._meaning(*x) for x in self._values]
        if self._overflow:
            assert options.get("overflow") == "raise", self._overflow
            fitting = (_fits(*values, options) for parts in products for _, values in parts)
            assert not all(fitting), self._overflow
            for _, _, out in self._placed:
                if out:
                    out.assert_untouched()
            return
        for parts, (_, _, out), made in zip(products, self._placed, self._made, strict=True):
            result = out.read() if out else to_numpy(made)
            assert sum(result[where].size for where, _ in parts) == result.size
            for where, values in parts:
                _assert_right(result[where], values, options, self._epsilons(values[0]))
            if self._is_mirrored():
                # NumPy takes bfloat16's NaNs to differ.
                result = result.astype(np.float32) if result.dtype in HALVES else result
                np.testing.assert_array_equal(result, self._function.operands(result, None)[1])

    def _meaning(self, a, b, out):
        parts = self._function.meaning(*self._conjugated(a, b))
        return [(where, (x, y, out if out is None else out[where])) for where, x, y in parts]

    def _epsilons(self, a):
        """A classic strategy's single chain drifts on a Gram product's diagonal."""
        is_classic = isinstance(self._target.strategy, ClassicStrategy)
        if not (is_classic and isinstance(self._function, Gram)):
            return 16
        m, k = a.shape[-2:]
        return np.maximum(16, np.eye(m) * k / 2)

    def _is_mirrored(self):
        options, strategy = self._product.options, self._target.strategy
        is_plain = "beta" not in options and "batch_invariant" not in options
        is_plain &= np.isreal(options.get("alpha", 1)) and not isinstance(strategy, ClassicStrategy)
        return isinstance(self._function, Gram) and is_plain


def _assert_right(result, values, options, epsilons):
    if "modulus" in options or "overflow" in options:
        assert result.dtype == _stored_dtype(*values, options)
        np.testing.assert_array_equal(result.astype(object), _true_value(*values, options))
    else:
        known = {key: options[key] for key in ("dtype", "alpha", "beta") if key in options}
        assert_product(result, *values, **known, epsilons=epsilons)


def _stored_dtype(a, b, out, options):
    return product_dtype(a, b, options.get("dtype")) if out is None else out.dtype


def _fits(a, b, out, options):
    limits, value = np.iinfo(_stored_dtype(a, b, out, options)), _true_value(a, b, out, options)
    return np.all((limits.min <= value) & (value <= limits.max))


def _true_value(a, b, out, options):
    """In Python's integers. Their own `@` is too slow, so the sums are of 16-bit digits."""
    by_weight = [0] * 7
    for i, x in enumerate(_digits(a)):
        for j, y in enumerate(_digits(b)):
            by_weight[i + j] += x @ y
    value = 0
    for digit in reversed(by_weight):
        value = (value << 16) + np.asarray(digit, np.int64).astype(object)
    value = options.get("alpha", 1) * value
    if "beta" in options:
        value = value + options["beta"] * out.astype(object)
    return value % options["modulus"] if "modulus" in options else value


def _digits(x):
    """From the lowest. Only the highest has a sign."""
    wide = x.astype(np.int64 if x.dtype.kind == "i" else np.uint64)
    *low, high = (wide >> shift for shift in range(0, 8 * x.itemsize, 16))
    return [digit.astype(np.float64) for digit in (*(digit & 0xFFFF for digit in low), high)]
