"""Waiting in compiled code: spin, then release the GIL and yield, then let Python do the waiting.

Python's turn is what serves messages, and notices signals and lost ranks. It also says when its
next turn is due, and whether to poll until then or to sleep on the doorbell.
"""

from ....transport.state import ABANDONED, GATE
from ..records import WORD, Frame, Host, PendingError
from .chores import drive_mpi, has_messages, holds_up_sender, is_main_thread, move_messages
from .doorbell import arm, restore_thread, save_thread, sleep
from .language import address_of, compiled, external, on_stack, view_as
from .machine import fence, load, load_acquire, nanoseconds, relax, store, store_release
from .python_api import call, call_with, decref, from_integer

_SPIN_NANOSECONDS = 6_000
_SPINS_BETWEEN_CLOCKS = 32
_TURN_NANOSECONDS = 25_000
_YIELD_GAP = 12_000
"""The nanoseconds between yields of a core that is the rank's own. News waits for one to end."""
_MESSAGE_DELAY = 5_000
"""The nanoseconds after the spinning from which a wait also moves messages."""
KEEP_GIL_BYTES = 32 << 10
"""Below this, a call that need not wait is over sooner than the GIL could change hands."""

_yield_core = external("sched_yield", 0)
_fetch_error = external("PyErr_Fetch", 3)
_normalize_error = external("PyErr_NormalizeException", 3)
_restore_error = external("PyErr_Restore", 3)
_new_error = on_stack(PendingError)
new_frame = on_stack(Frame)
as_frame = view_as(Frame)


@compiled
def release_gil(frame: Frame) -> None:
    if frame.thread == 0:
        frame.thread = save_thread()


@compiled
def hold_gil(frame: Frame) -> None:
    if frame.thread != 0:
        restore_thread(frame.thread)
        frame.thread = 0


@compiled
def goes_on_spinning(frame: Frame) -> bool:
    """The budget is one of time, as a spin lasts from 1 to 50 ns, depending on the processor."""
    frame.spins += 1
    if frame.spins % _SPINS_BETWEEN_CLOCKS:
        return True
    now = nanoseconds()
    if frame.since == 0:
        frame.since = now
    return now - frame.since < _SPIN_NANOSECONDS


@compiled
def _do_chores(host: Host, frame: Frame, now: int) -> None:
    waited = now + host.patience - frame.due
    if not (host.spins or frame.linger) and waited < _TURN_NANOSECONDS * host.size:
        return  # The peers are most likely only waiting for a core.
    drive_mpi(host, new_frame())
    # Another thread may keep the GIL for long. Once all ranks are in the call, none is sending.
    is_first_wait = not (frame.has_met or frame.linger)
    if is_first_wait and waited > _MESSAGE_DELAY and has_messages(host):
        hold_gil(frame)
        move_messages(host)
        release_gil(frame)


@compiled
def pause_briefly(host: Host, frame: Frame) -> bool:
    """Call between polls. False when it is Python's turn, through `linger`."""
    if frame.due == 0 and host.spins and goes_on_spinning(frame):
        relax()
        return True
    release_gil(frame)
    now = nanoseconds()
    if frame.due == 0:
        frame.due = now + host.patience
    if now >= frame.due:
        return False
    if frame.armed and frame.sleeps:
        sleep(host, frame.ticket, frame.due)
        frame.due = now  # The news may be a message, which only Python's turn takes in.
    else:
        if now < frame.yield_due:
            relax()
        else:
            _yield_core()
            if host.spins and is_main_thread(host):
                frame.yield_due = nanoseconds() + _YIELD_GAP
        if not (frame.has_met or frame.is_for_message) and holds_up_sender(host):
            frame.due = now
        elif is_main_thread(host):
            _do_chores(host, frame, now)
    return True


@compiled
def abandon(host: Host) -> None:
    """Note that an exception is taking this rank out of a call."""
    # Peers that are reading this rank's arrays must learn of it before those can change.
    store_release(host.deserter, host.rank + 1)
    fence()
    store(host.state, ABANDONED, 1)
    store(host.state, GATE, load(host.state, GATE) + 1)


@compiled
def _take_error(error: int) -> None:
    """Move the pending error to a `PendingError`."""
    _fetch_error(error, error + WORD, error + 2 * WORD)
    _normalize_error(error, error + WORD, error + 2 * WORD)


@compiled
def call_with_error(function: int) -> int:
    """What `function` makes of the pending error, which this clears."""
    error = _new_error()
    _take_error(error)
    result = call_with(function, load(error, 1))
    for place in range(3):
        decref(load(error, place))
    return result


@compiled
def tell_peers_why(host: Host) -> None:
    """A signal's handler runs as Python's turn begins, before any `try` of that could catch it."""
    error = _new_error()
    _take_error(error)
    decref(call_with(host.fail, load(error, 1)))
    _restore_error(load(error, 0), load(error, 1), load(error, 2))


@compiled
def in_python(host: Host, frame: Frame, function: int) -> bool:
    """Call `function`, which is 0 if making it raised. False, with the GIL held, on an error."""
    hold_gil(frame)
    result = call(function) if function != 0 else 0
    if result == 0:
        decref(frame.linger)
        abandon(host)
        tell_peers_why(host)
        return False
    decref(result)
    release_gil(frame)
    return True


@compiled
def linger(host: Host, frame: Frame) -> bool:
    """Give Python one turn at waiting. False, with the GIL held, if that raised."""
    hold_gil(frame)
    if frame.linger == 0:
        address = from_integer(address_of(frame))
        frame.linger = call_with(host.begin_wait, address) if address != 0 else 0
        decref(address)
    frame.armed = frame.sleeps
    if frame.armed:
        frame.ticket = arm(host)
    return in_python(host, frame, frame.linger)


@compiled
def end_wait(frame: Frame) -> None:
    """Note progress, so that the next wait starts afresh."""
    frame.spins = frame.since = frame.due = 0
    frame.has_met = 1
    if frame.linger != 0:
        frame.sleeps = frame.armed = 0
        hold_gil(frame)
        decref(frame.linger)
        frame.linger = 0
        release_gil(frame)


@compiled
def await_count(host: Host, frame: Frame, word: int, least: int) -> bool:
    """Wait until the shared `word` has reached `least`. False, with the GIL held, on an error."""
    while load_acquire(word) < least:
        if not (pause_briefly(host, frame) or linger(host, frame)):
            return False
    end_wait(frame)
    return True


@compiled
def begin_collective(frame: Frame, x: int, out: int) -> None:
    frame.x = x
    frame.out = out
