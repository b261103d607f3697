"""Repeating a call that was taught with the very same shapes."""

from ....rings.state import CALLS, HISTORY, HISTORY_LENGTH
from ....rings.state import DISAGREED as MET_IN_VAIN
from ..records import NOBODY, Host, Lesson, Plan
from .collectives import run_plan
from .language import compiled, view_as
from .machine import load, store
from .python_api import contiguous, decref, give, hand_over, place_for, start_of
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
def repeat(host: Host, lesson: Lesson, given: int, out: int) -> int:
    place = place_for(host, out, lesson.make)
    x = give(host.none) if lesson.x_bytes == NOBODY else contiguous(host, given)
    if x != 0 and place != 0 and _lie_well(lesson, start_of(host, x), start_of(host, place)):
        plan = as_plan(lesson.plan)
        enter(host, plan.signature)
        answer = answer_of(host, plan, x, place, out)
    else:
        answer = give(host.miss)
    decref(x)
    decref(place)
    return answer
