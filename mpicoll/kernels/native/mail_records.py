"""The message engine's records as compiled code has them, and the layout of a rank's pipes."""

import ctypes
import inspect
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from ...transport.transfers import Box, Peer, Transfer
from .records import HEADER_BYTES, LINE, WORD

R = TypeVar("R", bound=ctypes.Structure)

CELL_PAYLOAD = LINE - 4 * WORD
SPARES = 4
"""Full-sized buffers that a rank lends to those of its pipes that have long messages."""
_FULL_BYTES = 512 << 10
_SHARED_OUT_BYTES = 2 << 20
_SMALLEST_SHARE = 4 << 10
_FRAGMENT_BYTES = 32 << 10
"""Half of this is slightly faster where cores share a cache, but half as fast where they do not."""


def _words(*shared: type, skip: int = 0) -> Callable[[type[R]], type[R]]:
    """Make a word of each field of the `shared` record, and then of the class's own."""

    def lay_out(cls: type[R]) -> type[R]:
        names = [name for each in (*shared, cls) for name in inspect.get_annotations(each)]
        names[:0] = (f"_header{n}" for n in range(skip))
        cls._fields_ = [(name, ctypes.c_int64) for name in names]
        return cls

    return lay_out


@_words(Transfer, skip=object.__basicsize__ // WORD)
class NativeTransfer(ctypes.Structure):
    """The whole of a Python object."""


@_words(Peer)
class NativePeer(ctypes.Structure):
    pass


@_words(Box)
class NativeBox(ctypes.Structure):
    host: int
    local_ranks: int
    """For each rank of the ring, its number on this host, or -1."""
    ring_ranks: int
    areas: int
    """For each rank of the host, the address of its `PipeArea`, and then its doorbell."""
    pipe_states: int
    senders: int
    """How many ranks are known to use their pipe to this one."""
    cells: int
    pipe_bytes: int
    pipe_stride: int
    pipes_at: int
    fragment: int
    least_fragment: int
    spare_bytes: int
    spare_fragment: int
    spares_at: int
    borrowers: int
    """For each spare buffer, the peer that has it."""
    streamed_bytes: int
    """The size from which a message is stored past the cache."""
    mpi_addresses: int
    """For each rank of the ring, three words as in `Peer`."""
    communicator: int
    mpi_byte: int
    any_source: int
    status: int
    flag: int
    message: int
    isend: int
    issend: int
    irecv: int
    test: int
    improbe: int
    imrecv: int
    next_turn: int
    """When a probe that does not block next leaves the call to Python, which hears notices."""
    kit: int


@_words()
class MessageKit(ctypes.Structure):
    """What compiled calls need of Python and NumPy."""

    none: int
    true: int
    false: int
    miss: int
    ellipsis: int
    ndarray: int
    new_array: int
    """NumPy's PyArray_NewFromDescr."""
    shape: int
    """Room for the lengths that it is given."""
    copy: int
    codes: int
    dtypes: int
    last_code: int
    """Tried first, to save a look-up."""
    itemsizes: int
    transfer_type: int
    work_type: int
    status_type: int
    new_tuple: int
    unpickle: int
    as_scalars: int
    """For each form of scalar, what makes one of an array."""
    adapters: int
    described: int
    exception: int
    messages_name: int
    transfer_name: int
    messages: int
    resume: int
    arm: int


@_words()
class PipeState(ctypes.Structure):
    """This rank's ends of the two pipes that it shares with a peer. Positions only ever grow."""

    local: int
    """The peer's number on this host."""
    area: int
    bell: int
    outgoing: int
    cell: int
    cursor: int
    freed_cell: int
    freed_cursor: int
    """Like `freed_cell`, how far the peer had read when this rank last looked."""
    spare: int
    """One more than the number of the buffer that it has borrowed."""
    spare_until: int
    """The peer must have read up to this cell before that is free."""
    incoming: int
    taken_cell: int
    taken_cursor: int


@_words()
class PipeCell(ctypes.Structure):
    """Announces one fragment of a message. A short one follows in the same cache line."""

    stamp: int
    """The cell's number, and in the lowest bits its writer's `spare`, if the bytes are there."""
    tag: int
    layout: int
    nbytes: int


class PipeArea(NamedTuple):
    """One rank's shared memory for messages, of which a page is touched only when needed.

    First come the ranks that have begun to send to it, then its spare buffers, then a pipe from
    each rank. The more ranks there are, the smaller the pipes, down from the size of a spare.
    """

    cells: int
    pipe_bytes: int
    pipe_stride: int
    pipes_at: int
    fragment: int
    spare_bytes: int
    spare_fragment: int
    spares_at: int
    nbytes: int


def pipe_area(size: int, chunk: Callable[[int], int]) -> PipeArea:
    def power_of_two(most: int) -> int:
        return 1 << most.bit_length() - 1

    full = power_of_two(min(_FULL_BYTES, 4 * chunk(_FULL_BYTES)))
    own = min(power_of_two(max(_SHARED_OUT_BYTES // max(size - 1, 1), _SMALLEST_SHARE)), full)
    cells = min(max(own // (8 * LINE), 16), 256)
    stride = HEADER_BYTES + cells * LINE + own
    spares_at = -(-(1 + size) * WORD // HEADER_BYTES) * HEADER_BYTES
    spare = full if own < full else 0
    pipes_at = spares_at + SPARES * spare
    fragment, spare_fragment = (min(_FRAGMENT_BYTES, each // 4) for each in (own, full))
    return PipeArea(
        *(cells, own, stride, pipes_at, fragment),
        *(spare, spare_fragment, spares_at, pipes_at + (size - 1) * stride),
    )
