"""One order of launches for all rings, on all ranks.

The vendors' kernels wait for their peers, so two processes that launch on two communicators in
different orders can deadlock, as can two threads that launch at once. Each ring has its own thread,
and ranks need not start the calls of different rings in one order. So a process has one launch
lock, and a ring launches only while all its ranks hold theirs.

Taking locks in several processes could itself deadlock. As in the wait-die scheme of databases, a
ring waits only for one of lower priority. Otherwise all its ranks let go, and try again.
"""

import threading
import time

import numpy as np

from ...backend import Call, Group
from ...collectives import ALLREDUCE
from ...transport.waiting import Backoff

Priority = tuple[int, int]
"""When a ring first had to give way, and its id. The lower comes first."""

_NEVER = 1 << 62
_INT64 = np.dtype(np.int64)

_lock = threading.Lock()
_contenders: dict[object, Priority] = {}
_holder: object = None


def try_lock(holder: object) -> bool:
    """Take the launch lock if no ring has or wants it. For messages, which have another way."""
    global _holder
    with _lock:
        if _holder is None and not _contenders:
            _holder = holder
        return _holder is holder


def unlock(holder: object) -> None:
    global _holder
    with _lock:
        _contenders.pop(holder, None)
        if _holder is holder:
            _holder = None


class LaunchLock:
    """`with` it, this ring may launch. Entering is collective, once the ranks are in one call."""

    def __init__(self, group: Group, ring_id: int) -> None:
        self._group, self._ring_id = group, ring_id
        parts = (slice(0, 2),) * group.size
        self._vote = Call(ALLREDUCE, _INT64, "min", 0, parts, parts, 2, 1)

    def __enter__(self) -> None:
        since, backoff, votes = _NEVER, Backoff(), np.empty(2, _INT64)
        try:
            while True:
                if not self._contend(priority := (since, self._ring_id)):
                    self._group.wait(lambda: self._contend(priority))
                mine = np.array([_holder is self, time.time_ns()], _INT64)
                self._group.run_on_host(self._vote, mine, votes)
                if votes[0]:
                    return
                unlock(self)
                since = min(since, int(votes[1]))
                backoff.idle("a wait for another ring's launch")
        except BaseException:
            unlock(self)
            raise

    def __exit__(self, *exception: object) -> None:
        unlock(self)

    def _contend(self, priority: Priority) -> bool:
        """Take the lock, or give way. False while it is neither."""
        global _holder
        with _lock:
            _contenders[self] = priority
            if min(_contenders.values()) < priority:
                return True
            if _holder is None:
                _holder = self
            return _holder is self
