"""Launches every kernel family on small edge shapes: the program that compute-sanitizer watches.

Each array and each scratch is an allocation of its own, with no pool round it, so that a read of
one byte too far is seen. cuBLAS is left out: its kernels are not ours, and are slow to watch.

    python -m stress.kernels [--device emulator] [--part 0/8] [--skip-nested]
"""

import argparse
import ctypes
import sys

import numpy as np
from numpy.lib.array_utils import byte_bounds
from support import CLASSIC, EMULATOR, Refused, Target

from matmill.kernels.tensor_core import schemes
from matmill.strategies import Fused, General, Mma, Outer, PerMatrix, Skinny, Small, Tiny, Wgmma
from stress import say
from stress.functions import Each, Gram, Grouped, Matmul, Tensordot
from stress.products import Product, Trial


def _product(
    strategy, sizes, dtype, /, layouts="rows rows rows", out=None, function=Matmul, **options
):
    *batch, m, k, n = sizes
    arrays = map("{} {}".format, (dtype, dtype, out or dtype), layouts.split())
    a_batch = () if function is Grouped else batch
    return strategy, Product((*a_batch, m, k), (*batch, k, n), *arrays, options, function)


_OWN_KERNELS = [x for x in CLASSIC if x not in ("batched", "host-loop", "streams", "dynamic")]
_ALIGNED = "padded padded-columns padded"

# The slowest to watch come last, so that a run cut short has seen the most.
PRODUCTS = [
    _product(General(128, 1), (130, 37, 132), "float32"),
    _product(General(66, 1), (2, 67, 29, 65), "float32"),
    _product(General((128, 24), 2), (132, 70, 17), "float32", "columns rows rows"),
    _product(General(48, 3), (2, 49, 70, 47), "int64", "odd columns reversed", alpha=3, beta=-2),
    _product(General(16, 40), (5, 700, 3), "complex64", "columns odd stepped"),
    _product(General(32, 5), (33, 170, 35), "float64", beta=2),
    _product(General(32, 1), (33, 18, 35), "int32", "misaligned rows misaligned", beta=2),
    _product(General(32, 1), (33, 18, 35), "int64", modulus=2**61 - 1),
    _product(General(32, 1), (33, 18, 35), "int64", overflow="raise", beta=2),
    _product(None, (33, 18, 35), "float32", function=Each),
    _product(Skinny(), (67, 1001, 1), "int8"),
    _product(Skinny(), (1, 131, 203), "float16", "odd odd odd"),
    _product(Skinny(3), (3, 4100, 2), "float32", "padded padded-columns rows"),
    _product(Skinny(5), (3, 1, 2100, 70), "float64", beta=2),
    _product(Skinny(), (3, 70, 2, 131), "int32", "columns padded padded"),
    _product(Skinny(), (1, 7505, 126), "float32"),
    _product(Outer(), (3, 41, 3, 37), "float16", beta=2),
    _product(Outer(), (90, 8, 21), "int32"),
    _product(Outer(), (90, 7, 20), "int32", "columns odd rows"),
    _product(Tiny(), (301, 4, 4, 4), "float32"),
    _product(Tiny(), (1001, 3, 3, 3), "int8"),
    _product(Tiny(), (7, 23, 23, 23), "float64", "odd columns odd", beta=2),
    _product(Tiny(), (67, 2, 5, 3), "float16", "batch-last reversed batch-last"),
    *(_product(name, (3, 5, 7, 6), "int32", beta=2) for name in _OWN_KERNELS),
    _product("reduction", (5, 300, 1), "float32"),
    _product("tiled", (21, 19, 37), "float32", function=Each),
    _product(PerMatrix("strassen"), (35, 4, 4, 4), "int32"),
    _product(Tiny(), (67, 5, 8, 7), "int8", "odd stepped odd"),
    _product(Tiny(), (67, 23, 23, 23), "int8", "odd rows rows"),
    _product(Tiny(), (67, 23, 21, 19), "int8", "batch-last batch-last rows"),
    _product(Tiny(), (35, 23, 23, 23), "float16", "odd batch-last rows"),
    _product(Small(), (3, 33, 19, 35), "float16"),
    _product(Small(), (601, 5, 3, 9), "bfloat16", "columns columns rows", alpha=2),
    _product(Fused((48, 48), 1), (2, 49, 70, 45), "float32"),
    _product(Fused((64, 64), 1), (65, 67, 131), "float16", "odd odd odd", beta=2),
    _product(Fused((32, 32), 1), (2, 35, 45, 37), "int8", "columns columns rows"),
    _product(Fused((64, 64), 2), (64, 128, 72), "int32"),
    _product(Fused((32, 32), 7), (35, 430, 33), "float32", "columns rows odd", beta=2),
    _product(Fused((32, 32), 12), (19, 380, 35), "float64"),
    _product(Fused((32, 32), 1), (33, 19, 35), "complex128", "columns rows stepped"),
    # Narrow elements are loaded as words. These arrays end at each place within one.
    *(
        _product(strategy, (*batch, m, k + extra, n), dtype, layouts)
        for strategy, (*batch, m, k, n), layout_sets in (
            (Skinny(), (65, 128, 1), ("odd odd rows", "columns rows rows")),
            (Skinny(), (1, 129, 67), ("rows rows rows",)),
            (Skinny(1), (1, 64, 65), ("rows rows rows",)),
            (Tiny(), (67, 7, 5, 9), ("odd odd rows", "batch-last batch-last rows")),
            (Fused((32, 32), 1), (3, 35, 45, 37), ("rows rows rows", "columns columns rows")),
        )
        for layouts in layout_sets
        for dtype, extra in (("int8", 0), ("int8", 1), ("int8", 2), ("float16", 0), ("float16", 1))
    ),
    _product(Mma(64, 1), (2, 65, 131, 67), "int32", "odd rows odd"),
    _product(Mma(128, 2), (129, 400, 33), "int64", "columns columns rows"),
    _product(Mma(64, 1), (65, 131, 67), "int8", _ALIGNED, "int32", dtype="int32"),
    _product(Mma(64, 1), (33, 70, 35), "uint32", modulus=2**32 - 5),
    _product(Wgmma((64, 64), (1, 1), 1), (65, 131, 67), "int8", _ALIGNED, "int32", dtype="int32"),
    _product(Wgmma((128, 128), (2, 1), 1), (130, 150, 132), "int16"),
    _product(Wgmma((128, 256), (1, 2), 1), (129, 72, 264), "bfloat16", "padded padded padded"),
    _product(Wgmma((64, 128), (1, 1), 2), (2, 13, 200, 21), "float16", "odd odd odd", beta=2),
    _product(Wgmma((128, 64), (1, 1), 3), (136, 328, 40), "bfloat16", "rows columns rows"),
    _product(Wgmma((128, 96), (1, 1), 1), (136, 200, 200), "float16", "rows columns rows"),
    _product(Wgmma((64, 64), (1, 1), 40), (13, 2550, 21), "float16"),
    _product(Wgmma((128, 64), (1, 1), 1), (70, 70, 33), "float32"),
    _product(Wgmma((64, 64), (1, 1), 1), (33, 40, 35), "complex64", "columns rows rows"),
    _product(Wgmma((64, 64), (1, 1), 1), (33, 140, 35), "int64"),
    _product(Mma(64, 1), (65, 70, 35), "bfloat16", "odd rows odd"),
    _product(Mma(256, 1), (129, 70, 131), "float32"),
    _product(Mma(64, 1), (65, 1031, 35), "bool", "odd columns rows"),
    _product(Mma(64, 1, True), (33, 70, 35), "float64"),
    _product(Wgmma((64, 64), (1, 1), 1), (65, 1031, 35), "int8", "columns odd rows", modulus=2),
    _product(Wgmma((64, 64), (1, 1), 1, True), (65, 70, 35), "float32", "odd columns odd"),
    _product(Wgmma((64, 64), (1, 1), 1, True), (33, 70, 35), "complex128"),
    *(
        _product(strategy, sizes, dtype, function=function)
        for strategy in (General(32, 1), Fused((32, 32), 1), Mma(64, 1), Wgmma((64, 64), (1, 1), 1))
        for function, sizes, dtype in (
            (Gram, (131, 37, 131), "int16"),
            (Grouped, (5, 150, 37, 35), "float16"),
        )
    ),
    *(
        _product(Fused((32, 32), 1), (2, 35, 301, 35), "float64", layouts, function=Gram, alpha=2)
        for layouts in ("odd rows rows", "columns rows stepped")
    ),
    _product(Fused((32, 32), 9), (2, 17, 21001, 17), "float64", "columns rows odd", function=Gram),
    _product(None, (33, 35, 37), "int8", function=Tensordot),
    _product("dynamic", (3, 5, 19, 7), "int32"),
]


class _Exact:
    """A NumPy array's bytes on the GPU, from a multiple of 16 to their very end."""

    def __init__(self, values):
        import cupy

        low, high = byte_bounds(values)
        self._layout, offset = (values.shape, values.dtype), values.ctypes.data - low + low % 16
        self._position = offset, values.strides
        self._before = bytes(low % 16) + ctypes.string_at(low, high - low)
        self._memory = cupy.asarray(np.frombuffer(self._before, np.uint8))
        self.array = cupy.ndarray(*self._layout, self._memory.data + offset, values.strides)

    def assert_untouched(self):
        assert self._memory.get().tobytes() == self._before, "an operand was written to"

    def read(self):
        return np.ndarray(*self._layout, self._memory.get(), *self._position).copy()


class _ExactTarget(Target):
    def put(self, values):
        return _Exact(values)


def _watched_gpu():
    import cupy

    from matmill.runtime.cuda import compiler

    def allocate(size):
        """Never freed, so that no scratch is one that an earlier kernel has filled."""
        pointer = cupy.cuda.runtime.malloc(max(size, 1))
        return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(pointer, size, None, 0), 0)

    cupy.cuda.set_allocator(allocate)
    compiler._OPTIONS += ("--generate-line-info",)
    return _ExactTarget("cuda", library="cupy")


def _seeds(product):
    """Split floats reach their fallback only by a NaN or Inf, and residues only by wide values."""

    def is_hard(a, b, _):
        if a.dtype.kind == "f":
            return not np.isfinite(a).all()
        return all((x >> 60).std() > 2 for x in (a, b))

    if product.a.split()[0] not in ("float32", "int64"):
        return [0]
    return [0, next(seed for seed in range(999) if is_hard(*product.arrays(seed)[0]))]


def check(place, strategy, product):
    for seed in _seeds(product):
        Trial(place.using(strategy), product, seed).run().check()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--part", default="0/1", help="i/n: every nth product, from the ith")
    parser.add_argument("--skip-nested", action="store_true", help="no launches from the device")
    arguments = parser.parse_args()
    place = _watched_gpu() if arguments.device == "cuda" else EMULATOR
    schemes._SHORTEST_RESIDUE_SIDE = 1
    first, step = map(int, arguments.part.split("/"))
    failures = 0
    for number, (strategy, product) in list(enumerate(PRODUCTS))[first::step]:
        if strategy == "dynamic" and arguments.skip_nested:
            continue
        say(f"product {number}/{len(PRODUCTS)}: {strategy} {product}")
        try:
            check(place, strategy, product)
        except Refused as reason:
            say(f"skipped: {reason}")
        except Exception as error:
            say(f"FAILED: {error!r:.400}")
            failures += 1
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
