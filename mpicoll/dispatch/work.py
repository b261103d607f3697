"""The handle of an asynchronous call, and waiting for such handles."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import suppress
from numbers import Real
from queue import Empty, SimpleQueue
from typing import Any, Generic, Protocol, TypeVar

from ..errors import CollectiveTimeoutError
from ..transport.ring import Ring, serve
from ..transport.waiting import Backoff, yield_core

T = TypeVar("T")

WAITING = "a wait for asynchronous calls"
_AWAIT_POLLS = 50e-6, 10e-3
"""The shortest and longest pause of an `await` that has to lend its thread to MPI."""

_NAP_SHARE, SHORTEST_GAP, LONGEST_GAP = 4, 50e-6, 5e-3
"""Polls sleep after this fraction of the time that they have gone on for, within these seconds."""
_DEEPEST_CALLBACK = 16
_QUICK_TURNS, _QUICK_LOOKS = 20, 100
"""How long `wait_any` polls before it sets up a whole wait."""

_nesting = threading.local()
_sleepers: set[SimpleQueue[None]] = set()
"""One for each thread that sleeps until some Work ends."""


class Issuer(Protocol):
    """What a Work needs of the stream that it came from."""

    ring: Ring
    threaded: bool
    messages: dict["Work[Any]", None]
    """Calls that are not in the queue, and whose ends Python has a part in."""

    def check_process(self) -> None: ...

    def drain(self) -> None: ...

    def run_until(self, work: "Work[Any]") -> None: ...

    def report(self, work: "Work[Any]") -> None: ...

    def acknowledge(self, work: "Work[Any]") -> None: ...


class Work(Generic[T]):
    """An asynchronous call. Leave its arrays alone until it is done; it keeps them alive."""

    _finished = False
    _result: Any = None
    _error: BaseException | None = None
    _callbacks: Any = ()
    _polled_since = 0.0
    _napped = 0.0
    """When a poll of any Work last slept."""
    _is_polled = False
    """Whether a thread that waits for it is to move it along, and not leave it to another."""

    def __init__(self, stream: Issuer) -> None:
        self._stream = stream

    @property
    def source(self) -> int | None:
        """The rank that a finished receive's message came from. None for any other call."""
        return None

    @property
    def tag(self) -> int | None:
        """The tag of a finished receive's message. None for any other call."""
        return None

    def done(self) -> bool:
        """Whether the call has ended, with a result or an error."""
        if not self._finished:
            self._stream.check_process()
            if self._stream.threaded:
                self._make_way()
            else:
                serve(WAITING)
            self._advance()
        return self._finished

    def cancel(self) -> bool:
        """Take back a receive that no message has matched. Other calls cannot be cancelled.

        Returns:
            Whether it is cancelled. Its message is then left for the next receive, and `wait()`
            raises `MpicollError`. Otherwise the call goes on.
        """
        return False

    def wait(self, timeout: float | None = None) -> T:
        """The call's result, or its error raised.

        Args:
            timeout: The most seconds to wait, or None for no limit but the ring's.

        Raises:
            CollectiveTimeoutError: `timeout` has passed. The call goes on, and nothing is broken.
        """
        if not self._finished:
            if timeout is None:
                self._complete()
            elif first_to_end([self], timeout) is None:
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
        vars(self).setdefault("_callbacks", []).append(callback)
        if not self._finished:
            self._watch()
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

    def _make_way(self) -> None:
        """A loop of polls must not keep the GIL from the thread that runs the call.

        A thread on another core wakes too slowly to take it during a yield, and each of those puts
        off Python's own switch. So now and then the poll sleeps.
        """
        now = time.monotonic()
        self._polled_since = self._polled_since or now
        pause = min(max((now - self._polled_since) / _NAP_SHARE, self._least_gap()), LONGEST_GAP)
        if now - max(Work._napped, self._polled_since) < pause:
            yield_core()
        else:
            time.sleep(1e-6)
            Work._napped = time.monotonic()

    def _least_gap(self) -> float:
        return SHORTEST_GAP

    def _watch(self) -> None:
        """From now on, end as soon as possible, even if nobody asks."""

    def _await_end(self) -> None:
        """`wait`, which leaves any error unseen."""
        if not self._finished:
            self._complete()

    def _is_over(self) -> bool:
        """Whether `wait` would return at once. It may know before `_finished` is set."""
        return self._finished

    def _nudge(self) -> None:
        """Move the call's messages, if it has any, once."""

    def _poll(self) -> None:
        """End, if all that the call waits for has happened."""

    def _advance(self) -> None:
        """Do what can be done for the call without waiting."""

    def _complete(self) -> None:
        self._stream.run_until(self)

    def _finish(self, result: Any, error: BaseException | None, is_seen: bool = False) -> None:
        self._result, self._error = result, error
        if error is not None and not is_seen:
            self._stream.report(self)
        self._finished = True
        if _sleepers:
            for sleeper in tuple(_sleepers):
                sleeper.put(None)
        if self._callbacks:
            self._call_back()

    def _call_back(self) -> None:
        # A callback that makes the next call, which has already ended, must not recurse for ever.
        depth = getattr(_nesting, "depth", 0)
        if depth == 0:
            _nesting.put_off = deque()
        elif depth >= _DEEPEST_CALLBACK:
            _nesting.put_off.append(self)
            return
        try:
            _nesting.depth = depth + 1
            self._run_callbacks()
            while depth == 0 and _nesting.put_off:
                _nesting.put_off.popleft()._run_callbacks()
        finally:
            _nesting.depth = depth

    def _run_callbacks(self) -> None:
        while True:
            try:
                callback = self._callbacks.pop(0)
            except IndexError:
                return
            try:
                callback(self)
            except Exception:
                logging.getLogger("mpicoll").exception("a Work's done callback raised")


class FinishedWork(Work[T]):
    """A call that ended as it was made."""

    _finished = True

    def __init__(self, stream: Issuer, result: T) -> None:
        self._stream, self._result = stream, result


class CombinedWork(Work[T]):
    """`finish(the results of parts)`, made as soon as all have ended. They are of one ring."""

    _is_polled = True

    def __init__(self, parts: Sequence[Work[Any]], finish: Callable[[list[Any]], T]) -> None:
        super().__init__(parts[0]._stream)
        self._parts, self._finishers = parts, [finish]
        if memories := [vars(part)["memory"] for part in parts if "memory" in vars(part)]:
            self.memory = memories[0]
        self._stream.messages[self] = None
        for part in parts:
            part.add_done_callback(lambda _: self._conclude())

    @property
    def source(self) -> int | None:
        return self._parts[0].source

    @property
    def tag(self) -> int | None:
        return self._parts[0].tag

    def _poll(self) -> None:
        for part in self._parts:
            part._poll()
        self._conclude()

    def _advance(self) -> None:
        for part in self._parts:
            part._advance()
        self._conclude()

    def _complete(self) -> None:
        for part in self._parts:
            if not part._finished:
                part._complete()
        first_to_end([self], None)

    def _conclude(self) -> None:
        if not all(part._finished for part in self._parts):
            return
        try:
            finish = self._finishers.pop()
        except IndexError:
            return
        for part in self._parts:
            self._stream.acknowledge(part)
        try:
            result = finish([part.wait() for part in self._parts])
        except Exception as error:
            is_unanswered = self._stream.ring.leaving and self.source is None
            self._finish(None, error, is_seen=is_unanswered)
        else:
            self._finish(result, None)
        finally:
            del self._stream.messages[self]


def wait_any(works: Iterable[Work[T]], timeout: float | None = None) -> Work[T]:
    """Wait until one of `works` is done.

    Args:
        works: At least one. They may be of different rings.
        timeout: The most seconds to wait, or None for no limit but the rings'.

    Returns:
        The first of them that is done. Its `wait()` gives the result.

    Raises:
        CollectiveTimeoutError: `timeout` has passed. The calls go on, and nothing is broken.
    """
    works = list(works)
    if not works:
        raise ValueError("wait_any needs at least one Work")
    for work in works:
        if not isinstance(work, Work):
            raise TypeError(f"wait_any takes Work objects, got {type(work).__name__}")
    for turn in range(_QUICK_TURNS if timeout is None else 0):
        for work in works:
            if work._is_over():
                return work
        if turn * len(works) > _QUICK_LOOKS:
            break
        works[turn % len(works)]._nudge()
    if (first := first_to_end(works, timeout)) is None:
        raise CollectiveTimeoutError(f"none of {len(works)} calls has ended after {timeout:g} s")
    return first


def first_to_end(works: list[Work[T]], timeout: float | None) -> Work[T] | None:
    """Wait until one of `works` has ended, or for `timeout` seconds."""
    if timeout is not None and not (isinstance(timeout, Real) and float(timeout) >= 0):
        raise ValueError(f"timeout must be a number of seconds from 0, or None; got {timeout!r}")

    def first() -> Work[T] | None:
        for work in works:
            work._poll()
            if work._finished:
                return work
        return None

    def advance_all() -> None:
        for work in works:
            work._advance()

    if (found := first()) is not None:
        return found
    stream, bell = works[0]._stream, SimpleQueue[None]()
    is_polled = any(work._is_polled for work in works)
    backoff = Backoff(stream.ring if all(work._is_polled for work in works) else None)
    deadline = backoff.since + (threading.TIMEOUT_MAX if timeout is None else timeout)
    try:
        _sleepers.add(bell)
        while (found := first()) is None:
            stream.check_process()
            left = deadline - time.monotonic()
            if not stream.threaded:
                backoff.idle(WAITING, advance_all)
            elif is_polled:
                backoff.idle(WAITING)
            elif left > 0:
                with suppress(Empty):
                    bell.get(timeout=min(left, 3600))
            if left <= 0:
                return first()
        return found
    finally:
        _sleepers.discard(bell)
