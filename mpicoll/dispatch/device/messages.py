"""Messages from device to device. A backend's sends have no tags, and block until received.

So the sender first offers the message on the host, where it is matched like any other. Only if the
receiver accepts within about the time that staging would take do both call the library. Otherwise
the data follows through the host, where a rank that waits for something else can drain it.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from ... import dtypes
from ...arrays import CPU, Operand
from ...backend import Backend, Path
from ...errors import MismatchError
from ...kernels.device.array import DeviceArray
from ...kernels.device.connection import Message, VendorConnection
from ...kernels.device.memory import DeviceMemory, Joined
from ...kernels.device.timeline import Timeline
from ...kernels.registry import Backends
from ...transport.layouts import FORM, OFFER
from ...transport.message_wait import MessageWait
from ...transport.ring import Ring
from ...transport.transfers import DONE, MATCHED, MISFIT, Transfer
from ..envelopes import Offer, Post

SMALLEST_BYTES = 64 << 10
"""Below this, the round trip of an offer costs more than staging."""
PATIENCE = 2e-3
_PATIENCE_PER_BYTE = 1e-9


def foresee(ring: Ring, backends: Backends, sent: Operand) -> tuple[Path, str]:
    """How a blocking send of `sent` would go, and why."""
    smallest = ring.settings.chunk(SMALLEST_BYTES)
    if (connection := _connection_for(ring, sent)) is not None:
        whose = f"{connection.device.binding.title}'s"
    elif _plug_in_for(backends, sent) is not None:
        whose = "the backend's"
    else:
        return "staged", "through the host, as the ring has no vendor communicator on that device"
    if sent.data.nbytes < smallest:
        return "staged", f"through the host, which is quicker below {smallest} bytes"
    return "native", (
        f"by {whose} send and recv if both calls are blocking and the receiver is ready in time, "
        "and otherwise through the host"
    )


def _plug_in_for(backends: Backends, operand: Operand) -> Backend | None:
    """The ring's backend for that device, if it has the optional `send` and `recv`."""
    for backend in tuple(backends.started.values()):
        if backend.device == operand.device != CPU and hasattr(backend, "send"):
            return backend if hasattr(backend, "recv") else None
    return None


def _connection_for(ring: Ring, operand: Operand) -> VendorConnection | None:
    if (timeline := Timeline.find(ring)) is None or not isinstance(operand.memory, DeviceMemory):
        return None
    return timeline.active.get(operand.memory.device)


class Rendezvous:
    """One blocking send, receive or both, of which at least one may use the device's backend."""

    def __init__(self, messages: Any, vet: Callable[[Transfer], None]) -> None:
        """`vet` raises MismatchError for a message that is not the one wanted."""
        post: Post = messages.post
        self._messages, self._post, self._vet = messages, post, vet
        self._plug_in: Any = None
        """Set while this holds the turn at its `send` and `recv`."""
        self._misfit: MismatchError | None = None
        self._timeline: Any = Timeline.find(post.ring)
        self._connection: VendorConnection | None = None
        """Set while this holds the ring's turn."""
        self._outgoing: Message | None = None
        self._incoming: int | None = None
        self._unfinished: list[Transfer] = []
        """What is left to do on the host."""
        self.sequel: Transfer | None = None
        """The data of an offer, if it came through the host."""
        self.received: DeviceArray | None = None

    def run(
        self,
        sending: tuple[Operand, int, int] | None,
        receive: Transfer | None,
        place: Operand | None,
    ) -> None:
        """Send (array, peer, tag), and bring what `receive` matches to its `out` or by `place`."""
        halves = []
        if receive is not None:
            halves.append(self._receive(self._post.start(receive), place))
        if sending is not None:
            halves.append(self._send(*sending, receive))
        try:
            while waits := [wait for half in halves if (wait := next(half, None)) is not None]:
                max(waits, key=lambda wait: wait.since).pause()
            if self._plug_in is not None:
                self._call_plug_in(receive, place)
            elif self._outgoing is not None or self._incoming is not None:
                self._queue(receive, place)
        except BaseException as error:
            self._post.ring.give_up(error)
        finally:
            if self._connection is not None:
                self._timeline.end_turn()
            if self._plug_in is not None:
                self._messages.plug_in_turn.release()
        for transfer in self._unfinished:
            self._post.complete(transfer)
        if self._misfit is not None:
            raise self._misfit

    def _send(
        self, sent: Operand, peer: int, tag: int, receive: Transfer | None
    ) -> Iterator[MessageWait]:
        post, data = self._post, sent.data
        if (
            peer == post.ring.rank
            or foresee(post.ring, self._messages.backends, sent)[0] != "native"
        ):
            self._unfinished.append(post.start(post.sending_array(peer, tag, sent)))
            return
        offer = Offer.new(sent.device)
        answer = post.listen(peer, offer.answer_tag)
        layout = post.announce(peer, dtypes.native(data.dtype), data.shape, OFFER)
        self._unfinished.append(post.start(post.sending(peer, tag, layout, offer.pack())))
        wait = MessageWait(post.ring, answer)
        deadline = time.monotonic() + PATIENCE + data.nbytes * _PATIENCE_PER_BYTE
        # Both halves are queued as one step, so the other must be sure to come.
        while not (
            ready := wait.advance() and (receive is None or MATCHED <= receive.stage < MISFIT)
        ):
            if time.monotonic() > deadline or (answer.stage == DONE and not answer.nbytes):
                break
            yield wait
        if ready and answer.nbytes and self._take_turn(sent):
            self._outgoing, self._sent = (peer, data), sent
            yield from self._until_done(post.signal(peer, offer.data_tag, False))
        else:
            self._unfinished.append(post.start(post.sending_array(peer, offer.data_tag, sent)))

    def _receive(self, receive: Transfer, place: Operand | None) -> Iterator[MessageWait]:
        post = self._post
        yield from self._until_done(receive)
        try:
            self._vet(receive)
        except MismatchError as error:
            self._misfit = error
        if self._misfit is not None or receive.layout & FORM != OFFER:
            return
        offer, peer = Offer.unpack(receive.data), receive.peer
        willing = place is not None and place.device == offer.device and self._take_turn(place)
        self._unfinished.append(post.signal(peer, offer.answer_tag, willing))
        yield from self._until_done(sequel := post.listen(peer, offer.data_tag))
        if sequel.nbytes:
            self.sequel = sequel
        else:
            self._incoming = peer

    def _until_done(self, transfer: Transfer) -> Iterator[MessageWait]:
        wait = MessageWait(self._post.ring, transfer)
        while not wait.advance():
            yield wait

    def _take_turn(self, operand: Operand) -> bool:
        """While both ranks hold it, they have queued the same collectives, and queue no more."""
        ring, messages = self._post.ring, self._messages
        backend = _plug_in_for(messages.backends, operand)
        if backend is not None or self._plug_in is not None:
            is_free = self._plug_in is None and self._connection is None and messages.stream.is_idle
            if is_free and messages.plug_in_turn.acquire(False):
                self._plug_in = backend
            return backend is self._plug_in
        if self._connection is None and _connection_for(ring, operand) is not None:
            if not self._timeline.try_turn():
                return False
            # A collective that has just ended may have moved the ring to other devices.
            if (connection := _connection_for(ring, operand)) is None:
                self._timeline.end_turn()
            self._connection = connection
        return self._connection is not None and _connection_for(ring, operand) is self._connection

    def _call_plug_in(self, receive: Any, place: Any) -> None:
        steps: list[Callable[[], object]] = []
        if self._incoming is not None:
            dtype, shape = self._post.contents(receive)
            # A buffer of its own unless `out` is plain, and nothing is sent that it may overlap.
            is_direct = self._outgoing is None and receive.out is not None and _is_flat(receive.out)
            buffer = receive.out if is_direct else place.memory.empty(shape, dtype)
            steps.append(partial(self._plug_in.recv, buffer.reshape(-1), self._incoming))
        if self._outgoing is not None:
            peer, x = self._outgoing
            if not _is_flat(x):
                x = self._sent.memory.empty(x.shape, dtypes.native(x.dtype))
                self._sent.memory.copy(x, self._sent.data)
            # Both may block, so round any circle of ranks one must receive first.
            place_in_order = 0 if self._post.ring.rank < peer else len(steps)
            steps.insert(place_in_order, partial(self._plug_in.send, x.reshape(-1), peer))
        for step in steps:
            step()
        if self._incoming is not None:
            self.received = buffer
            if receive.out is not None and not is_direct:
                place.memory.copy(receive.out, buffer)

    def _queue(self, receive: Any, place: Any) -> None:
        assert self._connection is not None
        sends: list[Any] = [] if self._outgoing is None else [self._outgoing]
        memory = sends[0][1].memory if self._incoming is None else place.memory
        with memory.device, Joined(memory, [array.memory for _, array in sends]):
            self._timeline.follow(memory.device, memory.stream)
            receives = []
            if self._incoming is not None:
                dtype, shape = self._post.contents(receive)
                self.received = memory.empty(shape, dtype) if receive.out is None else receive.out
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


def _is_flat(array: Any) -> bool:
    return bool(array.flags.c_contiguous and array.dtype.isnative)


def _is_plain(array: Any) -> bool:
    return bool(array.is_dense and array.dtype.isnative)
