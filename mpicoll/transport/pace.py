"""Spacing out a chore of a waiting rank, so that it takes little of a core."""

import time

IDLE_SHARE = 0.01
"""How much of a core each chore may take, however much there is to do."""
_LONGEST_REST = 2.0
"""Chores notice lost ranks, and may run the program's callbacks, which can take any time."""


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
