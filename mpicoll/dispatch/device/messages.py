"""Messages from device to device. The vendors' sends have no tags, and block until received.

So the sender first offers the message on the host, where it is matched like any other. Only if the
receiver accepts within about the time that staging would take do both call the library. Otherwise
the data follows through the host, where a rank that waits for something else can drain it.
"""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from ... import dtypes
from ...arrays import Operand
from ...backend import Path
from ...kernels.device.array import DeviceArray
from ...kernels.device.connection import Message, VendorConnection
from ...kernels.device.memory import DeviceMemory, Joined
from ...kernels.device.timeline import Timeline
from ...transport.mailbox import Pending, Receive
from ...transport.ring import Ring
from ...transport.waiting import MessageWait
from ..envelopes import OFFER, Offer, Post, decode

SMALLEST_BYTES = 64 << 10
"""Below this, the round trip of an offer costs more than staging."""
PATIENCE = 2e-3
_PATIENCE_PER_BYTE = 1e-9


def foresee(ring: Ring, sent: Operand) -> tuple[Path, str]:
    """How a blocking send of `sent` would go, and why."""
    smallest = ring.settings.chunk(SMALLEST_BYTES)
    if (connection := _connection_for(ring, sent)) is None:
        return "staged", "through the host, as the ring has no vendor communicator on that device"
    if sent.data.nbytes < smallest:
        return "staged", f"through the host, which is quicker below {smallest} bytes"
    return "native", (
        f"by {connection.device.binding.title}'s send and recv if both calls are blocking and the "
        "receiver is ready in time, and otherwise through the host"
    )


def _connection_for(ring: Ring, operand: Operand) -> VendorConnection | None:
    if (timeline := Timeline.find(ring)) is None or not isinstance(operand.memory, DeviceMemory):
        return None
    return timeline.active.get(operand.memory.device)


class Rendezvous:
    """One blocking send, receive or both, of which at least one may use the vendor's library."""

    def __init__(self, post: Post) -> None:
        self._post = post
        self._timeline: Any = Timeline.find(post.ring)
        self._connection: VendorConnection | None = None
        """Set while this holds the ring's turn."""
        self._outgoing: Message | None = None
        self._incoming: int | None = None
        self.unfinished: list[tuple[str, Pending]] = []
        """What is left to do on the host."""
        self.sequel: Receive | None = None
        """The data of an offer, if it came through the host."""
        self.received: DeviceArray | None = None

    def run(
        self,
        sending: tuple[Operand, int, int] | None,
        receive: Receive | None,
        target: Operand | None,
        model: Operand | None,
    ) -> None:
        """Send (array, peer, tag), and bring what `receive` matches to `target` or `model`."""
        place = target or model
        halves = [] if receive is None else [self._receive(receive, place)]
        if sending is not None:
            halves.append(self._send(*sending, receive))
        try:
            while waits := [wait for half in halves if (wait := next(half, None)) is not None]:
                max(waits, key=lambda wait: wait.since).pause()
            if self._outgoing is not None or self._incoming is not None:
                self._queue(receive, target, place)
        except BaseException as error:
            self._post.ring.give_up(error)
        finally:
            if self._connection is not None:
                self._timeline.end_turn()

    def _send(
        self, sent: Operand, peer: int, tag: int, receive: Receive | None
    ) -> Iterator[MessageWait]:
        post, data = self._post, sent.data
        if peer == post.ring.rank or foresee(post.ring, sent)[0] != "native":
            self.unfinished.append(("send", post.send_array(peer, tag, sent)))
            return
        offer = Offer.new(sent.device)
        answer = post.listen(peer, offer.answer_tag)
        post.send(peer, tag, (dtypes.native(data.dtype), data.shape, OFFER), offer.pack())
        wait = MessageWait(post.ring, "send", answer)
        deadline = time.monotonic() + PATIENCE + data.nbytes * _PATIENCE_PER_BYTE
        # Both halves are queued as one step, so the other must be sure to come.
        while not (ready := wait.advance() and (receive is None or receive.matched)):
            if time.monotonic() > deadline or (answer.done and not _size(answer)):
                break
            yield wait
        if ready and _size(answer) and self._take_turn(sent):
            self._outgoing = peer, data
            yield from self._until_done("send", post.signal(peer, offer.data_tag, False))
        else:
            self.unfinished.append(("send", post.send_array(peer, offer.data_tag, sent)))

    def _receive(self, receive: Receive, place: Operand | None) -> Iterator[MessageWait]:
        post = self._post
        yield from self._until_done("recv", receive)
        if receive.error is not None or decode(receive.layout).form != OFFER:
            return
        offer, peer = Offer.unpack(receive.payload), receive.peer
        willing = place is not None and place.device == offer.device and self._take_turn(place)
        self.unfinished.append(("recv", post.signal(peer, offer.answer_tag, willing)))
        yield from self._until_done("recv", sequel := post.listen(peer, offer.data_tag))
        if _size(sequel):
            self.sequel = sequel
        else:
            self._incoming = peer

    def _until_done(self, name: str, pending: Pending) -> Iterator[MessageWait]:
        wait = MessageWait(self._post.ring, name, pending)
        while not wait.advance():
            yield wait

    def _take_turn(self, operand: Operand) -> bool:
        """While both ranks hold it, they have queued the same collectives, and queue no more."""
        ring = self._post.ring
        if self._connection is None and _connection_for(ring, operand) is not None:
            if not self._timeline.try_turn():
                return False
            # A collective that has just ended may have moved the ring to other devices.
            if (connection := _connection_for(ring, operand)) is None:
                self._timeline.end_turn()
            self._connection = connection
        return self._connection is not None and _connection_for(ring, operand) is self._connection

    def _queue(self, receive: Any, target: Operand | None, place: Any) -> None:
        assert self._connection is not None
        sends: list[Any] = [] if self._outgoing is None else [self._outgoing]
        memory = sends[0][1].memory if self._incoming is None else place.memory
        with memory.device, Joined(memory, [array.memory for _, array in sends]):
            self._timeline.follow(memory.device, memory.stream)
            receives = []
            if self._incoming is not None:
                dtype, shape, _ = decode(receive.layout)
                self.received = memory.empty(shape, dtype) if target is None else target.data
                plain = _is_plain(self.received)
                receives = [
                    (self._incoming, self.received if plain else memory.scratch(shape, dtype))
                ]
            for peer, array in tuple(sends):
                overlaps = any(memory.overlap(array, each) is not None for _, each in receives)
                if overlaps or not _is_plain(array):
                    sends[0] = peer, memory.scratch(array.shape, dtypes.native(array.dtype))
                    memory.copy(sends[0][1], array)
            self._connection.exchange(sends, receives, memory.stream)
            for _, array in receives:
                memory.copy(self.received, array)
            self._timeline.add(memory.device, memory.stream, "a message")


def _is_plain(array: Any) -> bool:
    return bool(array.is_dense and array.dtype.isnative)


def _size(receive: Receive) -> int:
    return int(np.size(receive.payload))  # type: ignore[arg-type]
