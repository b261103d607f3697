"""Cutting a call into bounded pieces, for the paths that need a second copy of the data."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ...backend import NOTHING, Call

COLLECTIVES = {
    *("allreduce", "reduce", "reduce_scatter", "reduce_scatterv", "scan", "exscan"),
    *("broadcast", "allgather", "gather", "scatter", "alltoall"),
    *("allgatherv", "gatherv", "scatterv", "alltoallv"),
}
"""Those whose shape the device code knows. It cuts and runs no other."""


class Side(NamedTuple):
    """A piece of `x` or of `out`, packed into a buffer."""

    length: int
    parts: list[tuple[slice, slice]]
    """Where each part is in the array, and in the buffer."""


def pieces(call: Call, x: Any, out: Any, nbytes: int) -> Iterator[tuple[Call, Side, Side]]:
    """Calls on packed buffers of at most about `nbytes`, with their sides of `x` and `out`."""
    collective = call.collective
    blocks = len(call.sends) if collective.splits or collective.joins else 1
    step = max(1, nbytes // (blocks * call.dtype.itemsize or 1))
    if call.block <= step or collective.name not in COLLECTIVES:
        yield call, _whole(x), _whole(out)
        return
    for start in range(0, call.block, step):
        sends, sent = _packed(call.sends, start, step, collective.splits)
        receives, received = _packed(call.receives, start, step, collective.joins)
        block = min(step, call.block - start)
        yield replace(call, sends=sends, receives=receives, block=block), sent, received


def _whole(array: Any) -> Side:
    everything = slice(0, 0 if array is None else array.size)
    return Side(everything.stop, [(everything, everything)] if everything.stop else [])


def _packed(
    parts: Sequence[slice], start: int, step: int, consecutive: bool
) -> tuple[tuple[slice, ...], Side]:
    packed, places, end = [], {}, 0
    for part in parts:
        first = min(part.start + start, part.stop)
        length = min(step, part.stop - first)
        begin = end if consecutive else 0
        packed.append(NOTHING if part is NOTHING else slice(begin, begin + length))
        if length:
            places[first] = (slice(first, first + length), packed[-1])
            end = begin + length
    return tuple(packed), Side(end, list(places.values()))
