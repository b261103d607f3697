"""Entry points that repeat a message without going through Python."""

from collections.abc import Callable
from typing import Any

import numpy as np

MISS: Any = NotImplemented
SENT: Any = Ellipsis
"""What an exchange returns that has sent its message and left the receiving to the caller."""


class MessageShortcuts:
    exchange: Callable[..., Any] = staticmethod(lambda *_: MISS)
    """(x, dest, tag, out, source) -> result, or SENT. A peer of None skips that half."""
    exchange_pickles: Callable[..., Any] = staticmethod(lambda *_: MISS)
    """The same for the bytes of a pickle. `out` is None."""

    def learn_pickles(self, layout: bytes) -> None:
        """Have `exchange_pickles` send and receive messages of `layout`."""

    def learn_layout(self, array: np.ndarray, layout: bytes) -> None:
        """Have `exchange` send and receive arrays like `array` as messages of `layout`."""
