"""Choosing a large call's method by timing it, since all methods give the same bits.

Which one wins depends on the caches and on where the ranks sit, and that can change in mid-job.
Timings are kept for each collective and power of two in size.
"""

from ..records import METHODS, PULLED, STAGED, Host
from ..schedules import Plan
from .language import compiled
from .machine import load, store

_CALLS = METHODS
_ROUNDS_BETWEEN_TRIALS = 32


@compiled
def usable_methods(host: Host, plan: Plan) -> int:
    return plan.methods if host.can_pull else plan.methods & ~(1 << PULLED)


@compiled
def propose(host: Host, plan: Plan) -> int:
    methods, calls = usable_methods(host, plan), load(plan.timings, _CALLS)
    store(plan.timings, _CALLS, calls + 1)
    # The first method gets a second turn, as the very first calls pay for page faults.
    rounds = calls // plan.trial
    if rounds <= METHODS or rounds % _ROUNDS_BETWEEN_TRIALS == 0:
        on_trial = (rounds + 1) % METHODS
        if methods >> on_trial & 1:
            return on_trial
    best = STAGED
    for method in range(METHODS):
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
