"""Sending and receiving arrays and objects, with their shape and dtype."""

import pickle
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from .. import arrays, dtypes
from ..arrays import ARRAY, Operand
from ..collectives import Shape, as_integer, as_rank
from ..errors import MismatchError
from ..kernels.channel import Shortcuts
from ..rings.mailbox import ANY, Envelope, Pending, Receive
from ..rings.waiting import MessageWait
from ..streams import Stream

LARGEST_TAG = (1 << 63) - 1
_OBJECT = -1
"""In place of an array's form."""

Expectation = Callable[[dtypes.DType, Shape], str | None]
"""What is wrong with a message of this dtype and shape, if anything."""


class Status(NamedTuple):
    """Where a waiting message is from."""

    source: int
    tag: int


class _Layout(NamedTuple):
    dtype: dtypes.DType
    shape: Shape
    form: int

    def __str__(self) -> str:
        return "a Python object" if self.form == _OBJECT else f"{self.dtype} {self.shape}"


@lru_cache(maxsize=1024)
def _encode(dtype: dtypes.DType, shape: Shape, form: int) -> bytes:
    return pickle.dumps((dtypes.encode(dtype), shape, form))


@lru_cache(maxsize=1024)
def _decode(layout: bytes) -> _Layout:
    dtype, shape, form = pickle.loads(layout)
    return _Layout(dtypes.decode(dtype), shape, form)


class Exchange:
    """Posted sends and receives, and how to make the result once they are done."""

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
            self.stream.ring.fail(error)
            raise
        return self.result()


class Messages:
    """A ring's point-to-point calls. Each checks all its arguments before it posts anything."""

    def __init__(self, stream: Stream, shortcuts: Shortcuts) -> None:
        self._stream = stream
        self._ring = stream.ring
        self._shortcuts = shortcuts

    def exchange(
        self,
        x: Any,
        dest: Any,
        source: Any,
        tag: Any,
        out: Any,
        like: Any,
        expect: Expectation | None = None,
    ) -> Exchange:
        """Send `x` to `dest` and receive from `source`, skipping a half whose peer is None."""
        ring = self._ring
        ring.check()
        parts: list[tuple[str, Pending]] = []
        sent = None if dest is None else arrays.adopt(x)
        to = None if dest is None else as_rank("dest", dest, ring.size)
        label = self._tag(tag, wildcard=dest is None)
        target = None if out is None or source is None else arrays.adopt_out(out)
        model = sent if like is None else arrays.adopt(like, "like")
        data = None if sent is None else _plain(sent.data)
        result: Callable[[], Any] = type(None)
        if source is not None:
            if data is not None and target is not None and np.may_share_memory(data, target.data):
                data = data.copy()
            receive, result = self._receive(source, tag, target, out, model, expect)
            parts.append(("recv", receive))
        if sent is not None and data is not None and to is not None:
            layout = _encode(data.dtype, data.shape, sent.form)
            parts.append(("send", self._send(to, label, layout, arrays.as_bytes(data))))
            if sent.form == ARRAY and data.dtype is sent.data.dtype:
                self._shortcuts.learn_layout(data, layout)
        return Exchange(self._stream, parts, result)

    def send_object(self, value: Any, dest: Any, tag: Any, *, own_tag: bool = False) -> Exchange:
        self._ring.check()
        parts = []
        if dest is not None:
            to, label = as_rank("dest", dest, self._ring.size), tag if own_tag else self._tag(tag)
            payload = np.frombuffer(pickle.dumps(value, pickle.HIGHEST_PROTOCOL), np.uint8)
            layout = _encode(payload.dtype, (), _OBJECT)
            parts.append(("send_object", self._send(to, label, layout, payload)))
        return Exchange(self._stream, parts, type(None))

    def recv_object(self, source: Any, tag: Any, *, own_tag: bool = False) -> Exchange:
        self._ring.check()
        if source is None:
            return Exchange(self._stream, [], type(None))

        def accept(peer: int, envelope: Envelope) -> None:
            if (layout := _decode(envelope.layout)).form != _OBJECT:
                raise self._misfit("recv_object", peer, envelope, layout, "use recv")

        label = tag if own_tag else self._tag(tag, wildcard=True)
        receive = Receive(self._source(source), label, accept)
        self._ring.mailbox.receive(receive)
        parts: list[tuple[str, Pending]] = [("subgroup" if own_tag else "recv_object", receive)]
        return Exchange(self._stream, parts, lambda: pickle.loads(np.asarray(receive.payload).data))

    def probe(self, source: Any, tag: Any) -> Status:
        ring = self._ring
        ring.check()
        watch = Receive(self._source(source), self._tag(tag, wildcard=True), None)
        ring.mailbox.receive(watch)
        return Exchange(
            self._stream, [("probe", watch)], lambda: Status(watch.peer, watch.tag)
        ).complete()

    def _send(self, peer: int, tag: int, layout: bytes, payload: np.ndarray) -> Pending:
        try:
            return self._ring.mailbox.send(peer, Envelope(tag, len(payload), layout), payload)
        except BaseException as error:
            self._ring.fail(error)
            raise

    def _receive(
        self,
        source: Any,
        tag: Any,
        target: Operand | None,
        out: Any,
        model: Operand | None,
        expect: Expectation | None,
    ) -> tuple[Receive, Callable[[], Any]]:
        place = None if target is None else target.data
        direct = place is not None and place.flags.c_contiguous and place.dtype.isnative

        def accept(peer: int, envelope: Envelope) -> np.ndarray | None:
            layout = _decode(envelope.layout)
            if layout.form == _OBJECT:
                raise self._misfit("recv", peer, envelope, layout, "use recv_object")
            if expect is not None and (objection := expect(layout.dtype, layout.shape)):
                raise self._misfit("recv", peer, envelope, layout, objection)
            if place is not None and (dtypes.native(place.dtype), place.shape) != layout[:2]:
                found = f"out is {place.dtype} {place.shape}"
                raise self._misfit("recv", peer, envelope, layout, found)
            return arrays.as_bytes(place) if direct and place is not None else None

        def result() -> Any:
            dtype, shape, form = _decode(receive.layout)
            received: Any = place if direct else np.ndarray(shape, dtype, receive.payload)
            if form == ARRAY:
                example = received if place is None else place
                self._shortcuts.learn_layout(example, receive.layout)
            if place is None:
                return arrays.present(received, model, form)
            if not direct:
                np.copyto(place, received)
            return out

        receive = Receive(self._source(source), self._tag(tag, wildcard=True), accept)
        self._ring.mailbox.receive(receive)
        return receive, result

    def _misfit(
        self, name: str, peer: int, envelope: Envelope, layout: _Layout, advice: str
    ) -> MismatchError:
        return MismatchError(
            f"{name} on {self._ring.name(self._ring.rank)}: the message from "
            f"{self._ring.name(peer)} with tag {envelope.tag} is {layout}; {advice}. "
            "The message is still there to be received"
        )

    def _source(self, source: Any) -> int:
        return ANY if source == ANY else as_rank("source", source, self._ring.size)

    def _tag(self, tag: Any, wildcard: bool = False) -> int:
        tag = as_integer("tag", tag)
        if not (0 <= tag <= LARGEST_TAG or (wildcard and tag == ANY)):
            shown = "ANY" if tag == ANY else tag
            raise ValueError(f"tag must be from 0 to 2**63 - 1, or ANY to receive; got {shown}")
        return tag


def _plain(array: np.ndarray) -> np.ndarray:
    return np.asarray(array, dtypes.native(array.dtype), order="C")
