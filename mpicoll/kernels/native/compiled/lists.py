"""Work on every array of a tuple, which Python would spend far longer on than the copies take."""

from .language import compiled, entry
from .machine import copy, load, mix, store
from .objects import dtype_of, field, hash_of, item_count, ndim_of, shape_of
from .python_api import (
    as_host,
    can_take_result,
    data_of,
    from_integer,
    give,
    is_contiguous,
    length_of,
    to_integer,
    type_of,
)


@entry
def survey(self: int, arguments: int, count: int) -> int:
    host, arrays = as_host(data_of(self)), load(arguments, 0)
    writable = to_integer(load(arguments, 1))
    key, dtype, dtype_key = 2, 0, 0
    for i in range(item_count(arrays)):
        array = field(arrays, i)
        if type_of(array) != host.ndarray:
            return from_integer(0)
        if not (can_take_result(array) if writable else is_contiguous(array)):
            return from_integer(0)
        if dtype_of(array) != dtype:
            dtype = dtype_of(array)
            dtype_key = mix(hash_of(dtype), type_of(dtype))
        key = mix(key, dtype_key + ndim_of(array))
        for axis in range(ndim_of(array)):
            key = mix(key, load(shape_of(array), axis))
    return from_integer(key | 2)


@entry
def locate(self: int, arguments: int, count: int) -> int:
    arrays, addresses = load(arguments, 0), data_of(load(arguments, 1))
    for i in range(item_count(arrays)):
        store(addresses, i, data_of(field(arrays, i)))
    return give(as_host(data_of(self)).none)


@compiled
def _copy_pieces(arguments: int, packing: bool) -> None:
    place, arrays = data_of(load(arguments, 0)), load(arguments, 1)
    pieces = data_of(load(arguments, 2))
    for i in range(length_of(load(arguments, 2))):
        piece, nbytes = data_of(field(arrays, load(pieces, 2 * i))), load(pieces, 2 * i + 1)
        copy(place if packing else piece, piece if packing else place, nbytes)
        place += nbytes


@entry
def pack(self: int, arguments: int, count: int) -> int:
    _copy_pieces(arguments, True)
    return give(as_host(data_of(self)).none)


@entry
def unpack(self: int, arguments: int, count: int) -> int:
    _copy_pieces(arguments, False)
    return give(as_host(data_of(self)).none)
