"""The rarer things that a program does. Each returns what it found and what it expected."""

import math
from collections.abc import Callable
from functools import reduce
from random import Random
from typing import Any

import numpy as np

from ...communicator import Communicator
from ...conformance import inputs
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


def alltoall_and_allreduce_object(comm: Communicator, step: int) -> Outcome:
    ranks = range(comm.size)
    notes = comm.alltoall_object([_note(comm.rank, step + rank) for rank in ranks])
    expected = [_note(rank, step + comm.rank) for rank in ranks]
    return (notes, comm.allreduce_object([comm.rank])), (expected, list(ranks))


def _table(comm: Communicator, step: int) -> np.ndarray:
    """A row for each rank, of few distinct values."""
    random = np.random.default_rng(step)
    return random.integers(-4, 5, (comm.size, int(5000 ** random.random()))).astype(np.float32)


def minloc_and_maxloc(comm: Communicator, step: int) -> Outcome:
    table = _table(comm, step)
    work = comm.maxloc(table[comm.rank], async_op=True)
    found = *comm.minloc(table[comm.rank]), *work.wait()
    expected = table.min(0), table.argmin(0), table.max(0), table.argmax(0)
    return [each.tolist() for each in found], [each.tolist() for each in expected]


def exact_sum_and_dot(comm: Communicator, step: int) -> Outcome:
    x = inputs.values((step % 3000,), np.float64, 0, step, edges=False) ** 9
    own = np.array_split(x, comm.size)[comm.rank]
    work = comm.exact_dot(own, own, async_op=True)
    return (comm.exact_sum(own), work.wait()), (math.fsum(x), math.fsum(x * x))


def function_as_reduction(comm: Communicator, step: int) -> Outcome:
    """The last value that is not 0, which is associative but does not commute."""
    table = _table(comm, step)

    def last(left: Any, right: Any) -> Any:
        return np.where(right, right, left)

    return comm.scan(table[comm.rank], last).tolist(), reduce(last, table[: comm.rank + 1]).tolist()


def transposition(comm: Communicator, step: int) -> Outcome:
    shape, (split, concat) = (step % 7, step % 11, step % 53), Random(step).sample(range(3), 2)
    whole = inputs.values(shape, np.int32, 0, step)
    x, expected = (np.array_split(whole, comm.size, axis)[comm.rank] for axis in (concat, split))
    return comm.alltoallv(x, split_axis=split, concat_axis=concat).tolist(), expected.tolist()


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
    op: Any = "total" if is_odd and is_bad else "sum"
    try:
        comm.allreduce(x, op, out=out)
    except (ValueError, PeerError, MismatchError) as error:
        raised = type(error)
    expected = (ValueError if is_odd else PeerError) if is_bad else MismatchError
    return (raised, bool(out.any())), (expected, False)


EPISODES: tuple[Callable[[Communicator, int], Outcome], ...] = (
    broadcast_object,
    allgather_object,
    gather_and_scatter_object,
    alltoall_and_allreduce_object,
    minloc_and_maxloc,
    exact_sum_and_dot,
    function_as_reduction,
    transposition,
    tags_out_of_order,
    first_come_first_served,
    disagreement,
)
