"""Sending and receiving pickles, and arrays of known layouts, while the mailbox is idle."""

from ....transport.mailbox import ANY
from ....transport.state import MAIL
from ..records import KNOWN_LAYOUTS, NOBODY, Frame, Host, Message
from .language import compiled, entry, external, on_stack
from .lessons import as_lesson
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
    clear_error,
    contiguous,
    data_of,
    decref,
    from_integer,
    give,
    hand_over,
    is_contiguous,
    is_writeable,
    look_up,
    place_for,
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
_new_bytes = external("PyBytes_FromStringAndSize", 2)
_bytes_start = external("PyBytes_AsString", 1)
_bytes_length = external("PyBytes_Size", 1)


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
def _describe_array(host: Host, send: Message, given: int, out: int) -> int:
    """A new reference to the array to send, if its layout is known and `out` lies apart. Else 0."""
    found = look_up(host.layouts, array_key(host, given))
    if found == 0 or given == host.none:
        return 0
    send.layout, send.nbytes = as_lesson(found).layout, as_lesson(found).x_bytes
    if out != host.none and is_contiguous(out) and is_contiguous(given):
        found = look_up(host.layouts, array_key(host, out))
        if found == 0 or -as_lesson(found).x_bytes < data_of(out) - data_of(given) < send.nbytes:
            return 0
    x = contiguous(host, given)
    if x != 0:
        send.address = data_of(x)
    return x


@compiled
def _claim_pipe(host: Host, send: Message) -> bool:
    """Begin to send, if the peer knows the layout."""
    if not _is_free(host):
        return False
    end = as_end(host.outgoing + send.peer * END_BYTES)
    if is_claimed(end) or load(end.known, send.layout & (KNOWN_LAYOUTS - 1)) != send.layout:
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
    found, wanted = 0, receive.layout
    if wanted == 0:
        found = look_up(host.layouts, cell.layout if out == host.none else array_key(host, out))
        wanted = as_lesson(found).layout if found != 0 else 0
    if wanted != cell.layout:
        return 0
    claim_message(host, peer, receive)
    result = place_for(host, out, as_lesson(found).make) if found else _new_bytes(0, receive.nbytes)
    if result == 0:
        clear_error()
        end.claimed = 0
    else:
        receive.address = data_of(result) if found else _bytes_start(result)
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


@compiled
def _send_and_receive(host: Host, arguments: int, pickles: int) -> int:
    """`pickles` is their layout, or 0 for arrays."""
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
    if out != host.none and not (type_of(out) == host.ndarray and is_writeable(out)):
        return give(host.miss)
    receive.layout = pickles
    if send.finished:
        x = 0
    elif send.peer < 0 or send.tag < 0:
        return give(host.miss)
    else:
        if pickles:
            send.layout, send.nbytes, send.address = (
                pickles,
                _bytes_length(x),
                _bytes_start(give(x)),
            )
        else:
            x = _describe_array(host, send, x, out)
        if x == 0 or not _claim_pipe(host, send):
            decref(x)
            return give(host.miss)
    host.users += 1
    result = _exchange(host, as_frame(new_frame()), send, receive, out)
    host.users -= 1
    decref(x)
    if result == 0 or (result == host.sent and x != 0):
        return result
    answer = give(host.miss) if result == host.sent else hand_over(host, result, out)
    decref(result)
    return answer


@entry
def exchange(self: int, arguments: int, count: int) -> int:
    return _send_and_receive(as_host(data_of(self)), arguments, 0)


@entry
def exchange_pickles(self: int, arguments: int, count: int) -> int:
    host = as_host(data_of(self))
    return _send_and_receive(host, arguments, host.pickles) if host.pickles else give(host.miss)


@entry
def layout_key(self: int, arguments: int, count: int) -> int:
    """(array) -> the key under which `exchange` looks for its layout."""
    return from_integer(array_key(as_host(data_of(self)), load(arguments, 0)))
