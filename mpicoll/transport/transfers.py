"""The records of the message engine.

The engine is `layouts`, `matching`, `mpi_link` and `delivery`. They keep to the Python that the
native runtime can compile, and reach all else through `primitives`. So one source runs as machine
code on `shm` and `twolevel`, and as it stands elsewhere.

Compiled, each field is one word, and a `Handle` or `Slots` is an address. Interpreted, they are
the record itself and a dict. Either way 0 stands for none.
"""

import inspect
from typing import Any, TypeAlias, TypeVar

R = TypeVar("R")
Handle: TypeAlias = Any
Slots: TypeAlias = Any

ANY = -(1 << 30)
"""As a source or tag: whichever comes. Not -1, which slips in as `rank - 1` on rank 0."""
LARGEST_TAG = (1 << 63) - 1
"""Negative tags are mpicoll's own, and never match ANY."""

SEND, RECEIVE, PROBE, ARRIVAL, RETURN = range(5)
"""An arrival is a message that no receive has asked for. A return puts a received one back."""
POSTED, MATCHED, DONE, MISFIT, WITHDRAWN = range(5)
ANY_ARRAY, ANYTHING = -1, -2
"""In place of the layout that a receive asks for."""
NO_MEMORY = -1
"""In place of an error code of MPI's."""
BUCKETS = 128
BASE_ALLOWANCE = 8 << 20
"""The bytes of unclaimed messages that a waiting rank takes in without asking whether it must."""
PUSHED_AT_ONCE = 256 << 10
"""Copying more would keep the caller of an asynchronous send from its own work."""
OBJECT_FIELDS = ("data", "out", "result", "wrap", "owner", "sibling")


def _record(cls: type[R]) -> type[R]:
    for name in inspect.get_annotations(cls):
        setattr(cls, name, None if name in OBJECT_FIELDS else 0)
    return cls


@_record
class Transfer:
    """One send, receive, probe or arrival. A match fills in the next four fields of a receive."""

    peer: int
    tag: int
    layout: int
    nbytes: int
    kind: int
    stage: int
    placed: int
    """Whether `address` says where the bytes are, or go."""
    address: int
    started: int
    offset: int
    finished: int
    """Whether its link has moved all of it."""
    request: Any
    held: int
    """What an arrival counts towards the box's `held`."""
    order: int
    next: Handle
    previous: Handle
    """Like `next`, its neighbour in a bucket."""
    later: Handle
    """The next in a queue."""
    partner: Handle
    """The receive that has claimed an arrival which is still coming."""
    watched: int
    """Whether Python has something to do when it ends."""
    unpacks: int
    """Unless 0, the item size of a strided `out` that compiled code fills as the receive ends."""
    data: Any
    """What is sent, or the memory that the engine has made for what comes."""
    out: Any
    """The array to fill. Unless the transfer was placed there, it is copied from `data`."""
    result: Any
    """`out` as the caller has it, or what has been made of `data`."""
    wrap: Any
    """Makes a tensor of `data`."""
    owner: Any
    """The Work of an asynchronous call, until this ends."""
    sibling: Any
    """The sending half of a `sendrecv`."""


@_record
class Peer:
    """The traffic with one rank. Payloads pass one at a time each way."""

    rank: int
    is_active: int
    is_copying: int
    """Whether a thread is at its pipes, without the GIL."""
    pipes: int
    """Compiled code's record of them, or 0 if MPI is the way."""
    mpi_rank: int
    envelope_tag: int
    payload_tag: int
    first_out: Handle
    last_out: Handle
    first_in: Handle
    last_in: Handle
    first_parcel: Handle
    last_parcel: Handle
    """Parcels are copies that MPI is still sending, though their sends have ended."""
    parcel_bytes: int
    receives: int
    """Unfinished receives and probes that name this rank."""
    sent: int
    seen: int
    """Like `sent`, a count of messages that have begun."""
    pushes: int
    pulls: int
    """Like `pushes`, it grows while a message that holds up others gets further."""
    refused: int
    """The size of its next message, while that is held back."""


@_record
class Box:
    """All that the engine knows of one ring."""

    rank: int
    size: int
    is_shut: int
    in_mpi: int
    """Whether a thread is inside MPI, without the GIL. No other moves anything meanwhile."""
    error: int
    state: Any
    """The ring's words."""
    peers: Any
    active: Slots
    """The peers that a pass visits."""
    active_count: int
    posted: Slots
    """Buckets of receives by source and tag, and one more for those with a wildcard."""
    unclaimed: Slots
    unclaimed_count: int
    wildcards: int
    """Unfinished receives and probes whose source is still ANY."""
    order: int
    spent: Handle
    """Transfers that have ended, but that the engine has yet to let go of."""
    ended: Any
    """The list to which the owners of watched transfers are added."""
    under_way: int
    parcels: int
    passes: int
    pulls: int
    hauls: int
    """Grows with the messages that need more than one turn of this rank's."""
    held: int
    limit: int
    """The most that may be `held`: bytes of messages that no receive has asked for."""
    refused: int
    """Whether the last pass held a message back."""
    is_armed: int
    """Whether the progress thread looks after this ring."""
    has_remote: int
    listener: Handle
    """Receives the next envelope from MPI."""
    envelope_tag: int
    payload_tag: int
    inline_bytes: int
    parcel_limit: int
    chunk_bytes: int
    context: Any
    """What the primitives need."""
