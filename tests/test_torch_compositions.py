"""Random stacks of PyTorch's transforms, each run with our product and with `torch.matmul`."""

from random import Random

import pytest
from compositions import mapped_shapes, of_one, random_shapes, seeds, values

import matmill

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.jit.script|performance drop)")
func = torch.func


def _real(x):
    return x.real + 2 * x.imag if x.is_complex() else x


def _along_a_plane(jacobian):
    """Jacobians take only real arguments, and stay small with two."""

    def transform(f, x):
        start = torch.ones(2, dtype=torch.float64, device=x.device)
        return jacobian(lambda t: _real(f(t[0] * x + t[1] * x.cos())).sin().sum())(start)

    return transform


def _vjp(f, x):
    result, pull_back = func.vjp(f, x)
    return pull_back(result.cos())[0]


def _jacobian(jacobian):
    def transform(f, x):
        full = jacobian(lambda t: _real(f(x * t)).reshape(-1)[:3])(_real(x))
        return full.sum(0)

    return transform


OF_ONE = {
    "grad": lambda f, x: func.grad(lambda x: _real(f(x)).sin().sum())(x),
    "grad of sgn": lambda f, x: func.grad(lambda x: _real(f(x)).sgn().sum())(x),
    "jvp": lambda f, x: func.jvp(f, (x,), (x.cos(),))[1],
    "vjp": _vjp,
    "jacrev": _jacobian(func.jacrev),
    "jacfwd": _along_a_plane(func.jacfwd),
    "hessian": _along_a_plane(func.hessian),
}


def _backward(function, operands):
    """Autograd's own, twice, and then with a batch of gradients."""
    operands = [x.requires_grad_() for x in operands]
    result = function(*operands)
    loss = _real(result).sin().sum() + sum(_real(x).square().sum() for x in operands)
    first = torch.autograd.grad(loss, operands, create_graph=True)
    batches = [torch.stack([x, 1 - x]).detach() for x in first]
    return result, first, torch.autograd.grad(first, operands, batches, is_grads_batched=True)


def _backward_once(function, operands):
    result = function(*(x.requires_grad_() for x in operands))
    loss = _real(result).sin().sum() + sum(_real(x).sum() for x in operands)
    return result, torch.autograd.grad(loss, operands)


def _forward(function, operands):
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level():
        result = function(*(forward_ad.make_dual(x, x.cos()) for x in operands))
        return tuple(forward_ad.unpack_dual(result + _real(result.sum())))


def _called(function, operands):
    return function(*operands)


def compare(seed, device="cpu", is_compiled=False, **options):
    """False where PyTorch refuses the stack even with its own product."""
    random = Random(seed)
    shapes, steps = random_shapes(random, (0, *(1, 2, 2, 3) * 6)), []
    depth = random.randint(0, 2 if is_compiled else 4)
    for _ in range(depth):
        # Derivatives of a higher order take seconds, and are too ill-conditioned to compare.
        order = sum({"vmap": 0, "hessian": 2}.get(name, 1) for name, _ in steps)
        name = random.choice([*OF_ONE, *["vmap"] * 5]) if order < 2 else "vmap"
        setting = random.randrange(2)
        if name == "vmap":
            shapes, setting = mapped_shapes(random, shapes, random.randint(1, 3))
        steps.append((name, setting))
    is_complex = random.random() < 0.4
    arrays = [
        values(seed + i, x, is_complex and random.random() < 0.7) for i, x in enumerate(shapes)
    ]
    alpha = random.choice(
        (1, 1, -2, 0.5, 1 - 0.5j if any(x.dtype.kind == "c" for x in arrays) else 3)
    )
    drivers = (_backward_once,) if is_compiled else (_called, _backward, _forward)
    drive, is_dynamic = random.choice((_called, *drivers)), random.random() < 0.3

    def theirs(a, b):
        dtype = torch.promote_types(a.dtype, b.dtype)
        return alpha * torch.matmul(a.to(dtype), b.to(dtype))

    if is_compiled:
        steps.insert(random.choice((depth, depth, random.randint(0, depth))), ("compile", None))

    def run(function):
        if is_compiled:
            torch.compiler.reset()
        for name, setting in steps:
            if name == "compile":
                function = torch.compile(
                    function, fullgraph=True, backend="aot_eager", dynamic=is_dynamic
                )
            elif name == "vmap":
                function = func.vmap(function, setting)
            else:
                function = of_one(function, setting)(OF_ONE[name])
        return drive(function, [torch.tensor(x, device=device) for x in arrays])

    try:
        expected = run(theirs)
    except Exception:
        return False
    try:
        result = run(lambda a, b: matmill.matmul(a, b, alpha=alpha, **options))
        torch.testing.assert_close(result, expected)
    except Exception as error:
        error.add_note(str((seed, shapes, steps, alpha, drive.__name__, is_dynamic)))
        raise
    return True


@pytest.mark.parametrize("device", ["cpu", "meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_stacks_of_transforms(device):
    compared = [compare(seed, device) for seed in seeds(150 if device == "cpu" else 25)]
    assert sum(compared) > len(compared) / 2


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_compiled_stacks_of_transforms(device):
    compared = [compare(seed, device, is_compiled=True) for seed in seeds(5)]
    assert sum(compared) > len(compared) / 2
