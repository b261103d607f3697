"""Exact sums of doubles, a block at a time.

Adding and taking away a large constant cuts the leading 42 bits of a block off every value. Those
parts add up without rounding, in vectors, and only their sum goes into the long integer. A few
passes leave nothing of ordinary values. What is left of others goes in one value at a time.
"""

from typing import Any

from llvmlite import ir

from ... import summation
from ...summation import (
    FRACTION_BITS,
    INFINITIES,
    LIMB_BITS,
    LIMB_MASK,
    NANS,
    SPECIAL_EXPONENT,
    TOTAL_WORDS,
)
from ..records import LINE, WORD
from .language import I64, compiled, entry, on_stack, primitive
from .machine import I32, Builder, counting, load, pointer, read_ahead, store, swap_float_mode
from .python_api import data_of, give, to_integer
from .routing import shared, words_at
from .waiting import KEEP_GIL_BYTES, as_frame, hold_gil, new_frame, release_gil

_LANES = 32
_BLOCK_BITS = 10
_BLOCK = 1 << _BLOCK_BITS
_MOST_PASSES = 6
_MAGNITUDE = (1 << 63) - 1
_DOUBLE = ir.DoubleType()
_DOUBLES, _BITS = ir.VectorType(_DOUBLE, _LANES), ir.VectorType(I64, _LANES)

_carry, _rounded = shared(summation.carry), shared(summation.rounded)
_new_block = on_stack(type("Block", (), {"_fields_": range(_BLOCK + 2 * LINE // WORD)}))


def _at(b: Builder, base: Any, index: Any) -> Any:
    return pointer(b, b.add(base, b.mul(index, I64(WORD))), _DOUBLES)


def _fold_lanes(b: Builder, vector: Any, combine: Any) -> Any:
    for half in (16, 8, 4, 2, 1):
        upper = ir.Constant(
            ir.VectorType(I32, _LANES), [(i + half) % _LANES for i in range(_LANES)]
        )
        vector = combine(vector, b.shuffle_vector(vector, vector, upper))
    return b.extract_element(vector, I32(0))


def _filling(b: Builder, block: Any, count: Any, values_at: Any) -> Any:
    """Fill `block` with `values_at(index)`. Returns the bits of their largest magnitude."""

    def larger(first: Any, second: Any) -> Any:
        return b.select(b.icmp_signed(">", first, second), first, second)

    largest = b.alloca(_BITS)
    b.store(ir.Constant(_BITS, None), largest)
    with counting(b, I64(0), count, _LANES) as index:
        b.store(values := values_at(index), _at(b, block, index), align=LINE)
        magnitudes = b.and_(b.bitcast(values, _BITS), ir.Constant(_BITS, [_MAGNITUDE] * _LANES))
        b.store(larger(b.load(largest), magnitudes), largest)
    return _fold_lanes(b, b.load(largest), larger)


def _read(b: Builder, base: Any, index: Any) -> Any:
    for line in range(0, _LANES, LINE // WORD):
        read_ahead(b, _at(b, base, b.add(index, I64(line))))
    return b.load(_at(b, base, index), align=1)


@primitive
def _take_values(b: Builder, block: Any, count: Any, x: Any) -> Any:
    return _filling(b, block, count, lambda index: _read(b, x, index))


@primitive
def _take_products(b: Builder, block: Any, count: Any, x: Any, y: Any) -> Any:
    return _filling(b, block, count, lambda index: b.fmul(_read(b, x, index), _read(b, y, index)))


@primitive
def _cut_off(b: Builder, block: Any, count: Any, constant: Any, result: Any) -> Any:
    """Leave the rests in `block`, and the sum of the leading parts at `result`."""
    large = b.insert_element(ir.Constant(_DOUBLES, None), b.bitcast(constant, _DOUBLE), I32(0))
    large = b.shuffle_vector(large, large, ir.Constant(ir.VectorType(I32, _LANES), None))
    sums = b.alloca(_DOUBLES)
    b.store(ir.Constant(_DOUBLES, None), sums)

    def rests(index: Any) -> Any:
        values = b.load(_at(b, block, index), align=LINE)
        leading = b.fsub(b.fadd(values, large), large)
        b.store(b.fadd(b.load(sums), leading), sums)
        return b.fsub(values, leading)

    largest = _filling(b, block, count, rests)
    b.store(b.bitcast(_fold_lanes(b, b.load(sums), b.fadd), I64), pointer(b, result))
    return largest


@primitive
def _read_product(b: Builder, x: Any, y: Any) -> Any:
    """The bits of the double at `x`, times the one at `y` unless that is 0."""
    is_plain = b.icmp_signed("==", y, I64(0))
    left, right = (
        b.load(pointer(b, each, _DOUBLE), align=1) for each in (x, b.select(is_plain, x, y))
    )
    return b.bitcast(b.select(is_plain, left, b.fmul(left, right)), I64)


@compiled
def _deposit(total: int, bits: int) -> None:
    exponent = bits >> FRACTION_BITS & SPECIAL_EXPONENT
    value, words = bits & (1 << FRACTION_BITS) - 1, words_at(total)
    if exponent == SPECIAL_EXPONENT:
        words[NANS if value else INFINITIES + (bits < 0)] += 1
        return
    place, sign = max(exponent - 1, 0), -1 if bits < 0 else 1
    value |= 1 << FRACTION_BITS if exponent else 0
    limb, shift = place // LIMB_BITS, place % LIMB_BITS
    low, high = (value & LIMB_MASK) << shift, value >> LIMB_BITS << shift
    words[limb] += sign * (low & LIMB_MASK)
    words[limb + 1] += sign * ((low >> LIMB_BITS) + (high & LIMB_MASK))
    words[limb + 2] += sign * (high >> LIMB_BITS)


@compiled
def _add_block(total: int, block: int, count: int, largest: int) -> None:
    for _ in range(_MOST_PASSES):
        exponent = largest >> FRACTION_BITS
        if not 0 < exponent < SPECIAL_EXPONENT - _BLOCK_BITS - 2:
            break
        constant = (exponent + _BLOCK_BITS + 1) << FRACTION_BITS | 1 << FRACTION_BITS - 1
        largest = _cut_off(block, count, constant, block + _BLOCK * WORD)
        _deposit(total, load(block, _BLOCK))
    if largest:
        for i in range(count):
            _deposit(total, load(block, i))
        _carry(words_at(total))


@compiled
def _add_row(total: int, block: int, x: int, y: int, length: int) -> None:
    done = 0
    while length - done >= _LANES:
        count, at = min(length - done, _BLOCK) & -_LANES, done * WORD
        if y:
            largest = _take_products(block, count, x + at, y + at)
        else:
            largest = _take_values(block, count, x + at)
        _add_block(total, block, count, largest)
        done += count
    for i in range(done, length):
        _deposit(total, _read_product(x + i * WORD, y + i * WORD if y else 0))
    _carry(words_at(total))


@entry
def accumulate(self: int, arguments: int, count: int) -> int:
    """It is bound to None."""
    totals, x, y = data_of(load(arguments, 0)), data_of(load(arguments, 1)), load(arguments, 2)
    rows, length = to_integer(load(arguments, 3)), to_integer(load(arguments, 4))
    y, frame = 0 if y == self else data_of(y), as_frame(new_frame())
    if rows * length * WORD >= KEEP_GIL_BYTES:
        release_gil(frame)
    block, mode = _new_block() + LINE - 1 & -LINE, swap_float_mode(0)
    for row in range(rows):
        at = row * length * WORD
        _add_row(totals + row * TOTAL_WORDS * WORD, block, x + at, y + at if y else 0, length)
    swap_float_mode(mode)
    hold_gil(frame)
    return give(self)


@entry
def conclude(self: int, arguments: int, count: int) -> int:
    totals, results = data_of(load(arguments, 0)), data_of(load(arguments, 1))
    precision, lowest = to_integer(load(arguments, 3)), to_integer(load(arguments, 4))
    for row in range(to_integer(load(arguments, 2))):
        store(
            results, row, _rounded(words_at(totals + row * TOTAL_WORDS * WORD), precision, lowest)
        )
    return give(self)
