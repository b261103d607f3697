"""Measuring each host and the links between hosts, with the benchmark's timing."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...collectives import ALLREDUCE
from ...communicator import Communicator
from ..bench.measuring import MEMCPY, OURS, measure
from ..bench.workload import SENDRECV, Problem
from ..info import ranks_by_host
from ..timing import Schedule

HOST_MEMORY, HOST_ALLREDUCE, LINK, WORLD = "memcpy", "allreduce", "link", "world"
MOST_PARTNERS = 8
"""Up to this many other hosts, every link is measured."""
_SCHEDULE = Schedule(repeats=5, repeat_seconds=0.01)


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


def measure_all(comm: Communicator, nbytes: int) -> list[Speed]:
    """Every host's speeds, every link's and the whole job's, at a size of `nbytes`. Collective."""
    hosts = ranks_by_host(comm)
    own, names = comm.hosts[comm.rank], list(hosts)
    # One rank of each host copies, so that hosts with unlike rank counts can be compared.
    steps: list[tuple[str, tuple[str, ...], list[int]]] = [(HOST_MEMORY, (own,), hosts[own][:1])]
    steps.append((HOST_ALLREDUCE, (own,), hosts[own] if comm.local_size > 1 else []))
    for pairs in pairings(len(hosts)):
        ends = tuple(names[i] for pair in pairs if names.index(own) in pair for i in pair)
        steps.append((LINK, ends, [hosts[end][0] for end in ends]))
    steps += [(WORLD, (), list(range(comm.size)))] * (len(hosts) > 1)
    found = []
    for kind, places, ranks in steps:
        if comm.rank in ranks and (ring := comm.subgroup(ranks)):
            op, reduction = (SENDRECV, None) if kind == LINK else (ALLREDUCE, "sum")
            case = Problem(op, np.dtype(np.float32), reduction, nbytes, ring.size)
            with ring:
                result = measure(ring, ring, case, _SCHEDULE, memcpy=kind == HOST_MEMORY)
            speed = result.algbw(MEMCPY) if kind == HOST_MEMORY else result.busbw()
            found.append(Speed(kind, places, len(ranks), speed, result.timings[OURS].wrong or 0))
        comm.barrier()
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
