"""A PyTorch tensor as a NumPy array, through DLPack's table of C functions."""

from ..records import WORD
from ..tensors import (
    DTYPES,
    FALLBACK,
    GRAD_FN,
    IS_NEG,
    LEVEL,
    MOST_TENSOR_AXES,
    READER,
    STORAGE_OFFSET,
    TANGENTS,
    TensorReader,
)
from .language import address_of, compiled, entry, external, view_as
from .machine import load, load_int32, store
from .objects import attribute, call_pointer, field, get, get_by_number, new_from_descr, vectorcall
from .python_api import clear_error, data_of, decref, give, to_integer, type_of

_CPU = 1
_as_reader = view_as(TensorReader)
_call_method = external("PyObject_VectorcallMethod", 4)


@compiled
def _is(result: int, expected: int) -> bool:
    """Takes over `result`."""
    decref(result)
    return result == expected


@compiled
def _view(self: int, reader: TensorReader, arguments: int) -> int:
    tensor = load(arguments, 0)
    if type_of(tensor) != reader.tensor and type_of(tensor) != reader.parameter:
        return 0
    if not reader.is_flat:
        level = get(field(self, TANGENTS), field(self, LEVEL))
        if level == 0 or to_integer(level) >= 0:
            return 0
        if not _is(attribute(tensor, field(self, GRAD_FN)), reader.none):
            return 0
    if not _is(_call_method(field(self, IS_NEG), arguments, 1, 0), reader.false):
        return 0
    offset = _call_method(field(self, STORAGE_OFFSET), arguments, 1, 0)
    skipped = to_integer(offset) if offset else -1
    decref(offset)
    # From here on the GIL is held, so that no other thread uses `reader`.
    if skipped < 0 or call_pointer(reader.describe, tensor, address_of(reader)) & 1:
        return 0
    kind, ndim = reader.ndim_and_dtype >> 32, load_int32(address_of(reader) + 2 * WORD)
    dtype, itemsize = get_by_number(field(self, DTYPES), kind), (kind >> 8 & 0xFF) // 8
    data = reader.data + reader.byte_offset
    # In a storage that has been freed, the address is just the offset.
    if dtype == 0 or reader.device & 0xFFFFFFFF != _CPU or data <= skipped * itemsize:
        return 0
    if ndim > MOST_TENSOR_AXES:
        return 0
    length = 1
    for later in range(ndim):
        axis = ndim - 1 - later
        step, extent = load(reader.strides, axis), load(reader.shape, axis)
        if extent > 1 and (step != length if reader.is_flat else step == 0):
            return 0
        store(reader.steps, axis, step * itemsize)
        length *= extent
    shape, steps = reader.shape, reader.steps
    if reader.is_flat:
        store(steps, 0, length)
        ndim, shape, steps = 1, steps, 0
    array = new_from_descr(reader.new_array, reader.ndarray, give(dtype), ndim, shape, steps, data)
    if array != 0:
        call_pointer(reader.set_base, array, give(tensor))
    return array


@entry
def view_tensor(self: int, arguments: int, count: int) -> int:
    """(tensor) -> an array over its memory. Any but an ordinary tensor goes to the fallback."""
    array = _view(self, _as_reader(data_of(field(self, READER))), arguments)
    if array != 0:
        return array
    clear_error()
    return vectorcall(field(self, FALLBACK), arguments, count, 0)
