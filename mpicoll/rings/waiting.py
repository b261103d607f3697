"""The one way a rank waits: politely, serving its messages, and never for ever."""

import ctypes
import sys
import time
from collections.abc import Callable, Sequence

from ..errors import CollectiveTimeoutError, PeerError
from . import state
from .mailbox import ANY, DRAIN_LIMIT, Pending, Receive
from .ring import Ring, serve

REPORT_AFTER = 60.0
_SPIN = 100e-6
_SLEEP_AFTER = 4e-3
_LONGEST_SLEEP = 10e-3
_LIVENESS_PERIOD = 0.25
_ANSWER_TIME = 0.5

# Through ctypes, because os.sched_yield keeps the GIL.
yield_core = ctypes.CDLL(None).sched_yield


class Backoff:
    """Idles for longer the longer nothing happens, so the delay it adds stays in proportion."""

    def __init__(self) -> None:
        self.since = self._active = time.monotonic()

    def restart(self) -> None:
        self.since = self._active = time.monotonic()

    def idle(self, activity: object) -> None:
        """Serve all rings once, and give up the core if that moved nothing."""
        began = time.monotonic()
        if serve(activity):
            self._active = began
            return
        quiet = began - self._active
        if quiet < _SLEEP_AFTER:
            yield_core()
        else:
            # With very many rings, serving them is itself the cost to keep small.
            longest = min(max(_LONGEST_SLEEP, 40 * (time.monotonic() - began)), 0.25)
            time.sleep(min(quiet / 32, longest))


class Wait(Backoff):
    """Waiting for other ranks in a collective."""

    def __init__(self, ring: Ring, missing: Callable[[], Sequence[int]] | None = None) -> None:
        """`missing` gives the ranks that hold this one up, where that is known."""
        super().__init__()
        self.ring = ring
        self._missing = missing or (lambda: ring.others)
        self._checked = self.since
        self._asked: float | None = None
        self._reported = False

    def __str__(self) -> str:
        return f"{(self.ring.last_calls() or ['start-up'])[-1]} on ring {self.ring.ring_id}"

    def restart(self) -> None:
        super().restart()
        self._asked, self._reported = None, False

    def until(self, done: Callable[[], bool]) -> None:
        while not done():
            self.pause()

    def pause(self) -> None:
        """Call between polls. Raises, and breaks the ring, once waiting is in vain."""
        if time.monotonic() - self.since >= _SPIN:
            self.linger()
        elif self.ring.family.crowded:
            yield_core()

    def linger(self) -> None:
        """`pause`, for a caller that has done its own spinning."""
        try:
            self.idle(self)
        except BaseException as error:
            self.ring.fail(error)
            raise
        self.check()

    def check(self) -> None:
        """Raise, and break the ring, if waiting is in vain."""
        try:
            self.ring.check()
            if gone := self._gone():
                raise PeerError(
                    f"{self}: {self.ring.name(*gone)} left the ring (closed it or exited) while "
                    f"{self.ring.name(self.ring.rank)} was waiting for it"
                )
            now = time.monotonic()
            if now - self._checked >= _LIVENESS_PERIOD:
                self._checked = now
                self._check_alive()
            self._check_time(now)
        except BaseException as error:
            self.ring.fail(error)
            raise

    def _gone(self) -> list[int]:
        calls = self.ring.state[state.CALLS]
        return [rank for rank, farewell in tuple(self.ring.left.items()) if farewell.calls < calls]

    def _is_here(self, calls: int) -> bool:
        """Whether a rank that answers after entering `calls` agreements is not at fault."""
        return calls >= self.ring.state[state.CALLS]

    def _check_alive(self) -> None:
        ring = self.ring
        dead = [
            rank
            for rank in self._missing()
            if rank not in ring.left and ring.family.processes[ring.members[rank].rank].has_died()
        ]
        if dead:
            raise PeerError(f"{self}: {ring.name(*dead)} died (its process is gone)")

    def _check_time(self, now: float) -> None:
        ring, waited = self.ring, now - self.since
        expired = ring.timeout is not None and waited >= ring.timeout
        if not expired and (self._reported or waited < REPORT_AFTER):
            return
        if self._asked is None:
            self._asked = now
            ring.ask(self._missing())
        elif now - self._asked >= _ANSWER_TIME:
            if expired:
                raise CollectiveTimeoutError(
                    f"{self}: no progress for {ring.timeout:g} s on {ring.name(ring.rank)}, "
                    f"{self._blame()}. Its last collectives, oldest first: "
                    f"{'; '.join(ring.last_calls())}. If the job is only slow, raise "
                    "comm.timeout or MPICOLL_TIMEOUT"
                )
            self._asked, self._reported = None, True
            sys.stderr.write(
                f"mpicoll: {ring.name(ring.rank)} has been in {self} for {waited:.0f} s, "
                f"{self._blame()}\n"
            )
            sys.stderr.flush()

    def _blame(self) -> str:
        ring = self.ring
        by_activity: dict[str, list[int]] = {}
        for rank in self._missing():
            if (answer := ring.answers.get(rank)) is None:
                if rank not in ring.left:
                    by_activity.setdefault("busy outside mpicoll, or stalled", []).append(rank)
            elif not self._is_here(answer.calls):
                by_activity.setdefault(f"in {answer.activity}", []).append(rank)
        culprits = [f"{ring.name(*ranks)} ({activity})" for activity, ranks in by_activity.items()]
        text = f"waiting for {' and '.join(culprits)}" if culprits else "and no rank is missing"
        if ring.mailbox.is_full:
            text += f"; messages that no recv has asked for exceed {DRAIN_LIMIT >> 30} GiB here"
        return text


class MessageWait(Wait):
    """Waiting for one send, receive or probe."""

    def __init__(self, ring: Ring, name: str, pending: Pending) -> None:
        super().__init__(ring, lambda: ring.others if pending.peer == ANY else [pending.peer])
        self._name = name
        self._pending = pending
        self._steps = pending.steps

    def __str__(self) -> str:
        peer, tag = ("ANY" if v == ANY else v for v in (self._pending.peer, self._pending.tag))
        return f"{self._name}(peer={peer}, tag={tag}) on ring {self.ring.ring_id}"

    def advance(self) -> bool:
        """Move this ring's messages. Returns whether the one waited for is done."""
        pending, mailbox = self._pending, self.ring.mailbox
        try:
            while not pending.done and mailbox.progress(drain=False):
                if pending.steps != self._steps:
                    self._steps = pending.steps
                    self.restart()
                else:
                    break
        except BaseException as error:
            self.ring.fail(error)
            raise
        return pending.done

    def _gone(self) -> list[int]:
        pending, ring = self._pending, self.ring
        awaited = self._missing()
        if not awaited or any(rank not in ring.left for rank in awaited):
            return []
        if isinstance(pending, Receive):
            routes = ring.mailbox.routes
            if not all(routes[rank].is_exhausted(rank, ring.left[rank].sent) for rank in awaited):
                return []
        # The last of the message may have gone just before the farewell, and MPI may tell of it
        # just after.
        if self.advance() or time.monotonic() - self.since < _ANSWER_TIME:
            return []
        return [] if isinstance(pending, Receive) and pending.matched else list(awaited)

    def _is_here(self, calls: int) -> bool:
        return False
