"""A pipe from each rank to each other, with one writer and one reader.

It is two words that say how far the reader has got, a circle of cells, and a circle of bytes. Each
fragment of a message takes a cell, whose number is the ready flag; both ends work out where its
bytes lie. Where pipes are small, a long message goes through a spare buffer of its sender's.
"""

import ctypes

from ....transport.transfers import PUSHED_AT_ONCE
from ..mail_records import (
    CELL_PAYLOAD,
    SPARES,
    NativeBox,
    NativePeer,
    NativeTransfer,
    PipeCell,
    PipeState,
)
from ..records import HEADER_BYTES, LINE, PIPED, WORD
from .doorbell import wake_at
from .language import address_of, compiled, view_as
from .machine import (
    claim_line,
    copy,
    fence,
    fetch_add,
    finish_streaming,
    load,
    load_acquire,
    relax,
    store,
    store_release,
    stream,
)
from .paging import LEAST_PAGED_BYTES, provide_pages
from .publishing import publish
from .python_api import as_host
from .waiting import KEEP_GIL_BYTES, as_frame, hold_gil, new_frame, release_gil

_STATE_BYTES, _CELL_BYTES = ctypes.sizeof(PipeState), ctypes.sizeof(PipeCell)
_SPARE_BITS = SPARES.bit_length()
_MOST_FRAGMENTS = 256
"""In one turn, so that other peers and signals are served."""
_MOST_COUNTED = 16
"""So many calls under way count towards what would not fit the cache."""
_SPINS = 256
_MOST_CLAIMED = 8 << 10

as_transfer, as_peer = view_as(NativeTransfer), view_as(NativePeer)
_as_state, _as_cell = view_as(PipeState), view_as(PipeCell)


@compiled
def open_pipes(box: NativeBox, local: int) -> int:
    """The address of the `PipeState` for a rank of this host."""
    state, me = _as_state(box.pipe_states + local * _STATE_BYTES), as_host(box.host).rank
    state.local = local
    state.area, state.bell = load(box.areas, 2 * local), load(box.areas, 2 * local + 1)
    state.outgoing = state.area + box.pipes_at + (me - (me > local)) * box.pipe_stride
    own = load(box.areas, 2 * me)
    state.incoming = own + box.pipes_at + (local - (local > me)) * box.pipe_stride
    return address_of(state)


@compiled
def _introduce(box: NativeBox, state: PipeState) -> None:
    """A rank polls only the pipes that are in use, so it has to be told of each."""
    place = 1 + fetch_add(state.area, 1)
    store_release(state.area + place * WORD, 1 + as_host(box.host).rank)


@compiled
def new_sender(box: NativeBox) -> int:
    found = load_acquire(load(box.areas, 2 * as_host(box.host).rank) + (1 + box.senders) * WORD)
    if found == 0:
        return -1
    box.senders += 1
    return load(box.ring_ranks, found - 1)


@compiled
def _cell_at(box: NativeBox, pipe: int, number: int) -> int:
    return pipe + HEADER_BYTES + (number & (box.cells - 1)) * LINE


@compiled
def _cursor_after(box: NativeBox, cursor: int, nbytes: int, spare: int) -> int:
    """The cursor past the next fragment, which never wraps round."""
    if nbytes <= CELL_PAYLOAD or spare != 0:
        return cursor
    room = box.pipe_bytes - (cursor & (box.pipe_bytes - 1))
    return cursor + (room if nbytes > room else 0) + ((nbytes + LINE - 1) & -LINE)


@compiled
def _payload(box: NativeBox, pipe: int, number: int, cursor: int, nbytes: int) -> int:
    if nbytes <= CELL_PAYLOAD:
        return _cell_at(box, pipe, number) + _CELL_BYTES
    start = (cursor - nbytes) & -LINE & (box.pipe_bytes - 1)
    return pipe + HEADER_BYTES + box.cells * LINE + start


@compiled
def _in_spare(box: NativeBox, area: int, spare: int, number: int) -> int:
    start = (number * box.spare_fragment) & (box.spare_bytes - 1)
    return area + box.spares_at + (spare - 1) * box.spare_bytes + start


@compiled
def _next_length(box: NativeBox, transfer: NativeTransfer, spare: int) -> int:
    """Even a middling message is cut up, so that the copies at its two ends overlap."""
    wanted = max((transfer.nbytes >> 2) & -LINE, box.least_fragment)
    most = min(wanted, box.spare_fragment if spare else box.fragment)
    return min(transfer.nbytes - transfer.offset, most)


@compiled
def _spare_for(box: NativeBox, state: PipeState, send: NativeTransfer) -> int:
    return state.spare if send.nbytes > box.fragment else 0


@compiled
def _borrow_spare(box: NativeBox, peer: NativePeer) -> None:
    """Take the first buffer whose bytes have all been read. Under the GIL."""
    for index in range(SPARES):
        if load(box.borrowers, index) != 0:
            holder = as_peer(load(box.borrowers, index))
            theirs = _as_state(holder.pipes)
            if holder.is_copying or load_acquire(theirs.outgoing) < theirs.spare_until:
                continue
            theirs.spare = 0
        store(box.borrowers, index, address_of(peer))
        _as_state(peer.pipes).spare = index + 1
        return


@compiled
def _had_room(box: NativeBox, state: PipeState, cursor: int, spare: int) -> bool:
    unread = state.cell - state.freed_cell
    if spare != 0 and unread * box.spare_fragment >= box.spare_bytes:
        return False
    return unread < box.cells and cursor - state.freed_cursor <= box.pipe_bytes


@compiled
def _has_room(box: NativeBox, state: PipeState, send: NativeTransfer) -> bool:
    spare = _spare_for(box, state, send)
    cursor = _cursor_after(box, state.cursor, _next_length(box, send, spare), spare)
    if _had_room(box, state, cursor, spare):
        return True
    state.freed_cell = load_acquire(state.outgoing)
    state.freed_cursor = load_acquire(state.outgoing + WORD)
    return _had_room(box, state, cursor, spare)


@compiled
def _claim_ahead(box: NativeBox, state: PipeState, nbytes: int) -> None:
    """Take the lines for another such message from the reader now, while nobody waits for that."""
    cursor = _cursor_after(box, state.cursor, nbytes, 0)
    if cursor - state.freed_cursor <= box.pipe_bytes:
        start = _payload(box, state.outgoing, 0, cursor, nbytes)
        for line in range(start, start + nbytes, LINE):
            claim_line(line)


@compiled
def _push_fragment(box: NativeBox, peer: NativePeer, send: NativeTransfer) -> None:
    state = _as_state(peer.pipes)
    spare = _spare_for(box, state, send)
    nbytes = _next_length(box, send, spare)
    state.cursor = _cursor_after(box, state.cursor, nbytes, spare)
    if spare != 0:
        target = _in_spare(box, load(box.areas, 2 * as_host(box.host).rank), spare, state.cell)
        state.spare_until = state.cell + 1
    else:
        target = _payload(box, state.outgoing, state.cell, state.cursor, nbytes)
    publish(as_host(box.host), PIPED, state.local, target, send.address + send.offset, nbytes)
    if peer.is_copying and send.offset + nbytes == send.nbytes:
        # Another thread may have given the send up, and its owner may have changed the array.
        fence()
        if box.is_shut:
            return
    place = _cell_at(box, state.outgoing, state.cell)
    cell = _as_cell(place)
    cell.tag, cell.layout, cell.nbytes = send.tag, send.layout, send.nbytes
    if state.cell == 0:
        _introduce(box, state)
    state.cell += 1
    store_release(place, state.cell << _SPARE_BITS | spare)
    wake_at(state.bell)
    peer.sent += 1 - send.started
    peer.pushes += 1
    send.started = 1
    send.offset += nbytes
    send.finished = send.offset == send.nbytes
    if CELL_PAYLOAD < send.nbytes <= _MOST_CLAIMED and spare == 0:
        _claim_ahead(box, state, nbytes)


@compiled
def _has_fragment(box: NativeBox, state: PipeState) -> bool:
    stamp = load_acquire(_cell_at(box, state.incoming, state.taken_cell))
    return stamp >> _SPARE_BITS == state.taken_cell + 1


@compiled
def _pull_fragment(box: NativeBox, state: PipeState, transfer: NativeTransfer) -> None:
    number = state.taken_cell
    spare = _as_cell(_cell_at(box, state.incoming, number)).stamp & ((1 << _SPARE_BITS) - 1)
    nbytes = _next_length(box, transfer, spare)
    state.taken_cursor = _cursor_after(box, state.taken_cursor, nbytes, spare)
    if spare != 0:
        source = _in_spare(box, state.area, spare, number)
    else:
        source = _payload(box, state.incoming, number, state.taken_cursor, nbytes)
    if transfer.nbytes * min(max(box.under_way, 1), _MOST_COUNTED) >= box.streamed_bytes:
        stream(transfer.address + transfer.offset, source, nbytes)
    else:
        copy(transfer.address + transfer.offset, source, nbytes)
    state.taken_cell = number + 1
    store_release(state.incoming, state.taken_cell)
    store_release(state.incoming + WORD, state.taken_cursor)
    wake_at(state.bell)
    transfer.offset += nbytes
    transfer.finished = transfer.offset == transfer.nbytes


@compiled
def pipe_header(box: NativeBox, peer: NativePeer) -> int:
    state = _as_state(peer.pipes)
    if not _has_fragment(box, state):
        return 0
    return _cell_at(box, state.incoming, state.taken_cell) + WORD


@compiled
def _left(handle: int) -> int:
    return 0 if handle == 0 else as_transfer(handle).nbytes - as_transfer(handle).offset


@compiled
def pump(box: NativeBox, peer: NativePeer, outgoing: int, incoming: int) -> None:
    state, host, frame = _as_state(peer.pipes), as_host(box.host), as_frame(new_frame())
    if box.spare_bytes != 0 and state.spare == 0 and _left(outgoing) > box.fragment:
        _borrow_spare(box, peer)
    is_long = max(_left(outgoing), _left(incoming)) >= KEEP_GIL_BYTES
    # A short asynchronous send goes whole, as its caller may not be back for long.
    is_brief = (
        outgoing != 0 and as_transfer(outgoing).owner != 0 and _left(outgoing) <= PUSHED_AT_ONCE
    )
    heeds_header = peer.first_in == 0 and box.under_way > 1 and not is_brief
    fragments = spins = 0
    while fragments < _MOST_FRAGMENTS and not box.is_shut:
        pushes = outgoing != 0 and _has_room(box, state, as_transfer(outgoing))
        pulls = incoming != 0 and _has_fragment(box, state)
        if not (pushes or pulls):
            if fragments == 0 or spins >= (_SPINS if host.spins else 0):
                break
            spins += 1
            relax()
        else:
            if is_long and fragments == 0:
                peer.is_copying = 1
                host.users += 1
                release_gil(frame)
            fragments, spins = fragments + 1, 0
            if pushes:
                _push_fragment(box, peer, as_transfer(outgoing))
            if pulls:
                arriving = as_transfer(incoming)
                if arriving.offset == 0 and arriving.nbytes >= LEAST_PAGED_BYTES:
                    provide_pages(frame, arriving.address, arriving.nbytes)
                _pull_fragment(box, state, arriving)
            if (pushes and _left(outgoing) == 0) or (pulls and _left(incoming) == 0):
                break
        # A message that begins to come is matched first, so that both ways move together.
        if heeds_header and _has_fragment(box, state):
            break
    if incoming != 0 and as_transfer(incoming).nbytes * _MOST_COUNTED >= box.streamed_bytes:
        finish_streaming()
    if is_long and fragments != 0:
        hold_gil(frame)
        host.users -= 1
        peer.is_copying = 0
