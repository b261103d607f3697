"""Posting transfers and moving them. Part of the engine, see `transfers`. Nothing here blocks."""

from .matching import admit, admit_whole, ask, complete, finish, forget, place, unask
from .mpi_link import ENVELOPE_BYTES, mpi_pull, mpi_push, next_envelope, reap_parcels
from .primitives import (
    as_peer,
    as_transfer,
    collect,
    connect,
    handle_of,
    let_go,
    load,
    new_sender,
    peer_of,
    pipe_header,
    pump,
    read_word,
    release,
    retain,
    store,
)
from .state import MAIL
from .transfers import (
    ANY,
    ARRIVAL,
    BUCKETS,
    DONE,
    PROBE,
    PUSHED_AT_ONCE,
    RECEIVE,
    SEND,
    Box,
    Handle,
    Peer,
    Transfer,
)


def _activate(box: Box, rank: int) -> Handle:
    handle = peer_of(box, rank)
    peer = as_peer(handle)
    if not peer.is_active:
        peer.rank, peer.is_active = rank, 1
        connect(box, peer)
        store(box.active, box.active_count, handle)
        box.active_count += 1
    return handle


def _expect_payload(peer: Peer, handle: Handle) -> None:
    if peer.first_in == 0:
        peer.first_in = handle
    else:
        as_transfer(peer.last_in).later = handle
    peer.last_in = handle


def _take_incoming(peer: Peer) -> Handle:
    handle = peer.first_in
    peer.first_in = as_transfer(handle).later
    if peer.first_in == 0:
        peer.last_in = 0
    return handle


def _hear_envelope(box: Box) -> bool:
    envelope = next_envelope(box) if box.held <= box.limit else 0
    if envelope == 0:
        return False
    rank, tag = read_word(envelope, 0), read_word(envelope, 1)
    layout, nbytes = read_word(envelope, 2), read_word(envelope, 3)
    as_peer(peer_of(box, rank)).seen += 1
    if nbytes <= box.inline_bytes:
        admit_whole(box, rank, tag, layout, nbytes, envelope + ENVELOPE_BYTES, False)
    else:
        found = admit(box, rank, tag, layout, nbytes, False)
        if found != 0:
            _expect_payload(as_peer(_activate(box, rank)), found)
    return True


def _is_in_the_way(box: Box, peer: Peer, awaited: Handle, allowance: int) -> bool:
    """Whether a receive may be waiting for a message behind the peer's next."""
    if allowance > 0 and peer.receives + box.wildcards > 0:
        return True
    if awaited == 0:
        return False
    call = as_transfer(awaited)
    return call.kind != SEND and call.stage < DONE and (call.peer == ANY or call.peer == peer.rank)


def _next_payload(box: Box, peer: Peer, awaited: Handle, allowance: int) -> Handle:
    """What to take in from `peer`, or 0. A message that nobody has asked for may be held back."""
    peer.refused = 0
    if peer.first_in == 0:
        return 0
    transfer = as_transfer(peer.first_in)
    if transfer.kind == ARRIVAL and not transfer.placed and transfer.partner == 0:
        room = box.limit if _is_in_the_way(box, peer, awaited, allowance) else allowance
        if box.held + transfer.nbytes >= min(room, box.limit):
            peer.refused, box.refused = transfer.nbytes, 1
            return 0
    return peer.first_in if place(box, transfer) else 0


def _move(box: Box, peer: Peer, incoming: Handle) -> bool:
    """Move the oldest send to `peer` and `incoming`, and end them if that was all of them."""
    outgoing, pushes = peer.first_out, peer.pushes
    offset = 0 if incoming == 0 else as_transfer(incoming).offset
    if peer.pipes != 0:
        pump(box, peer, outgoing, incoming)
    else:
        reap_parcels(box, peer)
        if outgoing != 0:
            mpi_push(box, peer, as_transfer(outgoing))
        if incoming != 0:
            mpi_pull(box, peer, as_transfer(incoming))
    if outgoing != 0 and as_transfer(outgoing).finished:
        peer.first_out = as_transfer(outgoing).later
        if peer.first_out == 0:
            peer.last_out = 0
        finish(box, as_transfer(outgoing), DONE)
    if incoming == 0:
        return peer.pushes != pushes
    transfer = as_transfer(incoming)
    if transfer.finished:
        complete(box, as_transfer(_take_incoming(peer)))
        return True
    if transfer.offset != offset:
        peer.pulls += 1
        box.pulls += 1
    return peer.pushes != pushes or transfer.offset != offset


def _visit(box: Box, peer: Peer, awaited: Handle, allowance: int) -> bool:
    header = pipe_header(box, peer) if peer.pipes != 0 and peer.first_in == 0 else 0
    if header != 0:
        tag, layout, nbytes = read_word(header, 0), read_word(header, 1), read_word(header, 2)
        found = admit(box, peer.rank, tag, layout, nbytes, False)
        if found == 0:
            return False
        peer.seen += 1
        box.hauls += nbytes > PUSHED_AT_ONCE
        _expect_payload(peer, found)
    incoming = _next_payload(box, peer, awaited, allowance)
    if incoming == 0 and peer.first_out == 0 and peer.first_parcel == 0:
        return header != 0
    return _move(box, peer, incoming) or header != 0


def _tidy(box: Box) -> None:
    """The last step of each way in. Other calls may start from here, in finalizers."""
    store(box.state, MAIL, 1 if box.under_way + box.parcels + box.refused > 0 else 0)
    while box.spent != 0:
        transfer = as_transfer(box.spent)
        box.spent, transfer.later = transfer.later, 0
        let_go(box, transfer)


def advance(box: Box, awaited: Handle, allowance: int) -> bool:
    """Make one pass over the peers. Returns whether anything moved.

    Messages that no receive has asked for are taken in while they total under `allowance` bytes,
    and beyond that if they are in the way of the transfer `awaited`.
    """
    if box.is_shut or box.in_mpi or box.error != 0:
        return False
    box.passes += 1
    box.refused = 0
    moved = box.has_remote != 0 and _hear_envelope(box)
    rank = new_sender(box)
    while rank >= 0:
        _activate(box, rank)
        rank = new_sender(box)
    index = 0
    while index < box.active_count and not (box.is_shut or box.in_mpi):
        peer = as_peer(load(box.active, index))
        if not peer.is_copying and _visit(box, peer, awaited, allowance):
            moved = True
        if peer.pipes != 0 or peer.first_out != 0 or peer.first_in != 0 or peer.first_parcel != 0:
            index += 1
        else:
            peer.is_active = 0
            box.active_count -= 1
            store(box.active, index, load(box.active, box.active_count))
    _tidy(box)
    return moved


def post(box: Box, transfer: Transfer) -> None:
    """Begin a call. In a box that is shut it never ends, and whoever waits for it learns why."""
    if box.is_shut:
        return
    handle = retain(handle_of(transfer))
    box.under_way += 1
    if transfer.kind == RECEIVE or transfer.kind == PROBE:
        ask(box, transfer)
    elif transfer.kind == SEND and transfer.peer != box.rank:
        peer = as_peer(_activate(box, transfer.peer))
        if peer.first_out == 0:
            peer.first_out = handle
        else:
            as_transfer(peer.last_out).later = handle
        peer.last_out = handle
        is_free = not (peer.is_copying or box.in_mpi)
        if peer.first_out == handle and transfer.nbytes <= PUSHED_AT_ONCE and is_free:
            _move(box, peer, 0)
        box.hauls += peer.first_out != 0
    else:
        source, tag, layout, nbytes = transfer.peer, transfer.tag, transfer.layout, transfer.nbytes
        admit_whole(box, source, tag, layout, nbytes, transfer.address, transfer.kind != SEND)
        if box.error == 0:
            finish(box, transfer, DONE)
    _tidy(box)


def withdraw(box: Box, transfer: Transfer) -> bool:
    """Take back a receive or a probe. False if a message has matched it."""
    withdrawn = unask(box, transfer)
    _tidy(box)
    return withdrawn


def _collect_queue(found: Handle, first: Handle) -> None:
    while first != 0:
        transfer = as_transfer(first)
        collect(found, as_transfer(transfer.partner if transfer.partner != 0 else first))
        first = transfer.later


def survey(box: Box, found: Handle) -> None:
    """Add the transfers that the engine has not let go of to the list `found`."""
    for bucket in range(BUCKETS + 1):
        handle = load(box.posted, bucket)
        while handle != 0:
            collect(found, as_transfer(handle))
            handle = as_transfer(handle).next
            if handle == load(box.posted, bucket):
                break
    for index in range(box.active_count):
        _collect_queue(found, as_peer(load(box.active, index)).first_out)
        _collect_queue(found, as_peer(load(box.active, index)).first_in)
    _collect_queue(found, box.spent)


def clear(box: Box, parcels: Handle) -> bool:
    """In a box that is shut: drop the messages that nobody took, and list the `parcels`.

    Returns whether MPI may still touch the memory of other transfers.
    """
    if box.in_mpi:
        return True
    for bucket in range(BUCKETS if box.unclaimed_count > 0 else 0):
        while load(box.unclaimed, bucket) != 0:
            forget(box, as_transfer(load(box.unclaimed, bucket)))
    if box.listener != 0 and as_transfer(box.listener).request == 0:
        release(box.listener)
        box.listener = 0
    is_in_use = box.listener != 0
    for index in range(box.active_count):
        peer = as_peer(load(box.active, index))
        while peer.first_in != 0 and not peer.is_copying:
            transfer = as_transfer(peer.first_in)
            if transfer.kind != ARRIVAL or transfer.partner != 0 or transfer.request != 0:
                break
            release(_take_incoming(peer))
        if peer.pipes == 0 and (peer.first_in != 0 or peer.first_out != 0):
            is_in_use = True
        _collect_queue(parcels, peer.first_parcel)
        while peer.first_parcel != 0:
            handle = peer.first_parcel
            peer.first_parcel = as_transfer(handle).later
            release(handle)
    box.parcels = 0
    return is_in_use
