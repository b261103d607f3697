"""All that serves one open ring, and closing it."""

import time

from ..rings.ring import hear_notices
from ..rings.waiting import Backoff
from ..streams import Stream
from .creation import ids_in_use
from .engine import Engine
from .messages import Messages, MessageWork

_UNANSWERED_GRACE = 2.0
"""Seconds for which closing waits for a message that has been asked for and has not begun."""

open_services: dict["Service", None] = {}


class Service:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.ring = engine.ring
        self.stream = Stream(engine.ring)
        self.messages = Messages(self.stream, engine.shortcuts)
        open_services[self] = None

    def synchronize(self) -> None:
        self.stream.check_process()
        self.stream.drain()
        for work in tuple(self.stream.messages):
            work.wait()
        self.stream.raise_unseen()

    def _has_settled(self, waited: float) -> bool:
        for work in tuple(self.stream.messages):
            assert isinstance(work, MessageWork)
            if not work.done() and waited > _UNANSWERED_GRACE and work.is_unanswered:
                work.cancel()
        return self.stream.is_idle and not self.stream.messages

    def _release(self) -> None:
        self.stream.drain()
        self.stream.stop()
        self.stream.check_unused()
        del open_services[self]
        ids_in_use.discard(self.ring.ring_id)
        try:
            self.engine.close()
        finally:
            self.ring.leave()
            hear_notices(self.ring.family, "close")


def close(services: list[Service]) -> None:
    """Close each ring as soon as its asynchronous calls have ended."""
    backoff = Backoff()
    while True:
        for service in services:
            if service._has_settled(time.monotonic() - backoff.since):
                service._release()
        if not (services := [service for service in services if service in open_services]):
            return
        backoff.idle("close")
