"""What a message says about its contents, and making the transfers that carry it."""

import pickle
from functools import lru_cache
from hashlib import blake2b
from itertools import count
from math import prod
from typing import Any, NamedTuple

import numpy as np

from .. import dtypes
from ..arrays import ARRAY, Operand
from ..collectives import Shape
from ..transport.cores import shape_of
from ..transport.layouts import (
    AXES_AT,
    CODES,
    DESCRIBED,
    DTYPES,
    FIRST_CODE,
    FORM,
    FORTRAN,
    OFFER,
    PICKLE,
    code_of,
    pack_layout,
)
from ..transport.message_wait import MessageWait, unfinished
from ..transport.ring import Ring
from ..transport.transfers import ANYTHING, DONE, RECEIVE, RETURN, SEND, Transfer
from ..transport.waiting import Backoff

_DESCRIPTION_TAG = -(1 << 62)
_HASH_BYTES = 6
_MOST_TOLD = 4096
_offer_tags = count(-(1 << 32), -2)

Description = tuple[str | bytes, Shape, str | None]
"""An encoded dtype, a shape whose first length is -1 where the size gives it, and any unit."""


class Contents(NamedTuple):
    dtype: dtypes.DType
    shape: Shape

    def __str__(self) -> str:
        return f"{self.dtype} {self.shape}"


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

    def pack(self) -> bytes:
        return pickle.dumps(tuple(self))


def contents_of(layout: int, nbytes: int, description: Description | None = None) -> Contents:
    if description is None:
        return Contents(DTYPES[code_of(layout)], shape_of(layout, nbytes))
    dtype, shape = dtypes.decode(description[0]), description[1]
    if shape[:1] == (-1,):
        shape = (nbytes // (dtype.itemsize * prod(shape[1:])), *shape[1:])
    return Contents(dtype, shape)


def layout_for(
    dtype: dtypes.DType, shape: Shape, form: int, unit: str | None
) -> tuple[int, Description | None]:
    """The word for such an array, and the description that it stands for, if it does."""
    code = CODES.get(dtype) if form != OFFER and unit is None else None
    if code and (layout := pack_layout(code, len(shape), shape)):
        return layout | form, None
    if shape and form != OFFER and dtype.itemsize and all(shape[1:]):
        shape = (-1, *shape[1:])
    description = dtypes.encode(dtype), shape, unit
    return _name(description) | form, description


@lru_cache(maxsize=1024)
def _name(description: Description) -> int:
    text = f"{dtypes.identify(description[0])} {description[1:]}"
    digest = blake2b(text.encode(), digest_size=_HASH_BYTES).digest()
    return int.from_bytes(digest, "little") << AXES_AT | DESCRIBED


class Post:
    """Makes transfers, which `start` posts."""

    def __init__(self, ring: Ring) -> None:
        self.ring = ring
        self._told: set[tuple[int, int]] = set()
        self._descriptions: dict[int, Description] = {}
        self.described: dict[dtypes.DType, tuple[int, int, dict[int, None], int]] = {}
        """For compiled calls, by dtype: a vector's layout, its item size, who knows it, and
        whether it has gaps."""

    def transfer(self, kind: int, peer: int, tag: int, layout: int) -> Transfer:
        transfer = self.ring.mailbox.core.new_transfer()
        transfer.kind, transfer.peer, transfer.tag, transfer.layout = kind, peer, tag, layout
        return transfer

    def sending(self, peer: int, tag: int, layout: int, data: Any, kind: int = SEND) -> Transfer:
        """A send of `data`, which is bytes or a C-contiguous array."""
        send = self.transfer(kind, peer, tag, layout)
        send.data = data = np.frombuffer(data, np.uint8) if isinstance(data, bytes) else data
        send.address, send.nbytes = data.ctypes.data, data.nbytes
        return send

    def sending_array(self, peer: int, tag: int, sent: Operand) -> Transfer:
        data = sent.memory.to_host(sent.data)
        data = np.asarray(data, dtypes.native(data.dtype), order="C")
        layout = self.announce(peer, data.dtype, data.shape, sent.form, sent.unit)
        return self.sending(peer, tag, layout, data)

    def announce(
        self, peer: int, dtype: dtypes.DType, shape: Shape, form: int, unit: str | None = None
    ) -> int:
        """The layout of a message that is about to be sent, with any description sent ahead."""
        layout, description = layout_for(dtype, shape, form, unit)
        if description is not None and (key := (peer, layout & ~FORM)) not in self._told:
            data = pickle.dumps((key[1], description))
            self.start(self.sending(peer, _DESCRIPTION_TAG, PICKLE, data))
            if len(self._told) >= _MOST_TOLD:
                self._told.clear()
            self._told.add(key)
        self._remember(dtype, layout, description)[peer] = None
        return layout

    def _remember(
        self, dtype: dtypes.DType, layout: int, description: Description | None
    ) -> dict[int, None]:
        if description is None or description[1:] != ((-1,), None):
            return {}
        if (found := self.described.get(dtype)) is None:
            if len(self.described) >= _MOST_TOLD:
                self.described.clear()
            # The key is a copy, as the names of the caller's dtype can change.
            found = layout, dtype.itemsize, {}, int(dtypes.has_gaps(dtype))
            self.described[dtypes.decode(description[0])] = found
        return found[2]

    def receiving_into(self, peer: int, tag: int, target: Operand, is_direct: bool) -> Transfer:
        """A receive of an array like `target`, into that if `is_direct` and its memory allows."""
        place = target.data
        dtype = dtypes.native(place.dtype)
        layout, description = layout_for(dtype, place.shape, ARRAY, target.unit)
        self._remember(dtype, layout, description)
        receive = self.transfer(RECEIVE, peer, tag, layout)
        receive.nbytes = place.nbytes
        if is_direct and place.flags.c_contiguous and place.dtype.isnative:
            receive.address, receive.placed = place.ctypes.data, not dtypes.has_gaps(place.dtype)
        return receive

    def start(self, transfer: Transfer) -> Transfer:
        post = self.ring.mailbox.core.post
        post(transfer)
        if transfer.sibling is not None:
            post(transfer.sibling)
        return transfer

    def complete(self, transfer: Transfer, is_new: bool = False) -> Transfer:
        """Wait for a call that blocks. Any exception breaks the ring."""
        try:
            if is_new:
                self.start(transfer)
            if unfinished(transfer) is not None:
                MessageWait(self.ring, transfer).complete()
        except BaseException as error:
            self.ring.mailbox.core.withdraw(transfer)
            self.ring.give_up(error)
        return transfer

    def signal(self, peer: int, tag: int, yes: bool) -> Transfer:
        """Send one byte for yes, and none for no."""
        return self.start(self.sending(peer, tag, PICKLE, bytes(yes)))

    def listen(self, peer: int, tag: int) -> Transfer:
        """Receive whatever comes with one of mpicoll's own tags."""
        return self.start(self.transfer(RECEIVE, peer, tag, ANYTHING))

    def put_back(self, receive: Transfer) -> None:
        """Make a message that was received without `out` the oldest that waits."""
        self.start(self.sending(receive.peer, receive.tag, receive.layout, receive.data, RETURN))

    def description(self, transfer: Transfer) -> Description | None:
        """What the layout of a matched receive or probe stands for, unless it speaks for itself."""
        name, ring = transfer.layout & ~FORM, self.ring
        if name == PICKLE or code_of(name) >= FIRST_CODE:
            return None
        while name not in self._descriptions:
            # It has begun to come, as it was sent first, but another thread may be taking it in.
            told = self.listen(transfer.peer, _DESCRIPTION_TAG)
            if not ring.mailbox.core.withdraw(told):
                self._descriptions.update([pickle.loads(self.complete(told).data)])
            else:
                Backoff().idle("a message")
                ring.check()
        return self._descriptions[name]

    def contents(self, transfer: Transfer) -> Contents:
        return contents_of(transfer.layout, transfer.nbytes, self.description(transfer))

    def array(self, receive: Transfer) -> np.ndarray:
        """What has come into the engine's own memory."""
        assert receive.stage == DONE
        if receive.layout & FORTRAN:
            return receive.data.reshape(receive.data.shape[::-1]).T
        if code_of(receive.layout) >= FIRST_CODE:
            return receive.data
        dtype, shape = self.contents(receive)
        return np.ndarray(shape, dtype, receive.data)
