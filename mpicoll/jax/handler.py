"""The function that XLA calls for a collective, written to its C interface for custom calls.

Numba compiles it, so installing needs no compiler. It hands the buffers' addresses to Python: JAX's
own callbacks make new array objects each time, which costs several times a small collective.
Offsets are in words, and follow xla/ffi/api/c_api.h, whose layout XLA keeps stable.
"""

import ctypes
from typing import Any

from numba import cfunc, types
from numba.extending import intrinsic

_API_MAJOR, _API_MINOR = 0, 3
_EXTENSION, _API, _ARGUMENTS, _RESULTS, _ATTRIBUTES = 1, 2, 5, 10, 15  # In a call frame.
_COUNT, _ITEMS, _ATTRIBUTE_ITEMS = 2, 4, 5  # In each of its three lists.
_EXTENSION_TYPE, _METADATA, _VERSION = 1, 3, 3
_ASKS_FOR_METADATA = 1
_DATA, _SCALAR_VALUE = 3, 1
_CREATE_ERROR, _ABORTED = 6, 10
_WORD = 8


def _python(name: str, arguments: int, result: Any = types.intp) -> Any:
    """A function of Python's stable ABI, with addresses as integers."""
    return types.ExternalFunction(name, result(*[types.intp] * arguments))


_thread_state = _python("PyGILState_GetThisThreadState", 0)
_take_gil = _python("PyGILState_Ensure", 0, types.intc)
_give_gil = types.ExternalFunction("PyGILState_Release", types.void(types.intc))
_detach_thread = _python("PyEval_SaveThread", 0)
_new_bytes = _python("PyBytes_FromStringAndSize", 2)
_bytes_of = _python("PyBytes_AsString", 1)
_new_int, _value_of = _python("PyLong_FromSsize_t", 1), _python("PyLong_AsSsize_t", 1)
_new_tuple, _item = _python("PyTuple_New", 1), _python("PyTuple_GetItem", 2)
_set_item = _python("PyTuple_SetItem", 3, types.intc)
_call, _call_with = _python("PyObject_CallNoArgs", 1), _python("PyObject_CallOneArg", 2)
_release = _python("Py_DecRef", 1, types.void)
_fetch_error = _python("PyErr_Fetch", 3, types.void)
_normalize_error = _python("PyErr_NormalizeException", 3, types.void)


@intrinsic
def _words(context: Any, address: Any) -> Any:
    pointer = types.CPointer(types.intp)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(types.intp), generate


@cfunc(types.intp(types.intp))
def handler(address: int) -> int:
    """The call's one attribute is the address of a pair `(prepare, report)`.

    `prepare(addresses)` gives the function to run, from the packed addresses of the arguments and
    results. If either raises, `report((api, error))` gives the XLA error to return.
    """
    frame = _words(address)
    if frame[_EXTENSION]:
        extension = _words(frame[_EXTENSION])
        if extension[_EXTENSION_TYPE] & 0xFFFFFFFF == _ASKS_FOR_METADATA:
            _words(extension[_METADATA])[_VERSION] = _API_MAJOR | _API_MINOR << 32
            return 0
    pair = _words(_words(_words(frame[_ATTRIBUTES + _ATTRIBUTE_ITEMS])[0])[_SCALAR_VALUE])[0]
    if not _thread_state():  # Kept for the life of XLA's thread, as making one is slow.
        _take_gil()
        _detach_thread()
    gil = _take_gil()
    count = frame[_ARGUMENTS + _COUNT] - 1  # The last of each is the token that orders calls.
    key = _new_bytes(0, 2 * count * _WORD)
    addresses = _words(_bytes_of(key))
    for i in range(count):
        addresses[i] = _words(_words(frame[_ARGUMENTS + _ITEMS])[i])[_DATA]
        addresses[count + i] = _words(_words(frame[_RESULTS + _ITEMS])[i])[_DATA]
    run = _call_with(_item(pair, 0), key)
    result = _call(run) if run else 0
    error = 0
    while not result:  # A signal may raise in `report` too.
        scratch = _new_bytes(0, 3 * _WORD)
        at = _bytes_of(scratch)
        _fetch_error(at, at + _WORD, at + 2 * _WORD)
        _normalize_error(at, at + _WORD, at + 2 * _WORD)
        told = _new_tuple(2)
        _set_item(told, 0, _new_int(frame[_API]))
        _set_item(told, 1, _words(at)[1])
        result = _call_with(_item(pair, 1), told)
        error = _value_of(result) if result else 0
        for reference in (_words(at)[0], _words(at)[2], told, scratch):
            _release(reference)
    for reference in (result, run, key):
        _release(reference)
    _give_gil(gil)
    return error


class _ErrorArguments(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_size_t),
        ("extension", ctypes.c_void_p),
        ("message", ctypes.c_char_p),
        ("code", ctypes.c_int),
    )


def report(told: tuple[int, BaseException]) -> int:
    """The address of a new XLA error, which JAX raises as a JaxRuntimeError."""
    api, error = told
    text = "\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
    message = text.encode(errors="replace")
    arguments = _ErrorArguments(ctypes.sizeof(_ErrorArguments), None, message, _ABORTED)
    address = ctypes.c_size_t.from_address(api + _CREATE_ERROR * _WORD).value
    create = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(address)
    return int(create(ctypes.byref(arguments)))
