"""Runs PyTorch's own products on matmill, where PyTorch refuses them or is clearly slower.

The kernels go in the dispatcher, just above PyTorch's own. So autograd, autocast, transforms and
composite functions such as `einsum` have done their work by then, and mean what they did.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from matmill import run, strategies
from matmill.arrays import library_of, torch_private
from matmill.arrays.torch_arrays import TORCH
from matmill.arrays.torch_checks import has_names
from matmill.arrays.torch_layouts import TORCH_DTYPES
from matmill.options import DEFAULTS, Options, Scalars, parse_scalars, with_scaling
from matmill.planner import choose_for_gpu
from matmill.run.job import Job
from matmill.runtime.cuda import open_gpu

_KEY = "BackendSelect"  # The last before each device's own kernels, which it leaves in place.
_CLEARLY_FASTER = 0.8  # Of cuBLAS's time. Estimates are good to about a fifth.
_LEAST_SAVING = 1e-5  # Seconds, for what coming this way costs.
_FEWEST_ELEMENTS = 1 << 16  # Smaller operands cannot save that, so they are not even planned.
_FEWEST_CPU_MULTIPLICATIONS = 1 << 22

_INTEGERS = {theirs for ours, theirs in TORCH_DTYPES.items() if ours.kind in "biu"}
_REFUSED_ON_THE_CPU = {torch.bool, torch.uint16, torch.uint32, torch.uint64}
_SUPPORTED = set(TORCH_DTYPES.values())
_TF32 = DEFAULTS._replace(allows_tf32=True)


class _Product(NamedTuple):
    ranks: tuple[int, int]
    adds: bool = False  # It takes a tensor to add, before its operands.
    conjugates: bool = False


_PRODUCTS = {
    "mm": _Product((2, 2)),
    "bmm": _Product((3, 3)),
    "dot": _Product((1, 1)),
    "vdot": _Product((1, 1), conjugates=True),
    "addmm": _Product((2, 2), adds=True),
    "baddbmm": _Product((3, 3), adds=True),
    "addmv": _Product((2, 1), adds=True),  # PyTorch's `mv` calls this.
}

_library: Any = None
_retired: list[Any] = []


def switch(on: bool) -> None:
    """For one thread at a time."""
    global _library
    if on and _library is None:
        library_of(torch.empty(0))
        _library = torch.library.Library("aten", "IMPL")
        for operator, kernel in _kernels():
            _library.impl(operator, kernel, _KEY, with_keyset=True)
    elif _library is not None and not on:
        # Another thread may be waiting for the interpreter inside one of them.
        if keep := getattr(torch.library, "get_kernel", None):  # From PyTorch 2.9.
            _retired.extend(keep(operator, _KEY) for operator, _ in _kernels())
        torch_private.destroy_library(_library)
        _library = None


@functools.cache
def _kernels() -> list[tuple[Any, Callable[..., Any]]]:
    kernels = []
    for name, product in _PRODUCTS.items():
        packet = getattr(torch.ops.aten, name)
        # The `out` forms of dot products call the plain ones.
        operators = [packet.default] + [packet.out] * (product.ranks != (1, 1))
        kernels += [(x, _kernel(x, product, in_place=False)) for x in operators]
        if product.adds:
            operator = getattr(torch.ops.aten, f"{name}_").default
            kernels.append((operator, _kernel(operator, product, in_place=True)))
    return kernels


def _kernel(operator: Any, product: _Product, *, in_place: bool) -> Callable[..., Any]:
    theirs, below = torch_private.redispatcher(operator), torch_private.keys_below(_KEY)

    def kernel(keys: Any, *tensors: Any, **settings: Any) -> Any:
        a, b = tensors[-2:]
        if a.dtype in _INTEGERS or (a.is_cuda and a.numel() + b.numel() >= _FEWEST_ELEMENTS):
            ours = settings | {"out": tensors[0]} if in_place else settings
            if (result := _multiply(product, tensors, in_place, **ours)) is not None:
                return result
        return theirs(keys & below, *tensors, **settings)

    torch_private.hide_from_dynamo(kernel)
    return kernel


# Where a compiled function falls back to eager code, Dynamo would trace all that it calls.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def _multiply(
    product: _Product, tensors: Any, in_place: bool, out: Any = None, alpha: Any = 1, beta: Any = 1
) -> Any:
    """None leaves it to PyTorch, which then also raises its own errors."""
    if not _are_alike(tensors if out is None else (*tensors, out)):
        return None
    *added, a, b = tensors
    shape = (*a.shape[:-1], *b.shape[-1:][: b.ndim - 1])
    if not _is_well_formed(product, tensors, out, shape) or (in_place and out.shape != shape):
        return None
    if not (_is_held(alpha, a.dtype) and _is_held(beta, a.dtype)):
        return None
    a, b = _bare(a), _bare(b)
    a, beta = a.conj() if product.conjugates else a, beta if added else 0
    if a.dtype in _INTEGERS:
        is_large = a.numel() * (b.shape[-1] if b.ndim > 1 else 1) >= _FEWEST_CPU_MULTIPLICATIONS
        if not (a.is_cuda or is_large or a.dtype in _REFUSED_ON_THE_CPU):
            return None
        convert = bool if a.dtype is torch.bool else int
        options, alpha, beta = (
            DEFAULTS._replace(device=None if a.is_cuda else "cpu"),
            convert(alpha),
            convert(beta),
        )
    else:
        options = _TF32 if _allows_tf32() else DEFAULTS
        # With an alpha of 0, PyTorch does not read the operands.
        if not (
            alpha and _is_clearly_faster(run.find_job(a, b, None, None, options, TORCH), bool(beta))
        ):
            return None
    if out is None:
        out = a.new_empty(shape)
    elif out.shape != shape:
        _resize(out, shape)
    target = _bare(out)
    addend = None if not beta else target if added[0] is out else added[0]
    _write(a, b, addend, target, (alpha, beta), options)
    return out


def _bare(tensor: Any) -> Any:
    """Whatever a subclass adds, such as being a parameter, has been seen to by now."""
    return tensor if type(tensor) is torch.Tensor else tensor.as_subclass(torch.Tensor)


def _are_alike(tensors: Any) -> bool:
    """Dense, and of one type and device that matmill has."""
    dtype, device = tensors[0].dtype, tensors[0].device
    for x in tensors:
        is_dense = x.layout is torch.strided and not (x.is_nested or x.is_neg() or has_names(x))
        if not (is_dense and x.dtype is dtype and x.device == device):
            return False
    return dtype in _SUPPORTED and device.type in ("cpu", "cuda")


def _is_held(scalar: Any, dtype: Any) -> bool:
    """Whether PyTorch would convert alpha or beta to this type."""
    if isinstance(scalar, complex) and not dtype.is_complex:
        return False
    if dtype is torch.bool or scalar in (0, 1):
        return True
    if dtype not in _INTEGERS:
        return bool(abs(scalar) <= torch.finfo(dtype).max)
    limits = torch.iinfo(dtype)
    return bool((limits.min or -limits.max) <= scalar <= limits.max)


def _is_well_formed(product: _Product, tensors: Any, out: Any, shape: tuple[int, ...]) -> bool:
    *added, a, b = tensors
    if (a.ndim, b.ndim) != product.ranks:
        return False
    if out is not None and (
        out.is_conj()
        or any(n > 1 and not step for n, step in zip(out.shape, out.stride(), strict=True))
    ):
        return False
    spread = all(
        x.ndim <= len(shape)
        and all(n in (1, m) for n, m in zip(x.shape[::-1], shape[::-1], strict=False))
        for x in added
    )
    return spread and a.shape[-1] == b.shape[-2:][0] and a.shape[:-2] == b.shape[:-2]


def _allows_tf32() -> bool:
    settings = torch.backends.cuda.matmul  # From PyTorch 2.9, the older flag may refuse to be read.
    precision = getattr(settings, "fp32_precision", None)
    return bool(settings.allow_tf32 if precision is None else precision == "tf32")


@functools.lru_cache(4096)
def _is_clearly_faster(job: Job, adds: bool) -> bool:
    """Than cuBLAS on the operands as they are, which is what PyTorch runs."""
    choice, gpu = job.choice, open_gpu(int(job.device_name.partition(":")[2])).gpu
    ordinary = replace(choice.problem, structure=choice.problem.structure._replace(is_gram=False))
    if not ordinary.multiplications or (
        choice.strategy.name == "cublas" and ordinary == choice.problem
    ):
        return False
    try:
        theirs = choose_for_gpu(ordinary, gpu, strategies.Cublas()).seconds
    except ValueError:  # It cannot take this type on this card.
        return False
    ours = choice.seconds + adds * (
        2 * job.request.out.nbytes / gpu.bandwidth + gpu.rates.host_launch
    )
    return ours + _LEAST_SAVING < _CLEARLY_FASTER * theirs


def _resize(out: Any, shape: tuple[int, ...]) -> None:
    if out.numel():
        warnings.warn(
            f"An output with one or more elements was resized since it had shape "
            f"{list(out.shape)}, which does not match the required output shape {list(shape)}.",
            stacklevel=1,
        )
    out.resize_(shape)


def _write(
    a: Any, b: Any, added: Any, out: Any, scaling: tuple[Any, Any], options: Options
) -> None:
    def multiply(target: Any, scalars: Scalars) -> Any:
        job = run.find_job(a, b, target, scalars, with_scaling(options, scalars), TORCH)
        return job.run(a, b, target, scalars)

    if out.dtype is torch.bool:  # It takes no scaling.
        result = multiply(out.new_empty(out.shape), None) if scaling[0] else torch.zeros_like(out)
        out.copy_(result if added is None else result | added)
        return
    if added is None or added is out:
        multiply(out, parse_scalars(*scaling, out))
    elif out.untyped_storage().data_ptr() in [
        x.untyped_storage().data_ptr() for x in (a, b, added)
    ]:
        # Filling it first would spoil an input.
        out.copy_(multiply(out.new_empty(out.shape).copy_(added), parse_scalars(*scaling, out)))
    else:
        multiply(out.copy_(added), parse_scalars(*scaling, out))
