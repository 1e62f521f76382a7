"""The CUDA extras fit beside PyTorch, and versions that cannot work are refused with the remedy."""

import sys
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from support import H100

import matmill
from matmill.runtime.cuda import installation

ROOT = Path(__file__).parent.parent
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]

LIBRARIES = ("nvidia-cuda-nvrtc", "nvidia-cublas", "nvidia-nvjitlink", "nvidia-cuda-runtime")
# What each build of PyTorch pins: the libraries above, then the oldest cuda-bindings it takes.
PINS = {
    "2.7 for CUDA 12.6": ("12.6.77", "12.6.4.1", "12.6.85", "12.6.77", None),
    "2.7 for CUDA 12.8": ("12.8.61", "12.8.3.14", "12.8.61", "12.8.57", None),
    "2.8 and 2.9": ("12.8.93", "12.8.4.1", "12.8.93", "12.8.90", None),
    "2.10": ("12.8.93", "12.8.4.1", "12.8.93", "12.8.90", "12.9.4"),
    "2.10 for CUDA 12.6": ("12.6.77", "12.6.4.1", "12.6.85", "12.6.77", "12.9.4"),
    "2.10 for CUDA 12.9": ("12.9.86", "12.9.1.4", "12.9.86", "12.9.79", "12.9.4"),
    "2.10 for CUDA 13.0": ("13.0.88", "13.1.0.3", "13.0.88", "13.0.48", "13.0.3"),
    "2.11": ("13.0.88", "13.1.0.3", "13.0.88", "13.0.96", "13.0.3"),
    "2.12 to 2.14": ("13.0.88", "13.1.1.3", "13.0.88", "13.0.96", "13.0.3"),
    "2.15": ("13.2.86", "13.4.1.3", "13.5.79", "13.2.86", "13.0.3"),
    "2.16": ("13.2.86", "13.4.3.11", "13.5.79", "13.2.86", "13.0.3"),
}

CUDA12, CUDA13 = "pip install -e '.[cuda12]'", "pip install -e '.[cuda13]'"
REMOVE_13 = "pip uninstall -y " + " ".join(LIBRARIES)
REMOVE_12 = "pip freeze | grep '^nvidia-.*-cu12' | xargs -r pip uninstall -y"
OLDER_TORCH = "pip install --force-reinstall 'torch<2.11'"
NEWEST_TORCH = "pip install --force-reinstall torch"
NEWEST_NVRTC = f"{CUDA13} --upgrade nvidia-cuda-nvrtc nvidia-nvjitlink"


@pytest.mark.parametrize("build", PINS)
def test_the_extras_keep_what_pytorch_pins(build):
    *libraries, bindings = PINS[build]
    major = libraries[0][:2]
    suffix = "-cu12" if major == "12" else ""
    pins = {name + suffix: pin for name, pin in zip(LIBRARIES, libraries, strict=True)}
    assert pins.keys() <= {Requirement(each).name for each in EXTRAS[f"cuda{major}"]}
    pins["cuda-bindings"] = bindings
    for wanted in map(Requirement, EXTRAS[f"cuda{major}"] + EXTRAS["cuda13"]):
        if pin := pins.get(wanted.name):
            assert pin in wanted.specifier, wanted
    installation.check_driver(f"{major}.1", libraries[0], bindings or "12.9.3")
    installation.check_nvrtc(f"{major}.1", libraries[0], "libnvrtc.so", knows_card=True)


@pytest.fixture
def install_torch(tmp_path, monkeypatch):
    """Puts a PyTorch that is built for the given CUDA first on the path. Importing it fails."""

    def install(cuda):
        (tmp_path / "torch").mkdir()
        (tmp_path / "torch" / "__init__.py").write_text("raise SystemError")
        (tmp_path / "torch" / "version.py").write_text(f"cuda = {cuda!r}")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, "torch", raising=False)

    return install


def commands_in(message):
    return str(message).partition("in matmill's source folder, run ")[2].split(" && ")


@pytest.mark.parametrize(("cuda", "command"), [("12.6", CUDA12), ("13.0", CUDA13)])
def test_the_extra_that_is_advised_is_pytorchs(install_torch, cuda, command):
    install_torch(cuda)
    assert commands_in(installation.how_to_install()) == [command]


@pytest.mark.parametrize("cuda", [None, "11.8", "absent"])
def test_else_it_is_the_drivers(install_torch, monkeypatch, cuda):
    if cuda == "absent":
        monkeypatch.setitem(sys.modules, "torch", None)
    else:
        install_torch(cuda)
    assert installation.how_to_install().endswith(
        f"{CUDA13}, or '.[cuda12]' with a driver older than 580"
    )


@pytest.mark.parametrize(
    ("driver", "nvrtc", "bindings"),
    [("12.1", "12.9", "12.9.4"), ("13.0", "13.10", "13.5.1"), ("13.0", "12.6", "13.5.1")],
)
def test_only_the_major_version_must_fit_the_driver(driver, nvrtc, bindings):
    assert installation.check_driver(driver, nvrtc, bindings) is None


@pytest.mark.parametrize("driver", ["11.8", "12.0"])
def test_a_driver_that_no_extra_fits(driver):
    with pytest.raises(matmill.DeviceError, match=r"update it to version 530 or later$"):
        installation.check_driver(driver, "13.0", "13.0.3")


@pytest.mark.parametrize(
    ("torch_cuda", "nvrtc", "cause", "commands"),
    [
        (None, "13.0", "NVRTC is 13.0", [REMOVE_13, CUDA12]),
        ("12.6", "13.5", "NVRTC is 13.5", [REMOVE_13, CUDA12]),
        ("12.6", "12.6", "cuda-bindings is 13.0.3", [REMOVE_13, CUDA12]),
        ("13.0", "13.0", "PyTorch cannot use this driver", [OLDER_TORCH, REMOVE_13, CUDA12]),
    ],
)
def test_cuda_13_on_an_older_driver(install_torch, torch_cuda, nvrtc, cause, commands):
    install_torch(torch_cuda)
    with pytest.raises(matmill.DeviceError, match=cause) as refusal:
        installation.check_driver("12.4", nvrtc, "13.0.3")
    assert commands_in(refusal.value) == commands


@pytest.mark.parametrize(
    ("torch_cuda", "driver", "nvrtc", "knows_card", "cause", "commands"),
    [
        (None, "12.4", "12.4", True, "older than 12.6", [CUDA12]),
        (None, "13.0", "11.8", True, "older than 12.6", [NEWEST_NVRTC]),
        ("12.4", "12.4", "12.4", True, "PyTorch's NVRTC 12.4", [OLDER_TORCH, CUDA12]),
        ("12.6", "13.0", "12.6", False, "this card: in", [REMOVE_12, NEWEST_TORCH, CUDA13]),
        (None, "12.8", "12.8", False, "update the driver to 580", [NEWEST_NVRTC]),
    ],
)
def test_an_old_nvrtc(install_torch, torch_cuda, driver, nvrtc, knows_card, cause, commands):
    install_torch(torch_cuda)
    with pytest.raises(matmill.DeviceError, match=cause) as refusal:
        installation.check_nvrtc(driver, nvrtc, "/lib/libnvrtc.so", knows_card)
    assert "/lib/libnvrtc.so" in str(refusal.value)
    assert commands_in(refusal.value) == commands


@pytest.mark.parametrize(
    ("driver", "capability", "cause"),
    [("12.0", (9, 0), "version 530"), ("99.0", (99, 0), r"libnvrtc.* is too old for this card")],
)
def test_opening_a_gpu_checks_the_nvrtc_that_is_loaded(monkeypatch, driver, capability, cause):
    pytest.importorskip("cuda.bindings")
    from matmill.runtime.cuda import device

    monkeypatch.setattr(device, "gpu_count", lambda: 1)
    monkeypatch.setattr(device.driver, "cuDeviceGet", lambda index: (0, index))
    monkeypatch.setattr(device, "_facts", lambda _: replace(H100, capability=capability))
    monkeypatch.setattr(device, "driver_version", lambda: driver)
    with pytest.raises(matmill.DeviceError, match=cause):
        device.CudaDevice(0)


def test_no_device_runtime(monkeypatch):
    pathfinder = pytest.importorskip("cuda.pathfinder")
    from matmill.runtime.cuda import linker

    def find_nothing(name):
        raise pathfinder.StaticLibNotFoundError(name)

    monkeypatch.setattr(linker, "find_static_lib", find_nothing)
    linker._device_runtime.cache_clear()
    with pytest.raises(matmill.DeviceError, match=r"set CUDA_HOME to a CUDA 1\d\.\d+ toolkit"):
        linker.recipe()
