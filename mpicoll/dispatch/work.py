"""The handle of an asynchronous call, and waiting for such handles."""

import logging
import threading
import time
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from numbers import Real
from queue import Empty, SimpleQueue
from typing import Any, Generic, Protocol, TypeVar

from ..errors import CollectiveTimeoutError
from ..transport.ring import Ring, serve
from ..transport.waiting import Backoff

T = TypeVar("T")

WAITING = "a wait for asynchronous calls"
_AWAIT_POLLS = 50e-6, 10e-3
"""The shortest and longest pause of an `await` that has to lend its thread to MPI."""

_sleepers: set[SimpleQueue[None]] = set()
"""One for each thread that sleeps until some Work ends."""


class Issuer(Protocol):
    """What a Work needs of the stream that it came from."""

    ring: Ring
    threaded: bool
    messages: dict["Work[Any]", None]

    def check_process(self) -> None: ...

    def drain(self) -> None: ...

    def run_until(self, work: "Work[Any]") -> None: ...

    def report(self, work: "Work[Any]") -> None: ...

    def acknowledge(self, work: "Work[Any]") -> None: ...


class Work(Generic[T]):
    """An asynchronous call. Leave its arrays alone until it is done; it keeps them alive."""

    def __init__(self, stream: Issuer) -> None:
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
                serve(WAITING)
            self._advance()
        return self._finished

    def wait(self, timeout: float | None = None) -> T:
        """The call's result, or its error raised.

        After `timeout` seconds this raises CollectiveTimeoutError, but the call goes on.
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
    if (first := first_to_end(works, timeout)) is None:
        raise CollectiveTimeoutError(f"none of {len(works)} calls has ended after {timeout:g} s")
    return first


def first_to_end(works: list[Work[T]], timeout: float | None) -> Work[T] | None:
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
                backoff.idle(WAITING, advance_all)
            elif left > 0:
                with suppress(Empty):
                    bell.get(timeout=min(left, 3600))
            if left <= 0:
                return next((work for work in works if work._finished), None)
        return first
    finally:
        _sleepers.discard(bell)
