"""A Communicator's point-to-point calls."""

import pickle
from typing import Any

from ..dispatch.engine import Engine
from ..dispatch.messages import Status, exchange_viewed
from ..dispatch.progress import MessageWork
from ..transport.mailbox import ANY
from ..transport.shortcuts import MISS, SENT
from .base import Base


class PointToPoint(Base):
    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._messages = self._service.messages
        self._replay_message = self._messages.shortcuts.exchange
        self._replay_pickle = self._messages.shortcuts.exchange_pickles

    # Each call first offers itself to the fast path, inline: a helper would double its cost.

    def send(self, x: Any, dest: int | None, *, tag: int = 0, async_op: bool = False) -> Any:
        """Send `x` with its shape and dtype. Returns once `x` may be changed."""
        if async_op or self._replay_message(x, dest, tag, None, None) is MISS:
            return self._exchange(async_op, x, dest, None, tag, None, None)
        return None

    def recv(
        self,
        source: int | None,
        *,
        tag: int = 0,
        out: Any = None,
        like: Any = None,
        async_op: bool = False,
    ) -> Any:
        """The oldest array from `source` with `tag`, either of which may be `mpicoll.ANY`."""
        if async_op or (
            like is not None
            or (result := self._replay_message(None, None, tag, out, source)) is MISS
        ):
            return self._exchange(async_op, None, None, source, tag, out, like)
        return result

    def sendrecv(
        self,
        x: Any,
        dest: int | None,
        source: int | None,
        *,
        tag: int = 0,
        out: Any = None,
        like: Any = None,
        async_op: bool = False,
    ) -> Any:
        """`send` and `recv` at once. A peer of None skips that half."""
        if async_op or (
            like is not None or (result := self._replay_message(x, dest, tag, out, source)) is MISS
        ):
            return self._exchange(async_op, x, dest, source, tag, out, like)
        return self.recv(source, tag=tag, out=out) if result is SENT else result

    def probe(self, source: int = ANY, *, tag: int = ANY) -> Status:
        """Wait for a message, and give its `.source` and `.tag` without receiving it."""
        return self._messages.probe(source, tag)

    def send_object(self, obj: Any, dest: int | None, *, tag: int = 0) -> None:
        """`send` for anything that can be pickled."""
        data = b"" if dest is None else pickle.dumps(obj, pickle.HIGHEST_PROTOCOL)
        if self._replay_pickle(data, dest, tag, None, None) is MISS:
            self._messages.send_pickle(data, dest, tag).complete()

    def recv_object(self, source: int | None, *, tag: int = 0) -> Any:
        """`recv` for what `send_object` sent."""
        if source is None or (data := self._replay_pickle(None, None, tag, None, source)) is MISS:
            return self._messages.recv_object(source, tag).complete()
        return pickle.loads(data)

    def _exchange(
        self, async_op: bool, x: Any, dest: Any, source: Any, tag: Any, out: Any, like: Any
    ) -> Any:
        if not async_op:
            result = exchange_viewed(self._replay_message, x, dest, source, tag, out, like)
            if result is SENT:
                dest, like = None, x if like is None else like
            elif result is not MISS:
                return result
        exchange = self._messages.exchange(x, dest, source, tag, out, like, None, not async_op)
        return MessageWork(exchange) if async_op else exchange.complete()
