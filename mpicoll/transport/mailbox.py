"""Matching messages to receives. Nothing here blocks: `progress` moves what it can."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator, MutableSequence
from itertools import repeat
from typing import NamedTuple, Protocol

import numpy as np

from ..errors import MpicollError
from .matching import ANY, Queue, patterns
from .shortcuts import MessageShortcuts
from .state import MAIL
from .threads import uses_mpi

DRAIN_LIMIT = 4 << 30
"""The most bytes of messages that a ring holds before their receives are posted."""
_BOOKKEEPING_BYTES = 512
_ALWAYS_DRAINED = 4096
_PUSHED_AT_ONCE = 256 << 10
"""Copying more would keep the caller of an asynchronous send from its own work."""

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
        self.transfer: Transfer | None = None
        self._watcher: Callable[[], None] | None = None

    def watch(self, watcher: Callable[[], None]) -> None:
        """Have `watcher` called, perhaps twice and under the mailbox's lock, once this is done."""
        self._watcher = watcher
        if self.done:
            self.finish()

    def finish(self) -> None:
        self.done, self.transfer = True, None
        watcher, self._watcher = self._watcher, None
        if watcher is not None:
            watcher()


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
        self.patterns = patterns(peer, envelope.tag)
        self.payload: np.ndarray | None = None
        self.held = 0
        self.receive: Receive | None = None


class Mailbox:
    def __init__(self, rank: int, routes: list[Link], state: MutableSequence[int]) -> None:
        self._rank = rank
        self._state = state
        self._lock = threading.RLock()
        self._inside = False
        self._outgoing: dict[int, deque[Pending]] = {}
        self._posted: Queue[Receive] = Queue()
        self._unclaimed: Queue[_Arrival] = Queue()
        self._arriving: list[_Arrival] = []
        self._held = 0
        self._steps_out: Counter[int] = Counter()
        self._steps_in: Counter[int] = Counter()
        self._shut = False
        self.shortcuts = MessageShortcuts()
        self.route(routes)

    def route(self, routes: list[Link]) -> None:
        """Reach each rank through its entry in `routes`."""
        self.routes = routes
        self._links = list({link: None for r, link in enumerate(routes) if r != self._rank})

    def __enter__(self) -> None:
        self._lock.acquire()
        if self._inside:
            self._lock.release()
            raise MpicollError("a signal handler used mpicoll while its thread was in mpicoll")
        self._inside, self._state[MAIL] = True, 1

    def __exit__(self, *exception: object) -> None:
        waiting = self._posted.filed or self._unclaimed.filed
        self._state[MAIL] = 1 if waiting or self._outgoing or self._arriving or self._shut else 0
        self._inside = False
        self._lock.release()

    @uses_mpi
    def send(self, peer: int, envelope: Envelope, payload: np.ndarray) -> Pending:
        send = Pending(peer, envelope.tag)
        with self:
            if self._shut:
                pass  # Whoever waits for it learns why.
            elif peer == self._rank:
                self._admit(arrival := _Arrival(peer, envelope))
                receive = arrival.receive
                has_place = receive is not None and receive.payload is not None
                arrival.payload = payload if has_place else payload.copy()
                arrival.done = send.done = True
                if receive is not None:
                    self._deliver(arrival, receive)
            else:
                send.transfer = self.routes[peer].post(peer, envelope, payload)
                self._outgoing.setdefault(peer, deque()).append(send)
                if envelope.nbytes <= _PUSHED_AT_ONCE:
                    self._push(peer)
        return send

    def receive(self, receive: Receive) -> None:
        with self:
            wanted = ((receive.peer, receive.tag),)
            if (arrival := self._unclaimed.oldest(wanted)) is None:
                self._posted.add(receive, wanted)
            elif self._pair(receive, arrival):
                self._unclaimed.remove(arrival, arrival.patterns)

    def steps(self, pending: Pending) -> int:
        """A count that grows while `pending`, or a message that it is behind, gets further."""
        counts = self._steps_in if isinstance(pending, Receive) else self._steps_out
        return counts.get(pending.peer, 0)

    @property
    def is_full(self) -> bool:
        """Whether a message is stuck behind the drain limit."""
        return any(not self._has_room(a) for a in self._arriving if a.payload is None)

    @uses_mpi
    def progress(self, drain: bool) -> bool:
        """Whether anything moved. With `drain`, also take in large messages nobody asked for."""
        if self._shut:  # Its lock may be lost, to Ctrl-C or to a fork.
            return False
        with self:
            if self._shut:
                return False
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
        return (self._outgoing, self._arriving) if self._outgoing or self._arriving else None

    def stop(self) -> object:
        """`shut`, once no other thread is in here, and let go of the messages nobody took."""
        with self:
            self._unclaimed = Queue()
            return self.shut()

    def _admit(self, arrival: _Arrival) -> None:
        while receive := self._posted.oldest(arrival.patterns):
            self._posted.remove(receive, ((receive.peer, receive.tag),))
            if self._pair(receive, arrival):
                return
        self._unclaimed.add(arrival, arrival.patterns)

    def _pair(self, receive: Receive, arrival: _Arrival) -> bool:
        if receive.accept is None:
            receive.peer, receive.tag = arrival.peer, arrival.tag
            receive.finish()
            return False
        try:
            receive.payload = receive.accept(arrival.peer, arrival.envelope)
        except Exception as error:
            receive.error = error
            receive.finish()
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
        receive.finish()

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
        if moved and (receive is not None or not arrival.done):
            self._steps_in[arrival.peer] += 1
            self._steps_in[ANY] += 1
        if arrival.done:
            self._arriving.remove(arrival)
            if receive is not None:
                self._deliver(arrival, receive)
        return moved

    def _push(self, peer: int) -> bool:
        queue, moved = self._outgoing[peer], False
        while queue:
            moved |= _step(queue[0])
            self._steps_out[peer] += moved
            if not queue[0].done:
                return moved
            queue.popleft()
        del self._outgoing[peer]
        return moved


def _step(pending: Pending) -> bool:
    assert pending.transfer is not None
    try:
        moved = next(pending.transfer, None)
    except BaseException:
        # Until the ring is broken, another thread would take the ended generator for success.
        pending.transfer = repeat(False)
        raise
    if moved is None:
        pending.finish()
    return moved is not False
