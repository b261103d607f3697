"""What a message says about its contents, and putting messages into a ring's mailbox."""

import pickle
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from .. import arrays, dtypes
from ..arrays import Operand
from ..collectives import Shape
from ..transport.mailbox import Envelope, Pending, Receive
from ..transport.ring import Ring

OBJECT, OFFER = -1, -2
"""In place of an array's form: a pickle, and the announcement of an array on a device."""

_BYTE = np.dtype(np.uint8)
_offer_tags = count(-(1 << 32), -2)


class Layout(NamedTuple):
    dtype: dtypes.DType
    shape: Shape
    form: int

    def __str__(self) -> str:
        return "a Python object" if self.form == OBJECT else f"{self.dtype} {self.shape}"


@lru_cache(maxsize=1024)
def encode(dtype: dtypes.DType, shape: Shape, form: int) -> bytes:
    return pickle.dumps((dtypes.encode(dtype), shape, form))


@lru_cache(maxsize=1024)
def decode(layout: bytes) -> Layout:
    dtype, shape, form = pickle.loads(layout)
    return Layout(dtypes.decode(dtype), shape, form)


class Offer(NamedTuple):
    """The receiver answers it with a signal. The data follows, or nothing if the device has it."""

    answer_tag: int
    device: str

    @property
    def data_tag(self) -> int:
        return self.answer_tag - 1

    @classmethod
    def new(cls, device: str) -> "Offer":
        return cls(next(_offer_tags), device)

    @classmethod
    def unpack(cls, payload: Any) -> "Offer":
        return cls(*pickle.loads(payload))

    def pack(self) -> np.ndarray:
        return np.frombuffer(pickle.dumps(tuple(self)), _BYTE)


class Post:
    def __init__(self, ring: Ring) -> None:
        self.ring = ring

    def send(self, peer: int, tag: int, layout: tuple[Any, ...], payload: np.ndarray) -> Pending:
        envelope = Envelope(tag, len(payload), encode(*layout))
        try:
            return self.ring.mailbox.send(peer, envelope, payload)
        except BaseException as error:
            self.ring.give_up(error)

    def send_array(self, peer: int, tag: int, sent: Operand) -> Pending:
        data = sent.memory.to_host(sent.data)
        data = np.asarray(data, dtypes.native(data.dtype), order="C")
        return self.send(peer, tag, (data.dtype, data.shape, sent.form), arrays.as_bytes(data))

    def signal(self, peer: int, tag: int, yes: bool) -> Pending:
        """Send one byte for yes, and none for no."""
        return self.send(peer, tag, (_BYTE, (), OBJECT), np.zeros(int(yes), _BYTE))

    def listen(self, peer: int, tag: int) -> Receive:
        """Receive whatever comes with one of mpicoll's own tags."""
        self.ring.mailbox.receive(receive := Receive(peer, tag, lambda *_: None))
        return receive
