"""A hash table that Python fills and compiled code probes."""

import ctypes

import numpy as np

from .records import TABLE_SLOTS


class Table:
    """Lessons by key, in slots that compiled code probes. It starts afresh when half full."""

    def __init__(self) -> None:
        self._slots = np.zeros((TABLE_SLOTS, 2), np.int64)
        self.address = int(self._slots.ctypes.data)
        self.held: dict[int, object] = {}
        """For each key, what its lesson and the key itself refer to by address."""

    def put(self, key: int, lesson: ctypes.Structure | None, held: object = None) -> None:
        if key not in self.held and len(self.held) >= TABLE_SLOTS // 2:
            self.clear()
        slot = (key >> 2) % TABLE_SLOTS
        while self._slots[slot, 0] not in (0, key):
            slot = (slot + 1) % TABLE_SLOTS
        self._slots[slot] = key, 0 if lesson is None else ctypes.addressof(lesson)
        self.held[key] = lesson, held

    def clear(self) -> None:
        if self.held:
            self._slots.data.cast("B")[:] = bytes(self._slots.nbytes)  # fill would drop the GIL
            self.held = {}
