"""Repeating an uneven call with any numbers of rows.

The counts travel with the signature. Each rank then fills in a plan for itself, from a template
for the size of the longest part.
"""

from ....transport.state import NO_PLAN
from ..records import HEADER, LANE, Host, RowLesson
from .language import compiled, external, view_as
from .lessons import answer_of, are_apart, enter, failure
from .machine import load, store
from .python_api import (
    call_with,
    clear_error,
    contiguous,
    decref,
    from_integer,
    give,
    length_of,
    place_for,
    start_of,
    to_integer,
    type_of,
)
from .steps import AGREED, PART_BYTES, as_part, as_plan, inbox, meet, outbox
from .waiting import as_frame, begin_collective, hold_gil, new_frame

_ROWS, _LONGEST = range(2)

_size_of = external("PySequence_Size", 1)
_item_of = external("PySequence_GetItem", 2)
_set_item = external("PyList_SetItem", 3)
as_row_lesson = view_as(RowLesson)


@compiled
def _count_at(host: Host, counts: int, index: int) -> int:
    """Negative unless it is a plain int that can be a count."""
    item = _item_of(counts, index)
    count = to_integer(item) if type_of(item) == host.integer else -1
    decref(item)
    if count == -1:
        clear_error()
    return count


@compiled
def _share_out(host: Host, lesson: RowLesson, rows: int, counts: int) -> int:
    """Fill in the parts to send, in rows. Returns the longest, or -1 if `counts` do not fit."""
    if lesson.splits:
        is_sequence = type_of(counts) == host.list or type_of(counts) == host.tuple
        if not is_sequence or _size_of(counts) != host.size:
            return -1
    start = longest = 0
    for peer in range(host.size):
        count = _count_at(host, counts, peer) if lesson.splits else rows
        if not 0 <= count <= rows - start:
            return -1
        part = as_part(host.parts + peer * PART_BYTES)
        part.send_start, part.send_bytes = start, count
        longest = max(longest, count)
        start += count * lesson.splits
    return longest if start == rows * lesson.splits else -1


@compiled
def _meet_briefly(host: Host, signature: int) -> int:
    frame = as_frame(new_frame())
    begin_collective(frame, 0, 0)
    outcome = meet(host, frame, signature)
    hold_gil(frame)
    return outcome


@compiled
def _tell_counts(host: Host, via: int, longest: int) -> None:
    for peer in range(host.size):
        if peer != host.rank:
            store(
                outbox(host, via, peer), _ROWS, as_part(host.parts + peer * PART_BYTES).send_bytes
            )
            store(outbox(host, via, peer), _LONGEST, longest)


@compiled
def _hear_counts(host: Host, via: int, lesson: RowLesson, longest: int, tally: int) -> int:
    """Complete the parts, now in bytes. Returns how many rows this rank gets."""
    total = 0
    for peer in range(host.size):
        part = as_part(host.parts + peer * PART_BYTES)
        count = part.send_bytes
        if peer != host.rank:
            count = load(inbox(host, via, peer), _ROWS)
            longest = max(longest, load(inbox(host, via, peer), _LONGEST))
        if type_of(tally) == host.list:
            _set_item(tally, peer, from_integer(count))
        part.send_start *= lesson.row_bytes
        part.send_bytes *= lesson.row_bytes if lesson.receiver < 0 or lesson.receiver == peer else 0
        part.receive_start = total * lesson.row_bytes
        part.receive_bytes = count * lesson.row_bytes if lesson.make else 0
        total += count
    lesson.block = longest * lesson.row_bytes
    return total


@compiled
def _is_in_place(host: Host, lesson: RowLesson, x: int, out: int) -> bool:
    if lesson.splits == 0:
        return x - out == as_part(host.parts + host.rank * PART_BYTES).receive_start
    for peer in range(host.size):
        part = as_part(host.parts + peer * PART_BYTES)
        if part.send_bytes != part.receive_bytes:
            return False
    return x == out


@compiled
def _move_rows(host: Host, lesson: RowLesson, given: int, out: int, total: int) -> int:
    place = x = 0
    if lesson.make == 0 or out == host.none or length_of(out) == total:
        _set_item(lesson.shape, 0, from_integer(total))
        place = place_for(host, out, lesson.make)
    if place != 0:
        source, target = start_of(host, given), start_of(host, place)
        x_bytes = 0 if source == 0 else length_of(given) * lesson.row_bytes
        in_place = _is_in_place(host, lesson, source, target)
        if in_place or are_apart(source, x_bytes, target, total * lesson.row_bytes):
            x = give(given)
        else:
            x = call_with(host.copy, given)
    if x == 0:
        # The peers are about to run the call. This brings them along to the full path.
        clear_error()
        answer = failure(host, _meet_briefly(host, NO_PLAN))
    else:
        power = 0
        while 1 << power < lesson.block:
            power += 1
        plan = as_plan(load(lesson.templates, power))
        plan.signature, plan.block, plan.parts = lesson.signature, lesson.block, host.parts
        plan.root = lesson.root
        answer = answer_of(host, plan, x, place, out)
    decref(x)
    decref(place)
    return answer


@compiled
def repeat_rows(
    host: Host, lesson: RowLesson, given: int, out: int, counts: int, tally: int
) -> int:
    """`tally`, if it is a list, has an item for each rank, which becomes the rows from there."""
    x = give(host.none) if given == host.none else contiguous(host, given)
    longest = -1
    if x != 0:
        longest = _share_out(host, lesson, 0 if x == host.none else length_of(x), counts)
    if longest < 0:
        decref(x)
        return give(host.miss)
    via = HEADER if host.size == 2 else LANE
    host.busy = 1
    host.users += 1
    enter(host, lesson.signature)
    _tell_counts(host, via, longest)
    outcome = _meet_briefly(host, lesson.signature)
    if outcome == AGREED:
        answer = _move_rows(host, lesson, x, out, _hear_counts(host, via, lesson, longest, tally))
    else:
        answer = failure(host, outcome)
    host.users -= 1
    host.busy = 0
    decref(x)
    return answer
