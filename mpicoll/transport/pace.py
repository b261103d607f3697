"""Spacing out the chores and turns of a waiting rank, so that they take little of a core."""

import time

IDLE_SHARE = 0.01
"""How much of a core each chore may take, however much there is to do."""
_LONGEST_REST = 2.0
"""Chores notice lost ranks, and may run the program's callbacks, which can take any time."""
LONG_WAIT = 1.0
_REST_SHARE, _LONGEST_THRIFT = 8, 0.25
"""Thrift adds at most this fraction of the wait so far, and at most these seconds."""


class Pace:
    """Goes by the thread's own CPU time, so that being descheduled does not put the chore off."""

    def __init__(self, shortest_rest: float = 0.0) -> None:
        self._shortest_rest = shortest_rest
        self._due = 0.0

    def begin(self) -> float | None:
        """What to give to `end`, or None if the chore is not due."""
        return time.thread_time() if time.monotonic() >= self._due else None

    def end(self, began: float) -> None:
        rest = (time.thread_time() - began) / IDLE_SHARE
        self._due = time.monotonic() + min(max(rest, self._shortest_rest), _LONGEST_REST)


class Thrift:
    """Holds a thread to a share of a core in a long wait, whatever its turns cost.

    It counts all of the thread's CPU time. On a busy virtual machine, waking up with cold caches
    makes a turn tens of times dearer than it is in a loop.
    """

    def __init__(self, share: float) -> None:
        self._share = share
        self._active = self._used = self._turn = 0.0

    def least_rest(self, active: float) -> float:
        """Call before each rest, with the time at which something last happened."""
        if (quiet := time.monotonic() - active) < LONG_WAIT:
            return 0.0
        before, self._used = self._used, time.thread_time()
        if active == self._active:
            self._turn += (self._used - before - self._turn) / 4
        self._active = active
        return min(self._turn / self._share, quiet / _REST_SHARE, _LONGEST_THRIFT)
