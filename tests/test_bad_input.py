"""One clear error, with its cause and a remedy; nothing written; and the next call works."""

import sys

import numpy as np
import pytest
from support import (
    CPU,
    CUDA,
    EMULATOR,
    STAGED,
    TORCH_CPU,
    TORCH_CUDA,
    on,
    output_of,
    python_process,
)

import matmill
from matmill.runtime.emulator import open_emulator

PLACES = (CPU, TORCH_CPU, EMULATOR, CUDA, TORCH_CUDA, STAGED)
SQUARE = np.ones((4, 4), np.int32)


def ones(*shape, dtype=np.int32):
    return np.ones(shape, dtype)


FAULTS = {
    "inner sizes": (
        (ones(4, 3), ones(5, 4), SQUARE),
        {},
        ValueError(r"size 5 is different from 3.*\(4, 3\) and \(5, 4\).*\(3, 4\) would fit"),
    ),
    "batches": (
        (ones(2, 4, 4), ones(3, 4, 4), SQUARE),
        {},
        ValueError(r"could not be broadcast.*\(2, 4, 4\) and \(3, 4, 4\).*equal or 1"),
    ),
    "a scalar": ((ones(), SQUARE, SQUARE), {}, ValueError(r"not have enough dimensions.*use \*")),
    "out's shape": (
        (SQUARE, SQUARE, ones(4, 5)),
        {},
        ValueError(r"Output operand 0 has a mismatch.*\(4, 5\).*give \(4, 4\)"),
    ),
    "out's rank": ((SQUARE, SQUARE, ones(4)), {}, ValueError(r"out has shape \(4,\)")),
    "out's batch": ((ones(2, 4, 4), SQUARE, SQUARE), {}, ValueError(r"broadcast.*\(2, 4, 4\)")),
    "out's type": (
        (ones(4, 4, dtype=float), SQUARE, SQUARE),
        {},
        TypeError("Cannot cast ufunc 'matmul' output.*casting='unsafe'"),
    ),
    "a fractional alpha": ((SQUARE,) * 3, {"alpha": 0.5}, TypeError("not an integer.*float dtype")),
    "a fractional beta": ((SQUARE,) * 3, {"beta": 2.0}, TypeError("beta=2.0 is not an integer")),
    "a complex alpha": ((ones(4, 4, dtype=float),) * 3, {"alpha": 1j}, TypeError("complex dtype")),
    "scaled bool": ((ones(4, 4, dtype=bool),) * 3, {"alpha": 2}, TypeError("bool.*dtype='int32'")),
    "text for alpha": ((SQUARE,) * 3, {"alpha": "2"}, TypeError("alpha must be a number")),
    "beta alone": ((SQUARE,) * 2, {"beta": 1}, ValueError("needs out=")),
    "casting": ((SQUARE,) * 3, {"casting": "any"}, ValueError("casting must be one of")),
    "precision": ((SQUARE,) * 3, {"precision": "low"}, ValueError("precision.*'highest'")),
    "dtype": ((SQUARE,) * 3, {"dtype": "U3"}, TypeError("did not contain a loop.*int32")),
    "stream": ((SQUARE,) * 3, {"stream": "0"}, TypeError("stream must be a CUDA stream")),
}


@on(*PLACES)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_refused_call_changes_nothing(target, fault):
    arrays, options, error = FAULTS[fault]
    placed = [target.put(array) for array in arrays]
    for function in (matmill.matmul, matmill.plan):
        with pytest.raises(type(error), match=str(error)):
            target.call(function, *(x.array for x in placed), **options)
    for array in placed:
        array.assert_untouched()
    target.check(SQUARE, SQUARE)


@on(*PLACES)
def test_alpha_is_checked_again_on_a_cached_call(target):
    target.check(SQUARE, SQUARE, alpha=2)
    with pytest.raises(TypeError, match="not an integer"):
        target.multiply(SQUARE, SQUARE, alpha=2.5)


@pytest.mark.parametrize("function", [matmill.matmul, matmill.plan])
def test_an_out_that_cannot_be_written(function):
    read_only = SQUARE.copy()
    function(SQUARE, SQUARE, read_only)
    read_only.flags.writeable = False
    with pytest.raises(ValueError, match="output array is read-only"):
        function(SQUARE, SQUARE, read_only)
    with pytest.raises(TypeError, match="return arrays must be of ArrayType"):
        function(SQUARE, SQUARE, SQUARE.tolist())
    with pytest.raises(ValueError, match=r"out is a broadcast view.*pass a copy"):
        function(SQUARE, SQUARE, np.ndarray((4, 4), np.int32, ones(4), strides=(0, 4)))


class Sparse:
    nnz = 1


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([["a"]]), "did not contain a loop for <U1.*astype"),
        (np.zeros((1, 1), "datetime64[s]"), "did not contain a loop for datetime64"),
        (np.ma.masked_array([[1]], [[True]]), r"mask.*filled\(0\)"),
        (Sparse(), r"sparse.*toarray\(\)"),
    ],
)
def test_an_unsupported_array(array, message):
    with pytest.raises(TypeError, match=message):
        matmill.matmul(array, array)


@on(EMULATOR, STAGED)
def test_a_type_that_only_the_cpu_has(target):
    with pytest.raises(TypeError, match=r"cannot multiply object.*device='cpu'"):
        target.call(matmill.matmul, [2**70], [1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "gpu"}, "unknown device 'gpu'.*'cuda'"),
        ({"strategy": "quick"}, "unknown strategy 'quick'.*general"),
        ({"strategy": "general", "device": "cpu"}, "'general' needs device='cuda'"),
    ],
)
def test_an_impossible_device_or_strategy(options, message):
    with pytest.raises(ValueError, match=message):
        matmill.matmul(SQUARE, SQUARE, **options)


def error_without_cuda(setup):
    script = f"""
        import sys, matmill
        {setup}
        try:
            matmill.matmul([1, 2], [3, 4], device="cuda")
        except matmill.DeviceError as error:
            print(error)
        assert matmill.matmul([1, 2], [3, 4]) == 11
    """
    return output_of(python_process(script, CUDA_VISIBLE_DEVICES=""))


def test_no_cuda_package():
    assert "pip install -e '.[cuda1" in error_without_cuda("sys.modules['cuda.bindings'] = None")


def test_no_gpu():
    pytest.importorskip("cuda.bindings.driver")
    assert "device='cpu'" in error_without_cuda("")


@pytest.mark.gpu
def test_a_gpu_that_is_not_there():
    with pytest.raises(matmill.DeviceError, match="there is no cuda:99"):
        matmill.matmul(SQUARE, SQUARE, device="cuda:99")


@on(CUDA, TORCH_CUDA)
def test_device_arrays_stay_where_they_are(target):
    x = target.put(SQUARE).array
    for arrays in ((x, SQUARE), (SQUARE, x), (x, x, SQUARE.copy()), (SQUARE, SQUARE, x)):
        with pytest.raises(ValueError, match=r"different devices \(cuda:0 and the CPU\)"):
            matmill.matmul(*arrays)
    with pytest.raises(ValueError, match="are on cuda:0"):
        matmill.matmul(x, x, device="cpu")
    with pytest.raises(ValueError, match="'numpy' needs host arrays"):
        matmill.matmul(x, x, strategy="numpy")


@pytest.mark.emulator
@pytest.mark.usefixtures("fresh_plans")
@pytest.mark.parametrize(("system", "remedy"), [("linux", "pip install"), ("darwin", "container")])
def test_the_emulator_without_nvrtc(system, remedy, monkeypatch):
    def missing():
        raise matmill.DeviceError("NVRTC did not load")

    out = np.full((4, 4), 7, np.int32)
    open_emulator.cache_clear()
    with monkeypatch.context() as patch:
        patch.setattr("matmill.runtime.cuda.compiler.version", missing)
        patch.setattr(sys, "platform", system)
        with pytest.raises(matmill.DeviceError, match=f"needs NVRTC.*{remedy}"):
            matmill.matmul(SQUARE, SQUARE, out, device="emulator")
    assert (out == 7).all()
    EMULATOR.check(SQUARE, SQUARE, fresh=True)


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"modulus": np.array(7)}, "modulus= cannot be a ndarray"),
        ({"strategy": ["blas"]}, "strategy= cannot be a list"),
        ({"modulus": 7, "casting": "bogus"}, "casting must be"),
        ({"modulus": 7, "dtype": "float32"}, "is for integers"),
    ],
)
def test_an_option_of_the_wrong_kind_is_named(options, phrase):
    x = np.eye(2, dtype=int)
    for function, out in ((matmill.matmul, x.copy()), (matmill.matmul_each, [x.copy()])):
        with pytest.raises((TypeError, ValueError), match=phrase):
            function([x] if isinstance(out, list) else x, x, out, **options)
