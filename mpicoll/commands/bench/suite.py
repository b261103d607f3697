"""Measuring cases: mpicoll and the chosen peers side by side."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

import click
import numpy as np

from ...collectives import BARRIER, BROADCAST
from ...communicator import Communicator
from ..commandline import format_size, host_memory
from . import entries, with_mpi4py
from .cases import OUT_OF_PLACE, Case
from .entries import Entry
from .timing import Method, Timing, race
from .with_gloo import Gloo
from .workload import Workload

OURS, MEMCPY = "mpicoll", "memcpy"
PEERS = ("mpi4py", "gloo", "reference", "float32")


@dataclass(frozen=True)
class Result:
    """One case's timings, by library. A peer that lacks the call is left out."""

    case: Case
    timings: dict[str, Timing]

    def algbw(self, name: str = OURS) -> float:
        """The case's size over its time, in GB/s."""
        return self.case.nbytes / self.timings[name].seconds / 1e9

    def busbw(self, name: str = OURS) -> float:
        """`algbw`, scaled so that ops and rank counts can be compared with a link's speed."""
        return self.algbw(name) * self.case.op.bus_factor(self.case.ranks)

    def speedup(self, peer: str) -> float:
        """The peer's time over mpicoll's."""
        return self.timings[peer].seconds / self.timings[OURS].seconds


class Suite(ExitStack):
    """Times calls on `comm`, while `pacer`, a ring of the same ranks, keeps them in step."""

    def __init__(
        self, comm: Communicator, pacer: Communicator, method: Method, peers: Sequence[str] = ()
    ) -> None:
        super().__init__()
        self._comm, self._pacer, self._method = comm, pacer, method
        self._peers = {name: self._start_peer(name) for name in peers}

    def measure(self, case: Case, memcpy: bool = False) -> Result:
        """Time `case`, and with `memcpy` a local copy of its size. Collective."""
        plain = Workload(case, self._comm.rank)
        field = {OURS: entries.ours(self._comm, entries.workload_for(self._comm, case, plain))}
        field |= {name: entry for name, peer in self._peers.items() if (entry := peer(plain))}
        if memcpy and case.op is not BARRIER:
            copy = Case(BROADCAST, case.dtype, None, case.nbytes, 1, OUT_OF_PLACE)
            field[MEMCPY] = entries.memcpy(Workload(copy, 0))
        return Result(case, race(self._pacer, field, self._method))

    def _start_peer(self, name: str) -> Callable[[Workload], Entry | None]:
        if name == "gloo":
            gloo = Gloo(self._pacer)
            self.callback(gloo.close)
            return gloo.entry
        if name == "reference":
            reference = self.enter_context(self._pacer.dup(backend="reference"))
            return lambda workload: entries.ours(reference, workload)
        return self._as_float32_sum if name == "float32" else with_mpi4py.entry

    def _as_float32_sum(self, workload: Workload) -> Entry:
        case = workload.case
        usual = replace(
            case,
            dtype=np.dtype(np.float32),
            reduction=case.reduction and "sum",
            asked_bytes=case.nbytes,
        )
        return entries.ours(self._comm, entries.workload_for(self._comm, usual))


def check_fits(comm: Communicator, nbytes: int) -> None:
    """Refuse a size for which some host lacks the memory. Collective."""
    # An input and a result, a pair for memcpy or a peer, and room to compare.
    verdicts = comm.allgather_object(5 * nbytes * comm.local_size <= host_memory())
    for host, fits in zip(comm.hosts, verdicts, strict=True):
        if not fits:
            raise click.UsageError(
                f"a size of {format_size(nbytes)} needs five times that on each rank, "
                f"which is more memory than {host} has"
            )
