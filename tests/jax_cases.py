"""Generated JAX programs, each run with our product and with `jnp.matmul`.

They need four devices, which XLA must be told of before it starts.
"""

import contextlib
import math
from random import Random

import jax
import jax.numpy as jnp
import numpy as np
from compositions import mapped_shapes, of_one, random_shapes, values
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import matmill

KINDS = [AxisType.Auto, AxisType.Explicit]


def _vjp(f, x):
    result, pull_back = jax.vjp(f, x)
    return pull_back(jnp.cos(result))[0]


def _linearize(f, x):
    result, linear = jax.linearize(f, x)
    return jax.linear_transpose(linear, x)(result + linear(x))[0]


def _scan(f, x):
    return jax.lax.scan(lambda x, _: (jnp.cos(x), f(x)), x, length=2)[1].sum(0)


def _custom_vjp(f):
    wrapped = jax.custom_vjp(f)
    wrapped.defvjp(lambda *x: (f(*x), x), lambda x, g: jax.vjp(f, *x)[1](2 * g))
    return wrapped


def _loss(f):
    return lambda x: jnp.sin(f(x)).real.sum()


OF_ONE = {
    "grad": lambda f, x: jax.grad(_loss(f))(x),
    "jvp": lambda f, x: jax.jvp(f, (x,), (jnp.cos(x),))[1],
    "vjp": _vjp,
    "linearize": _linearize,
    "scan": _scan,
    "jacrev": lambda f, x: jax.jacrev(lambda x: jnp.sin(f(x)).real.sum(keepdims=True))(x),
    "jacfwd": lambda f, x: jax.jacfwd(lambda t: f(t[0] * x + t[1]))(jnp.ones(2)),
}
OF_BOTH = {"jit": jax.jit, "remat": jax.checkpoint, "custom_vjp": _custom_vjp}


def _stack(random, shapes, depth, sizes=(1, 2, 3)):
    """Steps, from the innermost, and the shapes that the outermost takes."""
    steps = []
    for name in random.choices([*OF_ONE, *OF_BOTH, "grad", "vmap", "vmap", "vmap"], k=depth):
        setting = random.randrange(2)
        if name == "vmap":
            shapes, setting = mapped_shapes(random, shapes, random.choice(sizes))
        steps.append((name, setting))
    return steps, shapes


def _transformed(function, steps):
    for name, setting in steps:
        if name == "vmap":
            function = jax.vmap(function, setting)
        elif name in OF_ONE:
            function = of_one(function, setting)(OF_ONE[name])
        else:
            function = OF_BOTH[name](function)
    return function


def _operands(random, shapes):
    is_complex = random.random() < 0.3
    return [values(random.getrandbits(32), x, is_complex and random.random() < 0.7) for x in shapes]


def _compare(run, description):
    """False where JAX refuses the program even with its own product."""
    try:
        expected = run(lambda a, b: jnp.matmul(a, b))
    except Exception:
        return False
    try:
        result = run(lambda a, b: matmill.matmul(a, b))
        ours, theirs = jax.typeof(result), jax.typeof(expected)
        assert ours == theirs, f"{ours!r} on {ours.sharding} is not {theirs!r} on {theirs.sharding}"
        np.testing.assert_allclose(result, expected, rtol=1e-7, atol=1e-9, strict=True)
        assert result.sharding.is_equivalent_to(expected.sharding, result.ndim), (
            f"{result.sharding} is not {expected.sharding}"
        )
    except Exception as error:
        error.add_note(str(description))
        raise
    return True


def on_one_device(seed):
    random = Random(seed)
    shapes = random_shapes(random, (0, *(1, 2, 2, 3) * 6))
    steps, shapes = _stack(random, shapes, random.randint(1, 4))
    operands = list(map(jnp.asarray, _operands(random, shapes)))
    return _compare(lambda f: jax.jit(_transformed(f, steps))(*operands), (seed, shapes, steps))


def _mesh(random, kinds):
    sizes = random.choice([(2,), (2, 2), (2, 2)])
    devices = np.reshape(jax.devices("cpu")[: math.prod(sizes)], sizes)
    types = tuple(random.choices(kinds, k=len(sizes)))
    return jax.sharding.Mesh(devices, tuple("xy"[: len(sizes)]), axis_types=types)


def _spec(random, shape, names):
    """Each mesh axis may split any axis of the array that it divides."""
    axes = [()] * len(shape)
    for name in names:
        fitting = [i for i, n in enumerate(shape) if n % (2 << len(axes[i])) == 0]
        if fitting and random.random() < 0.6:
            axes[random.choice(fitting)] += (name,)
    return P(*(x or None for x in axes))


def on_sharded_arrays(seed):
    """Outside `shard_map`, on automatic and explicit mesh axes."""
    random = Random(seed)
    mesh = _mesh(random, random.choice([[AxisType.Auto], [AxisType.Explicit]] * 2 + [KINDS]))
    shapes = random_shapes(random, (1, 2, 4, 4))
    steps, shapes = _stack(random, shapes, random.choice((0, 0, 1, 2)), (2,))
    specs = [_spec(random, x, mesh.axis_names) for x in shapes]
    host = _operands(random, shapes)
    operands = jax.device_put(host, [NamedSharding(mesh, x) for x in specs])
    if random.random() < 0.2:
        index = random.randrange(2)
        operands[index], specs[index] = host[index], "NumPy"
    is_jitted, is_set = bool(steps) or random.random() < 0.5, random.random() < 0.5

    def run(product):
        function = _transformed(product, steps)
        with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
            return (jax.jit(function) if is_jitted else function)(*operands)

    return _compare(run, (seed, mesh, shapes, specs, steps, is_jitted, is_set))


def in_shard_map(seed):
    """With transforms inside it and outside. Any axis of either operand may be split, K too."""
    random = Random(seed)
    mesh = _mesh(random, [random.choice(KINDS)])
    names = mesh.axis_names[: random.choice((1, 2, 2, 2))]
    inner, shapes = _stack(random, random_shapes(random), random.choice((0, 0, 1)))
    specs = [_spec(random, [4] * len(x), names) for x in shapes]
    shapes = [
        tuple(n * 2 ** len(axes or ()) for n, axes in zip(shape, spec, strict=True))
        for shape, spec in zip(shapes, specs, strict=True)
    ]
    used = [name for name in names if any(name in (axes or ()) for x in specs for axes in x)]
    summed = tuple(name for name in used if random.random() < 0.4)
    kept = tuple(name for name in used if name not in summed)
    outer, shapes = _stack(random, shapes, random.choice((0, 1, 1)))
    outer += [("grad", random.randrange(2))] * (random.random() < 0.6)
    operands = _operands(random, shapes)
    is_checked = random.random() < 0.7
    # An eager shard_map compiles each operation apart, which takes seconds.
    is_jitted = len(inner + outer) > 1 or random.random() < 0.85

    def run(product):
        def on_blocks(a, b):
            result = _transformed(product, inner)(a, b)[None]
            return jax.lax.psum(result, summed) if summed else result

        def function(*operands):
            if mesh.explicit_axes:
                operands = jax.sharding.reshard(operands, tuple(specs))
            settings = {"axis_names": set(names), "check_vma": is_checked}
            split = jax.shard_map(in_specs=tuple(specs), out_specs=P(kept or None), **settings)
            return split(on_blocks)(*operands)

        with jax.set_mesh(mesh):
            function = _transformed(function, outer)
            return (jax.jit(function) if is_jitted else function)(*map(jnp.asarray, operands))

    return _compare(run, (seed, mesh, names, shapes, specs, summed, inner, outer, is_checked))


def in_pmap(seed):
    random = Random(seed)
    inner, shapes = _stack(random, random_shapes(random), random.choice((0, 1)))
    shapes, axes = mapped_shapes(random, shapes, 2)
    outer = [(random.choice(("grad", "jvp", "vjp")), random.randrange(2))] * random.randrange(2)
    operands = list(map(jnp.asarray, _operands(random, shapes)))

    def run(product):
        return _transformed(jax.pmap(_transformed(product, inner), "i", in_axes=axes), outer)(
            *operands
        )

    return _compare(run, (seed, shapes, inner, axes, outer))
