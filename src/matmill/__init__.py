"""One NumPy-compatible matmul for every type, shape and layout, on NVIDIA GPUs and the CPU.

The names below, and those in `matmill.strategies.__all__`, are the whole public interface.
"""

import importlib
from typing import TYPE_CHECKING

from matmill import strategies
from matmill.api import Plan, grouped_matmul, matmul, matmul_each, plan
from matmill.arrays.operations import transpose
from matmill.chains import matrix_power, multi_dot
from matmill.contractions import einsum, tensordot
from matmill.drop_in import disable, enable
from matmill.errors import DeviceError
from matmill.verification import Verification, verify

if TYPE_CHECKING:
    from matmill.checker import check
    from matmill.checker.report import Finding, Report
    from matmill.files.public import load, save
else:
    # The parsers and the checker are loaded on first use.
    _LATER = {"load": "files.public", "save": "files.public", "check": "checker"}
    _LATER |= {"Finding": "checker.report", "Report": "checker.report"}

    def __getattr__(name):
        if name not in _LATER:
            raise AttributeError(f"module 'matmill' has no attribute {name!r}")
        return getattr(importlib.import_module(f"matmill.{_LATER[name]}"), name)

    def __dir__():
        return sorted({*globals(), *__all__})


__version__ = "0.1.0"

__all__ = [
    "DeviceError",
    "Finding",
    "Plan",
    "Report",
    "Verification",
    "__version__",
    "check",
    "disable",
    "einsum",
    "enable",
    "grouped_matmul",
    "load",
    "matmul",
    "matmul_each",
    "matrix_power",
    "multi_dot",
    "plan",
    "save",
    "strategies",
    "tensordot",
    "transpose",
    "verify",
]
