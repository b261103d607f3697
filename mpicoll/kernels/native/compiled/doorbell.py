"""Sleeping until a peer has news, on one futex for the whole segment.

A rank arms the bell with its bit, polls once more, and sleeps unless the bell has rung since. A
peer that has stored its news looks at the bits without a fence, which would slow every call. So
the rank lets a turn of Python's pass between arming and polling, and each sleep has a deadline.
"""

from ..records import WORD, Host
from .language import compiled
from .machine import fetch_add, fetch_and, fetch_or, futex_wait, futex_wake, load_acquire

_RINGS_AT = WORD
"""The bell is a word with the sleepers' bits, and one that counts how often it has rung."""
_EVERY_BIT = 0xFFFFFFFF


@compiled
def _bit(rank: int) -> int:
    return 1 << (rank & 31)


@compiled
def _ring(host: Host, bits: int) -> None:
    if load_acquire(host.bell) & bits:
        fetch_and(host.bell, ~bits)
        fetch_add(host.bell + _RINGS_AT, 1)
        futex_wake(host.bell + _RINGS_AT, bits)


@compiled
def wake(host: Host, peer: int) -> None:
    """Call after a store that `peer` may be waiting for."""
    _ring(host, _bit(peer))


@compiled
def wake_all(host: Host) -> None:
    _ring(host, _EVERY_BIT)


@compiled
def arm(host: Host) -> int:
    """Ask to be woken. Returns the ticket for `sleep`."""
    ticket = load_acquire(host.bell + _RINGS_AT)
    fetch_or(host.bell, _bit(host.rank))
    return ticket


@compiled
def sleep(host: Host, ticket: int, deadline: int) -> None:
    futex_wait(host.bell + _RINGS_AT, ticket, deadline, _bit(host.rank))
