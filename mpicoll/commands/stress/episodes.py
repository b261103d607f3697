"""The rarer things that a program does. Each returns what it found and what it expected."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...communicator import Communicator
from ...dispatch.work import wait_any
from ...errors import MismatchError, PeerError
from ...transport.mailbox import ANY

Outcome = tuple[Any, Any]
_TAGS = (1, 2, 3)
_RACE_TAG = 4
"""Drills use tag 0. Episodes share none, since a probe could see a quick rank's next message."""


def _note(rank: int, step: int) -> tuple[int, int, bytes]:
    return rank, step, bytes([rank % 256]) * (step * (rank + 1) % 5000)


def broadcast_object(comm: Communicator, step: int) -> Outcome:
    root = step % comm.size
    return comm.broadcast_object(_note(comm.rank, step), root=root), _note(root, step)


def allgather_object(comm: Communicator, step: int) -> Outcome:
    everyone = [_note(rank, step) for rank in range(comm.size)]
    return comm.allgather_object(everyone[comm.rank]), everyone


def gather_and_scatter_object(comm: Communicator, step: int) -> Outcome:
    root = step % comm.size
    gathered = comm.gather_object(_note(comm.rank, step), root=root)
    found = comm.scatter_object(gathered and gathered[::-1], root=root)
    return found, _note(comm.size - 1 - comm.rank, step)


def tags_out_of_order(comm: Communicator, step: int) -> Outcome:
    after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    for tag in _TAGS:
        comm.send_object(_note(comm.rank, step + tag), after, tag=tag)
    found = [(comm.probe(ANY, tag=t).source, comm.recv_object(before, tag=t)) for t in _TAGS[::-1]]
    return found, [(before, _note(before, step + tag)) for tag in _TAGS[::-1]]


def first_come_first_served(comm: Communicator, step: int) -> Outcome:
    ranks = range(comm.size)
    waiting = {comm.recv(rank, tag=_RACE_TAG, async_op=True): rank for rank in ranks}
    for rank in ranks:
        comm.send(np.array([comm.rank, rank, step]), rank, tag=_RACE_TAG)
    found = {}
    while waiting:
        work = wait_any(waiting)
        found[waiting.pop(work)] = work.wait().tolist()
    return found, {rank: [rank, comm.rank, step] for rank in ranks}


def disagreement(comm: Communicator, step: int) -> Outcome:
    """One rank passes another shape or a bad argument. All must raise, and write nothing."""
    is_odd, is_bad = comm.rank == step % comm.size, step % 2 == 0 or comm.size == 1
    x = np.ones(4 + (is_odd and not is_bad))
    out, raised = np.zeros_like(x), None
    try:
        comm.allreduce(x, "total" if is_odd and is_bad else "sum", out=out)
    except (ValueError, PeerError, MismatchError) as error:
        raised = type(error)
    expected = (ValueError if is_odd else PeerError) if is_bad else MismatchError
    return (raised, bool(out.any())), (expected, False)


EPISODES: tuple[Callable[[Communicator, int], Outcome], ...] = (
    broadcast_object,
    allgather_object,
    gather_and_scatter_object,
    tags_out_of_order,
    first_come_first_served,
    disagreement,
)
