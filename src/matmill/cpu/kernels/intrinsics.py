"""What Numba's Python cannot say: local arrays, constants, vectors, float16 and wide products.

Kernels see bare pointers, and so need nothing of Numba or Python once they are compiled.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from matmill.cpu.kernel import RunSizes
from matmill.dtypes import DType


def inlined(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Lets a kernel call `function`. Division by zero is not checked, so nothing can raise."""
    register_jitable(error_model="numpy", forceinline=True, **options)(function)
    return function


def stack_array(dtype: DType, length: int) -> Any:
    """A function that gives a kernel a local array, which LLVM may keep in registers."""
    element = numba.from_dtype(dtype)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = cgutils.alloca_once(builder, context.get_data_type(element), size=length)
        pointer.align = 64
        return pointer

    return intrinsic(lambda typing: (numba.types.CPointer(element)(), generate))


def sizes_reader(pinned: RunSizes[int | None]) -> Any:
    """A function from a layout to its `RunSizes`, with the pinned ones as constants."""
    result = numba.types.NamedUniTuple(numba.int64, len(pinned), RunSizes)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = [
            builder.load(cgutils.gep(builder, args[0], index))
            if value is None
            else context.get_constant(numba.int64, value)
            for index, value in enumerate(pinned)
        ]
        return context.make_tuple(builder, result, values)

    return intrinsic(lambda typing, layout: (result(layout), generate))


def vector_adder(dtype: DType, width: int) -> Any:
    """`sums[:width] += x * rows[at:at + width]` as one vector, where LLVM would seldom see it."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sums, x, rows, at = args
        vector = ir.VectorType(x.type, width)
        target, source = (
            builder.bitcast(pointer, vector.as_pointer())
            for pointer in (sums, builder.gep(rows, [at]))
        )
        total, row = (builder.load(pointer, align=dtype.itemsize) for pointer in (target, source))
        first = builder.insert_element(vector(None), x, ir.IntType(32)(0))
        every = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), width)(None))
        if dtype.kind == "b":
            total = builder.or_(total, builder.and_(every, row))
        elif dtype.kind in "iu":
            total = builder.add(total, builder.mul(every, row))
        else:
            product = builder.fmul(every, row, flags=["contract"])
            total = builder.fadd(total, product, flags=["contract"])
        builder.store(total, target, align=dtype.itemsize)
        return context.get_dummy_value()

    return intrinsic(
        lambda typing, sums, x, rows, at: (numba.void(sums, x, rows, numba.int64), generate)
    )


def _widen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.fpext(builder.bitcast(args[0], ir.HalfType()), ir.FloatType())


def _round(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.bitcast(builder.fptrunc(args[0], ir.HalfType()), ir.IntType(16))


def _multiply_high(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    wide = ir.IntType(128)
    product = builder.mul(*(builder.zext(x, wide) for x in args))
    return builder.trunc(builder.lshr(product, wide(64)), ir.IntType(64))


high_word = intrinsic(lambda typing, x, y: (numba.uint64(x, y), _multiply_high))
from_float16 = intrinsic(lambda typing, bits: (numba.float32(numba.uint16), _widen))
to_float16 = intrinsic(lambda typing, value: (numba.uint16(numba.float32), _round))
