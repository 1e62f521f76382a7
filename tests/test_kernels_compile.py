"""NVRTC compiles every kernel for every architecture that matmill claims. It needs no GPU."""

import dataclasses
import os
import re
from pathlib import Path

import numpy as np
import pytest
from support import BFLOAT16, H100, dense_problem

import matmill
from matmill.kernels.listed import listed_launches, member_of
from matmill.kernels.mirror import mirror_launches
from matmill.kernels.walks import copy_launch, extremes_launch, misfit_launch
from matmill.options import DEFAULTS
from matmill.planner import choose_for_gpu
from matmill.problem import ArraySpec, Structure
from matmill.run.job import make_request
from matmill.runtime.cache import cached
from matmill.strategies import Cublas, Fused, General, Mma, Outer, Skinny, Small, Tiny, Wgmma
from matmill.strategy import Mirror

CARDS = {
    card.architecture: card
    for card in (
        dataclasses.replace(H100, capability=capability, shared_bytes=kib << 10, has_cublas=True)
        for capability, kib in [
            ((7, 5), 64),
            ((8, 0), 163),
            ((9, 0), 227),
            ((10, 0), 227),
            ((12, 0), 99),
        ]
    )
}
SQUARE = (4096, 4096), (4096, 4096)
ODD_BATCH = (999, 65, 65), (999, 65, 65)
CASES = [
    (General(splits=2), *SQUARE, "int32"),
    (General(), *SQUARE, BFLOAT16),
    (Skinny(), (16384, 16384), (16384,), "float32"),
    (Outer(), (4097, 3), (3, 4098), "float16"),
    (Tiny(), (10**6, 4, 4), (10**6, 4, 4), "float16"),
    (Tiny(), (10**5, 23, 23), (10**5, 23, 23), "int8"),
    (Small(), *ODD_BATCH, "float16"),
    *((Fused(), *ODD_BATCH, dtype) for dtype in ("bool", "int32", "float16", "float32", "float64")),
    *((Mma(), *SQUARE, dtype) for dtype in ("int32", "float16", "float64")),
    (Cublas(), (2049, 2051), (2051, 2047), "float16"),
    (Cublas(), (3, 1, 64, 64), (4, 64, 64), "complex128"),
    *(
        (Wgmma(), *SQUARE, dtype)
        for dtype in ("int32", "int64", "bool", BFLOAT16, "float32", "complex64")
    ),
]


def kernels_for(card):
    launches = []
    for strategy, a, b, dtype in CASES:
        least = {"small": (8, 0), "fused": (8, 0), "wgmma": (9, 0)}.get(strategy.name, (7, 5))
        if card.capability == least or (card.capability > least and strategy.name != "wgmma"):
            choice = choose_for_gpu(dense_problem(a, b, dtype), card, strategy)
            launches += choice.panels[0].program.launches
    small, array = dense_problem((4, 4), (4, 4), "float32"), ArraySpec.dense((4, 4), np.dtype("i8"))
    fields, launch, _ = member_of(small, card, lambda gpu: 0)
    launches += listed_launches(small, launch, card, np.zeros((1, 3), np.int64), fields)
    launches += mirror_launches(small, card, Mirror.WITH_DIAGONAL, 0)
    for structure in (Structure(is_gram=True), Structure(ragged="m")):
        problem = dense_problem((4096, 4096), (1, 4096, 4096), BFLOAT16)
        problem = dataclasses.replace(problem, structure=structure)
        launches += choose_for_gpu(problem, card.without_cublas, None).panels[0].program.launches
    launches += [
        copy_launch(array, array, card),
        extremes_launch(array, card),
        misfit_launch(array, 0, 1, 3, card),
    ]
    modular = dataclasses.replace(dense_problem(*SQUARE, "int64"), modulus=7)
    launches += choose_for_gpu(modular, card, None).panels[0].program.launches
    return {launch.kernel for launch in launches}


@pytest.fixture
def compiler():
    try:
        from matmill.runtime.cuda import compiler

        compiler.version()
    except (ImportError, matmill.DeviceError):
        if os.environ.get("CI"):
            raise
        pytest.skip("NVRTC is not installed: it comes with the CUDA extra")
    return compiler


def report_of(compiler, kernel, architecture):
    """Kept in the cache, so that only a kernel that has changed is compiled again."""

    def compile_it():
        binary, report = compiler.compile_kernel(kernel, architecture)
        assert binary.startswith(b"\x7fELF")
        return report.encode()

    return cached(("report", *compiler.recipe(kernel, architecture)), compile_it).decode()


@pytest.mark.parametrize("architecture", CARDS)
def test_every_kernel_compiles(compiler, architecture):
    if not compiler.knows(CARDS[architecture].capability):
        assert compiler.version() == "12.6"
        pytest.skip("NVRTC 12.6, which PyTorch may pin, is older than Blackwell")
    for kernel in kernels_for(CARDS[architecture]):
        report = report_of(compiler, kernel, architecture)
        # The compiler says so when it gives up on overlapping wgmma or on trading registers.
        assert "Performance Loss" not in report, report
        # Each release allocates registers in its own way. CI has the one that they are tuned for.
        if (architecture == "sm_90a" or kernel.name == "mma") and compiler.version() == "13.0":
            assert int(re.search(r"(\d+) bytes spill stores", report)[1]) <= 64, report


@pytest.mark.parametrize("strategy", ["tiny", "skinny", "outer", "per-matrix"])
@pytest.mark.parametrize("b_dtype", ["int8", "int16"])
def test_the_compiler_makes_no_dot_product_of_its_own(compiler, strategy, b_dtype):
    """NVRTC 13.0 gets some of them wrong."""
    a = ArraySpec.dense((999, 2, 2), np.dtype("int8"))
    b = ArraySpec.dense((999, 2, 1), np.dtype(b_dtype))
    problem = make_request(a, b, None, DEFAULTS).problem()
    (panel,) = choose_for_gpu(problem, H100, matmill.strategies.ALL[strategy]).panels
    source = compiler.recipe(panel.program.launches[0].kernel, "sm_90a")[0]
    ptx = compiler.compile_to_ptx(source, "bytes.cu", "sm_90a", is_relocatable=False)
    assert not re.search("dp[24]a", re.sub("(?s)begin inline asm.*?end inline asm", "", ptx))


def test_no_kernel_is_left_out():
    folder = Path(matmill.__file__).parent / "kernels"
    sources = set(folder.rglob("*.cu"))
    assert {kernel.source for kernel in kernels_for(CARDS["sm_90a"])} == sources
