"""Running a collective's plan, by the method that suits its size and arrays."""

from ..records import LANE, PULLED, STAGED, STREAMED, Frame, Host
from ..schedules import (
    IN_ONE_STEP,
    IN_SLICES,
    THROUGH_SLOTS,
    UP_THE_TREE,
    Plan,
    Workspace,
)
from .announcing import all_mapped, announce, any_overwritten, chosen_method
from .direct import fold_and_push, fold_mapped, pull
from .interpreter import run_program
from .language import compiled, entry, view_as
from .machine import finish_streaming, load, nanoseconds
from .objects import field, item
from .python_api import (
    as_host,
    call_with,
    data_of,
    decref,
    from_integer,
    give,
    to_integer,
)
from .routing import size_class
from .slots import through_slots
from .staged import in_one_step, in_slices, up_the_tree
from .steps import AGREED, DISAGREED, RAISED, as_plan, meet
from .tuning import propose, record, usable_methods
from .waiting import (
    KEEP_GIL_BYTES,
    abandon,
    as_frame,
    begin_collective,
    hold_gil,
    in_python,
    new_frame,
    release_gil,
)

_PLANS, _PLAN_FOR = range(2)

as_workspace = view_as(Workspace)


@compiled
def _staged(host: Host, frame: Frame, plan: Plan, streamed: bool) -> int:
    if plan.algorithm == IN_ONE_STEP:
        return in_one_step(host, frame, plan, streamed)
    if plan.algorithm == IN_SLICES:
        return in_slices(host, frame, plan, streamed)
    if plan.algorithm == UP_THE_TREE:
        return up_the_tree(host, frame, plan)
    return through_slots(host, frame, plan, streamed)


@compiled
def _by_method(host: Host, frame: Frame, plan: Plan, method: int) -> int:
    if method == PULLED:
        outcome = pull(host, frame, plan, False)
        if outcome != DISAGREED:
            return outcome
        host.can_pull = 0
    outcome = _staged(host, frame, plan, method == STREAMED)
    finish_streaming()
    # One more meeting frees the slots, and makes a timing cover the slowest rank, as a pull's does.
    is_timed = usable_methods(host, plan) != 1 << STAGED
    if outcome != AGREED or not (is_timed or plan.algorithm == THROUGH_SLOTS):
        return outcome
    return meet(host, frame, plan.signature)


@compiled
def _large(host: Host, frame: Frame, plan: Plan) -> int:
    announce(host, frame, plan, propose(host, plan))
    release_gil(frame)
    outcome = meet(host, frame, plan.signature)
    if outcome != AGREED:
        return outcome
    host.turn += host.announced_via == LANE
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
def run_plan(host: Host, plan: Plan, x: int, out: int) -> int:
    frame = as_frame(new_frame())
    begin_collective(frame, x, out)
    host.busy = 1
    host.users += 1
    if host.offered != 0 and host.offered != plan.signature:
        in_python(host, frame, host.refuse_change)
        outcome = RAISED
    elif plan.program:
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


@compiled
def known_plan(schedule: int, block: int) -> int:
    """A borrowed reference to the words of the `Plan` for `block` bytes, or to None."""
    return item(field(schedule, _PLANS), size_class(block))


@compiled
def aim(work: Workspace, plan: Plan, signature: int, block: int) -> None:
    """Fit a plan to the call at hand."""
    plan.signature, plan.block, plan.parts = signature, block, work.parts
    plan.x_pieces, plan.x_stride, work.x_pieces = work.x_pieces, work.x_stride, 0
    plan.out_pieces, plan.out_stride = work.out_pieces, work.out_stride


@compiled
def run_schedule(
    work: Workspace, host: Host, schedule: int, signature: int, block: int, x: int, out: int
) -> int:
    """Run the parts at `work.parts` on arrays, either of which may be 0."""
    words = give(known_plan(schedule, block))
    if words == host.none:
        decref(words)
        length = from_integer(block)
        words = call_with(field(schedule, _PLAN_FOR), length) if length else 0
        decref(length)
        if words == 0:
            abandon(host)
            return RAISED
    plan = as_plan(data_of(words))
    aim(work, plan, signature, block)
    outcome = run_plan(host, plan, data_of(x) if x else 0, data_of(out) if out else 0)
    if outcome == RAISED and plan.program:
        # Never freed, because MPI may still be working on them.
        give(x)
        give(out)
    decref(words)
    return outcome


@entry
def attempt(self: int, arguments: int, count: int) -> int:
    """(schedule, signature, block, x, out) -> whether the ranks agreed, or None if busy."""
    work = as_workspace(data_of(self))
    host = as_host(work.host)
    if host.busy or host.closed:
        return give(host.none)
    signature, block = to_integer(load(arguments, 1)), to_integer(load(arguments, 2))
    x, out = load(arguments, 3), load(arguments, 4)
    x, out = 0 if x == host.none else x, 0 if out == host.none else out
    outcome = run_schedule(work, host, load(arguments, 0), signature, block, x, out)
    return 0 if outcome == RAISED else from_integer(outcome == AGREED)


@entry
def agree(self: int, arguments: int, count: int) -> int:
    """(a barrier's plan, signature) -> as `attempt`."""
    host, plan = as_host(data_of(self)), as_plan(data_of(load(arguments, 0)))
    if host.busy or host.closed:
        return give(host.none)
    plan.signature = to_integer(load(arguments, 1))
    outcome = run_plan(host, plan, 0, 0)
    return 0 if outcome == RAISED else from_integer(outcome == AGREED)
