"""The compiled ways into the message engine: whole calls, and the steps of Python's own."""

from ....transport.layouts import FIRST_CODE, FORM, PICKLE
from ....transport.state import ABANDONED
from ....transport.transfers import (
    ANY,
    ANY_ARRAY,
    ANYTHING,
    BASE_ALLOWANCE,
    DONE,
    PROBE,
    RECEIVE,
    SEND,
)
from ..mail_records import MessageKit, NativeBox
from .chores import count_stalled_send
from .language import compiled, entry, external, view_as
from .machine import load, nanoseconds, store
from .message_arguments import (
    ASYNC,
    DEST,
    NO_PEER,
    SOURCE,
    TAG,
    UNFIT,
    X,
    missed,
    new_call,
    prepare_receive,
    prepare_send,
    read_integer,
    read_rank,
)
from .message_engine import (
    allocate_object,
    as_kit,
    code_of,
    engine,
)
from .objects import assign, field, new_pair
from .pipes import as_transfer
from .python_api import (
    as_host,
    call,
    call_with,
    data_of,
    decref,
    from_integer,
    give,
    is_contiguous,
    to_integer,
)
from .strides import may_overlap
from .waiting import as_frame, hold_gil, new_frame, pause_briefly

_LONGEST_TURN_NANOSECONDS = 10_000_000
_DRAIN_NANOSECONDS = 200_000
_MOVES_BETWEEN_CLOCKS = 16
_MOST_UNPACKED = 1 << 15
"""Elements. Beside copying more, a turn of Python's counts for little."""

_advance, _post, _withdraw = engine.advance, engine.post, engine.withdraw
_survey, _clear = engine.survey, engine.clear
_as_box = view_as(NativeBox)
_set_attribute = external("PyObject_SetAttr", 3)
_is_true = external("PyObject_IsTrue", 1)
_call_with_tuple = external("PyObject_Call", 3)


@compiled
def _is_open(box: NativeBox) -> bool:
    return box.is_shut == 0 and load(box.state, ABANDONED) == 0


@compiled
def _unfinished(handle: int) -> int:
    """The first half of a call that has not ended, or 0."""
    transfer = as_transfer(handle)
    if transfer.stage < DONE:
        return handle
    if transfer.sibling != 0 and as_transfer(transfer.sibling).stage < DONE:
        return transfer.sibling
    return 0


@compiled
def _await(box: NativeBox, handle: int) -> bool:
    """Move messages until the call has ended, or it is Python's turn."""
    awaited = _unfinished(handle)
    if awaited == 0 or box.is_shut:
        return awaited == 0
    host, frame = as_host(box.host), as_frame(new_frame())
    moves, deadline, flagged = 0, 0, -1
    frame.is_for_message = 1
    host.users += 1
    while awaited != 0 and not box.is_shut:
        # A send that has stalled may be crossing another.
        is_stalled = frame.due != 0 and as_transfer(awaited).kind == SEND
        if _advance(box, awaited, BASE_ALLOWANCE if is_stalled else 0):
            frame.spins = frame.since = frame.due = 0
            moves += 1
            if moves == _MOVES_BETWEEN_CLOCKS:
                deadline = nanoseconds() + _LONGEST_TURN_NANOSECONDS
            elif moves % _MOVES_BETWEEN_CLOCKS == 0 and nanoseconds() > deadline:
                break
        else:
            # Should the peer be in a collective, it is to take in what nobody has asked for yet.
            if is_stalled and flagged < 0:
                flagged = load(box.local_ranks, as_transfer(awaited).peer)
                if flagged >= 0:
                    count_stalled_send(host, flagged, 1)
            goes_on = pause_briefly(host, frame)
            hold_gil(frame)
            if not goes_on:
                break
        awaited = _unfinished(handle)
    if flagged >= 0:
        count_stalled_send(host, flagged, -1)
    host.users -= 1
    return _unfinished(handle) == 0


@compiled
def _result(kit: MessageKit, handle: int) -> int:
    """That of a call that has ended, or MISS if it is Python's to make."""
    transfer = as_transfer(handle)
    if transfer.kind == SEND:
        return give(kit.none)
    if transfer.stage != DONE or transfer.watched:
        return give(kit.miss)
    if transfer.out != 0 and transfer.data != 0:
        if assign(transfer.out, kit.ellipsis, transfer.data) & 1:  # The status is a C int.
            return 0
    elif transfer.result == 0:
        if transfer.layout == PICKLE:
            convert = kit.unpickle
        elif code_of(transfer.layout) < FIRST_CODE:
            return give(kit.miss)
        elif transfer.wrap != 0:
            convert = transfer.wrap
        elif transfer.layout & FORM != 0:
            convert = field(kit.as_scalars, transfer.layout & FORM)
        else:
            return give(transfer.data)
        made = call_with(convert, transfer.data)
        if made == 0:
            return 0
        if transfer.result == 0:
            transfer.result = made
        else:  # Another thread was quicker.
            decref(made)
    return give(transfer.result)


@compiled
def _resume(box: NativeBox, handle: int) -> int:
    """Leave the rest of a blocking call to Python."""
    result = call_with(as_kit(box.kit).resume, handle)
    if result == 0 and _unfinished(handle) != 0:  # Ctrl-C can come before its first line.
        store(box.state, ABANDONED, 1)
        box.is_shut = 1
    return result


@compiled
def _finish_blocking(box: NativeBox, handle: int) -> int:
    if _await(box, handle):
        result = _result(as_kit(box.kit), handle)
        if result != as_kit(box.kit).miss:
            return result
        decref(result)
    return _resume(box, handle)


@compiled
def _unpacked_size(kit: MessageKit, handle: int) -> int:
    """`Transfer.unpacks` for a receive that is not placed. With 0, Python has to fill `out`."""
    receive = as_transfer(handle)
    itemsize = load(kit.itemsizes, code_of(receive.layout))
    if is_contiguous(receive.out) or receive.nbytes > _MOST_UNPACKED * itemsize:
        return 0
    if receive.sibling != 0:
        send = as_transfer(receive.sibling)
        if may_overlap(receive.out, itemsize, send.address, send.nbytes):
            return 0
    return itemsize


@compiled
def _new_work(kit: MessageKit, handle: int) -> int:
    work = allocate_object(kit.work_type, 0)
    if work == 0:
        return 0
    failed = _set_attribute(work, kit.messages_name, kit.messages)
    if (failed | _set_attribute(work, kit.transfer_name, handle)) & 1:
        decref(work)
        return 0
    transfer = as_transfer(handle)
    if transfer.out != 0 and not transfer.placed:
        transfer.unpacks = _unpacked_size(kit, handle)
        transfer.watched = transfer.unpacks == 0
    transfer.owner = give(work)
    if transfer.sibling != 0:
        sibling = as_transfer(transfer.sibling)
        sibling.owner, sibling.watched = give(work), transfer.watched
    return work


@compiled
def _run(box: NativeBox, handle: int, is_async: bool) -> int:
    kit, transfer = as_kit(box.kit), as_transfer(handle)
    result = _new_work(kit, handle) if is_async else 0
    if is_async and result == 0:
        return 0
    _post(box, transfer)
    if transfer.sibling != 0:
        _post(box, as_transfer(transfer.sibling))
    if not is_async:
        result = _finish_blocking(box, handle)
    if result != 0 and not box.is_armed and (is_async or box.parcels != 0):
        armed = call(kit.arm)
        decref(armed if armed != 0 else result)
        return result if armed != 0 else 0
    return result


@compiled
def _exchange(box: NativeBox, arguments: int, layout: int) -> int:
    kit = as_kit(box.kit)
    dest, source = read_rank(box, load(arguments, DEST)), read_rank(box, load(arguments, SOURCE))
    tag, wish = read_integer(load(arguments, TAG)), load(arguments, ASYNC)
    is_async = 0 if wish == kit.false else _is_true(wish) & 3
    if is_async > 1:
        return 0
    if dest < NO_PEER or source == UNFIT or tag == UNFIT or (dest != NO_PEER and tag == ANY):
        return give(kit.miss)
    send = receive = 0
    is_fit = True
    if dest != NO_PEER:
        send = new_call(box, SEND, dest, tag, layout)
        is_fit = send != 0 and prepare_send(kit, send, load(arguments, X))
    if source != NO_PEER and is_fit:
        receive = new_call(box, RECEIVE, source, tag, layout)
        is_fit = receive != 0 and prepare_receive(kit, receive, arguments, send)
    if receive != 0:
        as_transfer(receive).sibling = send
    handle = receive if receive != 0 else send
    if not (is_fit and _is_open(box)):
        result = missed(kit)
    elif handle == 0:
        result = give(kit.miss if is_async else kit.none)
    else:
        result = _run(box, handle, is_async != 0)
    decref(handle)
    return result


@entry
def exchange(self: int, arguments: int, count: int) -> int:
    """(x, dest, source, tag, out, like, async_op) -> the result, a Work, or MISS."""
    return _exchange(_as_box(data_of(self)), arguments, ANY_ARRAY)


@entry
def exchange_pickles(self: int, arguments: int, count: int) -> int:
    """The same, where `x` is the bytes of a pickle and `out` and `like` are None."""
    return _exchange(_as_box(data_of(self)), arguments, PICKLE)


@entry
def plain_result(self: int, arguments: int, count: int) -> int:
    """(transfer) -> the result, if that comes soon and is no work for Python, or else MISS."""
    box, handle = _as_box(data_of(self)), load(arguments, 0)
    if as_transfer(handle).watched or not _await(box, handle):
        return give(as_kit(box.kit).miss)
    return _result(as_kit(box.kit), handle)


@entry
def is_plainly_done(self: int, arguments: int, count: int) -> int:
    """(transfer) -> whether, after one pass at most, it has ended with no work for Python."""
    box, handle = _as_box(data_of(self)), load(arguments, 0)
    transfer = as_transfer(handle)
    if transfer.stage < DONE:
        _advance(box, handle, 0)
    is_done = transfer.stage == DONE and not (transfer.watched or transfer.sibling)
    return give(as_kit(box.kit).true if is_done else as_kit(box.kit).false)


@compiled
def _status(box: NativeBox, handle: int) -> int:
    kit, probe = as_kit(box.kit), as_transfer(handle)
    if code_of(probe.layout) < FIRST_CODE and probe.layout != PICKLE:
        return _resume(box, handle)
    origin = new_pair(from_integer(probe.peer), from_integer(probe.tag))
    arguments = new_pair(give(kit.status_type), origin)
    status = _call_with_tuple(kit.new_tuple, arguments, 0) if arguments != 0 else 0
    decref(arguments)
    if status != 0 and _set_attribute(status, kit.transfer_name, handle) & 1:
        decref(status)
        return 0
    return status


@entry
def probe(self: int, arguments: int, count: int) -> int:
    """(source, tag, block) -> a Status, None, or MISS."""
    box = _as_box(data_of(self))
    kit = as_kit(box.kit)
    source, tag = read_rank(box, load(arguments, 0)), read_integer(load(arguments, 1))
    blocks = _is_true(load(arguments, 2)) & 3
    if blocks > 1:
        return 0
    is_fit = (source >= 0 or source == ANY) and tag != UNFIT and _is_open(box)
    handle = new_call(box, PROBE, source, tag, ANYTHING) if is_fit else 0
    if handle == 0:
        return give(kit.miss)
    transfer = as_transfer(handle)
    _post(box, transfer)
    if blocks:
        result = _status(box, handle) if _await(box, handle) else _resume(box, handle)
    else:
        for _ in range(_MOVES_BETWEEN_CLOCKS):
            if transfer.stage == DONE or not _advance(box, handle, 0):
                break
        _withdraw(box, transfer)
        if transfer.stage == DONE:
            result = _status(box, handle)
        else:
            result = give(kit.none if nanoseconds() < box.next_turn else kit.miss)
    decref(handle)
    return result


@compiled
def _truth(box: NativeBox, value: bool) -> int:
    return give(as_kit(box.kit).true if value else as_kit(box.kit).false)


@entry
def post_transfer(self: int, arguments: int, count: int) -> int:
    box = _as_box(data_of(self))
    _post(box, as_transfer(load(arguments, 0)))
    return _truth(box, True)


@entry
def withdraw_transfer(self: int, arguments: int, count: int) -> int:
    box = _as_box(data_of(self))
    return _truth(box, _withdraw(box, as_transfer(load(arguments, 0))))


@entry
def advance_transfers(self: int, arguments: int, count: int) -> int:
    """(awaited or None, allowance) -> whether anything moved.

    A pass takes one message from each peer. With nothing awaited, passes follow for a short while.
    """
    box, awaited = _as_box(data_of(self)), load(arguments, 0)
    awaited, allowance = 0 if awaited == as_kit(box.kit).none else awaited, load(arguments, 1)
    allowance = to_integer(allowance)
    moved = _advance(box, awaited, allowance)
    if moved and awaited == 0:
        deadline = nanoseconds() + _DRAIN_NANOSECONDS
        while _advance(box, 0, allowance) and nanoseconds() < deadline:
            pass
    return _truth(box, moved)


@entry
def attend_transfers(self: int, arguments: int, count: int) -> int:
    """A pass for `chores`. Unless it moves something, the progress thread is not to count it."""
    box = _as_box(data_of(self))
    passes = box.passes
    # Any allowance lets in the messages that a posted receive may be behind.
    if box.under_way + box.parcels != 0 and not _advance(box, 0, 1):
        box.passes = passes
    return _truth(box, True)


@entry
def await_transfer(self: int, arguments: int, count: int) -> int:
    box = _as_box(data_of(self))
    return _truth(box, _await(box, load(arguments, 0)))


@entry
def survey_transfers(self: int, arguments: int, count: int) -> int:
    box = _as_box(data_of(self))
    _survey(box, load(arguments, 0))
    return _truth(box, True)


@entry
def clear_transfers(self: int, arguments: int, count: int) -> int:
    box = _as_box(data_of(self))
    return _truth(box, _clear(box, load(arguments, 0)))
