"""Finds the device to measure on, and the libraries that run there."""

from __future__ import annotations

import contextlib
import datetime
import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

import matmill
from matmill.bench.libraries import LIBRARIES, Holder, Peer
from matmill.bench.operands import full_range
from matmill.bench.timing import THOROUGH, Contender, describe, race
from matmill.errors import DeviceError
from matmill.runtime import gpu_index
from matmill.runtime.cpu import this_cpu
from matmill.runtime.cuda import open_gpu


@dataclass(frozen=True)
class Machine:
    gpu: int | None
    holder: Holder
    peers: dict[str, Peer]
    absent: dict[str, str]  # Why each of the other usual peers does not run.
    copy_rate: float  # Bytes read and written in a second.

    @property
    def device(self) -> str:
        return "cpu" if self.gpu is None else f"cuda:{self.gpu}"

    @property
    def options(self) -> dict[str, Any]:
        """For a call on the holder's arrays. On host arrays a default call might move to a GPU."""
        return {"device": "cpu"} if self.gpu is None else {}

    def seeded_torch(self) -> Holder:
        torch = self.peers["torch"]
        assert isinstance(torch, Holder)
        torch.seed(0)
        return torch

    def record(self) -> dict[str, str]:
        """The columns that say where and when a result was measured."""
        libraries = {self.holder.name: self.holder, **self.peers}
        versions = {"matmill": matmill.__version__}
        versions |= {name: library.module.__version__ for name, library in libraries.items()}
        if self.gpu is None:
            with contextlib.suppress(metadata.PackageNotFoundError):
                versions["python-flint"] = metadata.version("python-flint")
        return {
            "device": cpu_model() if self.gpu is None else open_gpu(self.gpu).gpu.model,
            "copy_gb_per_s": f"{self.copy_rate / 1e9:.4g}",
            "library": self.holder.name,
            "versions": "; ".join(f"{name} {version}" for name, version in versions.items()),
            "date": datetime.date.today().isoformat(),
        }


def find_gpu(device: str) -> int | None:
    """The index of the GPU to measure, or None for the CPU."""
    if device == "emulator":
        raise ValueError("the emulator's speed means nothing: use --device cpu or --device cuda")
    if device == "cpu":
        return None
    open_gpu(gpu_index(device))
    return gpu_index(device)


def open_machine(
    gpu: int | None, library: str | None, peers: Sequence[str] | None, *, with_jax: bool = True
) -> Machine:
    """A library that is asked for must run; one of the usual ones may be absent."""
    asked = [*([library] if library else []), *(peers or [])]
    if unknown := [name for name in asked if name not in LIBRARIES]:
        raise ValueError(f"unknown library {unknown[0]!r}: use one of {', '.join(LIBRARIES)}")
    holders = ["numpy"] if gpu is None else ["torch", "cupy"]
    if peers is None:
        peers = [*holders, *["torch"] * (gpu is None), *["jax"] * with_jax]

    opened: dict[str, Peer] = {}
    absent: dict[str, str] = {}

    def runs(name: str) -> bool:
        if name not in opened and name not in absent:
            try:
                opened[name] = LIBRARIES[name](gpu)
            except Exception as error:  # A broken install raises anything.
                absent[name] = describe(error)
        if name in absent and name in asked:
            raise DeviceError(f"{name} cannot be used here ({absent[name]})")
        return name in opened

    holder = next(
        (opened[name] for name in ([library] if library else holders) if runs(name)), None
    )
    if holder is None:
        raise DeviceError(
            "the GPU benchmark needs PyTorch or CuPy to hold its arrays: run pip install torch, "
            "or pip install 'cupy-cuda13x[ctk]', or pass --device cpu"
        )
    if not isinstance(holder, Holder):
        raise ValueError(f"{library} can only be a peer: use --library {' or '.join(holders)}")
    running = {name: opened[name] for name in peers if runs(name)}
    return Machine(gpu, holder, running, absent, _copy_rate(holder, gpu))


def _copy_rate(holder: Holder, gpu: int | None) -> float:
    size = 1 << (28 if gpu is None else 30)  # Far more than any cache holds.
    holder.seed(0)
    source, target = (full_range(holder, size // 4, np.dtype(np.int32)) for _ in range(2))
    copying = Contender(partial(holder.copy, target, source), holder.wait)
    race(copying, [], THOROUGH)
    if copying.failure:
        raise DeviceError(f"{holder.name} could not copy an array ({copying.failure})")
    return 2 * size / copying.seconds


def cpu_model() -> str:
    model = platform.machine()
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            model = found[1]
    return f"{model} ({this_cpu().threads} threads)"
