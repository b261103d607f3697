"""Measuring each host and the links between hosts, with the benchmark's timing."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np

from ...collectives import ALLREDUCE, Collective
from ...communicator import Communicator
from ..bench.cases import SENDRECV, Case
from ..bench.suite import MEMCPY, OURS, Suite
from ..bench.timing import Method
from .survey import ranks_by_host

HOST_MEMORY, HOST_ALLREDUCE, LINK, WORLD = "memcpy", "allreduce", "link", "world"
MOST_PARTNERS = 8
"""Up to this many other hosts, every link is measured."""
_METHOD = Method(repeats=5, repeat_seconds=0.01)


@dataclass(frozen=True)
class Speed:
    """One measurement."""

    kind: str
    hosts: tuple[str, ...]
    """One host, the two ends of a link, or none for the whole job."""
    ranks: int
    bandwidth: float
    """In GB/s; the bus bandwidth, for an allreduce."""
    wrong: int = 0

    def __str__(self) -> str:
        if self.kind == LINK:
            return f"the link between {' and '.join(self.hosts)}"
        if self.kind == WORLD:
            return f"allreduce on all {self.ranks} ranks"
        return f"{self.kind} on {self.hosts[0]}"


def measure(comm: Communicator, nbytes: int) -> list[Speed]:
    """Every host's speeds, every link's and the whole job's, at a size of `nbytes`. Collective."""
    hosts = ranks_by_host(comm)
    own, names = comm.hosts[comm.rank], list(hosts)
    found = []
    with _ring_of(comm, [comm.rank] if comm.local_rank == 0 else []) as alone:
        # One rank of each host, so that hosts with unlike rank counts can be compared.
        found += [_time(alone, HOST_MEMORY, (own,), ALLREDUCE, nbytes)] if alone else []
    with _ring_of(comm, hosts[own] if comm.local_size > 1 else []) as local:
        found += [_time(local, HOST_ALLREDUCE, (own,), ALLREDUCE, nbytes)] if local else []
    seat = names.index(own)
    for pairs in pairings(len(hosts)):
        ends = next((tuple(names[i] for i in pair) for pair in pairs if seat in pair), ())
        with _ring_of(comm, [hosts[end][0] for end in ends]) as link:
            found += [_time(link, LINK, ends, SENDRECV, nbytes)] if link else []
    if len(hosts) > 1:
        found.append(_time(comm, WORLD, (), ALLREDUCE, nbytes))
    everyone = comm.allgather_object(found if comm.local_rank == 0 else [])
    order = [HOST_MEMORY, HOST_ALLREDUCE, LINK, WORLD]
    speeds = dict.fromkeys(speed for some in everyone for speed in some)
    return sorted(speeds, key=lambda speed: order.index(speed.kind))


def pairings(hosts: int) -> Iterator[list[tuple[int, int]]]:
    """Rounds of a tournament: in each, every host has at most one partner, and a new one."""
    seats = list(range(hosts + hosts % 2))
    for _ in range(min(len(seats) - 1, MOST_PARTNERS + 1) if hosts > 1 else 0):
        facing = zip(seats[: len(seats) // 2], reversed(seats), strict=False)
        yield [(min(pair), max(pair)) for pair in facing if max(pair) < hosts]
        seats.insert(1, seats.pop())


@contextmanager
def _ring_of(comm: Communicator, ranks: list[int]) -> Iterator[Communicator | None]:
    """A ring of `ranks` for those among them. All of `comm` leave the block together."""
    ring = comm.subgroup(ranks)
    with ring or nullcontext():
        yield ring
    comm.barrier()


def _time(
    comm: Communicator, kind: str, hosts: tuple[str, ...], op: Collective, nbytes: int
) -> Speed:
    case = Case(op, np.dtype(np.float32), "sum" if op.reduces else None, nbytes, comm.size)
    result = Suite(comm, comm, _METHOD).measure(case, memcpy=kind == HOST_MEMORY)
    bandwidth = result.algbw(MEMCPY) if kind == HOST_MEMORY else result.busbw()
    return Speed(kind, hosts, comm.size, bandwidth, result.timings[OURS].wrong or 0)
