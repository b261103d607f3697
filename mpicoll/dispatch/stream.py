"""The order in which a ring's blocking and asynchronous collectives run."""

import threading
from collections import OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import get_ident
from typing import Any, NoReturn, TypeVar

from ..errors import MpicollError
from ..transport.ring import Ring
from ..transport.state import COMPILED, GATE, HAS_WAITED
from ..transport.threads import SafeLock, Worker
from ..transport.waiting import Backoff
from .work import LONGEST_GAP, SHORTEST_GAP, WAITING, Work, first_to_end

T = TypeVar("T")

_SHORTEST_NAP, _LONGEST_NAP = 250e-6, 2e-3
"""Seconds. Each look takes the GIL, and perhaps the core, from the program."""


class QueuedWork(Work[T]):
    """Whoever takes an interest in it, other than by waiting, has the ring's thread start it."""

    def _advance(self) -> None:
        self._stream.hurry()  # type: ignore[attr-defined]

    _watch = _poll = _advance


class BegunWork(QueuedWork[T]):
    """A call that only lacks the other ranks' data. Whoever finds that there ends it."""

    def __init__(self, stream: "Stream", can_end: Callable[[], bool]) -> None:
        self._stream, self._can_end = stream, can_end

    def _least_gap(self) -> float:
        """A poll can end it, so a sleep only makes this rank late, unless a thread has taken it."""
        return SHORTEST_GAP if self._stream._runner else LONGEST_GAP  # type: ignore[attr-defined]

    def _advance(self) -> None:
        self._stream.ring.state[HAS_WAITED] = 1
        if self._can_end():
            self._stream.lend_thread(self)  # type: ignore[attr-defined]


class Stream:
    """A ring's queue of collectives. Whichever thread holds the turn runs the oldest."""

    def __init__(self, ring: Ring) -> None:
        self.ring = ring
        self.threaded = ring.family.threaded
        """Whether work that needs MPI advances while the program is outside mpicoll."""
        self.messages: dict[Work[Any], None] = {}
        """Sends and receives under way, which are not ordered with the collectives."""
        self.forked = False
        self._state = ring.state
        self._queue: deque[tuple[Work[Any], Callable[[], Any], bool]] = deque()
        """Work stays here until its callbacks have run. The flag is `_in_collective` for it."""
        self._turn = SafeLock()
        self._caller = threading.RLock()
        self._runner: int | None = None
        self._in_collective = False
        """Whether the runner is in mpicoll's code, where another call must not begin."""
        self._failed: OrderedDict[Work[Any], None] = OrderedDict()
        self._worker = Worker(f"mpicoll ring {ring.ring_id}", self._serve)
        self._submitted = 0
        self._alarm: SimpleQueue[None] | None = None
        """Set while the ring's thread naps, and so finds new work without being woken."""

    @property
    def is_idle(self) -> bool:
        """Whether no collective is queued or running."""
        return not self._queue or (last := self._last()) is None or last._finished

    def check_process(self) -> None:
        if self.forked:
            self.ring.check()

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Run `function` on this thread, after all that is queued."""
        self.ring.check()
        if self._runner == get_ident():
            return self._call_within(function, *arguments)
        self._claim()
        try:
            self._state[GATE] += 1
            if self._queue:
                self.drain()
            with self._turn:
                try:
                    self._runner, self._in_collective = get_ident(), True
                    return function(*arguments)
                finally:
                    self._runner = None
        finally:
            self._state[GATE] -= 1
            self._caller.release()

    def call_if_free(self, function: Callable[..., T], *arguments: Any) -> T | None:
        """A quicker `call`, for a function whose steps take their own turns. None if in use."""
        if self._queue or self._runner is not None:
            return None
        self._claim()
        try:
            return function(*arguments)
        finally:
            self._caller.release()

    def submit(
        self, function: Callable[[], T], work: Work[T] | None = None, nests: bool = False
    ) -> Work[T]:
        """Queue `function`, which `nests` if it makes calls on the ring of its own."""
        state = self._state
        if self._alarm and work is self._runner is None and state[GATE] + state[COMPILED] == 0:
            # Nothing holds the gate, so the ring is sound and no call is under way.
            return self.append(function, QueuedWork(self), not nests)
        self._submitted += 1
        self.ring.check()
        work = work or QueuedWork(self)
        if self._runner == get_ident():
            # From inside queued work, the only place that is the same on all ranks is here.
            if self._in_collective:
                self._refuse_overlap()
            self._execute(work, function, not nests)
            return work
        self._claim()
        try:
            self._state[GATE] += 1
            self._queue.append((work, function, not nests))
        finally:
            self._caller.release()
        if not self.hurry():
            self.run_until(work)
        return work

    def append(self, function: Callable[[], T], work: Work[T], is_collective: bool) -> Work[T]:
        """`submit`, for a caller that knows the queue to be empty and the ring its own."""
        self._submitted += 1
        self._state[GATE] += 1
        self._queue.append((work, function, is_collective))
        if not (self._alarm or self._worker.wake()):
            self.run_until(work)
        return work

    def hurry(self) -> bool:
        """Have the ring's thread look at the queue now. False if no thread can start."""
        if (alarm := self._alarm) is not None:
            self._alarm = None
            alarm.put(None)
        return self._worker.wake()

    def run_until(self, work: Work[Any]) -> None:
        """Run queued work on this thread, or wait for the thread that does, until `work` ends."""
        if self.forked:
            self.check_process()
        if self._runner is not None and self._runner == get_ident():
            raise MpicollError("queued work waits for later work on its ring")
        self._state[HAS_WAITED] = 1
        self.lend_thread(work)
        if not work._finished:
            first_to_end([work], None)

    def lend_thread(self, work: Work[Any]) -> None:
        """Run queued work up to `work` on this thread, unless another is at it."""
        try:
            self._run_queue(work)
        except BaseException as error:
            self.ring.give_up(error)
        finally:
            # The worker may have found the turn taken. If it naps, it will soon look by itself.
            if self._queue and not self._alarm:
                self.hurry()

    def drain(self) -> None:
        """Wait for the queued collectives and their callbacks, without raising their errors."""
        if self._runner == get_ident() or (last := self._last()) is None:
            return
        self.run_until(last)
        backoff = Backoff()
        while self._last() is last:
            backoff.idle(WAITING)
            self._run_queue()

    def report(self, work: Work[Any]) -> None:
        self._state[GATE] += 1
        self._failed[work] = None

    def acknowledge(self, work: Work[Any]) -> None:
        if self._failed.pop(work, True) is None:
            self._state[GATE] -= 1

    def raise_unseen(self) -> None:
        """Raise the oldest error that no wait() has."""
        if self._failed:
            try:
                work, _ = self._failed.popitem(last=False)
            except KeyError:  # A wait on another thread has just raised it.
                return
            self._state[GATE] -= 1
            assert work._error is not None
            raise work._error

    def check_closable(self) -> None:
        """Raise if this thread or another is in one of the ring's calls."""
        if self._runner == get_ident():
            if self._in_collective:
                self._refuse_overlap()
            raise MpicollError(
                f"ring {self.ring.ring_id} cannot be closed by work or a callback on its own stream"
            )
        self._claim()
        self._caller.release()

    def stop(self) -> None:
        if (alarm := self._alarm) is not None:
            alarm.put(None)
        self._worker.stop()

    def _last(self) -> Work[Any] | None:
        try:
            return self._queue[-1][0]
        except IndexError:
            return None

    def _claim(self) -> None:
        if self._state[COMPILED] or not self._caller.acquire(False):
            self._refuse_overlap()

    def _refuse_overlap(self) -> NoReturn:
        error = MpicollError(
            f"two threads (or a thread and a signal handler) are in collectives of ring "
            f"{self.ring.ring_id} at once; let them take turns, or give each its own ring from "
            "comm.dup()"
        )
        self.ring.give_up(error)

    def _call_within(self, function: Callable[..., T], *arguments: Any) -> T:
        if self._in_collective:
            self._refuse_overlap()
        try:
            self._in_collective = True
            return function(*arguments)
        finally:
            self._in_collective = False

    def _serve(self) -> None:
        """While the program runs its calls by waiting for them, waking this thread is a waste."""
        nap = _SHORTEST_NAP
        while not self._run_queue():
            seen, alarm = self._submitted, SimpleQueue[None]()
            self._alarm = alarm
            with suppress(Empty):
                alarm.get(timeout=nap)
            self._alarm = None
            # A thread that is running work wakes this one for what it leaves.
            is_long_run = self._runner is not None and nap == _LONGEST_NAP
            if self._submitted == seen and (not self._queue or is_long_run):
                return
            nap = min(2 * nap, _LONGEST_NAP)

    def _run_queue(self, until: Work[Any] | None = None) -> bool:
        """Run queued work for as long as no other thread does. Returns whether there was any."""
        queue, turn, has_run, me = self._queue, self._turn, False, get_ident()
        if self._runner == me:  # A signal handler or a finalizer has come in on top of this loop.
            return False
        while queue and not (until and until._finished) and turn.acquire(False):
            work = None
            try:
                if queue:
                    # Taken off the queue last, so that Ctrl-C between any two lines cannot lose it.
                    work, function, is_collective = queue[0]
                    self._runner, has_run = me, True
                    if not work._finished:
                        self._execute(work, function, is_collective)
            finally:
                self._runner = None
                if work is not None and work._finished:
                    del queue[0]
                    self._state[GATE] -= 1
                turn.release()
        return has_run

    def _execute(self, work: Work[T], function: Callable[[], T], is_collective: bool) -> None:
        try:
            try:
                self._in_collective = is_collective
                result = function()
            finally:
                self._in_collective = False
        except Exception as error:
            work._finish(None, error)
        except BaseException as error:
            self.ring.fail(error)
            work._finish(None, MpicollError(f"the call was ended by {type(error).__name__}"))
            if threading.current_thread() is threading.main_thread():
                self.acknowledge(work)
                raise
        else:
            work._finish(result, None)
