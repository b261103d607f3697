"""Collectives on private arrays, copied through the segment a chunk at a time.

The first chunk travels with the signature, and nothing is written to `out` before they agree.
"""

from ..records import BOARD, LANE, LINE, NOTE_BYTES, Frame, Host
from ..schedules import Plan
from .folding import deliver, fold, fold_subtree
from .interleaved import copy_part
from .language import compiled
from .machine import copy, store
from .publishing import publish
from .steps import (
    AGREED,
    PART_BYTES,
    as_part,
    await_flags,
    inbox,
    meet,
    neighbour,
    outbox,
    raise_flag,
)
from .tree import ask_parent, hand_down, hear_children, verdict_of


@compiled
def offer(host: Host, frame: Frame, plan: Plan, start: int) -> None:
    for distance in range(1, host.size):
        peer = neighbour(host, distance)
        part = as_part(plan.parts + peer * PART_BYTES)
        nbytes = min(part.send_bytes - start, plan.chunk)
        if nbytes > 0:
            target = outbox(host, plan.via, peer)
            if plan.x_pieces:
                copy_part(frame, plan, part, target, 0, start, nbytes)
            else:
                reader, source = peer if plan.via == LANE else host.rank, frame.x + part.send_start
                publish(host, plan.traffic, reader, target, source + start, nbytes)
            if plan.via != LANE:
                return


@compiled
def _collect(host: Host, frame: Frame, plan: Plan, peer: int, start: int, streamed: bool) -> None:
    part = as_part(plan.parts + peer * PART_BYTES)
    nbytes = min(part.receive_bytes - start, plan.chunk)
    if nbytes > 0 and plan.x_pieces:
        source = 0 if peer == host.rank else inbox(host, plan.via, peer)
        copy_part(frame, plan, part, 0, source, start, nbytes)
    elif nbytes > 0:
        own = frame.x + part.send_start + start
        source = own if peer == host.rank else inbox(host, plan.via, peer)
        deliver(frame.out + part.receive_start + start, source, nbytes, streamed)


@compiled
def _fold_inboxes(
    host: Host, plan: Plan, via: int, own: int, nbytes: int, target: int, second: int
) -> None:
    for peer in range(host.size):
        store(host.sources, peer, own if peer == host.rank else inbox(host, via, peer))
    fold(host, plan, nbytes, target, second)


@compiled
def in_one_step(host: Host, frame: Frame, plan: Plan, streamed: bool) -> int:
    """Each rank gets its part of each chunk from every other, and keeps or reduces them."""
    own, reduced = as_part(plan.parts + host.rank * PART_BYTES), as_part(plan.parts).receive_bytes
    start = 0
    while True:
        if host.offered == 0:
            offer(host, frame, plan, start)
            raise_flag(host, plan.signature)
        host.offered = 0
        # In a large call the ranks have agreed already, so the wait can be put to use.
        if plan.large and plan.pair == 0:
            _collect(host, frame, plan, host.rank, start, streamed)
        outcome = await_flags(host, frame, plan.signature)
        if outcome != AGREED:
            return outcome
        host.turn += plan.via == LANE
        if plan.pair == 0:
            for distance in range(1 if plan.large else 0, host.size):
                _collect(host, frame, plan, neighbour(host, distance), start, streamed)
        elif reduced > start:
            nbytes, target = min(reduced - start, plan.chunk), frame.out + start
            source = frame.x + own.send_start + start
            _fold_inboxes(host, plan, plan.via, source, nbytes, target, target)
        start += plan.chunk
        if start >= plan.block:
            return AGREED


@compiled
def slice_width(nbytes: int, size: int) -> int:
    """The length of each rank's slice of `nbytes`, in whole cache lines."""
    return ((nbytes + size - 1) // size + LINE - 1) & -LINE


@compiled
def _offer_slices(host: Host, frame: Frame, plan: Plan, start: int) -> None:
    stop = min(start + plan.chunk * host.size, plan.block)
    width = slice_width(stop - start, host.size)
    for distance in range(1, host.size):
        peer = neighbour(host, distance)
        at = start + peer * width
        if at < stop:
            target = outbox(host, LANE, peer)
            publish(host, plan.traffic, peer, target, frame.x + at, min(stop - at, width))


@compiled
def _share_slice(
    host: Host, frame: Frame, plan: Plan, start: int, nbytes: int, streamed: bool
) -> None:
    """Reduce this rank's slice, and leave it in one place for all that want it."""
    is_helper = plan.to_root != 0 and host.rank != plan.root
    # One pass writes both the result and that place: on two ranks, the very lane that it reads.
    shared, target = outbox(host, plan.via, neighbour(host, 1)), frame.out + start
    second = shared if is_helper or streamed else target
    _fold_inboxes(host, plan, LANE, frame.x + start, nbytes, shared, second)
    if streamed and not is_helper:
        deliver(target, shared, nbytes, True)


@compiled
def in_slices(host: Host, frame: Frame, plan: Plan, streamed: bool) -> int:
    """Each rank reduces one slice of each chunk for all, so its work is the same for any count."""
    start, is_offered = 0, False
    while start < plan.block:
        stop = min(start + plan.chunk * host.size, plan.block)
        width = slice_width(stop - start, host.size)
        if not is_offered:
            _offer_slices(host, frame, plan, start)
            outcome = meet(host, frame, plan.signature)
            if outcome != AGREED:
                return outcome
            host.turn += 1
        at = start + host.rank * width
        if at < stop:
            _share_slice(host, frame, plan, at, min(stop - at, width), streamed)
        # Where the results lie on the boards, the lanes can take the next chunk to this meeting.
        is_offered = plan.via == BOARD and stop < plan.block
        if is_offered:
            _offer_slices(host, frame, plan, stop)
        outcome = meet(host, frame, plan.signature)
        if outcome != AGREED:
            return outcome
        host.turn += is_offered or plan.via == LANE
        if plan.to_root == 0 or host.rank == plan.root:
            for distance in range(1, host.size):
                peer = neighbour(host, distance)
                at = start + peer * width
                if at < stop:
                    source = inbox(host, plan.via, peer)
                    deliver(frame.out + at, source, min(stop - at, width), streamed)
        start = stop
    return AGREED


@compiled
def up_the_tree(host: Host, frame: Frame, plan: Plan) -> int:
    """Reduce at most a tile in one meeting, whose reports carry partial results."""
    raise_flag(host, plan.signature)
    outcome = hear_children(host, frame, plan.signature)
    if outcome == AGREED:
        fold_subtree(host, plan, frame.x)
    outcome = ask_parent(host, frame, plan.signature, outcome)
    result = verdict_of(host, host.parent) + NOTE_BYTES
    if outcome == AGREED and host.rank != 0 and host.child_count:
        copy(verdict_of(host, host.rank) + NOTE_BYTES, result, plan.block)
    if hand_down(host, outcome) == AGREED and (plan.to_root == 0 or host.rank == plan.root):
        copy(frame.out, result, plan.block)
    return outcome
