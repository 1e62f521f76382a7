"""Settings outside the call change no result."""

import pytest
from support import output_of, python_process

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "setting",
    ["NVIDIA_TF32_OVERRIDE", "CUBLAS_EMULATE_SINGLE_PRECISION", "CUBLAS_EMULATE_DOUBLE_PRECISION"],
)
def test_cublas_keeps_its_precision(setting):
    script = """
        import numpy as np, matmill
        for dtype in "fFdD":
            for shape in ((1024, 1024), (8, 128, 128)):
                a = np.exp(8 * np.random.default_rng(0).standard_normal(shape)).astype(dtype)
                eye = np.eye(shape[-1], dtype=dtype)
                assert (matmill.matmul(a, eye, strategy="cublas") == a).all(), (dtype, shape)
    """
    output_of(python_process(script, **{setting: "1"}, CUBLAS_EMULATION_STRATEGY="eager"))


@pytest.mark.parametrize(
    "setting",
    ["CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM", "CUPY_CUDA_PER_THREAD_DEFAULT_STREAM"],
)
def test_default_streams_for_each_thread(setting):
    script = """
        import cupy, numpy as np, matmill
        slow = matmill.strategies.General(tile=64, splits=1)
        for value in (3, 5):
            a = np.full((256, 65536), value)
            for x in (a, cupy.asarray(a)):
                for options in ({}, {"overflow": "raise"}, {"memory_limit": "64MiB"}):
                    product = matmill.matmul(x, x.T, strategy=slow, **options)
                    assert (product == 65536 * value**2).all()
                assert matmill.verify(x[:8], x[:8].T, matmill.matmul(x, x.T, strategy=slow)[:8, :8])
    """
    output_of(python_process(script, **{setting: "1"}))
