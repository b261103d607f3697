"""Work, and the order in which a ring's blocking and asynchronous collectives run."""

import logging
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from numbers import Real
from queue import Empty, SimpleQueue
from threading import get_ident
from typing import Any, Generic, NoReturn, TypeVar

from .errors import CollectiveTimeoutError, MpicollError
from .rings.ring import Ring, serve
from .rings.state import COMPILED, GATE
from .rings.threads import Worker
from .rings.waiting import Backoff

T = TypeVar("T")

_WAITING = "a wait for asynchronous calls"
_AWAIT_POLLS = 50e-6, 10e-3
"""The shortest and longest pause of an `await` that has to lend its thread to MPI."""

_sleepers: set[SimpleQueue[None]] = set()
"""One for each thread that sleeps until some Work ends."""


class Work(Generic[T]):
    """An asynchronous call. Leave its arrays alone until it is done; it keeps them alive."""

    def __init__(self, stream: "Stream") -> None:
        self._stream = stream
        self._finished = False
        self._result: Any = None
        self._error: BaseException | None = None
        self._callbacks: list[Callable[[Work[T]], object]] = []

    def done(self) -> bool:
        """Whether the call has ended, with a result or an error."""
        if not self._finished:
            self._stream.check_process()
            if not self._stream.threaded:
                serve(_WAITING)
            self._advance()
        return self._finished

    def wait(self, timeout: float | None = None) -> T:
        """The call's result, or its error raised.

        After `timeout` seconds this raises CollectiveTimeoutError, but the call goes on.
        """
        if not self._finished:
            if timeout is None:
                self._complete()
            elif _first_to_end([self], timeout) is None:
                raise CollectiveTimeoutError(
                    f"the call on ring {self._stream.ring.ring_id} is still running after "
                    f"{timeout:g} s; it can be waited for again"
                )
        if self._error is not None:
            self._stream.acknowledge(self)
            raise self._error
        return self._result

    def add_done_callback(self, callback: Callable[["Work[T]"], object]) -> None:
        """Have `callback(work)` run when the call ends, or now if it has, on any thread."""
        self._callbacks.append(callback)
        if self._finished:
            self._call_back()

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio

        loop, ended = asyncio.get_running_loop(), asyncio.Event()

        def wake(_: object) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(ended.set)

        self.add_done_callback(wake)
        (shortest, longest), began = _AWAIT_POLLS, loop.time()
        while not self.done():
            if self._stream.threaded:
                yield from ended.wait().__await__()
            else:
                pause = min(max((loop.time() - began) / 32, shortest), longest)
                yield from asyncio.sleep(pause).__await__()
        return self.wait()

    def _advance(self) -> None:
        """Do what a poll can."""

    def _complete(self) -> None:
        self._stream.run_until(self)

    def _finish(self, result: Any, error: BaseException | None) -> None:
        self._result, self._error = result, error
        if error is not None:
            self._stream.report(self)
        self._finished = True
        if _sleepers:
            for sleeper in tuple(_sleepers):
                sleeper.put(None)
        if self._callbacks:
            self._call_back()

    def _call_back(self) -> None:
        while True:
            try:
                callback = self._callbacks.pop(0)
            except IndexError:
                return
            try:
                callback(self)
            except Exception:
                logging.getLogger("mpicoll").exception("a Work's done callback raised")


def wait_any(works: Iterable[Work[T]], timeout: float | None = None) -> Work[T]:
    """Wait until one of `works` is done, and return it. Its `wait()` gives the result."""
    works = list(works)
    if not works:
        raise ValueError("wait_any needs at least one Work")
    if strangers := [work for work in works if not isinstance(work, Work)]:
        raise TypeError(f"wait_any takes Work objects, got {type(strangers[0]).__name__}")
    if (first := _first_to_end(works, timeout)) is None:
        raise CollectiveTimeoutError(f"none of {len(works)} calls has ended after {timeout:g} s")
    return first


def _first_to_end(works: list[Work[T]], timeout: float | None) -> Work[T] | None:
    """Leave `works` to their threads until one has ended, or for `timeout` seconds."""
    if timeout is not None and not (isinstance(timeout, Real) and float(timeout) >= 0):
        raise ValueError(f"timeout must be a number of seconds from 0, or None; got {timeout!r}")
    stream, backoff, bell = works[0]._stream, Backoff(), SimpleQueue[None]()
    deadline = backoff.since + (threading.TIMEOUT_MAX if timeout is None else timeout)

    def advance_all() -> None:
        for work in works:
            work._advance()

    try:
        _sleepers.add(bell)
        while (first := next((work for work in works if work._finished), None)) is None:
            stream.check_process()
            left = deadline - time.monotonic()
            if not stream.threaded:
                backoff.idle(_WAITING, advance_all)
            elif left > 0:
                with suppress(Empty):
                    bell.get(timeout=min(left, 3600))
            if left <= 0:
                return next((work for work in works if work._finished), None)
        return first
    finally:
        _sleepers.discard(bell)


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
        self._turn = threading.RLock()
        self._caller = threading.RLock()
        self._runner: int | None = None
        self._in_collective = False
        """Whether the runner is in mpicoll's code, where another call must not begin."""
        self._failed: OrderedDict[Work[Any], None] = OrderedDict()
        self._worker = Worker(f"mpicoll ring {ring.ring_id}", self._run_queue)

    @property
    def is_idle(self) -> bool:
        """Whether no collective is queued or running."""
        return (last := self._last()) is None or last._finished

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

    def submit(
        self, function: Callable[[], T], work: Work[T] | None = None, nests: bool = False
    ) -> Work[T]:
        """Queue `function`, which `nests` if it makes calls on the ring of its own."""
        self.ring.check()
        work = work or Work(self)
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
        if not self._worker.wake():
            self.run_until(work)
        return work

    def run_until(self, work: Work[Any]) -> None:
        """Run queued work on this thread, or wait for the thread that does, until `work` ends."""
        self.check_process()
        if self._runner == get_ident():
            raise MpicollError("queued work waits for later work on its ring")
        try:
            self._run_queue(work)
        except BaseException as error:
            self.ring.give_up(error)
        finally:
            if self._queue:  # The worker may have found the turn taken.
                self._worker.wake()
        if not work._finished:
            _first_to_end([work], None)

    def drain(self) -> None:
        """Wait for the queued collectives and their callbacks, without raising their errors."""
        if self._runner == get_ident() or (last := self._last()) is None:
            return
        self.run_until(last)
        backoff = Backoff()
        while self._last() is last:
            backoff.idle(_WAITING)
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
            work = next(iter(self._failed))
            self.acknowledge(work)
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

    def _run_queue(self, until: Work[Any] | None = None) -> None:
        """Run queued work for as long as no other thread does."""
        queue, turn = self._queue, self._turn
        while queue and not (until and until._finished) and turn.acquire(False):
            try:
                if queue:
                    self._run_oldest()
            finally:
                turn.release()

    def _run_oldest(self) -> None:
        # Taken off the queue last, so that Ctrl-C between any two lines cannot lose it.
        work, function, is_collective = self._queue[0]
        try:
            self._runner = get_ident()
            if not work._finished:
                self._execute(work, function, is_collective)
        finally:
            self._runner = None
            if work._finished:
                del self._queue[0]
                self._state[GATE] -= 1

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
