"""A Communicator's point-to-point calls."""

import pickle
from typing import Any, Literal, TypeVar, overload

import numpy as np

from ..dispatch.engine import Engine
from ..dispatch.messages import Check, Status
from ..dispatch.work import Work
from ..transport.cores import MISS
from ..transport.transfers import ANY
from .base import Base

A = TypeVar("A")
Peer = int | np.integer[Any] | None
Tag = int | np.integer[Any]


class PointToPoint(Base):
    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._messages = self._service.messages

    # Each call first offers itself to compiled code, inline: a helper would double its cost.

    # fmt: off
    @overload
    def send(self, x: Any, dest: Peer, *, tag: Tag = 0,
             async_op: Literal[False] = False) -> None: ...
    @overload
    def send(self, x: Any, dest: Peer, *, tag: Tag = 0, async_op: Literal[True]) -> Work[None]: ...
    @overload
    def send(self, x: Any, dest: Peer, *, tag: Tag = 0, async_op: bool) -> Work[None] | None: ...
    # fmt: on
    def send(self, x: Any, dest: Peer, *, tag: Tag = 0, async_op: bool = False) -> Any:
        """Send an array with its shape and dtype.

        Args:
            x: An array, a tensor or a number.
            dest: The rank to send to, or None to send nothing.
            tag: From 0 to 2**63 - 1. Messages with one peer and tag keep their order.
            async_op: Whether to return a `Work` at once.

        Returns:
            None, once `x` may be changed. That need not wait for the receive.

        Raises:
            TypeError, ValueError: An argument is wrong. Nothing is sent.
            PeerError: `dest` has died or left the ring.
            CollectiveTimeoutError: Nothing has moved for the ring's timeout.
        """
        result = self._messages.try_arrays(x, dest, None, tag, None, None, async_op)
        if result is MISS:
            return self._messages.exchange(x, dest, None, tag, None, None, async_op)
        return result

    # fmt: off
    @overload
    def recv(self, source: Peer, *, tag: Tag = 0, out: None = None, like: None = None,
             check: Check | None = None, async_op: Literal[False] = False) -> np.ndarray: ...
    @overload
    def recv(self, source: Peer, *, tag: Tag = 0, out: None = None, like: A,
             check: Check | None = None, async_op: Literal[False] = False) -> A: ...
    @overload
    def recv(self, source: Peer, *, tag: Tag = 0, out: A, like: Any = None,
             check: Check | None = None, async_op: Literal[False] = False) -> A: ...
    @overload
    def recv(self, source: Peer, *, tag: Tag = 0, out: None = None, like: None = None,
             check: Check | None = None, async_op: Literal[True]) -> Work[np.ndarray]: ...
    @overload
    def recv(self, source: Peer, *, tag: Tag = 0, out: None = None, like: A,
             check: Check | None = None, async_op: Literal[True]) -> Work[A]: ...
    @overload
    def recv(self, source: Peer, *, tag: Tag = 0, out: A, like: Any = None,
             check: Check | None = None, async_op: Literal[True]) -> Work[A]: ...
    @overload
    def recv(self, source: Peer, *, tag: Tag = 0, out: Any = None, like: Any = None,
             check: Check | None = None, async_op: bool) -> Any: ...
    # fmt: on
    def recv(
        self,
        source: Peer,
        *,
        tag: Tag = 0,
        out: Any = None,
        like: Any = None,
        check: Check | None = None,
        async_op: bool = False,
    ) -> Any:
        """Receive the oldest array from `source` with `tag`.

        Args:
            source: A rank, `mpicoll.ANY`, or None to receive nothing.
            tag: The message's tag, or `mpicoll.ANY`.
            out: An array of the message's shape and dtype to fill.
            like: An array of the library, and on the device, in which a new result is made.
            check: `check(dtype, shape)` gives a reason to refuse the message, or None.
            async_op: Whether to return a `Work` at once.

        Returns:
            `out`, or else a new array, or a number where one was sent.

        Raises:
            MismatchError: The message does not fit `out`, fails `check` or is an object. It is
                still there to be received.
            TypeError, ValueError: An argument is wrong.
            PeerError: `source` has died, or left the ring without sending the message.
            CollectiveTimeoutError: Nothing has moved for the ring's timeout.
        """
        if check is None:
            result = self._messages.try_arrays(None, None, source, tag, out, like, async_op)
            if result is not MISS:
                return result
        return self._messages.exchange(None, None, source, tag, out, like, async_op, check)

    # fmt: off
    @overload
    def sendrecv(self, x: A, dest: Peer, source: Peer, *, tag: Tag = 0, out: None = None,
                 like: None = None, async_op: Literal[False] = False) -> A: ...
    @overload
    def sendrecv(self, x: Any, dest: Peer, source: Peer, *, tag: Tag = 0, out: None = None,
                 like: A, async_op: Literal[False] = False) -> A: ...
    @overload
    def sendrecv(self, x: Any, dest: Peer, source: Peer, *, tag: Tag = 0, out: A,
                 like: Any = None, async_op: Literal[False] = False) -> A: ...
    @overload
    def sendrecv(self, x: A, dest: Peer, source: Peer, *, tag: Tag = 0, out: None = None,
                 like: None = None, async_op: Literal[True]) -> Work[A]: ...
    @overload
    def sendrecv(self, x: Any, dest: Peer, source: Peer, *, tag: Tag = 0, out: None = None,
                 like: A, async_op: Literal[True]) -> Work[A]: ...
    @overload
    def sendrecv(self, x: Any, dest: Peer, source: Peer, *, tag: Tag = 0, out: A,
                 like: Any = None, async_op: Literal[True]) -> Work[A]: ...
    @overload
    def sendrecv(self, x: Any, dest: Peer, source: Peer, *, tag: Tag = 0, out: Any = None,
                 like: Any = None, async_op: bool) -> Any: ...
    # fmt: on
    def sendrecv(
        self,
        x: Any,
        dest: Peer,
        source: Peer,
        *,
        tag: Tag = 0,
        out: Any = None,
        like: Any = None,
        async_op: bool = False,
    ) -> Any:
        """`send` and `recv` at once.

        Args:
            x: What to send. It may overlap `out`.
            dest, source: As for `send` and `recv`. None skips that half.
            tag: Of both messages.
            out, like: As for `recv`. Without either, the result is like `x`.
            async_op: Whether to return a `Work` at once.

        Returns:
            What `recv` would, once both halves have ended.

        Raises:
            The errors of `send` and of `recv`. After a wrong argument nothing is sent.
        """
        result = self._messages.try_arrays(x, dest, source, tag, out, like, async_op)
        if result is MISS:
            return self._messages.exchange(x, dest, source, tag, out, like, async_op)
        return result

    @overload
    def probe(
        self, source: Tag = ANY, *, tag: Tag = ANY, block: Literal[True] = True
    ) -> Status: ...
    @overload
    def probe(self, source: Peer = ANY, *, tag: Tag = ANY, block: bool = True) -> Status | None: ...
    def probe(self, source: Peer = ANY, *, tag: Tag = ANY, block: bool = True) -> Status | None:
        """Look at the oldest message from `source` with `tag`, without receiving it.

        Args:
            source, tag: As for `recv`.
            block: Whether to wait for a message.

        Returns:
            Its `source`, `tag`, `shape` and `dtype`, or None if there is none and `block` is false.

        Raises:
            The errors of `recv`, other than MismatchError.
        """
        result = self._messages.try_probe(source, tag, block)
        return self._messages.probe(source, tag, block) if result is MISS else result

    # fmt: off
    @overload
    def send_object(self, obj: Any, dest: Peer, *, tag: Tag = 0,
                    async_op: Literal[False] = False) -> None: ...
    @overload
    def send_object(self, obj: Any, dest: Peer, *, tag: Tag = 0,
                    async_op: Literal[True]) -> Work[None]: ...
    @overload
    def send_object(self, obj: Any, dest: Peer, *, tag: Tag = 0,
                    async_op: bool) -> Work[None] | None: ...
    # fmt: on
    def send_object(self, obj: Any, dest: Peer, *, tag: Tag = 0, async_op: bool = False) -> Any:
        """`send` for anything that can be pickled.

        Args:
            obj: It is pickled before the call returns, and may then be changed.
            dest, tag, async_op: As for `send`.

        Returns:
            None, or a `Work`.

        Raises:
            The errors of `send`, and of pickling.
        """
        data = b"" if dest is None else pickle.dumps(obj, pickle.HIGHEST_PROTOCOL)
        result = self._messages.try_pickles(data, dest, None, tag, None, None, async_op)
        return self._messages.send_pickle(data, dest, tag, async_op) if result is MISS else result

    @overload
    def recv_object(self, source: Peer, *, tag: Tag = 0, async_op: Literal[True]) -> Work[Any]: ...
    @overload
    def recv_object(self, source: Peer, *, tag: Tag = 0, async_op: bool = False) -> Any: ...
    def recv_object(self, source: Peer, *, tag: Tag = 0, async_op: bool = False) -> Any:
        """`recv` for what `send_object` sent.

        Args:
            source, tag, async_op: As for `recv`.

        Returns:
            The object, or a `Work`.

        Raises:
            MismatchError: The message is an array. It is still there to be received.
            The other errors of `recv`, and those of unpickling.
        """
        result = self._messages.try_pickles(None, None, source, tag, None, None, async_op)
        return self._messages.recv_object(source, tag, async_op) if result is MISS else result
