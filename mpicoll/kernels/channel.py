"""What mpicoll's own CPU backends add to the contract: they carry a ring's agreement."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..backend import NOTHING, Backend, Call, Support
from ..collectives import BARRIER, Collective, Shape
from ..dtypes import BOOL, DType
from ..transport.cores import miss
from ..transport.group import RingGroup
from .prepared import PlanCache
from .routing import PART_WORDS, RECEIVE_START, SEND_START
from .strings import Carrier, carry
from .summation import Summation


def barrier_call(size: int, signature: int = 0) -> Call:
    """The call in which `size` ranks meet and move nothing."""
    nothing = (NOTHING,) * size
    return Call(BARRIER, BOOL, None, 0, nothing, nothing, 0, signature)


def call_from(
    collective: Collective,
    dtype: DType,
    reduction: str | None,
    root: int,
    parts: Sequence[int],
    block: int,
    signature: int,
) -> Call:
    """The call with the `parts` that `routing.route` gives."""
    sends, receives = (
        tuple(
            slice(parts[i], parts[i] + parts[i + 1]) for i in range(first, len(parts), PART_WORDS)
        )
        for first in (SEND_START, RECEIVE_START)
    )
    return Call(collective, dtype, reduction, root, sends, receives, block, signature)


def swaps_blocks(call: Call) -> bool:
    """Whether, in place, each block that this rank receives lands on the one that it sends."""
    return call.collective.splits and call.collective.joins and call.sends == call.receives


class Lists(NamedTuple):
    """Work on a tuple of arrays, all but the first only for one whose survey is not 0."""

    survey: Callable[..., int]
    """A hash of the dtypes and shapes, or 0 unless all are contiguous NumPy arrays."""
    locate: Callable[..., Any]
    """(arrays, addresses): fill in where each begins."""
    pack: Callable[..., Any]
    """(fused, arrays, pieces): copy the pieces, rows of (index, bytes), one after the other."""
    unpack: Callable[..., Any]
    """The same, the other way."""


MOST_BYTES_AT_ONCE = 1 << 20
"""A longer call gains more from overlap with the program than the queue costs."""


class Early(NamedTuple):
    """What compiled code needs to begin an asynchronous call at once. Each gives its `Work`."""

    finished: Callable[[Any], Any] | None
    """(result), if the call has also ended."""
    resume: Callable[..., Any] | None
    """(*arguments), to queue the rest of it ahead of any other call."""
    complete: Callable[..., Any] | None
    """(*arguments), to run a call to its end, in which the other ranks are waiting."""
    failed: Callable[[Exception], Any] | None
    """(error), if that has ended it."""
    most_bytes: int = MOST_BYTES_AT_ONCE
    """Of a call that runs as a blocking one if all ranks are in it."""


LATE = Early(None, None, None, None)


class Channel(Backend):
    """A backend for host arrays in which a ring's ranks meet. A ring has one, for life."""

    in_place = True
    summary = ""
    interleaves = False
    """Whether its compiled path moves blocks along a later axis without regrouping them."""
    displaces = False
    """Whether that also takes uneven blocks that have gaps between them, or are out of order."""
    lists: Lists | None = None
    locate: Callable[..., Any] = staticmethod(miss)
    """minloc and maxloc of the usual arrays; see `dispatch.locations`."""
    summation: Summation
    group: RingGroup

    def supports(self, collective: Collective, dtype: DType, reduction: str | None) -> Support:
        found = super().supports(collective, dtype, reduction)
        return found if found.path is None else Support("native", self.summary)

    def agree(self, signature: int) -> bool:
        """Meet all ranks. Returns, the same on each, whether all brought `signature`."""
        raise NotImplementedError

    def attempt(self, call: Call, x: Any, out: Any) -> bool:
        """Meet all ranks as `agree` does, and run `call` only if they agree."""
        if agreed := self.agree(call.signature):
            getattr(self, call.collective.name)(call, x, out)
        return agreed

    def compile(self, call: Call, *preludes: Call | None) -> tuple[Any, ...] | None:
        """How compiled code runs calls like `call` at any length, and each of `preludes`."""
        return None

    def accelerate(
        self, run: Callable[..., Any], cache: PlanCache, in_turn: bool, early: Early = LATE
    ) -> Callable[..., Any]:
        """A function like `run` that leaves to it only the calls for which `cache` has no plan.

        Unless the caller is `in_turn` on the ring's stream, also those that find the ring in use.
        With `early`, `run` is asynchronous, and also gets the calls that might have to wait.
        """
        return run

    def carrier(self, run: Callable[..., Any]) -> Carrier:
        """What moves strings of bytes with `run`."""
        return partial(carry, run)

    def mpi4py_runner(self, numbers: dict[str, int], objects: dict[str, Any]) -> Callable[..., Any]:
        """The runner of `mpi.shortcuts` that these describe."""
        return miss

    def is_offer_met(self) -> bool:
        """Whether the call that `Early.resume` was given can now end without waiting."""
        return False

    def open(self) -> None:
        """Begin to serve the ring, now that the backend has started on all ranks."""

    def empty(self, shape: Shape, dtype: DType) -> np.ndarray:
        """An array that this backend is fastest on. Collective."""
        return np.empty(shape, dtype)
