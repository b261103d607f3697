"""All that serves one open ring, and closing it."""

import sys
import time

from ..errors import MpicollError
from ..transport.ring import doomed, hear_notices
from ..transport.waiting import Backoff
from .engine import Engine
from .messages import Messages
from .progress import MessageWork
from .ring_ids import release_id
from .stream import Stream

_GRACE = 2.0
"""Seconds that closing waits for a message that has not begun, or for anything after an error."""
_FLUSH_TIME = 0.1

open_services: dict["Service", None] = {}


class Service:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.ring = engine.ring
        self.stream = Stream(engine.ring)
        self.messages = Messages(self.stream)
        open_services[self] = None

    def synchronize(self) -> None:
        self.stream.check_process()
        self.stream.drain()
        for work in tuple(self.stream.messages):
            work.wait()
        self.stream.raise_unseen()

    def _has_settled(self, patient: bool, cause: str | None) -> bool:
        """Whether all asynchronous calls have ended. Once only receives remain, tell the peers."""
        works = [work for work in tuple(self.stream.messages) if isinstance(work, MessageWork)]
        for work in works:
            work._advance()
        if not self.stream.is_idle:
            return False
        if self.stream.messages and all(work.is_unanswered for work in works):
            self.ring.begin_leaving(cause)
            for work in () if patient else works:
                work.cancel()
        return not self.stream.messages

    def _release(self, cause: str | None) -> None:
        ring = self.ring
        self.stream.drain()
        self.stream.check_closable()
        self.stream.stop()
        if open_services.pop(self, True):  # Another thread has closed it meanwhile.
            return
        release_id(ring.ring_id)
        # No thread may be moving messages while the backend lets go of its memory.
        ring.stop_messages()
        was_flushed = ring.family.flush()
        try:
            self.engine.close()
        finally:
            ring.leave(cause)
        # This rank may not call MPI again for hours, and the farewell has to leave before then.
        backoff = Backoff()
        while was_flushed and not ring.family.flush() and backoff.waited < _FLUSH_TIME:
            backoff.idle("close")
        hear_notices(ring.family, "close")


def close(services: list[Service], at_exit: bool = False) -> None:
    """Close each ring as soon as its asynchronous calls have ended.

    While an exception is on its way out they may never end, so they get little time.
    """
    error = sys.exception()
    cause = None if isinstance(error, SystemExit | GeneratorExit | None) else type(error).__name__
    grace = 0 if isinstance(error, KeyboardInterrupt) else _GRACE
    for service in services:
        service.stream.check_closable()
    backoff = Backoff()
    while not (at_exit and doomed):
        in_grace = time.monotonic() - backoff.since <= grace
        for service in services:
            if service._has_settled(at_exit or in_grace, cause):
                service._release(cause)
            elif cause and not in_grace:
                service.ring.fail(MpicollError(f"{cause} closed the ring with calls unfinished"))
        services = [service for service in services if service in open_services]
        if not services or (cause and not in_grace):
            return
        backoff.idle("close")
