"""The ranks advance in steps: each writes, raises its flag, waits for all flags, and reads.

A rank cannot be two steps ahead of another, so headers and boards come in alternating pairs. Two
ranks share two lanes, and swap them in each agreed step that uses them: a rank writes into the one
that it last read, which is already in its cache.
"""

import ctypes

from ..records import (
    AGREED,
    BOARD,
    DISAGREED,
    HEADER,
    HEADER_BYTES,
    HEADER_PLACES,
    NOTE_BYTES,
    RAISED,
    Frame,
    Host,
)
from ..schedules import Part, Plan
from .doorbell import wake_all
from .language import compiled, view_as
from .machine import load, load_acquire, store, store_release
from .tree import ask_parent, hand_down, hear_children
from .waiting import end_wait, linger, pause_briefly

SIGNATURE = 1
PART_BYTES = ctypes.sizeof(Part)

as_plan = view_as(Plan)
as_part = view_as(Part)


@compiled
def header(host: Host, rank: int, step: int) -> int:
    place = 2 * (rank & (HEADER_PLACES - 1)) + (step & 1)
    return host.headers + rank * host.rank_bytes + place * HEADER_BYTES


@compiled
def _place(host: Host, via: int, sender: int, receiver: int, ago: int) -> int:
    if via == HEADER:
        return header(host, sender, host.step - ago) + NOTE_BYTES
    if via == BOARD:
        return host.boards + sender * host.rank_bytes + ((host.step - ago) & 1) * host.board_bytes
    owner, other = (sender, receiver) if (host.turn - ago) & 1 else (receiver, sender)
    return host.lanes + owner * host.rank_bytes + (other - (other > owner)) * host.lane_stride


@compiled
def outbox(host: Host, via: int, peer: int) -> int:
    """Where to write for `peer` before the next meeting."""
    return _place(host, via, host.rank, peer, 0)


@compiled
def inbox(host: Host, via: int, peer: int) -> int:
    """Where `peer` wrote for this rank before the last meeting. Valid until the next."""
    return _place(host, via, peer, host.rank, 1)


@compiled
def neighbour(host: Host, distance: int) -> int:
    """Going round from itself, each rank visits the others in a different order."""
    peer = host.rank + distance
    return peer - host.size if peer >= host.size else peer


@compiled
def raise_flag(host: Host, signature: int) -> None:
    own = header(host, host.rank, host.step)
    store(own, SIGNATURE, signature)
    store_release(own, host.step)


@compiled
def await_flags(host: Host, frame: Frame, signature: int) -> int:
    """End the step. The outcome is the same on each rank, unless it is RAISED."""
    if host.radix:
        subtree = hear_children(host, frame, signature)
        return hand_down(host, ask_parent(host, frame, signature, subtree))
    step, outcome = host.step, AGREED
    for distance in range(1, host.size):
        theirs = header(host, neighbour(host, distance), step)
        while load_acquire(theirs) != step:
            if not (pause_briefly(host, frame) or linger(host, frame)):
                return RAISED
        if load(theirs, SIGNATURE) != signature:
            outcome = DISAGREED
    # Whoever came last is awake to get here.
    wake_all(host)
    end_wait(frame)
    host.step = step + 1
    return outcome


@compiled
def meet(host: Host, frame: Frame, signature: int) -> int:
    raise_flag(host, signature)
    return await_flags(host, frame, signature)
