"""Copying into shared memory, through the cache or past it.

A plain store must first take the line from the core that last read it. If the two share no cache,
going through memory is twice as fast, and otherwise half as fast. The system does not say reliably
where a rank runs, and may move it, so now and then a copy times both ways on its first bytes.
"""

import ctypes

from ..records import LINE, Host, Pathway
from .language import compiled, view_as
from .machine import copy, fence, finish_streaming, nanoseconds, stream

_LEAST_BYTES = 4 << 10
_TRIAL_BYTES = 8 << 10
_COPIES_BETWEEN_TRIALS = 32
_PATHWAY_BYTES = ctypes.sizeof(Pathway)

_as_pathway = view_as(Pathway)


@compiled
def _stream_now(target: int, source: int, nbytes: int) -> None:
    stream(target, source, nbytes)
    finish_streaming()


@compiled
def _try_both(way: Pathway, target: int, source: int, each: int) -> None:
    began = nanoseconds()
    copy(target, source, each)
    fence()
    between = nanoseconds()
    _stream_now(target + each, source + each, each)
    fence()
    # The reader pays for streaming too, so it has to win clearly.
    streams = 3 * (between - began) > 4 * (nanoseconds() - between)
    if streams == way.streams or way.doubts:
        way.streams, way.doubts, way.countdown = streams, 0, _COPIES_BETWEEN_TRIALS
    else:
        way.doubts = 1


@compiled
def publish(host: Host, kind: int, peer: int, target: int, source: int, nbytes: int) -> None:
    """Copy for `peer` to read, or for all if that is this rank."""
    if nbytes < _LEAST_BYTES:
        copy(target, source, nbytes)
        return
    way, done = _as_pathway(host.pathways + (kind * host.size + peer) * _PATHWAY_BYTES), 0
    way.countdown -= 1
    if way.countdown < 0:
        done = 2 * min((nbytes >> 1) & -LINE, _TRIAL_BYTES)
        _try_both(way, target, source, done >> 1)
    if way.streams:
        _stream_now(target + done, source + done, nbytes - done)
    else:
        copy(target + done, source + done, nbytes - done)
