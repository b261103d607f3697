"""Pairing messages with receives, oldest first. Part of the engine, see `transfers`.

Both wait in buckets by source and tag, each a circular list, so that a match is quick however
many are waiting.
"""

from .layouts import FORM, FORTRAN, OFFER, PICKLE
from .primitives import (
    allocate,
    as_peer,
    as_transfer,
    copy,
    handle_of,
    load,
    new_transfer,
    peer_of,
    release,
    retain,
    store,
    unpack,
)
from .transfers import (
    ANY,
    ANY_ARRAY,
    ANYTHING,
    ARRIVAL,
    BUCKETS,
    DONE,
    MATCHED,
    MISFIT,
    NO_MEMORY,
    POSTED,
    PROBE,
    RECEIVE,
    WITHDRAWN,
    Box,
    Handle,
    Slots,
    Transfer,
)

_BOOKKEEPING_BYTES = 512


def _bucket(peer: int, tag: int) -> int:
    if peer == ANY or tag == ANY:
        return BUCKETS
    folded = tag ^ (tag >> 32)
    return (peer * 37 + (folded ^ (folded >> 7) ^ (folded >> 14) ^ (folded >> 21))) & (BUCKETS - 1)


def _file(buckets: Slots, transfer: Transfer) -> None:
    bucket, handle = _bucket(transfer.peer, transfer.tag), handle_of(transfer)
    first = load(buckets, bucket)
    if first == 0:
        transfer.next = transfer.previous = handle
    else:
        transfer.next, transfer.previous = first, as_transfer(first).previous
        as_transfer(transfer.previous).next = handle
        as_transfer(first).previous = handle
    if first == 0 or transfer.order < as_transfer(first).order:
        store(buckets, bucket, handle)


def _unfile(buckets: Slots, transfer: Transfer) -> None:
    bucket, handle = _bucket(transfer.peer, transfer.tag), handle_of(transfer)
    if load(buckets, bucket) == handle:
        store(buckets, bucket, 0 if transfer.next == handle else transfer.next)
    as_transfer(transfer.previous).next = transfer.next
    as_transfer(transfer.next).previous = transfer.previous
    transfer.next = transfer.previous = 0


def _tags_match(first: int, second: int) -> bool:
    return first == second or (first == ANY and second >= 0) or (second == ANY and first >= 0)


def _older_match(best: Handle, first: Handle, peer: int, tag: int) -> Handle:
    """The oldest match in the bucket that starts with `first`, unless `best` is older."""
    handle = first
    while handle != 0:
        each = as_transfer(handle)
        if best != 0 and as_transfer(best).order < each.order:
            break
        if (each.peer == peer or each.peer == ANY or peer == ANY) and _tags_match(each.tag, tag):
            return handle
        handle = 0 if each.next == first else each.next
    return best


def _count(box: Box, receive: Transfer, change: int) -> None:
    if receive.peer == ANY:
        box.wildcards += change
    else:
        as_peer(peer_of(box, receive.peer)).receives += change


def finish(box: Box, transfer: Transfer, stage: int) -> None:
    """End a call. It is let go of later, as that can run finalizers."""
    if transfer.kind == RECEIVE or transfer.kind == PROBE:
        _count(box, transfer, -1)
    if transfer.unpacks and stage == DONE and not transfer.watched:
        unpack(transfer)
    transfer.stage, transfer.later = stage, box.spent
    box.spent = handle_of(transfer)
    box.under_way -= 1


def _fits(receive: Transfer, layout: int, nbytes: int) -> bool:
    wanted = receive.layout
    if wanted == ANYTHING:
        return True
    if wanted == PICKLE or layout == PICKLE:
        return wanted == layout
    if wanted == ANY_ARRAY or layout & FORM == OFFER:
        return True
    return layout & ~(FORM | FORTRAN) == wanted & ~FORTRAN and nbytes == receive.nbytes


def _pair(box: Box, receive: Transfer, peer: int, tag: int, layout: int, nbytes: int) -> bool:
    """Whether `receive` takes the message. A probe or a misfit ends and leaves it."""
    fits, order = _fits(receive, layout, nbytes), receive.layout & FORTRAN if receive.placed else 0
    _count(box, receive, -1)
    receive.peer, receive.tag, receive.layout, receive.nbytes = peer, tag, layout, nbytes
    _count(box, receive, 1)
    if receive.kind == PROBE or not fits:
        finish(box, receive, DONE if fits else MISFIT)
        return False
    # Python has to answer an offer, or put the bytes in order.
    if layout & FORM == OFFER or layout & FORTRAN != order:
        receive.placed, receive.watched = 0, 1
    receive.stage = MATCHED
    return True


def admit(box: Box, peer: int, tag: int, layout: int, nbytes: int, is_oldest: bool) -> Handle:
    """Match a message that has begun to come. Returns its receive, or else a new arrival."""
    while True:
        found = _older_match(0, load(box.posted, _bucket(peer, tag)), peer, tag)
        found = _older_match(found, load(box.posted, BUCKETS), peer, tag)
        if found == 0:
            break
        _unfile(box.posted, as_transfer(found))
        if _pair(box, as_transfer(found), peer, tag, layout, nbytes):
            return found
    found = new_transfer(box)
    if found == 0:
        box.error = NO_MEMORY
        return 0
    arrival = as_transfer(retain(found))
    box.order += 1
    arrival.kind, arrival.order = ARRIVAL, -box.order if is_oldest else box.order
    arrival.peer, arrival.tag, arrival.layout, arrival.nbytes = peer, tag, layout, nbytes
    _file(box.unclaimed, arrival)
    box.unclaimed_count += 1
    return found


def place(box: Box, transfer: Transfer) -> bool:
    """See to it that the bytes of a receive or an arrival have somewhere to go."""
    if transfer.placed:
        return True
    if transfer.partner != 0 and as_transfer(transfer.partner).placed:
        transfer.address = as_transfer(transfer.partner).address
    elif not allocate(box, transfer):
        box.error = NO_MEMORY
        return False
    elif transfer.kind == ARRIVAL and transfer.partner == 0:
        transfer.held = transfer.nbytes + _BOOKKEEPING_BYTES
        box.held += transfer.held
    transfer.placed = 1
    return True


def _hand_over(box: Box, arrival: Transfer, receive: Transfer) -> None:
    if not receive.placed:
        receive.data = retain(arrival.data)
    elif receive.address != arrival.address:
        copy(receive.address, arrival.address, arrival.nbytes)
    finish(box, receive, DONE)


def complete(box: Box, transfer: Transfer) -> None:
    """All bytes of what `admit` returned have come."""
    if transfer.kind == RECEIVE:
        finish(box, transfer, DONE)
        return
    transfer.stage = DONE
    if transfer.partner != 0:
        _hand_over(box, transfer, as_transfer(transfer.partner))
    release(handle_of(transfer))


def admit_whole(
    box: Box, peer: int, tag: int, layout: int, nbytes: int, address: int, is_oldest: bool
) -> None:
    """Match a message whose bytes are at `address`, and copy them."""
    found = admit(box, peer, tag, layout, nbytes, is_oldest)
    if found != 0 and place(box, as_transfer(found)):
        copy(as_transfer(found).address, address, nbytes)
        complete(box, as_transfer(found))


def forget(box: Box, arrival: Transfer) -> None:
    """Take an arrival off the unclaimed ones."""
    _unfile(box.unclaimed, arrival)
    box.unclaimed_count -= 1
    box.held -= arrival.held
    release(handle_of(arrival))


def _oldest_arrival(box: Box, peer: int, tag: int) -> Handle:
    if box.unclaimed_count == 0:
        return 0
    bucket = _bucket(peer, tag)
    if bucket != BUCKETS:
        return _older_match(0, load(box.unclaimed, bucket), peer, tag)
    found = 0
    for each in range(BUCKETS):
        first = load(box.unclaimed, each)
        if first != 0:
            found = _older_match(found, first, peer, tag)
    return found


def ask(box: Box, receive: Transfer) -> None:
    """Post a receive or a probe."""
    _count(box, receive, 1)
    found = _oldest_arrival(box, receive.peer, receive.tag)
    if found == 0:
        box.order += 1
        receive.order = box.order
        _file(box.posted, receive)
        return
    arrival = as_transfer(found)
    if _pair(box, receive, arrival.peer, arrival.tag, arrival.layout, arrival.nbytes):
        if arrival.stage == DONE:
            _hand_over(box, arrival, receive)
        else:
            arrival.partner = handle_of(receive)
        forget(box, arrival)


def unask(box: Box, transfer: Transfer) -> bool:
    """Take back a receive or a probe, unless it has been matched."""
    if transfer.stage != POSTED or transfer.next == 0:
        return False
    _unfile(box.posted, transfer)
    finish(box, transfer, WITHDRAWN)
    return True
