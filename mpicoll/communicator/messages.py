"""A Communicator's point-to-point calls."""

from typing import Any

from ..calls import direct
from ..calls.messages import MessageWork, Status
from ..kernels.channel import MISS
from ..rings.mailbox import ANY
from .base import Base


class PointToPoint(Base):
    # Each call first offers itself to the fast path, inline: a helper would double its cost.

    def send(self, x: Any, dest: int | None, *, tag: int = 0, async_op: bool = False) -> Any:
        """Send `x` with its shape and dtype. Returns once `x` may be changed."""
        if async_op or (
            self._send(x, dest, tag) is MISS
            and direct.send_viewed(self._send, x, dest, tag) is MISS
        ):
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
            (like is not None or (result := self._recv(out, source, tag)) is MISS)
            and (result := direct.recv_viewed(self._recv, out, source, tag, like)) is MISS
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
        if not async_op and like is None:
            if self._send(x, dest, tag, out, source) is not MISS:
                return self.recv(source, tag=tag, out=out)
            if direct.sendrecv_viewed(self._send, x, dest, source, tag, out) is not MISS:
                return self.recv(source, tag=tag, out=out, like=x if out is None else None)
        return self._exchange(async_op, x, dest, source, tag, out, like)

    def probe(self, source: int = ANY, *, tag: int = ANY) -> Status:
        """Wait for a message, and give its `.source` and `.tag` without receiving it."""
        return self._messages.probe(source, tag)

    def send_object(self, obj: Any, dest: int | None, *, tag: int = 0) -> None:
        """`send` for anything that can be pickled."""
        self._messages.send_object(obj, dest, tag).complete()

    def recv_object(self, source: int | None, *, tag: int = 0) -> Any:
        """`recv` for what `send_object` sent."""
        return self._messages.recv_object(source, tag).complete()

    def _exchange(self, async_op: bool, *arguments: Any) -> Any:
        exchange = self._messages.exchange(*arguments)
        return MessageWork(exchange) if async_op else exchange.complete()
