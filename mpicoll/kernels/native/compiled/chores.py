"""What a waiting rank does between polls, as the peer may be late for want of it.

The peer may be sending to this rank, through the program's own MPI calls or on any ring, and come
only when that has been received. Python's turn would see to it too, but a millisecond later.
"""

from ..records import WORD, Host
from .language import compiled, external
from .machine import call_mpi, fetch_add, load_acquire
from .objects import field, item, item_count
from .python_api import call, decref, give

_MOST_RINGS = 4
_this_thread = external("pthread_self", 0)


@compiled
def is_main_thread(host: Host) -> bool:
    return _this_thread() == host.main_thread


@compiled
def drive_mpi(host: Host, scratch: int) -> None:
    """Without the GIL. `scratch` has room for a flag and a status."""
    if host.iprobe != 0:
        source, tag, communicator = host.mpi_rank, host.idle_tag, host.communicator
        call_mpi(host.iprobe, source, tag, communicator, scratch, scratch + WORD, 0, 0)


@compiled
def count_stalled_send(host: Host, peer: int, change: int) -> None:
    fetch_add(host.stalled_sends + peer * host.rank_bytes, change)


@compiled
def holds_up_sender(host: Host) -> bool:
    return load_acquire(host.stalled_sends + host.rank * host.rank_bytes) != 0


@compiled
def has_messages(host: Host) -> bool:
    return item_count(host.attended) != 0


@compiled
def move_messages(host: Host) -> None:
    """With the GIL, which a pass may release. The list can change meanwhile."""
    for back in range(1, _MOST_RINGS + 1):
        if back <= item_count(host.attended):
            ring = give(item(host.attended, item_count(host.attended) - back))
            decref(call(field(ring, 0)))
            decref(ring)
