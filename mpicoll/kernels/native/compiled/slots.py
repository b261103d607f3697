"""A large broadcast, through a circle of slots with no meeting for each chunk.

The slots are the root's boards and lanes, which are free between the meeting that announces the
call and the one that ends it. Each rank counts the slots that it has filled or emptied, so all
counts are equal between calls.
"""

from ..records import AGREED, RAISED, Frame, Host
from ..schedules import Plan
from .doorbell import wake, wake_all
from .folding import deliver
from .language import compiled
from .machine import load, store_release
from .publishing import publish
from .steps import PART_BYTES, as_part, neighbour
from .waiting import await_count


@compiled
def _progress_of(host: Host, rank: int) -> int:
    return host.progress + rank * host.rank_bytes


@compiled
def _await_readers(host: Host, frame: Frame, emptied: int) -> bool:
    for distance in range(1, host.size):
        if not await_count(host, frame, _progress_of(host, neighbour(host, distance)), emptied):
            return False
    return True


@compiled
def through_slots(host: Host, frame: Frame, plan: Plan, streamed: bool) -> int:
    own, root = _progress_of(host, host.rank), plan.root
    emptied = passed = load(own, 0)
    start = 0
    while start < plan.block:
        nbytes = min(plan.block - start, host.slot_bytes)
        slot = host.boards + root * host.rank_bytes + passed % host.slots * host.slot_bytes
        if host.rank == root:
            if passed == emptied + host.slots:
                # Room for half a round, so that the root seldom has to look at every reader.
                emptied = passed - host.slots // 2
                if not _await_readers(host, frame, emptied):
                    return RAISED
            publish(host, plan.traffic, root, slot, frame.x + start, nbytes)
            store_release(own, passed + 1)
            wake_all(host)
            if as_part(plan.parts + root * PART_BYTES).receive_bytes:
                deliver(frame.out + start, frame.x + start, nbytes, streamed)
        else:
            if not await_count(host, frame, _progress_of(host, root), passed + 1):
                return RAISED
            deliver(frame.out + start, slot, nbytes, streamed)
            store_release(own, passed + 1)
            wake(host, root)
        passed += 1
        start += nbytes
    return AGREED
