"""A pipe from each rank to each other, with one writer and one reader.

It is two words that say how far the reader has got, a circle of cells, and a circle of bytes. Each
fragment of a message takes a cell, whose number is the ready flag; both ends work out where its
bytes lie.
"""

import ctypes

from ..records import CELL_PAYLOAD, HEADER_BYTES, LINE, NOBODY, WORD, Cell, End, Host, Message
from .folding import deliver
from .language import address_of, compiled, entry, view_as
from .machine import copy, finish_streaming, load, load_acquire, relax, store_release
from .python_api import as_host, data_of, from_integer
from .waiting import KEEP_GIL_BYTES, as_frame, hold_gil, new_frame, release_gil

END_BYTES = ctypes.sizeof(End)
_CLAIMED = End.claimed.offset  # type: ignore[attr-defined]
_CELL_BYTES = ctypes.sizeof(Cell)
_MOST_FRAGMENTS = 256
"""In one turn, so that Python gets to serve other messages and signals."""

as_end = view_as(End)
as_cell = view_as(Cell)
as_message = view_as(Message)


@compiled
def next_cell(host: Host, end: End) -> int:
    return end.pipe + HEADER_BYTES + (end.cell & (host.cells - 1)) * LINE


@compiled
def is_claimed(end: End) -> bool:
    return load_acquire(address_of(end) + _CLAIMED) != 0


@compiled
def _cursor_after(host: Host, end: End, nbytes: int) -> int:
    """The cursor past the next fragment, which never wraps round."""
    if nbytes <= CELL_PAYLOAD:
        return end.cursor
    room = host.pipe_bytes - (end.cursor & (host.pipe_bytes - 1))
    return end.cursor + (room if nbytes > room else 0) + ((nbytes + LINE - 1) & -LINE)


@compiled
def _payload(host: Host, end: End, cursor: int, nbytes: int) -> int:
    if nbytes <= CELL_PAYLOAD:
        return next_cell(host, end) + _CELL_BYTES
    start = (cursor - nbytes) & -LINE & (host.pipe_bytes - 1)
    return end.pipe + HEADER_BYTES + host.cells * LINE + start


@compiled
def _has_room(host: Host, end: End, cursor: int) -> bool:
    return end.cell - end.freed_cell < host.cells and cursor - end.freed_cursor <= host.pipe_bytes


@compiled
def _advance(end: End, message: Message, cursor: int, nbytes: int) -> None:
    end.cell += 1
    end.cursor = cursor
    message.offset += nbytes
    message.finished = message.offset == message.nbytes


@compiled
def push_fragment(host: Host, message: Message) -> bool:
    """Put the next fragment into a claimed pipe, if there is room. The last one frees the pipe."""
    end = as_end(host.outgoing + message.peer * END_BYTES)
    nbytes = min(message.nbytes - message.offset, host.fragment)
    cursor = _cursor_after(host, end, nbytes)
    if not _has_room(host, end, cursor):
        end.freed_cell, end.freed_cursor = load_acquire(end.pipe), load_acquire(end.pipe + WORD)
        if not _has_room(host, end, cursor):
            return False
    copy(_payload(host, end, cursor, nbytes), message.address + message.offset, nbytes)
    place = next_cell(host, end)
    cell = as_cell(place)
    cell.tag, cell.layout, cell.nbytes = message.tag, message.layout, message.nbytes
    store_release(place, end.cell + 1)
    _advance(end, message, cursor, nbytes)
    if message.finished:
        store_release(address_of(end) + _CLAIMED, 0)
    return True


@compiled
def _has_fragment(host: Host, end: End) -> bool:
    return load_acquire(next_cell(host, end)) == end.cell + 1


@compiled
def pull_fragment(host: Host, message: Message) -> bool:
    """Take the next fragment from a claimed pipe, if it has come. The last one frees the pipe."""
    end = as_end(host.incoming + message.peer * END_BYTES)
    if not _has_fragment(host, end):
        return False
    nbytes = min(message.nbytes - message.offset, host.fragment)
    cursor = _cursor_after(host, end, nbytes)
    streamed = message.nbytes >= host.streamed_message
    deliver(message.address + message.offset, _payload(host, end, cursor, nbytes), nbytes, streamed)
    _advance(end, message, cursor, nbytes)
    store_release(end.pipe, end.cell)
    store_release(end.pipe + WORD, cursor)
    if message.finished:
        if streamed:
            finish_streaming()
        store_release(address_of(end) + _CLAIMED, 0)
    return True


@compiled
def has_message(host: Host, peer: int) -> bool:
    end = as_end(host.incoming + peer * END_BYTES)
    return not is_claimed(end) and _has_fragment(host, end)


@compiled
def any_sender(host: Host) -> int:
    """A rank whose message waits in an unclaimed pipe, taking them in turn, or NOBODY."""
    peer = host.next_sender
    for _ in range(host.size):
        peer = peer + 1 if peer + 1 < host.size else 0
        if peer != host.rank and has_message(host, peer):
            return peer
    return NOBODY


@compiled
def claim_message(host: Host, peer: int, message: Message) -> None:
    """Begin to receive the message that waits from `peer`. Claims are made under the GIL."""
    end = as_end(host.incoming + peer * END_BYTES)
    cell = as_cell(next_cell(host, end))
    end.claimed = message.started = 1
    host.next_sender = message.peer = peer
    message.tag, message.layout, message.nbytes = cell.tag, cell.layout, cell.nbytes
    message.offset = message.finished = 0


@compiled
def _transfer(host: Host, message: Message, sending: bool) -> int:
    frame = as_frame(new_frame())
    host.users += 1
    if message.nbytes - message.offset >= KEEP_GIL_BYTES:
        release_gil(frame)
    fragments = spins = 0
    while not message.finished and fragments < _MOST_FRAGMENTS:
        if push_fragment(host, message) if sending else pull_fragment(host, message):
            fragments, spins = fragments + 1, 0
        elif fragments == 0 or spins >= host.spins:
            break
        else:
            spins += 1
            relax()
    # The rest may be received on another thread.
    finish_streaming()
    hold_gil(frame)
    host.users -= 1
    return fragments


@entry
def poll(self: int, arguments: int, count: int) -> int:
    """(message) -> whether one has come, which is then claimed and described in `message`."""
    host = as_host(data_of(self))
    peer = NOBODY if host.closed else any_sender(host)
    if peer != NOBODY:
        claim_message(host, peer, as_message(data_of(load(arguments, 0))))
    return from_integer(peer != NOBODY)


@entry
def push(self: int, arguments: int, count: int) -> int:
    """(message, payload) -> how many of its fragments could be sent now."""
    host, message = as_host(data_of(self)), as_message(data_of(load(arguments, 0)))
    message.address = data_of(load(arguments, 1))
    if host.closed:
        return from_integer(0)
    if not message.started:
        end = as_end(host.outgoing + message.peer * END_BYTES)
        if is_claimed(end):
            return from_integer(0)
        end.claimed = message.started = 1
    return from_integer(_transfer(host, message, True))


@entry
def pull(self: int, arguments: int, count: int) -> int:
    """(message from `poll`, payload) -> how many of its fragments could be received now."""
    host, message = as_host(data_of(self)), as_message(data_of(load(arguments, 0)))
    message.address = data_of(load(arguments, 1))
    return from_integer(0 if host.closed else _transfer(host, message, False))
