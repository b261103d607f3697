"""Repeating a call that was taught with the very same shapes."""

from ....transport.state import CALLS, HISTORY, HISTORY_LENGTH
from ....transport.state import DISAGREED as MET_IN_VAIN
from ..records import NOBODY, Host, Lesson, Plan
from .collectives import run_plan
from .language import compiled, view_as
from .machine import copy, load, store
from .python_api import (
    contiguous,
    data_of,
    decref,
    give,
    hand_over,
    make_result,
    place_for,
    start_of,
)
from .steps import AGREED, RAISED, as_plan

as_lesson = view_as(Lesson)


@compiled
def enter(host: Host, signature: int) -> None:
    """Count an agreement, as `Ring.enter` does."""
    calls = load(host.state, CALLS) + 1
    store(host.state, CALLS, calls)
    store(host.state, HISTORY + calls % HISTORY_LENGTH, signature)


@compiled
def are_apart(x: int, x_bytes: int, out: int, out_bytes: int) -> bool:
    return x == 0 or out == 0 or x + x_bytes <= out or out + out_bytes <= x


@compiled
def failure(host: Host, outcome: int) -> int:
    """What `replay` gives for a call that has not run."""
    if outcome == RAISED:
        return 0
    store(host.state, MET_IN_VAIN, 1)
    return give(host.miss)


@compiled
def answer_of(host: Host, plan: Plan, x: int, place: int, out: int) -> int:
    """Run `plan` on arrays that may be None. Returns a new reference to what `replay` gives."""
    outcome = run_plan(host, plan, start_of(host, x), start_of(host, place))
    if outcome == AGREED:
        return hand_over(host, place, out)
    if outcome == RAISED and plan.program:
        # Never freed, because MPI may still be working on them.
        give(x)
        give(place)
    return failure(host, outcome)


@compiled
def _lie_well(lesson: Lesson, x: int, out: int) -> bool:
    """Whether the arrays are apart, or overlap in just the way that the collective allows."""
    if are_apart(x, lesson.x_bytes, out, lesson.out_bytes):
        return True
    return lesson.can_overlap != 0 and out - x == lesson.in_place_offset


@compiled
def _transpose(target: int, source: int, rows: int, columns: int, nbytes: int) -> None:
    """Copy a matrix of `nbytes`, in all, that has this shape in `source`."""
    piece = nbytes // (rows * columns)
    for row in range(rows):
        for column in range(columns):
            copy(target + (column * rows + row) * piece, source, piece)
            source += piece


@compiled
def _regrouped(host: Host, lesson: Lesson, x: int, place: int, out: int, spare: int) -> int:
    plan = as_plan(lesson.plan)
    if lesson.splits:
        _transpose(data_of(spare), data_of(x), lesson.outer, host.ring_size, lesson.x_bytes)
        return answer_of(host, plan, spare, place, out)
    answer = answer_of(host, plan, x, spare, host.none)
    if answer != spare:
        return answer
    decref(answer)
    _transpose(data_of(place), data_of(spare), host.ring_size, lesson.outer, lesson.out_bytes)
    return hand_over(host, place, out)


@compiled
def repeat(host: Host, lesson: Lesson, given: int, out: int) -> int:
    place = place_for(host, out, lesson.make)
    x = give(host.none) if lesson.x_bytes == NOBODY else contiguous(host, given)
    spare = make_result(lesson.make_spare) if lesson.make_spare else 0
    is_ready = x != 0 and place != 0 and (spare != 0 or lesson.make_spare == 0)
    if is_ready and _lie_well(lesson, start_of(host, x), start_of(host, place)):
        plan = as_plan(lesson.plan)
        enter(host, plan.signature)
        if spare:
            answer = _regrouped(host, lesson, x, place, out, spare)
        else:
            answer = answer_of(host, plan, x, place, out)
    else:
        answer = give(host.miss)
    if spare:
        decref(spare)
    decref(x)
    decref(place)
    return answer
