"""Reading the arguments of a compiled message call into transfers."""

from ....transport.layouts import FIRST_CODE, FORTRAN, PICKLE
from ....transport.transfers import (
    ANY,
    SEND,
)
from ..mail_records import MessageKit, NativeBox
from . import objects
from .language import compiled, external
from .machine import load
from .message_engine import (
    as_kit,
    bytes_start,
    code_of,
    new_transfer,
    pack_layout,
)
from .objects import (
    can_leave_to_python,
    dtype_of,
    field,
    get,
    get_by_number,
    is_only_padded,
    ndim_of,
    shape_of,
)
from .pipes import as_transfer
from .python_api import (
    call_with,
    clear_error,
    data_of,
    decref,
    give,
    is_contiguous,
    is_fortran,
    is_writeable,
    to_integer,
    type_of,
)
from .strides import overlap

X, DEST, SOURCE, TAG, OUT, LIKE, ASYNC = range(7)
NO_PEER, UNFIT = -1, -2
_LEAST_FORTRAN_BYTES = 64 << 10
"""Transposing less takes no longer than Python's turn would, should the other end differ."""

_bytes_length = external("PyBytes_Size", 1)


@compiled
def read_integer(value: int) -> int:
    """An integer of any type that is ANY or not negative, or else UNFIT."""
    number = to_integer(value)
    if number == -1:
        clear_error()
    return number if number >= 0 or number == ANY else UNFIT


@compiled
def read_rank(box: NativeBox, value: int) -> int:
    if value == as_kit(box.kit).none:
        return NO_PEER
    rank = read_integer(value)
    return rank if rank < box.size else UNFIT


@compiled
def _recall(kit: MessageKit, handle: int, array: int) -> bool:
    """`_describe` for a vector of another dtype, which Python has described before."""
    found = get(kit.described, dtype_of(array)) if ndim_of(array) == 1 else 0
    if found == 0:
        return False
    transfer = as_transfer(handle)
    transfer.layout = to_integer(field(found, 0))
    transfer.nbytes = to_integer(field(found, 1)) * load(shape_of(array), 0)
    if transfer.kind == SEND:
        return get_by_number(field(found, 2), transfer.peer) != 0
    return to_integer(field(found, 3)) == 0 or is_only_padded(array)


@compiled
def _describe(kit: MessageKit, handle: int, array: int) -> bool:
    """Fill in the layout and size, if `array` is an ndarray whose layout fits the word."""
    if array == 0 or type_of(array) != kit.ndarray:
        return False
    if dtype_of(array) != field(kit.dtypes, kit.last_code):
        found = get(kit.codes, dtype_of(array))
        if found == 0:
            return _recall(kit, handle, array)
        kit.last_code = to_integer(found)
    transfer, code, axes = as_transfer(handle), kit.last_code, ndim_of(array)
    transfer.layout = pack_layout(code, axes, shape_of(array))
    transfer.nbytes = load(kit.itemsizes, code)
    for axis in range(axes):
        transfer.nbytes *= load(shape_of(array), axis)
    if transfer.layout != 0 and transfer.nbytes >= _LEAST_FORTRAN_BYTES and is_fortran(array):
        transfer.layout |= FORTRAN
    return transfer.layout != 0


@compiled
def _lies_as_described(handle: int, array: int) -> bool:
    return is_contiguous(array) or as_transfer(handle).layout & FORTRAN != 0


@compiled
def new_call(box: NativeBox, kind: int, peer: int, tag: int, layout: int) -> int:
    handle = new_transfer(box)
    if handle != 0:
        transfer = as_transfer(handle)
        transfer.kind, transfer.peer, transfer.tag, transfer.layout = kind, peer, tag, layout
    return handle


@compiled
def missed(kit: MessageKit) -> int:
    return give(kit.miss) if can_leave_to_python(kit.exception) else 0


@compiled
def _adapter(kit: MessageKit, value: int) -> int:
    """The `arrays.Adapter` for anything but an ndarray, or 0."""
    return 0 if type_of(value) == kit.ndarray else get(kit.adapters, type_of(value))


@compiled
def _viewed(adapter: int, value: int) -> int:
    return give(value) if adapter == 0 else call_with(field(adapter, objects.VIEW), value)


@compiled
def prepare_send(kit: MessageKit, handle: int, x: int) -> bool:
    send = as_transfer(handle)
    if send.layout == PICKLE:
        send.data, send.nbytes, send.address = give(x), _bytes_length(x), bytes_start(x)
        return True
    adapter = _adapter(kit, x)
    send.data = array = _viewed(adapter, x)
    if not _describe(kit, handle, array):
        return False
    if adapter != 0:
        send.layout |= to_integer(field(adapter, objects.FORM))
    if not _lies_as_described(handle, array):
        send.data = call_with(kit.copy, array)
        decref(array)
        if send.data == 0:
            return False
    send.address = data_of(send.data)
    return True


@compiled
def _prepare_new(kit: MessageKit, handle: int, model: int) -> bool:
    """Have a new result made like `model`."""
    adapter = _adapter(kit, model)
    if adapter == 0:
        return model == kit.none or type_of(model) == kit.ndarray
    if field(adapter, objects.WRAP) == kit.none:
        return True
    as_transfer(handle).wrap = give(field(adapter, objects.WRAP))
    on_host = _viewed(adapter, model)
    decref(on_host)
    return on_host != 0


@compiled
def _prepare_out(kit: MessageKit, handle: int, out: int, sent: int) -> bool:
    receive, adapter = as_transfer(handle), _adapter(kit, out)
    receive.result = give(out)
    receive.out = array = _viewed(adapter, out)
    if not (_describe(kit, handle, array) and is_writeable(array)):
        return False
    if adapter != 0:
        will_write = field(adapter, objects.WILL_WRITE)
        noted = 0 if will_write == kit.none else call_with(will_write, out)
        decref(noted)
        if noted == 0:
            return False
    receive.address, receive.placed = data_of(array), _lies_as_described(handle, array)
    if sent != 0:
        send = as_transfer(sent)
        if overlap(send.address, send.nbytes, receive.address, receive.nbytes):
            receive.placed = 0
    # What has been described comes as bytes, which only Python can copy to `out`.
    return receive.placed != 0 or code_of(receive.layout) >= FIRST_CODE


@compiled
def prepare_receive(kit: MessageKit, handle: int, arguments: int, sent: int) -> bool:
    out, like = load(arguments, OUT), load(arguments, LIKE)
    if out != kit.none:
        return like == kit.none and _prepare_out(kit, handle, out, sent)
    return _prepare_new(kit, handle, load(arguments, X) if sent and like == kit.none else like)
