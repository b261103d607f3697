"""All that serves one open ring, and closing it."""

import sys
import time
from threading import get_ident
from types import FrameType

from ..errors import MpicollError
from ..transport.ring import doomed, hear_notices
from ..transport.state import COMPILED, GATE
from ..transport.threads import Worker
from ..transport.waiting import Backoff
from . import reentry
from .engine import Engine
from .messages import Messages
from .progress import MessageWork
from .stream import Stream

_GRACE = 2.0
"""Seconds that closing waits for a message that has not begun, or for anything after an error."""
_FLUSH_TIME = 0.1

open_services: dict["Service", None] = {}
_put_off: dict["Service", float] = {}
"""Rings that a thread of mpicoll's is to close, and since when."""
_is_exiting = False


class Service:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.ring = engine.ring
        self.stream = Stream(engine.ring)
        self.messages = Messages(self.stream, engine.backends)
        self._interrupted: FrameType | None = None
        open_services[self] = None

    def put_off_close(self, communicator: object) -> bool:
        """Have a thread close the ring, if the caller has come in on top of mpicoll's own code.

        It is then a finalizer, a signal handler or a callback, and must not wait for anything.
        """
        frames = reentry.interrupted_frames()
        if not frames or self not in open_services:
            return False
        # A function from `enqueue` is at a clean point, from which other rings can be waited for.
        if frames[0].f_code is Stream._execute.__code__ and self.stream._runner != get_ident():
            return False
        if not _is_exiting:
            self._interrupted = reentry.call_on(communicator, frames)
            self.ring.admits = self._is_in_earlier_call
            self.ring.state[GATE] += 1
            _put_off[self] = time.monotonic()
            _closer.wake()
        return True

    def _is_in_earlier_call(self) -> bool:
        is_interrupted_call = any(frame is self._interrupted for frame in reentry.stack())
        return is_interrupted_call or self.stream._runner == get_ident()

    def _is_in_use(self) -> bool:
        if self._interrupted is not None and reentry.is_running(self._interrupted):
            return True
        return self.stream._runner is not None or bool(self.ring.state[COMPILED])

    def synchronize(self) -> None:
        self.stream.check_process()
        self.stream.drain()
        for work in self.messages.under_way():
            work._await_end()
        self.stream.raise_unseen()

    def _has_settled(self, patient: bool, cause: str | None) -> bool:
        """Whether all asynchronous calls have ended. Once only receives remain, tell the peers."""
        for work in self.messages.under_way():
            work._advance()
        if not self.stream.is_idle:
            return False
        works = [work for work in self.messages.under_way() if isinstance(work, MessageWork)]
        if works and all(work.is_unanswered for work in works):
            self.ring.begin_leaving(cause)
            for work in () if patient else works:
                work.give_up()
        return not (self.messages.under_way() or self.stream.messages)

    def _release(self, cause: str | None) -> None:
        ring = self.ring
        self.stream.drain()
        self.stream.check_closable()
        self.stream.stop()
        if open_services.pop(self, True):  # Another thread has closed it meanwhile.
            return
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


def _close_those_put_off() -> None:
    backoff = Backoff()
    while _put_off:
        for service, since in tuple(_put_off.items()):
            patient = _is_exiting or time.monotonic() - since <= _GRACE
            if not service._is_in_use() and service._has_settled(patient, None):
                try:
                    service._release(None)
                finally:
                    del _put_off[service]
                service.stream.raise_unseen()
        if _put_off:
            backoff.idle("close")


_closer = Worker("mpicoll closing", _close_those_put_off)


def close(services: list[Service], at_exit: bool = False) -> None:
    """Close each ring as soon as its asynchronous calls have ended.

    While an exception is on its way out they may never end, so they get little time.
    """
    global _is_exiting
    error = sys.exception()
    cause = None if isinstance(error, SystemExit | GeneratorExit | None) else type(error).__name__
    grace = 0 if isinstance(error, KeyboardInterrupt) else _GRACE
    backoff = Backoff()
    if at_exit:
        _is_exiting = True
        if _put_off and not _closer.wake():
            _close_those_put_off()
        services = [service for service in services if service not in _put_off]
    for service in services:
        service.stream.check_closable()
    while not (at_exit and doomed):
        in_grace = time.monotonic() - backoff.since <= grace
        for service in services:
            if service._has_settled(at_exit or in_grace, cause):
                service._release(cause)
            elif cause and not in_grace:
                service.ring.fail(MpicollError(f"{cause} closed the ring with calls unfinished"))
        services = [service for service in services if service in open_services]
        if not (services or (at_exit and _put_off)) or (cause and not in_grace):
            return
        backoff.idle("close")
