"""Matching messages to receives. Nothing here blocks: `progress` moves what it can."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, MutableSequence
from typing import NamedTuple, Protocol

import numpy as np

from .state import MAIL

ANY = -(1 << 30)
"""As a source or tag: whichever comes. Not -1, which slips in as `rank - 1` on rank 0."""
DRAIN_LIMIT = 4 << 30
"""The most bytes of messages that a ring holds before their receives are posted."""
_BOOKKEEPING_BYTES = 512
_ALWAYS_DRAINED = 4096

Transfer = Iterator[bool]
"""Each step moves what it can and says whether that was anything. It ends with the transfer."""


class Envelope(NamedTuple):
    tag: int
    nbytes: int
    layout: bytes
    """What the bytes are; opaque here."""


class Link(Protocol):
    """An ordered way to and from some of a ring's ranks, one message at a time each way."""

    def post(self, peer: int, envelope: Envelope, payload: np.ndarray) -> Transfer: ...

    def poll(self) -> tuple[int, Envelope] | None:
        """The next envelope from any peer whose last message has been fetched."""

    def fetch(self, peer: int, payload: np.ndarray) -> Transfer: ...

    def sent(self, peer: int) -> int:
        """What `peer` needs, once this rank has left, to ask `is_exhausted`."""

    def is_exhausted(self, peer: int, sent: int) -> bool:
        """Whether no more envelopes will come from `peer`, which has left."""


class Pending:
    """A send or a receive."""

    def __init__(self, peer: int, tag: int) -> None:
        self.peer = peer
        self.tag = tag
        self.done = False
        self.error: Exception | None = None
        self.steps = 0
        """Grows with each bit of progress."""
        self.transfer: Transfer | None = None


class Receive(Pending):
    def __init__(
        self, source: int, tag: int, accept: Callable[[int, Envelope], np.ndarray | None] | None
    ) -> None:
        """`accept` gives the bytes to fill, None for new ones, or raises to leave the message.

        Without it this is a probe, which only learns the message's peer and tag.
        """
        super().__init__(source, tag)
        self.accept = accept
        self.payload: np.ndarray | None = None
        self.layout = b""
        self.matched = False


class _Arrival(Pending):
    def __init__(self, peer: int, envelope: Envelope) -> None:
        super().__init__(peer, envelope.tag)
        self.envelope = envelope
        self.payload: np.ndarray | None = None
        self.held = 0
        self.receive: Receive | None = None


def _fits(receive: Receive, arrival: Pending) -> bool:
    source, tag = receive.peer, receive.tag
    # Negative tags are mpicoll's own, and never match ANY.
    return source in (ANY, arrival.peer) and (
        arrival.tag >= 0 if tag == ANY else tag == arrival.tag
    )


class Mailbox:
    def __init__(self, rank: int, routes: list[Link], state: MutableSequence[int]) -> None:
        self._rank = rank
        self._state = state
        self._lock = threading.Lock()
        self._outgoing: dict[int, deque[Pending]] = {}
        self._posted: list[Receive] = []
        self._unclaimed: deque[_Arrival] = deque()
        self._arriving: list[_Arrival] = []
        self._held = 0
        self._shut = False
        self.route(routes)

    def route(self, routes: list[Link]) -> None:
        """Reach each rank through its entry in `routes`."""
        self.routes = routes
        self._links = list({link: None for r, link in enumerate(routes) if r != self._rank})

    def __enter__(self) -> None:
        self._lock.acquire()
        self._state[MAIL] = 1

    def __exit__(self, *exception: object) -> None:
        busy = self._outgoing or self._posted or self._unclaimed or self._arriving or self._shut
        self._state[MAIL] = 1 if busy else 0
        self._lock.release()

    def send(self, peer: int, envelope: Envelope, payload: np.ndarray) -> Pending:
        send = Pending(peer, envelope.tag)
        with self:
            if peer == self._rank:
                arrival = _Arrival(peer, envelope)
                arrival.payload, arrival.done, send.done = payload.copy(), True, True
                self._admit(arrival)
            else:
                send.transfer = self.routes[peer].post(peer, envelope, payload)
                self._outgoing.setdefault(peer, deque()).append(send)
                self._push(peer)
        return send

    def receive(self, receive: Receive) -> None:
        with self:
            arrival = next((a for a in self._unclaimed if _fits(receive, a)), None)
            if arrival is None:
                self._posted.append(receive)
            elif self._pair(receive, arrival):
                self._unclaimed.remove(arrival)

    @property
    def is_full(self) -> bool:
        """Whether a message is stuck behind the drain limit."""
        return any(not self._has_room(a) for a in self._arriving if a.payload is None)

    def progress(self, drain: bool) -> bool:
        """Whether anything moved. With `drain`, also take in large messages nobody asked for."""
        if self._shut:
            return False
        with self:
            moved = False
            for peer in list(self._outgoing):
                moved |= self._push(peer)
            for link in self._links:
                # One at a time, so that later messages can stay for the fast path.
                if (found := link.poll()) is not None:
                    moved = True
                    self._arriving.append(arrival := _Arrival(*found))
                    self._admit(arrival)
            for arrival in tuple(self._arriving):
                moved |= self._pull(arrival, drain)
            return moved

    def shut(self) -> object:
        """Stop for good. Returns what holds the memory of unfinished transfers."""
        self._shut = True
        self._state[MAIL] = 1
        self._unclaimed = deque()
        return (self._outgoing, self._arriving) if self._outgoing or self._arriving else None

    def _admit(self, arrival: _Arrival) -> None:
        while receive := next((r for r in self._posted if _fits(r, arrival)), None):
            self._posted.remove(receive)
            if self._pair(receive, arrival):
                return
        self._unclaimed.append(arrival)

    def _pair(self, receive: Receive, arrival: _Arrival) -> bool:
        if receive.accept is None:
            receive.peer, receive.tag, receive.done = arrival.peer, arrival.tag, True
            return False
        try:
            receive.payload = receive.accept(arrival.peer, arrival.envelope)
        except Exception as error:
            receive.error, receive.done = error, True
            return False
        receive.peer, receive.matched, arrival.receive = arrival.peer, True, receive
        receive.layout = arrival.envelope.layout
        self._held -= arrival.held
        if arrival.done:
            self._deliver(arrival, receive)
        return True

    def _deliver(self, arrival: _Arrival, receive: Receive) -> None:
        if receive.payload is None:
            receive.payload = arrival.payload
        elif receive.payload is not arrival.payload:
            receive.payload[:] = arrival.payload
        receive.done = True

    def _has_room(self, arrival: _Arrival) -> bool:
        return self._held + arrival.envelope.nbytes <= DRAIN_LIMIT

    def _pull(self, arrival: _Arrival, drain: bool) -> bool:
        receive, nbytes = arrival.receive, arrival.envelope.nbytes
        if arrival.payload is None:
            if receive is None:
                if not ((drain or nbytes <= _ALWAYS_DRAINED) and self._has_room(arrival)):
                    return False
                arrival.held = nbytes + _BOOKKEEPING_BYTES
                self._held += arrival.held
            wanted = receive.payload if receive is not None else None
            arrival.payload = np.empty(nbytes, np.uint8) if wanted is None else wanted
            arrival.transfer = self.routes[arrival.peer].fetch(arrival.peer, arrival.payload)
        moved = _step(arrival)
        if receive is not None:
            receive.steps = arrival.steps
        if arrival.done:
            self._arriving.remove(arrival)
            if receive is not None:
                self._deliver(arrival, receive)
        return moved

    def _push(self, peer: int) -> bool:
        queue, moved = self._outgoing[peer], False
        while queue:
            moved |= _step(queue[0])
            if not queue[0].done:
                queue[-1].steps += moved
                return moved
            queue.popleft()
        del self._outgoing[peer]
        return moved


def _step(pending: Pending) -> bool:
    assert pending.transfer is not None
    moved = next(pending.transfer, None)
    if moved is None:
        pending.done, pending.transfer = True, None
    pending.steps += moved is not False
    return moved is not False
