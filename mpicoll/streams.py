"""Work, and the order in which a ring's blocking and asynchronous collectives run."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from threading import get_ident
from typing import Any, Generic, TypeVar

from .errors import CollectiveTimeoutError, MpicollError
from .rings import state
from .rings.ring import Ring
from .rings.waiting import Backoff

T = TypeVar("T")


class Work(Generic[T]):
    """An asynchronous call. Leave its arrays alone until it is done; it keeps them alive."""

    def __init__(self, stream: "Stream") -> None:
        self._stream = stream
        self._finished = False
        self._result: Any = None
        self._error: BaseException | None = None
        self._callbacks: deque[Callable[[Work[T]], object]] = deque()

    def done(self) -> bool:
        """Whether the call has ended, with a result or an error."""
        if not self._finished:
            self._advance()
        return self._finished

    def wait(self, timeout: float | None = None) -> T:
        """The call's result, or its error raised.

        After `timeout` seconds this raises CollectiveTimeoutError, but the call goes on.
        """
        if not self._finished:
            self._stream.check_process()
            if timeout is None:
                self._complete()
            elif not _poll(self.done, timeout):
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
        while not self.done():
            pause = ended.wait() if self._stream.threaded else asyncio.sleep(0.001)
            yield from pause.__await__()
        return self.wait()

    def _advance(self) -> None:
        """Do what a poll can."""
        if not self._stream.threaded:
            self._complete()

    def _complete(self) -> None:
        self._stream.run_until(self)

    def _finish(self, result: Any, error: BaseException | None) -> None:
        self._result, self._error = result, error
        if error is not None:
            self._stream.report(self)
        self._finished = True
        if self._callbacks:
            self._call_back()

    def _call_back(self) -> None:
        while True:
            try:
                callback = self._callbacks.popleft()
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
    for work in works:
        work._stream.check_process()
    if not _poll(lambda: any(work.done() for work in works), timeout):
        raise CollectiveTimeoutError(f"none of {len(works)} calls has ended after {timeout:g} s")
    return next(work for work in works if work._finished)


def _poll(done: Callable[[], bool], timeout: float | None) -> bool:
    backoff = Backoff()
    while not done():
        if timeout is not None and time.monotonic() - backoff.since >= timeout:
            return False
        backoff.idle("a wait for asynchronous calls")
    return True


class Worker:
    """A thread that starts when it is first needed, and sleeps while there is nothing to do."""

    def __init__(self, name: str, work: Callable[[], None]) -> None:
        self._name = name
        self._work: Callable[[], None] | None = work
        self._thread: threading.Thread | None = None
        self._bell = threading.Lock()
        self._bell.acquire()

    def wake(self) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
            self._thread.start()
        if self._bell.locked():
            with suppress(RuntimeError):  # Another thread rang first.
                self._bell.release()

    def stop(self) -> None:
        self._work = None
        if self._thread is not None:
            self.wake()
            if self._thread is not threading.current_thread():
                self._thread.join()

    def _serve(self) -> None:
        while self._bell.acquire() and (work := self._work) is not None:
            work()


class _Lane:
    """Queued work, and the right to run it."""

    def __init__(self) -> None:
        self.queue: deque[tuple[Work[Any], Callable[[], Any]]] = deque()
        self.turn = threading.RLock()


# With no thread to run them, all rings' calls keep one order, so that waiting for them in
# another order on another rank cannot deadlock.
_UNTHREADED = _Lane()


class Stream:
    def __init__(self, ring: Ring) -> None:
        self.ring = ring
        self.threaded = ring.family.threaded
        self.messages: dict[Work[Any], None] = {}
        """Sends and receives under way, which are not ordered with the collectives."""
        self.forked = False
        self._state = ring.state
        self._lane = _Lane() if self.threaded else _UNTHREADED
        self._caller = threading.RLock()
        self._runner: int | None = None
        self._last: Work[Any] | None = None
        self._failed: dict[Work[Any], None] = {}
        self._worker = Worker(f"mpicoll ring {ring.ring_id}", self._run_queue)

    def check_process(self) -> None:
        if self.forked:
            self.ring.check()

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Run `function` on this thread, after all that is queued."""
        self.ring.check()
        if self._runner == get_ident():
            return function(*arguments)
        self._claim()
        try:
            self._state[state.GATE] += 1
            if self._last is not None:
                self.run_until(self._last)
            with self._lane.turn:
                self._runner = get_ident()
                try:
                    return function(*arguments)
                finally:
                    self._runner = None
        finally:
            self._state[state.GATE] -= 1
            self._caller.release()

    def submit(self, function: Callable[[], T]) -> Work[T]:
        """Queue `function`."""
        self.ring.check()
        work: Work[T] = Work(self)
        if self._runner == get_ident():
            # From inside queued work, the only place that is the same on all ranks is here.
            self._execute(work, function)
            return work
        self._claim()
        try:
            self._state[state.GATE] += 1
            self._last = work
            self._lane.queue.append((work, function))
        finally:
            self._caller.release()
        if self.threaded:
            self._worker.wake()
        return work

    def run_until(self, work: Work[Any]) -> None:
        """Run queued work on this thread, or wait for the thread that does, until `work` ends."""
        while not work._finished:
            with self._lane.turn:
                if work._finished:
                    return
                if self._runner == get_ident():
                    raise MpicollError("queued work waits for later work on its ring")
                self._run_next()

    @property
    def is_idle(self) -> bool:
        """Whether no collective is queued or running."""
        return self._last is None or self._last.done()

    def drain(self) -> None:
        """Wait for the queued collectives, without raising their errors."""
        if (last := self._last) is not None and self._runner != get_ident():
            self.run_until(last)
            with self._lane.turn:  # Its callbacks have run.
                pass

    def report(self, work: Work[Any]) -> None:
        self._state[state.GATE] += 1
        self._failed[work] = None

    def acknowledge(self, work: Work[Any]) -> None:
        if self._failed.pop(work, True) is None:
            self._state[state.GATE] -= 1

    def raise_unseen(self) -> None:
        """Raise the oldest error that no wait() has."""
        for work in tuple(self._failed)[:1]:
            self.acknowledge(work)
            assert work._error is not None
            raise work._error

    def stop(self) -> None:
        if self._runner != get_ident():
            self._worker.stop()

    def check_unused(self) -> None:
        """Raise, and break the ring, if another thread is in one of its collectives."""
        self._claim()
        self._caller.release()

    def _claim(self) -> None:
        if self._state[state.COMPILED] or not self._caller.acquire(blocking=False):
            error = MpicollError(
                f"two threads are in collectives of ring {self.ring.ring_id} at once; let them "
                "take turns, or give each its own ring from comm.dup()"
            )
            self.ring.fail(error)
            raise error

    def _run_queue(self) -> None:
        while self._lane.queue:
            with self._lane.turn:
                if self._lane.queue:
                    self._run_next()

    def _run_next(self) -> None:
        work, function = self._lane.queue.popleft()
        stream = work._stream
        stream._runner = get_ident()
        try:
            stream._execute(work, function)
        finally:
            stream._runner = None
            stream._state[state.GATE] -= 1
            if stream._last is work:
                stream._last = None

    def _execute(self, work: Work[T], function: Callable[[], T]) -> None:
        try:
            result = function()
        except Exception as error:
            work._finish(None, error)
        except BaseException as error:
            self.ring.fail(error)
            work._finish(None, MpicollError(f"the call was ended by {type(error).__name__}"))
            if threading.current_thread() is threading.main_thread():
                raise
        else:
            work._finish(result, None)
