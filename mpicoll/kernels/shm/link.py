"""Messages through the segment's pipes, for the mailbox.

A cell has room only for a hash of the layout. So the layout itself goes ahead as a message of its
own, the first time, and both ends remember it in the slot that the hash picks.
"""

from functools import lru_cache
from hashlib import blake2b
from typing import Any

import numpy as np

from ...rings.mailbox import Envelope, Transfer
from .records import KNOWN_LAYOUTS, Message
from .segment import Segment, words_of

_LAYOUT_TAG = -(1 << 62)


@lru_cache(maxsize=1024)
def name_layout(layout: bytes) -> int:
    """A positive hash of `layout`."""
    return int.from_bytes(blake2b(layout, digest_size=8).digest(), "little") >> 1 or 1


class PipeLink:
    def __init__(self, segment: Segment) -> None:
        self._segment = segment
        self._ranks = segment.group.ranks
        self._local = {rank: local for local, rank in enumerate(self._ranks)}
        self._poll, self._push, self._pull = map(segment.bind, ("poll", "push", "pull"))
        self._polled = Message()
        self._polled_words = words_of(self._polled)
        self._unfetched: dict[int, Message] = {}
        self._layouts: dict[tuple[int, int], bytes] = {}
        self._arriving_layouts: dict[tuple[int, int], tuple[np.ndarray, Transfer]] = {}

    def post(self, peer: int, envelope: Envelope, payload: np.ndarray) -> Transfer:
        local, name = self._local[peer], name_layout(envelope.layout)
        known, slot = self._segment.known_layouts, (local, name % KNOWN_LAYOUTS)
        if known[slot] != name:
            layout = np.frombuffer(envelope.layout, np.uint8)
            yield from _move(self._push, Message(local, _LAYOUT_TAG, name, len(layout)), layout)
            known[slot] = name
        yield from _move(self._push, Message(local, envelope.tag, name, envelope.nbytes), payload)

    def poll(self) -> tuple[int, Envelope] | None:
        while True:
            if self._arriving_layouts:
                self._receive_layouts()
            if not self._poll(self._polled_words):
                return None
            message = Message.from_buffer_copy(self._polled)
            slot = (message.peer, message.layout % KNOWN_LAYOUTS)
            if message.tag != _LAYOUT_TAG:
                self._unfetched[peer := self._ranks[message.peer]] = message
                return peer, Envelope(message.tag, message.nbytes, self._layouts[slot])
            layout = np.empty(message.nbytes, np.uint8)
            self._arriving_layouts[slot] = layout, _move(self._pull, message, layout)

    def fetch(self, peer: int, payload: np.ndarray) -> Transfer:
        return _move(self._pull, self._unfetched.pop(peer), payload)

    def sent(self, peer: int) -> int:
        return int(self._segment.outgoing[self._local[peer]].cell)

    def is_exhausted(self, peer: int, sent: int) -> bool:
        return bool(self._segment.incoming[self._local[peer]].cell >= sent)

    def _receive_layouts(self) -> None:
        for slot, (layout, transfer) in tuple(self._arriving_layouts.items()):
            if next(transfer, None) is None:
                self._layouts[slot] = layout.tobytes()
                del self._arriving_layouts[slot]


def _move(step: Any, message: Message, payload: np.ndarray) -> Transfer:
    words = words_of(message)
    while True:
        moved = step(words, payload)
        if message.finished:
            return
        yield moved > 0
