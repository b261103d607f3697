"""Prepared calls and their cache, which Python fills and compiled code reads."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..collectives import Collective
from ..dtypes import DType
from .routing import Routing

HISTORY_LENGTH = 8
MOST_AXES = 64
ANNOUNCED_WORDS = 16
"""What a root tells ranks that have no array: the kind of call, and the lengths of its axes."""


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

    prepared: dict[int, PreparedCall]
    history: list[PreparedCall | Any]
    """The last calls, by their number modulo HISTORY_LENGTH; a `Request` if none was prepared."""
    shapes: np.ndarray
    """For each of those, the shape of its input."""

    @classmethod
    def empty(cls) -> "PlanCache":
        return cls({}, [None] * HISTORY_LENGTH, np.zeros((HISTORY_LENGTH, MOST_AXES), np.int64))
