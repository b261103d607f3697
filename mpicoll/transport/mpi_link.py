"""Messages over MPI. Part of the engine, see `transfers`.

An envelope holds the sender, tag, layout and size, and the payload too if that is small. A payload
that would fit a pipe on one host is copied, so that here too its send ends without the receiver.
A larger one goes from the sender's array in chunks. MPI goes on reading the array of a send that
was given up, which its owner may then change, so an empty last chunk vouches for the others.
"""

from .layouts import PICKLE
from .primitives import (
    IRECV,
    ISEND,
    ISSEND,
    allocate,
    as_transfer,
    copy,
    handle_of,
    mpi_listen,
    mpi_start,
    mpi_test,
    new_transfer,
    release,
    write_word,
)
from .transfers import NO_MEMORY, Box, Handle, Peer, Transfer

ENVELOPE_BYTES = 32
INLINE_BYTES = 8000
"""With its envelope, this is below what the usual networks send without a handshake."""
CHUNK_BYTES = 16 << 20
PARCEL_BYTES = 512 << 10


def _new_parcel(box: Box, nbytes: int) -> Handle:
    handle = new_transfer(box)
    if handle != 0:
        parcel = as_transfer(handle)
        parcel.layout, parcel.nbytes = PICKLE, nbytes
        if allocate(box, parcel):
            return handle
        release(handle)
    box.error = NO_MEMORY
    return 0


def _launch(box: Box, peer: Peer, parcel: Transfer, tag: int) -> None:
    mpi_start(box, parcel, ISEND, parcel.nbytes, peer.mpi_rank, tag)
    if mpi_test(box, parcel):
        release(handle_of(parcel))
        return
    if peer.first_parcel == 0:
        peer.first_parcel = handle_of(parcel)
    else:
        as_transfer(peer.last_parcel).later = handle_of(parcel)
    peer.last_parcel = handle_of(parcel)
    peer.parcel_bytes += parcel.nbytes
    box.parcels += 1


def _launch_payload(box: Box, peer: Peer, address: int, nbytes: int) -> None:
    handle = _new_parcel(box, nbytes)
    if handle != 0:
        copy(as_transfer(handle).address, address, nbytes)
        _launch(box, peer, as_transfer(handle), peer.payload_tag)


def reap_parcels(box: Box, peer: Peer) -> None:
    while peer.first_parcel != 0 and mpi_test(box, as_transfer(peer.first_parcel)):
        parcel = as_transfer(peer.first_parcel)
        peer.first_parcel = parcel.later
        if parcel.later == 0:
            peer.last_parcel = 0
        peer.parcel_bytes -= parcel.nbytes
        peer.pushes += 1
        box.parcels -= 1
        release(handle_of(parcel))


def _announce(box: Box, peer: Peer, send: Transfer) -> None:
    inline = send.nbytes if send.nbytes <= box.inline_bytes else 0
    handle = _new_parcel(box, ENVELOPE_BYTES + inline)
    if handle == 0:
        return
    envelope = as_transfer(handle).address
    write_word(envelope, 0, box.rank)
    write_word(envelope, 1, send.tag)
    write_word(envelope, 2, send.layout)
    write_word(envelope, 3, send.nbytes)
    copy(envelope + ENVELOPE_BYTES, send.address, inline)
    _launch(box, peer, as_transfer(handle), peer.envelope_tag)
    if inline < send.nbytes <= box.parcel_limit:
        _launch_payload(box, peer, send.address, send.nbytes)
    peer.sent += 1
    send.started = 1
    send.finished = send.nbytes <= box.parcel_limit and box.error == 0


def _next_chunk(box: Box, transfer: Transfer) -> int:
    if transfer.nbytes <= box.parcel_limit:
        return transfer.nbytes
    return min(transfer.nbytes - transfer.offset, box.chunk_bytes)


def mpi_push(box: Box, peer: Peer, send: Transfer) -> None:
    """Move as much of the peer's oldest send as MPI takes."""
    if not send.started:
        if peer.parcel_bytes > 2 * box.parcel_limit:
            return
        _announce(box, peer, send)
        peer.pushes += 1
    while not (send.finished or box.is_shut) and box.error == 0:
        nbytes = _next_chunk(box, send)
        if nbytes == 0:
            _launch_payload(box, peer, send.address, 0)
            send.finished = box.error == 0
            return
        if send.request == 0:
            # Synchronous, so that no chunk is ever left inside MPI with no receive for it.
            mpi_start(box, send, ISSEND, nbytes, peer.mpi_rank, peer.payload_tag)
        if not mpi_test(box, send):
            return
        send.offset += nbytes
        peer.pushes += 1


def mpi_pull(box: Box, peer: Peer, transfer: Transfer) -> None:
    """Take in as much of the peer's oldest payload as has come."""
    while not transfer.finished:
        nbytes = _next_chunk(box, transfer)
        if transfer.request == 0:
            mpi_start(box, transfer, IRECV, nbytes, peer.mpi_rank, box.payload_tag)
        if not mpi_test(box, transfer):
            return
        transfer.offset += nbytes
        transfer.finished = nbytes == 0 or transfer.nbytes <= box.parcel_limit


def next_envelope(box: Box) -> int:
    """The address of an envelope that has come, valid until the next call, or 0."""
    if box.listener == 0:
        box.listener = _new_parcel(box, ENVELOPE_BYTES + box.inline_bytes)
        if box.listener == 0:
            return 0
    listener = as_transfer(box.listener)
    if listener.request == 0:
        # By a matched probe. A receive that stayed posted would slow MPI's matching by a step for
        # each ring, and in MPICH 5.0 one from any source can miss the end of an early message.
        mpi_listen(box, listener)
    return listener.address if mpi_test(box, listener) else 0
