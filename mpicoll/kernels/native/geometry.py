"""How a segment is divided. Each rank has one part: flags, notes, boards, lanes, then pipes.

Only the first page is committed at the start, by its owner, which puts it on that rank's NUMA
node. Words with different writers lie at least HEADER_BYTES apart.
"""

import mmap
from collections.abc import Callable
from typing import NamedTuple

from .mail_records import pipe_area
from .records import HEADER_BYTES, HEADER_PLACES, LINE, TILE_BYTES, WORD

MOST_RANKS = 1024
DESERTER, BELL = 0, LINE
"""Like those below, offsets in a part. These two, which are seldom written, are rank 0's only."""
STALLED_SENDS = WORD
HEADERS = HEADER_BYTES
PROGRESS = HEADERS + 2 * HEADER_PLACES * HEADER_BYTES
ROLL = PROGRESS + HEADER_BYTES
REPORT = ROLL + HEADER_BYTES
VERDICT = REPORT + HEADER_BYTES + 2 * TILE_BYTES
BOARDS = VERDICT + HEADER_BYTES + TILE_BYTES

_SHARED_OUT_BYTES = 2 << 20
"""For all of a rank's lanes."""
_SMALLEST_SHARE = 4 << 10
_LANE_BYTES = 256 << 10
_SHORT_LANE_BYTES = 32 << 10
_MOST_RANKS_WITH_SHORT_LANES = 256
"""Beyond that, lanes shrink further to keep a rank's part within 16 MiB."""
_SLOT_BYTES = 128 << 10
_MOST_SLOTS = 16


class Geometry(NamedTuple):
    board_bytes: int
    lane_bytes: int
    lane_stride: int
    slot_bytes: int
    slots: int
    """A broadcast takes the root's boards and lanes for a circle of so many slots."""
    lanes: int
    """Like `pipes`, an offset in the part."""
    pipes: int
    rank_bytes: int


def lay_out(size: int, chunk: Callable[[int], int]) -> Geometry:
    peers = size - 1
    share = max(_power_of_two(_SHARED_OUT_BYTES // max(peers, 1)), _SMALLEST_SHARE)
    board_bytes = chunk(_LANE_BYTES) if size > 2 else 0
    shortest = _SHORT_LANE_BYTES if size <= _MOST_RANKS_WITH_SHORT_LANES else 0
    lane_bytes = chunk(min(max(share, shortest), _LANE_BYTES))
    # The padding keeps the lanes' first lines from competing for one set of the cache.
    lane_stride = _round_up(lane_bytes, HEADER_BYTES) + HEADER_BYTES
    lanes = BOARDS + 2 * board_bytes
    pipes = lanes + peers * lane_stride
    slot_bytes = chunk(_SLOT_BYTES)
    slots = min((pipes - BOARDS) // slot_bytes, _MOST_SLOTS)
    return Geometry(
        *(board_bytes, lane_bytes, lane_stride, slot_bytes, slots),
        *(lanes, pipes, whole_pages(pipes + pipe_area(size, chunk).nbytes)),
    )


def header_offset(rank: int, step: int) -> int:
    """Where in its part `rank` raises its flag for `step`."""
    return HEADERS + (2 * (rank % HEADER_PLACES) + step % 2) * HEADER_BYTES


def whole_pages(nbytes: int) -> int:
    return _round_up(nbytes, mmap.PAGESIZE)


def _round_up(nbytes: int, unit: int) -> int:
    return -(-nbytes // unit) * unit


def _power_of_two(most: int) -> int:
    return 1 << most.bit_length() - 1
