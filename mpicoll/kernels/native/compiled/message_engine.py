"""The message engine of `transport`, compiled: its source with native primitives under it."""

import ctypes
import inspect
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from ....transport import delivery, layouts, matching, mpi_link
from ....transport.layouts import FIRST_CODE, FORM, OFFER, PICKLE
from ....transport.primitives import IRECV, ISEND
from ....transport.transfers import MISFIT, SEND, Box, Peer, Transfer
from ..mail_records import MessageKit, NativeBox, NativePeer, NativeTransfer
from ..records import WORD
from .doorbell import restore_thread, save_thread
from .language import address_of, compiled, entry, external, view_as
from .machine import call_mpi, copy, load, load_int32, store
from .objects import field, new_from_descr, release
from .pipes import as_peer, as_transfer, new_sender, open_pipes, pipe_header, pump
from .python_api import as_host, clear_error, data_of, decref, give, type_of
from .strides import fill

_NATIVE = {Box: NativeBox, Peer: NativePeer, Transfer: NativeTransfer, Any: int}
_PEER_BYTES = ctypes.sizeof(NativePeer)
_REQUEST_AT = NativeTransfer.request.offset
_FLAG_AT = NativeBox.flag.offset  # type: ignore[attr-defined]
_MESSAGE_AT = NativeBox.message.offset  # type: ignore[attr-defined]

as_kit = view_as(MessageKit)
allocate_object = external("PyType_GenericAlloc", 2)
bytes_start = external("PyBytes_AsString", 1)
new_bytes = external("PyBytes_FromStringAndSize", 2)
_append = external("PyList_Append", 2)
_free = external("PyObject_Free", 1)

_known: dict[str, Any] = {"load": load, "store": store}


def _compile(module: ModuleType) -> SimpleNamespace:
    """Compile each of the module's functions, with what is known so far in place of its imports."""
    names = vars(module) | _known
    for name, source in vars(module).items():
        if inspect.isfunction(source) and source.__module__ == module.__name__:
            function = FunctionType(source.__code__, names, name)
            hints = inspect.get_annotations(source)
            function.__annotations__ = {key: _NATIVE.get(h, h) for key, h in hints.items()}
            names[name] = _known[name] = compiled(function)
    return SimpleNamespace(**names)


_layouts = _compile(layouts)
pack_layout, code_of = _layouts.pack_layout, _layouts.code_of
_axes_of, _axis_length = _layouts.axes_of, _layouts.axis_length


@compiled
def peer_of(box: NativeBox, rank: int) -> int:
    return box.peers + rank * _PEER_BYTES


@compiled
def new_transfer(box: NativeBox) -> int:
    handle = allocate_object(as_kit(box.kit).transfer_type, 0)
    if handle == 0:
        clear_error()
    return handle


@entry
def drop_transfer(self: int, arguments: int, count: int) -> int:
    """The type's `tp_dealloc`, which is given only `self`."""
    transfer, kind = as_transfer(self), type_of(self)
    release(transfer.data)
    release(transfer.out)
    release(transfer.result)
    release(transfer.wrap)
    release(transfer.owner)
    release(transfer.sibling)
    _free(self)
    decref(kind)
    return 0


@compiled
def _new_array(kit: MessageKit, layout: int, nbytes: int) -> int:
    code = code_of(layout)
    elements, axes = nbytes // load(kit.itemsizes, code), _axes_of(layout)
    if code < FIRST_CODE:
        layout, axes = 0, 1
    for axis in range(axes):
        store(kit.shape, axis, _axis_length(layout, elements, axis))
    dtype = give(field(kit.dtypes, code))
    return new_from_descr(kit.new_array, kit.ndarray, dtype, axes, kit.shape, 0, 0)


@compiled
def allocate(box: NativeBox, transfer: NativeTransfer) -> bool:
    is_bytes = transfer.layout == PICKLE or transfer.layout & FORM == OFFER
    if is_bytes:
        transfer.data = new_bytes(0, transfer.nbytes)
    else:
        transfer.data = _new_array(as_kit(box.kit), transfer.layout, transfer.nbytes)
    if transfer.data == 0:
        clear_error()
        return False
    transfer.address = bytes_start(transfer.data) if is_bytes else data_of(transfer.data)
    return True


@compiled
def unpack(transfer: NativeTransfer) -> None:
    data, transfer.data = transfer.data, 0
    fill(transfer.out, transfer.unpacks, data_of(data), transfer.nbytes)
    decref(data)


@compiled
def _add(found: int, item: int) -> None:
    if _append(found, item) & 1:
        clear_error()


@compiled
def let_go(box: NativeBox, transfer: NativeTransfer) -> None:
    owner, sent = transfer.owner, 0
    if owner != 0 and (transfer.watched or transfer.stage == MISFIT):
        _add(box.ended, owner)
    transfer.owner = 0
    if transfer.kind == SEND:
        sent, transfer.data = transfer.data, 0
    release(sent)
    release(owner)
    decref(address_of(transfer))


@compiled
def collect(found: int, transfer: NativeTransfer) -> None:
    _add(found, address_of(transfer))


@compiled
def connect(box: NativeBox, peer: NativePeer) -> None:
    local = load(box.local_ranks, peer.rank)
    if local >= 0:
        peer.pipes = open_pipes(box, local)
    else:
        address = box.mpi_addresses + 3 * WORD * peer.rank
        peer.mpi_rank = load(address, 0)
        peer.envelope_tag, peer.payload_tag = load(address, 1), load(address, 2)


@compiled
def _mpi(
    box: NativeBox, function: int, w1: int, w2: int, w3: int, w4: int, w5: int, w6: int, w7: int
) -> int:
    """MPI may wait for a lock whose holder is calling back into Python, so this frees the GIL."""
    host = as_host(box.host)
    box.in_mpi = 1
    host.users += 1
    thread = save_thread()
    error = call_mpi(function, w1, w2, w3, w4, w5, w6, w7)
    restore_thread(thread)
    host.users -= 1
    box.in_mpi = 0
    return error or box.error


@compiled
def mpi_start(
    box: NativeBox, transfer: NativeTransfer, how: int, nbytes: int, rank: int, tag: int
) -> None:
    if box.error == 0:
        function = box.irecv if how == IRECV else box.isend if how == ISEND else box.issend
        start, request = transfer.address + transfer.offset, address_of(transfer) + _REQUEST_AT
        box.error = _mpi(
            box, function, start, nbytes, box.mpi_byte, rank, tag, box.communicator, request
        )


@compiled
def mpi_test(box: NativeBox, transfer: NativeTransfer) -> bool:
    if transfer.request == 0 or box.error != 0:
        return False
    request, flag = address_of(transfer) + _REQUEST_AT, address_of(box) + _FLAG_AT
    box.error = _mpi(box, box.test, request, flag, box.status, 0, 0, 0, 0)
    if box.error != 0 or load_int32(flag) == 0:
        return False
    transfer.request = 0
    return True


@compiled
def mpi_listen(box: NativeBox, listener: NativeTransfer) -> None:
    flag, message = address_of(box) + _FLAG_AT, address_of(box) + _MESSAGE_AT
    source, tag = box.any_source, box.envelope_tag
    box.error = _mpi(box, box.improbe, source, tag, box.communicator, flag, message, box.status, 0)
    if box.error == 0 and load_int32(flag) != 0:
        start, request = listener.address, address_of(listener) + _REQUEST_AT
        box.error = _mpi(
            box, box.imrecv, start, listener.nbytes, box.mpi_byte, message, request, 0, 0
        )


_known |= {"as_transfer": as_transfer, "as_peer": as_peer, "handle_of": address_of, "copy": copy}
_known |= {"read_word": load, "write_word": store, "retain": give, "release": decref}
_known |= {"new_sender": new_sender, "pipe_header": pipe_header, "pump": pump}
for _each in (peer_of, new_transfer, allocate, unpack, let_go, collect, connect):
    _known[_each.__name__] = _each
_known |= {"mpi_start": mpi_start, "mpi_test": mpi_test, "mpi_listen": mpi_listen}
_compile(matching)
_compile(mpi_link)
engine = _compile(delivery)
