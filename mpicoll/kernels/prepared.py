"""Prepared calls and their cache, which Python fills and compiled code reads."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..collectives import Collective
from ..dtypes import DType
from .routing import Routing, Words

SLOTS = 1024
HISTORY_LENGTH = 8
MOST_AXES = 64
ANNOUNCED_WORDS = 16
"""What a root tells ranks that have no array: the kind of call, and the lengths of its axes."""


def slot_of(keys: Words, key: int) -> int:
    """Where `key` is in the plan cache, or else would go."""
    slot = key & SLOTS - 1
    while keys[slot] != key and keys[slot] != 0:
        slot = slot + 1 & SLOTS - 1
    return slot


class PreparedCall(NamedTuple):
    """All that follows from a call's options, dtype and number of axes. Lengths come later."""

    collective: Collective
    request: Any
    routing: Routing
    words: np.ndarray
    """`routing`, as compiled code is handed it."""
    dtype: DType
    new_dtype: Callable[[], DType] | None
    """For records, whose dtype no two results may share, as it can be renamed in place."""
    present: Callable[[np.ndarray], Any] | None
    """Makes a scalar of a 0-d result."""
    pack: Callable[[Any, Any], Any] | None
    """(x, counts) -> the blocks of `x` one after the other, where they do not lie so."""
    unpack: Callable[[Any, Any, Any], object] | None
    """(blocks, result, rows): the other way."""
    schedules: tuple[Any, ...] | None
    """How compiled code runs it: what `Channel.compile` gives for its data, counts and shape."""
    memo: dict[Any, Any]
    """What Python has worked out for it so far."""


class PlanCache(NamedTuple):
    """What a ring remembers of its collectives. Python and compiled code both work on it."""

    keys: np.ndarray
    prepared: list[PreparedCall | None]
    """With `keys`, a hash table. Compiled code would spend a tenth of a small call on a dict."""
    history: list[PreparedCall | Any]
    """The last calls, by their number modulo HISTORY_LENGTH; a `Request` if none was prepared."""
    shapes: np.ndarray
    """For each of those, the shape of its input."""

    @classmethod
    def empty(cls) -> "PlanCache":
        shapes = np.zeros((HISTORY_LENGTH, MOST_AXES), np.int64)
        return cls(np.zeros(SLOTS, np.int64), [None] * SLOTS, [None] * HISTORY_LENGTH, shapes)

    def get(self, key: int) -> PreparedCall | None:
        return self.prepared[slot_of(self.keys.data, key)]  # type: ignore[arg-type]

    def put(self, key: int, prepared: PreparedCall) -> None:
        """It starts afresh when half full. That is local, as a plan is only ever a proposal."""
        if np.count_nonzero(self.keys) >= SLOTS // 2:
            self.clear()
        slot = slot_of(self.keys.data, key)  # type: ignore[arg-type]
        self.prepared[slot], self.keys[slot] = prepared, key

    def clear(self) -> None:
        self.prepared[:] = [None] * SLOTS
        self.keys.fill(0)
