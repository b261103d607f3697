"""What the engine's source calls when it is interpreted. Compiled code has its own of each."""

import ctypes
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .transfers import MISFIT, SEND, Box, Handle, Peer, Slots, Transfer

ISEND, ISSEND, IRECV = range(3)

load: Callable[[Slots, int], Any] = operator.getitem
store: Callable[[Slots, int, Any], None] = operator.setitem
copy = ctypes.memmove
_word_at = ctypes.c_int64.from_address


class Surroundings(NamedTuple):
    """An interpreted box's `context`."""

    family: Any
    address_of: Callable[[int], tuple[int, int, int]]
    """A rank's number in MPI, and its tags for envelopes and payloads."""
    empty: Callable[[int, int], np.ndarray]
    """(layout, nbytes) -> the memory for a message."""


def as_transfer(handle: Handle) -> Transfer:
    return handle


def as_peer(handle: Handle) -> Peer:
    return handle


def handle_of(record: Transfer | Peer) -> Handle:
    return record


def peer_of(box: Box, rank: int) -> Handle:
    return box.peers[rank]


def read_word(address: int, index: int) -> int:
    return _word_at(address + 8 * index).value


def write_word(address: int, index: int, value: int) -> None:
    _word_at(address + 8 * index).value = value


def new_transfer(box: Box) -> Handle:
    """A new reference, or 0 for lack of memory."""
    return Transfer()


def retain(reference: Any) -> Any:
    return reference


def release(reference: Any) -> None:
    """Give up a reference. Here Python counts them."""


def allocate(box: Box, transfer: Transfer) -> bool:
    """Give `transfer` the `data` and `address` that its layout and size call for."""
    try:
        transfer.data = box.context.empty(transfer.layout, transfer.nbytes)
    except MemoryError:
        return False
    transfer.address = transfer.data.ctypes.data
    return True


def let_go(box: Box, transfer: Transfer) -> None:
    """Drop the engine's hold on a call that has ended, and list its owner if it is watched."""
    if transfer.owner is not None and (transfer.watched or transfer.stage == MISFIT):
        box.ended.append(transfer.owner)
    transfer.owner = None
    if transfer.kind == SEND:
        transfer.data = None


def collect(found: Any, transfer: Transfer) -> None:
    found.append(transfer)


def connect(box: Box, peer: Peer) -> None:
    peer.mpi_rank, peer.envelope_tag, peer.payload_tag = box.context.address_of(peer.rank)


def mpi_start(box: Box, transfer: Transfer, how: int, nbytes: int, rank: int, tag: int) -> None:
    """Begin a request for `nbytes` at the transfer's offset."""
    MPI, mpi = box.context.family.MPI, box.context.family.mpi
    memory = MPI.buffer.fromaddress(transfer.address + transfer.offset, nbytes)
    begin = mpi.Irecv if how == IRECV else mpi.Isend if how == ISEND else mpi.Issend
    transfer.request = _attempt(box, begin, memory, rank, tag)


def mpi_test(box: Box, transfer: Transfer) -> bool:
    """Whether the transfer's request has completed, after which it has none."""
    if transfer.request == 0 or not _attempt(box, transfer.request.Test):
        return False
    transfer.request = 0
    return True


def mpi_listen(box: Box, listener: Transfer) -> None:
    """Begin to receive an envelope, if one has come."""
    MPI, mpi = box.context.family.MPI, box.context.family.mpi
    if message := _attempt(box, mpi.Improbe, MPI.ANY_SOURCE, box.envelope_tag):
        listener.request = _attempt(box, message.Irecv, listener.data)


def mpi_has_envelope(box: Box) -> bool:
    family = box.context.family
    return bool(_attempt(box, family.mpi.Iprobe, family.MPI.ANY_SOURCE, box.envelope_tag))


def _attempt(box: Box, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return 0 if box.is_shut or box.error else function(*arguments)
    except box.context.family.MPI.Exception as error:
        box.error = error.Get_error_code()
        return 0


# Only compiled code has pipes, and unpacks.


def unpack(transfer: Transfer) -> None:
    """Copy `data` to `out` without releasing the GIL, and drop it."""


def new_sender(box: Box) -> int:
    """A rank that has begun to use its pipe to this one, or -1."""
    return -1


def pipe_header(box: Box, peer: Peer) -> int:
    """The address of the tag, layout and size of the peer's next message, or 0."""
    return 0


def pump(box: Box, peer: Peer, outgoing: Handle, incoming: Handle) -> None:
    """Move as much of both transfers as the pipes allow."""
