"""Moving strings of bytes, such as pickles, with the uneven collectives."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..collectives import Collective

BYTE = np.dtype(np.uint8)
Carrier = Callable[[Collective, bytes, Any, list[int] | None], Any]
"""`carry`, without its first argument."""


def carry(
    run: Callable[..., Any], collective: Collective, data: bytes, root: Any, counts: Any
) -> Any:
    """The bytes that have come from each rank, or None. `run` takes a call's `Arguments`."""
    x = np.frombuffer(data, BYTE)
    return cut(*run(collective, x, None, None, root, 0, 0, None, counts, True))


def cut(joined: np.ndarray | None, lengths: list[int]) -> list[memoryview] | None:
    if joined is None:
        return None
    view, start = joined.data, 0
    return [view[start : (start := start + length)] for length in lengths]
