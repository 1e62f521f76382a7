"""Each of matmill's functions as a way to spell one product, so that one reference judges all."""

import math

import numpy as np

import matmill


class Matmul:
    """`axes` are those of a and b: the batch's last is c, and a digit is a size."""

    axes = ("mk kn",) * 4 + ("cmk ckn",) * 4
    axes += ("cmk kn", "mk ckn", "1mk ckn", "21mk ckn", "2cmk 21kn", "cmk k", "k ckn", "k k")
    has_one_operand = False

    def __init__(self, rng=None):
        pass

    def operands(self, a, b):
        """What is passed, of the target's arrays."""
        return a, b

    def call(self, target, a, b, out, **options):
        return target.call(matmill.matmul, *self.operands(a, b), out, **options)

    def meaning(self, a, b):
        """Each part of the result, and the NumPy arrays whose plain product it is."""
        return [(..., *self.operands(a, b))]


class Each(Matmul):
    """Three products of falling sizes."""

    axes = ("mk kn",)


class Gram(Matmul):
    axes, has_one_operand = ("mk km", "mk km", "cmk ckm"), True

    def operands(self, a, b):
        return a, a.swapaxes(-1, -2)


class Hermitian(Gram):
    def operands(self, a, b):
        return a, a.swapaxes(-1, -2).conj()


class Einsum(Matmul):
    axes = ("mk kn", "cmk ckn", "cmk kn", "21mk ckn")

    def arguments(self, a, b):
        return "...mk,...kn->...mn", a, b

    def call(self, target, a, b, out, **options):
        arguments = self.arguments(a, b)
        return target.call(matmill.einsum, *arguments, out=out, casting="same_kind", **options)


class SwappedEinsum(Einsum):
    """A family of its own, since a strategy may take only one order of the operands."""

    def arguments(self, a, b):
        return "...nk,...mk->...mn", b.swapaxes(-1, -2), a


class Tensordot(Matmul):
    """K is two axes, which the operands hold in opposite orders."""

    axes = ("mk kn",)

    def call(self, target, a, b, out, **options):
        (m, k), n, inner = a.shape, b.shape[1], _divisor(a.shape[1])
        x, y = a.reshape(m, k // inner, inner), b.reshape(inner, k // inner, n)
        return target.call(matmill.tensordot, x, y, ([1, 2], [1, 0]), out=out, **options)

    def meaning(self, a, b):
        k, inner = len(b), _divisor(len(b))
        return [(..., a, b[np.arange(k).reshape(inner, k // inner).T.ravel()])]


def _divisor(k):
    return max(x for x in range(1, math.isqrt(k) + 2) if k % x == 0)


class Grouped(Matmul):
    axes = ("mk ckn",)

    def __init__(self, rng):
        self._rng = np.random.default_rng(rng.getrandbits(32))

    def call(self, target, a, b, out, **options):
        ends = np.sort(self._rng.integers(0, len(a) + 1, len(b)))
        ends[-1] = len(a)
        self._rows = list(map(slice, [0, *ends], ends))
        return target.call(matmill.grouped_matmul, a, b, target.put(ends).array, out, **options)

    def meaning(self, a, b):
        return [(x, a[x], b[i]) for i, x in enumerate(self._rows) if x.start < x.stop]


class Square(Matmul):
    axes, has_one_operand = ("mm mm", "cmm cmm"), True

    def operands(self, a, b):
        return a, a

    def call(self, target, a, b, out, **options):
        return target.call(matmill.matrix_power, a, 2, out=out, **options)


class MultiDot(Matmul):
    axes = ("mk kn", "cmk kn", "k kn")

    def call(self, target, a, b, out, **options):
        return target.call(matmill.multi_dot, [a, b], out=out, **options)


#: Their plans show all their kernels, and any strategy takes them.
PLANNED = (Matmul, Gram, Hermitian)
OTHERS = (Each, Einsum, SwappedEinsum, Tensordot, Grouped, Square, MultiDot)
