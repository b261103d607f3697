"""Python objects and NumPy's array struct, seen from compiled code that holds the GIL."""

from ..records import TABLE_SLOTS, WORD, Host
from .language import compiled, external, view_as
from .machine import load, load_int32, mix

_BODY = object.__basicsize__
_TYPE = _BODY // WORD - 1
_DATA, _NDIM, _DIMENSIONS, _STRIDES, _BASE, _DTYPE, _FLAGS = range(_TYPE + 1, _TYPE + 8)
_CONTIGUOUS, _WRITEABLE = 0x1, 0x400
_SEED = 0x2545F4914F6CDD1D

incref = external("Py_IncRef", 1)
decref = external("Py_DecRef", 1)
call = external("PyObject_CallNoArgs", 1)
call_with = external("PyObject_CallOneArg", 2)
clear_error = external("PyErr_Clear", 0)
from_integer = external("PyLong_FromLongLong", 1)
to_integer = external("PyLong_AsLongLong", 1)
_assign = external("PyObject_SetItem", 3)
as_host = view_as(Host)


@compiled
def give(value: int) -> int:
    """A new reference to `value`."""
    incref(value)
    return value


@compiled
def type_of(value: int) -> int:
    return load(value, _TYPE)


@compiled
def data_of(array: int) -> int:
    return load(array, _DATA)


@compiled
def start_of(host: Host, array: int) -> int:
    """The data of an array, or 0 for None."""
    return 0 if array == host.none else data_of(array)


@compiled
def length_of(array: int) -> int:
    return load(load(array, _DIMENSIONS), 0)


@compiled
def is_contiguous(array: int) -> bool:
    return load_int32(array + _FLAGS * WORD) & _CONTIGUOUS != 0


@compiled
def is_writeable(array: int) -> bool:
    return load_int32(array + _FLAGS * WORD) & _WRITEABLE != 0


@compiled
def can_take_result(array: int) -> bool:
    return is_contiguous(array) and is_writeable(array)


@compiled
def contiguous(host: Host, array: int) -> int:
    """A new reference to `array` or a C-ordered copy. 0 leaves the error to the full path."""
    if is_contiguous(array):
        return give(array)
    result = call_with(host.copy, array)
    if result == 0:
        clear_error()
    return result


@compiled
def make_result(make: int) -> int:
    """A new array from the callable `make`. 0 leaves the error to the full path."""
    incref(make)
    result = call(make)
    decref(make)
    if result == 0:
        clear_error()
    return result


@compiled
def place_for(host: Host, out: int, make: int) -> int:
    """A new reference to where a result is first written: None if `make` is 0, else `out` if it
    is contiguous, or a new array. 0 leaves the error to the full path."""
    if make == 0:
        return give(host.none)
    if out != host.none and not is_writeable(out):
        return 0
    return give(out) if out != host.none and is_contiguous(out) else make_result(make)


@compiled
def hand_over(host: Host, place: int, out: int) -> int:
    """A new reference to the result that was written to `place`, or 0 if that raised."""
    if place == out or place == host.none or out == host.none:
        return give(place)
    # The status is a C int.
    return 0 if _assign(out, host.ellipsis, place) & 1 else give(out)


@compiled
def _key_from(host: Host, value: int, first_axis: int) -> int:
    if value == host.none:
        return 1
    if type_of(value) != host.ndarray:
        return 0
    ndim = load_int32(value + _NDIM * WORD)
    key = mix(mix(_SEED, load(value, _DTYPE)), ndim)
    for axis in range(first_axis, ndim):
        key = mix(key, load(load(value, _DIMENSIONS), axis))
    return key | 2 if ndim >= first_axis else 0


@compiled
def array_key(host: Host, value: int) -> int:
    """A hash of an array's dtype object and shape, or of None. 0 for anything else."""
    return _key_from(host, value, 0)


@compiled
def look_up(table: int, key: int) -> int:
    """The value for `key` in a `shortcuts.Table`, or 0."""
    slot = key >> 2
    while True:
        slot &= TABLE_SLOTS - 1
        found = load(table, 2 * slot)
        if found == key or found == 0:
            return load(table, 2 * slot + 1)
        slot += 1
