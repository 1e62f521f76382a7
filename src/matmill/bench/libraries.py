"""The array libraries: each is a peer to race, and all but JAX can hold the operands."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from matmill.bench.orders import in_order
from matmill.bench.workloads import Workload
from matmill.dtypes import BFLOAT16, DEVICE_DTYPES, DType


class Peer(ABC):
    """Made from a GPU's index, or None for the CPU. Raises if the library cannot run there."""

    name: str
    module: Any

    @abstractmethod
    def product(self, a: Any, b: Any, workload: Workload) -> Callable[[], Any]:
        """The library's own way to multiply these stored operands."""

    @abstractmethod
    def wait(self, result: Any) -> None:
        """Returns once `result` has been computed."""

    def release(self) -> None:  # noqa: B027
        """Lets go of what it has cached for earlier workloads."""

    def dtype_of(self, array: Any) -> DType:
        dtype: DType = array.dtype
        return dtype

    def view(self, array: Any, dtype: DType) -> Any:
        return array if self.dtype_of(array) == dtype else array.view(dtype)

    def bits(self, array: Any) -> Any:
        """The array, in a type that every library can index and exchange."""
        dtype = self.dtype_of(array)
        rare = dtype == BFLOAT16 or dtype.kind == "u"
        return self.view(array, np.dtype(f"i{dtype.itemsize}")) if rare else array

    def adopt(self, array: Any, owner: Peer) -> Any:
        """Another library's array as one of this library's, in the same memory."""
        if owner is self:
            return array
        bits = owner.bits(array)
        owner.wait(bits)
        return self.view(self.from_dlpack(bits), owner.dtype_of(array))

    def from_dlpack(self, array: Any) -> Any:
        return self.module.from_dlpack(array)


class Holder(Peer):
    """A library that can also make operands on the device. Random arrays are flat."""

    @abstractmethod
    def seed(self, seed: int) -> None: ...

    @abstractmethod
    def integers(self, low: int, high: int, count: int, dtype: DType) -> Any: ...

    @abstractmethod
    def normal(self, count: int, dtype: DType) -> Any: ...

    @abstractmethod
    def copy(self, target: Any, source: Any) -> None: ...

    @abstractmethod
    def to_host(self, array: Any) -> NDArray[Any]: ...


class NumPy(Holder):
    name = "numpy"

    def __init__(self, gpu: int | None) -> None:
        if gpu is not None:
            raise RuntimeError("it runs only on the CPU")
        self.module = np

    def product(self, a: Any, b: Any, workload: Workload) -> Callable[[], Any]:
        options = {} if workload.widened is None else {"dtype": workload.widened}
        a, b = in_order(a, workload.a_order), in_order(b, workload.b_order)
        return partial(self.module.matmul, a, b, **options)

    def wait(self, result: Any) -> None:
        pass

    def seed(self, seed: int) -> None:
        self._random: Any = np.random.default_rng(seed)

    def integers(self, low: int, high: int, count: int, dtype: DType) -> Any:
        return self._random.integers(low, high, count, dtype)

    def normal(self, count: int, dtype: DType) -> Any:
        drawn = np.float64 if dtype.itemsize == 8 else np.float32
        return self._random.standard_normal(count, drawn).astype(dtype, copy=False)

    def copy(self, target: Any, source: Any) -> None:
        self.module.copyto(target, source)

    def to_host(self, array: Any) -> NDArray[Any]:
        return np.asarray(array)


class CuPy(NumPy):
    name = "cupy"

    def __init__(self, gpu: int | None) -> None:
        if gpu is None:
            raise RuntimeError("it runs only on a GPU")
        self.module = import_module("cupy")
        self._device = self.module.cuda.Device(gpu)
        self._device.use()

    def wait(self, result: Any) -> None:
        self._device.synchronize()

    def release(self) -> None:
        self.module.get_default_memory_pool().free_all_blocks()

    def seed(self, seed: int) -> None:
        self.module.random.seed(seed)
        self._random = self.module.random.get_random_state()

    def integers(self, low: int, high: int, count: int, dtype: DType) -> Any:
        return self._random.randint(low, high, count, dtype)

    def to_host(self, array: Any) -> NDArray[Any]:
        return np.asarray(array.get())


class Torch(Holder):
    name = "torch"

    def __init__(self, gpu: int | None) -> None:
        self.module = torch = import_module("torch")
        self._gpu = gpu
        self._device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
        self._types = {dtype: getattr(torch, name) for name, dtype in DEVICE_DTYPES.items()}
        if gpu is not None:
            if not torch.cuda.is_available():
                raise RuntimeError("this build of it finds no GPU")
            torch.cuda.set_device(gpu)
        self._random = torch.Generator(self._device)

    def product(self, a: Any, b: Any, workload: Workload) -> Callable[[], Any]:
        # _int_mm, from int8 to int32, is its only widening integer product.
        multiply = self.module.matmul if workload.widened is None else self.module._int_mm
        return partial(multiply, in_order(a, workload.a_order), in_order(b, workload.b_order))

    def wait(self, result: Any) -> None:
        if self._gpu is not None:
            self.module.cuda.synchronize(self._gpu)

    def release(self) -> None:
        if self._gpu is not None:
            self.module.cuda.empty_cache()

    def dtype_of(self, array: Any) -> DType:
        return DEVICE_DTYPES[str(array.dtype).removeprefix("torch.")]

    def view(self, array: Any, dtype: DType) -> Any:
        return array.view(self._types[dtype])

    def seed(self, seed: int) -> None:
        self._random.manual_seed(seed)

    def integers(self, low: int, high: int, count: int, dtype: DType) -> Any:
        return self._empty(count, dtype).random_(low, high, generator=self._random)

    def normal(self, count: int, dtype: DType) -> Any:
        return self._empty(count, dtype).normal_(generator=self._random)

    def _empty(self, count: int, dtype: DType) -> Any:
        return self.module.empty(count, dtype=self._types[dtype], device=self._device)

    def copy(self, target: Any, source: Any) -> None:
        target.copy_(source)

    def to_host(self, array: Any) -> NDArray[Any]:
        return np.asarray(array.cpu().numpy())


class Jax(Peer):
    name = "jax"

    def __init__(self, gpu: int | None) -> None:
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Else it takes most of the card.
        self.module = jax = import_module("jax")
        jax.config.update("jax_enable_x64", True)  # Else it narrows 64-bit operands.
        jax.devices("cpu" if gpu is None else "gpu")
        self._jitted: dict[Workload, Any] = {}

    def product(self, a: Any, b: Any, workload: Workload) -> Callable[[], Any]:
        may_use_tf32 = workload.dtype.name in ("float32", "complex64")

        def multiply(a: Any, b: Any) -> Any:
            # JAX has no strides: a transpose inside the compiled function is its column-major.
            return self.module.numpy.matmul(
                in_order(a, workload.a_order),
                in_order(b, workload.b_order),
                precision="highest" if may_use_tf32 else None,
                preferred_element_type=workload.widened,
            )

        return partial(self._jitted.setdefault(workload, self.module.jit(multiply)), a, b)

    def wait(self, result: Any) -> None:
        result.block_until_ready()

    def release(self) -> None:
        self._jitted.clear()

    def from_dlpack(self, array: Any) -> Any:
        return self.module.numpy.from_dlpack(array)


LIBRARIES: dict[str, Callable[[int | None], Peer]] = {
    library.name: library for library in (Torch, CuPy, Jax, NumPy)
}
