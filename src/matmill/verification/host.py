"""Any library's array, from any device, as NumPy's."""

from __future__ import annotations

from typing import Any

import numpy as np

from matmill.arrays.numpy_arrays import NUMPY
from matmill.run.operands import Operands
from matmill.runtime.cuda import open_gpu
from matmill.verification.reference import Array


def to_host(array: Any) -> Array:
    operands = Operands((array.detach() if hasattr(array, "detach") else array,), ())
    with operands.opened(None) as (plain,):
        if operands.gpu is None:
            return NUMPY.plain(plain)
        library, device = operands.lead, open_gpu(operands.gpu)
        spec, stream = library.describe(plain), library.current_stream(operands.gpu)
        if not spec.nbytes:
            return np.empty(spec.shape, spec.dtype)
        # The bytes as they lie, gaps and all: packing them would trust a kernel of ours.
        low, high = spec.extent
        memory = np.empty(high - low, np.uint8)
        device.copy(memory.ctypes.data, library.pointer(plain) + low, memory.size, stream)
        device.synchronize(stream)
        return NUMPY.plain(np.ndarray(spec.shape, spec.dtype, memory, -low, spec.strides))
