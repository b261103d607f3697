"""Messages through the segment's pipes, for the mailbox.

A cell has room only for a hash of the layout. So the layout itself goes ahead as a message of its
own, the first time, and both ends remember it in the slot that the hash picks.
"""

import threading
from functools import lru_cache, partial
from hashlib import blake2b
from typing import Any

import numpy as np

from ...transport.mailbox import Envelope, Transfer
from ...transport.shortcuts import MessageShortcuts
from .records import KNOWN_LAYOUTS, Lesson, Message
from .segment import Segment, words_of
from .table import Table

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


class _CompiledShortcuts(MessageShortcuts):
    def __init__(self, segment: Segment) -> None:
        self._host = segment.host
        self._layouts = Table()
        self._layout_lock = threading.Lock()
        segment.host.layouts = self._layouts.address
        self.exchange, self.exchange_pickles = map(segment.bind, ("exchange", "exchange_pickles"))
        self._layout_key = segment.bind("layout_key")

    def learn_pickles(self, layout: bytes) -> None:
        self._host.pickles = name_layout(layout)

    def learn_layout(self, array: Any, layout: bytes) -> None:
        key, name = self._layout_key(array), name_layout(layout)
        known = self._layouts.held
        if (key in known and name in known) or not (key and array.dtype.isnative):
            return
        make = partial(np.empty, array.shape, array.dtype)
        lesson = Lesson(make=id(make), x_bytes=array.nbytes, layout=name)
        with self._layout_lock:
            for each in (key, name):
                self._layouts.put(each, lesson, make)


def open_pipes(segment: Segment) -> None:
    """Have the ring's messages between the segment's ranks go through it."""
    ring, link, here = segment.group.ring, PipeLink(segment), set(segment.group.ranks)
    ring.mailbox.route([link if r in here else old for r, old in enumerate(ring.mailbox.routes)])
    ring.mailbox.shortcuts = _CompiledShortcuts(segment)
