"""Beginning a small asynchronous call on the caller's thread, which often ends it too.

The rank offers its data and raises its flag, after which the others can finish without it. If
they come within a few microseconds, so does it. If not, the call is queued, and finds its offer
made when its turn comes.
"""

from ....transport.state import HAS_WAITED
from ..records import Frame, Host
from ..schedules import IN_ONE_STEP, Plan
from .doorbell import wake_all
from .language import compiled, entry
from .machine import load, load_acquire, nanoseconds, relax, store
from .python_api import as_host, data_of, from_integer
from .staged import offer
from .steps import SIGNATURE, header, neighbour, raise_flag
from .waiting import KEEP_GIL_BYTES, as_frame, goes_on_spinning, new_frame


@compiled
def takes_one_meeting(host: Host, plan: Plan, block: int) -> bool:
    """Whether a peer needs nothing of this rank after its flag."""
    if plan.program or plan.large or host.radix or plan.algorithm != IN_ONE_STEP:
        return False
    return block <= plan.chunk and block * host.size <= 2 * KEEP_GIL_BYTES


@compiled
def begin_short_wait(host: Host, frame: Frame) -> None:
    if load(host.state, HAS_WAITED):
        frame.since = nanoseconds() + host.courtesy


@compiled
def end_short_wait(host: Host, have_come: bool) -> bool:
    if not have_come:
        store(host.state, HAS_WAITED, 0)
    return have_come


@compiled
def _all_agree(host: Host, frame: Frame, spins: bool) -> bool:
    for distance in range(1, host.size):
        theirs = header(host, neighbour(host, distance), host.step)
        while load_acquire(theirs) != host.step:
            if not (spins and goes_on_spinning(frame)):
                return False
            relax()
        if load(theirs, SIGNATURE) != host.offered:
            return False
    return True


@compiled
def offer_early(host: Host, plan: Plan, x: int) -> bool:
    """Returns whether the plan can now run to its end without waiting."""
    frame = as_frame(new_frame())
    frame.x = x
    offer(host, frame, plan, 0)
    raise_flag(host, plan.signature)
    host.offered = plan.signature
    begin_short_wait(host, frame)
    if end_short_wait(host, _all_agree(host, frame, host.spins != 0)):
        return True
    wake_all(host)  # Others may be asleep, and have only this rank to wait for.
    return False


@entry
def is_offer_met(self: int, arguments: int, count: int) -> int:
    host = as_host(data_of(self))
    is_open = host.offered != 0 and not (host.closed or host.busy)
    return from_integer(is_open and _all_agree(host, as_frame(new_frame()), False))
