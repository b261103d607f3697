"""Sleeping until a peer has news, on one futex for the whole segment.

A rank arms the bell with its bit, polls once more, and sleeps unless the bell has rung since. A
peer that has stored its news looks at the bits without a fence, which would slow every call. So
the rank lets a turn of Python's pass between arming and polling, and each sleep has a deadline.
"""

from ..records import LINE, WORD, Host
from .language import compiled, entry, external
from .machine import fetch_add, fetch_and, fetch_or, futex_wait, futex_wake, load, load_acquire
from .python_api import as_host, data_of, from_integer, give, to_integer

_RINGS_AT = WORD
"""The bell is a word with the sleepers' bits, and one that counts how often it has rung."""
_EVERY_BIT = 0xFFFFFFFF

save_thread = external("PyEval_SaveThread", 0)
restore_thread = external("PyEval_RestoreThread", 1)


@compiled
def _bit(rank: int) -> int:
    return 1 << (rank & 31)


@compiled
def _ring(bell: int, bits: int) -> None:
    if load_acquire(bell) & bits:
        fetch_and(bell, ~bits)
        fetch_add(bell + _RINGS_AT, 1)
        futex_wake(bell + _RINGS_AT, bits)


@compiled
def wake_at(word: int) -> None:
    """`wake`, for the peer whose `Segment.bell_of` is `word`."""
    _ring(word & -LINE, _bit(word))


@compiled
def wake(host: Host, peer: int) -> None:
    """Call after a store that `peer` may be waiting for."""
    _ring(host.bell, _bit(peer))


@compiled
def wake_all(host: Host) -> None:
    _ring(host.bell, _EVERY_BIT)


@compiled
def arm(host: Host) -> int:
    """Ask to be woken. Returns the ticket for `sleep`."""
    ticket = load_acquire(host.bell + _RINGS_AT)
    fetch_or(host.bell, _bit(host.rank))
    return ticket


@compiled
def sleep(host: Host, ticket: int, deadline: int) -> None:
    futex_wait(host.bell + _RINGS_AT, ticket, deadline, _bit(host.rank))


@entry
def arm_bell(self: int, arguments: int, count: int) -> int:
    """() -> ticket"""
    host = as_host(data_of(self))
    return from_integer(0 if host.closed else arm(host))


@entry
def await_bell(self: int, arguments: int, count: int) -> int:
    """(ticket, deadline in nanoseconds). The kernel comes to no harm if the bell is unmapped."""
    host = as_host(data_of(self))
    ticket, deadline = to_integer(load(arguments, 0)), to_integer(load(arguments, 1))
    thread = save_thread()
    sleep(host, ticket, deadline)
    restore_thread(thread)
    return give(host.none)
