"""Operators that make rings, and that order the compute stream against a ring's own."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .. import arrays
from ..communicator import Communicator, by_id
from ..errors import PeerError
from ..world import init
from .attributes import naming, ring
from .declarations import Arguments, declare
from .queueing import LISTS, result_of


def _unchanged(arguments: Arguments) -> Any:
    return arguments.get("x")


def _listed(x: Any) -> Sequence[Any]:
    return () if x is None else x if isinstance(x, LISTS) else (x,)


@declare(_unchanged)
def c_sync_calc_stream(x: Any = None) -> Any:
    """Have the host wait for the compute stream. Returns `x`."""
    x = result_of(x)
    for each in _listed(x):
        if type(each) is not np.ndarray:
            arrays.adopt(each).memory.synchronize()
    return x


@declare(_unchanged)
def c_sync_comm_stream(x: Any = None, ring_id: int = 0) -> Any:
    """Have the host wait for the ring's asynchronous calls, and raise their errors. Returns `x`."""
    ring("c_sync_comm_stream", ring_id).synchronize()
    return result_of(x)


@declare(_unchanged)
def c_wait_compute(x: Any = None, ring_id: int = 0) -> Any:
    """Have the ring's stream wait for what is now on the compute stream. Returns `x`."""
    comm, x = ring("c_wait_compute", ring_id), result_of(x)
    comm.wait_compute(*_listed(x))
    return x


@declare(_unchanged)
def c_wait_comm(x: Any = None, ring_id: int = 0) -> Any:
    """Have the compute stream wait for what is now on the ring's stream. Returns `x`."""
    ring("c_wait_comm", ring_id).wait_comm(*_listed(x))
    return result_of(x)


@declare(_unchanged)
def barrier(x: Any = None, ring_id: int = 0) -> Any:
    """Drain the compute stream, then wait for all ranks. Returns `x`."""
    comm = ring("barrier", ring_id)
    if x is not None:
        try:
            x = c_sync_calc_stream(x)
        except Exception as error:
            comm.reject("barrier", error)
    comm.barrier()
    return x


@declare(_unchanged, inputs=(), outputs=())
def c_comm_init(
    ranks: Iterable[int] | None = None,
    ring_id: int | None = None,
    nranks: int | None = None,
    rank: int | None = None,
) -> Communicator | None:
    """Open ring `ring_id`, of these `ranks` of ring 0 or of all. Ranks outside it get None.

    Without `ring_id` it is ring 0 for all ranks, and the next free id for `ranks`. Ring 0 is
    opened first if it is not yet, which takes all ranks.
    """
    try:
        comm = _opened(ranks, ring_id)
    except (TypeError, ValueError) as error:
        raise naming("c_comm_init", error) from None
    if comm is not None:
        try:
            ring("c_comm_init", comm.ring_id, nranks, rank).barrier()
        except (ValueError, PeerError):
            comm.close()
            raise
    return comm


def _opened(ranks: Iterable[int] | None, ring_id: int | None) -> Communicator | None:
    if ranks is None and ring_id in (None, 0):
        return init()
    world = by_id.get(0) or init()
    if ranks is None:
        return world.dup(ring_id=ring_id)
    ranks = list(ranks)
    if ring_id == 0 and ranks == list(range(world.size)):
        return init()
    return world.subgroup(ranks, ring_id=ring_id)
