"""Python objects and NumPy's array struct, seen from compiled code that holds the GIL."""

from ..records import WORD, Host
from .language import compiled, external, view_as
from .machine import load, load_int32

_BODY = object.__basicsize__
_TYPE = _BODY // WORD - 1
_DATA, _NDIM, _DIMENSIONS, _STRIDES, _BASE, _DTYPE, _FLAGS = range(_TYPE + 1, _TYPE + 8)
_CONTIGUOUS, _FORTRAN, _OWNS_DATA, _WRITEABLE = 0x1, 0x2, 0x4, 0x400

incref = external("Py_IncRef", 1)
decref = external("Py_DecRef", 1)
call = external("PyObject_CallNoArgs", 1)
call_with = external("PyObject_CallOneArg", 2)
clear_error = external("PyErr_Clear", 0)
from_integer = external("PyLong_FromLongLong", 1)
to_integer = external("PyLong_AsLongLong", 1)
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
def length_of(array: int) -> int:
    return load(load(array, _DIMENSIONS), 0)


@compiled
def is_contiguous(array: int) -> bool:
    return load_int32(array + _FLAGS * WORD) & _CONTIGUOUS != 0


@compiled
def is_dense(array: int) -> bool:
    """Whether it is contiguous in C's order or in Fortran's."""
    return load_int32(array + _FLAGS * WORD) & (_CONTIGUOUS | _FORTRAN) != 0


@compiled
def is_fortran(array: int) -> bool:
    return is_dense(array) and not is_contiguous(array)


@compiled
def is_writeable(array: int) -> bool:
    return load_int32(array + _FLAGS * WORD) & _WRITEABLE != 0


@compiled
def owner_of(array: int) -> int:
    """The array of the same type that has allocated its memory, or 0."""
    base = load(array, _BASE)
    owner = base if base != 0 and type_of(base) == type_of(array) else array
    return owner if load_int32(owner + _FLAGS * WORD) & _OWNS_DATA else 0


@compiled
def can_take_result(array: int) -> bool:
    return is_contiguous(array) and is_writeable(array)
