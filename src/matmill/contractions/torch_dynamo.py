"""What `torch.compile` traces. Dynamo records one call, and the stages after it look inside."""

from __future__ import annotations

from typing import Any

import torch

from matmill import contractions
from matmill.frameworks.torch_calls import check_stream
from matmill.frameworks.torch_dynamo import as_tensor
from matmill.frameworks.torch_options import decode, encode_given
from matmill.options import Given, Scalars, with_scaling


def contract(
    text: str,
    arrays: tuple[Any, ...],
    out: Any,
    optimize: Any,
    scalars: Scalars,
    stream: Any,
    given: Given,
) -> Any:
    check_stream(stream)
    tensors = [as_tensor(x) for x in arrays]
    result = _recorded(text, tensors, as_tensor(out), optimize, scalars, encode_given(given))
    if out is not None:
        return out
    return result if any(isinstance(x, torch.Tensor) for x in arrays) else result.numpy()


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _recorded(
    text: str, tensors: list[Any], out: Any, optimize: Any, scalars: Scalars, options: str
) -> Any:
    return contractions.contract(
        text, tensors, out, optimize, scalars, with_scaling(decode(options), scalars)
    )
