"""Random operands and stacks of transforms, for comparing with a framework's own matmul.

MATMILL_TEST_DEPTH multiplies the number of cases.
"""

import os

import numpy as np

DEPTH = int(os.environ.get("MATMILL_TEST_DEPTH", "1"))


def seeds(count):
    return range(count * DEPTH)


def random_shapes(random, sizes=(1, 2, 2, 3)):
    """Of two operands: vectors, matrices, and batches that broadcast."""
    m, k, n, *batch = random.choices(sizes, k=5)

    def shape(core):
        rank = random.choice((1, 2, 2, 3, 3, 4))
        own = [random.choice((size, size, 1)) for size in batch]
        return (k,) if rank == 1 else (*own[4 - rank :], *core)

    return [shape((m, k)), shape((k, n))]


def values(seed, shape, is_complex):
    parts = np.random.default_rng(seed).uniform(-1, 1, (2, *shape))
    return np.asarray(parts[0] + 1j * parts[1] if is_complex else parts[0])


def mapped_shapes(random, shapes, size):
    """The shapes with an axis for `vmap` in one or both, and where it is in each."""
    chosen = random.choice(([0], [1], [0, 1]))
    axes = [random.randint(0, len(x)) if i in chosen else None for i, x in enumerate(shapes)]
    shapes = [x if i is None else (*x[:i], size, *x[i:]) for x, i in zip(shapes, axes, strict=True)]
    return shapes, tuple(axes)


def of_one(function, index):
    """Turns a transform of a function of one operand into one of a function of both."""

    def apply(transform):
        def transformed(*operands):
            def partial(x):
                return function(*operands[:index], x, *operands[index + 1 :])

            return transform(partial, operands[index])

        return transformed

    return apply
