"""Asynchronous sends and receives, and the one thread that moves those of all rings."""

import threading
import time
from collections import deque
from contextlib import suppress
from typing import Any

from ..errors import MpicollError
from ..transport.mailbox import Receive
from ..transport.pace import Pace
from ..transport.threads import Worker
from ..transport.waiting import Backoff, MessageWait
from .messages import Exchange
from .work import Work

_CHECK_PERIOD = 0.05
_NAP = 0.3e-3


class MessageWork(Work[Any]):
    def __init__(self, exchange: Exchange) -> None:
        super().__init__(exchange.stream)
        self.memory = exchange.memory
        self._exchange: Exchange | None = exchange
        self._wait: MessageWait | None = None
        self._lock = threading.Lock()
        self._stream.messages[self] = None
        if all(part.done for part in exchange.pending):
            self._advance()
        elif self._stream.threaded:
            _courier.carry(self, exchange)

    def __str__(self) -> str:
        return f"an asynchronous {self._wait or 'message'}"

    @property
    def is_unanswered(self) -> bool:
        """Whether all that it waits for is a message that has not begun to arrive."""
        parts = [] if (exchange := self._exchange) is None else exchange.pending
        return all(part.done or (isinstance(part, Receive) and not part.matched) for part in parts)

    def cancel(self) -> None:
        if self._lock.acquire(False):
            try:
                if self._exchange is not None:
                    self._end(None, MpicollError("the ring was closed before the message came"))
                    self._stream.acknowledge(self)
            finally:
                self._lock.release()

    def _advance(self) -> None:
        # Whoever holds the lock is doing the same, and may be waiting for this thread to call MPI.
        if not self._lock.acquire(False):
            return
        try:
            if (exchange := self._exchange) is None:
                return
            try:
                if (wait := exchange.advance()) is not None:
                    self._wait = wait
                    wait.check()
                    return
                result = exchange.result()
            except Exception as error:
                unwanted = (
                    self._stream.ring.leaving
                    and self.is_unanswered
                    and not all(part.done for part in exchange.pending)
                )
                self._end(None, error)
                if unwanted:  # A receive that nobody answers is no reason to fail at the very end.
                    self._stream.acknowledge(self)
            else:
                self._end(result, None)
        finally:
            self._lock.release()

    def _complete(self) -> None:
        self._stream.check_process()
        backoff = Backoff()
        try:
            _courier.stand_ins += 1
            self._advance()
            while not self._finished:
                if not backoff.spin(self._stream.ring):
                    backoff.idle(self)
                self._advance()
        finally:
            _courier.stand_ins -= 1

    def _end(self, result: Any, error: BaseException | None) -> None:
        self._exchange = self._wait = None
        _courier.in_flight.pop(self, None)
        try:
            self._finish(result, error)
        finally:
            del self._stream.messages[self]


class _Courier:
    def __init__(self) -> None:
        self.in_flight: dict[MessageWork, None] = {}
        self.stand_ins = 0
        """Threads that are in wait() for a message, and so move all messages themselves."""
        self._ready: deque[MessageWork] = deque()
        self._backoff = Backoff()
        self._worker = Worker("mpicoll messages", self._deliver)

    def carry(self, work: MessageWork, exchange: Exchange) -> None:
        self.in_flight[work] = None
        for part in exchange.pending:
            part.watch(lambda: self._ready.append(work))
        self._backoff.restart()
        self._worker.wake()

    def stop(self) -> None:
        self._worker.stop()

    def __str__(self) -> str:
        return ", ".join(["the background", *(f"with {w}" for w in tuple(self.in_flight)[:1])])

    def _deliver(self) -> None:
        checks = Pace(_CHECK_PERIOD)
        while self.in_flight or self._ready:
            while self._ready:
                self._ready.popleft()._advance()
            if (began := checks.begin()) is not None:
                for work in tuple(self.in_flight):
                    work._advance()
                checks.end(began)
            if self.stand_ins:  # Polling would only take the GIL from them.
                time.sleep(max(_NAP, self._backoff.sleep_time))
            elif self.in_flight:
                # An error here has broken a ring, and its works will raise it.
                with suppress(Exception):
                    self._backoff.idle(self)


_courier = _Courier()


def stop_courier() -> None:
    """For the end of the process, when no message is under way."""
    _courier.stop()
