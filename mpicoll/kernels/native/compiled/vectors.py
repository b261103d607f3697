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
from ..kernel_names import COMPLEX_PRODUCT, CONVERT, LOCATE, LOCATE_LANES, Kernel, every_kernel
from ..records import LINE
from .language import I64, define, primitive
from .machine import I32, Builder, counting, pointer, read_ahead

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
        emit = _emit_locating if kernel.operation == LOCATE else _emit
        define(module, kernel.symbol, _ARITY, partial(emit, kernel))
    return [kernel.symbol for kernel in kernels]


def _emit(kernel: Kernel, b: Builder, *arguments: Any) -> None:
    left, right, target, second, count, ranks = arguments
    widest = LINE // min(kernel.source.itemsize, kernel.target.itemsize)
    narrowest = 2 if kernel.operation == COMPLEX_PRODUCT else 1
    rounded = b.and_(count, I64(-widest))
    for start, stop, lanes in ((I64(0), rounded, widest), (rounded, count, narrowest)):
        with counting(b, start, stop, lanes) as index:
            sources = (left,) if kernel.operation == CONVERT else (left, right)
            places = [_element(b, each, index, kernel.source, lanes) for each in sources]
            for each in places if lanes == widest else ():
                read_ahead(b, each)
            bits = _result(b, kernel, [b.load(each, align=1) for each in places], ranks)
            for place in (target, second):
                b.store(bits, _element(b, place, index, kernel.target, lanes), align=1)


def _emit_locating(kernel: Kernel, b: Builder, *arguments: Any) -> None:
    x, extremes, target, indices, count, stride = arguments
    rounded = b.and_(count, I64(-LOCATE_LANES))
    for start, stop, lanes in ((I64(0), rounded, LOCATE_LANES), (rounded, count, 1)):
        with counting(b, start, stop, lanes) as index:
            own, best = (_element(b, each, index, kernel.source, lanes) for each in (x, extremes))
            has_won = _ties(b, b.load(own, align=1), b.load(best, align=1), kernel.source)
            place = _element(b, target, index, kernel.target, lanes)
            mine = b.load(b.inttoptr(b.add(indices, b.mul(index, stride)), place.type), align=1)
            b.store(b.select(has_won, mine, _all(mine, np.iinfo(np.int64).max)), place, align=1)


def _ties(b: Builder, own: Any, best: Any, dtype: DType) -> Any:
    """Whether `own` is as good as `best`. A NaN always is, and the two zeros are equal."""
    if dtype not in dtypes.FLOATS:
        return b.icmp_unsigned("==", *(_accumulators(b, each, dtype) for each in (own, best)))
    is_nan = b.icmp_signed(">", _magnitude(b, own), _pattern(own, np.inf, dtype))
    are_zeros = b.icmp_signed("==", _magnitude(b, b.or_(own, best)), _all(own, 0))
    return b.or_(b.icmp_signed("==", own, best), b.or_(is_nan, are_zeros))


def _magnitude(b: Builder, bits: Any) -> Any:
    return b.and_(bits, _all(bits, (1 << bits.type.element.width - 1) - 1))


def _result(b: Builder, kernel: Kernel, operands: list[Any], ranks: Any) -> Any:
    if kernel.operation in _COMPARISONS and kernel.source in dtypes.FLOATS:
        return _extreme(b, kernel.operation, operands[0], operands[1], kernel.source)
    value, *other = (_accumulators(b, bits, kernel.source) for bits in operands)
    return _bits(b, _combine(b, kernel, value, other[0], ranks) if other else value, kernel.target)


def _element(b: Builder, base: Any, index: Any, dtype: DType, lanes: int) -> Any:
    address = b.add(base, b.mul(index, I64(dtype.itemsize)))
    return pointer(b, address, ir.VectorType(ir.IntType(8 * dtype.itemsize), lanes))


def _like(vector: Any, element: Any) -> Any:
    return ir.VectorType(element, vector.type.count)


def _all(vector: Any, value: float) -> Any:
    return ir.Constant(vector.type, [value] * vector.type.count)


def _pattern(bits: Any, value: float, dtype: DType) -> Any:
    return _all(bits, int(np.array(value, dtype).view(f"u{dtype.itemsize}")))


def _accumulators(b: Builder, bits: Any, dtype: DType) -> Any:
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
    return b.select(b.fcmp_unordered("uno", value, value), _pattern(bits, np.nan, dtype), bits)


def _combine(b: Builder, kernel: Kernel, left: Any, right: Any, ranks: Any) -> Any:
    operation = kernel.operation
    if kernel.source not in dtypes.FLOATS:
        if operation in _ON_INTEGERS:
            return getattr(b, _ON_INTEGERS[operation])(left, right)
        compare = b.icmp_signed if kernel.source.kind == "i" else b.icmp_unsigned
        return b.select(compare(_COMPARISONS[operation], left, right), left, right)
    if operation == COMPLEX_PRODUCT:
        return _complex_product(b, left, right)
    if operation == "prod":
        return b.fmul(left, right)
    total = b.fadd(left, right)
    if operation == "sum":
        return total
    assert operation == "avg"
    if kernel.source in dtypes.HALVES:
        # More than two ranks are reduced as float32, and halving is as exact as dividing.
        return b.fmul(total, _all(total, 0.5))
    divisor = b.insert_element(total, b.sitofp(ranks, total.type.element), I32(0))
    return b.fdiv(total, _pick(b, divisor, divisor, [0] * total.type.count))


def _extreme(b: Builder, operation: str, left: Any, right: Any, dtype: DType) -> Any:
    """Max or min of floats, on their bits: those order like integers, unless both are negative."""
    both_negative = b.icmp_signed("<", b.and_(left, right), _all(left, 0))
    left_wins = b.xor(b.icmp_signed(_COMPARISONS[operation], left, right), both_negative)
    first, second = _magnitude(b, left), _magnitude(b, right)
    larger = b.select(b.icmp_signed(">", first, second), first, second)
    is_nan = b.icmp_signed(">", larger, _pattern(left, np.inf, dtype))
    return b.select(is_nan, _pattern(left, np.nan, dtype), b.select(left_wins, left, right))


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
