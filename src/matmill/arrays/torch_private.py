"""Every private name of PyTorch's that matmill calls. If one goes, importing this says which."""

from __future__ import annotations

from operator import attrgetter
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad

if torch.__version__ < "2.7":  # PyTorch compares these as versions.
    raise TypeError(
        f"matmill takes tensors from PyTorch 2.7 on, not {torch.__version__}: upgrade it"
    )


def _find(name: str) -> Any:
    try:
        return attrgetter(name)(torch)
    except AttributeError:
        raise RuntimeError(
            f"matmill needs torch.{name}, which PyTorch {torch.__version__} does not have: "
            "upgrade matmill, or install an earlier PyTorch"
        ) from None


def _no_cuda(*arguments: Any) -> NoReturn:
    raise RuntimeError(f"PyTorch {torch.__version__} was built without CUDA")


def _find_for_cuda(name: str) -> Any:
    return _find(name) if torch.backends.cuda.is_built() else _no_cuda


# What torch.compile's own code uses: each saves a call about a microsecond or more.
current_stream = _find_for_cuda("_C._cuda_getCurrentRawStream")
is_tracing = _find("_C._is_tracing")
empty_on_current_gpu = _find_for_cuda("_C._dynamo.guards._empty_strided_cuda")
TensorGuards = _find("_C._dynamo.guards.TensorGuards")

# These have no public counterpart.
FakeTensor = _find("_subclasses.FakeTensor")
no_torch_function = _find("_C._disabled_torch_function_impl")
is_zero_tensor = _find("Tensor._is_zerotensor")
is_batched_gradient = _find("_C._functorch.is_legacy_batchedtensor")
_dispatch_mode_count = _find("_C._len_torch_dispatch_stack")
is_in_torch_func = _find("_C._are_functorch_transforms_active")
below_autograd = _find("_C._AutoDispatchBelowAutograd")
set_forward_mode = _find("autograd.forward_ad._set_fwd_grad_enabled")
are_tangents_carried = _find("_C._is_fwd_grad_enabled")
destroy_library = _find("library.Library._destroy")
_DispatchKey, _keys_after = _find("_C.DispatchKey"), _find("_C._dispatch_keyset_full_after")
_transforms = _find("_C._functorch.get_interpreter_stack")
_FUNCTIONALIZE = _find("_C._functorch.TransformType.Functionalize")
_VMAP = _find("_C._functorch.TransformType.Vmap")
_JVP = _find("_C._functorch.TransformType.Jvp")
_find("autograd.forward_ad._current_level")  # It changes, so it is read at each use.


def is_in_forward_mode() -> bool:
    level: int = forward_ad._current_level
    return level >= 0


def is_recorded() -> bool:
    """Whether a tracer or a dispatch mode must see each operator."""
    return bool(_dispatch_mode_count() or torch.jit.is_tracing())


def is_watched() -> Any:
    """`is_in_forward_mode() or is_recorded()` in one frame, since every call asks."""
    return forward_ad._current_level >= 0 or _dispatch_mode_count() or is_tracing()


def is_in_jvp() -> bool:
    """Whether a `torch.func.jvp` lies outside the transform that is being served."""
    return any(transform.key() == _JVP for transform in (_transforms() or ())[:-1])


def is_only_functionalized() -> bool:
    """Whether `torch.func.functionalize` is at work, with no transform that differentiates."""
    return {transform.key() for transform in _transforms() or ()} - {_VMAP} == {_FUNCTIONALIZE}


def keys_below(key: str) -> Any:
    return _keys_after(getattr(_DispatchKey, key))


def redispatcher(operator: Any) -> Any:
    """`operator.redispatch`, with no Python frame round it."""
    return operator._handle.redispatch_boxed


def hide_from_dynamo(function: Any) -> None:
    """Its own frame only. `torch.compiler.disable` would add 2 µs to each call."""
    _find("_dynamo.eval_frame.skip_code")(function.__code__)
