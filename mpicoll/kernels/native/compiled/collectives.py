"""Running a collective's plan, by the method that suits its size and arrays."""

from ..records import PULLED, STAGED, STREAMED, Frame, Host, Plan
from .announcing import all_mapped, announce, any_overwritten, chosen_method
from .direct import fold_and_push, fold_mapped, pull
from .interpreter import run_program
from .language import compiled, entry
from .machine import finish_streaming, load, nanoseconds
from .python_api import as_host, data_of, from_integer, give, start_of
from .staged import in_one_step, in_slices
from .steps import AGREED, DISAGREED, RAISED, as_plan, meet
from .tuning import propose, record, usable_methods
from .waiting import KEEP_GIL_BYTES, as_frame, begin_collective, hold_gil, new_frame, release_gil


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
def run_plan(host: Host, plan: Plan, x: int, out: int) -> int:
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
    x, out = start_of(host, load(arguments, 1)), start_of(host, load(arguments, 2))
    outcome = run_plan(host, as_plan(data_of(load(arguments, 0))), x, out)
    return 0 if outcome == RAISED else from_integer(outcome == AGREED)
