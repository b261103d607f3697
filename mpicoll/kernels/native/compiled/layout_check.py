"""Shows the loader what compiled code takes an array's fields to be, so that it can compare."""

from ..records import WORD
from .language import compiled, entry
from .machine import load, load_int32
from .python_api import (
    _BASE,
    _DIMENSIONS,
    _DTYPE,
    _NDIM,
    _STRIDES,
    data_of,
    from_integer,
    is_contiguous,
    is_writeable,
    to_integer,
    type_of,
)


@compiled
def _field(array: int, field: int) -> int:
    if field < 2:
        return type_of(array) if field == 0 else data_of(array)
    if field == 2:
        return load_int32(array + _NDIM * WORD)
    if field < 5:
        return load(array, _BASE if field == 3 else _DTYPE)
    if field < 7:
        return 1 if (is_contiguous(array) if field == 5 else is_writeable(array)) else 0
    return load(load(array, _DIMENSIONS if field == 7 else _STRIDES), 1)


@entry
def array_field(self: int, arguments: int, count: int) -> int:
    """`array_field(array, n)` is field n, in the order of `library._check_array_layout`."""
    return from_integer(_field(load(arguments, 0), to_integer(load(arguments, 1))))
