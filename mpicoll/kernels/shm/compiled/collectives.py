"""Running a collective: from a plan that Python hands over, or from a lesson that matches."""

from ....rings.state import CALLS, COMPILED, GATE, HISTORY, HISTORY_LENGTH
from ....rings.state import DISAGREED as MET_IN_VAIN
from ..records import NOBODY, PULLED, STAGED, STREAMED, Frame, Host, Lesson, Plan
from .announcing import all_mapped, announce, any_overwritten, chosen_method
from .direct import fold_and_push, fold_mapped, pull
from .interpreter import run_program
from .language import compiled, entry, view_as
from .machine import finish_streaming, load, mix, nanoseconds, store
from .python_api import (
    array_key,
    as_host,
    can_take_result,
    contiguous,
    data_of,
    decref,
    from_integer,
    give,
    look_up,
    make_result,
)
from .staged import in_one_step, in_slices
from .steps import AGREED, DISAGREED, RAISED, as_plan, meet
from .tuning import propose, record, usable_methods
from .waiting import KEEP_GIL_BYTES, as_frame, begin_collective, hold_gil, new_frame, release_gil

_COLLECTIVE, _X, _OUT, _OP, _ROOT, _AXIS = range(6)

as_lesson = view_as(Lesson)


@compiled
def _staged(host: Host, frame: Frame, plan: Plan, streamed: bool) -> int:
    if plan.in_slices:
        return in_slices(host, frame, plan, streamed)
    return in_one_step(host, frame, plan, streamed)


@compiled
def _by_method(host: Host, frame: Frame, plan: Plan, method: int) -> int:
    if method == PULLED:
        outcome = pull(host, frame, plan, False)
        if outcome != DISAGREED:
            return outcome
        host.can_pull = 0
    outcome = _staged(host, frame, plan, method == STREAMED)
    finish_streaming()
    if outcome != AGREED or usable_methods(host, plan) == 1 << STAGED:
        return outcome
    # So that the timing covers the slowest rank, as that of a pull does.
    return meet(host, frame, plan.signature)


@compiled
def _large(host: Host, frame: Frame, plan: Plan) -> int:
    announce(host, frame, plan, propose(host, plan))
    release_gil(frame)
    outcome = meet(host, frame, plan.signature)
    if outcome != AGREED:
        return outcome
    overwritten = any_overwritten(host)
    if all_mapped(host, plan, False):
        if plan.whole and all_mapped(host, plan, True):
            return fold_and_push(host, frame, plan)
        if not overwritten and plan.pair == 0:
            return pull(host, frame, plan, True)
        if not overwritten and (host.size == 2 or not plan.whole):
            return fold_mapped(host, frame, plan)
    method = chosen_method(host)
    if method == PULLED and overwritten:
        method = STAGED
    began = nanoseconds()
    outcome = _by_method(host, frame, plan, method)
    record(plan, method, nanoseconds() - began)
    return outcome


@compiled
def _run(host: Host, plan: Plan, x: int, out: int) -> int:
    frame = as_frame(new_frame())
    begin_collective(frame, x, out)
    host.busy = 1
    host.users += 1
    if plan.program:
        outcome = run_program(host, frame, plan)
    elif plan.large:
        outcome = _large(host, frame, plan)
    else:
        if plan.block >= KEEP_GIL_BYTES:
            release_gil(frame)
        outcome = _staged(host, frame, plan, False)
    hold_gil(frame)
    host.users -= 1
    host.busy = 0
    return outcome


@entry
def attempt(self: int, arguments: int, count: int) -> int:
    """(plan, x, out) -> 1 if the ranks agreed, 0 if not, None if the ring is not free."""
    host = as_host(data_of(self))
    if host.busy or host.closed:
        return give(host.none)
    x, out = load(arguments, _X), load(arguments, _OUT)
    x = 0 if x == host.none else data_of(x)
    out = 0 if out == host.none else data_of(out)
    outcome = _run(host, as_plan(data_of(load(arguments, 0))), x, out)
    return 0 if outcome == RAISED else from_integer(outcome == AGREED)


@compiled
def _call_key(host: Host, arguments: int) -> int:
    x, out = array_key(host, load(arguments, _X)), array_key(host, load(arguments, _OUT))
    if x == 0 or out == 0:
        return 0
    options = mix(mix(load(arguments, _COLLECTIVE), 0), load(arguments, _OP))
    options = mix(mix(options, load(arguments, _ROOT)), load(arguments, _AXIS))
    return mix(mix(options, x), out) | 2


@entry
def call_key(self: int, arguments: int, count: int) -> int:
    """The arguments of `replay` -> the key of their lesson, or 0 if they can have none."""
    return from_integer(_call_key(as_host(data_of(self)), arguments))


@compiled
def _lie_well(lesson: Lesson, x: int, out: int) -> bool:
    """Whether the arrays are apart, or overlap in just the way that the collective allows."""
    if x == 0 or out == 0 or x + lesson.x_bytes <= out or out + lesson.out_bytes <= x:
        return True
    return lesson.can_overlap != 0 and out - x == lesson.in_place_offset


@compiled
def _repeat(host: Host, lesson: Lesson, x: int, result: int) -> int:
    """Run `lesson` on arrays that may be None. Returns a new reference to what `replay` gives."""
    source = 0 if x == host.none else data_of(x)
    target = 0 if result == host.none else data_of(result)
    if not _lie_well(lesson, source, target):
        return give(host.miss)
    plan, calls = as_plan(lesson.plan), load(host.state, CALLS) + 1
    store(host.state, CALLS, calls)
    store(host.state, HISTORY + calls % HISTORY_LENGTH, plan.signature)
    outcome = _run(host, plan, source, target)
    if outcome == DISAGREED:
        store(host.state, MET_IN_VAIN, 1)
        return give(host.miss)
    if outcome == RAISED and plan.program:
        # Never freed, because MPI may still be working on them.
        give(x)
        give(result)
    return give(result) if outcome == AGREED else 0


@compiled
def _replay(host: Host, arguments: int) -> int:
    if host.busy or host.closed or load(host.state, MET_IN_VAIN):
        return give(host.miss)
    found = look_up(host.lessons, _call_key(host, arguments))
    if found == 0:
        return give(host.miss)
    lesson, out = as_lesson(found), load(arguments, _OUT)
    if lesson.make == 0:
        result = give(host.none)
    elif out == host.none:
        result = make_result(lesson.make)
    else:
        result = give(out) if can_take_result(out) else 0
    x = give(host.none) if lesson.x_bytes == NOBODY else contiguous(host, load(arguments, _X))
    answer = _repeat(host, lesson, x, result) if x != 0 and result != 0 else give(host.miss)
    decref(x)
    decref(result)
    return answer


@entry
def replay_in_turn(self: int, arguments: int, count: int) -> int:
    return _replay(as_host(data_of(self)), arguments)


@entry
def replay(self: int, arguments: int, count: int) -> int:
    host = as_host(data_of(self))
    if host.closed or load(host.state, GATE) or load(host.state, COMPILED):
        return give(host.miss)
    store(host.state, COMPILED, 1)
    answer = _replay(host, arguments)
    store(host.state, COMPILED, 0)
    return answer
