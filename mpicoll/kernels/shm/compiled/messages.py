"""Sending and receiving arrays of known layouts, while the ring's mailbox has nothing in hand."""

from ....rings.mailbox import ANY
from ....rings.state import MAIL
from ..records import KNOWN_LAYOUTS, NOBODY, Frame, Host, Message
from .collectives import as_lesson
from .language import compiled, entry, on_stack
from .machine import load
from .pipes import (
    END_BYTES,
    any_sender,
    as_cell,
    as_end,
    as_message,
    claim_message,
    has_message,
    is_claimed,
    next_cell,
    pull_fragment,
    push_fragment,
)
from .python_api import (
    array_key,
    as_host,
    can_take_result,
    clear_error,
    contiguous,
    data_of,
    decref,
    from_integer,
    give,
    look_up,
    make_result,
    to_integer,
    type_of,
)
from .waiting import (
    KEEP_GIL_BYTES,
    as_frame,
    end_wait,
    hold_gil,
    linger,
    new_frame,
    pause_briefly,
    release_gil,
)

_X, _DEST, _TAG, _OUT, _SOURCE = range(5)
_UNFIT = -2

_new_message = on_stack(Message)


@compiled
def _integer(host: Host, value: int) -> int:
    """A plain int that is ANY or not negative, or else _UNFIT."""
    if type_of(value) != host.integer:
        return _UNFIT
    number = to_integer(value)
    if number == -1:
        clear_error()
    return number if number >= 0 or number == ANY else _UNFIT


@compiled
def _peer(host: Host, value: int) -> int:
    """Another rank of this host, NOBODY for None, ANY if all are here, or else _UNFIT."""
    if value == host.none:
        return NOBODY
    rank = _integer(host, value)
    if rank == ANY and host.size == host.ring_size:
        return ANY
    peer = load(host.local_ranks, rank) if 0 <= rank < host.ring_size else NOBODY
    return _UNFIT if peer == NOBODY or peer == host.rank else peer


@compiled
def _is_free(host: Host) -> bool:
    return host.closed == 0 and load(host.state, MAIL) == 0


@compiled
def _claim_pipe(host: Host, send: Message, x: int, out: int) -> bool:
    """Begin to send `x`, if the peer knows its layout and `out` lies apart from it."""
    found = look_up(host.layouts, array_key(host, x))
    if found == 0 or not _is_free(host):
        return False
    lesson, end = as_lesson(found), as_end(host.outgoing + send.peer * END_BYTES)
    if is_claimed(end) or load(end.known, lesson.layout & (KNOWN_LAYOUTS - 1)) != lesson.layout:
        return False
    send.layout, send.nbytes, send.address = lesson.layout, lesson.x_bytes, data_of(x)
    if out != host.none:
        found = look_up(host.layouts, array_key(host, out))
        if found == 0 or -as_lesson(found).x_bytes < data_of(out) - send.address < send.nbytes:
            return False
    end.claimed = 1
    return True


@compiled
def _accept(host: Host, receive: Message, peer: int, out: int) -> int:
    """Begin to receive from `peer`. Returns a new reference to the result, or 0 if unfit."""
    if not (_is_free(host) and has_message(host, peer)):
        return 0
    end = as_end(host.incoming + peer * END_BYTES)
    cell = as_cell(next_cell(host, end))
    if cell.tag < 0 or (receive.tag != ANY and receive.tag != cell.tag):
        return 0
    found = look_up(host.layouts, cell.layout if out == host.none else array_key(host, out))
    if found == 0 or as_lesson(found).layout != cell.layout:
        return 0
    claim_message(host, peer, receive)
    result = make_result(as_lesson(found).make) if out == host.none else give(out)
    if result == 0:
        end.claimed = 0
    else:
        receive.address = data_of(result)
    return result


@compiled
def _exchange(host: Host, frame: Frame, send: Message, receive: Message, out: int) -> int:
    """Move both halves in turn. Returns the result, or host.sent if it was left to the mailbox."""
    result = give(host.none) if receive.finished else 0
    while not (send.finished and receive.finished):
        if max(send.nbytes - send.offset, receive.nbytes) >= KEEP_GIL_BYTES:
            release_gil(frame)
        moved = send.finished == 0 and push_fragment(host, send)
        if result == 0 and receive.finished == 0:
            peer = any_sender(host) if receive.peer == ANY else receive.peer
            if peer != NOBODY and has_message(host, peer):
                hold_gil(frame)
                result = _accept(host, receive, peer, out)
                receive.finished, moved = result == 0, True
        elif receive.finished == 0:
            moved |= pull_fragment(host, receive)
        if moved:
            end_wait(frame)
        elif not pause_briefly(host, frame):
            if result == 0 and receive.finished == 0:
                # Nothing has come. The mailbox, which Python serves, is to take it when it does.
                receive.finished = 1
                continue
            waited = receive if send.finished else send
            frame.peer, frame.tag, frame.sending = waited.peer, waited.tag, send.finished == 0
            if not linger(host, frame):
                decref(result)
                return 0
    hold_gil(frame)
    return result if result != 0 else give(host.sent)


@entry
def exchange(self: int, arguments: int, count: int) -> int:
    host = as_host(data_of(self))
    if not _is_free(host):
        return give(host.miss)
    send, receive = as_message(_new_message()), as_message(_new_message())
    send.peer = _peer(host, load(arguments, _DEST))
    receive.peer = _peer(host, load(arguments, _SOURCE))
    send.tag = receive.tag = _integer(host, load(arguments, _TAG))
    send.finished, receive.finished = send.peer == NOBODY, receive.peer == NOBODY
    x, out = load(arguments, _X), host.none if receive.finished else load(arguments, _OUT)
    if send.tag == _UNFIT or receive.peer == _UNFIT:
        return give(host.miss)
    if out != host.none and not (type_of(out) == host.ndarray and can_take_result(out)):
        return give(host.miss)
    if send.finished:
        x = 0
    else:
        fit = send.peer >= 0 and send.tag >= 0 and type_of(x) == host.ndarray
        x = contiguous(host, x) if fit else 0
        if x == 0 or not _claim_pipe(host, send, x, out):
            decref(x)
            return give(host.miss)
    host.users += 1
    result = _exchange(host, as_frame(new_frame()), send, receive, out)
    host.users -= 1
    decref(x)
    if result == host.sent and x == 0:
        decref(result)
        return give(host.miss)
    return result


@entry
def layout_key(self: int, arguments: int, count: int) -> int:
    """(array) -> the key under which `exchange` looks for its layout."""
    return from_integer(array_key(as_host(data_of(self)), load(arguments, 0)))
