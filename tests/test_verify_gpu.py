"""What real GPUs work out passes `verify`, and real TF32 passes only when it is allowed."""

import pytest

import matmill
from matmill import verify

pytestmark = pytest.mark.gpu

KINDS = ("normal", "positive", "constant", "cancelling")
SHAPES = ((48, 40, 56), (136, 1024, 120), (16, 32768, 16), (1, 8192, 24))
TYPES = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")


@pytest.fixture(autouse=True)
def full_precision(torch):
    names = (
        "allow_tf32",
        "allow_fp16_reduced_precision_reduction",
        "allow_bf16_reduced_precision_reduction",
    )
    settings = torch.backends.cuda.matmul
    before = {name: getattr(settings, name) for name in names}
    for name in names:
        setattr(settings, name, False)
    yield
    for name, value in before.items():
        setattr(settings, name, value)


def operands(torch, kind, shape, dtype):
    (m, k, n), dtype = shape, getattr(torch, dtype)
    wide = torch.complex128 if dtype.is_complex else torch.float64
    draw = torch.randn if kind == "normal" else torch.rand
    generator = torch.Generator().manual_seed(k)
    a, b = (draw(size, dtype=wide, generator=generator) for size in ((m, k), (k, n)))
    if kind == "constant":
        a, b = torch.full_like(a, 0.1), torch.full_like(b, 0.7)
    if kind == "cancelling":  # The sums grow for half of K, and then fall to about zero.
        a[:, k // 2 :] *= -1
    return a.to(dtype).cuda(), b.to(dtype).cuda()


def assert_all_pass(torch, dtype, multiply, shapes=SHAPES, /, **options):
    faults = []
    for kind in KINDS:
        for shape in shapes:
            a, b = operands(torch, kind, shape, dtype)
            if not (report := verify(a, b, multiply(a, b), **options)):
                faults.append(f"{kind} {shape}: {report}")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("dtype", TYPES)
def test_pytorchs_products_pass(torch, dtype):
    assert_all_pass(torch, dtype, torch.matmul)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_unrounded_sums_of_tensor_cores_pass(torch, dtype):
    def multiply(a, b):
        return torch.mm(a, b, out_dtype=torch.float32)

    assert_all_pass(torch, dtype, multiply, dtype=torch.float32)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_long_unsplit_sum_on_tensor_cores_passes(torch, dtype):
    """The result has enough tiles to fill the card, so K is not split. A corner is checked."""
    for draw in (torch.rand, torch.randn):
        torch.manual_seed(0)
        a = draw(4096, 16384, device="cuda").to(getattr(torch, dtype))
        c = torch.mm(a, a.T, out_dtype=torch.float32)
        report = verify(a[:48], a[:40].T, c[:48, :40], dtype=torch.float32)
        assert report, report


@pytest.mark.parametrize("dtype", TYPES)
def test_our_own_products_pass(torch, dtype):
    assert_all_pass(torch, dtype, matmill.matmul, SHAPES[1:3])


@pytest.mark.parametrize("kind", ["normal", "positive", "cancelling"])
@pytest.mark.parametrize("shape", [(256, 256, 256), (128, 8192, 128)])
def test_tf32_passes_only_when_it_is_allowed(torch, kind, shape):
    a, b = operands(torch, kind, shape, "float32")
    torch.backends.cuda.matmul.allow_tf32 = True
    c = a @ b
    assert not verify(a, b, c)
    report = verify(a, b, c, strict=False)
    assert (bool(report), report.precision) == (True, "TF32"), report
    report = verify(a, b, matmill.matmul(a, b, precision="high"), strict=False)
    assert report, report
