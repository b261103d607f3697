"""Copying a part of a call whose blocks lie along a later axis, and so come in many pieces."""

from ..records import Frame
from ..schedules import Part, Plan
from .language import compiled
from .machine import copy

_ENDLESS = 1 << 62


@compiled
def _copy_runs(
    target: int,
    target_run: int,
    target_stride: int,
    source: int,
    source_run: int,
    source_stride: int,
    start: int,
    nbytes: int,
) -> None:
    """Each side has runs of bytes, a stride apart. One of `_ENDLESS` begins at byte `start`."""
    room = held = _ENDLESS
    if target_run != _ENDLESS:
        target += start // target_run * target_stride + start % target_run
        room = target_run - start % target_run
    if source_run != _ENDLESS:
        source += start // source_run * source_stride + start % source_run
        held = source_run - start % source_run
    while nbytes > 0:
        piece = min(nbytes, room, held)
        copy(target, source, piece)
        target, source = target + piece, source + piece
        nbytes, room, held = nbytes - piece, room - piece, held - piece
        if room == 0:
            target, room = target + target_stride - target_run, target_run
        if held == 0:
            source, held = source + source_stride - source_run, source_run


@compiled
def copy_part(
    frame: Frame, plan: Plan, part: Part, target: int, source: int, start: int, nbytes: int
) -> None:
    """Copy from byte `start` of a part. A `target` or `source` of 0 is its place in the array."""
    target_run = source_run = _ENDLESS
    if target == 0:
        target = frame.out + part.receive_start // plan.out_pieces
        target_run = part.receive_bytes // plan.out_pieces
    if source == 0:
        source = frame.x + part.send_start // plan.x_pieces
        source_run = part.send_bytes // plan.x_pieces
    _copy_runs(
        target, target_run, plan.out_stride, source, source_run, plan.x_stride, start, nbytes
    )
