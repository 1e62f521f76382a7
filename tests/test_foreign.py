"""Arrays of libraries that matmill knows only through DLPack or the CUDA array interface."""

import ctypes
import types

import numpy as np
import pytest
from support import (
    CPU,
    CUDA,
    TORCH_CPU,
    TORCH_CUDA,
    assert_product,
    laid_out,
    on,
    poisoned,
    product_shape,
    random_operands,
    random_values,
    to_numpy,
)

import matmill


class DLPack:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class OldDLPack(DLPack):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


class Interface:
    def __init__(self, array):
        self.array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__


def with_namespace(make, narrowed=False):
    """A producer whose library makes its arrays with `make(shape, dtype)`."""

    class Array(DLPack):
        def __array_namespace__(self):
            return types.SimpleNamespace(asarray=asarray, empty=empty)

    def asarray(values, device=None):
        return Array(values.astype(np.int32) if narrowed else values)

    def empty(shape, dtype, device=None):
        return Array(make(shape, dtype))

    return Array


def test_a_gram_product_of_a_misaligned_host_array_is_symmetric():
    values = random_values((300, 37), "float32")
    spare = np.zeros(values.nbytes + 1, np.uint8)
    x, wrap = spare[1:].view(np.float32).reshape(values.shape), with_namespace(np.empty)
    x[:] = values
    assert matmill.plan(wrap(x.T), wrap(x))._job.request.structure.is_gram
    assert_product(result := matmill.matmul(wrap(x.T), wrap(x)).array, values.T, values)
    np.testing.assert_array_equal(result, result.T)


def check_wrapped(target, wrap, dtype, layout):
    a, b = (laid_out(x, layout) for x in random_operands(9, 20, 11, dtype))
    x, y, out = (target.put(z) for z in (a, b, laid_out(poisoned((9, 11), dtype), layout)))
    wrapped = wrap(out.array)
    assert matmill.matmul(wrap(x.array), wrap(y.array), wrapped) is wrapped
    assert_product(out.read(), a, b)
    x.assert_untouched()


@on(CPU, TORCH_CPU, CUDA, TORCH_CUDA)
@pytest.mark.parametrize("wrap", [DLPack, OldDLPack])
@pytest.mark.parametrize(
    ("dtype", "layout"), [("int32", "reversed"), ("bool", "columns"), ("complex64", "odd")]
)
def test_dlpack(target, wrap, dtype, layout):
    check_wrapped(target, wrap, dtype, layout)


@on(TORCH_CPU, TORCH_CUDA)
def test_bfloat16_through_dlpack(target):
    check_wrapped(target, DLPack, "bfloat16", "rows")


@on(CUDA, TORCH_CUDA)
@pytest.mark.parametrize("layout", ["rows", "reversed"])
def test_the_cuda_array_interface(target, layout):
    check_wrapped(target, Interface, "int32", layout)


def test_a_misaligned_out_is_written():
    out = np.zeros(17, np.uint8)[1:].view(np.int32).reshape(2, 2)
    matmill.matmul([[1, 2], [3, 4]], [[1, 0], [0, 1]], DLPack(out))
    assert out.tolist() == [[1, 2], [3, 4]]


@on(CPU, CUDA)
def test_the_result_is_made_in_the_producers_namespace(target):
    a, b = random_operands(9, 20, 11, "int32")
    x, y = target.put(a).array, target.put(b).array
    array = with_namespace(type(x))
    result = matmill.matmul(array(x), array(y))
    assert type(result) is array
    assert_product(to_numpy(result.array), a, b)


def test_a_numpy_operand_on_either_side_does_not_decide_the_library():
    array = with_namespace(np.empty)
    assert type(matmill.matmul(np.eye(2), array(np.eye(2)))) is array
    assert type(matmill.matmul(array(np.eye(2)), np.eye(2))) is array


@on(CPU, CUDA)
def test_a_producer_with_no_namespace_needs_out(target):
    x = DLPack(target.put(np.eye(2)).array)
    with pytest.raises(TypeError, match=r"cannot make a new DLPack.*pass out="):
        matmill.matmul(x, x)


def test_a_result_is_never_narrowed_silently():
    x = with_namespace(np.empty, narrowed=True)(np.eye(2, dtype=np.int64))
    with pytest.raises(TypeError, match="would narrow it to int32"):
        matmill.matmul(x, x)


def test_a_read_only_producer_is_read_and_not_written():
    values, out = np.eye(2), np.zeros((2, 2))
    values.flags.writeable = False
    matmill.matmul(DLPack(values), DLPack(values), out)
    assert out.tolist() == [[1, 0], [0, 1]]
    with pytest.raises(ValueError, match="read-only"):
        matmill.matmul(out, out, DLPack(values))


def test_a_device_that_is_out_of_reach():
    class OnOpenCL(DLPack):
        def __dlpack_device__(self):
            return 4, 0

    with pytest.raises(ValueError, match=r"DLPack device type 4.*copy it to the host"):
        matmill.matmul(OnOpenCL(np.eye(2)), np.eye(2))


@pytest.mark.gpu
def test_cupy_and_pytorch_in_one_call():
    a, b = CUDA.operands("int32")
    old = random_values(product_shape(a, b), "int32")
    for first, second in ((CUDA, TORCH_CUDA), (TORCH_CUDA, CUDA)):
        x, y, out = first.put(a).array, second.put(b).array, second.put(old)
        result = matmill.matmul(x, y)
        assert type(result) is type(x)
        assert_product(to_numpy(result), a, b)
        matmill.matmul(x, y, out.array, beta=2)
        assert_product(out.read(), a, b, old, beta=2)


class Exported(DLPack):
    """With a field of its versioned capsule set, as another producer would have it."""

    def __init__(self, array, offset, value):
        self.array, self.offset, self.value = array, offset, value

    def __dlpack__(self, **options):
        capsule = self.array.__dlpack__(**options)
        pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
            ("PyCapsule_GetPointer", ctypes.pythonapi)
        )(capsule, b"dltensor_versioned")
        ctypes.c_uint32.from_address(pointer + self.offset).value = self.value
        return capsule


@on(CPU, CUDA)
def test_a_copy_may_be_read_but_not_written(target):
    x, out = (target.put(np.eye(2) * n).array for n in (3, 0))
    copy = Exported(x, 24, 2)
    assert matmill.matmul(copy, copy, out).tolist() == [[9, 0], [0, 9]]
    with pytest.raises(ValueError, match="exported as a copy"):
        matmill.matmul(out, out, copy)
    with pytest.raises(ValueError, match="exported as a copy"):
        matmill.matmul_each([out], out, [copy])


def test_an_unknown_major_version_is_refused():
    with pytest.raises(TypeError, match="exported as DLPack 2"):
        matmill.matmul(Exported(np.eye(2), 0, 2), np.eye(2), np.empty((2, 2)))
