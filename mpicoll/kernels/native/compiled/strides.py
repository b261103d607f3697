"""Where an array's bytes lie: whether they meet others, and filling them with the GIL held."""

from ..records import WORD
from .language import compiled
from .machine import copy, load
from .objects import ndim_of, shape_of, strides_of
from .python_api import data_of


@compiled
def overlap(first: int, first_bytes: int, second: int, second_bytes: int) -> bool:
    """Whether the stretches of memory at two addresses meet."""
    return -second_bytes < second - first < first_bytes


@compiled
def may_overlap(array: int, itemsize: int, address: int, nbytes: int) -> bool:
    low = high = data_of(array)
    for axis in range(ndim_of(array)):
        reach = (load(shape_of(array), axis) - 1) * load(strides_of(array), axis)
        low, high = low + min(reach, 0), high + max(reach, 0)
    return overlap(address, nbytes, low, high + itemsize - low)


@compiled
def _fill_row(target: int, step: int, source: int, count: int, itemsize: int) -> None:
    if step == itemsize:
        copy(target, source, count * itemsize)
        return
    for i in range(count):
        # A constant length makes the copy one instruction.
        if itemsize == WORD:
            copy(target + i * step, source + i * WORD, WORD)
        elif itemsize == 4:
            copy(target + i * step, source + i * 4, 4)
        else:
            copy(target + i * step, source + i * itemsize, itemsize)


@compiled
def fill(array: int, itemsize: int, source: int, nbytes: int) -> None:
    """From all of its elements in C's order. It has an axis, and is not empty.

    NumPy's own copy would release the GIL.
    """
    shape, strides, last = shape_of(array), strides_of(array), ndim_of(array) - 1
    row_bytes = load(shape, last) * itemsize
    for row in range(nbytes // row_bytes):
        target, rest = data_of(array), row
        for back in range(last):
            length = load(shape, last - 1 - back)
            target += rest % length * load(strides, last - 1 - back)
            rest //= length
        _fill_row(
            target, load(strides, last), source + row * row_bytes, load(shape, last), itemsize
        )
