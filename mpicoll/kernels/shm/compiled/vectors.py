"""The numeric contract as vector loops, a cache line at a time.

They are spelled out because a compiler will not vectorise a loop whose target may be its source.
Nothing here is marked fast-math, so no operation is fused or reordered.
"""

from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir

from .... import dtypes
from ....dtypes import DType
from ..kernel_names import COMPLEX_PRODUCT, CONVERT, Kernel, every_kernel
from ..records import LINE
from .language import I64, define, primitive
from .machine import I32, Builder, counting, pointer

_ARITY = 6
_FLOATS = {2: ir.HalfType(), 4: ir.FloatType(), 8: ir.DoubleType()}
_ON_INTEGERS = {"sum": "add", "prod": "mul", "band": "and_", "bor": "or_", "bxor": "xor"}
_COMPARISONS = {"max": ">", "min": "<"}


@primitive
def apply(
    b: Builder, kernel: Any, left: Any, right: Any, target: Any, second: Any, count: Any, ranks: Any
) -> None:
    function = pointer(b, kernel, ir.FunctionType(I64, [I64] * _ARITY))
    b.call(function, [left, right, target, second, count, ranks])


def define_kernels(module: ir.Module) -> list[str]:
    """Add every kernel to `module`, and return their symbols."""
    kernels = every_kernel()
    for kernel in kernels:
        define(module, kernel.symbol, _ARITY, partial(_emit, kernel))
    return [kernel.symbol for kernel in kernels]


def _emit(kernel: Kernel, b: Builder, *arguments: Any) -> None:
    left, right, target, second, count, ranks = arguments
    widest = LINE // min(kernel.source.itemsize, kernel.target.itemsize)
    narrowest = 2 if kernel.operation == COMPLEX_PRODUCT else 1
    rounded = b.and_(count, I64(-widest))
    for start, stop, lanes in ((I64(0), rounded, widest), (rounded, count, narrowest)):
        with counting(b, start, stop, lanes) as index:
            value = _read(b, _element(b, left, index, kernel.source, lanes), kernel.source)
            if kernel.operation != CONVERT:
                other = _read(b, _element(b, right, index, kernel.source, lanes), kernel.source)
                value = _combine(b, kernel, value, other, ranks)
            bits = _bits(b, value, kernel.target)
            for place in (target, second):
                b.store(bits, _element(b, place, index, kernel.target, lanes), align=1)


def _element(b: Builder, base: Any, index: Any, dtype: DType, lanes: int) -> Any:
    address = b.add(base, b.mul(index, I64(dtype.itemsize)))
    return pointer(b, address, ir.VectorType(ir.IntType(8 * dtype.itemsize), lanes))


def _like(vector: Any, element: Any) -> Any:
    return ir.VectorType(element, vector.type.count)


def _all(vector: Any, value: int) -> Any:
    return ir.Constant(vector.type, [value] * vector.type.count)


def _read(b: Builder, place: Any, dtype: DType) -> Any:
    """The values at `place`, as accumulators."""
    bits = b.load(place, align=1)
    if dtype == dtypes.BOOL:
        return b.zext(b.icmp_unsigned("!=", bits, _all(bits, 0)), bits.type)
    if dtype in dtypes.INTEGERS:
        return bits
    if dtype == dtypes.BFLOAT16:
        wide = b.zext(bits, _like(bits, I32))
        return b.bitcast(b.shl(wide, _all(wide, 16)), _like(bits, ir.FloatType()))
    value = b.bitcast(bits, _like(bits, _FLOATS[dtype.itemsize]))
    return b.fpext(value, _like(bits, ir.FloatType())) if dtype in dtypes.HALVES else value


def _bits(b: Builder, value: Any, dtype: DType) -> Any:
    """Accumulators as the bits of `dtype`, with every NaN the same one."""
    if dtype not in dtypes.FLOATS:
        return value
    kind = _like(value, ir.IntType(8 * dtype.itemsize))
    if dtype == dtypes.BFLOAT16:
        wide = b.bitcast(value, _like(value, I32))
        odd = b.and_(b.lshr(wide, _all(wide, 16)), _all(wide, 1))
        nearest_even = b.add(b.add(wide, _all(wide, 0x7FFF)), odd)
        bits = b.trunc(b.lshr(nearest_even, _all(wide, 16)), kind)
    elif dtype in dtypes.HALVES:
        bits = b.bitcast(b.fptrunc(value, _like(value, ir.HalfType())), kind)
    else:
        bits = b.bitcast(value, kind)
    nan = int(np.array(np.nan, dtype).view(f"u{dtype.itemsize}"))
    return b.select(b.fcmp_unordered("uno", value, value), _all(bits, nan), bits)


def _combine(b: Builder, kernel: Kernel, left: Any, right: Any, ranks: Any) -> Any:
    operation = kernel.operation
    if kernel.source not in dtypes.FLOATS:
        if operation in _ON_INTEGERS:
            return getattr(b, _ON_INTEGERS[operation])(left, right)
        compare = b.icmp_signed if kernel.source.kind == "i" else b.icmp_unsigned
        return b.select(compare(_COMPARISONS[operation], left, right), left, right)
    if operation in _COMPARISONS:
        return _extreme(b, operation, left, right, dtypes.accumulator(kernel.source))
    if operation == COMPLEX_PRODUCT:
        return _complex_product(b, left, right)
    if operation == "prod":
        return b.fmul(left, right)
    total = b.fadd(left, right)
    if operation == "sum":
        return total
    divisor = b.insert_element(total, b.sitofp(ranks, total.type.element), I32(0))
    return b.fdiv(total, _pick(b, divisor, divisor, [0] * total.type.count))


def _extreme(b: Builder, operation: str, left: Any, right: Any, dtype: DType) -> Any:
    # A comparison that fails, by a NaN or by two zeros, gives the second operand. So between
    # them the two orders hold any NaN and both signs of zero.
    kind = _like(left, ir.IntType(8 * dtype.itemsize))
    first, second = (
        b.bitcast(b.select(b.fcmp_ordered(_COMPARISONS[operation], p, q), p, q), kind)
        for p, q in ((left, right), (right, left))
    )
    either = b.or_(first, second)
    if operation == "max":
        sign = _all(either, 1 << (8 * dtype.itemsize - 1))
        either = b.xor(either, b.and_(b.xor(first, second), sign))
    return b.bitcast(either, left.type)


def _complex_product(b: Builder, left: Any, right: Any) -> Any:
    lanes = range(left.type.count)
    reals = _pick(b, left, left, [i & ~1 for i in lanes])
    imaginaries = _pick(b, left, left, [i | 1 for i in lanes])
    ac_ad = b.fmul(reals, right)
    bd_bc = b.fmul(imaginaries, _pick(b, right, right, [i ^ 1 for i in lanes]))
    alternately = [i + len(lanes) * (i & 1) for i in lanes]
    return _pick(b, b.fsub(ac_ad, bd_bc), b.fadd(ac_ad, bd_bc), alternately)


def _pick(b: Builder, first: Any, second: Any, lanes: list[int]) -> Any:
    return b.shuffle_vector(first, second, ir.Constant(_like(first, I32), lanes))
