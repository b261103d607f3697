"""Sending and receiving arrays and objects, with their shape and dtype."""

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .. import arrays, dtypes
from ..arrays import ARRAY, CPU, Operand
from ..arrays.frameworks import known
from ..arrays.memory import HOST
from ..collectives import Shape, as_integer, as_rank
from ..errors import MismatchError
from ..transport.mailbox import ANY, Envelope, Pending, Receive
from ..transport.shortcuts import MISS
from ..transport.waiting import MessageWait
from .envelopes import OBJECT, OFFER, Offer, Post, decode, encode
from .stream import Stream

LARGEST_TAG = (1 << 63) - 1
_PICKLE = (np.dtype(np.uint8), (), OBJECT)

Expectation = Callable[[dtypes.DType, Shape], str | None]
"""What is wrong with a message of this dtype and shape, if anything."""


class Status(NamedTuple):
    """Where a waiting message is from."""

    source: int
    tag: int


class Exchange:
    """Posted sends and receives, and how to make the result once they are done."""

    memory = HOST
    """Where the result goes."""

    def __init__(
        self, stream: Stream, parts: list[tuple[str, Pending]], result: Callable[[], Any]
    ) -> None:
        self.stream = stream
        self.pending = [pending for _, pending in parts]
        self._waits = [MessageWait(stream.ring, *part) for part in parts if not part[1].done]
        self._result = result

    def advance(self) -> MessageWait | None:
        """Move what can move. Returns a wait that is not over, if any."""
        self._waits = [wait for wait in self._waits if not wait.advance()]
        return max(self._waits, key=lambda wait: wait.since, default=None)

    def result(self) -> Any:
        for pending in self.pending:
            if pending.error is not None:
                raise pending.error
        return self._result()

    def complete(self) -> Any:
        try:
            while self._waits and (wait := self.advance()) is not None:
                wait.pause()
        except BaseException as error:
            self.stream.ring.give_up(error)
        return self.result()


class Messages:
    """A ring's point-to-point calls. Each checks all its arguments before it posts anything."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.shortcuts = shortcuts = stream.ring.mailbox.shortcuts
        self.post = Post(stream.ring)
        self._ring = stream.ring
        shortcuts.learn_pickles(encode(*_PICKLE))

    def exchange(
        self,
        x: Any,
        dest: Any,
        source: Any,
        tag: Any,
        out: Any,
        like: Any,
        expect: Expectation | None = None,
        blocking: bool = False,
    ) -> Exchange:
        """Send `x` to `dest` and receive from `source`, skipping a half whose peer is None.

        With `blocking` this may wait for the peers, which lets device arrays avoid the host.
        """
        ring = self._ring
        ring.check()
        sent = None if dest is None else arrays.adopt(x)
        to = 0 if dest is None else as_rank("dest", dest, ring.size)
        label = self._tag(tag, wildcard=dest is None)
        target = None if out is None or source is None else arrays.adopt_out(out)
        model = sent if like is None else arrays.adopt(like, "like")
        inbound = None
        if source is not None:
            peer = self._source(source)
            inbound = _Inbound(self, peer, label, target, out, model, expect)
        on_device = any(each is not None and each.device != CPU for each in (sent, target, model))
        if on_device and blocking:
            return self._meet(sent and (sent, to, label), inbound, target, model)
        if sent is not None and (on_device or target is not None):
            sent = _apart(sent, target)
        parts: list[tuple[str, Pending]] = []
        if inbound is not None:
            parts.append(("recv", inbound.post()))
        if sent is not None:
            parts.append(("send", self.post.send_array(to, label, sent)))
            data = sent.data
            if sent.form == ARRAY and data.dtype.isnative:
                self.shortcuts.learn_layout(data, encode(data.dtype, data.shape, ARRAY))
        exchange = Exchange(self.stream, parts, inbound.result if inbound else type(None))
        if on_device and (place := target or model) is not None:
            exchange.memory = place.memory
        return exchange

    def send_object(self, value: Any, dest: Any, tag: Any, *, own_tag: bool = False) -> Exchange:
        return self.send_pickle(pickle.dumps(value, pickle.HIGHEST_PROTOCOL), dest, tag, own_tag)

    def send_pickle(self, data: bytes, dest: Any, tag: Any, own_tag: bool = False) -> Exchange:
        self._ring.check()
        parts = []
        if dest is not None:
            to, label = as_rank("dest", dest, self._ring.size), tag if own_tag else self._tag(tag)
            payload = np.frombuffer(data, np.uint8)
            parts.append(("send_object", self.post.send(to, label, _PICKLE, payload)))
        return Exchange(self.stream, parts, type(None))

    def recv_object(self, source: Any, tag: Any, *, own_tag: bool = False) -> Exchange:
        self._ring.check()
        if source is None:
            return Exchange(self.stream, [], type(None))

        def accept(peer: int, envelope: Envelope) -> None:
            if decode(envelope.layout).form != OBJECT:
                raise self.misfit("recv_object", peer, envelope, "use recv")

        label = tag if own_tag else self._tag(tag, wildcard=True)
        receive = Receive(self._source(source), label, accept)
        self._ring.mailbox.receive(receive)
        parts: list[tuple[str, Pending]] = [("subgroup" if own_tag else "recv_object", receive)]
        return Exchange(self.stream, parts, lambda: pickle.loads(np.asarray(receive.payload).data))

    def probe(self, source: Any, tag: Any) -> Status:
        ring = self._ring
        ring.check()
        watch = Receive(self._source(source), self._tag(tag, wildcard=True), None)
        ring.mailbox.receive(watch)
        return Exchange(
            self.stream, [("probe", watch)], lambda: Status(watch.peer, watch.tag)
        ).complete()

    def misfit(self, name: str, peer: int, envelope: Envelope, advice: str) -> MismatchError:
        return MismatchError(
            f"{name} on {self._ring.name(self._ring.rank)}: the message from "
            f"{self._ring.name(peer)} with tag {envelope.tag} is {decode(envelope.layout)}; "
            f"{advice}. The message is still there to be received"
        )

    def _meet(
        self,
        sending: tuple[Operand, int, int] | None,
        inbound: "_Inbound | None",
        target: Operand | None,
        model: Operand | None,
    ) -> Exchange:
        from .device.messages import Rendezvous

        if sending is not None and sending[0].device == CPU:
            sending = (_apart(sending[0], target), *sending[1:])
        meeting = Rendezvous(self.post)
        if inbound is None:
            meeting.run(sending, None, target, model)
            return Exchange(self.stream, meeting.unfinished, type(None))
        meeting.run(sending, receive := inbound.post(), target, model)
        inbound.sequel, inbound.on_device = meeting.sequel, meeting.received
        return Exchange(self.stream, [("recv", receive), *meeting.unfinished], inbound.result)

    def _source(self, source: Any) -> int:
        return ANY if source == ANY else as_rank("source", source, self._ring.size)

    def _tag(self, tag: Any, wildcard: bool = False) -> int:
        tag = as_integer("tag", tag)
        if not (0 <= tag <= LARGEST_TAG or (wildcard and tag == ANY)):
            shown = "ANY" if tag == ANY else tag
            raise ValueError(f"tag must be from 0 to 2**63 - 1, or ANY to receive; got {shown}")
        return tag


class _Inbound:
    """The receiving half of an exchange."""

    sequel: Receive | None = None
    """The data, where the message itself was only an offer."""
    on_device: Any = None
    """The result, where it came through the vendor's library."""

    def __init__(
        self,
        messages: Messages,
        peer: int,
        tag: int,
        target: Operand | None,
        out: Any,
        model: Operand | None,
        expect: Expectation | None,
    ) -> None:
        self._messages, self._peer, self._tag, self._expect = messages, peer, tag, expect
        self._target, self._out, self._model = target, out, model
        self._filled = False

    def post(self) -> Receive:
        self._receive = Receive(self._peer, self._tag, self._accept)
        self._messages.post.ring.mailbox.receive(self._receive)
        return self._receive

    def result(self) -> Any:
        receive, target, model = self._receive, self._target, self._model
        receive.accept = None  # It refers back to this, and the arrays should not wait for the GC.
        if self.on_device is not None:
            return self._out if target is not None else arrays.present(self.on_device, model, ARRAY)
        if decode(receive.layout).form == OFFER:
            receive = self.sequel or self._decline(Offer.unpack(receive.payload), receive.peer)
        dtype, shape, form = decode(receive.layout)
        received: Any = target.data if target and self._filled else None
        if received is None:
            received = np.ndarray(shape, dtype, receive.payload)
        if (place := target or model) is not None and place.device != CPU:
            received = place.memory.from_host(received) if target is None else received
        elif form == ARRAY:
            example = received if target is None else target.data
            self._messages.shortcuts.learn_layout(example, receive.layout)
        if target is None:
            return arrays.present(received, model, form)
        if not self._filled:
            target.memory.copy(target.data, received)
        return self._out

    def _accept(self, peer: int, envelope: Envelope) -> np.ndarray | None:
        layout, target, objection = decode(envelope.layout), self._target, None
        if layout.form == OBJECT:
            objection = "use recv_object"
        elif self._expect is not None:
            objection = self._expect(layout.dtype, layout.shape)
        if not objection and target is not None:
            place = target.data
            if (dtypes.native(place.dtype), place.shape) != layout[:2]:
                objection = f"out is {place.dtype} {place.shape}"
            elif target.device == CPU and layout.form != OFFER:
                self._filled = place.flags.c_contiguous and place.dtype.isnative
        if objection:
            raise self._messages.misfit("recv", peer, envelope, objection)
        return arrays.as_bytes(target.data) if target and self._filled else None

    def _decline(self, offer: Offer, peer: int) -> Receive:
        """Have the data come through the host. The sender is waiting to do just that."""
        post = self._messages.post
        answer, data = post.signal(peer, offer.answer_tag, False), post.listen(peer, offer.data_tag)
        Exchange(self._messages.stream, [("recv", answer), ("recv", data)], type(None)).complete()
        return data


def _apart(sent: Operand, target: Operand | None) -> Operand:
    """`sent` in host memory that receiving into `target` leaves alone."""
    if sent.device != CPU:
        return Operand(sent.memory.to_host(sent.data))
    if target is not None and target.device == CPU and np.may_share_memory(sent.data, target.data):
        return sent._replace(data=sent.data.copy())
    return sent


def exchange_viewed(
    exchange: Callable[..., Any], x: Any, dest: Any, source: Any, tag: Any, out: Any, like: Any
) -> Any:
    """Replay a send, a receive or both on tensors. May also return SENT."""
    sender = known.get(type(x))
    model = out if out is not None else like if like is not None or dest is None else x
    receiver = known.get(type(model))
    if receiver is None and (sender is None or like is not None):
        return MISS
    try:
        sent = x if sender is None else sender.peek(x)
        target = out
        if receiver is not None and model is not x:
            target = receiver.peek(model)
        elif out is x:
            target = sent
    except Exception:
        return MISS
    if receiver is not None and out is not None and not receiver.mutable:
        return MISS
    result = exchange(sent, dest, tag, None if out is None else target, source)
    if receiver is None or type(result) is not np.ndarray:
        return result
    if out is None:
        return receiver.wrap(result)
    receiver.will_write(out)
    return out
