"""Choosing a large call's method by timing it, since all methods give the same bits.

Which one wins depends on the caches and on where the ranks sit, and that can change in mid-job.
Timings are kept for each collective and power of two in size: a call count, and each method's cost.
"""

from ..records import PULLED, STAGED, Host, Plan
from .language import compiled
from .machine import load, store

_METHODS = PULLED + 1
_CALLS = _METHODS
_TRIAL = 3
"""Calls in a row for a method on trial: the first pays for the cache contents of the last."""
_PERIOD = 96


@compiled
def usable_methods(host: Host, plan: Plan) -> int:
    return plan.methods if host.can_pull else plan.methods & ~(1 << PULLED)


@compiled
def propose(host: Host, plan: Plan) -> int:
    methods, calls = usable_methods(host, plan), load(plan.timings, _CALLS)
    store(plan.timings, _CALLS, calls + 1)
    if calls < _METHODS * _TRIAL:
        on_trial = calls // _TRIAL
    else:
        on_trial = calls // _PERIOD % _METHODS if calls % _PERIOD < _TRIAL else _METHODS
    if methods >> on_trial & 1:
        return on_trial
    best = STAGED
    for method in range(_METHODS):
        cost = load(plan.timings, method)
        if methods >> method & 1 and 0 < cost < load(plan.timings, best):
            best = method
    return best


@compiled
def record(plan: Plan, method: int, nanoseconds: int) -> None:
    cost, known = (nanoseconds << 16) // plan.block + 1, load(plan.timings, method)
    # Noise only ever adds time, so believe good news at once and bad news slowly.
    if 0 < known < cost:
        cost = known + (min(cost, 2 * known) - known) // 4
    store(plan.timings, method, cost)
