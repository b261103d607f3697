"""The records that Python fills in and compiled code reads. Each field is one 64-bit word.

Lengths and offsets count bytes. A field that names memory or a Python object holds its address.
"""

import ctypes
import inspect
from typing import Any, TypeVar

import numpy as np

WORD = 8
LINE = 64
HEADER_BYTES = 2 * LINE
"""Processors fetch cache lines in pairs, so headers with different writers keep this far apart."""
HEADER_PLACES = 8
"""Ranks keep their headers at so many offsets, lest all compete for one set of the cache."""
NOTE_BYTES = 2 * WORD
"""A flag and a signature, which the data in a header, a report or a verdict follows."""
HEADER_PAYLOAD = LINE - NOTE_BYTES
TILE_BYTES = 4096
"""A reduction of many ranks goes a tile at a time, so that its partial results stay in cache."""
NOBODY = -1

AGREED, DISAGREED, RAISED = range(3)
"""How a meeting ends."""
HEADER, BOARD, LANE = range(3)
"""Where a step's data lies: beside the ready flag, where all read it, or where one peer does."""
STAGED, STREAMED, PULLED = range(3)
"""How a large call runs: through the lanes, the same with stores that bypass the cache, or by
reading the peers' own memory."""
METHODS = PULLED + 1
BOTH_WAYS, ONE_WAY, PIPED = TRAFFIC = range(3)
"""The kinds of traffic with a peer, which leave the shared lines in different caches."""

R = TypeVar("R", bound=ctypes.Structure)


def _record(cls: type[R]) -> type[R]:
    cls._fields_ = [(name, ctypes.c_int64) for name in inspect.get_annotations(cls)]
    return cls


def words_of(record: ctypes.Structure | ctypes.Array[Any]) -> np.ndarray:
    """`record` as an array that keeps it alive, which is how compiled code is handed it."""
    return np.frombuffer(memoryview(record).cast("B"), np.int64)


@_record
class Host(ctypes.Structure):
    """One rank's private view of a segment."""

    rank: int
    size: int
    step: int
    """The number of the next meeting."""
    turn: int
    """How often the ranks have swapped their lanes."""
    offered: int
    """Unless 0, the signature with which this rank has raised its flag for that ahead of time."""
    closed: int
    busy: int
    """Whether a collective is under way."""
    users: int
    """How many calls, in any thread, may touch the segment."""
    patience: int
    """The nanoseconds for which a wait does without Python."""
    courtesy: int
    """Those by which an asynchronous call spins longer, for a program that waits anyway."""
    main_thread: int
    iprobe: int
    """MPI_Iprobe, if the main thread may call it. The next three are its arguments."""
    mpi_rank: int
    idle_tag: int
    communicator: int
    attended: int
    """The list `transport.cores.attended`."""
    spins: int
    """0 if the ranks outnumber the cores, so that a wait must yield its own at once."""
    state: int
    """The ring's words, see transport.state."""
    deserter: int
    """A shared word: one more than the rank that last abandoned a call."""
    stalled_sends: int
    """A shared word for each rank: how many blocking sends wait for it to make room."""
    bell: int
    """The two shared words of compiled.doorbell."""
    roll: int
    """The shared word of compiled.roll_call."""
    headers: int
    radix: int
    """Of the tree through which the ranks meet, or 0 if each polls all others."""
    parent: int
    children: int
    child_count: int
    reports: int
    verdicts: int
    progress: int
    """A shared word for each rank: how many slots of broadcasts it has filled or emptied."""
    slots: int
    slot_bytes: int
    boards: int
    board_bytes: int
    lanes: int
    lane_stride: int
    rank_bytes: int
    """From one rank's shared words, boards, lanes and pipes to the next one's."""
    sources: int
    """Room for one address for each rank."""
    stack: int
    tiles: int
    pathways: int
    """A `Pathway` for each kind of traffic and each rank."""
    own_announcement: int
    announced_via: int
    pids: int
    can_pull: int
    regions: int
    """A word with the address of the process's table of `comm.empty` memory."""
    ndarray: int
    none: int
    miss: int
    ellipsis: int
    list: int
    tuple: int
    copy: int
    begin_wait: int
    refuse_change: int
    """A callable that raises, because a call no longer is what the rank has offered."""
    fail: int
    """A callable that breaks the ring for the exception that it is given."""


@_record
class Pathway(ctypes.Structure):
    """How `compiled.publishing` copies for one reader."""

    streams: int
    doubts: int
    """Whether the last trial spoke for the other way."""
    countdown: int


@_record
class PendingError(ctypes.Structure):
    kind: int
    value: int
    traceback: int


@_record
class Frame(ctypes.Structure):
    """What one call keeps on its thread's stack."""

    thread: int
    """Python's thread state, while the GIL is released."""
    spins: int
    since: int
    due: int
    """When Python's next turn at waiting is, or 0 while the wait spins."""
    sleeps: int
    """Whether to sleep until then."""
    yield_due: int
    armed: int
    ticket: int
    linger: int
    is_for_message: int
    has_met: int
    """Whether a wait of the call has ended."""
    x: int
    out: int
    x_base: int
    out_base: int
    """Like `x_base`, the start of the `comm.empty` mapping that holds the array."""
