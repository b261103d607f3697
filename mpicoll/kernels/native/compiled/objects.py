"""Reading and making Python objects through the C interfaces of CPython and NumPy."""

from typing import Any

from llvmlite import ir

from ..records import WORD, Host
from .language import I64, compiled, external, primitive
from .machine import Builder, load, load_int32, pointer
from .python_api import (
    _DIMENSIONS,
    _DTYPE,
    _NDIM,
    _STRIDES,
    call_with,
    clear_error,
    decref,
    from_integer,
    give,
    owner_of,
    type_of,
)

VIEW, WRAP, WILL_WRITE, FORM = range(4)
"""The fields of an `arrays.Adapter`."""

item = external("PyList_GetItem", 2)
set_item = external("PyList_SetItem", 3)
assign = external("PyObject_SetItem", 3)
get = external("PyDict_GetItem", 2)
hash_of = external("PyObject_Hash", 1)
vectorcall = external("PyObject_Vectorcall", 4)
pending_error = external("PyErr_Occurred", 0)
index_of = external("PyNumber_AsSsize_t", 2)
attribute = external("PyObject_GetAttr", 2)
size_of = external("PySequence_Size", 1)
item_of = external("PySequence_GetItem", 2)
new_list = external("PyList_New", 1)
error_matches = external("PyErr_ExceptionMatches", 1)
_new_tuple = external("PyTuple_New", 1)
_set_field = external("PyTuple_SetItem", 3)
_compare = external("PyObject_RichCompareBool", 3)
_EQUAL = 2
_ITEM_COUNT, _TUPLE_ITEMS = object.__basicsize__, tuple.__basicsize__


def _call_at(b: Builder, function: Any, *arguments: Any) -> Any:
    return b.call(pointer(b, function, ir.FunctionType(I64, [I64] * len(arguments))), arguments)


@primitive
def call_pointer(b: Builder, function: Any, first: Any, second: Any) -> Any:
    """Call a C function of two words."""
    return _call_at(b, function, first, second)


@primitive
def new_from_descr(
    b: Builder, function: Any, kind: Any, dtype: Any, ndim: Any, shape: Any, steps: Any, data: Any
) -> Any:
    """PyArray_NewFromDescr, which takes over `dtype`. It allocates, if `data` is 0."""
    writeable = b.select(b.icmp_signed("==", data, I64(0)), I64(0), I64(0x400))
    return _call_at(b, function, kind, dtype, ndim, shape, steps, data, writeable, I64(0))


@compiled
def fields_of(values: int) -> int:
    """Where a tuple has its items."""
    return values + _TUPLE_ITEMS


@compiled
def count_at(values: int) -> int:
    """Where a tuple, a list or a string of bytes has its length."""
    return values + _ITEM_COUNT


@compiled
def field(values: int, index: int) -> int:
    """A borrowed reference to an item of a tuple."""
    return load(fields_of(values), index)


@compiled
def item_count(values: int) -> int:
    return load(count_at(values), 0)


@compiled
def new_pair(first: int, second: int) -> int:
    """A tuple that takes over two new references, or 0 if either is."""
    pair = _new_tuple(2) if first != 0 and second != 0 else 0
    if pair == 0:
        decref(first)
        decref(second)
    else:
        _set_field(pair, 0, first)
        _set_field(pair, 1, second)
    return pair


@compiled
def can_leave_to_python(exception: int) -> bool:
    """Clears an error that Python will meet again and explain. One like Ctrl-C stays set."""
    if pending_error() != 0 and error_matches(exception) & 1 == 0:
        return False
    clear_error()
    return True


@compiled
def release(value: int) -> None:
    """`decref`, without a call for 0."""
    if value != 0:
        decref(value)


@compiled
def ndim_of(array: int) -> int:
    return load_int32(array + _NDIM * WORD)


@compiled
def shape_of(array: int) -> int:
    return load(array, _DIMENSIONS)


@compiled
def strides_of(array: int) -> int:
    return load(array, _STRIDES)


@compiled
def dtype_of(array: int) -> int:
    return load(array, _DTYPE)


@compiled
def are_equal(first: int, second: int) -> bool:
    # The result is a C int.
    return first == second or _compare(first, second, _EQUAL) & 3 == 1


@compiled
def is_only_padded(records: int) -> bool:
    """Whether the gaps between their fields hold nothing, as they may in a view of some fields."""
    owner = owner_of(records)
    # A slice has its owner's very dtype, and such a view always a new one.
    return owner != 0 and dtype_of(owner) == dtype_of(records)


@compiled
def get_by_number(table: int, key: int) -> int:
    """A borrowed reference to what a dict has for `key`, or 0."""
    number = from_integer(key)
    found = get(table, number) if number != 0 else 0
    decref(number)
    return found


@compiled
def viewed(host: Host, adapters: int, value: int) -> int:
    """A new reference to None or to a NumPy array of `value`. 0 may come with an error."""
    if value == host.none or type_of(value) == host.ndarray:
        return give(value)
    adapter = get(adapters, type_of(value))
    return call_with(field(adapter, VIEW), value) if adapter != 0 else 0
