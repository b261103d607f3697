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
CELL_PAYLOAD = LINE - 4 * WORD
TABLE_SLOTS = 4096
KNOWN_LAYOUTS = 64
"""How many layouts the two ends of a pipe remember."""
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
    closed: int
    busy: int
    """Whether a collective is under way."""
    users: int
    """How many calls, in any thread, may touch the segment."""
    spins: int
    """0 if the ranks outnumber the cores, so that a wait must yield its own at once."""
    state: int
    """The ring's words, see rings.state."""
    deserter: int
    """A shared word: one more than the rank that last abandoned a call."""
    bell: int
    """The two shared words of compiled.doorbell."""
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
    own_announcement: int
    announced_via: int
    pids: int
    can_pull: int
    regions: int
    """A word with the address of the process's table of `comm.empty` memory."""
    layouts: int
    pickles: int
    """The layout of a pickled message."""
    outgoing: int
    incoming: int
    """Like `outgoing`, one `End` for each rank."""
    cells: int
    pipe_bytes: int
    fragment: int
    streamed_message: int
    """The size from which a message is stored past the cache."""
    next_sender: int
    ring_size: int
    local_ranks: int
    """For each rank of the ring, its number here, or NOBODY."""
    ndarray: int
    none: int
    miss: int
    sent: int
    ellipsis: int
    integer: int
    list: int
    tuple: int
    copy: int
    begin_wait: int
    fail: int
    """A callable that breaks the ring for the exception that it is given."""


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
    armed: int
    ticket: int
    linger: int
    peer: int
    """Whom a message waits for; NOBODY in a collective."""
    tag: int
    sending: int
    x: int
    out: int
    x_base: int
    out_base: int
    """Like `x_base`, the start of the `comm.empty` mapping that holds the array."""


@_record
class Lesson(ctypes.Structure):
    """What repeating a collective, or a message of one layout, takes."""

    plan: int
    make: int
    """A callable that gives a new result, or 0 if this rank gets none."""
    x_bytes: int
    """NOBODY if this rank's input is not used."""
    out_bytes: int
    can_overlap: int
    in_place_offset: int
    layout: int
    make_spare: int
    """Unless 0, this rank's input or result has its blocks interleaved, and goes through this."""
    splits: int
    """Whether that is the input."""
    outer: int
    """How many pieces each block has there."""


@_record
class End(ctypes.Structure):
    """One end of a pipe. Positions only ever grow."""

    pipe: int
    claimed: int
    """Whether a message is passing."""
    cell: int
    cursor: int
    freed_cell: int
    freed_cursor: int
    """Like `freed_cell`, how far the receiver had got when the sender last looked."""
    known: int
    """The layouts that the receiver has been told."""


@_record
class Cell(ctypes.Structure):
    """Announces one fragment of a message. A short one follows in the same cache line."""

    number: int
    tag: int
    layout: int
    nbytes: int


@_record
class Message(ctypes.Structure):
    """A message on its way through a pipe."""

    peer: int
    tag: int
    layout: int
    nbytes: int
    address: int
    offset: int
    started: int
    finished: int
