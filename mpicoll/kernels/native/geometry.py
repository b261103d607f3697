"""How a segment is divided. Each rank has one part: control words, boards, lanes, then pipes."""

import mmap
from collections.abc import Callable
from typing import NamedTuple

from .records import HEADER_BYTES, LINE

MOST_RANKS = 1024
_SHARED_OUT_BYTES = 2 << 20
"""For all of a rank's lanes, and again for all of its pipes."""
_SMALLEST_SHARE = 4 << 10
_LANE_BYTES = 256 << 10
_PIPE_BYTES = 512 << 10


class Geometry(NamedTuple):
    board_bytes: int
    lane_bytes: int
    lane_stride: int
    cells: int
    pipe_bytes: int
    pipe_stride: int
    boards: int
    """Like `lanes` and `pipes`, an offset in the part."""
    lanes: int
    pipes: int
    rank_bytes: int


def lay_out(size: int, chunk: Callable[[int], int]) -> Geometry:
    peers = size - 1
    share = max(_power_of_two(_SHARED_OUT_BYTES // max(peers, 1)), _SMALLEST_SHARE)
    board_bytes = chunk(_LANE_BYTES) if size > 2 else 0
    lane_bytes = chunk(min(share, _LANE_BYTES))
    # The padding keeps the lanes' first lines from competing for one set of the cache.
    lane_stride = lane_bytes + HEADER_BYTES
    pipe_bytes = _power_of_two(min(share, _PIPE_BYTES, 4 * chunk(_PIPE_BYTES)))
    cells = min(max(pipe_bytes // (8 * LINE), 8), 256)
    pipe_stride = HEADER_BYTES + cells * LINE + pipe_bytes
    # Only the first part's control words are used: the deserter's rank, and two headers a rank.
    boards = (1 + 2 * size) * HEADER_BYTES
    lanes = boards + 2 * board_bytes
    pipes = lanes + peers * lane_stride
    return Geometry(
        *(board_bytes, lane_bytes, lane_stride, cells, pipe_bytes, pipe_stride),
        *(boards, lanes, pipes, whole_pages(pipes + peers * pipe_stride)),
    )


def whole_pages(nbytes: int) -> int:
    return -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE


def _power_of_two(most: int) -> int:
    return 1 << most.bit_length() - 1
