"""Which versions of CUDA's parts work together, and the commands that install them."""

from __future__ import annotations

import importlib.util
import runpy
from pathlib import Path

from matmill.errors import DeviceError

_OLDEST_DRIVER = "12.1"  # A list of products has over 4 KiB of parameters.
_OLDEST_NVRTC = "12.6"  # PyTorch 2.7 pins it.

# By folder: matmill is not on PyPI, so its name there could be anyone's package.
_RUN = "in matmill's source folder, run"
_INSTALL = "pip install -e '.[cuda{}]'"
# These are found before CUDA 12's, whose packages have other names and so do not replace them.
_REMOVE_13 = "pip uninstall -y nvidia-cuda-nvrtc nvidia-cublas nvidia-nvjitlink nvidia-cuda-runtime"
# A PyTorch for CUDA 13 would load these in place of its own.
_REMOVE_12 = "pip freeze | grep '^nvidia-.*-cu12' | xargs -r pip uninstall -y"
# On PyPI, PyTorch is built for CUDA 13 from 2.11 on.
_REPLACE_TORCH = {
    12: "pip install --force-reinstall 'torch<2.11'",
    13: f"{_REMOVE_12} && pip install --force-reinstall torch",
}


def how_to_install() -> str:
    """The extra for PyTorch's CUDA shares its libraries, and keeps the versions that it pins."""
    major = _release(_torch_cuda())[0]
    if major in (12, 13):
        return f"{_RUN} {_INSTALL.format(major)}"
    return f"{_RUN} {_INSTALL.format(13)}, or '.[cuda12]' with a driver older than 580"


def check_driver(driver: str, nvrtc: str, bindings: str) -> None:
    """A driver runs machine code from every release with its own major version, or an older one."""
    if _release(driver) < _release(_OLDEST_DRIVER):
        raise DeviceError(f"the driver runs CUDA {driver}: update it to version 530 or later")
    most = _release(driver)[0]
    for name, version in (("NVRTC", nvrtc), ("cuda-bindings", bindings)):
        if _release(version)[0] > most:
            problem = f"the driver runs CUDA {driver}, and {name} is {version}"
            commands = [_REMOVE_13, _INSTALL.format(12)]
            if _release(_torch_cuda())[0] > most:
                problem += ", and PyTorch cannot use this driver either"
                commands.insert(0, _REPLACE_TORCH[12])
            raise DeviceError(f"{problem}: update the driver, or, {_RUN} {' && '.join(commands)}")


def check_nvrtc(driver: str, nvrtc: str, path: str, knows_card: bool) -> None:
    """`nvrtc` is the one that is loaded, which may be another library's and not the extra's."""
    major = 13 if _release(driver)[0] >= 13 else 12
    if not knows_card:
        problem = "is too old for this card: " + "update the driver to 580, then, " * (major == 12)
        major = 13
    elif _release(nvrtc) < _release(_OLDEST_NVRTC):
        problem = f"is older than {_OLDEST_NVRTC}: "
    else:
        return
    install = _INSTALL.format(major)
    if nvrtc == _torch_cuda():
        whose, commands = "PyTorch's ", f"{_REPLACE_TORCH[major]} && {install}"
    else:
        newest = " --upgrade nvidia-cuda-nvrtc nvidia-nvjitlink" * (major == 13)
        whose, commands = "", install + newest
    raise DeviceError(f"{whose}NVRTC {nvrtc} ({path}) {problem}{_RUN} {commands}")


def _torch_cuda() -> str:
    """The CUDA that the installed PyTorch is built for, or "0". Importing it would take seconds."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return "0"
    return runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"] or "0"


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))
