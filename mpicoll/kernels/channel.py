"""What mpicoll's own CPU backends add to the contract: they carry a ring's agreement."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..backend import NOTHING, Backend, Call, Support
from ..collectives import ALLTOALLV, BARRIER, Collective, Shape
from ..dtypes import BOOL, DType
from ..transport.group import RingGroup

MISS: Any = NotImplemented
"""What a replay returns for a call that it does not know."""


def barrier_call(size: int, signature: int = 0) -> Call:
    """The call in which `size` ranks meet and move nothing."""
    nothing = (NOTHING,) * size
    return Call(BARRIER, BOOL, None, 0, nothing, nothing, 0, signature)


def in_place_offset(call: Call, rank: int) -> int | None:
    """Bytes from `x` to `out` when the call runs in place, if it can."""
    if call.collective is ALLTOALLV and not swaps_blocks(call):
        return None
    return int(call.sends[rank].start - call.receives[rank].start) * call.dtype.itemsize


def swaps_blocks(call: Call) -> bool:
    """Whether, in place, each block that this rank receives lands on the one that it sends."""
    return call.collective.splits and call.collective.joins and call.sends == call.receives


def _miss(*arguments: Any) -> Any:
    return MISS


class Lists(NamedTuple):
    """Work on a tuple of arrays, all but the first only for one whose survey is not 0."""

    survey: Callable[..., int] = lambda arrays, writable: 0
    """A hash of the dtypes and shapes, or 0 unless all are contiguous NumPy arrays."""
    locate: Callable[..., Any] = _miss
    """(arrays, addresses): fill in where each begins."""
    pack: Callable[..., Any] = _miss
    """(fused, arrays, pieces): copy the pieces, rows of (index, bytes), one after the other."""
    unpack: Callable[..., Any] = _miss
    """The same, the other way."""


class Shortcuts:
    """Entry points that repeat a call without going through Python. This base knows no call.

    Each returns MISS, having done nothing, unless it was taught a call with the very same
    option objects, dtypes and shapes.
    """

    replay: Callable[..., Any] = staticmethod(_miss)
    """(collective or label, x, out, op, root, axis) -> result

    An uneven call has its counts for `op`. For `axis` it has 0, or a list with an item for each
    rank, which is set to the rows that came from there.
    """
    replay_in_turn: Callable[..., Any] = staticmethod(_miss)
    """The same, for a thread that already has the ring to itself."""
    lists = Lists()

    def learn(
        self, arguments: tuple[Any, ...], call: Call, shape: Shape | None, outer: int = 1
    ) -> None:
        """Have `replay(*arguments)` run `call`, whose result has `shape`.

        In the array that has a block for each rank, those lie interleaved in `outer` pieces.
        """

    def learn_rows(
        self, arguments: tuple[Any, ...], call: Call, row: Shape, signature: int
    ) -> bool:
        """Have `replay` run calls like `call` with any counts of `row`. False if it never can."""
        return False

    def unlearn(self, call: Call) -> None:
        """Stop proposing `call`."""

    def forget(self) -> None:
        """Drop all that was taught."""


class Channel(Backend):
    """A backend that runs every collective on host arrays. A ring has one, for life."""

    in_place = True
    summary = ""
    shortcuts = Shortcuts()
    group: RingGroup

    def supports(self, collective: Collective, dtype: DType, reduction: str | None) -> Support:
        return Support("native", self.summary)

    def agree(self, signature: int) -> bool:
        """Meet all ranks. Returns, the same on each, whether all brought `signature`."""
        raise NotImplementedError

    def attempt(self, call: Call, x: Any, out: Any) -> bool:
        """Meet all ranks as `agree` does, and run `call` only if they agree."""
        raise NotImplementedError

    def open(self) -> None:
        """Begin to serve the ring, now that the backend has started on all ranks."""

    def empty(self, shape: Shape, dtype: DType) -> np.ndarray:
        """An array that this backend is fastest on. Collective."""
        return np.empty(shape, dtype)
