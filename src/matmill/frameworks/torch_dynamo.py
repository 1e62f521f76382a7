"""What `torch.compile` traces. It is apart because Dynamo takes a second to import."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from matmill.frameworks import torch_calls, torch_groups, torch_ops
from matmill.frameworks.torch_options import encode_given
from matmill.options import Given, Scalars

# Dynamo cannot trace a forward-mode rule, but the stages after it can.
torch.compiler.allow_in_graph(torch_ops.transformed_product)
torch.compiler.allow_in_graph(torch_groups.product)


def multiply(a: Any, b: Any, out: Any, scalars: Scalars, stream: Any, given: Given) -> Any:
    """Dynamo traces NumPy's arrays too, as tensors."""
    x, y, z = as_tensor(a), as_tensor(b), as_tensor(out)
    result = torch_calls.multiply(x, y, z, scalars, stream, encode_given(given))
    if out is not None:
        return out
    return result if isinstance(a, torch.Tensor) or isinstance(b, torch.Tensor) else result.numpy()


def multiply_grouped(
    arrays: tuple[Any, Any, Any], out: Any, scalars: Scalars, stream: Any, given: Given
) -> Any:
    a, b, offsets = [as_tensor(x) for x in arrays]
    result = torch_calls.multiply_grouped(
        (a, b, offsets), out, scalars, stream, encode_given(given)
    )
    return result if any(isinstance(x, torch.Tensor) for x in arrays) else result.numpy()


def as_tensor(array: Any) -> Any:
    if array is None or isinstance(array, torch.Tensor):
        return array
    return torch.from_numpy(np.asarray(array))
